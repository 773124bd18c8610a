"""One-call checks that a solver or a schedule does all that `solve` relies on."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise, product
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array, Time
from flowsolve.arrays.host import to_host
from flowsolve.equations.flow import PREDICTIONS
from flowsolve.equations.schedules import SCHEDULES, Schedule
from flowsolve.plans.grids import Grid
from flowsolve.plans.solver import Solver
from flowsolve.solving import solve
from flowsolve.testing.cases import Problem, rms
from flowsolve.testing.convergence import Method, as_solver, assert_order, describe
from flowsolve.testing.problems import GaussianMixture


def check_solver(
    solver: Method,
    order: float | None = None,
    *,
    grid: str | Grid | None = None,
    asarray: Callable[[Array], Array] = np.asarray,
) -> None:
    """Fail with every clause of the solver's contract that it breaks.

    `order` and `grid` are as in `assert_order`. Pass `asarray=torch.tensor` to try torch states.
    """
    __tracebackhide__ = True
    if order is None and callable(solver):
        raise TypeError("a step function declares no order; pass one, as in check_solver(step, 2)")
    method, backwards = as_solver(solver), Problem.random(span=(0.9, 0.1))
    clauses: dict[str, Callable[[], object]] = {
        "treats entries alike, in any shape and dtype": lambda: _any_state(method, asarray),
        "keeps no state between solves": lambda: _keeps_no_state(method),
        "calls the model only inside the span": lambda: _stays_inside(method),
    }
    if method.is_adaptive:
        solve(_logistic, 0.5, solver=method, span=(0, 0))  # a missing library is no broken clause
        clauses["follows the tolerance"] = lambda: _follows_tolerance(method)
    else:
        has_order = partial(assert_order, solver, order, grid=grid)
        clauses["has its order"] = has_order
        clauses["has its order backwards"] = lambda: has_order(problem=backwards)
        for schedule, prediction in [("rf", "velocity"), ("vp", "noise")]:
            crosses = partial(_crosses, method, SCHEDULES.resolve(schedule), prediction)
            clauses[f"takes a flow on {schedule} from end to end"] = crosses
    _enforce(f"the solver {describe(solver)}", clauses)


def check_schedule(schedule: str | Schedule) -> None:
    """Fail with every clause of the schedule's contract that it breaks."""
    __tracebackhide__ = True
    curve = SCHEDULES.resolve(schedule)
    clauses: dict[str, Callable[[], object]] = {
        "has a rising log-SNR, which time_at inverts": lambda: _rises(curve),
        "has rates that are the derivatives of alpha and sigma": lambda: _rates_match(curve),
        "has no kink": lambda: _is_smooth(curve),
        "keeps solvers at second order": lambda: [
            assert_order(solver, 2, schedule=curve, problem="flow") for solver in ("heun", "dpmpp")
        ],
    }
    for solver, prediction in product(("ddim", "euler"), PREDICTIONS):
        clauses[f"takes {solver} with {prediction} prediction from end to end"] = partial(
            _crosses, solver, curve, prediction
        )
    _enforce(f"the schedule {schedule if isinstance(schedule, str) else curve.name}", clauses)


def _enforce(subject: str, clauses: Mapping[str, Callable[[], object]]) -> None:
    __tracebackhide__ = True
    broken: dict[str, Exception] = {}
    for clause, check in clauses.items():
        try:
            check()
        except Exception as error:  # the user's code may raise anything
            broken[clause] = error
    if broken:
        crashes = [error for error in broken.values() if not isinstance(error, AssertionError)]
        lines = [f'"{clause}": {type(error).__name__}: {error}' for clause, error in broken.items()]
        message = "\n\n".join([f"{subject} breaks its contract", *lines])
        raise AssertionError(message) from (crashes[0] if crashes else None)


def _require(holds: object, complaint: str) -> None:
    """Unlike `assert`, this survives python -O."""
    if not holds:
        raise AssertionError(complaint)


def _logistic(x: Array, t: Time) -> Array:
    return (1 + t) * x * (1 - x)


def _options(solver: Solver) -> dict[str, Any]:
    return {"solver": solver} | ({} if solver.is_adaptive else {"steps": 32})


