"""A solver from a user's step function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from flowsolve.arrays.types import State, VectorField
from flowsolve.checks import whole_number
from flowsolve.plans.ivp import IVP
from flowsolve.plans.solver import Solver

_SUM_ROUNDOFF = 4e-16
"""The relative error with which t + h gives the end of a step."""


@dataclass(frozen=True)
class StepSolver(Solver):
    """Any one-step method, given as the function that takes one step.

    It has no plan, so neither a `Stepper` nor a pipeline can drive it.

    Args:
        step: A function `step(f, x, t, h)` that returns the state at t + h. It may call the whole
            velocity `f(x, t)` any number of times, and must not change x. In a backward solve, h
            is negative.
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

    def _nodes(self, ivp: IVP) -> Sequence[float]:
        """Return the grid's nodes, with the breaks among them."""
        if ivp.grid_spec.is_per_sample:
            raise ValueError(
                "a StepSolver's function takes one t and one h, so all samples need the same "
                "times; write the method as fs.RungeKutta or fs.Multistep"
            )
        single_node = ivp.grid_spec.single_node(ivp.ode)
        if single_node:
            return single_node

        grid = ivp.grid_spec.nodes(ivp.ode, self.default_grid)
        nodes = [grid[0]]
        for segment in ivp.grid_spec.breaks.split(grid):
            nodes += segment[1:]
        return nodes
