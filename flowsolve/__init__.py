"""Solvers for flow and diffusion models, and for any x' = A(t) x + b(x, t)."""

from typing import TYPE_CHECKING

from flowsolve.grids import GRIDS as _GRIDS
from flowsolve.grids import Karras, LogSNR, Shifted
from flowsolve.ode import FlowODE, LinearODE
from flowsolve.operators import Diagonal
from flowsolve.plan import Plan
from flowsolve.planning import make_plan
from flowsolve.results import Solution, SolveError, Step
from flowsolve.schedules import RF, VP, Schedule
from flowsolve.schedules import SCHEDULES as _SCHEDULES
from flowsolve.solvers import SOLVERS as _SOLVERS
from flowsolve.solvers.integrators import StepSolver
from flowsolve.solvers.multistep import Multistep
from flowsolve.solvers.runge_kutta import RungeKutta
from flowsolve.solvers.unipc import UniPC
from flowsolve.solving import solve

if TYPE_CHECKING:
    from flowsolve.calibration.calibrating import calibrate
else:

    def __getattr__(name: str) -> object:
        """Calibration loads on first use, to keep the import short."""
        if name != "calibrate":
            raise AttributeError(f"module 'flowsolve' has no attribute {name!r}")
        from flowsolve.calibration.calibrating import calibrate

        return calibrate


register_solver, get_solver, solver_names = _SOLVERS.register, _SOLVERS.resolve, _SOLVERS.names
register_schedule = _SCHEDULES.register
register_grid = _GRIDS.register

__all__ = [
    "RF",
    "VP",
    "Diagonal",
    "FlowODE",
    "Karras",
    "LinearODE",
    "LogSNR",
    "Multistep",
    "Plan",
    "RungeKutta",
    "Schedule",
    "Shifted",
    "Solution",
    "SolveError",
    "Step",
    "StepSolver",
    "UniPC",
    "calibrate",
    "get_solver",
    "make_plan",
    "register_grid",
    "register_schedule",
    "register_solver",
    "solve",
    "solver_names",
]
