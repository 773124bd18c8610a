"""Models whose state is data + sigma noise, and outputs that only a formula turns into data."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from flowsolve.arrays.aliases import Array, Model, Time
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.frames import Form
from flowsolve.equations.schedules import Schedule


class VE(Schedule):
    """Variance exploding. Sigma is linear in t, so that Euler and Heun are EDM's."""

    def __init__(self, highest: float) -> None:
        self.highest = self._identity = highest
        self.alpha, self.sigma, self.name = self._alpha, self._sigma, f"ve from {highest:g}"

    def _alpha(self, t: Time) -> Time:
        return 1.0

    def _sigma(self, t: Time) -> Time:
        return self.highest * (1 - t)

    def rates(self, t: float) -> tuple[float, float]:
        return 0.0, -self.highest

    def time_at(self, log_snr: float) -> float:
        return max(0.0, 1 - math.exp(-log_snr) / self.highest)


@dataclass(frozen=True)
class SigmaClock:
    """A time that is a function of a `VE` schedule's sigma."""

    highest: float
    reading_at: Callable[[Array], Array]
    sigma_at: Callable[[float], float]

    @property
    def noise(self) -> float:
        return float(self(np.array(0.0)))

    @property
    def data(self) -> float:
        with np.errstate(divide="ignore"):
            return float(self(np.array(1.0)))

    def __call__(self, t: Array) -> Array:
        return self.reading_at(self.highest * (1 - t))

    def time_at(self, reading: float) -> float:
        return 1 - self.sigma_at(reading) / self.highest


class Denoiser(FlowODE):
    """A flow whose predicted data is c x + d output. It is never called where sigma is 0."""

    def __init__(
        self,
        model: Model,
        schedule: Schedule,
        weights: Callable[[float, float], tuple[float, float]],
        shift: float | None,
    ) -> None:
        """`weights(alpha, sigma)` gives (c, d)."""
        super().__init__(model, schedule, shift=shift)
        self._weights, self.prediction = weights, "preconditioned"

    def cache_key(self) -> tuple[object, ...]:
        return super().cache_key(), self._weights

    def conversion(self, form: Form, t: float) -> tuple[float, float] | None:
        alpha, sigma = self.schedule.scales(t)
        if not sigma:
            return None
        p, q = self.schedule.rates(t) if isinstance(form, str) else form
        (c, d), of_data = self._weights(alpha, sigma), p - q * alpha / sigma
        return of_data * c + q / sigma, of_data * d
