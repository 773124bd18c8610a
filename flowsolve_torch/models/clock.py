"""A network's own time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from flowsolve.arrays.aliases import Array
from flowsolve.checks import finite_numbers, one_of

Times = TypeVar("Times", Tensor, NDArray[np.float64])
TimeMap = Callable[[Tensor], Tensor]
ClockLike = str | tuple[float, float] | TimeMap


class Dial(Protocol):
    """A time that can be read both ways, as a scheduler's timesteps are."""

    @property
    def noise(self) -> float: ...

    @property
    def data(self) -> float: ...

    def __call__(self, t: Array, /) -> Array: ...

    def time_at(self, reading: float) -> float: ...


@dataclass(frozen=True)
class Clock:
    """Runs linearly from `noise` at t = 0 to `data` at t = 1, and never shows less than `floor`."""

    noise: float
    data: float
    floor: float | None = None

    def __call__(self, t: Times) -> Times:
        time = t if (self.noise, self.data) == (0, 1) else self.noise + (self.data - self.noise) * t
        return time if self.floor is None else time.clip(min=self.floor)

    def time_at(self, reading: float) -> float:
        """The t at which the clock shows `reading`."""
        return (reading - self.noise) / (self.data - self.noise)


FORWARD = Clock(0, 1)
_NAMED = {"forward": FORWARD, "reversed": Clock(1000, 0)}


def read_clock(clock: ClockLike) -> TimeMap:
    if isinstance(clock, str):
        return _NAMED[one_of("clock", clock, _NAMED)]
    if callable(clock):
        return clock
    ends = finite_numbers("clock", clock)
    if len(ends) != 2 or ends[0] == ends[1]:
        raise ValueError(f"clock must be the network's time at (noise, data), not {clock}")
    return Clock(*ends)


def falls(clock: TimeMap | Dial) -> bool:
    """Whether the network's time runs against t. A function of t is taken not to."""
    return isinstance(clock, Clock) and clock.data < clock.noise
