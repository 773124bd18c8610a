"""The arrays of an Adams step: the state x, and the differences D_j of the outputs.

A new output N gives D'_0 = N and D'_(j+1) = D'_j - rescaling_j D_j.
"""

from collections.abc import Sequence
from typing import Any

from flowsolve.arrays.aliases import State
from flowsolve.arrays.operators import Weight
from flowsolve.equations.sums import Sums
from flowsolve.solvers.adaptive.tolerance import Tolerance


class GradientFound(Exception):
    """The model's output needs a gradient, which NumPy copies would lose."""


class Differences:
    """For any backend and any kind of weight."""

    def __init__(self, sums: Sums, tolerance: Tolerance, x: State, *known: State) -> None:
        """`known` are the differences so far: at the start, the first output."""
        self._sums, self._tolerance = sums, tolerance
        self._rows = [sums.into(row) for row in (x, *known)]

    def predict(self, G: Weight, weights: Sequence[Weight]) -> State:
        self._predicted = self._sums.combine(tuple(enumerate([G, *weights])), self._rows)
        self._x = self._sums.back(self._predicted)
        return self._x

    def correct(
        self, slope: State, rescaling: Sequence[float], weight: Weight, order: int
    ) -> tuple[float, list[float]]:
        """The size of the corrector's change, and those of D'_j for j from order - 1 on."""
        sums, combine = self._sums, self._tolerance.backend.combine
        new = [combine(((0, 1.0),), [sums.into(slope)])]
        for factor, old in zip(rescaling, self._rows[1:], strict=True):
            new.append(combine(((0, 1.0), (1, -factor)), (new[-1], old)))
        self._new, self._change = new, sums.combine(((0, weight),), [new[order]])
        measured = [self._change, *new[order - 1 : order + 2]]
        error, *sizes = self._tolerance.norms(list(map(sums.back, measured)), self._x)
        return error, sizes

    def accept(self, count: int) -> tuple[State, Any]:
        """Go on with `count` differences. Gives the corrected state, and the step's arrays."""
        step = [self._rows[0], *self._new]
        self._rows = [self._predicted + self._change, *self._new[:count]]
        return self._sums.back(self._rows[0]), step

    def with_gradients(self) -> "Differences":
        """What goes on from the last accepted step, after `correct` raised `GradientFound`."""
        return self

    def weighted(self, step: Any, G: Weight, weights: Sequence[Weight]) -> State:
        """G x + sum_j weights_j D'_j, for the x at the start of an accepted step."""
        return self._sums.back(self._sums.combine(tuple(enumerate([G, *weights])), step))
