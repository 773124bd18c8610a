"""Solvers for flow and diffusion models, and for any x' = A(t) x + b(x, t)."""

from typing import TYPE_CHECKING

import lazy_loader

from flowsolve.arrays.brownian import Brownian
from flowsolve.arrays.operators import Diagonal
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.flow_map import FlowMap
from flowsolve.equations.linear import LinearODE
from flowsolve.equations.schedules import RF, VP, Schedule
from flowsolve.errors import SolveError
from flowsolve.plans.grids import Karras, LogSNR, Shifted
from flowsolve.plans.plan import Plan
from flowsolve.plans.stepper import Stepper
from flowsolve.registration import (
    get_solver,
    register_grid,
    register_schedule,
    register_solver,
    solver_names,
)
from flowsolve.solution import Occurrence, Solution, Step
from flowsolve.solvers.adaptive.events import Event
from flowsolve.solvers.adaptive.solver import EmbeddedRungeKutta
from flowsolve.solvers.multistep import Multistep
from flowsolve.solvers.runge_kutta import RungeKutta
from flowsolve.solvers.step_solver import StepSolver
from flowsolve.solvers.transitions import Transition, transition
from flowsolve.solvers.unipc import UniPC
from flowsolve.solving import make_plan, solve

if TYPE_CHECKING:
    from flowsolve.calibration.calibrating import calibrate
    from flowsolve.calibration.profile import Profile
else:  # calibration loads on first use, to keep the import short
    __getattr__ = lazy_loader.attach(
        __name__,
        submod_attrs={"calibration.calibrating": ["calibrate"], "calibration.profile": ["Profile"]},
    )[0]


__all__ = [
    "RF",
    "VP",
    "Brownian",
    "Diagonal",
    "EmbeddedRungeKutta",
    "Event",
    "FlowMap",
    "FlowODE",
    "Karras",
    "LinearODE",
    "LogSNR",
    "Multistep",
    "Occurrence",
    "Plan",
    "Profile",
    "RungeKutta",
    "Schedule",
    "Shifted",
    "Solution",
    "SolveError",
    "Step",
    "StepSolver",
    "Stepper",
    "Transition",
    "UniPC",
    "calibrate",
    "get_solver",
    "make_plan",
    "register_grid",
    "register_schedule",
    "register_solver",
    "solve",
    "solver_names",
    "transition",
]
