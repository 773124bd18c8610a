"""Grids, which place the nodes of a solve, and the arguments by which a caller asks for one.

Throughout, r = sigma / alpha is the noise-to-signal ratio. Karras et al. call it sigma.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from flowsolve.arrays.types import Array, Span, Times
from flowsolve.checks import finite_numbers, positive_number, whole_number
from flowsolve.equations.breaks import NO_BREAKS, Breaks
from flowsolve.equations.ode import ODE
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.cache import pure
from flowsolve.registry import Registry

MAX_STEPS = 1_000_000

# The range of r that Karras et al. (2022) sample over.
_KARRAS_R_MAX = 80.0
_KARRAS_R_MIN = 0.002
_DIFFUSERS_R_MAX = 2.0**12
"""The r that diffusers puts in place of an infinite one, at zero terminal SNR."""


class Grid(Protocol):
    """A function `grid(steps, span, schedule)` that returns steps + 1 rising times over the span.

    It always sees a rising span. A backward solve goes through the same nodes in reverse.
    """

    def __call__(self, steps: int, span: Span, schedule: Schedule, /) -> Times: ...


@pure
def uniform(steps: int, span: Span, schedule: Schedule) -> Array:
    """Return nodes at equal steps in t."""
    return np.linspace(span[0], span[1], steps + 1)


@pure
@dataclass(frozen=True)
class Shifted:
    """The grid of SD3, Flux and Wan: equal steps that are then shifted towards the noise.

    Noise levels s = 1 - t at equal steps are mapped to shift s / (1 + (shift - 1) s).

    Args:
        shift: How far the nodes move. 1 leaves the steps equal, and more crowds them at the noise.

    Raises:
        ValueError: If `shift` is not positive, or the grid is used on a span outside [0, 1].

    Example:
        >>> import flowsolve as fs
        >>> plan = fs.make_plan(lambda x, t: x, steps=4, grid=fs.Shifted(3))
        >>> [round(t, 3) for t in plan.times]
        [0.0, 0.1, 0.25, 0.5, 1.0]
    """

    shift: float = 3.0

    def __post_init__(self) -> None:
        positive_number("shift", self.shift)

    def __call__(self, steps: int, span: Span, schedule: Schedule) -> Array:
        _check_unit_span(self, span)
        first, last = shift_levels(1 - np.array(span), 1 / self.shift)  # undo the shift
        return 1 - shift_levels(np.linspace(first, last, steps + 1), self.shift)


def shift_levels(levels: Array, shift: float) -> Array:
    """Return the noise levels s in [0, 1], mapped to shift s / (1 + (shift - 1) s)."""
    return shift * levels / (1 + (shift - 1) * levels)


@pure
@dataclass(frozen=True)
class Karras:
    """A grid with equal steps in r^(1 / rho), where r = sigma / alpha.

    It is from Karras et al. (2022), "Elucidating the Design Space of Diffusion-Based Generative
    Models", arXiv:2206.00364.

    Args:
        rho: The larger it is, the more the nodes crowd towards the data.
        r_min: If the span ends at r = 0, the r of the node before the end. The default is the
            smallest r in the schedule's table of betas, or else min(0.002, 1 / steps).
        r_max: If the span starts at an infinite r, the value that stands in for it. The default is
            max(80, steps).

    Raises:
        ValueError: If an argument is not positive, or the grid is used on a span outside [0, 1].

    Example:
        >>> import flowsolve as fs
        >>> plan = fs.make_plan(lambda x, t: x, steps=4, grid=fs.Karras(rho=7))
        >>> [round(t, 3) for t in plan.times]
        [0.0, 0.093, 0.68, 0.998, 1.0]
    """

    rho: float = 7.0
    r_min: float | None = None
    r_max: float | None = None

    def __post_init__(self) -> None:
        for name in ("rho", "r_min", "r_max"):
            if getattr(self, name) is not None:
                positive_number(name, getattr(self, name))

    def __call__(self, steps: int, span: Span, schedule: Schedule) -> Array:
        _check_unit_span(self, span)
        high = noise_ratio(schedule, span[0])
        low = noise_ratio(schedule, span[1])

        # The default limits widen as the steps grow, so that a solve on this grid converges.
        if high == math.inf:
            high = self.r_max or max(_KARRAS_R_MAX, steps, 10 * low)
        count = steps + 1
        if low == 0:
            smallest = noise_ratio(schedule, schedule.last_time) or min(_KARRAS_R_MIN, 1 / steps)
            low = self.r_min or min(smallest, high / 10)
            count = steps  # the node at r = 0 comes after these

        inner_ratios = self.levels(high, low, count)[1:steps]
        return nodes_at_ratios(schedule, span, inner_ratios)

    def levels(self, high: float, low: float, count: int) -> Array:
        """Return `count` values of r from `high` down to `low`."""
        return np.linspace(high ** (1 / self.rho), low ** (1 / self.rho), count) ** self.rho


@pure
@dataclass(frozen=True)
class LogSNR(Karras):
    """A grid with equal steps in the log-SNR. It is the limit of `Karras` as rho grows.

    Args:
        r_min: If the span ends at sigma = 0, the sigma / alpha of the node before the end. The
            default is as in `Karras`.
        r_max: If the span starts at alpha = 0, the value that stands in for sigma / alpha there.
            The default is as in `Karras`.

    Raises:
        ValueError: If an argument is not positive, or the grid is used on a span outside [0, 1].

    Example:
        >>> import flowsolve as fs
        >>> plan = fs.make_plan(lambda x, t: x, steps=3, grid=fs.LogSNR(r_min=0.01, r_max=100))
        >>> [round(t, 3) for t in plan.times]
        [0.0, 0.5, 0.99, 1.0]
    """

    def __init__(self, r_min: float | None = None, r_max: float | None = None) -> None:
        super().__init__(r_min=r_min, r_max=r_max)

    def levels(self, high: float, low: float, count: int) -> Array:
        """Return `count` values of r from `high` down to `low`."""
        return np.geomspace(high, low, count)


@pure
@dataclass(frozen=True)
class Beta:
    """A grid at the quantiles of Beta(a, b), which crowd at both ends.

    It is diffusers' `use_beta_sigmas`, from Lee et al. (2024), "Beta Sampling is All You Need",
    arXiv:2407.12173. The quantiles are spread over r. If r starts infinite and the schedule has no
    table of betas, as for a rectified flow, they are spread over t.
    """

    a: float = 0.6
    b: float = 0.6

    def __call__(self, steps: int, span: Span, schedule: Schedule) -> Array:
        _check_unit_span(self, span)
        start, end = span
        count = steps + 1
        if end == 1:
            # The quantiles stop at the last training timestep, and the node at 1 comes after them.
            count = steps
            end = schedule.last_time
            if not start < end < 1:
                end = 1 - (1 - start) / max(1000, 10 * steps)
        quantiles = self.levels(1, 0, count)[1:steps]

        starts_at_pure_noise = schedule.scales(0.0)[0] == 0
        if starts_at_pure_noise and schedule.last_time == 1:
            return [span[0], *(end + (start - end) * quantiles), span[1]]

        low = noise_ratio(schedule, end)
        high = min(noise_ratio(schedule, start), max(_DIFFUSERS_R_MAX, 10 * low))
        return nodes_at_ratios(schedule, span, low + (high - low) * quantiles)

    def levels(self, high: float, low: float, count: int) -> Array:
        """Return `count` values from `high` down to `low`."""
        from scipy.special import betaincinv  # importing flowsolve must not load SciPy

        return low + (high - low) * betaincinv(self.a, self.b, np.linspace(1, 0, count))


def noise_ratio(schedule: Schedule, t: float) -> float:
    """Return r = sigma / alpha at the time t. It is infinite at pure noise."""
    return math.exp(-schedule.log_snr(t))


def nodes_at_ratios(schedule: Schedule, span: Span, inner_ratios: Times) -> list[float]:
    """Return the ends of the span, and between them the times at which r has these values."""
    inner = [schedule.time_at(-math.log(r)) for r in inner_ratios]
    return [span[0], *inner, span[1]]


def _check_unit_span(grid: object, span: Span) -> None:
    if span[0] < 0 or span[1] > 1:
        raise ValueError(
            f"the {type(grid).__name__} grid needs a span inside [0, 1], not {span}; "
            'use grid="uniform" or times='
        )


GRIDS: Registry[Grid] = Registry(
    "grid",
    lambda entry: callable(entry) and not isinstance(entry, type),
    "a name or a function of (steps, span, schedule); pass explicit nodes as times=",
)
GRIDS.entries.update(
    uniform=uniform, shifted=Shifted(), logsnr=LogSNR(), karras=Karras(), beta=Beta()
)


class GridSpec(NamedTuple):
    """The arguments of `solve` that say where the nodes lie, as the caller gave them."""

    steps: int | None = None
    times: Times | None = None
    grid: str | Grid | None = None
    span: Times | None = None
    breaks: Breaks = NO_BREAKS

    @property
    def is_per_sample(self) -> bool:
        """Whether `times` has further axes, for a grid for each sample or token."""
        times = self.times
        if isinstance(times, (list, tuple)) and times:
            return isinstance(times[0], (list, tuple)) or getattr(times[0], "ndim", 0) > 0
        return getattr(times, "ndim", 1) > 1

    def normalised(self, ode: ODE) -> "GridSpec":
        """Return the same request in plain, hashable values, for use in a cache key."""
        steps, times, grid, span, breaks = self
        if type(steps) is int and times is None and grid is None and span is None:
            return self  # the common case; `nodes` checks the range of steps
        return GridSpec(
            steps=None if steps is None else whole_number("steps", steps, 1, MAX_STEPS),
            times=None if times is None else finite_numbers("times", times),
            grid=None if grid is None else GRIDS.resolve(grid),
            span=None if span is None else ode.choose_span(span),
            breaks=breaks,
        )

    def single_node(self, ode: ODE) -> tuple[float] | None:
        """Return the only node of a span that ends where it starts, or None for any other."""
        if self.span is None or self.times is not None:
            return None
        start, end = ode.choose_span(self.span)
        return (start,) if start == end else None

    def nodes(self, ode: ODE, default_grid: Callable[[ODE], Grid]) -> tuple[float, ...]:
        """Return the nodes, without the breaks. `default_grid(ode)` serves if no grid is named."""
        if self.times is not None:
            if not (self.steps is None and self.grid is None and self.span is None):
                raise ValueError("times= is the whole grid; leave out steps=, grid= and span=")
            nodes = checked_times("times", self.times)
            whole_number("the number of steps", len(nodes) - 1, 1, MAX_STEPS)
            ode.choose_span((nodes[0], nodes[-1]))  # raises if the ODE is not defined there
            return nodes

        if self.steps is None:
            raise ValueError(
                "say how many steps to take with steps=, give the nodes with times=, or leave out "
                "solver= and set a tolerance with rtol="
            )
        steps = whole_number("steps", self.steps, 1, MAX_STEPS)
        grid = default_grid(ode) if self.grid is None else GRIDS.resolve(self.grid)
        return grid_nodes(grid, steps, ode.choose_span(self.span), ode.schedule)


def grid_nodes(grid: Grid, steps: int, span: Span, schedule: Schedule) -> tuple[float, ...]:
    """Return a grid's checked nodes over a span in either direction. The ends are exact."""
    low, high = sorted(span)
    nodes = checked_times("the grid's times", grid(steps, (low, high), schedule))

    slack = 1e-6 * (high - low)  # the grid may have been computed in float32
    if len(nodes) != steps + 1 or abs(nodes[0] - low) > slack or abs(nodes[-1] - high) > slack:
        raise ValueError(
            f"the grid must give {steps + 1} times from {low} to {high}, "
            f"but gave {len(nodes)} from {nodes[0]} to {nodes[-1]}"
        )
    if steps > 1 and not (low < nodes[1] and nodes[-2] < high):
        raise ValueError(f"the grid's inner times must lie strictly between {low} and {high}")

    rising = (low, *nodes[1:-1], high)
    return rising if span[0] < span[1] else rising[::-1]


def checked_times(name: str, values: object) -> tuple[float, ...]:
    """Return the values as floats, if they are two or more finite times that all rise or fall."""
    times = finite_numbers(name, values)
    if len(times) < 2:
        raise ValueError(f"{name} needs at least a start and an end, not {list(times)}")

    direction = 1 if times[-1] > times[0] else -1
    for index in range(1, len(times)):
        if (times[index] - times[index - 1]) * direction <= 0:
            raise ValueError(
                f"{name} must rise or fall strictly, but index {index} is {times[index]} "
                f"after {times[index - 1]}; remove repeats and sort them"
            )
    return times


def time_within(span: Span, t: float) -> float | None:
    """Return t if it lies in the span, and None if not.

    A time that misses an end only by float32's rounding is returned as that end.
    """
    low, high = sorted(span)
    rounding = 1e-7 * max(abs(low), abs(high))
    slack = min(rounding, 1e-3 * (high - low))  # far from zero, the rounding may exceed the span
    if not low - slack <= t <= high + slack:
        return None
    return min(max(t, low), high)
