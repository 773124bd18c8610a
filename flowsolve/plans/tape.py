"""The layout of the tape, and the rows that read it.

A stepper keeps the tape x_0, N_0, x_1, N_1, ...: the state given to each model call, and that
call's output in the row's form. A row is a weighted sum over the tape, addressed by lag: 0 is the
newest output, 1 the state it came from, 2 the output before, and so on. Lags let equal steps
share one row. A solver names entries with `state_of` and `output_of`, and calls `by_lag`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.backends import Terms
from flowsolve.arrays.operators import Weight
from flowsolve.equations.frames import Form

OUTPUT, STATE = 0, 1
"""The lags of the newest call's entries."""

Sum = dict[int, Weight]
"""Weights by position on the tape."""


def state_of(call: int) -> int:
    return 2 * call


def output_of(call: int) -> int:
    return 2 * call + 1


def output_lags(count: int) -> range:
    """The lags of the latest outputs, newest first."""
    return range(OUTPUT, 2 * count, 2)


def by_lag(weights: Sum, call: int) -> Terms:
    """A sum as the row that follows this call addresses it."""
    newest = output_of(call)
    return tuple([(newest - position, weight) for position, weight in weights.items()])


@dataclass(frozen=True)
class Row:
    """What follows one model call."""

    form: Form
    next: Terms
    """The state for the next call; in the last row, the result."""
    reached: tuple[Terms | None, ...] = (None,)
    """The states at the nodes that this call completes. None stands for `next`."""
    noise: float = 0.0
    """The weight in `next` of a fresh standard normal draw."""

    lags: int = field(init=False, repr=False)
    """The lags that the row reads, as a bit mask."""

    def __post_init__(self) -> None:
        lags = 0
        for terms in (self.next, *self.reached):
            for lag, _ in terms or ():
                lags |= 1 << lag
        self.__dict__["lags"] = lags


def run_on_host(
    rows: Sequence[Row], x: Array, output: Callable[[int, Array], Array]
) -> Iterator[Array]:
    """The state after each row, for a test equation that gives `output(call, x)` in its form."""
    tape: list[Array] = []
    for call, row in enumerate(rows):
        tape += x, output(call, x)
        x = sum(weight * tape[~lag] for lag, weight in row.next)
        yield x


def still_needed(rows: Sequence[Row]) -> list[int]:
    """For each row, the lags that later rows read, as a bit mask."""
    needed = [0] * len(rows)
    for call in range(len(rows) - 1, 0, -1):
        needed[call - 1] = (needed[call] | rows[call].lags) >> 2  # a call earlier, lags are 2 less
    return needed
