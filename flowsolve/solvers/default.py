"""The default solver."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowsolve.ode import ODE, LinearODE
from flowsolve.plan import Plan
from flowsolve.solvers.base import PlannedSolver
from flowsolve.solvers.unipc import UniPC


@dataclass(frozen=True)
class Default(PlannedSolver):
    convergence_order = 2

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        return UniPC(3 if isinstance(ode, LinearODE) else 2, form="straight").plan(ode, times)
