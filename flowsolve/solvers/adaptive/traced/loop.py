"""The integration loop in `lax.while_loop`. It repeats the same attempts as the loop on the host.

Every array has a fixed shape, so the steps are kept in a ring buffer, and a failure is a flag.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flowsolve.arrays.types import Array, DType
from flowsolve.solvers.adaptive.blocks import Blocks
from flowsolve.solvers.adaptive.control import ArrayControl, Value, apply_to_each
from flowsolve.solvers.adaptive.field import Segment
from flowsolve.solvers.adaptive.method import ExplicitMethod, Record, System, is_stuck
from flowsolve.solvers.adaptive.tolerance import Dips

_MIN_STEP_IN_ULPS = 4
_MAX_FORCED_STEPS = 16
"""A jump takes a few of the shortest steps. More in a row mean that the solution blows up."""
_EVENT_SAMPLES = 8
"""The number of places in each step at which the events are looked at."""


class TracedControl(ArrayControl):
    """The operations on traced scalars of one dtype."""

    minimum: Any = staticmethod(jnp.minimum)
    maximum: Any = staticmethod(jnp.maximum)
    power = staticmethod(jnp.power)

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.eps = float(np.finfo(dtype).eps)

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        return jnp.where(condition, if_true, if_false)

    def first(self, weights: list[Value], count: Value) -> list[Value]:
        # As one vector, they are computed once. XLA would repeat them in each of their users.
        vector = jnp.where(jnp.arange(len(weights)) < count, jnp.array(weights, self.dtype), 0)
        return list(lax.optimization_barrier(vector))  # type: ignore[no-untyped-call]

    def pick(self, values: Sequence[Value], index: Value) -> Value:
        if isinstance(values[-1], float):
            return jnp.array(values, self.dtype)[index]
        return lax.select_n(index.astype(jnp.int32), *values)

    def apply(self, function: Callable[..., Any], results: int, *arguments: Value) -> Any:
        """Call back to the host, where schedules are computed."""

        def on_host(*arrays: Array) -> list[Array]:
            return [each.astype(self.dtype) for each in apply_to_each(function, results, *arrays)]

        arrays = [lax.stop_gradient(jnp.asarray(value, self.dtype)) for value in arguments]
        shapes = [np.zeros((), self.dtype)] * results
        return jax.pure_callback(on_host, shapes, *arrays, vmap_method="broadcast_all")


class StepBuffer(NamedTuple):
    """The latest steps. Their ends are distances in u from the start of the span.

    Attributes:
        starts: Where each step starts.
        ends: Where it ends, or infinity if the slot is empty.
        origins: Where its segment starts.
        interpolants: Its interpolant.
    """

    starts: Array
    ends: Array
    origins: Array
    interpolants: Any


class Bracket(NamedTuple):
    """The search for the first event.

    Attributes:
        values: The events' values at `low`. They are 0 while within `event_roundoff` of it.
        found: Whether one changes its sign between `low` and `high`.
        low: A position in the latest step.
        high: A later one.
        interpolant: That of the latest step.
        segment: The index of its segment.
    """

    values: Array
    found: Value
    low: Value
    high: Value
    interpolant: Any
    segment: Value


class Progress(NamedTuple):
    """What the loop carries besides the method's record.

    Attributes:
        x: The state at the end of the latest segment.
        reached: The distance in u from the start to the latest node.
        steps: The number of accepted steps.
        calls: The number of model calls.
        forced: How many steps in a row had the shortest size.
        failed: Whether the steps or the calls ran out.
        saved: The states at the save positions, stacked.
        saved_count: How many of them have been reached.
        buffer: The latest steps, if they are wanted.
        bracket: The search for an event, if there are events.
        dips: The search for dips under the tolerance, if that is the default.
    """

    x: Blocks
    reached: Value
    steps: Value
    calls: Value
    forced: Value
    failed: Value
    saved: Blocks
    saved_count: Value
    buffer: StepBuffer | None
    bracket: Bracket | None
    dips: Dips | None


@dataclass
class TracedLoop:
    """A solve over several segments.

    Attributes:
        method: The method.
        system_for: A function that gives the equation over a segment.
        segments: The segments, with each field stacked along a first axis. Some may be empty.
        max_calls: The budget of model calls.
        save_positions: Rising distances in u from the start, at which to save the state.
        event_values: A function of (y, segment, s) that gives the values of all events.
        event_directions: The direction that counts, for each of those values.
        event_roundoff: For each value, the size under which it counts as zero at the start.
    """

    method: ExplicitMethod
    system_for: Callable[[Segment], System]
    segments: Segment
    max_calls: int
    save_positions: Array = None
    event_values: Callable[[Blocks, Segment, Value], Array] | None = None
    event_directions: Array = None
    event_roundoff: Array = None

    @property
    def origins(self) -> Array:
        """The distance in u from the start of the span to that of each segment."""
        return abs(self.segments.origin - self.segments.origin[0])

    def segment(self, index: Value) -> Segment:
        """Return one segment."""
        return Segment(*(field[index] for field in self.segments))

    def begin(self, x: Blocks, buffer_size: int = 0, dips: Dips | None = None) -> Progress:
        """Return the progress before the first step."""
        segment = self.segment(0)
        zero = jnp.zeros_like(segment.length)
        count = jnp.zeros((), int)
        no = jnp.zeros((), bool)

        def interpolant() -> Any:
            system = replace(self.system_for(segment), f=lambda x, s: x, first_step=zero)
            record = self.method.start(system, x, x)
            return self.method.interpolant(system, record, record)

        def zeros(*axes: int) -> Any:
            shapes = jax.eval_shape(interpolant)
            return jax.tree.map(lambda each: jnp.zeros((*axes, *each.shape), each.dtype), shapes)

        buffer = None
        if buffer_size:
            empty = jnp.full(buffer_size, jnp.inf, zero.dtype)
            buffer = StepBuffer(empty, empty, empty, zeros(buffer_size))
        bracket = None
        if self.event_values:
            first = self.event_values(x, segment, zero)
            values = jnp.where(abs(first) <= self.event_roundoff, 0, first)
            bracket = Bracket(values, no, zero, zero, zeros(), count)

        saves = 0 if self.save_positions is None else len(self.save_positions)
        saved = [jnp.broadcast_to(block, (saves, *block.shape)) for block in x]
        return Progress(x, zero, count, count, count, no, saved, count, buffer, bracket, dips)

    def run(self, progress: Progress, slope: Blocks | None = None) -> Progress:
        """Cross all segments. `slope` is the first derivative, if it is known."""
        count = len(self.segments.length)
        if count == 1:
            return self._cross(jnp.zeros((), int), progress, slope)
        return lax.fori_loop(0, count, self._cross, progress)  # type: ignore[no-any-return]

    def _cross(self, index: Value, progress: Progress, slope: Blocks | None = None) -> Progress:
        segment = self.segment(index)
        system = self.system_for(segment)
        counter = _CallCounter(system.f)
        system = replace(system, f=counter)

        if slope is None:
            slope = system.f(progress.x, jnp.zeros_like(segment.length))
        record = self.method.start(system, progress.x, slope)
        progress = progress._replace(calls=progress.calls + counter.take())

        def goes_on(carry: tuple[Record, Progress]) -> Value:
            record, progress = carry
            has_stopped = progress.failed | (progress.bracket.found if progress.bracket else False)
            return (record.s < system.length) & ~has_stopped

        def attempt(carry: tuple[Record, Progress]) -> tuple[Record, Progress]:
            before, progress = carry
            # float32 may be too coarse to locate a jump as finely as the tolerance asks.
            min_step = jnp.maximum(system.min_step, _MIN_STEP_IN_ULPS * system.xp.eps * before.s)
            current = replace(system, min_step=min_step)
            after, error = self.method.attempt(current, before)

            is_accepted = after.s > before.s
            calls = progress.calls + counter.take()
            forced = jnp.where(after.h <= min_step, progress.forced + 1, 0)
            is_spent = (calls >= self.max_calls) & (after.s < system.length)
            failed = is_spent | is_stuck(current, after, error) | (forced > _MAX_FORCED_STEPS)

            progress = self._observe(index, system, before, after, progress)
            counter.take()
            return after, progress._replace(
                steps=progress.steps + is_accepted.astype(int),
                calls=calls,
                forced=forced,
                failed=failed,
            )

        record, progress = lax.while_loop(goes_on, attempt, (record, progress))
        reached = jnp.where(record.s > 0, self.origins[index] + record.s, progress.reached)
        return progress._replace(x=record.x, reached=reached)

    def _observe(
        self, index: Value, system: System, before: Record, after: Record, progress: Progress
    ) -> Progress:
        """Show an attempt to all that want it. After a rejection, nothing changes."""
        is_accepted = after.s > before.s
        origin = self.origins[index]
        interpolant = self.method.interpolant(system, before, after)
        at = partial(self.method.interpolate, system, interpolant)

        if progress.buffer:
            end = jnp.where(is_accepted, origin + after.s, jnp.inf)
            entry = StepBuffer(origin + before.s, end, origin, interpolant)
            slot = progress.steps % len(progress.buffer.ends)
            write = partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
            buffer = jax.tree.map(
                lambda old, new: write(old, new.astype(old.dtype)), progress.buffer, entry
            )
            progress = progress._replace(buffer=buffer)
        if progress.dips:
            magnitudes = [abs(block)[None] for block in after.x]
            dips = progress.dips.after(jnp, magnitudes, is_accepted)
            progress = progress._replace(dips=dips)
        if progress.bracket:
            unchanged = progress.bracket
            bracket = self._search(index, progress.bracket, interpolant, at, before.s, after.s)
            progress = progress._replace(
                bracket=system.xp.branch(is_accepted, lambda: bracket, lambda: unchanged)
            )
        if self.save_positions is not None and len(self.save_positions):
            # Round-off may put the last save position just beyond the end.
            is_last = origin + system.length >= jnp.max(self.origins + self.segments.length)
            limit = jnp.where(is_last & (after.s >= system.length), jnp.inf, origin + after.s)
            progress = self._save(progress, lambda q: at(q - origin), is_accepted, limit)
        return progress

    def _save(
        self, progress: Progress, at: Callable[[Value], Blocks], is_accepted: Value, limit: Value
    ) -> Progress:
        positions = jnp.append(self.save_positions, jnp.nan)

        def is_due(carry: tuple[Value, Blocks]) -> Value:
            return is_accepted & (positions[carry[0]] <= limit)

        def save(carry: tuple[Value, Blocks]) -> tuple[Value, Blocks]:
            count, saved = carry
            pairs = zip(saved, at(positions[count]), strict=True)
            return count + 1, [stack.at[count].set(block) for stack, block in pairs]

        count, saved = lax.while_loop(is_due, save, (progress.saved_count, progress.saved))
        return progress._replace(saved=saved, saved_count=count)

    def crossed(self, before: Array, after: Array) -> Array:
        """Return, for each of the events' values, whether this change counts."""
        has_changed = (before != 0) & (jnp.sign(after) != jnp.sign(before))
        return has_changed & (self.event_directions * before <= 0)

    def _search(
        self,
        index: Value,
        bracket: Bracket,
        interpolant: Any,
        at: Callable[[Value], Blocks],
        start: Value,
        end: Value,
    ) -> Bracket:
        """Return the first part of a step in which an event occurs, or else its last part."""
        event_values = self.event_values
        assert event_values is not None
        positions = jnp.linspace(start, end, _EVENT_SAMPLES + 1)
        values = jax.vmap(lambda s: event_values(at(s), self.segment(index), s))(positions[1:])
        values = jnp.where((bracket.values == 0) & (abs(values) <= self.event_roundoff), 0, values)
        values = jnp.concatenate([bracket.values[None], values])

        has_crossing = self.crossed(values[:-1], values[1:]).any(1)
        found = has_crossing.any()
        part = jnp.argmax(has_crossing)
        latest = jnp.where(found, values[part], values[-1])
        return Bracket(latest, found, positions[part], positions[part + 1], interpolant, index)

    def locate(self, bracket: Bracket) -> tuple[Value, Value, Callable[[Value], Blocks]]:
        """Return the positions just before and after the event, and the path of its step."""
        event_values = self.event_values
        assert event_values is not None
        segment = self.segment(bracket.segment)
        at = partial(self.method.interpolate, self.system_for(segment), bracket.interpolant)

        def halve(_: Value, ends: tuple[Value, Value]) -> tuple[Value, Value]:
            low, high = ends
            middle = (low + high) / 2
            is_past = self.crossed(bracket.values, event_values(at(middle), segment, middle)).any()
            return jnp.where(is_past, low, middle), jnp.where(is_past, middle, high)

        bits = np.finfo(bracket.low.dtype).nmant
        low, high = lax.fori_loop(0, bits, halve, (bracket.low, bracket.high))
        return low, high, at


class _CallCounter:
    """Counts how often a derivative is traced, which is how often the traced code calls it."""

    def __init__(self, f: Callable[[Blocks, Value], Blocks]) -> None:
        self._f = f
        self._calls = 0

    def __call__(self, x: Blocks, s: Value) -> Blocks:
        self._calls += 1
        return self._f(x, s)

    def take(self) -> int:
        """Return the number of calls since the last `take`."""
        calls = self._calls
        self._calls = 0
        return calls
