"""The `Solution` of a finished loop, with gradients to the times at which its states stand.

Moving the time of a state by d adds d x' to it, and moving the start by d takes d x' from the first
state. An event's time moves by -dg / (the rate of g along the path). Each term is added with a
shift d that is zero, but carries the gradient.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.types import Array, State, Time
from flowsolve.checks import finite_numbers
from flowsolve.solution import Occurrence, Solution
from flowsolve.solvers.adaptive.calls import Caller, SampleCaller, scale_samples
from flowsolve.solvers.adaptive.control import Value
from flowsolve.solvers.adaptive.events import Crossing
from flowsolve.solvers.adaptive.loop import Loop
from flowsolve.solvers.adaptive.problem import Problem, clip_to_span

FIRST_DERIVATIVES_ONLY = "span, save_at and an event's time have first derivatives only"

Attach = Callable[[Sequence[Value], Sequence[State]], Sequence[State]]
"""A function from times and the states at those times to the same states with gradients."""


def beside(problem: Problem, t: Value, towards: Value, xp: Any = np) -> Value:
    """Return a time just beside t, so that the model answers for one side of a jump at t."""
    roundoff = 2.0**-50 if problem.backend.is_double else 2.0**-22
    length = abs(towards - t)
    margin = roundoff * xp.maximum(abs(t), length)
    margin = xp.where(margin < length / 100, margin, xp.minimum(2.0**-50 * abs(t), length))
    time = t + xp.sign(towards - t) * margin
    return time.item() if xp is np and time.ndim == 0 else time


def moved_start(problem: Problem, caller: Caller) -> State:
    """Return the initial state, with the gradient of the start time if that needs one."""
    x = problem.backend.start
    if problem.start.source is None:
        return x
    caller.check_regular(problem.start.values)
    velocity = caller.velocity(x, beside(problem, problem.start.values, problem.end.values))
    return x - scale_samples(
        problem.backend, _shift_of(problem.start.source, problem.backend), velocity
    )


class Results:
    """Reads a loop's results.

    Args:
        loop: A loop that has finished or failed.
        attach: What gives the states their gradients, if they do not have them yet.
        has_failed: Whether the loop failed. The times then get no gradient.
    """

    def __init__(self, loop: Loop, attach: Attach | None = None, has_failed: bool = False) -> None:
        self._loop = loop
        self._problem = loop.problem
        self._backend = loop.problem.backend
        self._caller = loop.field.caller
        self._attach = attach or (lambda times, states: states)
        self._moves_times = not has_failed

    def solution(self) -> Solution:
        """Return the solution."""
        loop = self._loop
        nodes = loop.nodes()
        save_times, is_reached, saved = self._saved_states(nodes)
        crossings = self._passed_crossings()
        event_times = [self._times_of(row) for row in crossings]
        at_events = [self._state_of(row, t) for row, t in zip(crossings, event_times, strict=True)]

        # One adjoint solve serves all the states.
        times = [loop.t, *save_times, *event_times]
        x, *states = self._attach(times, [loop.field.to_state(loop.y, loop.t), *saved, *at_events])
        saved, at_events = states[: len(saved)], states[len(saved) :]

        stops = [detector.stop for detector in loop.detectors]
        x, end_shift = self._move_end(x, stops)
        events = []
        for row, t, state in zip(crossings, event_times, at_events, strict=True):
            events += self._occurrences(row, *self._move_with_events(state, t, row))
        events += self._occurrences(stops, x, end_shift)
        events.sort(key=lambda event: event.sample or 0)

        trajectory = None
        if self._problem.settings.save_at is not None:
            saved = self._move_saved(saved, save_times)
            if self._problem.saves_nodes:
                saved = [*saved[:-1], x]  # the last node moves with the end
            trajectory = self._stack(list(map(self._mask, saved, is_reached)))

        return Solution(
            x=self._backend.copy(x),
            calls=self._caller.calls,
            times=nodes,
            trajectory=trajectory,
            sample_calls=getattr(self._caller, "sample_calls", None),
            events=tuple(events),
            end=self._end_time(end_shift),
            interpolant=self._at if self._problem.settings.dense else None,
        )

    # Saved states

    def _saved_states(self, nodes: Array) -> tuple[list[Value], list[Value], list[State]]:
        """Return the times of the trajectory, whether each was reached, and the states."""
        loop, problem = self._loop, self._problem
        if problem.saves_nodes:
            times = nodes[: len(loop.node_states)].tolist()
            return (
                times,
                [True] * len(times),
                list(map(loop.field.to_state, loop.node_states, times)),
            )
        if problem.save_times is None:
            return [], [], []

        start = problem.start.values
        wanted, is_in_span = clip_to_span(problem.save_times.values, start, problem.end.values)
        is_reached = is_in_span & ((wanted - start) * (loop.t - wanted) >= 0)
        reached_times: Array = np.where(is_reached, wanted, start)
        times = reached_times.tolist() if problem.samples is None else list(reached_times)
        return times, list(is_reached), [loop.saved_state(t) for t in times]

    def _move_saved(self, states: Sequence[State], times: Sequence[Value]) -> list[State]:
        problem = self._problem
        if not self._moves_times or not problem.save_times or problem.save_times.source is None:
            return list(states)

        moved = []
        shifts = _shift_of(problem.save_times.source, self._backend)
        for x, t, shift in zip(states, times, shifts, strict=True):
            towards = np.where(t == problem.start.values, problem.end.values, problem.start.values)
            self._caller.check_regular(t)
            velocity = self._caller.velocity(x, beside(problem, t, towards))
            moved.append(x + scale_samples(self._backend, shift, velocity))
        return moved

    def _mask(self, x: State, is_reached: Value) -> State:
        """Return a state with NaN in the samples that did not reach its time.

        The NaN is selected and not computed, as it would otherwise spread through a gradient.
        """
        if np.all(is_reached):
            return x
        xp = self._backend.xp
        arrays = []
        for leaf, array in zip(self._backend.leaves, self._backend.split(x), strict=True):
            shape = np.shape(is_reached) + (1,) * (len(leaf.shape) - np.ndim(is_reached))
            arrays.append(
                xp.where(leaf.cast(np.reshape(is_reached, shape), xp.bool), array, math.nan)
            )
        return self._backend.join(arrays)

    def _stack(self, states: Sequence[State]) -> State:
        return self._backend.stack([self._backend.downcast(x) for x in states])

    def _at(self, t: Time) -> State:
        """`Solution.at`: return one state for a time, and a stack for several."""
        loop = self._loop
        is_list = isinstance(t, list | tuple) or getattr(t, "shape", ()) != ()
        times = []
        masks = []
        for wanted in finite_numbers("t", t if is_list else [t]):
            time, is_reached = clip_to_span(wanted, self._problem.start.values, loop.t)
            if not np.any(is_reached):
                raise ValueError(f"t = {wanted} is outside the span that was solved")
            times.append(time if self._problem.samples else float(time))
            masks.append(is_reached)

        states = self._attach(times, [loop.state_at(time) for time in times])
        states = list(map(self._mask, states, masks))
        return self._stack(states) if is_list else self._backend.copy(states[0])

    # Events and the end

    def _passed_crossings(self) -> list[list[Crossing | None]]:
        """Return the crossings that did not stop the solve. Row k has each path's k-th one."""
        paths = [[c for c in each.crossings if not c.is_terminal] for each in self._loop.detectors]
        count = max(map(len, paths), default=0)
        return [[path[k] if k < len(path) else None for path in paths] for k in range(count)]

    def _times_of(self, row: Sequence[Crossing | None]) -> Value:
        if self._problem.samples is None:
            return row[0] and row[0].t
        starts = self._problem.start.values
        return np.array([crossing.t if crossing else starts[i] for i, crossing in enumerate(row)])

    def _state_of(self, row: Sequence[Crossing | None], t: Value) -> State:
        return row[0].x if row[0] and self._problem.samples is None else self._loop.state_at(t)

    def _path(self, x: State, index: int) -> State:
        """Return the part of a state that the detector with this index follows."""
        return self._caller.sample(x, index) if isinstance(self._caller, SampleCaller) else x

    def _move_with_events(
        self, x: State, t: Value, row: Sequence[Crossing | None]
    ) -> tuple[State, Array]:
        """Return a state at events that moves with their times, and the shifts of those times."""
        backend, detectors = self._backend, self._loop.detectors
        if backend.library != "torch" or not self._moves_times:
            return x, None
        values = [
            crossing and detectors[i].value_with_gradient(crossing, self._path(x, i))
            for i, crossing in enumerate(row)
        ]
        if all(value is None for value in values):
            return x, None

        velocity = self._velocity_on_arrival(x, t, row)
        zero = 0.0 * backend.detach(next(value for value in values if value is not None))
        shifts = []
        for i, (crossing, value) in enumerate(zip(row, values, strict=True)):
            if crossing is None or value is None:
                shifts.append(zero)
                continue
            rate = detectors[i].rate(crossing, self._path(velocity, i))
            shifts.append(_shift_of(value, backend) * (-1 / rate if rate else 0.0))

        shift = backend.xp.stack(shifts) if self._problem.samples else shifts[0]
        return x + scale_samples(backend, shift, velocity), shift

    def _velocity_on_arrival(self, x: State, t: Value, row: Sequence[Crossing | None]) -> State:
        backend = self._backend
        self._caller.check_regular(t)
        times = np.array(t, ndmin=1)
        offsets = []
        for i, crossing in enumerate(row):
            offset = crossing.x_before - crossing.x if crossing else 0.0 * self._path(x, i)
            offsets.append([backend.detach(array) for array in backend.split(offset)])
            times[i] = crossing.t_before if crossing else times[i]

        if self._problem.samples is None:
            return self._caller.velocity(x + backend.join(offsets[0]), times.item())
        arrays = [backend.xp.concatenate(column) for column in zip(*offsets, strict=True)]
        return self._caller.velocity(x + backend.join(arrays), times)

    def _move_end(self, x: State, stops: Sequence[Crossing | None]) -> tuple[State, Array]:
        """Return a final state that moves with its time, and the shift of that time."""
        problem, t = self._problem, self._loop.t
        x, shift = self._move_with_events(x, t, stops) if any(stops) else (x, None)
        if problem.end.source is None or not self._moves_times or (stops and all(stops)):
            return x, shift

        end_shift = _shift_of(problem.end.source, self._backend)
        if any(stops):
            has_ended = [stop is None for stop in stops]
            end_shift = end_shift * self._backend.leaves[0].cast(has_ended, end_shift.dtype)
        self._caller.check_regular(t)
        velocity = self._caller.velocity(x, beside(problem, t, problem.start.values))
        x = x + scale_samples(self._backend, end_shift, velocity)
        return x, end_shift if shift is None else shift + end_shift

    def _end_time(self, shift: Array) -> Time:
        t = self._loop.t
        if isinstance(self._caller, SampleCaller):
            t = self._caller.time_vector(t)
        elif shift is None:
            return None
        return t if shift is None else t + shift

    def _occurrences(
        self, row: Sequence[Crossing | None], x: State, shift: Array
    ) -> list[Occurrence]:
        occurrences = []
        for i, crossing in enumerate(row):
            if crossing is None:
                continue
            sample = i if self._problem.samples else None
            t = crossing.t
            if shift is not None:
                t = t + (shift if sample is None else shift[i])
            state = self._backend.copy(self._path(x, i))
            occurrences.append(Occurrence(t, state, crossing.event, sample))
        return occurrences


def _shift_of(value: Array, backend: Backend) -> Array:
    """Return zeros that have the first derivatives of a torch tensor, and raise at a second one."""
    # Each torch.func transform adds one wrapper.
    unwrap = partial(backend.xp.func.debug_unwrap, recurse=False)
    inner = unwrap(value)
    if unwrap(inner) is not inner:
        raise RuntimeError(FIRST_DERIVATIVES_ONLY)

    shift = value - value.detach()
    if shift.requires_grad:
        shift.register_hook(partial(_guarded, value))
    return shift


def _guarded(value: Array, gradient: Array) -> Array:
    """Under `create_graph`, return a gradient that raises if it is differentiated by `value`."""
    zero = 0 * value
    if gradient is None or not zero.requires_grad:
        return gradient
    zero.register_hook(_raise_for_second_derivative)
    return gradient + zero


def _raise_for_second_derivative(_: Array) -> None:
    raise RuntimeError(FIRST_DERIVATIVES_ONLY)
