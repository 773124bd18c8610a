"""Dense output: the state at any time, from the accepted steps of a solve."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from flowsolve.solvers.adaptive.blocks import Blocks
from flowsolve.solvers.adaptive.control import SampleControl, Value
from flowsolve.solvers.adaptive.field import Segment
from flowsolve.solvers.adaptive.method import ExplicitMethod, Method, Step, System

STEPS_IN_A_WINDOW = 16


@dataclass
class _Window:
    """Consecutive steps of one segment, which can be dropped and solved again from their start.

    Attributes:
        system: The equation that the steps solve. Its position 0 is the segment's `offset`.
        start: The position in the segment at which the window starts.
        x: The state there.
        end: The position in the segment at which it ends.
    """

    segment: Segment
    system: System
    method: Method
    start: float
    x: Blocks
    end: float
    offset: float = 0.0
    steps: list[Step] = field(default_factory=list)

    def solve_again(self) -> None:
        """Take the window's steps anew. They differ from the first ones within the tolerance."""
        system = self.system
        shift = self.start - self.offset
        self.offset = self.start
        if shift:
            f, max_step = system.f, system.max_step
            system = replace(system, f=lambda x, s: f(x, s + shift), first_step=None)
            system.max_step = (lambda s: max_step(s + shift)) if max_step else None
        self.system = replace(system, length=self.end - self.start, may_switch=False)
        self.steps = list(self.method.steps(self.system, self.x, self.system.f(self.x, 0.0)))


class DenseOutput:
    """The steps of a solve whose samples share them.

    Args:
        x: The initial state.
        max_windows: How many windows of steps to hold. Of the others it keeps only the first state,
            as a checkpoint, and solves them again on demand.
    """

    def __init__(self, x: Blocks, max_windows: float = math.inf) -> None:
        self._first = x
        self._latest = x
        self._max_windows = max_windows
        self._windows: list[_Window] = []
        self._held: list[_Window] = []
        """The windows that hold steps and may drop them, the least recent first."""

    def add(self, segment: Segment, system: System, step: Step) -> None:
        """Append a step."""
        window = self._windows[-1] if self._windows else None
        is_continued = window and window.system is system and window.method is step.method
        if window is None or not is_continued or len(window.steps) == STEPS_IN_A_WINDOW:
            window = _Window(segment, system, step.method, step.start, self._latest, step.end)
            self._windows.append(window)
            if isinstance(step.method, ExplicitMethod) and type(system) is System:
                self._hold(window)
        if not isinstance(step.method, ExplicitMethod):
            step.interpolant()  # SciPy's solver forgets it with the next step

        window.steps.append(step)
        window.end = step.end
        self._latest = step.x

    def at(self, u: float) -> Blocks:
        """Return the state at the coordinate u, which lies in the part that was solved."""
        if not self._windows:
            return self._first

        def is_beyond(window: _Window) -> bool:
            return bool(window.end >= window.segment.direction * (u - window.segment.origin))

        index = bisect_left(self._windows, True, key=is_beyond)
        window = self._windows[min(index, len(self._windows) - 1)]
        s = window.segment.direction * (u - window.segment.origin)
        if s <= window.start:
            return window.x
        if not window.steps:
            self._hold(window)
            window.solve_again()

        # A node's time may miss its position by round-off.
        s -= window.offset
        slack = 2 * math.ulp(u)
        index = bisect_left(window.steps, s - slack, key=lambda step: step.end)
        step = window.steps[min(index, len(window.steps) - 1)]
        return step.x if s + slack >= step.end else step.at(window.system, s)

    def _hold(self, window: _Window) -> None:
        self._held.append(window)
        if len(self._held) > self._max_windows:
            self._held.pop(0).steps = []


@dataclass
class _SampleSegment:
    segment: Segment
    system: System
    steps: list[Step]
    stacked: Any = None


class SampleDenseOutput(DenseOutput):
    """The steps of a solve under `per_sample`. It holds them all."""

    def __init__(self, x: Blocks, xp: SampleControl) -> None:
        super().__init__(x)
        self._xp = xp
        self._segments: list[_SampleSegment] = []

    def add(self, segment: Segment, system: System, step: Step) -> None:
        if not self._segments or self._segments[-1].system is not system:
            self._segments.append(_SampleSegment(segment, system, []))
        self._segments[-1].steps.append(step)

    @np.errstate(all="ignore")  # from the samples that are not in a segment
    def at(self, u: Value) -> Blocks:
        """Return the state, in which each sample is at its own u."""
        x = self._first
        for part in self._segments:
            if part.stacked is None:
                ends = np.array([step.end for step in part.steps])
                part.stacked = ends, self._xp.stack([step.interpolant() for step in part.steps])
            ends, interpolants = part.stacked

            # A sample's position stays the same over rejections, so the first match was accepted.
            s = np.minimum(part.segment.direction * (u - part.segment.origin), ends[-1])
            interpolant = self._xp.gather(interpolants, (ends < s).sum(0))
            inside = part.steps[0].method.interpolate(
                part.system, interpolant, np.where(s > 0, s, np.nan)
            )
            x = self._xp.select(s > 0, inside, x)
        return x
