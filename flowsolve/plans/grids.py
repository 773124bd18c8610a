"""Grids: where the nodes of a solve lie."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from flowsolve.arrays.aliases import Array, Span, Times
from flowsolve.checks import finite_numbers, positive_number
from flowsolve.equations.schedules import Schedule
from flowsolve.registry import Registry


class Grid(Protocol):
    """`grid(steps, span, schedule)` gives steps + 1 rising times from span[0] to span[1].

    It always sees a rising span: a backward solve walks the same nodes in reverse.
    """

    def __call__(self, steps: int, span: Span, schedule: Schedule, /) -> Times: ...


def uniform(steps: int, span: Span, schedule: Schedule) -> Array:
    return np.linspace(*span, steps + 1)


@dataclass(frozen=True)
class Shifted:
    """Uniform in s = 1 - t, then moved by s -> k s / (1 + (k - 1) s) towards the noise."""

    shift: float = 3.0

    def __post_init__(self) -> None:
        positive_number("shift", self.shift)

    def __call__(self, steps: int, span: Span, schedule: Schedule) -> Array:
        _need_unit_span(self, span)
        ends = shift_levels(1 - np.array(span), 1 / self.shift)
        return 1 - shift_levels(np.linspace(ends[0], ends[1], steps + 1), self.shift)


def shift_levels(levels: Array, shift: float) -> Array:
    return shift * levels / (1 + (shift - 1) * levels)


@dataclass(frozen=True)
class Karras:
    """Uniform in r^(1 / rho), where r = sigma / alpha.

    `r_max` stands in for an infinite r at the start. Where the end has r = 0, the node before it
    is at `r_min`. They default to 80 and 0.002, or a table's first index, and widen as steps grow.
    """

    rho: float = 7.0
    r_min: float | None = None
    r_max: float | None = None

    def __post_init__(self) -> None:
        for name in ("rho", "r_min", "r_max"):
            if getattr(self, name) is not None:
                positive_number(name, getattr(self, name))

    def __call__(self, steps: int, span: Span, schedule: Schedule) -> Array:
        _need_unit_span(self, span)
        high, low = (math.exp(-schedule.log_snr(t)) for t in span)
        ends_at_zero = low == 0
        if high == math.inf:
            high = self.r_max or max(80.0, steps, 10 * low)
        if ends_at_zero:
            floor = math.exp(-schedule.log_snr(schedule.last_time)) or min(0.002, 1 / steps)
            low = self.r_min or min(floor, high / 10)
        levels = self.levels(high, low, steps if ends_at_zero else steps + 1)[1:steps]
        return [span[0], *(schedule.time_at(-math.log(r)) for r in levels), span[1]]

    def levels(self, high: float, low: float, count: int) -> Array:
        return np.linspace(high ** (1 / self.rho), low ** (1 / self.rho), count) ** self.rho


@dataclass(frozen=True)
class LogSNR(Karras):
    """Uniform in log-SNR: the limit of `Karras` as rho grows, with the same ends."""

    def __init__(self, r_min: float | None = None, r_max: float | None = None) -> None:
        super().__init__(r_min=r_min, r_max=r_max)

    def levels(self, high: float, low: float, count: int) -> Array:
        return np.geomspace(high, low, count)


@dataclass(frozen=True)
class Beta:
    """Quantiles of Beta(a, b), which crowd at both ends, as diffusers' `use_beta_sigmas`.

    They are in sigma / alpha; or in 1 - t, if that starts infinite and the schedule is no table.
    """

    a: float = 0.6
    b: float = 0.6

    def __call__(self, steps: int, span: Span, schedule: Schedule) -> Array:
        _need_unit_span(self, span)
        ends_at_zero, last = span[1] == 1, schedule.last_time
        if not span[0] < last < 1:
            last = 1 - (1 - span[0]) / max(1000, 10 * steps)
        ends = span[0], last if ends_at_zero else span[1]
        shares = self.levels(1, 0, steps + (not ends_at_zero))[1:steps]
        if schedule.scales(0.0)[0] == 0 and schedule.last_time == 1:
            return [span[0], *(ends[1] + (ends[0] - ends[1]) * shares), span[1]]
        high, low = (math.exp(-schedule.log_snr(t)) for t in ends)
        bound = max(2.0**12, 10 * low)  # diffusers' at zero terminal SNR
        ratios = low + (min(high, bound) - low) * shares
        return [span[0], *(schedule.time_at(-math.log(r)) for r in ratios), span[1]]

    def levels(self, high: float, low: float, count: int) -> Array:
        from scipy.special import betaincinv

        return low + (high - low) * betaincinv(self.a, self.b, np.linspace(1, 0, count))


def _need_unit_span(grid: object, span: Span) -> None:
    if span[0] < 0 or span[1] > 1:
        raise ValueError(
            f"the {type(grid).__name__} grid needs a span inside [0, 1], not {span}; "
            'use grid="uniform" or times='
        )


def time_within(span: Span, t: float) -> float | None:
    """t, or the end that it misses only by float32's rounding. None if it lies outside."""
    low, high = sorted(span)
    # Far from zero, that rounding would swallow the span.
    slack = min(1e-7 * max(abs(low), abs(high)), 1e-3 * (high - low))
    return min(max(t, low), high) if low - slack <= t <= high + slack else None


def checked_times(name: str, values: object) -> tuple[float, ...]:
    """Two or more finite times that all rise or all fall."""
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


def grid_nodes(grid: Grid, steps: int, span: Span, schedule: Schedule) -> tuple[float, ...]:
    """Run a grid over a span in either direction. The ends are the span's, bit for bit."""
    low, high = sorted(span)
    nodes = checked_times("the grid's times", grid(steps, (low, high), schedule))
    slack = 1e-6 * (high - low)
    if len(nodes) != steps + 1 or abs(nodes[0] - low) > slack or abs(nodes[-1] - high) > slack:
        raise ValueError(
            f"the grid must give {steps + 1} times from {low} to {high}, "
            f"but gave {len(nodes)} from {nodes[0]} to {nodes[-1]}"
        )
    if steps > 1 and not (low < nodes[1] and nodes[-2] < high):
        raise ValueError(f"the grid's inner times must lie strictly between {low} and {high}")
    return (low, *nodes[1:-1], high)[:: 1 if span[0] < span[1] else -1]


GRIDS: Registry[Grid] = Registry(
    "grid",
    lambda entry: callable(entry) and not isinstance(entry, type),
    "a name or a function of (steps, span, schedule); pass explicit nodes as times=",
)
GRIDS.entries.update(
    uniform=uniform, shifted=Shifted(), logsnr=LogSNR(), karras=Karras(), beta=Beta()
)
