"""Noise schedules: x(t) = alpha(t) data + sigma(t) noise, from noise at t = 0 to data at t = 1."""

import math
from collections.abc import Callable, Hashable
from functools import partial

import numpy as np

from flowsolve.arrays.host import untraced
from flowsolve.arrays.types import Array, Time
from flowsolve.checks import check_no_gradient, finite_numbers, one_of, positive_number
from flowsolve.equations.vp_curves import CosineCurve, LinearCurve, TableCurve, VPCurve, find_root
from flowsolve.registry import Registry

Curve = Callable[[Time], Time]

_CHECKED_TIMES = [i / 16 for i in range(17)]
# Saved plans hold a schedule's values at these times, so they must not change.
_FINGERPRINT_TIMES = (0.0, 0.13, 0.37, 0.61, 0.89, 0.99, 1.0)


class Schedule:
    """A noise schedule x(t) = alpha(t) data + sigma(t) noise, given by two functions.

    Time runs from 0 (noise) to 1 (data), so alpha / sigma must increase.

    Args:
        alpha: the factor of the data, as a function of a float t in [0, 1].
        sigma: the factor of the noise, likewise.
        d_alpha: the derivative of alpha. By default it is taken by finite differences.
        d_sigma: the derivative of sigma, likewise.
        name: what messages and reports call the schedule.

    Attributes:
        last_time: the latest time that a model on this schedule can tell apart from t = 1.

    Raises:
        ValueError: if alpha or sigma is negative or not finite, if alpha / sigma does not increase,
            or if either needs a gradient.

    Example:
        >>> import math
        >>> import flowsolve as fs
        >>> trig = fs.Schedule(
        ...     alpha=lambda t: math.sin(math.pi / 2 * t), sigma=lambda t: math.cos(math.pi / 2 * t)
        ... )
        >>> trig.scales(1.0)
        (1.0, 0.0)
        >>> round(trig.time_at(log_snr=0.0), 6)
        0.5
    """

    last_time = 1.0

    def __init__(
        self,
        alpha: Curve,
        sigma: Curve,
        d_alpha: Curve | None = None,
        d_sigma: Curve | None = None,
        *,
        name: str = "custom",
    ) -> None:
        self.alpha = _never_traced(alpha)
        self.sigma = _never_traced(sigma)
        self._d_alpha = None if d_alpha is None else _never_traced(d_alpha)
        self._d_sigma = None if d_sigma is None else _never_traced(d_sigma)
        self.name = name
        # Two schedules of one class are equal if this is. A subclass sets its own.
        self._identity: Hashable = (alpha, sigma, d_alpha, d_sigma)

        check_no_gradient("a schedule", self.alpha(0.5), self.sigma(0.5))
        self._check_values()

    def _check_values(self) -> None:
        previous = -1.0
        for t in _CHECKED_TIMES:
            alpha, sigma = self.scales(t)
            is_valid = alpha >= 0 and sigma >= 0 and 0 < alpha + sigma < math.inf
            # This ratio rises with alpha / sigma, and stays finite where sigma is 0.
            if not (is_valid and alpha / (alpha + sigma) > previous):
                raise ValueError(
                    "alpha and sigma must be finite and not negative, and alpha / sigma must rise "
                    f"from t = 0 (noise) to t = 1 (data); at t = {t} they are {alpha} and {sigma}. "
                    "If your time runs the other way, use 1 - t"
                )
            previous = alpha / (alpha + sigma)

    def scales(self, t: float) -> tuple[float, float]:
        """Return the factors of the data and the noise at a time.

        Args:
            t: a time in [0, 1].

        Returns:
            (alpha, sigma) as floats. A value that is zero but for round-off is returned as 0.

        Example:
            >>> import flowsolve as fs
            >>> fs.RF().scales(0.25)
            (0.25, 0.75)
        """
        alpha = float(self.alpha(t))
        sigma = float(self.sigma(t))

        # cos(pi / 2) is -4e-8 in float32, and 6e-17 in float64.
        if -1e-6 < alpha < 1e-15:
            alpha = 0.0
        if -1e-6 < sigma < 1e-15:
            sigma = 0.0
        return alpha, sigma

    def rates(self, t: float) -> tuple[float, float]:
        """Return the derivatives of alpha and sigma at a time.

        Args:
            t: a time in [0, 1].

        Returns:
            (alpha', sigma') as floats. A derivative that is unbounded at t is NaN.

        Example:
            >>> import flowsolve as fs
            >>> fs.Schedule(lambda t: t * t, lambda t: 1 - t).rates(0.25)
            (0.5, -1.0)
        """
        return _derivative(self.alpha, self._d_alpha, t), _derivative(self.sigma, self._d_sigma, t)

    def log_snr(self, t: float) -> float:
        """Return the log-SNR at a time.

        Args:
            t: a time in [0, 1].

        Returns:
            lambda = log(alpha / sigma), which is infinite where alpha or sigma is 0.

        Example:
            >>> import flowsolve as fs
            >>> [fs.RF().log_snr(t) for t in (0.0, 0.5, 1.0)]
            [-inf, 0.0, inf]
        """
        alpha, sigma = self.scales(t)
        if alpha == 0:
            return -math.inf
        if sigma == 0:
            return math.inf
        return math.log(alpha / sigma)

    def time_at(self, log_snr: float) -> float:
        """Return the time at which the schedule has a given log-SNR.

        Args:
            log_snr: a value of log(alpha / sigma), which may be infinite.

        Returns:
            The time. It is 0 or 1 for a log-SNR beyond the schedule's range.

        Example:
            >>> import flowsolve as fs
            >>> fs.RF().time_at(0.0)
            0.5
        """
        # signal / noise = exp(log_snr), but neither can overflow.
        signal = _logistic(log_snr)
        noise = _logistic(-log_snr)
        return find_root(lambda t: float(self.alpha(t)) * noise - float(self.sigma(t)) * signal)

    @property
    def fingerprint(self) -> tuple[float, ...]:
        """Alpha and sigma at seven fixed times, by which a saved plan recognises its schedule."""
        return tuple(value for t in _FINGERPRINT_TIMES for value in self.scales(t))

    def cache_key(self) -> Hashable:
        """Return the key of this schedule's plans in the cache.

        A user's functions may read variables that change, so their values are part of the key.
        """
        return self if type(self) in (RF, VP) else (self, self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __repr__(self) -> str:
        return f"<schedule {self.name}>"


class RF(Schedule):
    """The rectified-flow schedule: alpha = t and sigma = 1 - t. Its registered name is "rf".

    It takes no arguments. See Liu, Gong and Liu, "Flow Straight and Fast: Learning to Generate and
    Transfer Data with Rectified Flow" (arXiv:2209.03003).

    Attributes:
        alpha: the function alpha(t), for a float or an array of times.
        sigma: the function sigma(t), likewise.

    Example:
        >>> import flowsolve as fs
        >>> schedule = fs.RF()
        >>> schedule.alpha(0.25), schedule.sigma(0.25)
        (0.25, 0.75)
    """

    def __init__(self) -> None:
        self.alpha = self._alpha
        self.sigma = self._sigma
        self.name = "rf"
        self._identity = "rf"

    def _alpha(self, t: Time) -> Time:
        return t

    def _sigma(self, t: Time) -> Time:
        return 1 - t

    def rates(self, t: float) -> tuple[float, float]:
        return 1.0, -1.0

    def time_at(self, log_snr: float) -> float:
        return _logistic(log_snr)


class VP(Schedule):
    """A variance-preserving schedule, as in DDPM: alpha^2 + sigma^2 = 1.

    `VP()` is registered as "vp", and `VP("cosine")` as "vp-cosine". Unlike in the papers, t = 0 is
    the noise and t = 1 the data.

    Args:
        kind: "linear" for the VP SDE of Song et al., "Score-Based Generative Modeling through
            Stochastic Differential Equations" (arXiv:2011.13456). "cosine" for the schedule of
            Nichol and Dhariwal, "Improved Denoising Diffusion Probabilistic Models"
            (arXiv:2102.09672).
        beta_min: the linear schedule's beta at the data.
        beta_max: the linear schedule's beta at the noise.
        betas: a checkpoint's table of N betas, ordered from data to noise, which replaces the other
            arguments. Index i lies at t = 1 - (i + 1) / N, and sigma(1) = 0. A last beta of 1 gives
            zero terminal SNR.

    Attributes:
        alpha: the function alpha(t), for a float or an array of times.
        sigma: the function sigma(t), likewise.

    Raises:
        TypeError: if a beta is not a number.
        ValueError: if `kind` is unknown, a beta is not positive, or `betas` has fewer than two
            entries or one that is too large.

    Example:
        >>> import numpy as np
        >>> import flowsolve as fs
        >>> ddpm = fs.VP(betas=np.linspace(1e-4, 0.02, 1000))
        >>> [round(value, 4) for value in ddpm.scales(0.5)]
        [0.2803, 0.9599]
    """

    def __init__(
        self,
        kind: str = "linear",
        *,
        beta_min: float = 0.1,
        beta_max: float = 20.0,
        betas: Array = None,
    ) -> None:
        self._curve: VPCurve
        if betas is not None:
            table = finite_numbers("betas", betas)
            self._curve = TableCurve(table)
            self.name = f"vp table of {len(table)}"
            self._identity = np.array(table).tobytes()  # bytes remember their hash
            self.last_time = 1 - 1 / len(table)
        elif one_of("kind", kind, ("linear", "cosine")) == "linear":
            beta_min = positive_number("beta_min", beta_min)
            beta_max = positive_number("beta_max", beta_max)
            self._curve = LinearCurve(beta_min, beta_max)
            self.name = "vp linear"
            self._identity = (beta_min, beta_max)
        else:
            self._curve = CosineCurve()
            self.name = "vp cosine"
            self._identity = "vp cosine"

        self.alpha = self._curve.alpha
        self.sigma = self._curve.sigma

    def rates(self, t: float) -> tuple[float, float]:
        alpha, sigma = self.scales(t)
        d_alpha = self._curve.d_alpha(t)
        d_sigma = -alpha * d_alpha / sigma if sigma else math.nan
        return d_alpha, d_sigma

    def time_at(self, log_snr: float) -> float:
        alpha = math.sqrt(_logistic(2 * log_snr))
        sigma = math.sqrt(_logistic(-2 * log_snr))
        if alpha == 0:
            return 0.0
        return min(max(self._curve.time_at(alpha, sigma), 0.0), 1.0)


def _never_traced(curve: Curve) -> Curve:
    """Return a version of a user's function that gives values even under `jax.jit`.

    There, a function that is written with `jax.numpy` returns a tracer even for a float.
    """
    returns_floats = isinstance(_call_untraced(curve, 0.5), float)
    return curve if returns_floats else partial(_call_untraced, curve)


def _call_untraced(curve: Curve, t: Time) -> Time:
    with untraced():
        return curve(t)


def _logistic(x: float) -> float:
    """Return 1 / (1 + exp(-x)), without overflow."""
    return 1 / (1 + math.exp(-x)) if x > 0 else math.exp(x) / (1 + math.exp(x))


def _derivative(curve: Curve, given: Curve | None, t: float) -> float:
    """Return the `given` derivative at t, or else finite differences that stay inside [0, 1]."""
    if given is not None:
        try:
            with np.errstate(all="ignore"):
                return float(given(t))
        except ZeroDivisionError:
            return math.nan

    def slope(start: float, end: float) -> float:
        return (float(curve(end)) - float(curve(start))) / (end - start)

    # Inside, central differences are extrapolated to fourth order. The step shrinks near an end,
    # where the curve may be singular. It is a power of two, to limit the rounding of t + h.
    distance_to_end = min(t, 1 - t)
    if distance_to_end > 1e-10:
        h = 2.0 ** math.floor(math.log2(min(5e-4, distance_to_end / 100)))
        return (4 * slope(t - h, t + h) - slope(t - 2 * h, t + 2 * h)) / 3

    # At an end, one-sided differences are extrapolated to second order. If they disagree by more
    # than 1%, the derivative is unbounded, like that of a square root.
    h = math.copysign(2.0**-18, 0.5 - t)
    near = slope(t, t + h)
    far = slope(t, t + 2 * h)
    return 2 * near - far if abs(near - far) < 1e-2 * (1e-2 + abs(near)) else math.nan


SCHEDULES: Registry[Schedule] = Registry(
    "schedule",
    accepts=lambda entry: isinstance(entry, Schedule),
    expected="a name or fs.Schedule(alpha, sigma)",
)
SCHEDULES.entries.update({"rf": RF(), "vp": VP(), "vp-cosine": VP("cosine")})
