"""The first time at which an entry of g(x, t) changes its sign."""

import math

import numpy as np

from flowsolve.arrays.aliases import Array, Model, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import to_host, wants_gradient
from flowsolve.solvers.adaptive.dense import Piece
from flowsolve.solvers.adaptive.span_gradients import shift_of


class Event:
    def __init__(self, g: Model, backend: Backend) -> None:
        self._g, self._backend = g, backend
        self._eps = 2.0**-52 if backend.is_double else 2.0**-23
        self._before: Array = None
        """g at the latest node."""
        self._longest_step = 0.0

    def time_in(self, piece: Piece, start: float) -> float | None:
        """The event's time in the step from `start`, if it lies there."""
        step = piece.t - start
        self._longest_step = max(self._longest_step, abs(step))
        if self._before is None:
            # A solve that goes on from an event starts on it, but for round-off. That one is over.
            blur = min(16 * self._eps * abs(start / step) + math.sqrt(self._eps), 0.5)
            start += blur * step
            self._before = self._values(piece.state(start), start)
        before, after = self._before, self._values(piece.x, piece.t)
        crossed = (before != 0) & (np.sign(after) != np.sign(before))
        if not crossed.any():
            self._before = after
            return None
        from scipy.optimize import brentq

        def margin(t: float) -> float:
            values = {start: before, piece.t: after}.get(t)
            values = self._values(piece.at(t), t) if values is None else values
            return float((values * np.sign(before))[crossed].min())

        return float(brentq(margin, start, piece.t, xtol=self._eps * abs(step), disp=False))

    def wants_gradient(self, x: State, t: float) -> bool:
        return wants_gradient(self._call(x, t))

    def shift(self, x: State, t: float, velocity: State) -> Array:
        """Zero, with the gradient of the event's time: dt = -dg / (the rate of g along x)."""
        backend, d = self._backend, self._eps ** (1 / 3) * 4 * self._longest_step
        ahead, behind = (
            self._values(backend.combine(((0, 1.0), (1, s)), (x, velocity)), t + s) for s in (d, -d)
        )
        rates = (ahead - behind) / (2 * d)
        with np.errstate(all="ignore"):
            entry = int(np.nan_to_num(abs(self._values(x, t) / rates), nan=np.inf).argmin())
        value = self._call(x, t).reshape(-1)[entry]
        return shift_of(value, backend) * float(-1 / rates[entry] if rates[entry] else 0.0)

    def _call(self, x: State, t: float) -> Array:
        return self._g(self._backend.lend(x), self._backend.time(t))

    def _values(self, x: State, t: float) -> Array:
        values = self._call(x, t)
        if values is None or "bool" in str(getattr(values, "dtype", type(values))):
            raise TypeError(
                f"event returned {values!r}; return a number that changes its sign, "
                "such as x[0] - 1 for x[0] > 1"
            )
        values = to_host(self._backend.detach(values) if wants_gradient(values) else values)
        if values.dtype.kind == "c" or np.isnan(values).any():
            raise ValueError(f"event must return real numbers, but gave {values} at t = {t}")
        return values.ravel()
