"""Measuring a solver's order of convergence."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from flowsolve.arrays.host import to_host
from flowsolve.checks import positive_number
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.grids import Grid
from flowsolve.plans.solver import Solver
from flowsolve.results import SolveError
from flowsolve.solvers import SOLVERS
from flowsolve.solvers.stepwise import StepSolver
from flowsolve.solving import solve
from flowsolve.testing.cases import Problem, Uneven, rms
from flowsolve.testing.report import OrderReport

Method = str | Solver | Callable[..., Any]
Problems = str | Problem | Sequence[str | Problem]

_FIRST_STEPS, _SLACK = 4, 0.25
# A weight that is off by 1e-3 shows only at h < 1e-3, which a short span reaches in few steps.
_SHORT_SPAN = (0.5, 0.5125)


def observed_order(
    solver: Method,
    *,
    problem: Problems | None = None,
    schedule: str | Schedule | None = None,
    grid: str | Grid | None = None,
    seed: int = 0,
) -> OrderReport:
    """Double the steps until the slope settles or round-off is reached, and report the errors.

    Args:
        solver: a registered name, a solver, or a function `step(f, x, t, h)`.
        problem: a `Problem`, a kind of `Problem.random`, or a list of them, of which the worst is
            reported. By default a bare callable, a flow and a `LinearODE`.
        schedule: the schedule of the library's flow, which is then the default problem.
        grid: by default a rough one, whose neighbouring steps differ up to twofold.
        seed: picks the library's problems.
    """
    needed = as_solver(solver).convergence_order - _SLACK
    return min(_reports(solver, problem, schedule, grid, seed, needed), key=_worst_first)


def assert_order(
    solver: Method,
    order: float | None = None,
    *,
    problem: Problems | None = None,
    schedule: str | Schedule | None = None,
    grid: str | Grid | None = None,
    seed: int = 0,
    slack: float = _SLACK,
) -> OrderReport:
    """Fail, with the table of errors, unless the observed order is at least `order - slack`.

    It also fails if no problem shows an order at all.

    `order` defaults to the one that the solver declares. The rest is as in `observed_order`.
    """
    __tracebackhide__ = True  # pytest shows the caller's line
    if order is None and callable(solver):
        raise TypeError("a step function declares no order; pass one, as in assert_order(step, 2)")
    order = as_solver(solver).convergence_order if order is None else order
    needed = positive_number("order", order) - (slack and positive_number("slack", slack))
    if needed <= 0:
        raise ValueError(f"any method has order {order:g} with slack={slack:g}; pass less slack")
    reports = []
    for report in _reports(solver, problem, schedule, grid, seed, needed):
        # A slope tends to its limit like h, so one still rising has about its last rise to go.
        to_come = min(report.drift, 0.5) if report.drift > 0 else 0.0
        if report.conclusive and report.slope + to_come < needed:
            raise AssertionError(f"expected order {order:g}\n{report}{_advice(report, grid)}")
        reports.append(report)
    worst = min(reports, key=_worst_first)
    if not worst.conclusive:
        raise AssertionError(
            f"inconclusive: this problem cannot show order {order:g}; use one that is harder, "
            f"or less stiff\n{worst}"
        )
    return worst


def as_solver(method: Method) -> Solver:
    if callable(method) and not isinstance(method, type | Solver):
        return StepSolver(method, order=1)
    solver = SOLVERS.resolve(method)  # type: ignore[arg-type]
    if solver.fixed_steps:
        raise ValueError(
            "a plan is fixed to one grid, so it cannot be refined; check the solver that made it, "
            "or read a calibrated plan's error in plan.report"
        )
    return solver


def describe(method: Method) -> str:
    if isinstance(method, str):
        return method
    step = method.step if isinstance(method, StepSolver) else method
    name = str(getattr(step, "__name__", step))
    return name if len(name) <= 120 else type(method).__name__


def _reports(
    method: Method,
    problem: Problems | None,
    schedule: str | Schedule | None,
    grid: str | Grid | None,
    seed: int,
    needed: float,
) -> Iterator[OrderReport]:
    solver = as_solver(method)
    if solver.is_adaptive:
        raise ValueError(
            f"{describe(method)} chooses its own steps, so it has no order on a grid; "
            "check_solver tests that its error follows the tolerance"
        )
    for each in _problems(problem, schedule, seed):
        yield _refine(solver, describe(method), each, Uneven() if grid is None else grid, needed)


def _problems(
    problem: Problems | None, schedule: str | Schedule | None, seed: int
) -> list[Problem]:
    def library(kind: str, **options: Any) -> Problem:
        return Problem.random(kind, seed, schedule=schedule or "rf", **options)

    if problem is None:
        kinds = ["flow"] if schedule else ["bare", "flow", "linear"]
        return [library(kinds[0], span=_SHORT_SPAN), *map(library, kinds)]
    listed = list(problem) if isinstance(problem, list | tuple) else [problem]
    if not listed or not all(isinstance(each, str | Problem) for each in listed):
        raise TypeError(
            f'problem must be Problem(ode, x), a kind such as "flow", or a list, not {problem!r}'
        )
    if schedule and "flow" not in listed:
        raise ValueError(
            'schedule= applies to problem="flow"; a problem of your own takes its schedule '
            "from its FlowODE, so leave schedule= out"
        )
    return [each if isinstance(each, Problem) else library(str(each)) for each in listed]


def _refine(
    solver: Solver, name: str, problem: Problem, grid: str | Grid, needed: float
) -> OrderReport:
    steps, errors = [_FIRST_STEPS], [_run(solver, problem, grid, _FIRST_STEPS)[0]]
    while True:
        steps.append(2 * steps[-1])
        error, size = _run(solver, problem, grid, steps[-1])
        errors.append(error)
        floor = max(problem.noise * size, problem.answer[1])
        report = OrderReport(name, problem.name, tuple(steps), tuple(errors), floor)
        resolved = error < size / 10 or (error < math.inf and abs(report.slope) < 0.005)
        settled = resolved and _has_settled(report, problem.min_steps, needed)
        if error <= floor or settled or 2 * steps[-1] > problem.max_steps:
            return report


def _has_settled(report: OrderReport, min_steps: int, needed: float) -> bool:
    """Error terms of two orders may cancel for a while, so a low slope needs firmer evidence."""
    slope, drift, steps = report.slope, report.drift, report.steps[-1]
    if steps >= min_steps and slope + min(drift, 0) >= needed:
        return abs(drift) < (0.03 if steps < 2 * min_steps else 0.2 if steps < 4 * min_steps else 1)
    return steps >= min_steps and abs(drift) < 0.03 and abs(slope - round(slope)) < 0.1


def _run(solver: Solver, problem: Problem, grid: str | Grid, steps: int) -> tuple[float, float]:
    """The error, and the solution's size, which is sampled inside too: both ends may be zero."""
    truth, (start, end) = problem.answer[0], problem.span
    inside = [start + 0.382 * (end - start)]
    try:
        with np.errstate(all="ignore"):
            solution = solve(
                problem.ode,
                problem.x,
                solver=solver,
                steps=steps,
                grid=grid,
                span=problem.span,
                save_at=inside,
            )
            error, middle = rms(to_host(solution.x) - truth), rms(solution.trajectory)
    except (SolveError, OverflowError):
        return math.inf, 0.0
    return error, max(rms(problem.x), rms(truth), middle if math.isfinite(middle) else 0.0)


def _worst_first(report: OrderReport) -> tuple[bool, float]:
    return not report.conclusive, report.slope


def _advice(report: OrderReport, grid: str | Grid | None) -> str:
    if report.errors[-1] == math.inf:
        return "\nThe solution is not finite: the method is unstable here, or the model gives NaN."
    if report.slope < 0.25:
        return (
            "\nThe error stalls: the method converges to another answer, or the model, the "
            "schedule or exact= is good only to this level; then raise Problem(..., noise=)."
        )
    if abs(report.drift) > 0.1:
        return "\nThe slope has not settled: a small term of lower order may be taking over."
    if grid is None:
        return '\nThe grid is uneven. If the method needs equal steps, pass grid="uniform".'
    return ""
