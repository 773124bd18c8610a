"""The public functions that give names to solvers, schedules and grids, and look them up."""

from flowsolve.equations.schedules import SCHEDULES, Schedule
from flowsolve.plans.grids import GRIDS, Grid
from flowsolve.plans.solver import Solver
from flowsolve.solvers import SOLVERS


def register_solver(name: str, entry: Solver, *, replace: bool = False) -> None:
    """Make a solver available by name, wherever a `solver=` is taken.

    A package can declare an entry point in the group `flowsolve.solvers` instead.

    Args:
        name: the name to give it.
        entry: a solver, such as a `RungeKutta`, `Multistep`, `StepSolver`, `UniPC` or `Plan`.
        replace: whether it may take the name of another solver.

    Returns:
        None. The name lasts until the process ends.

    Raises:
        TypeError: if `name` is not a non-empty string, or `entry` is not a solver.
        ValueError: if the name is taken and `replace` is false.

    Example:
        >>> import flowsolve as fs
        >>> ralston = fs.RungeKutta(a=[[2 / 3]], b=[1 / 4, 3 / 4], c=[0, 2 / 3], order=2)
        >>> fs.register_solver("my-ralston", ralston)
        >>> round(fs.solve(lambda x, t: x, 1.0, solver="my-ralston", steps=10).x, 3)
        2.714
    """
    SOLVERS.register(name, entry, replace=replace)


def register_schedule(name: str, entry: Schedule, *, replace: bool = False) -> None:
    """Make a noise schedule available by name, wherever a `schedule=` is taken.

    A package can declare an entry point in the group `flowsolve.schedules` instead.

    Args:
        name: the name to give it.
        entry: a `Schedule`.
        replace: whether it may take the name of another schedule.

    Returns:
        None. The name lasts until the process ends.

    Raises:
        TypeError: if `name` is not a non-empty string, or `entry` is not a `Schedule`.
        ValueError: if the name is taken and `replace` is false.

    Example:
        >>> import flowsolve as fs
        >>> fs.register_schedule("my-quadratic", fs.Schedule(lambda t: t * t, lambda t: 1 - t * t))
        >>> fs.FlowODE(lambda x, t: x, "my-quadratic").schedule.scales(0.5)
        (0.25, 0.75)
    """
    SCHEDULES.register(name, entry, replace=replace)


def register_grid(name: str, entry: Grid, *, replace: bool = False) -> None:
    """Make a grid available by name, wherever a `grid=` is taken.

    A package can declare an entry point in the group `flowsolve.grids` instead.

    Args:
        name: the name to give it.
        entry: a function `grid(steps, span, schedule)` that returns `steps + 1` times, from the
            start of the span to its end.
        replace: whether it may take the name of another grid.

    Returns:
        None. The name lasts until the process ends.

    Raises:
        TypeError: if `name` is not a non-empty string, or `entry` is not a function.
        ValueError: if the name is taken and `replace` is false.

    Example:
        >>> import flowsolve as fs
        >>> def squares(steps, span, schedule):
        ...     start, end = span
        ...     return [start + (end - start) * (i / steps) ** 2 for i in range(steps + 1)]
        >>> fs.register_grid("my-squares", squares)
        >>> fs.solve(lambda x, t: x, 1.0, steps=2, grid="my-squares").times.tolist()
        [0.0, 0.25, 1.0]
    """
    GRIDS.register(name, entry, replace=replace)


def get_solver(name: str | Solver) -> Solver:
    """Return the solver that is registered under a name.

    Args:
        name: one of `solver_names()`. A solver may be passed too, and is returned as it is.

    Returns:
        The solver, which can be passed as `solver=`.

    Raises:
        ValueError: if no solver has this name.
        TypeError: if `name` is neither a string nor a solver.
        ImportError: if an installed package declares the name but fails to load, or two do.

    Example:
        >>> import flowsolve as fs
        >>> fs.get_solver("rk4").convergence_order
        4
    """
    return SOLVERS.resolve(name)


def solver_names() -> list[str]:
    """Return the names of all solvers: built in, registered, or declared by installed packages.

    Returns:
        The names in alphabetical order. No package is imported to list them.

    Example:
        >>> import flowsolve as fs
        >>> {"default", "euler", "unipc"} <= set(fs.solver_names())
        True
    """
    return SOLVERS.names()
