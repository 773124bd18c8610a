"""A user's step function. It has no plan, so no pipeline can drive it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from flowsolve.arrays.aliases import Field, State
from flowsolve.checks import whole_number
from flowsolve.plans.ivp import IVP
from flowsolve.plans.solver import Solver


@dataclass(frozen=True)
class StepSolver(Solver):
    """Any method, from `step(f, x, t, h)`, which returns the state at t + h. It calls f(x, t)."""

    step: Callable[[Field, State, float, float], State]
    order: int

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise TypeError(f"step must be a function of (f, x, t, h), not {self.step!r}")
        self.__dict__["convergence_order"] = whole_number("order", self.order)

    def run(self, ivp: IVP) -> tuple[State, Sequence[float]]:
        nodes = ivp.layout.single_node(ivp.ode) or ivp.layout.nodes(ivp.ode, self.default_grid)
        grids = ivp.layout.breaks.split(nodes) if len(nodes) > 1 else []
        nodes = (nodes[0], *[t for grid in grids for t in grid[1:]])
        ivp.begin(nodes, self.convergence_order)
        x, accept, steps = ivp.backend.start, ivp.backend.accept, list(pairwise(nodes))
        velocity = ivp.velocity(min((abs(t - s) for s, t in steps[:1] + steps[-1:]), default=0.0))

        def f(x: State, t: float) -> State:
            at_end = abs(t - end) <= 4e-16 * (abs(start) + abs(end))  # start + h may round past it
            t = end if at_end else float(t)
            if ivp.layout.breaks.times:
                low, high = ivp.layout.breaks.inside((start, end))
                t = min(max(t, low), high)
            return 1.0 * velocity(x, t)  # a copy: models reuse buffers

        for start, end in steps:
            x = accept(self.step(f, x, start, end - start), "step function")
            ivp.reach(end, x)
        return x, nodes
