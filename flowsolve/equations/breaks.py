"""Breaks: the times at which an ODE jumps. A solver steps exactly to each, and restarts there."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from flowsolve.arrays.types import Span, Times
from flowsolve.checks import finite_numbers

# A few units in the last place, so that a model that compares t with a break cannot be mistaken.
_FLOAT32_MARGIN = 2.0**-22
_FLOAT64_MARGIN = 2.0**-50

# A node that is closer to a break than this fraction of its own steps is replaced by the break.
_MIN_STEP_FRACTION = 1e-3


class Breaks(NamedTuple):
    """The times at which an ODE jumps. They cut a span into segments on which it is smooth."""

    times: tuple[float, ...] = ()
    """The breaks in increasing order. Those outside a span are ignored."""
    roundoff: float = 0.0
    """The relative precision with which the model can compare its time with a break."""

    @classmethod
    def read(cls, times: Times | None, is_double: bool = False) -> "Breaks":
        """Return the checked `breaks=` of a solve. `is_double` tells the state's precision."""
        if times is None:
            return NO_BREAKS
        increasing = tuple(sorted(set(finite_numbers("breaks", times))))
        return cls(increasing, _FLOAT64_MARGIN if is_double else _FLOAT32_MARGIN)

    def segments(self, span: Span) -> list[Span]:
        """Return the smooth parts of a span, in the span's direction."""
        low, high = sorted(span)
        ends = [low]
        for t in self.times:
            is_repeated = _coincide(t, ends[-1]) or _coincide(t, high)
            if low < t < high and not is_repeated:
                ends.append(t)
        ends.append(high)

        if span[0] >= span[1]:
            ends.reverse()
        return list(pairwise(ends))

    def split(self, nodes: Sequence[float]) -> Sequence[Sequence[float]]:
        """Return one grid for each segment, made of its two ends and the nodes between them."""
        if not self.times:
            return [nodes]

        direction = math.copysign(1, nodes[-1] - nodes[0])

        def index_of(t: float) -> int:
            return bisect_left(nodes, direction * t, key=lambda node: direction * node)

        grids = []
        for start, end in self.segments((nodes[0], nodes[-1])):
            inner = []
            for i in range(max(index_of(start), 1), index_of(end)):
                distance = min(abs(nodes[i] - start), abs(nodes[i] - end))
                step = min(abs(nodes[i] - nodes[i - 1]), abs(nodes[i + 1] - nodes[i]))
                if distance > _MIN_STEP_FRACTION * step:
                    inner.append(nodes[i])
            grids.append((start, *inner, end))
        return grids

    def inside(self, segment: Span) -> Span:
        """Return the lowest and the highest time at which to call the model on a segment.

        The model is never called exactly on a break, where it might answer for the other side.
        """
        low, high = sorted(segment)
        length = high - low
        return low + self._margin(low, length), high - self._margin(high, length)

    def _margin(self, t: float, length: float) -> float:
        """Return how far to stay from the end t of a segment, which is 0 unless t is a break."""
        index = bisect_left(self.times, t)
        neighbours = self.times[max(index - 1, 0) : index + 1]
        if not any(_coincide(t, neighbour) for neighbour in neighbours):
            return 0.0

        margin = self.roundoff * max(abs(t), length)
        if margin < length / 100:
            return margin
        # Far from zero, float32 cannot resolve the segment, so the model gets its times in float64.
        return min(4 * math.ulp(t), length / 4)


NO_BREAKS = Breaks()


def _coincide(s: float, t: float) -> bool:
    """Return whether two times are equal but for round-off."""
    return abs(s - t) <= 4 * math.ulp(t)
