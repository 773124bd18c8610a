"""What a solve hands back."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from flowsolve.arrays.aliases import Array, State, Time


class SolveError(RuntimeError):
    """A solve went non-finite or ran out of budget, at the time `t`, in the step `step` (from 1)
    and after `calls` model calls."""

    def __init__(self, cause: str, t: float = math.nan, step: int = 0, calls: int = 0) -> None:
        super().__init__(cause)
        self.t, self.step, self.calls = t, step, calls

    def __str__(self) -> str:
        digits = 12 if abs(self.t) > 1e3 else 6  # hides the round-off of a float32 time
        place = f"at t = {self.t:.{digits}g}, in step {self.step}, after {self.calls} calls: "
        return (place if self.step else "") + str(self.args[0])


@dataclass(frozen=True, eq=False)
class Solution:
    x: State
    """The final state, with the structure, array type, device, shape and dtype of the first."""
    calls: int
    """How often the model was called."""
    times: Array
    """The grid's nodes as a NumPy array; for an adaptive solver, the steps it accepted."""
    trajectory: State = None
    """The states asked for with `save_at`, stacked along a new first axis."""
    sample_calls: Array = None
    """With `per_sample`, the number of calls that each sample was in."""
    end: Time = field(default=None, repr=False)
    interpolant: Callable[[Time], State] | None = field(default=None, repr=False)

    @property
    def t(self) -> Time:
        """The time of `x`: the span's end, or the event's.

        It is a float, unless it has a gradient or an entry for each sample.
        """
        return float(self.times[-1]) if self.end is None else self.end

    def at(self, t: Time) -> State:
        """The state at a time, or a stack of the states at several. It needs `dense=True`."""
        if self.interpolant is None:
            raise ValueError("this solution kept only its end; solve with dense=True, or save_at=")
        return self.interpolant(t)


@dataclass(frozen=True, eq=False)
class Step:
    """What a callback sees after each step."""

    index: int
    """The node reached: 1 after the first step."""
    t: float
    x: State
    data: State
    """For a `FlowODE`, the data that the latest model call predicted; otherwise None."""
