"""The derivatives of a traced solve, each from a solve with its own error control.

Reverse mode solves the adjoint equation (see `../adjoint.py`). Forward mode solves the tangent
equation d(dy)/du = df/dy dy + df/dp dp together with the state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from flowsolve.arrays.types import Array
from flowsolve.solvers.adaptive.adams import Adams
from flowsolve.solvers.adaptive.adjoint import ONE_STEP_METHOD, adjoint_system
from flowsolve.solvers.adaptive.blocks import Blocks
from flowsolve.solvers.adaptive.control import Value
from flowsolve.solvers.adaptive.field import Field, Segment
from flowsolve.solvers.adaptive.method import ExplicitMethod, System
from flowsolve.solvers.adaptive.results import FIRST_DERIVATIVES_ONLY
from flowsolve.solvers.adaptive.tolerance import Tolerance
from flowsolve.solvers.adaptive.traced.loop import StepBuffer, TracedLoop

_MANY_SAVES = 8
"""From this many save times on, they are taken to lie too close for Adams to restart at each."""


class ForwardSolve(NamedTuple):
    """The arrays that a derivative needs from the forward solve.

    Attributes:
        segments: Its segments.
        floors: Those of its tolerance.
        buffer: Its latest steps.
        positions: The distance in u from the start to each result.
    """

    segments: Segment
    floors: Blocks
    buffer: StepBuffer | None
    positions: Array


@dataclass(frozen=True, eq=False)
class Equation:
    """An ODE with no tracer inside it. All that the model closes over is in `constants`.

    Attributes:
        field: The field that it was traced from.
        method: The method.
        f: The derivative, as a function of (constants, segment, y, s).
        rtol: The relative tolerance.
    """

    field: Field
    method: ExplicitMethod
    f: Callable[[Sequence[Array], Segment, Blocks, Value], Blocks]
    rtol: float

    def loop(self, constants: Sequence[Array], segments: Segment, floors: Blocks) -> TracedLoop:
        """Return the loop that solves it over these segments."""

        def system_for(segment: Segment) -> System:
            system = self.field.system(segment, Tolerance(self.rtol, floors))
            return replace(system, f=partial(self.f, constants, segment))

        return TracedLoop(self.method, system_for, segments, self.field.problem.settings.max_calls)


# Reverse mode


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def with_adjoint(
    equation: Equation, y: Blocks, constants: list[Array], forward: ForwardSolve, results: Blocks
) -> Blocks:
    """Return the stacked results of a solve from y, as functions of y and of the constants."""
    return results


@jax.custom_jvp
def _differentiable_once(inputs: Any) -> Any:
    """Return the inputs of a solve, and raise if its gradient is differentiated by them.

    The stored steps have no derivative, so a second derivative would silently lack their terms.
    """
    return inputs


@_differentiable_once.defjvp
def _raise_for_derivative_of_adjoint(primals: Any, tangents: Any) -> Any:
    raise TypeError(
        "the adjoint of an adaptive solve gives first derivatives only; pass adjoint=False and use "
        "jax.jacfwd twice, or set steps="
    )


def _keep_for_backward(equation: Equation, *arguments: Any) -> tuple[Blocks, Any]:
    y, constants, forward, results = jax.tree.map(lambda primal: primal.value, arguments)
    y, constants = _differentiable_once((y, constants))
    # Only the constants that are differentiated enter g. None marks the place of each other one.
    parameters = [primal.value if primal.perturbed else None for primal in arguments[1]]
    return results, (y, constants, parameters, forward)


def _backward(equation: Equation, kept: Any, cotangents: Blocks) -> tuple[Any, ...]:
    cotangents = list(map(_instantiate, cotangents))
    a, g = _BackwardSolve(equation, *kept).run(cotangents)
    return a, g, None, None


with_adjoint.defvjp(_keep_for_backward, _backward, symbolic_zeros=True)


class _BackwardSolve:
    """One solve of the adjoint equation, from the farthest result back to the start.

    When it has used up the steps in the buffer, it solves forwards again up to where it stands.
    """

    def __init__(
        self,
        equation: Equation,
        y: Blocks,
        constants: list[Array],
        parameters: list[Array | None],
        forward: ForwardSolve,
    ) -> None:
        self._equation = equation
        self._y = y
        self._constants = constants
        self._parameters = parameters
        self._forward = forward
        self._loop = equation.loop(constants, forward.segments, forward.floors)

    def run(self, cotangents: Blocks) -> tuple[Blocks, list[Array | None]]:
        """Return the gradients of the first state and of the parameters."""
        positions = self._forward.positions
        knots = jnp.concatenate([positions, self._loop.origins])
        _, unravel_a = ravel_pytree(self._y)
        g, unravel_g = ravel_pytree(self._parameters)

        # Scaled to a largest entry of 1, the squares in a norm stay within float32's range.
        jumps = jax.vmap(lambda blocks: ravel_pytree(blocks)[0])(cotangents)
        unit = lax.stop_gradient(jnp.max(abs(jumps), initial=0))
        unit = jnp.where(unit > 0, unit, 1)

        def jump_at(position: Value) -> Array:
            return jnp.where((positions == position)[:, None], jumps, 0).sum(0) / unit

        def cross_buffer(
            carry: tuple[Value, Blocks, StepBuffer],
        ) -> tuple[Value, Blocks, StepBuffer]:
            late, state, buffer = carry
            earliest = jnp.min(jnp.where(buffer.ends < jnp.inf, buffer.starts, late))

            def cross_interval(carry: tuple[Value, Blocks]) -> tuple[Value, Blocks]:
                late, (a, *g) = carry
                early = jnp.max(jnp.where(knots < late, knots, 0), initial=0)
                early = jnp.maximum(early, earliest)
                return early, self._cross(buffer, early, late, [a + jump_at(late), *g], unravel_a)

            early, state = lax.while_loop(lambda c: c[0] > earliest, cross_interval, (late, state))

            # Without any progress, the forward solve has failed.
            state = [jnp.where(early < late, vector, jnp.nan) for vector in state]
            early = jnp.where(early < late, early, 0)
            return early, state, self._solve_again(buffer, early)

        state = [jnp.zeros_like(jumps[0])]
        if g.size:
            state.append(jnp.zeros_like(g, jnp.result_type(g, positions)))
        assert self._forward.buffer is not None
        first = (jnp.max(positions), state, self._forward.buffer)
        _, state, _ = lax.while_loop(lambda carry: carry[0] > 0, cross_buffer, first)

        a = unit * (state[0] + jump_at(0))
        g = (unit * state[-1]).astype(g.dtype) if g.size else g
        return unravel_a(a), unravel_g(g)

    def _solve_again(self, buffer: StepBuffer, end: Value) -> StepBuffer:
        """Return the buffer of a forward solve that stops at this distance from the start."""
        loop = self._loop
        lengths = jnp.clip(end - loop.origins, 0, loop.segments.length)
        loop = replace(loop, segments=loop.segments._replace(length=lengths))
        emptied = buffer._replace(ends=jnp.full_like(buffer.ends, jnp.inf))
        refilled = loop.run(loop.begin(self._y)._replace(buffer=emptied)).buffer
        assert refilled is not None
        return refilled

    def _cross(
        self, buffer: StepBuffer, early: Value, late: Value, state: Blocks, unravel_a: Any
    ) -> Blocks:
        """Return a and g at the distance `early` from the start, given them at `late`."""
        equation, loop = self._equation, self._loop
        is_around = (loop.origins <= early) & (loop.segments.length > 0)
        index = jnp.argmax(jnp.where(is_around, loop.origins, -1))
        segment = loop.segment(index)
        forward_system = loop.system_for(segment)
        last_end = jnp.max(jnp.where(buffer.ends < jnp.inf, buffer.ends, 0))

        def f(y: Blocks, parameters: list[Array | None], s: Value) -> Blocks:
            pairs = zip(self._constants, parameters, strict=True)
            constants = [
                constant if parameter is None else parameter for constant, parameter in pairs
            ]
            return equation.f(constants, segment, y, s)

        def rates(state: Blocks, fraction: Value) -> Blocks:
            position = late - fraction * (late - early)
            is_ahead = buffer.ends >= jnp.minimum(position, last_end)
            slot = jnp.argmin(jnp.where(is_ahead, buffer.ends, jnp.inf))
            step = jax.tree.map(lambda stack: stack[slot], buffer)
            y = equation.method.interpolate(
                forward_system, step.interpolants, position - step.origins
            )

            _, vjp = jax.vjp(partial(f, s=position - loop.origins[index]), y, self._parameters)
            products = vjp(unravel_a(segment.direction * (late - early) * state[0]))
            pairs = zip(products, state, strict=False)
            return [ravel_pytree(product)[0].astype(vector.dtype) for product, vector in pairs]

        xp = equation.field.xp
        length_of = partial(_length, dtype=late.dtype)
        sizes = [parameter.size for parameter in jax.tree.leaves(self._parameters)]

        def lengths_in(g: Array) -> Array:
            parts = jnp.split(g, np.cumsum(sizes)[:-1])
            return jnp.concatenate([jnp.full(part.shape, length_of(part)) for part in parts])

        roundoff = equation.field.caller.roundoff or xp.eps
        system, slope = adjoint_system(
            rates, state, xp, length_of, lengths_in, equation.rtol, roundoff
        )
        if forward_system.max_step:
            limit = forward_system.max_step(early - loop.origins[index]) / (late - early)
            system.max_step = lambda s: limit

        method = equation.method
        if len(self._forward.positions) > _MANY_SAVES:
            method = ONE_STEP_METHOD if isinstance(method, Adams) else method
            system.first_step = 1.0

        one = jnp.ones(1, late.dtype)
        whole_way = Segment(0 * one, one, 0 * one, one, one, 0 * one, one)
        system.length = one[0]
        adjoint = TracedLoop(method, lambda _: system, whole_way, loop.max_calls)
        progress = adjoint.run(adjoint.begin(state), slope)
        return [jnp.where(progress.failed, jnp.nan, vector) for vector in progress.x]


# Forward mode


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_tangents(
    equation: Equation, y: Blocks, constants: list[Array], forward: ForwardSolve, results: Blocks
) -> Blocks:
    """Return the same as `with_adjoint`, for forward mode."""
    return results


@partial(with_tangents.defjvp, symbolic_zeros=True)
def _solve_tangents(equation: Equation, primals: Any, tangents: Any) -> tuple[Blocks, Blocks]:
    y, constants, forward, _ = primals
    dy = list(map(_instantiate, tangents[0]))
    varied = [i for i, tangent in enumerate(tangents[1]) if not isinstance(tangent, SymbolicZero)]
    dp = [tangents[1][i] for i in varied]
    count = len(y)
    length_of = partial(_length, dtype=forward.positions.dtype)

    # The tangent's error is relative to its own length, which may be zero at first.
    floor = 1e-12 * length_of(dy) + 1e-6 * length_of(dp) + 1e-30

    def system_for(segment: Segment) -> System:
        system = loop.system_for(segment)

        def f(y: Blocks, parameters: list[Array], s: Value) -> Blocks:
            changed = dict(zip(varied, parameters, strict=True))
            return equation.f([changed.get(i, c) for i, c in enumerate(constants)], segment, y, s)

        def both(x: Blocks, s: Value) -> Blocks:
            parameters = [constants[i] for i in varied]
            slope, tangent = jax.jvp(partial(f, s=s), (x[:count], parameters), (x[count:], dp))
            return slope + tangent  # type: ignore[no-any-return]

        def norms(errors: Sequence[Blocks], x: Blocks, floors: Blocks) -> list[Value]:
            sizes = system.norms(errors, x, floors)
            scale = length_of(x[count:]) + floor
            return [size + length_of(errors[i][count:]) / scale for i, size in enumerate(sizes)]

        return replace(system, f=both, norms=norms)

    loop = equation.loop(constants, forward.segments, forward.floors)
    order = jnp.argsort(forward.positions)
    lengths = jnp.clip(jnp.max(forward.positions) - loop.origins, 0, loop.segments.length)
    segments = loop.segments._replace(length=lengths)
    joint = TracedLoop(
        equation.method, system_for, segments, loop.max_calls, forward.positions[order]
    )

    progress = joint.run(joint.begin(y + dy))
    stacks = [stack[jnp.argsort(order)] for stack in progress.saved[count:]]
    results = with_tangents(equation, *primals)
    return results, [stack * jnp.where(progress.failed, jnp.nan, 1) for stack in stacks]


# Times


@jax.custom_jvp
def moved(x: Blocks, time: Value, velocity: Blocks) -> Blocks:
    """Return x, whose derivative by `time` is `velocity`. If none is taken, that costs no call."""
    return x


@partial(moved.defjvp, symbolic_zeros=True)
def _move(primals: Any, tangents: Any) -> tuple[Blocks, Blocks]:
    x, time, velocity = primals
    dx, dt, _ = tangents
    dx = list(map(_instantiate, dx))
    if not isinstance(dt, SymbolicZero):
        pairs = zip(dx, velocity, strict=True)
        dx = [tangent + (_one(time) * dt * rate).astype(tangent.dtype) for tangent, rate in pairs]
    return moved(x, time, velocity), dx


@jax.custom_jvp
def _one(time: Value) -> Value:
    """Return 1, and raise if that is differentiated."""
    return jnp.ones_like(time)


@_one.defjvp
def _raise_for_second_derivative(primals: Any, tangents: Any) -> Any:
    raise RuntimeError(FIRST_DERIVATIVES_ONLY)


def _instantiate(tangent: Any) -> Array:
    return jnp.zeros(tangent.shape, tangent.dtype) if isinstance(tangent, SymbolicZero) else tangent


def _length(arrays: Any, dtype: Any) -> Value:
    """Return the Euclidean length of all the arrays in a tree. Step sizes get no derivative."""
    squares = [jnp.sum(abs(array) ** 2) for array in jax.tree.leaves(lax.stop_gradient(arrays))]
    return jnp.sqrt(sum(squares, jnp.zeros((), dtype))).astype(dtype)
