"""What a solve hands back."""

from dataclasses import dataclass
from typing import Any


class SolveError(RuntimeError):
    """A solve went non-finite or ran out of budget."""


@dataclass(frozen=True, eq=False)
class Solution:
    x: Any
    """The final state, with the array type, device, shape and floating dtype of the first."""
    calls: int
    """How often the model was called."""
    times: Any
    """The grid's nodes as a NumPy array; for an adaptive solver, the steps it accepted."""
    trajectory: Any = None
    """The states asked for with `save_at`, stacked along a new first axis."""


@dataclass(frozen=True, eq=False)
class Step:
    """What a callback sees after each step."""

    index: int
    """The node reached: 1 after the first step."""
    t: float
    x: Any
    data: Any
    """For a `FlowODE`, the data that the latest model call predicted; otherwise None."""
