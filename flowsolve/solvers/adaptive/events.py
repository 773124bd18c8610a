"""Events: the times at which an entry of a function g(x, t) changes its sign.

A solver's steps follow x, and may be far too long for g: a straight path takes a few, whatever it
passes. So g is sampled on the steps' interpolants, at intervals of its own. An interval is short
enough if g bends too little in it to have been at zero and back.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.backend import Backend
from flowsolve.arrays.host import to_host, wants_gradient
from flowsolve.arrays.types import Array, Model, State
from flowsolve.checks import whole_number

_CLEARANCE = 1.5
"""How much farther g must end from zero than from its extrapolated line. With 1, a parabola or a V
could just touch zero in between."""
_FIRST_INTERVALS = 256
"""The first interval is this many times shorter than the first step. Each next one may double."""

Path = Callable[[float], State]
"""The state inside one step, as a function of the time."""


@dataclass(frozen=True)
class Event:
    """Something that happens where a function of the state changes its sign.

    Args:
        function: A function `g(x, t)` that returns one or more real numbers. A sign change in any
            of them counts, but a zero at the start of the solve does not.
        direction: 1 counts only a change from negative to positive, in the order in which the solve
            meets them. -1 counts only the opposite change, and 0 both.
        terminal: Whether the solve stops there. A number n stops it at the n-th occurrence.

    Raises:
        TypeError: If `function` is not callable, or `terminal` is not a bool or an integer.
        ValueError: If `direction` is not -1, 0 or 1, or `terminal` is negative.

    Example:
        >>> import flowsolve as fs
        >>> falling = fs.Event(lambda x, t: x[0], direction=-1, terminal=False)
        >>> solution = fs.solve(lambda x, t: (x[1], -x[0]), [1.0, 0.0], span=(0, 10), event=falling)
        >>> [round(event.t, 2) for event in solution.events]
        [1.57, 7.85]
    """

    function: Model
    direction: int = 0
    terminal: bool | int = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"event must be a function of (x, t), not {self.function!r}")
        if self.direction not in (-1, 0, 1):
            raise ValueError(f"direction must be -1, 0 or 1, not {self.direction!r}")
        if not isinstance(self.terminal, bool):
            whole_number("terminal", self.terminal, low=0)


def read_events(events: Any) -> tuple[Event, ...]:
    """Return the argument `event=`, which is a function, an `Event` or a list of those."""
    if not isinstance(events, (list, tuple)):
        events = [events]
    return tuple(event if isinstance(event, Event) else Event(event) for event in events)


def call_event(event: Event, backend: Backend, x: State, t: Any) -> list[Array]:
    """Return the arrays or numbers that an event's function gives."""
    outputs = trees.leaves(event.function(backend.copy(x), backend.time(t)))
    for values in outputs:
        if values is None or "bool" in str(getattr(values, "dtype", type(values))):
            raise TypeError(
                f"event returned {values!r}; return a number that changes its sign, "
                "such as x[0] - 1 for x[0] > 1"
            )
    return outputs


class Crossing(NamedTuple):
    """One occurrence of an event.

    Attributes:
        t: Its time.
        x: The state there.
        event: The index of the event.
        entry: Which value changed its sign, among those of all events.
        is_terminal: Whether the solve stops here.
        t_before: A time just before it. The velocity may jump at an event, and it is the velocity
            on arrival that moves the event's time.
        x_before: The state at that time.
    """

    t: float
    x: State
    event: int
    entry: int
    is_terminal: bool
    t_before: float
    x_before: State


class _Sample(NamedTuple):
    t: float
    values: Array


