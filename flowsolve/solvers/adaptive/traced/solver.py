"""An adaptive solve in which the state, a time, or something inside the model is a JAX tracer.

The loop itself is never differentiated. Its results get their derivatives from `derivatives.py`.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.host import wants_gradient
from flowsolve.arrays.types import Array, State, Time
from flowsolve.equations.coordinates import PlainCoordinates
from flowsolve.errors import SolveError
from flowsolve.solution import Occurrence, Solution
from flowsolve.solvers.adaptive.blocks import ArrayBlocks, Blocks
from flowsolve.solvers.adaptive.calls import Caller, SampleKwargs
from flowsolve.solvers.adaptive.control import Value
from flowsolve.solvers.adaptive.events import call_event
from flowsolve.solvers.adaptive.field import Field, Segment
from flowsolve.solvers.adaptive.method import ExplicitMethod
from flowsolve.solvers.adaptive.problem import Problem, Times, clip_to_span
from flowsolve.solvers.adaptive.results import beside
from flowsolve.solvers.adaptive.roundoff import model_roundoff
from flowsolve.solvers.adaptive.tolerance import PROBE_FRACTIONS, Defaults, Dips
from flowsolve.solvers.adaptive.traced.derivatives import (
    Equation,
    ForwardSolve,
    moved,
    with_adjoint,
    with_tangents,
)
from flowsolve.solvers.adaptive.traced.loop import Progress, TracedControl, TracedLoop

# The buffer holds the steps for the backward pass. It is cleared in every solve, so it is small.
_BUFFER_VALUES = 2**15
_MIN_BUFFER_STEPS = 64
_MAX_BUFFER_STEPS = 4096
_MAX_REPEATS = 4
_EVENT_ROUNDOFF_IN_ULPS = 32


class _Outcome(NamedTuple):
    """The arrays of a solution. `event` is the index of the event that stopped it, or -1."""

    x: State
    t: Value
    trajectory: State
    calls: Value
    steps: Value
    failed: Value
    event: Value


def solve(problem: Problem) -> Solution:
    """Solve a problem under a JAX transform."""
    _check_traceable(problem)
    # Outside of any `jit`, this compiles one program and not each small operation.
    outcome = jax.jit(lambda: _solve_any(problem))()
    ends = jnp.stack([problem.start.values + 0 * outcome.t, outcome.t], -1)

    # Under `jax.grad` alone, the values are known.
    t, steps, calls, failed, event = lax.stop_gradient(
        (outcome.t, outcome.steps.max(), outcome.calls.max(), outcome.failed, outcome.event)
    )
    events = []
    if not wants_gradient(failed):
        calls = int(calls)
        if failed.any():
            raise SolveError(
                "the step size fell to zero or max_calls ran out; solve outside of JAX's "
                "transforms to learn the cause",
                float(t.ravel()[jnp.argmax(failed)]),
                int(steps) + 1,
                calls,
            )
        if problem.samples is None and event >= 0:
            events.append(Occurrence(outcome.t, outcome.x, int(event)))

    def at(t: Time) -> State:
        """The number of steps is unknown, so they cannot be kept. This solves again."""
        times = jnp.asarray(t)
        column = times.reshape(-1)
        if problem.samples:
            column = jnp.repeat(column[:, None], problem.samples, 1)
        again = copy.copy(problem)
        again.save_times = Times(lax.stop_gradient(column), column)
        trajectory = _solve_any(again).trajectory
        return trajectory if times.ndim else jax.tree.map(lambda stack: stack[0], trajectory)

    return Solution(
        x=outcome.x,
        calls=calls,
        times=lax.stop_gradient(ends),
        trajectory=outcome.trajectory,
        sample_calls=outcome.calls if problem.samples else None,
        events=tuple(events),
        end=outcome.t,
        interpolant=at if problem.settings.dense else None,
    )


def _check_traceable(problem: Problem) -> None:
    if not isinstance(problem.method, ExplicitMethod):
        raise TypeError(
            "SciPy's solvers cannot run under jit, vmap or grad; jit the model alone, or use "
            "another solver"
        )
    if problem.has_callback or problem.saves_nodes:
        raise TypeError(
            "under jit, vmap or grad the number of steps is not known; leave out callback=, and "
            "list the times in save_at"
        )
    if any(event.terminal != 1 for event in problem.settings.event):
        raise TypeError(
            "under jit, vmap or grad the number of events is not known; use terminal events, and "
            "start a new solve from each"
        )


def _solve_any(problem: Problem) -> _Outcome:
    """Solve a batch with shared steps, or map the solve over its samples."""
    if problem.samples is None:
        return _Solve(problem).outcome()

    backend = problem.backend
    kwargs = SampleKwargs(problem.ivp.kwargs, problem.settings.per_sample, problem.samples)

    def solve_one(index: Value) -> _Outcome:
        def row(array: Array) -> Array:
            return jnp.asarray(array)[index][None]

        def own(times: Times) -> Times:
            return Times(*(None if t is None else jnp.asarray(t)[..., index] for t in times))

        one = copy.copy(problem)
        one.backend = backend_for(
            backend.downcast(backend.join(list(map(row, backend.split(backend.start)))))
        )
        one.ivp = replace(problem.ivp, kwargs=kwargs.map(row))
        one.start = own(problem.start)
        one.end = own(problem.end)
        one.save_times = problem.save_times and own(problem.save_times)
        one.atols = [
            row(np.broadcast_to(atol, leaf.shape)) if np.ndim(atol) else atol
            for atol, leaf in zip(problem.atols, backend.leaves, strict=True)
        ]
        return _Solve(one).outcome()

    outcome = jax.vmap(solve_one)(jnp.arange(problem.samples))
    return outcome._replace(
        x=jax.tree.map(lambda array: array[:, 0], outcome.x),
        trajectory=jax.tree.map(lambda array: array[:, :, 0].swapaxes(0, 1), outcome.trajectory),
    )


class _TracedBlocks(ArrayBlocks):
    """One block for each array of the state. All have the precision of the control values."""

    def __init__(self, backend: Backend, xp: TracedControl) -> None:
        super().__init__(backend, on_host=False)
        self._dtype = xp.dtype

    def pack(self, x: State) -> Blocks:
        return [a.astype(jnp.promote_types(a.dtype, self._dtype)) for a in self.backend.split(x)]

    def _control_values(self, mean_squares: Array) -> list[Value]:
        return list(jnp.sqrt(mean_squares))


class _TracedCaller(Caller):
    """Calls the model with a traced time, for which the schedule's weights come from the host."""

    def __init__(self, problem: Problem, xp: TracedControl) -> None:
        super().__init__(problem)
        self._xp = xp

    def output(self, x: State, t: Value, with_linear_term: bool) -> State:
        backend = self._backend
        try:
            raw_output = self._bound.call_model(x, t[None] if self._problem.samples else t)
            linear_term = self._ode.linear_term(backend)
            linear_part = linear_term(x, t) if linear_term else None
        except jax.errors.JAXTypeError as error:
            error.add_note(
                "Under jit, vmap or grad, an adaptive solver traces the model, and t too. Write it "
                "with jax.numpy, and with jnp.where in place of `if`."
            )
            raise
        self.roundoff = model_roundoff(self._ode.model, backend, raw_output)
        output = backend.accept(raw_output)

        project = getattr(self._ode, "project", None)
        if project:
            c, d = self._xp.apply(self._ode.data_weights, 2, t)
            data = c * x + d * output
            change = backend.accept(project(backend.to_tree(data), t), "project function") - data
            output = output + jnp.where(d == 0, 0, 1 / d) * change
        return output if linear_part is None else linear_part + output

    def velocity(self, x: State, t: Value) -> State:
        output = self.output(x, t, True)
        if self._ode.prediction == "velocity":
            return output
        c, d = self._xp.apply(
            lambda t: self._ode.conversion("velocity", t) or (math.nan,) * 2, 2, t
        )
        return c * x + d * output


