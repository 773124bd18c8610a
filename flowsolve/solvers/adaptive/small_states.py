"""`Differences` for small NumPy states, where the number of array operations is all the cost."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from operator import itemgetter, methodcaller, mul, sub
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array, DType, State
from flowsolve.arrays.operators import Weight
from flowsolve.equations.frames import Frame
from flowsolve.equations.sums import Sums
from flowsolve.solvers.adaptive.differences import Differences
from flowsolve.solvers.adaptive.tolerance import Tolerance


def differences_for(frame: Frame, tolerance: Tolerance, x: State, slope: State) -> Differences:
    """The quickest kind for this state."""
    backend, kind = tolerance.backend, Differences
    sums, size = frame.sums(backend), math.prod(backend.shape)
    if backend.xp is np and backend.leaves[0] is backend and type(sums) is Sums:
        if size <= 6 and len(backend.shape) < 2 and backend.is_double:
            kind = ListedDifferences
        elif backend.shape and size <= 2**14:  # beyond the cache, a matrix product is slower
            kind = StackedDifferences
    return kind(sums, tolerance, x, slope)


class ListedDifferences(Differences):
    """A list of Python numbers for each entry of the state."""

    def __init__(self, sums: Sums, tolerance: Tolerance, x: State, slope: State) -> None:
        shape, self._unit = tolerance.backend.shape, tolerance.unit
        self._listed: Callable[[State], list[Any]] = (
            methodcaller("tolist") if shape else lambda x: np.ravel(x).tolist()
        )
        self._state: Any = np.array if shape else itemgetter(0)
        self._floors = self._listed(np.broadcast_to(tolerance.floors[0], shape))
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
            if (share := abs(new[order - 1]) / scale) > lower:
                lower = share
            if (share := abs(new[order]) / scale) > own or share != share:  # NaN stays
                own = share
            if (share := abs(new[-1]) / scale) > higher:
                higher = share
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
        self._shape, self._dtype, self._unit = backend.shape, backend.working, tolerance.unit
        self._floor = np.broadcast_to(tolerance.floors[0], backend.shape).ravel()
        self._samples = backend.shape[0]
        self._matrix = np.array([slope, x, slope], self._dtype).reshape(3, -1)
        """A row for the next output, then x, then the differences."""

    def predict(self, G: Weight, weights: Sequence[Weight]) -> State:
        row = np.array([G, *weights], self._dtype)
        self._predicted = row.dot(self._matrix[1 : len(weights) + 2])
        return self._predicted.reshape(self._shape)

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


@cache
def _signs(rows: int, dtype: DType) -> Array:
    """Times (1, 0, *rescaling), this takes the matrix to the next, whose first rows are blank."""
    signs = -np.tri(rows + 1, rows, -1, dtype)
    signs[:, 0], signs[:2] = 1, 0
    return signs
