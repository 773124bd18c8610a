"""Where a caller wants the nodes: `steps`, `times`, `grid`, `span` and `breaks`."""

from collections.abc import Callable
from typing import NamedTuple

from flowsolve.arrays.aliases import Times
from flowsolve.checks import finite_numbers, whole_number
from flowsolve.equations.base import ODE
from flowsolve.equations.breaks import NO_BREAKS, Breaks
from flowsolve.plans.grids import GRIDS, Grid, checked_times, grid_nodes

MAX_STEPS = 1_000_000


class Layout(NamedTuple):
    steps: int | None = None
    times: Times | None = None
    grid: str | Grid | None = None
    span: Times | None = None
    breaks: Breaks = NO_BREAKS

    def normalised(self, ode: ODE) -> "Layout":
        """The same in plain values, which may be part of a cache key."""
        steps, times, grid, span, breaks = self
        if type(steps) is int and times is None and grid is None and span is None:
            return self  # `nodes` checks its range
        return Layout(
            None if steps is None else whole_number("steps", steps, 1, MAX_STEPS),
            None if times is None else finite_numbers("times", times),
            None if grid is None else GRIDS.resolve(grid),
            None if span is None else ode.choose_span(span),
            breaks,
        )

    def single_node(self, ode: ODE) -> tuple[float] | None:
        """The one node of a span that ends where it starts."""
        if self.span is None or self.times is not None:
            return None
        start, end = ode.choose_span(self.span)
        return (start,) if start == end else None

    def nodes(self, ode: ODE, default_grid: Callable[[ODE], Grid]) -> tuple[float, ...]:
        """The grid, which `breaks.split` is yet to cut."""
        steps, times, grid, span, _ = self
        if times is not None:
            if not (steps is None and grid is None and span is None):
                raise ValueError("times= is the whole grid; leave out steps=, grid= and span=")
            nodes = checked_times("times", times)
            whole_number("the number of steps", len(nodes) - 1, 1, MAX_STEPS)
            ode.choose_span((nodes[0], nodes[-1]))
            return nodes
        if steps is None:
            raise ValueError(
                "say how many steps to take with steps=, give the nodes with times=, or leave out "
                "solver= and set a tolerance with rtol="
            )
        steps = whole_number("steps", steps, 1, MAX_STEPS)
        grid = default_grid(ode) if grid is None else GRIDS.resolve(grid)
        return grid_nodes(grid, steps, ode.choose_span(span), ode.schedule)