class _Solve:
    """A solve whose samples share their steps."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._backend = backend = problem.backend
        xp = TracedControl(np.finfo(backend.working_dtype).dtype)
        self._start = jnp.asarray(problem.start.values, xp.dtype)
        self._end = jnp.asarray(problem.end.values, xp.dtype)

        # The Green's function of a `LinearODE` is computed on the host, so A is applied directly.
        ode = problem.ode
        coordinates = PlainCoordinates() if ode.kind == "linear" else ode.straight_coordinates()
        if ode.kind == "flow" and problem.method.is_exponential:
            coordinates = ode.adaptive_coordinates((0.0, 1.0))
        self._caller = _TracedCaller(problem, xp)
        self._blocks = _TracedBlocks(backend, xp)
        self._owners: Array = None
        """The index of the event that each of the events' values belongs to."""
        self._field = Field(problem, self._caller, self._blocks, xp, coordinates)

    def outcome(self) -> _Outcome:
        """Solve, and return the results with their derivatives."""
        problem, field = self._problem, self._field
        start, end = self._start, self._end
        x = self._backend.start
        if problem.start.source is not None:
            x = self._moved(x, -problem.start.source, x, beside(problem, start, end, jnp))
        y = field.to_blocks(x, start)

        segments = self._segments()
        equation, constants, defaults = self._trace(y, segments)
        save_times = jnp.zeros(0, start.dtype)
        is_in_span = jnp.zeros(0, bool)
        if problem.save_times:
            wanted = jnp.asarray(problem.save_times.values, start.dtype)
            save_times, is_in_span = clip_to_span(wanted, start, end, jnp)
        positions = abs(jax.vmap(field.coordinate)(save_times) - segments.origin[0])
        order = jnp.argsort(positions)

        loop, progress, floors = self._run(
            equation, defaults, segments, positions[order], y, constants
        )
        last, t, stop = self._final_state(loop, progress)
        reached = (
            progress.reached
            if stop is None
            else jnp.where(stop.found, stop.position, progress.reached)
        )
        is_reached = is_in_span & (segments.direction[0] * (t - save_times) >= 0)

        # The results are the end and the saved states. One adjoint solve serves them all.
        pairs = zip(last, progress.saved, strict=True)
        stacks = [
            jnp.concatenate([block[None], saved[jnp.argsort(order)]]) for block, saved in pairs
        ]
        positions = jnp.append(reached, jnp.minimum(positions, reached))
        forward = ForwardSolve(segments, floors, progress.buffer, positions)
        attach = with_tangents if problem.settings.adjoint is False else with_adjoint
        stacks = attach(equation, y, constants, forward, stacks)

        x = field.to_state([stack[0] for stack in stacks], t)
        x, t = self._move_end(x, t, stop)
        trajectory = None
        if problem.save_times:
            sources = save_times if problem.save_times.source is None else problem.save_times.source
            saved = [stack[1:] for stack in stacks]
            trajectory = jax.vmap(self._saved_state)(saved, save_times, sources, is_reached)

        event = jnp.array(-1) if stop is None else jnp.where(stop.found, stop.event, -1)
        x = self._backend.downcast(x * jnp.where(progress.failed, jnp.nan, 1))
        return _Outcome(x, t, trajectory, progress.calls, progress.steps, progress.failed, event)

    def _segments(self) -> Segment:
        """Return the segments, stacked. Breaks outside the span make empty ones."""
        start, end = self._start, self._end
        breaks = jnp.array(self._problem.breaks.times, start.dtype)
        inner = clip_to_span(jnp.where(end >= start, breaks, breaks[::-1]), start, end, jnp)[0]
        edges = jnp.concatenate([start[None], inner, end[None]])
        segments = jax.vmap(self._field.segment)(edges[:-1], edges[1:])
        direction = jnp.where(end >= start, 1, -1).astype(start.dtype)
        return segments._replace(direction=jnp.broadcast_to(direction, segments.length.shape))

    def _trace(self, y: Blocks, segments: Segment) -> tuple[Equation, list[Array], Defaults]:
        """Trace the model once, and take out all that it closes over."""
        problem = self._problem
        segment = Segment(*(field[0] for field in segments))
        traced = jax.make_jaxpr(lambda segment, y, s: self._field.derivative(segment)(y, s))(
            segment, y, segment.length
        )
        jaxpr = traced.jaxpr

        def f(constants: Sequence[Array], segment: Segment, y: Blocks, s: Value) -> Blocks:
            position = jnp.asarray(s, segment.length.dtype)
            return jax.core.eval_jaxpr(jaxpr, constants, *segment, *y, position)

        assert isinstance(problem.method, ExplicitMethod)
        defaults = problem.default_tolerances(self._caller.roundoff)
        return Equation(self._field, problem.method, f, defaults.rtol), traced.consts, defaults

    def _run(
        self,
        equation: Equation,
        defaults: Defaults,
        segments: Segment,
        save_positions: Array,
        y: Blocks,
        constants: list[Array],
    ) -> tuple[TracedLoop, Progress, Blocks]:
        """Run the loop, without any derivative. Return it, its result and its floors."""
        problem = self._problem
        y, constants = lax.stop_gradient((y, constants))
        first = jnp.argmax(segments.length > 0)
        segment = Segment(*(field[first] for field in segments))
        slope = equation.f(constants, segment, y, 0.0)

        length = jnp.minimum(segments.length.sum(), problem.longest_drift)
        magnitudes = [abs(block) for block in y]
        reach = [length * abs(block) for block in slope]
        probe_calls = jnp.zeros((), int)

        def drift() -> list[Array]:
            positions = jnp.array(PROBE_FRACTIONS, length.dtype) * segment.length
            slopes = lax.map(lambda s: equation.f(constants, segment, y, s), positions)
            return [jnp.nan_to_num(length * abs(stack).max(0), nan=1.0) for stack in slopes]

        def probe(is_needed: Value) -> list[Array]:
            nonlocal probe_calls
            if is_needed is False:
                return reach
            probe_calls = jnp.where(is_needed, len(PROBE_FRACTIONS), 0)
            return lax.cond(is_needed, drift, lambda: reach)  # type: ignore[no-any-return]

        scale = self._field.scale(self._end)
        atols = [None if atol is None else atol / scale for atol in problem.atols]
        changes = [segment.direction * length * block for block in slope]
        floors = defaults.floors(jnp, atols, y, changes, probe)
        floors = [floor.astype(length.dtype) for floor in floors]

        def loop_with(floors: Blocks) -> TracedLoop:
            loop = replace(
                equation.loop(constants, segments, floors), save_positions=save_positions
            )
            return self._with_events(loop, segment, y, slope) if problem.settings.event else loop

        buffer_size = 0
        if problem.settings.adjoint is not False:
            buffer_size = _BUFFER_VALUES // max(math.prod(self._backend.shape), 1)
            buffer_size = min(max(buffer_size, _MIN_BUFFER_STEPS), _MAX_BUFFER_STEPS)
        dips = (
            Dips.begin(jnp, magnitudes, reach)
            if problem.watches_dips(self._caller.roundoff)
            else None
        )
        loop = loop_with(floors)
        begun = loop.begin(y, buffer_size, dips)._replace(calls=1 + probe_calls)
        if dips is None:
            return loop, loop.run(begun, slope), floors

        def needs_repeat(carry: tuple[Value, Progress, Blocks]) -> Value:
            count, progress, floors = carry
            assert progress.dips is not None
            flags = progress.dips.regrew(jnp, floors, defaults.rtol)
            regrew = jnp.array([each.any() for each in flags]).any()
            return (count == 0) | (regrew & ~progress.failed & (count <= _MAX_REPEATS))

        def solve_once(carry: tuple[Value, Progress, Blocks]) -> tuple[Value, Progress, Blocks]:
            count, progress, floors = carry
            assert progress.dips is not None
            floors = progress.dips.lower_floors(jnp, floors, defaults.rtol)
            progress = loop_with(floors).run(begun._replace(calls=progress.calls), slope)

            assert progress.dips is not None
            last = loop.segment(jnp.argmax(jnp.where(segments.length > 0, loop.origins, -1)))
            rates = equation.f(constants, last, progress.x, last.length)
            changes = [last.direction * length * rate for rate in rates]
            lost = progress.dips.lost(jnp, floors, defaults.rtol)
            dips = progress.dips.with_growth(jnp, lost, progress.x, changes)
            return count + 1, progress._replace(dips=dips, calls=progress.calls + 1), floors

        _, progress, floors = lax.while_loop(needs_repeat, solve_once, (0, begun, floors))
        return loop, progress, floors

    # Events

    def _event_rows(self, x: State, t: Value) -> list[Array]:
        """Return the values of each event as a vector."""
        outputs = [call_event(event, self._backend, x, t) for event in self._problem.settings.event]
        return [jnp.concatenate([jnp.ravel(g) for g in each]).astype(t.dtype) for each in outputs]

    def _with_events(
        self, loop: TracedLoop, segment: Segment, y: Blocks, slope: Blocks
    ) -> TracedLoop:
        field = self._field

        def values(y: Blocks, segment: Segment, s: Value) -> Array:
            t = field.time(segment, s)
            return lax.stop_gradient(jnp.concatenate(self._event_rows(field.to_state(y, t), t)))

        rows = self._event_rows(field.to_state(y, self._start), self._start)
        self._owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
        directions = np.array([event.direction for event in self._problem.settings.event])

        # A solve that goes on from an event starts on it, but for round-off.
        h = (
            _EVENT_ROUNDOFF_IN_ULPS
            * field.xp.eps
            * jnp.maximum(abs(segment.origin), segment.length)
        )
        nearby = [block + h * rate for block, rate in zip(y, slope, strict=True)]
        roundoff = abs(values(nearby, segment, h) - values(y, segment, 0 * h))
        return replace(
            loop,
            event_values=values,
            event_directions=directions[self._owners],
            event_roundoff=roundoff,
        )

    def _final_state(
        self, loop: TracedLoop, progress: Progress
    ) -> tuple[Blocks, Value, "_Stop | None"]:
        """Return the last blocks, their time, and the event that may have stopped the solve."""
        field, bracket = self._field, progress.bracket
        whole = field.segment(self._start, self._end)
        t = jnp.where(progress.failed, field.time(whole, progress.reached), self._end)
        if bracket is None:
            return progress.x, t, None

        assert loop.event_values is not None
        segment = loop.segment(bracket.segment)
        low, high, at = loop.locate(bracket)
        entry = jnp.argmax(loop.crossed(bracket.values, loop.event_values(at(high), segment, high)))

        def select(at_event: Any, otherwise: Any) -> Any:
            return field.xp.branch(bracket.found, lambda: at_event, lambda: otherwise)

        before = jnp.maximum(low - _EVENT_ROUNDOFF_IN_ULPS * field.xp.eps * high, bracket.low)
        stop = _Stop(
            found=bracket.found,
            position=loop.origins[bracket.segment] + high,
            entry=entry,
            event=jnp.asarray(self._owners)[entry],
            y_before=select(at(before), progress.x),
            t_before=field.time(segment, before),
        )
        return select(at(high), progress.x), select(field.time(segment, high), t), stop

    # Derivatives by times

    def _moved(self, x: State, time: Value, at: State, t: Value) -> State:
        """Return x, whose derivative by `time` is the velocity at the state `at` and the time t."""
        backend = self._backend
        velocity = self._caller.velocity(at, t)
        return backend.join(moved(list(backend.split(x)), time, list(backend.split(velocity))))

    def _move_end(self, x: State, t: Value, stop: "_Stop | None") -> tuple[State, Value]:
        """Return the final state and its time, which move with the span's end or with the event."""
        problem = self._problem
        source = problem.end.source
        t_before = beside(problem, t, self._start, jnp)
        if stop is None:
            if source is None:
                return x, t
            return self._moved(x, source, x, t_before), t + (source - lax.stop_gradient(source))

        backend = self._backend
        fixed = backend.join(lax.stop_gradient(list(backend.split(x))))
        t_before = jnp.where(stop.found, stop.t_before, t_before)
        x_before = x + (self._field.to_state(stop.y_before, t) - fixed)
        velocity = list(backend.split(self._caller.velocity(x_before, t_before)))

        def g(arrays: list[Array], t: Value) -> Value:
            return jnp.concatenate(self._event_rows(backend.join(arrays), t))[stop.entry]

        point = (list(backend.split(fixed)), t)
        tangent = [rate.astype(a.dtype) for rate, a in zip(velocity, point[0], strict=True)]
        rate = lax.stop_gradient(jax.jvp(g, point, (tangent, jnp.ones_like(t)))[1])
        factor = jnp.where(stop.found & (rate != 0), -1 / rate, 0)

        time = factor * g(list(backend.split(x)), t)
        if source is not None:
            time = jnp.where(stop.found, time, source)
        *arrays, t = moved([*backend.split(x), t], time, [*velocity, jnp.ones_like(t)])
        return backend.join(arrays), t

    def _saved_state(self, y: Blocks, t: Value, source: Value, is_reached: Value) -> State:
        x = self._field.to_state(y, t)
        assert self._problem.save_times is not None
        if self._problem.save_times.source is not None:
            towards = jnp.where(t == self._start, self._end, self._start)
            x = self._moved(x, source, x, beside(self._problem, t, towards, jnp))
        arrays = [jnp.where(is_reached, array, jnp.nan) for array in self._backend.split(x)]
        return self._backend.downcast(self._backend.join(arrays))


class _Stop(NamedTuple):
    """The event that stopped a solve, if one was `found`.

    Attributes:
        position: Its distance in u from the start.
        entry: Which value changed its sign, among those of all events.
        event: The index of the event.
        y_before: The blocks just before it, where the velocity has not jumped yet.
        t_before: Their time.
    """

    found: Value
    position: Value
    entry: Value
    event: Value
    y_before: Blocks
    t_before: Value
