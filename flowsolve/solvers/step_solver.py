"""A solver from a user's step function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from flowsolve.arrays.broadcasting import spread, spread_each, zero_outside
from flowsolve.arrays.host import to_host
from flowsolve.arrays.types import Array, State, VectorField
from flowsolve.checks import whole_number
from flowsolve.equations.ode import BoundODE
from flowsolve.plans.ivp import IVP
from flowsolve.plans.per_sample import extent_of, sample_nodes
from flowsolve.plans.solver import Solver

_SUM_ROUNDOFF = 4e-16
"""The relative error with which t + h gives the end of a step."""
_FLOAT32_SUM_ROUNDOFF = 2e-7


@dataclass(frozen=True)
class StepSolver(Solver):
    """Any one-step method, given as the function that takes one step.

    It has no plan, so neither a `Stepper` nor a pipeline can drive it.

    Args:
        step: A function `step(f, x, t, h)` that returns the state at t + h. It may call the whole
            velocity `f(x, t)` any number of times, and must not change x. In a backward solve, h
            is negative. With times for each sample, t and h are arrays that broadcast against x.
        order: The method's convergence order. `save_at` interpolates to this order.

    Raises:
        TypeError: If `step` is no function, or `order` is no integer.
        ValueError: If `order` is less than 1.

    Example:
        >>> import flowsolve as fs
        >>> def midpoint(f, x, t, h):
        ...     return x + h * f(x + h / 2 * f(x, t), t + h / 2)
        >>> solution = fs.solve(lambda x, t: x, 1.0, solver=fs.StepSolver(midpoint, 2), steps=2)
        >>> solution.x, solution.calls
        (2.640625, 4)
    """

    step: Callable[[VectorField, State, float, float], State]
    order: int

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise TypeError(f"step must be a function of (f, x, t, h), not {self.step!r}")
        object.__setattr__(self, "convergence_order", whole_number("order", self.order))

    def run(self, ivp: IVP) -> tuple[State, Sequence[float]]:
        """Call the step function once for each step, and return the final state and the nodes."""
        if ivp.grid_spec.is_per_sample:
            return self._run_per_sample(ivp)

        nodes = self._nodes(ivp)
        ivp.begin(nodes, self.convergence_order)
        x = ivp.backend.start
        if len(nodes) == 1:
            return x, nodes

        breaks = ivp.grid_spec.breaks
        shorter_end_step = min(abs(nodes[1] - nodes[0]), abs(nodes[-1] - nodes[-2]))
        velocity = ivp.velocity(shorter_end_step)

        def f(x: State, t: float) -> State:
            """Return the velocity, at a time within the current step from `start` to `end`."""
            is_at_end = abs(t - end) <= _SUM_ROUNDOFF * (abs(start) + abs(end))
            t = end if is_at_end else float(t)
            if breaks.times:
                low, high = breaks.inside((start, end))
                t = min(max(t, low), high)
            return 1.0 * velocity(x, t)  # a copy, because models reuse their buffers

        for start, end in pairwise(nodes):
            x = ivp.backend.accept(self.step(f, x, start, end - start), "step function")
            ivp.reach(end, x)
        return x, nodes

    def _run_per_sample(self, ivp: IVP) -> tuple[State, Array]:
        """Do the same with a grid for each sample or token."""
        backend = ivp.backend
        nodes = sample_nodes(ivp.ode, ivp.grid_spec, backend)
        ivp.begin(extent_of(nodes), self.convergence_order)
        velocity = _PerSampleVelocity(ivp, nodes)

        x = backend.start
        for start, end in pairwise(nodes):
            f = partial(velocity.in_step, start, end)
            t, h = spread_each(backend, np.stack([start, end - start]))
            x = backend.accept(self.step(f, x, t, h), "step function")
            ivp.reach(end, x)
        return x, nodes

    def _nodes(self, ivp: IVP) -> Sequence[float]:
        """Return the grid's nodes, with the breaks among them."""
        single_node = ivp.grid_spec.single_node(ivp.ode)
        if single_node:
            return single_node

        grid = ivp.grid_spec.nodes(ivp.ode, self.default_grid)
        nodes = [grid[0]]
        for segment in ivp.grid_spec.breaks.split(grid):
            nodes += segment[1:]
        return nodes


class _PerSampleVelocity:
    """The f of a step function whose t is an array. It reads that t back from the device."""

    def __init__(self, ivp: IVP, nodes: Array) -> None:
        self._ivp = ivp
        self._bound = BoundODE(ivp.ode, ivp.backend, ivp.kwargs, ivp.on_data)

        # The shorter of each grid's first and last step, among those in which it moves.
        lengths = abs(np.diff(nodes, axis=0))
        first, last = (
            np.take_along_axis(each, (each > 0).argmax(axis=0)[None], axis=0)[0]
            for each in (lengths, lengths[::-1])
        )
        self._end_steps = np.minimum(first, last)

    def in_step(self, start: Array, end: Array, x: State, t: Array) -> State:
        """Return the velocity at times within the steps from `start` to `end`, or 0 if idle."""
        backend = self._ivp.backend
        times = to_host(backend.split(t)[0]).reshape(start.shape)
        roundoff = _SUM_ROUNDOFF if backend.is_double else _FLOAT32_SUM_ROUNDOFF
        for node in (start, end):
            times = np.where(abs(times - node) <= roundoff * (abs(start) + abs(end)), node, times)

        is_moving = start != end
        c = np.zeros(start.shape)
        d = np.zeros(start.shape)
        for index in zip(*is_moving.nonzero(), strict=True):
            query = self._ivp.ode.query("velocity", times[index], self._end_steps[index])
            times[index], c[index], d[index] = query

        self._ivp.calls += 1
        output = self._bound.output(x, times)
        output = zero_outside(backend, spread(backend, is_moving, is_mask=True), output)
        return self._bound.combine(spread(backend, c), spread(backend, d), x, output)
