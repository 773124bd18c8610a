"""The integration loop under `per_sample`, where each control value has an entry a sample."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.types import Array, State
from flowsolve.solvers.adaptive.calls import SampleCaller
from flowsolve.solvers.adaptive.control import NUMBERS, SampleControl, Value
from flowsolve.solvers.adaptive.dense import DenseOutput, SampleDenseOutput
from flowsolve.solvers.adaptive.events import Detector
from flowsolve.solvers.adaptive.field import Field, Segment
from flowsolve.solvers.adaptive.loop import Loop
from flowsolve.solvers.adaptive.method import Step, System


class SampleLoop(Loop):
    """One pass over the span, in which each sample has its own steps.

    All samples cross their first segment, then all their second, and so on.
    """

    def _dense_output(self, max_windows: float) -> DenseOutput | None:
        assert isinstance(self.field.xp, SampleControl)
        is_needed = max_windows or self.problem.save_times or self._settings.event
        return SampleDenseOutput(self.y, self.field.xp) if is_needed else None

    def _detectors(self) -> list[Detector]:
        assert isinstance(self.field.caller, SampleCaller)
        single = self.field.caller.single
        return [Detector(self._settings.event, single, one_value=True) for _ in self.t]

    def segments(self) -> list[tuple[Value, Value]]:
        starts, ends = self.problem.start.values, self.problem.end.values
        if not self.problem.breaks.times:
            return [(starts, ends)]

        # A sample with fewer breaks in its span gets empty segments at its end.
        rows = [self.problem.breaks.segments(span) for span in zip(starts, ends, strict=True)]
        count = max(map(len, rows))
        padded = [row + [(row[-1][1], row[-1][1])] * (count - len(row)) for row in rows]
        return [(start, end) for start, end in np.transpose(padded, (1, 2, 0))]

    def _remaining(self, segment: Segment) -> Segment | None:
        if self.detectors:
            has_stopped = np.array([detector.stop is not None for detector in self.detectors])
            start = np.where(has_stopped, self.t, segment.start)
            segment = self.field.segment(start, np.where(has_stopped, self.t, segment.end))
        return segment if np.any(segment.start != segment.end) else None

    def _observe(self, segment: Segment, system: System, step: Step) -> bool:
        if self.dense:
            self.dense.add(segment, system, step)
        if self.problem.ivp.recorder:
            self.problem.ivp.recorder.reach(math.nan, None)  # a tick of the progress bar
        if not self.detectors:
            return False

        starts, ends = self.t, self.field.time(segment, step.end)
        self.t = np.where(step.end > step.start, ends, starts)
        for i in np.flatnonzero(step.end > step.start).tolist():
            detector = self.detectors[i]
            detector.search(self._path_of(i, segment, system, step), starts[i], float(ends[i]))
            if detector.stop:
                self.t[i] = detector.stop.t
                system.length = np.where(np.arange(len(ends)) == i, step.end, system.length)
        return False

    def _path_of(self, sample: int, segment: Segment, system: System, step: Step) -> Any:
        """Return one sample's state inside a step, as a function of the time."""

        def own(value: Value) -> Value:
            if np.ndim(value) == 0:
                return value
            return value[sample].item() if value.ndim == 1 else value[:, sample : sample + 1]

        field = Field(
            self.problem, self.field.caller, self.field.blocks, NUMBERS, self.field.coordinates
        )
        segment = Segment(*map(own, segment))
        system = replace(system, xp=NUMBERS, direction=segment.direction)
        if hasattr(system, "origin"):
            system.origin = segment.origin
        interpolate = partial(
            step.method.interpolate, system, trees.map_leaves(own, step.interpolant())
        )
        return lambda t: field.to_state(interpolate(field.position(segment, float(t))), float(t))

    def _finish_segment(self, segment: Segment) -> None:
        if not any(detector.stop for detector in self.detectors):
            self.t = segment.end
            return
        assert self.dense is not None
        has_stopped = np.array([detector.stop is not None for detector in self.detectors])
        self.t = np.where(has_stopped, self.t, segment.end)
        at_event = self.dense.at(self.field.coordinate(self.t))
        self.y = self.field.xp.branch(has_stopped, lambda: at_event, lambda: self.y)

    def nodes(self) -> Array:
        """Return a row of nodes for each sample, filled up with NaN."""
        columns = [self.problem.start.values[None]]
        for segment, positions in self._positions:
            if positions:
                s = np.array(positions)
                has_moved = np.diff(s, axis=0, prepend=0.0) > 0
                columns.append(self.field.time(segment, np.where(has_moved, s, np.nan)))

        nodes = np.concatenate(columns).T
        is_missing = np.isnan(nodes)
        nodes = np.take_along_axis(nodes, np.argsort(is_missing, 1, kind="stable"), 1)
        counts = (~is_missing).sum(1)
        nodes[np.arange(len(nodes)), counts - 1] = self.t
        return nodes[:, : counts.max()]

    def saved_state(self, t: Value) -> State:
        return self.state_at(t)
