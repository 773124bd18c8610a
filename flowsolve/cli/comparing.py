"""`flowsolve compare`."""

import io
import math
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.host import to_host
from flowsolve.calibration.evidence import distances
from flowsolve.checks import one_of, whole_number
from flowsolve.cli.models import load_model
from flowsolve.cli.progress import progress_bar
from flowsolve.equations.base import ODE
from flowsolve.files import check_writable, write_atomically
from flowsolve.plans.grids import GRIDS, Grid
from flowsolve.plans.solver import Solver
from flowsolve.results import Solution, SolveError
from flowsolve.solvers import SOLVERS
from flowsolve.solving import solve

Errors = dict[str, list[float]]
"""Each solver's error within each budget of calls; infinite where it has no solve."""


def compare(arguments: Namespace) -> None:
    """Tabulate each solver's error against its model calls."""
    if plot := arguments.plot:
        kind = one_of("plot format", plot.suffix.lower(), (".png", ".svg", ".pdf"))
        check_writable(plot, overwrite=arguments.overwrite)
        figure = _figure()
    budgets = sorted({whole_number("--calls", calls, 1, 10_000) for calls in arguments.calls})
    ode, noise = load_model(arguments, arguments.samples)  # whose module may register names
    solvers, grid = _solvers(arguments.solvers), arguments.grid and GRIDS.resolve(arguments.grid)

    steps = max(200, 10 * budgets[-1])
    with backend_for(noise).no_grad():
        with progress_bar(total=steps, desc="reference", unit="step") as bar:
            truth = _flat(solve(ode, noise, steps=steps, callback=lambda step: bar.update()))
        table = {
            name: _errors(_runs(ode, noise, solver, grid, budgets), truth, budgets)
            for name, solver in progress_bar(iterable=solvers.items(), unit="solver")
        }
    twins = {} if arguments.solvers else _twins(table)
    best_first = sorted(table, key=lambda name: math.prod(table[name]))
    table = {name: table[name] for name in best_first if name not in twins}

    print(f"RMS distance from the solution with {steps} calls, mean of {len(noise)} samples")
    _print(table, budgets)
    if twins:
        print("On this model", ", ".join(f"{name} = {twin}" for name, twin in twins.items()))
    if plot:
        _draw(figure, budgets, table)
        figure.savefig(picture := io.BytesIO(), format=kind[1:], dpi=130)
        write_atomically(plot, picture.getvalue(), overwrite=arguments.overwrite)


def _solvers(names: Sequence[str] | None) -> dict[str, Solver]:
    """Those named, or else all that take a step count, the built-in ones first."""
    solvers = {
        name: SOLVERS.resolve(name) for name in names or [*SOLVERS.entries, *SOLVERS.names()]
    }
    return {name: solver for name, solver in solvers.items() if names or solver.needs_steps}


def _flat(solution: Solution) -> Array:
    return to_host(solution.x).reshape(len(solution.x), -1)


def _errors(runs: Iterable[Solution], truth: Array, budgets: Sequence[int]) -> list[float]:
    """For each budget, the error of the run with the most calls within it."""
    found = [(run.calls, distances(_flat(run), truth).mean()) for run in runs]
    return [
        max((run for run in found if run[0] <= budget), default=(0, math.inf))[1]
        for budget in budgets
    ]


def _print(table: Errors, budgets: Sequence[int]) -> None:
    width = max(map(len, ["calls", *table]))
    print("calls".ljust(width), *(f"{budget:>9}" for budget in budgets))
    for name, errors in table.items():
        print(name.ljust(width), *(f"{e:9.2e}" if e < math.inf else f"{'-':>9}" for e in errors))


def _twins(table: Errors) -> dict[str, str]:
    """Each solver whose errors repeat an earlier one's, as DDIM's do Euler's on a straight flow."""
    twins: dict[str, str] = {}
    for earlier, later in combinations(table, 2):
        if min(table[later]) < math.inf and np.allclose(table[earlier], table[later], 1e-3, 0):
            twins.setdefault(later, earlier)
    return twins


def _runs(
    ode: ODE, noise: Array, solver: Solver, grid: Grid | None, budgets: Sequence[int]
) -> Iterator[Solution]:
    """Solves that come as close to each budget as the solver can without passing it."""
    if solver.fixed_steps:
        yield solve(ode, noise, solver=solver)
    elif solver.is_adaptive:
        for tolerance in (10 ** (-half / 2) for half in range(1, 17)):
            try:
                yield solve(
                    ode, noise, solver=solver, rtol=tolerance, atol=tolerance, max_calls=budgets[-1]
                )
            except SolveError:
                return
    else:
        for budget in budgets:
            steps = budget
            while steps and (calls := _calls(solver, steps)) > budget:
                steps = min(steps - 1, -(-steps * budget // calls))
            with suppress(SolveError):  # a solver that fails on this model gets no figure
                if steps:
                    yield solve(ode, noise, solver=solver, steps=steps, grid=grid)


def _calls(solver: Solver, steps: int) -> int:
    """Counted on a free model: stages and start-up make them more than the steps."""
    return solve(lambda x, t: x, 1.0, solver=solver, steps=steps).calls


def _figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from error
    return Figure(figsize=(7, 4.5), layout="constrained")


def _draw(figure: Any, budgets: Sequence[int], table: Errors) -> None:
    axes = figure.subplots()
    lines = [axes.loglog(budgets, errors, "o-")[0] for errors in table.values()]
    axes.set(xlabel="model calls", ylabel="error")
    axes.set_xticks(budgets, labels=map(str, budgets))
    axes.set_xticks([], minor=True)
    for text in figure.legend(lines, table, loc="outside right upper").get_texts():
        text.set_parse_math(False)
