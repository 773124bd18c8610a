"""The contract that solvers fulfil, and their registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

from flowsolve.arrays.aliases import State
from flowsolve.equations.base import ODE
from flowsolve.equations.records import record_of
from flowsolve.plans import cache
from flowsolve.plans.grids import Grid, uniform
from flowsolve.plans.ivp import IVP
from flowsolve.plans.layout import Layout
from flowsolve.plans.program import Program
from flowsolve.registry import Registry

if TYPE_CHECKING:
    from flowsolve.plans.plan import Plan

Eta = float | Callable[[float], float]
"""How much noise the steps draw: 0 for the ODE, 1 for the reverse-time SDE. It may depend on t."""


class Solver(ABC):
    """Frozen settings. A solver keeps no state, so one object serves any number of solves.

    A new kind implements `run`, or subclasses `PlannedSolver` and implements `plan`.
    """

    convergence_order: int
    """What this configuration delivers at least: smooth, not stiff, away from singular ends."""
    is_adaptive: ClassVar[bool] = False
    """Whether it chooses its steps as it goes."""
    prefers_own_grid: ClassVar[bool] = False
    """Whether its grid should replace one that a pipeline passes without anybody's choosing."""
    options: ClassVar[tuple[str, ...]] = ()
    """The further arguments of `solve` that it reads from `IVP.options`."""

    @abstractmethod
    def run(self, ivp: IVP) -> tuple[State, Sequence[float]]:
        """The final state in the working dtype, and the nodes."""

    @property
    def fixed_steps(self) -> int | None:
        """Its number of steps, if it is bound to one grid."""
        return None

    @property
    def is_fitted(self) -> bool:
        """Whether it has measured one model, and so asks which it is given."""
        return False

    @property
    def needs_steps(self) -> bool:
        """Whether the caller must give `steps` or `times`."""
        return not self.is_adaptive and self.fixed_steps is None

    def default_grid(self, ode: ODE) -> Grid:
        return uniform

    def with_noise(self, eta: Eta) -> "Solver":
        """The same method with noise in its steps."""
        raise ValueError(
            f'{self} cannot add noise to its steps; leave eta= out, or use "default", "euler", '
            '"ddim", "dpmpp" or "unipc"'
        )

    def plan_for(self, ode: ODE, layout: Layout) -> "Plan":
        raise ValueError(
            f"{self} integrates by itself and has no plan; choose a Runge-Kutta or multistep "
            'solver, such as "default", "unipc" or "heun"'
        )

    def program_for(self, ode: ODE, layout: Layout) -> Program:
        """The plan, bound to the ODE."""
        return Program(self.plan_for(ode, layout), ode)


SOLVERS: Registry[Solver] = Registry(
    "solver",
    lambda entry: isinstance(entry, Solver),
    "a name, a plan or a solver such as fs.UniPC() or fs.StepSolver(step, order=1)",
)


def choose_solver(ode: ODE, solver: str | Solver | None, eta: Eta = 0.0) -> Solver:
    """The solver asked for; else the plan that a distilled model carries; else the default."""
    if eta:
        return choose_solver(ode, solver).with_noise(eta)
    record = record_of(ode.model)
    ode.check_record(record)
    if (steps := record.get("sample_steps")) is None:
        return SOLVERS.resolve("default" if solver is None else solver)
    euler, key = SOLVERS.resolve("euler"), ("student", steps)
    carried: Plan | None = cache.find(None, key)
    if carried is None:
        carried = euler.plan_for(ODE(lambda x, t: x), Layout(steps))
        cache.keep(None, key, carried)
    if solver not in (None, "default", "euler", euler, carried):
        raise ValueError(f"this model was distilled for {steps} Euler steps; leave solver= out")
    return carried
