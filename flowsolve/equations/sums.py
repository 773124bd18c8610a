"""How a frame's weights, as they come from the host, meet a backend's arrays."""

from collections.abc import Sequence

from flowsolve.arrays.aliases import State
from flowsolve.arrays.backends import Backend, Terms
from flowsolve.arrays.operators import Matrix


class Sums:
    """For weights that are real numbers."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def combine(self, terms: Terms, values: Sequence[State]) -> State:
        return self.backend.combine(terms, values)

    def into(self, x: State) -> State:
        """A state in the coordinates that the weights act on."""
        return x

    def back(self, x: State) -> State:
        return x


class ArraySums(Sums):
    """For diagonals and matrices."""

    def combine(self, terms: Terms, values: Sequence[State]) -> State:
        constant = self.backend.constant
        return self.backend.combine(tuple([(i, constant(weight)) for i, weight in terms]), values)


class ModalSums(ArraySums):
    """For diagonals in A's eigenbasis."""

    def __init__(self, backend: Backend, into: Matrix, back: Matrix) -> None:
        super().__init__(backend)
        self._into, self._back = ((0, backend.constant(into)),), ((0, backend.constant(back)),)

    def into(self, x: State) -> State:
        return self.backend.combine(self._into, [x])

    def back(self, x: State) -> State:
        return self.backend.combine(self._back, [x])
