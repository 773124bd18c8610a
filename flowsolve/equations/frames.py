"""An ODE as an exponential method sees it: a coordinate u, a kernel K, and a forcing term N.

x(t) = G(t, s) x(s) + integral from u(s) to u(t) of K(t, u) N(u) du
"""

import math
from collections.abc import Sequence
from operator import getitem
from typing import Literal

import numpy as np

from flowsolve.arrays.backends import Backend
from flowsolve.arrays.deferred import Costly, Deferred
from flowsolve.arrays.operators import Weight, entries
from flowsolve.equations.propagators import ConstantGreen, Green, Integrals, phi_moments
from flowsolve.equations.schedules import Schedule
from flowsolve.equations.sums import Sums

Form = Literal["velocity", "forcing"] | tuple[float, float]
"""What a solver wants from a call: x', a LinearODE's b, or (p, q) for p data + q noise."""

DATA, NOISE = (1.0, 0.0), (0.0, 1.0)
FORMS = ("data", "noise", "straight")


class Frame:
    """A `LinearODE`, or a bare callable with A = 0: u = t, K = G and N = b."""

    autonomous = False
    """Whether steps of equal length have equal coefficients."""
    in_log_snr = False

    def __init__(self, green: Green, form: Form, *, shares_steps: bool = True) -> None:
        """`shares_steps` keeps each step's coefficients for later steps of the same length."""
        self.green, self._whole = green.modes.green if green.modes else green, green
        self.autonomous = shares_steps and isinstance(self.green, ConstantGreen)
        self.form = form
        self._known: dict[tuple[str, int], Integrals] = {}

    def coordinate(self, t: float) -> float:
        return t

    def time_at(self, u: float) -> float:
        return u

    def sums(self, backend: Backend) -> Sums:
        return self._whole.sums(backend)

    def scale(self, t: float) -> float:
        """What x is divided by to make its path straight."""
        return 1.0

    def midpoint(self, s: float, t: float) -> float:
        """The time halfway in u."""
        return (s + t) / 2

    def form_at(self, t: float) -> Form:
        return self.form

    def kernel(self, t: float, s: float) -> Weight:
        return _plain(self.green.propagator(t, s))

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        """G(t, s), and the integrals of K against powers of the fraction of the step."""
        if not self.autonomous:
            return self._integrate(s, t, count)
        key = f"{t - s:.13e}", count
        if key not in self._known:
            self._known[key] = self._integrate(s, t, count)
        return self._known[key]

    def _integrate(self, s: float, t: float, count: int) -> Integrals:
        G, moments = self.green.integrals(s, t, count)
        return _plain(G), [_plain(moment) for moment in moments]

    def outgrows_memory(self, times: Sequence[float], stretches: int) -> bool:
        """Whether the steps' weights, a dozen arrays like A each, would pass some 30 MB.

        The plan has this many `stretches` like `times`, which share nothing.
        """
        is_shared = self.autonomous and is_uniform(times)
        if is_shared and stretches <= 4:
            return False
        steps = stretches * (min(len(times), 4) if is_shared else len(times))
        size = np.size(entries(self.green.sample((times[0] + times[1]) / 2)))
        return size >= 256 and size * steps > 250_000  # a smaller A weighs less than a recipe


class PlainFrame(Frame):
    """The whole velocity in t, with A = 0."""

    def __init__(self) -> None:
        super().__init__(ConstantGreen(0.0), "velocity")

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        return 1.0, [*map(float(t - s).__truediv__, range(1, count + 1))]  # h / k, and quickly


class DeferredFrame(Frame):
    """A `Frame` whose weights are recipes, which are worked out as each step is taken."""

    def kernel(self, t: float, s: float) -> Weight:
        return Costly(self.green.propagator, t, s)

    def _integrate(self, s: float, t: float, count: int) -> Integrals:
        both = Costly(self.green.integrals, s, t, count)
        moments = Deferred(getitem, both, 1)
        return Deferred(getitem, both, 0), [Deferred(getitem, moments, k) for k in range(count)]


class StraightFrame(Frame):
    """A flow in coordinates where it is a rectified flow, and regular at both ends.

    With scale = sigma + k alpha, y = x / scale and u = k alpha / scale, the path from one noise
    to one datum is a straight line: dy/du = data / k - noise. For RF and k = 1, y = x and u = t.
    """

    def __init__(self, schedule: Schedule, k: float = 1.0) -> None:
        self.schedule, self.k = schedule, k
        self.form = (1 / k, -1.0)

    def scale(self, t: float) -> float:
        alpha, sigma = self.schedule.scales(t)
        return sigma + self.k * alpha

    def coordinate(self, t: float) -> float:
        alpha, sigma = self.schedule.scales(t)
        return self.k * alpha / (sigma + self.k * alpha)

    def time_at(self, u: float) -> float:
        return self.schedule.time_at(math.log(u / (1 - u) / self.k))

    def sums(self, backend: Backend) -> Sums:
        return Sums(backend)

    def midpoint(self, s: float, t: float) -> float:
        return self.time_at((self.coordinate(s) + self.coordinate(t)) / 2)

    def kernel(self, t: float, s: float) -> float:
        return self.scale(t)

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        scale, h = self.scale(t), self.coordinate(t) - self.coordinate(s)
        return scale / self.scale(s), [scale * h / (k + 1) for k in range(count)]


class LogSNRFrame(Frame):
    """A flow in u = lambda.

    data:   G = sigma_t / sigma_s,  K = sigma_t exp(u),    N = data
    noise:  G = alpha_t / alpha_s,  K = -alpha_t exp(-u),  N = noise
    """

    in_log_snr = True

    def __init__(self, schedule: Schedule, form: Form) -> None:
        self.schedule, self.form = schedule, form
        self._points: dict[float, tuple[float, float, float]] = {}

    def _at(self, t: float) -> tuple[float, float, float]:
        """(alpha, sigma, u). A plan asks for each node many times."""
        if t not in self._points:
            self._points[t] = *self.schedule.scales(t), self.schedule.log_snr(t)
        return self._points[t]

    def coordinate(self, t: float) -> float:
        return self._at(t)[2]

    def form_at(self, t: float) -> Form:
        """A step from where this form's G divides by zero is taken in the other form."""
        alpha, sigma, _ = self._at(t)
        return NOISE if sigma == 0 else DATA if alpha == 0 else self.form

    def kernel(self, t: float, s: float) -> float:
        (alpha, sigma, _), u = self._at(t), self.coordinate(s)
        return sigma * math.exp(u) if self.form == DATA else -alpha * math.exp(-u)

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        start, end = self._at(s), self._at(t)
        grown, kept, sign = (0, 1, 1) if self.form_at(s) == DATA else (1, 0, -1)
        G, h = end[kept] / start[kept], sign * (end[2] - start[2])
        if math.isinf(h):  # only a constant N has a limit
            return G, [end[grown] - G * start[grown]]
        return G, [end[grown] * h * float(moment) for moment in phi_moments(-h, count)]


def is_uniform(times: Sequence[float]) -> bool:
    """Whether the steps are equal but for the rounding of the nodes."""
    start, h = times[0], (times[-1] - times[0]) / (len(times) - 1)
    slack = 1e-15 * max(abs(start), abs(times[-1]))
    return all(abs(t - start - i * h) <= slack for i, t in enumerate(times))


def _plain(weight: Weight) -> Weight:
    """NumPy scalars would promote a float32 state."""
    return weight.item() if getattr(weight, "ndim", None) == 0 else weight
