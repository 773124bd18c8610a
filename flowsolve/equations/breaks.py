"""Breaks: the times at which an ODE jumps. A solver lands on each, and starts afresh there."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from flowsolve.arrays.aliases import Span, Times
from flowsolve.checks import finite_numbers


class Breaks(NamedTuple):
    times: tuple[float, ...] = ()
    """Rising. Those outside a span are ignored."""
    roundoff: float = 0.0
    """The relative precision with which the model compares its time."""

    @classmethod
    def read(cls, times: Times | None, is_double: bool = False) -> "Breaks":
        if times is None:
            return NO_BREAKS
        rising = tuple(sorted(set(finite_numbers("breaks", times))))
        return cls(rising, 2.0**-50 if is_double else 2.0**-22)

    def stretches(self, span: Span) -> list[Span]:
        """The smooth parts of a span, in its direction."""
        low, high = sorted(span)
        ends: list[float] = []
        for t in self.times:
            if low < t < high and not any(_coincide(t, end) for end in (low, high, *ends[-1:])):
                ends.append(t)
        return list(pairwise([low, *ends, high][:: 1 if span[0] < span[1] else -1]))

    def split(self, nodes: Sequence[float]) -> Sequence[Sequence[float]]:
        """A grid for each stretch. A node that all but meets a break gives way to it."""
        if not self.times:
            return [nodes]
        sign, grids = math.copysign(1, nodes[-1] - nodes[0]), []
        for start, end in self.stretches((nodes[0], nodes[-1])):
            first, last = (bisect_left(nodes, sign * t, key=sign.__mul__) for t in (start, end))
            inner = [
                nodes[i]
                for i in range(max(first, 1), last)
                if min(abs(nodes[i] - start), abs(nodes[i] - end))
                > 1e-3 * min(abs(nodes[i] - nodes[i - 1]), abs(nodes[i + 1] - nodes[i]))
            ]
            grids.append((start, *inner, end))
        return grids

    def inside(self, stretch: Span) -> Span:
        """The lowest and highest time for the model, which is not asked on a break itself."""
        low, high = sorted(stretch)
        return low + self._margin(low, high - low), high - self._margin(high, high - low)

    def _margin(self, t: float, length: float) -> float:
        index = bisect_left(self.times, t)
        if not any(_coincide(t, near) for near in self.times[max(index - 1, 0) : index + 1]):
            return 0.0
        margin = self.roundoff * max(abs(t), length)
        # Far from zero, where float32 cannot resolve the stretch, times are passed in float64.
        return margin if margin < length / 100 else min(4 * math.ulp(t), length / 4)


NO_BREAKS = Breaks()


def _coincide(s: float, t: float) -> bool:
    return abs(s - t) <= 4 * math.ulp(t)
