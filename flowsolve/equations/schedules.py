"""Schedules: x(t) = alpha(t) data + sigma(t) noise, from noise at t = 0 to data at t = 1."""

import math
from bisect import bisect
from collections.abc import Callable, Hashable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array, Time
from flowsolve.arrays.host import untraced
from flowsolve.checks import finite_numbers, one_of, positive_number, refuse_gradient
from flowsolve.registry import Registry

Curve = Callable[[Time], Time]


class Schedule:
    """A schedule from two functions of a float t in [0, 1]. Their derivatives are optional."""

    last_time = 1.0
    """The latest time that a model on this schedule can tell from the end."""

    def __init__(
        self,
        alpha: Curve,
        sigma: Curve,
        d_alpha: Curve | None = None,
        d_sigma: Curve | None = None,
        *,
        name: str = "custom",
    ) -> None:
        self.alpha, self.sigma, self.name = _never_traced(alpha), _never_traced(sigma), name
        self._d_alpha, self._d_sigma = (d and _never_traced(d) for d in (d_alpha, d_sigma))
        self._identity: Hashable = (alpha, sigma, d_alpha, d_sigma)
        refuse_gradient("a schedule", self.alpha(0.5), self.sigma(0.5))
        previous = -1.0
        for t in (i / 16 for i in range(17)):
            a, s = self.scales(t)
            if not (a >= 0 and s >= 0 and 0 < a + s < math.inf and a / (a + s) > previous):
                raise ValueError(
                    "alpha and sigma must be finite and not negative, and alpha / sigma must rise "
                    f"from t = 0 (noise) to t = 1 (data); at t = {t} they are {a} and {s}. "
                    "If your clock runs the other way, use 1 - t"
                )
            previous = a / (a + s)

    def scales(self, t: float) -> tuple[float, float]:
        """(alpha, sigma) as floats. Round-off counts as zero: cos(pi / 2) is -4e-8 in float32."""
        alpha, sigma = float(self.alpha(t)), float(self.sigma(t))
        return (0.0 if -1e-6 < alpha < 1e-15 else alpha), (0.0 if -1e-6 < sigma < 1e-15 else sigma)

    def rates(self, t: float) -> tuple[float, float]:
        """The derivatives of (alpha, sigma); NaN where one is unbounded."""
        return _slope(self.alpha, self._d_alpha, t), _slope(self.sigma, self._d_sigma, t)

    def log_snr(self, t: float) -> float:
        """lambda = log alpha - log sigma, which may be infinite at an end."""
        alpha, sigma = self.scales(t)
        if alpha == 0 or sigma == 0:
            return -math.inf if alpha == 0 else math.inf
        return math.log(alpha / sigma)

    def time_at(self, log_snr: float) -> float:
        """The inverse of `log_snr`, held to [0, 1]."""
        signal, noise = _logistic(log_snr), _logistic(-log_snr)
        return _root(lambda t: float(self.alpha(t)) * noise - float(self.sigma(t)) * signal)

    @property
    def fingerprint(self) -> tuple[float, ...]:
        """(alpha, sigma) at fixed times, by which a saved plan recognises its schedule."""
        return tuple(x for t in (0.0, 0.13, 0.37, 0.61, 0.89, 0.99, 1.0) for x in self.scales(t))

    def cache_key(self) -> Hashable:
        """A user's functions may change unseen, so their values count too."""
        return self if type(self) in (RF, VP) else (self, self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<schedule {self.name}>"


class RF(Schedule):
    """Rectified flow: alpha = t, sigma = 1 - t."""

    def __init__(self) -> None:
        self.alpha, self.sigma = self._alpha, self._sigma
        self.name = self._identity = "rf"

    def _alpha(self, t: Time) -> Time:
        return t

    def _sigma(self, t: Time) -> Time:
        return 1 - t

    def rates(self, t: float) -> tuple[float, float]:
        return 1.0, -1.0

    def time_at(self, log_snr: float) -> float:
        return _logistic(log_snr)


class VP(Schedule):
    """Variance preserving: alpha^2 + sigma^2 = 1.

    `kind` is "linear" (beta from `beta_min` to `beta_max`) or "cosine". A table of N `betas` from
    a checkpoint replaces it: index i lies at t = 1 - (i + 1) / N, and sigma(1) = 0. A last beta of
    1 is zero terminal SNR. `alpha` and `sigma` take floats or arrays.
    """

    def __init__(
        self,
        kind: str = "linear",
        *,
        beta_min: float = 0.1,
        beta_max: float = 20.0,
        betas: Array = None,
    ) -> None:
        self._curve: _Linear | _Cosine | _Table
        if betas is not None:
            table = finite_numbers("betas", betas)
            self._curve = _Table(table)
            self.name, self._identity = f"vp table of {len(table)}", np.array(table).tobytes()
            self.last_time = 1 - 1 / len(table)
        elif one_of("kind", kind, ("linear", "cosine")) == "linear":
            limits = positive_number("beta_min", beta_min), positive_number("beta_max", beta_max)
            self._curve = _Linear(*limits)
            self.name, self._identity = "vp linear", limits
        else:
            self._curve = _Cosine()
            self.name = self._identity = "vp cosine"
        self.alpha, self.sigma = self._curve.alpha, self._curve.sigma

    def rates(self, t: float) -> tuple[float, float]:
        alpha, sigma = self.scales(t)
        rate = self._curve.rate(t)
        return rate, (-alpha * rate / sigma if sigma else math.nan)

    def time_at(self, log_snr: float) -> float:
        alpha, sigma = math.sqrt(_logistic(2 * log_snr)), math.sqrt(_logistic(-2 * log_snr))
        return min(max(self._curve.time_at(alpha, sigma), 0.0), 1.0) if alpha else 0.0


class _Linear:
    def __init__(self, beta_min: float, beta_max: float) -> None:
        self.low, self.rise = beta_min, beta_max - beta_min

    def _integral(self, t: Time) -> Time:
        return (1 - t) * (self.low + self.rise * (1 - t) / 2)

    def alpha(self, t: Time) -> Time:
        return _namespace(t).exp(-self._integral(t) / 2)

    def sigma(self, t: Time) -> Time:
        return abs(_namespace(t).expm1(-self._integral(t))) ** 0.5

    def rate(self, t: float) -> float:
        return float(self.alpha(t)) * (self.low + self.rise * (1 - t)) / 2

    def time_at(self, alpha: float, sigma: float) -> float:
        integral = 2 * math.log(1 / alpha) if alpha < sigma else -math.log1p(-(sigma**2))
        beta = math.sqrt(max(self.low**2 + 2 * self.rise * integral, 0))
        return 1 - 2 * integral / (self.low + beta)


class _Cosine:
    ANGLE = math.pi / 2 / 1.008  # Nichol and Dhariwal's offset of 0.008

    def alpha(self, t: Time) -> Time:
        return _namespace(t).sin(self.ANGLE * t) / math.sin(self.ANGLE)

    def sigma(self, t: Time) -> Time:
        sin = _namespace(t).sin
        product = sin(self.ANGLE * (1 - t)) * sin(self.ANGLE * (1 + t))
        return abs(product) ** 0.5 / math.sin(self.ANGLE)

    def rate(self, t: float) -> float:
        return self.ANGLE * math.cos(self.ANGLE * t) / math.sin(self.ANGLE)

    def time_at(self, alpha: float, sigma: float) -> float:
        return math.atan2(alpha, math.hypot(1 / math.tan(self.ANGLE), sigma)) / self.ANGLE


class _Table:
    """Monotone cubic pieces through 1 - alpha, which is smooth at both ends.

    Linear pieces would kink the velocity, and stall high-order and adaptive solvers.
    """

    def __init__(self, betas: tuple[float, ...]) -> None:
        from scipy.interpolate import PchipInterpolator

        if len(betas) < 2 or min(betas) <= 0 or max(betas[:-1]) >= 1 or betas[-1] > 1:
            raise ValueError(
                "betas must be two or more numbers between 0 and 1, from data to noise; "
                "only the last may be 1"
            )
        gaps = 1 - np.sqrt(np.cumprod([1.0, *(1 - np.array(betas))]))
        pieces = PchipInterpolator(np.arange(len(gaps)), gaps).c.T
        self.count = len(betas)
        # One more piece starts at t = 0, so that both ends are exact.
        last = np.array([0, 0, pieces[-1, :3] @ [3, 2, 1], gaps[-1]])
        self.pieces = np.vstack([pieces, last])
        self._listed = self.pieces.tolist()

    def _piece(self, t: Time) -> tuple[Any, ...]:
        position, xp = self.count * (1 - t), _namespace(t)
        if xp is math:
            index = min(max(int(position), 0), self.count)
            return position - index, *self._listed[index]
        from array_api_compat import device

        start = xp.floor(position).clip(0, self.count)
        table = xp.asarray(self.pieces.T, dtype=position.dtype, device=device(t))
        return position - start, *table[:, xp.astype(start, xp.int32)]

    def _gap(self, t: Time) -> Time:
        s, cubic, square, linear, constant = self._piece(t)
        return ((cubic * s + square) * s + linear) * s + constant

    def alpha(self, t: Time) -> Time:
        return 1 - self._gap(t)

    def sigma(self, t: Time) -> Time:
        gap = self._gap(t)
        return abs(gap * (2 - gap)) ** 0.5

    def rate(self, t: float) -> float:
        s, cubic, square, linear, _ = self._piece(t)
        return float(self.count * ((3 * cubic * s + 2 * square) * s + linear))

    def time_at(self, alpha: float, sigma: float) -> float:
        gap = sigma**2 / (1 + alpha)
        index = bisect(self._listed, gap, key=itemgetter(3)) - 1
        cubic, square, linear, constant = self._listed[index]

        def excess(s: float) -> float:
            return float(((cubic * s + square) * s + linear) * s + constant - gap)

        s = 0.5
        for _ in range(4):  # Newton's method, which is enough where a piece is all but straight
            s -= excess(s) / ((3 * cubic * s + 2 * square) * s + linear or 1.0)
        if not (0 <= s <= 1 and abs(excess(s)) <= 4e-16 * gap):
            s = _root(excess)
        return 1 - (index + s) / self.count


def _never_traced(curve: Curve) -> Curve:
    """Under `jax.jit`, a function that is written with jax.numpy is traced even on a float."""
    return curve if isinstance(_untraced(curve, 0.5), float) else partial(_untraced, curve)


def _untraced(curve: Curve, t: Time) -> Time:
    with untraced():
        return curve(t)


def _namespace(t: Time) -> Any:
    if isinstance(t, (float, int)):
        return math
    from array_api_compat import array_namespace

    return array_namespace(t)


def _root(rising: Callable[[float], float]) -> float:
    """Held to [0, 1]."""
    from scipy.optimize import brentq

    if rising(0.0) >= 0:
        return 0.0
    return 1.0 if rising(1.0) <= 0 else float(brentq(rising, 0.0, 1.0, xtol=1e-18, maxiter=200))


def _logistic(x: float) -> float:
    return 1 / (1 + math.exp(-x)) if x > 0 else math.exp(x) / (1 + math.exp(x))


def _slope(curve: Curve, derivative: Curve | None, t: float) -> float:
    """The given derivative, or finite differences that never leave [0, 1]."""
    if derivative is not None:
        try:
            with np.errstate(all="ignore"):
                return float(derivative(t))
        except ZeroDivisionError:
            return math.nan

    def chord(start: float, end: float) -> float:
        return (float(curve(end)) - float(curve(start))) / (end - start)

    room = min(t, 1 - t)
    if room > 1e-10:
        h = 2.0 ** math.floor(math.log2(min(5e-4, room / 100)))
        return (4 * chord(t - h, t + h) - chord(t - 2 * h, t + 2 * h)) / 3
    h = math.copysign(2.0**-18, 0.5 - t)
    near, far = chord(t, t + h), chord(t, t + 2 * h)
    return 2 * near - far if abs(near - far) < 1e-2 * (1e-2 + abs(near)) else math.nan


SCHEDULES: Registry[Schedule] = Registry(
    "schedule", lambda entry: isinstance(entry, Schedule), "a name or fs.Schedule(alpha, sigma)"
)
SCHEDULES.entries.update({"rf": RF(), "vp": VP(), "vp-cosine": VP("cosine")})