class Detector:
    """Finds the events along one path, step by step.

    Args:
        events: The events.
        backend: The backend of the states that their functions receive.
        one_value: Whether each function must return a single value, as under `per_sample`.

    Attributes:
        crossings: What it has found, in order.
    """

    def __init__(self, events: Sequence[Event], backend: Backend, one_value: bool = False) -> None:
        self._events = events
        self._backend = backend
        self._one_value = one_value
        self._eps = 2.0**-52 if backend.is_double else 2.0**-23
        self.crossings: list[Crossing] = []

        self._samples: list[_Sample] = []
        """The latest two."""
        self._interval = 0.0
        self._longest = 0.0
        self._is_on_zero = True
        """Whether an entry has stayed within `_roundoff` of zero since the start."""
        self._owners: Array = None
        """The index of the event that each entry belongs to."""

    @property
    def stop(self) -> Crossing | None:
        """The crossing that stopped the solve, if any has."""
        return self.crossings[-1] if self.crossings and self.crossings[-1].is_terminal else None

    def search(self, path: Path, start: float, end: float) -> None:
        """Add the crossings in the step from `start` to `end`, up to a terminal one."""
        if start == end:
            return
        if not self._samples:
            self._begin(path, start, end)

        while self._samples[-1].t != end and not self.stop:
            before = self._samples[-1]
            shortest = max(math.sqrt(self._eps) * self._longest, 4 * math.ulp(before.t))
            interval = max(self._interval, shortest)
            left = end - before.t
            t = end if abs(left) < 1.5 * interval else before.t + math.copysign(interval, left)

            after = self._sample(path, t)
            crossed = (before.values != 0) & (np.sign(after.values) != np.sign(before.values))
            length = abs(t - before.t)
            if length > 2 * shortest and self._may_hide_a_zero(after, crossed):
                self._interval = length / 2
                continue

            self._interval = max(interval, 2 * length)
            self._longest = max(self._longest, length)
            self._samples = [before, after]
            if crossed.any():
                self._add_crossings(path, start, crossed)

    def _begin(self, path: Path, start: float, end: float) -> None:
        """A solve that goes on from an event starts on it, but for round-off. That one is over."""
        x = path(start)
        values = self._values(x, start)
        nearby = self._values((1 + 8 * self._eps) * x, start)
        with np.errstate(invalid="ignore"):
            self._roundoff = np.nan_to_num(abs(nearby - values), posinf=0.0)

        step = end - start
        blur = min(16 * self._eps * abs(start / step) + math.sqrt(self._eps), 0.5)
        self._samples = [self._sample(path, start + blur * step)]
        self._interval = abs(step) / _FIRST_INTERVALS
        self._longest = self._interval

    def _sample(self, path: Path, t: float) -> _Sample:
        values = self._values(path(t), t)
        if self._is_on_zero:
            on_zero = self._samples[-1].values == 0 if self._samples else np.True_
            self._is_on_zero = bool(on_zero.any())
            values = np.where(on_zero & (abs(values) <= self._roundoff), 0.0, values)
        return _Sample(t, values)

    def _may_hide_a_zero(self, after: _Sample, crossed: Array) -> bool:
        if len(self._samples) < 2:
            return False
        (t0, g0), (t1, g1) = self._samples
        t2, g2 = after
        with np.errstate(invalid="ignore"):
            surprise = abs(g2 - g1 - (g1 - g0) * ((t2 - t1) / (t1 - t0)))
            margin = abs(np.where(crossed, g2 - g1, g2))
            return bool((_CLEARANCE * surprise > margin).any())

    def _add_crossings(self, path: Path, step_start: float, crossed: Array) -> None:
        """Locate the sign changes between the latest two samples."""
        before, _ = self._samples
        roots = []
        for index, event in enumerate(self._events):
            counts = crossed & (self._owners == index) & (event.direction * before.values <= 0)
            entries = np.flatnonzero(counts)
            # If the first sign change stops the solve, the others need not be located.
            groups = [entries] if event.terminal is True and len(entries) else entries[:, None]
            roots += [(*self._root(path, group), index) for group in groups]

        for t, entry, index in sorted(roots, key=lambda root: abs(root[0] - before.t)):
            count = 1 + sum(crossing.event == index for crossing in self.crossings)
            is_terminal = count == int(self._events[index].terminal)
            lead = min(64 * self._eps * max(abs(t), self._longest), abs(t - step_start))
            t_before = t - math.copysign(lead, t - step_start)
            crossing = Crossing(t, path(t), index, entry, is_terminal, t_before, path(t_before))
            self.crossings.append(crossing)
            if is_terminal:
                return

    def _root(self, path: Path, entries: Array) -> tuple[float, int]:
        """Return the time of the first sign change among some entries, and which one it is."""
        from scipy.optimize import brentq

        before, after = self._samples
        known = {before.t: before.values, after.t: after.values}
        signs = np.sign(before.values[entries])

        def margins(t: float) -> Array:
            if t not in known:
                known[t] = self._values(path(t), t)
            return known[t][entries] * signs

        precision = self._eps * abs(after.t - before.t)
        root = brentq(lambda t: margins(t).min(), before.t, after.t, xtol=precision, disp=False)
        return float(root), int(entries[margins(root).argmin()])

    def value_with_gradient(self, crossing: Crossing, x: State) -> Array | None:
        """Return the entry of g that crossed, at the state x, or None if it has no gradient."""
        outputs = call_event(self._events[crossing.event], self._backend, x, crossing.t)
        if not any(map(wants_gradient, outputs)):
            return None
        leaf = self._backend.leaves[0]
        rows = [leaf.cast(values, self._backend.working_dtype).reshape(-1) for values in outputs]
        first_entry = int(np.argmax(self._owners == crossing.event))
        return leaf.xp.concatenate(rows)[crossing.entry - first_entry].real

    def rate(self, crossing: Crossing, velocity: State) -> float:
        """Return the rate at which that entry changes along the path, by a central difference."""
        h = self._eps ** (1 / 3) * 4 * self._interval
        ahead = self._values(crossing.x + h * velocity, crossing.t + h)
        behind = self._values(crossing.x - h * velocity, crossing.t - h)
        return float((ahead[crossing.entry] - behind[crossing.entry]) / (2 * h))

    def _values(self, x: State, t: float) -> Array:
        """Return the values of all events as one vector."""
        rows = []
        for event in self._events:
            outputs = call_event(event, self._backend, x, t)
            detached = [self._backend.detach(g) if wants_gradient(g) else g for g in outputs]
            rows.append(np.concatenate([to_host(values) for values in detached], axis=None))
        if self._owners is None:
            self._owners = np.repeat(np.arange(len(rows)), [len(row) for row in rows])
            if self._one_value and len(self._owners) != len(rows):
                raise ValueError(
                    "with per_sample, event receives one sample at a time and must return one "
                    "value; keep a sample's own threshold in its state"
                )

        values = np.concatenate(rows)
        if values.dtype.kind == "c" or np.isnan(values).any():
            raise ValueError(f"event must return real numbers, but gave {values} at t = {t}")
        return values