def _any_state(solver: Solver, asarray: Callable[[Array], Array]) -> None:
    values = np.linspace(0.1, 0.9, 6)
    tolerance = 5e-3 if solver.is_adaptive else 1e-4
    for x in (values.reshape(1, 2, 3), values.astype(np.float32), values + 0.2j):
        state = asarray(x)
        end = solve(_logistic, state, **_options(solver)).x
        alone = [solve(_logistic, entry, **_options(solver)).x for entry in x.ravel().tolist()]
        _require(
            np.abs(to_host(end).ravel() - alone).max() < tolerance,
            f"a {x.dtype} state of shape {x.shape} differs from its entries solved one by one",
        )
        error = rms(to_host(end) - 1 / (1 + (1 / x - 1) * np.exp(-1.5)))
        _require(error < 0.05, f"a {x.dtype} state ends {error:.2g} from the solution")


def _keeps_no_state(solver: Solver) -> None:
    x = np.array([0.2, 0.7])
    first = solve(_logistic, x, **_options(solver))
    solve(_logistic, x / 2, span=(0, 0.3), **_options(solver))
    again = solve(_logistic, x, **_options(solver))
    _require(np.array_equal(first.x, again.x), "the same solve gave another result the second time")


def _stays_inside(solver: Solver) -> None:
    def model(x: Array, t: float) -> Array:
        _require(0.2 <= t <= 0.7, f"it called the model at t = {t}, outside the span (0.2, 0.7)")
        return _logistic(x, t)

    for span in ((0.2, 0.7), (0.7, 0.2)):
        solve(model, np.array([0.5]), span=span, **_options(solver))


def _follows_tolerance(solver: Solver) -> None:
    problem = Problem.random()
    loose, tight = (
        rms(
            solve(problem.ode, problem.x, solver=solver, span=problem.span, rtol=tol, atol=tol).x
            - problem.answer[0]
        )
        for tol in (1e-3, 1e-5)
    )
    _require(
        tight < min(max(loose / 3, 1e-5), 1e-2),
        f"the errors at tolerances of 1e-3 and 1e-5 are {loose:.1e} and {tight:.1e}",
    )


def _crosses(solver: str | Solver, schedule: Schedule, prediction: str) -> None:
    """Gaussian data: a sample stays the same number of deviations from the mean."""
    mean, std, deviations = 0.3, 0.5, np.array([[-1.0], [2.0]])
    start, end = (
        alpha * mean + np.hypot(alpha * std, sigma) * deviations
        for alpha, sigma in map(schedule.scales, (0.0, 1.0))
    )
    ode = GaussianMixture([[mean]], std).ode(schedule, prediction)
    coarse, fine = (rms(solve(ode, start, solver=solver, steps=n).x - end) for n in (32, 256))
    _require(
        fine < max(0.7 * coarse, 1e-4),
        f"the error at t = 1 is {coarse:.1e} after 32 steps and {fine:.1e} after 256",
    )


_PROBES = ((np.arange(500) + 0.382) / 500).tolist()


def _rises(schedule: Schedule) -> None:
    levels = [schedule.log_snr(t) for t in _PROBES]
    for t, (before, level) in zip(_PROBES[1:], pairwise(levels), strict=True):
        _require(before < level < np.inf, f"the log-SNR is {level} at t = {t}, after {before}")
    for t, back in zip(_PROBES, map(schedule.time_at, levels), strict=True):
        _require(abs(back - t) < 1e-7, f"time_at(log_snr({t})) is {back}")


def _rates_match(schedule: Schedule) -> None:
    for t in _PROBES:
        h, rates = 1e-5 * min(t, 1 - t), np.array(schedule.rates(t))
        slopes = np.subtract(schedule.scales(t + h), schedule.scales(t - h)) / (2 * h)
        noise = 1e-14 * max(1.0, *schedule.scales(t)) / h
        _require(
            np.abs(rates - slopes).max() < 1e-4 * np.abs(slopes).max() + noise,
            f"at t = {t} the rates are {rates}, but alpha and sigma change by {slopes}",
        )


def _is_smooth(schedule: Schedule) -> None:
    """The change of slope between neighbouring cells shrinks with them, except at a kink."""

    def sharpest_turn(cells: int) -> tuple[float, float]:
        times = np.linspace(0.05, 0.95, cells + 1)
        scales = np.array([schedule.scales(t) for t in times.tolist()])
        turns = np.abs(np.diff(scales / scales.max(axis=0), 2, axis=0)).max(axis=1) * cells
        return turns.max(), times[turns.argmax() + 1]

    (coarse, _), (fine, t) = sharpest_turn(500), sharpest_turn(4000)
    _require(fine < 0.35 * coarse + 1e-9, f"the slope jumps near t = {t:.3f}; interpolate smoothly")
