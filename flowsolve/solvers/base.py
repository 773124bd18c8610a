"""The contract that solvers fulfil, and their registry."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from flowsolve.grids import Grid, uniform
from flowsolve.ode import ODE
from flowsolve.plan import Plan, Row
from flowsolve.registry import Registry


class Solver:
    """Frozen settings. A solver keeps no state, so one object serves any number of solves."""

    convergence_order: int
    """What this configuration delivers at least: smooth, not stiff, away from singular ends."""

    def default_grid(self, ode: ODE) -> Grid:
        return uniform


class PlannedSolver(Solver, ABC):
    """A solver that computes coefficients for a grid, and never touches an array."""

    @abstractmethod
    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        """The table for these nodes."""

    def _assemble(
        self, ode: ODE, times: Sequence[float], query_times: Sequence[float], rows: Sequence[Row]
    ) -> Plan:
        return Plan(
            tuple(times),
            tuple(query_times),
            tuple(rows),
            self.convergence_order,
            ode.schedule.name,
            ode.schedule.fingerprint,
            green=ode.green().pinned(times) if rows[0].form == "forcing" else None,
        )


def is_uniform(times: Sequence[float]) -> bool:
    """Whether the steps are equal but for the rounding of the nodes."""
    start, h = times[0], (times[-1] - times[0]) / (len(times) - 1)
    slack = 1e-15 * max(abs(start), abs(times[-1]))
    return all(abs(t - start - i * h) <= slack for i, t in enumerate(times))


SOLVERS: Registry[Solver | Plan] = Registry(
    "solver",
    lambda entry: isinstance(entry, Solver | Plan),
    "a name, a plan or a solver such as fs.UniPC() or fs.StepSolver(step, order=1)",
)
