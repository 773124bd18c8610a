"""`solve` checks, chooses a solver, and lets it run."""

from collections.abc import Mapping, Sequence
from typing import Any

from flowsolve.arrays.aliases import Model, State, Times
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.dispatch import backend_for
from flowsolve.equations.base import ODE, as_ode
from flowsolve.failures import locate_failure
from flowsolve.plans.grids import Grid
from flowsolve.plans.ivp import IVP
from flowsolve.plans.layout import Layout
from flowsolve.plans.plan import Plan
from flowsolve.plans.recording import Callback, Recorder, SaveAt, recorder_for
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve.results import Solution
from flowsolve.solvers.adaptive import Adaptive

_OPTIONS = ("solver", "steps", "times", "grid", "span", "kwargs", "save_at", "callback", "progress")


def solve(
    ode: ODE | Model,
    x: State,
    *,
    solver: str | Solver | None = None,
    steps: int | None = None,
    times: Times | None = None,
    grid: str | Grid | None = None,
    span: Times | None = None,
    kwargs: Mapping[str, Any] | None = None,
    save_at: SaveAt = None,
    callback: Callback | None = None,
    progress: bool = False,
    **options: Any,
) -> Solution:
    """Solve from the state x over `span`, by default from t = 0 (noise) to t = 1 (data).

    Args:
        ode: a velocity `f(x, t, **kwargs)`, a `FlowODE` or a `LinearODE`.
        x: a number, a NumPy, torch or JAX array, or tuples and dicts of them. It is not changed.
        solver: a registered name, a solver or a plan. The default makes one call a step.
        steps: the number of steps, on `grid` (a name or a function) or on the solver's own.
        times: the nodes themselves, in place of `steps`, `grid` and `span`.
        save_at: times, or "nodes", at which to keep the state in `Solution.trajectory`.
        callback: receives a `Step` after each step.
        **options: for adaptive solvers: `rtol` (1e-5), `atol` (1e-7, and less for a small state),
            `max_calls` (100,000), and `adjoint`: True for a module's parameters, or a list of them.

    Raises:
        SolveError: if the result is not finite, or `max_calls` runs out.
    """
    backend, layout = backend_for(x), Layout(steps, times, grid, span)
    ode = as_ode(ode).for_shape(backend.shape)
    solver = choose_solver(ode, solver)
    for name in options:
        _check_option(solver, name)

    def attempt(backend: Backend, recorder: Recorder | None) -> Solution:
        ivp = IVP(ode, backend, layout, kwargs or {}, recorder, options)
        try:
            return ivp.solution(*solver.run(ivp))
        finally:
            if recorder:
                recorder.close()

    solution = attempt(backend, recorder_for(backend, save_at, callback, progress))
    if not backend.is_finite(solution.x):
        raise locate_failure(x, solution, attempt)
    return solution


def make_plan(
    ode: ODE | Model,
    *,
    solver: str | Solver | None = None,
    steps: int | None = None,
    times: Times | None = None,
    grid: str | Grid | None = None,
    span: Times | None = None,
    shape: Sequence[int] = (),
) -> Plan:
    """The plan that `solve` would run with these arguments. The model is not called.

    `shape` is the state's, from which a flow without `shift` guesses its data's scale.
    """
    ode = as_ode(ode).for_shape(tuple(shape))
    return choose_solver(ode, solver).plan_for(ode, Layout(steps, times, grid, span))


def _check_option(solver: Solver, name: str) -> None:
    if name in solver.options:
        return
    if name in Adaptive.options:
        raise ValueError(
            f'{name}= is for adaptive solvers: pass solver="dopri5", or leave it out and set steps='
        )
    choices = ", ".join(_OPTIONS + (solver.options or Adaptive.options))
    raise TypeError(f"solve has no option {name!r}; choose from {choices}")
