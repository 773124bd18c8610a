"""The default solver: one model call a step, with the grid and weights that suit the ODE's kind."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowsolve.equations.base import ODE
from flowsolve.plans.grids import Grid
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import Eta, Solver
from flowsolve.solvers.default.exponential import LinearRule
from flowsolve.solvers.default.flows import FlowRule, allowing_for_a_late_call
from flowsolve.solvers.default.matched import VarianceMatched
from flowsolve.solvers.default.plain import PlainRule

_RULES = {"flow": FlowRule(), "bare": PlainRule(), "linear": LinearRule()}


@dataclass(frozen=True)
class Default(PlannedSolver):
    convergence_order = 2
    prefers_own_grid = True

    def default_grid(self, ode: ODE) -> Grid:
        return _RULES[ode.kind].default_grid(ode)

    def with_noise(self, eta: Eta) -> Solver:
        return VarianceMatched(eta)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        return allowing_for_a_late_call(_RULES[ode.kind].plan(ode, times), ode.schedule)
