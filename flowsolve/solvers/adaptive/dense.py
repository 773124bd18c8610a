"""The solution between its nodes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from flowsolve.arrays.aliases import State, Time
from flowsolve.arrays.backends import Backend
from flowsolve.checks import finite_numbers
from flowsolve.plans.grids import time_within


class Piece:
    """An accepted step, which ends on the state x at the time t. `at` gives a state inside it."""

    __slots__ = ("at", "t", "x")

    def __init__(self, t: float, x: State, at: Callable[[float], State]) -> None:
        self.t, self.x, self.at = t, x, at

    def state(self, t: float) -> State:
        return self.x if t == self.t else self.at(t)


class Interpolant:
    """The pieces of a whole solve. The first has no length, and holds the start."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self._pieces = pieces
        self.span = pieces[0].t, pieces[-1].t

    def __call__(self, t: float) -> State:
        if (inside := time_within(self.span, t)) is None:
            raise ValueError(f"t = {t} is outside {self.span}, the span that was solved")
        sign = 1 if self.span[1] > self.span[0] else -1
        index = bisect_left(self._pieces, sign * inside, key=lambda piece: sign * piece.t)
        return self._pieces[index].state(inside)


def for_user(state_at: Callable[[float], State], backend: Backend) -> Callable[[Time], State]:
    """`Solution.at`: one state for a time, and a stack for several."""

    def at(t: Time) -> State:
        if isinstance(t, list | tuple) or getattr(t, "shape", ()) != ():
            return backend.stack([backend.narrow(state_at(s)) for s in finite_numbers("t", t)])
        return backend.lend(state_at(*finite_numbers("t", [t])))

    return at
