"""The first time at which an entry of g(x, t) changes its sign.

A solver's steps follow x, and may be far too long for g: a straight path takes a few, whatever it
passes. So g is sampled on the steps' interpolants, at intervals of its own. An interval is short
enough if g bends too little in it to have been at zero and back.
"""

import math
from typing import NamedTuple

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Array, Model, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import to_host, wants_gradient
from flowsolve.solvers.adaptive.dense import Piece
from flowsolve.solvers.adaptive.span_gradients import shift_of

_CLEARANCE = 1.5
"""How much farther g must end from zero than from its extrapolated line. With 1, a parabola or a V
could just touch zero in between."""


class _Sample(NamedTuple):
    t: float
    values: Array


class Event:
    def __init__(self, g: Model, backend: Backend) -> None:
        self._g, self._backend = g, backend
        self._eps = 2.0**-52 if backend.is_double else 2.0**-23
        self._samples: list[_Sample] = []
        """The latest two."""
        self._interval = self._longest = 0.0
        self._is_on_zero = True
        """Whether an entry has stayed within `_roundoff` of zero since the start."""

    def time_in(self, piece: Piece, start: float) -> float | None:
        """The event's time in the step from `start`, if it lies there."""
        if not self._samples:
            self._begin(piece, start)
        while (before := self._samples[-1]).t != piece.t:
            shortest = max(math.sqrt(self._eps) * self._longest, 4 * math.ulp(before.t))
            interval, left = max(self._interval, shortest), piece.t - before.t
            t = piece.t if abs(left) < 1.5 * interval else before.t + math.copysign(interval, left)
            after = self._sample(piece, t)
            crossed = (before.values != 0) & (np.sign(after.values) != np.sign(before.values))
            length = abs(t - before.t)
            if length > 2 * shortest and self._may_hide_a_zero(after, crossed):
                self._interval = length / 2
                continue
            self._interval, self._longest = max(interval, 2 * length), max(self._longest, length)
            if crossed.any():
                return self._root(piece, before, after, crossed)
            self._samples = [before, after]
        return None

    def _begin(self, piece: Piece, start: float) -> None:
        """A solve that goes on from an event starts on it, but for round-off. That one is over."""
        step, backend = piece.t - start, self._backend
        x = piece.state(start)
        values = self._values(x, start)
        nearby = self._values(backend.combine(((0, 1 + 8 * self._eps),), [x]), start)
        with np.errstate(invalid="ignore"):
            self._roundoff = np.nan_to_num(abs(nearby - values), posinf=0.0)
        blur = min(16 * self._eps * abs(start / step) + math.sqrt(self._eps), 0.5)
        self._samples = [self._sample(piece, start + blur * step)]
        self._interval = self._longest = abs(step) / 256

    def _sample(self, piece: Piece, t: float) -> _Sample:
        values = self._values(piece.state(t), t)
        if self._is_on_zero:
            on_zero = self._samples[-1].values == 0 if self._samples else np.True_
            self._is_on_zero = bool(on_zero.any())
            values = np.where(on_zero & (abs(values) <= self._roundoff), 0.0, values)
        return _Sample(t, values)

    def _may_hide_a_zero(self, after: _Sample, crossed: Array) -> bool:
        if len(self._samples) < 2:
            return False
        (t0, g0), (t1, g1), (t2, g2) = *self._samples, after
        with np.errstate(invalid="ignore"):
            surprise = abs(g2 - g1 - (g1 - g0) * ((t2 - t1) / (t1 - t0)))
            return bool((_CLEARANCE * surprise > abs(g2 - crossed * g1)).any())

    def _root(self, piece: Piece, before: _Sample, after: _Sample, crossed: Array) -> float:
        from scipy.optimize import brentq

        known, signs = dict([before, after]), np.sign(before.values)

        def margin(t: float) -> float:
            values = known[t] if t in known else self._values(piece.at(t), t)
            return float((values[crossed] * signs[crossed]).min())

        precision = self._eps * abs(after.t - before.t)
        return float(brentq(margin, before.t, after.t, xtol=precision, disp=False))

    def wants_gradient(self, x: State, t: float) -> bool:
        return any(map(wants_gradient, self._call(x, t)))

    def shift(self, x: State, t: float, velocity: State) -> Array:
        """Zero, with the gradient of the event's time: dt = -dg / (the rate of g along x)."""
        backend, d = self._backend, self._eps ** (1 / 3) * 4 * self._interval
        ahead, behind = (
            self._values(backend.combine(((0, 1.0), (1, s)), (x, velocity)), t + s) for s in (d, -d)
        )
        with np.errstate(all="ignore"):
            rates = (ahead - behind) / (2 * d)
            entry = int(np.nan_to_num(abs(self._values(x, t) / rates), nan=np.inf).argmin())
        rows = [backend.leaves[0].cast(g, backend.working).reshape(-1) for g in self._call(x, t)]
        value = backend.xp.concatenate(rows)[entry].real
        return shift_of(value, backend) * float(-1 / rates[entry] if rates[entry] else 0.0)

    def _call(self, x: State, t: float) -> list[Array]:
        return trees.leaves(self._g(self._backend.lend(x), self._backend.time(t)))

    def _values(self, x: State, t: float) -> Array:
        each = []
        for values in self._call(x, t):
            if values is None or "bool" in str(getattr(values, "dtype", type(values))):
                raise TypeError(
                    f"event returned {values!r}; return a number that changes its sign, "
                    "such as x[0] - 1 for x[0] > 1"
                )
            each.append(to_host(self._backend.detach(values) if wants_gradient(values) else values))
        values = np.concatenate(each, axis=None)
        if values.dtype.kind == "c" or np.isnan(values).any():
            raise ValueError(f"event must return real numbers, but gave {values} at t = {t}")
        return values
