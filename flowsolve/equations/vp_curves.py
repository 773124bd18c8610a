"""The formulas of the variance-preserving schedules: linear, cosine, and a table of betas.

Each has its own formula for sigma, because sqrt(1 - alpha^2) cancels near the data.
"""

import math
from bisect import bisect
from collections.abc import Callable
from operator import itemgetter
from typing import Any, Protocol

import numpy as np

from flowsolve.arrays.types import Time


class VPCurve(Protocol):
    """The formulas of one schedule with alpha^2 + sigma^2 = 1."""

    def alpha(self, t: Time) -> Time:
        """Return alpha at a float or an array of times."""

    def sigma(self, t: Time) -> Time:
        """Return sigma at a float or an array of times."""

    def d_alpha(self, t: float) -> float:
        """Return the derivative of alpha."""

    def time_at(self, alpha: float, sigma: float) -> float:
        """Return the time at which the schedule has these values. It may be outside [0, 1]."""


class LinearCurve:
    """alpha = exp(-B / 2), where B is the integral from t to 1 of a beta that is linear in t."""

    def __init__(self, beta_min: float, beta_max: float) -> None:
        self._beta_min = beta_min
        self._beta_range = beta_max - beta_min

    def _beta_integral(self, t: Time) -> Time:
        return (1 - t) * (self._beta_min + self._beta_range * (1 - t) / 2)

    def alpha(self, t: Time) -> Time:
        return _namespace(t).exp(-self._beta_integral(t) / 2)

    def sigma(self, t: Time) -> Time:
        return abs(_namespace(t).expm1(-self._beta_integral(t))) ** 0.5

    def d_alpha(self, t: float) -> float:
        beta = self._beta_min + self._beta_range * (1 - t)
        return float(self.alpha(t)) * beta / 2

    def time_at(self, alpha: float, sigma: float) -> float:
        # B comes from the smaller of the two, which has more significant digits about it.
        integral = 2 * math.log(1 / alpha) if alpha < sigma else -math.log1p(-(sigma**2))
        beta = math.sqrt(max(self._beta_min**2 + 2 * self._beta_range * integral, 0))
        return 1 - 2 * integral / (self._beta_min + beta)


class CosineCurve:
    """alpha = sin(angle t) / sin(angle), where the angle is just short of pi / 2."""

    ANGLE = math.pi / 2 / 1.008  # from Nichol and Dhariwal's offset of 0.008

    def alpha(self, t: Time) -> Time:
        return _namespace(t).sin(self.ANGLE * t) / math.sin(self.ANGLE)

    def sigma(self, t: Time) -> Time:
        # sin(a)^2 - sin(b)^2 = sin(a - b) sin(a + b)
        sin = _namespace(t).sin
        product = sin(self.ANGLE * (1 - t)) * sin(self.ANGLE * (1 + t))
        return abs(product) ** 0.5 / math.sin(self.ANGLE)

    def d_alpha(self, t: float) -> float:
        return self.ANGLE * math.cos(self.ANGLE * t) / math.sin(self.ANGLE)

    def time_at(self, alpha: float, sigma: float) -> float:
        return math.atan2(alpha, math.hypot(1 / math.tan(self.ANGLE), sigma)) / self.ANGLE


class TableCurve:
    """A checkpoint's table of betas, interpolated by monotone cubic pieces.

    What is interpolated is gap = 1 - alpha, which is smooth at both ends. Linear pieces would put
    kinks into the velocity, which stall high-order and adaptive solvers.

    Piece i covers the positions from i to i + 1, where position = N (1 - t) for N betas.
    """

    def __init__(self, betas: tuple[float, ...]) -> None:
        from scipy.interpolate import PchipInterpolator

        if len(betas) < 2 or min(betas) <= 0 or max(betas[:-1]) >= 1 or betas[-1] > 1:
            raise ValueError(
                "betas must be two or more numbers between 0 and 1, from data to noise; "
                "only the last may be 1"
            )
        self._count = len(betas)
        gaps = 1 - np.sqrt(np.cumprod([1.0, *(1 - np.array(betas))]))

        # Each row holds one piece's cubic, square, linear and constant coefficient.
        pieces = PchipInterpolator(np.arange(len(gaps)), gaps).c.T
        # One more piece starts at t = 0, so that both ends of the table are exact.
        end_slope = pieces[-1, :3] @ [3, 2, 1]
        extra_piece = np.array([0, 0, end_slope, gaps[-1]])
        self._pieces = np.vstack([pieces, extra_piece])
        self._piece_list = self._pieces.tolist()  # quicker to read for a float

    def _piece_at(self, t: Time) -> tuple[Time, Any]:
        """Return the offset s of t within its piece, and that piece's four coefficients."""
        position = self._count * (1 - t)
        xp = _namespace(t)
        if xp is math:
            index = min(max(int(position), 0), self._count)
            return position - index, self._piece_list[index]

        from array_api_compat import device

        start = xp.floor(position).clip(0, self._count)
        table = xp.asarray(self._pieces.T, dtype=position.dtype, device=device(t))
        return position - start, table[:, xp.astype(start, xp.int32)]

    def _gap(self, t: Time) -> Time:
        s, (cubic, square, linear, constant) = self._piece_at(t)
        return ((cubic * s + square) * s + linear) * s + constant

    def alpha(self, t: Time) -> Time:
        return 1 - self._gap(t)

    def sigma(self, t: Time) -> Time:
        gap = self._gap(t)
        return abs(gap * (2 - gap)) ** 0.5

    def d_alpha(self, t: float) -> float:
        s, (cubic, square, linear, _) = self._piece_at(t)
        return float(self._count * ((3 * cubic * s + 2 * square) * s + linear))

    def time_at(self, alpha: float, sigma: float) -> float:
        gap = sigma**2 / (1 + alpha)
        index = bisect(self._piece_list, gap, key=itemgetter(3)) - 1
        cubic, square, linear, constant = self._piece_list[index]

        def residual(s: float) -> float:
            return float(((cubic * s + square) * s + linear) * s + constant - gap)

        # Most pieces are almost straight, so a few Newton steps reach round-off.
        s = 0.5
        for _ in range(4):
            slope = (3 * cubic * s + 2 * square) * s + linear
            s -= residual(s) / (slope or 1.0)

        has_converged = 0 <= s <= 1 and abs(residual(s)) <= 4e-16 * gap
        if not has_converged:
            s = find_root(residual)
        return 1 - (index + s) / self._count


def find_root(increasing: Callable[[float], float]) -> float:
    """Return the root of an increasing function in [0, 1], or the nearer end if it has none."""
    from scipy.optimize import brentq

    if increasing(0.0) >= 0:
        return 0.0
    if increasing(1.0) <= 0:
        return 1.0
    return float(brentq(increasing, 0.0, 1.0, xtol=1e-18, maxiter=200))


def _namespace(t: Time) -> Any:
    """Return the module whose functions apply to t: `math`, or that of its array library."""
    if isinstance(t, (float, int)):
        return math

    from array_api_compat import array_namespace

    return array_namespace(t)
