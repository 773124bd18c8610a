"""From a solver, a grid and a span, given in any of the accepted ways, to a cached program."""

from collections.abc import Hashable
from dataclasses import fields, is_dataclass
from types import FunctionType
from typing import Any

import numpy as np

from flowsolve.backends import untraced
from flowsolve.checks import finite_numbers, whole_number
from flowsolve.executor import Program
from flowsolve.grids import GRIDS, Grid, Span, checked_times, grid_nodes
from flowsolve.ode import ODE, FlowODE, LinearODE, Model, as_ode
from flowsolve.plan import Plan
from flowsolve.records import record_of
from flowsolve.solvers import SOLVERS
from flowsolve.solvers.base import PlannedSolver, Solver

MAX_STEPS = 1_000_000
_CACHE_ENTRIES, _CACHE_CALLS = 64, 10_000
_programs: dict[Hashable, Program] = {}
_student_plans: dict[int, Plan] = {}


def make_plan(
    ode: ODE | Model,
    *,
    solver: str | Solver | Plan | None = None,
    steps: int | None = None,
    times: Any = None,
    grid: str | Grid | None = None,
    span: Any = None,
) -> Plan:
    """The plan that `solve` would run with these arguments. The model is not called."""
    ode = as_ode(ode)
    solver = choose_solver(ode, solver)
    if isinstance(solver, Plan):
        _check_plan_fits(solver, steps, times, grid, span)
        solver.check_ode(ode)
        return solver
    if not isinstance(solver, PlannedSolver):
        raise ValueError(
            f"{solver} integrates by itself and has no plan; choose a Runge-Kutta or multistep "
            'solver, such as "default", "unipc" or "heun"'
        )
    with untraced():
        return solver.plan(ode, choose_nodes(ode, solver, steps, times, grid, span))


def choose_solver(ode: ODE, solver: str | Solver | Plan | None) -> Solver | Plan:
    """The solver asked for; else the plan that a distilled model carries; else the default."""
    steps = record_of(ode.model).get("sample_steps")
    if steps is None:
        return SOLVERS.resolve("default" if solver is None else solver)
    carried = _student_plan(steps)
    if solver not in (None, "default", "euler", SOLVERS.entries["euler"], carried):
        raise ValueError(
            f"this model was distilled for {carried.steps} Euler steps; leave solver= out"
        )
    return carried


def _student_plan(steps: int) -> Plan:
    if steps not in _student_plans:  # torch.compile would trace through an lru_cache
        _student_plans[steps] = make_plan(lambda x, t: x, solver="euler", steps=steps)
    return _student_plans[steps]


def choose_span(ode: ODE, span: Any) -> Span:
    ends = ode.default_span if span is None else finite_numbers("span", span)
    if ends is None:
        raise ValueError("this ODE's time is the log-SNR; say where to solve, as in span=(-5, 5)")
    if len(ends) != 2:
        raise ValueError(f"span must be (start, end), not {span!r}; pass a grid's nodes as times=")
    if isinstance(ode, FlowODE) and not (min(ends) >= 0 and max(ends) <= 1):
        raise ValueError(f"a flow's times must lie in [0, 1], from noise to data, not {ends}")
    return ends[0], ends[1]


def choose_nodes(
    ode: ODE, solver: Solver, steps: int | None, times: Any, grid: str | Grid | None, span: Any
) -> tuple[float, ...]:
    if times is not None:
        if not (steps is None and grid is None and span is None):
            raise ValueError("times= is the whole grid; leave out steps=, grid= and span=")
        nodes = checked_times("times", times)
        whole_number("the number of steps", len(nodes) - 1, 1, MAX_STEPS)
        choose_span(ode, (nodes[0], nodes[-1]))
        return nodes
    if steps is None:
        raise ValueError("say how many steps to take with steps=, or give the nodes with times=")
    steps = whole_number("steps", steps, 1, MAX_STEPS)
    grid = solver.default_grid(ode) if grid is None else GRIDS.resolve(grid)
    return grid_nodes(grid, steps, choose_span(ode, span), ode.schedule)


def program_for(
    ode: ODE, solver: Solver | Plan, steps: Any, times: Any, grid: Any, span: Any
) -> Program:
    """Plan and bind, or find that it was done before."""
    cache: dict[Hashable, Program] | None
    key: Hashable
    if isinstance(solver, Plan):
        _check_plan_fits(solver, steps, times, grid, span)
        cache, key = solver.programs, ode.identity()
        if solver.green or isinstance(ode, LinearODE):
            solver.check_ode(ode)
    else:
        times = None if times is None else finite_numbers("times", times)
        span = None if span is None else choose_span(ode, span)
        steps = None if steps is None else whole_number("steps", steps, 1, MAX_STEPS)
        grid = None if grid is None else GRIDS.resolve(grid)
        cache = ode.programs() if isinstance(ode, LinearODE) else _programs
        key = ode.identity(), solver, steps, times, grid, span
    try:
        program = None if cache is None else cache.get(key)
    except TypeError:  # a user's grid or solver that cannot be hashed
        cache = program = None
    if program is None and isinstance(solver, Solver) and not _cannot_change(grid):
        nodes = choose_nodes(ode, solver, steps, times, grid, span)
        return program_for(ode, solver, None, nodes, None, None)
    if program is None:
        plan = make_plan(ode, solver=solver, steps=steps, times=times, grid=grid, span=span)
        program = Program(plan, ode)
        is_fixed = isinstance(solver, Plan) or _cannot_change(solver)
        if cache is not None and is_fixed and plan.calls <= _CACHE_CALLS:
            if len(cache) >= (1 if isinstance(ode, LinearODE) else _CACHE_ENTRIES):
                cache.clear()
            cache[key] = program
    return program


def _cannot_change(value: Any) -> bool:
    """Whether a solver or a grid is plain values and our own code, so that it may be a key.

    A user's function or object may give other results tomorrow, and still be equal to itself.
    """
    if isinstance(value, tuple):
        return all(map(_cannot_change, value))
    if not getattr(value, "__module__", "").startswith("flowsolve."):
        return value is None or isinstance(value, int | float | str | np.number)
    if is_dataclass(value):
        return all(_cannot_change(getattr(value, field.name)) for field in fields(value))
    return isinstance(value, FunctionType) and value.__closure__ is None


def _check_plan_fits(plan: Plan, steps: Any, times: Any, grid: Any, span: Any) -> None:
    if steps is not None and steps != plan.steps:
        raise ValueError(
            f"this plan or distilled model takes {plan.steps} steps, not {steps}; "
            "leave steps= out, or make one for that count"
        )
    if span is not None and finite_numbers("span", span) != plan.span:
        raise ValueError(f"this plan covers the span {plan.span}, not {span}; leave span= out")
    if grid is not None or (times is not None and finite_numbers("times", times) != plan.times):
        raise ValueError("a plan has its own grid; leave grid= and times= out")
