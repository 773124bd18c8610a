"""The default for a `LinearODE`: UniPC, with as much history as the grid bears."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowsolve.equations.base import ODE
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.solvers.default.adams import is_rough
from flowsolve.solvers.unipc import UniPC

_UNSTABLE_JUMP = 8
"""A slope that is extrapolated over this many of its lengths magnifies the last correction."""
_SMOOTH, _ROUGH = UniPC(3), UniPC(1)


@dataclass(frozen=True)
class LinearRule(PlannedSolver):
    convergence_order = 2

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        return (_ROUGH if is_rough(times, _UNSTABLE_JUMP) else _SMOOTH).plan(ode, times)
