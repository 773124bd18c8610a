"""`Differences` for small states on the CPU, where the count of operations is all the cost."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from math import hypot
from operator import itemgetter, mul, sub
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array, DType, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import wants_gradient
from flowsolve.arrays.operators import Weight
from flowsolve.equations.frames import Frame
from flowsolve.equations.sums import Sums
from flowsolve.solvers.adaptive.differences import Differences, GradientFound
from flowsolve.solvers.adaptive.tolerance import Tolerance


def differences_for(frame: Frame, tolerance: Tolerance, x: State, slope: State) -> Differences:
    """The quickest kind for this state."""
    backend, kind = tolerance.backend, Differences
    sums, size = frame.sums(backend), math.prod(backend.shape)
    # Beyond the cache, a matrix product is slower than sums.
    if not backend.is_nested and type(sums) is Sums and size <= 2**14:
        if backend.xp is np:
            is_row = backend.shape in ((), (size,), (1, size))
            kind = ListedDifferences if is_row and size <= 6 else StackedDifferences
        elif backend.shape and _can_view(backend) and not any(map(wants_gradient, (x, slope))):
            kind = ViewedDifferences
    return kind(sums, tolerance, x, slope)


def _can_view(backend: Backend) -> bool:
    is_eager_torch = backend.library == "torch" and backend.key and not backend.xp.jit.is_tracing()
    return bool(is_eager_torch and backend.device.type == "cpu")


class ListedDifferences(Differences):
    """A list of Python numbers for each entry of a vector, or of a single sample."""

    def __init__(self, sums: Sums, tolerance: Tolerance, x: State, slope: State) -> None:
        shape, dtype = tolerance.backend.shape, tolerance.backend.working
        self._listed: Callable[[State], list[Any]] = np.ndarray.tolist
        self._state: Callable[[list[Any]], State] = np.array
        if not shape:
            self._listed, self._state = lambda x: np.ravel(x).tolist(), itemgetter(0)
        elif len(shape) > 1:
            self._listed, self._state = lambda x: x.tolist()[0], lambda x: np.array([x], dtype)
        elif not tolerance.backend.is_double:
            self._state = lambda x: np.array(x, dtype)
        self._is_one_sample = len(shape) > 1
        self._unit = tolerance.rtol * math.sqrt(math.prod(shape[1:]))
        self._floors = self._listed(np.full(shape, tolerance.floors[0]))
        self._entries, self._columns = self._listed(x), [[each] for each in self._listed(slope)]

    def predict(self, G: Weight, weights: Sequence[Weight]) -> State:
        self._predicted = predicted = []
        for i, x in enumerate(self._entries):
            predicted.append(G * x + sum(map(mul, weights, self._columns[i])))
        return self._state(predicted)

    def correct(
        self, slope: State, rescaling: Sequence[float], weight: Weight, order: int
    ) -> tuple[float, list[float]]:
        columns, corrected = [], []
        lower = own = higher = 0.0
        for i, output in enumerate(self._listed(slope)):
            new = [*accumulate(map(mul, rescaling, self._columns[i]), sub, initial=output)]
            x = self._predicted[i]
            scale = abs(x) + self._floors[i]
            columns.append(new)
            corrected.append(x + weight * new[order])
            below, at = abs(new[order - 1]) / scale, abs(new[order]) / scale
            above = abs(new[-1]) / scale
            if self._is_one_sample:
                lower, own, higher = hypot(lower, below), hypot(own, at), hypot(higher, above)
            else:
                lower = below if below > lower else lower
                own = at if at > own or at != at else own  # NaN stays
                higher = above if above > higher else higher
        self._new, self._corrected = columns, corrected
        sizes = [lower, own, higher] if len(rescaling) > order else [lower, own]
        return abs(weight) * own / self._unit, sizes

    def accept(self, count: int) -> tuple[State, Any]:
        step = self._entries, self._new
        self._entries, self._columns = self._corrected, self._new  # `map` leaves out the surplus
        return self._state(self._corrected), step

    def weighted(self, step: Any, G: Weight, weights: Sequence[Weight]) -> State:
        return self._state(
            [G * x + sum(map(mul, weights, new)) for x, new in zip(*step, strict=True)]
        )


class StackedDifferences(Differences):
    """The rows of one matrix."""

    def __init__(self, sums: Sums, tolerance: Tolerance, x: State, slope: State) -> None:
        backend = tolerance.backend
        self._shape, self._unit, self._samples = backend.shape, tolerance.rtol, backend.shape[0]
        self._dtype = x.dtype
        self._floor = np.full(x.shape, tolerance.atols[0] / self._unit, x.real.dtype).ravel()
        self._matrix = np.array([slope, x, slope], self._dtype).reshape(3, -1)
        """A row for the next output, then x, then the differences."""

    def predict(self, G: Weight, weights: Sequence[Weight]) -> State:
        row = np.array([G, *weights], self._dtype)
        self._predicted = row.dot(self._matrix[1 : len(weights) + 2])
        return self._predicted.reshape(self._shape)

    @np.errstate(over="ignore", invalid="ignore")  # such a step is rejected
    def correct(
        self, slope: State, rescaling: Sequence[float], weight: Weight, order: int
    ) -> tuple[float, list[float]]:
        old = self._matrix
        old[0] = slope.ravel()
        factors = np.array([1.0, 0.0, *rescaling], self._dtype)
        self._table = new = (_signs(len(old), self._dtype) * factors).dot(old)
        self._weight, self._order = weight, order
        shares = abs(new[order + 1 : order + 4]) / (abs(self._predicted) + self._floor)
        if (size := shares.shape[1] // self._samples) > 1:
            shares = np.sqrt(
                np.add.reduce(np.square(shares).reshape(len(shares), -1, size), 2) / size
            )
        sizes = np.maximum.reduce(shares, 1).tolist()
        return abs(weight) * sizes[1] / self._unit, sizes

    def accept(self, count: int) -> tuple[State, Any]:
        old, new = self._matrix, self._table
        new[1] = x = self._predicted + self._weight * new[self._order + 2]
        self._matrix = new[: count + 2]
        return x.reshape(self._shape), (old, new)

    def weighted(self, step: Any, G: Weight, weights: Sequence[Weight]) -> State:
        (old, new), row = step, np.array(weights, self._dtype)
        return (G * old[1] + row.dot(new[2 : len(row) + 2])).reshape(self._shape)


class ViewedDifferences(StackedDifferences):
    """For torch tensors without a gradient. NumPy's operations on their memory cost far less."""

    def __init__(self, sums: Sums, tolerance: Tolerance, x: State, slope: State) -> None:
        super().__init__(sums, tolerance, x.numpy(force=True), slope.numpy(force=True))
        self._sums, self._tolerance, self._tensor = sums, tolerance, sums.backend.xp.from_numpy

    def predict(self, G: Weight, weights: Sequence[Weight]) -> State:
        return self._tensor(super().predict(G, weights))

    def correct(
        self, slope: State, rescaling: Sequence[float], weight: Weight, order: int
    ) -> tuple[float, list[float]]:
        if wants_gradient(slope):
            raise GradientFound
        return super().correct(slope.numpy(force=True), rescaling, weight, order)

    def accept(self, count: int) -> tuple[State, Any]:
        x, step = super().accept(count)
        return self._tensor(x), step

    def with_gradients(self) -> Differences:
        rows = [self._tensor(row.reshape(self._shape)) for row in self._matrix[1:]]
        return Differences(self._sums, self._tolerance, *rows)

    def weighted(self, step: Any, G: Weight, weights: Sequence[Weight]) -> State:
        return self._tensor(super().weighted(step, G, weights))


@cache
def _signs(rows: int, dtype: DType) -> Array:
    """Times (1, 0, *rescaling), this takes the matrix to the next, whose first rows are blank."""
    signs = -np.tri(rows + 1, rows, -1, dtype)
    signs[:, 0], signs[:2] = 1, 0
    return signs
