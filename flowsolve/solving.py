"""`solve` checks, chooses a solver, and lets it run."""

from collections.abc import Mapping, Sequence
from typing import Any

from flowsolve.arrays.aliases import Model, State, Times
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.noise import Rng
from flowsolve.equations.base import ODE, as_ode
from flowsolve.equations.breaks import Breaks
from flowsolve.failures import locate_failure
from flowsolve.plans.grids import Grid
from flowsolve.plans.ivp import IVP
from flowsolve.plans.layout import Layout
from flowsolve.plans.plan import Plan
from flowsolve.plans.recording import Callback, Recorder, SaveAt, recorder_for
from flowsolve.plans.solver import Eta, Solver, choose_solver
from flowsolve.results import Solution
from flowsolve.solvers.adaptive.adams import Adams

_OPTIONS = (
    *("solver", "steps", "times", "grid", "span", "breaks", "eta", "rng"),
    *("kwargs", "save_at", "callback", "progress"),
)


def solve(
    ode: ODE | Model,
    x: State,
    *,
    solver: str | Solver | None = None,
    steps: int | None = None,
    times: Times | None = None,
    grid: str | Grid | None = None,
    span: Times | None = None,
    breaks: Times | None = None,
    eta: Eta = 0.0,
    rng: Rng = None,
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
        solver: a registered name, a solver or a plan. The default makes one call a step. With
            `rtol` or another of the options below, and no `steps`, it is "adams".
        steps: the number of steps, on `grid` (a name or a function) or on the solver's own.
        times: the nodes themselves, in place of `steps`, `grid` and `span`.
        breaks: the times at which the ODE jumps. Each becomes a node, with a fresh start.
        eta: noise in a flow's steps: 0 is the ODE, 1 the reverse-time SDE. Or a function of t.
        rng: for that noise: a seed, the array library's generator or key, or one for each sample.
        save_at: times, or "nodes", at which to keep the state in `Solution.trajectory`.
        callback: receives a `Step` after each step.
        **options: for adaptive solvers: `rtol` (1e-5), `atol` (a number, or one for each entry),
            `max_calls` (100,000), `max_step`, `first_step`, `event` (stop where this function of
            (x, t) changes its sign), `dense` (for `Solution.at`), and `adjoint` (True for a
            module's parameters, or a list of them). For "adams" also `per_sample`.

    Raises:
        SolveError: if the result is not finite, the step falls to zero, or `max_calls` runs out.
    """
    backend = backend_for(x)
    layout = Layout(steps, times, grid, span)
    if breaks is not None:
        layout = layout._replace(breaks=Breaks.read(breaks, backend.is_double))
    if solver is None and steps is None and times is None and (options or breaks is not None):
        solver = "adams"
    ode = as_ode(ode).for_shape(backend.shape)
    solver = choose_solver(ode, solver, eta)
    for name in options:
        _check_option(solver, name)

    def attempt(backend: Backend, recorder: Recorder | None) -> Solution:
        ivp = IVP(ode, backend, layout, kwargs or {}, recorder, options, rng)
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
    breaks: Times | None = None,
    shape: Sequence[int] = (),
    eta: Eta = 0.0,
) -> Plan:
    """The plan that `solve` would run with these arguments. The model is not called.

    `shape` is the state's, from which a flow without `shift` guesses its data's scale.
    """
    ode = as_ode(ode).for_shape(tuple(shape))
    layout = Layout(steps, times, grid, span, Breaks.read(breaks))
    return choose_solver(ode, solver, eta).plan_for(ode, layout)


def _check_option(solver: Solver, name: str) -> None:
    if name in solver.options:
        return
    if name in Adams.options:
        owner = 'the solver "adams"' if solver.is_adaptive else "adaptive solvers"
        raise ValueError(f"{name}= is for {owner}: leave it out, or leave out solver= and steps=")
    choices = ", ".join(_OPTIONS + (solver.options or Adams.options))
    raise TypeError(f"solve has no option {name!r}; choose from {choices}")
