"""The ODEs of models that another library calls, and whose outputs need a formula to read."""

import math
from collections.abc import Callable
from typing import NoReturn

from flowsolve.arrays.types import Model, Time
from flowsolve.equations.coordinates import Parameterisation
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.schedules import Schedule


class NoModel:
    """Takes the model's place in an ODE whose model is called by a pipeline."""

    takes_float_time = True

    def __call__(self, *arguments: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "a scheduler has no model; use ft.from_diffusers(net, scheduler) with fs.solve"
        )


class VE(Schedule):
    """The variance-exploding schedule, x = data + sigma noise.

    Sigma falls linearly in t, so Euler's and Heun's steps are those of Karras et al. (2022),
    "Elucidating the Design Space of Diffusion-Based Generative Models" (EDM), arXiv:2206.00364.

    `sigma_min` is the least sigma that the model knows. Grids make no call below it.
    """

    def __init__(self, sigma_max: float, sigma_min: float = 0.0) -> None:
        self.sigma_max = sigma_max
        self.alpha = self._alpha
        self.sigma = self._sigma
        self.name = f"ve from {sigma_max:g}"
        self.last_time = 1 - sigma_min / sigma_max
        self._identity = (sigma_max, sigma_min)

    def _alpha(self, t: Time) -> Time:
        return 1.0

    def _sigma(self, t: Time) -> Time:
        return self.sigma_max * (1 - t)

    def rates(self, t: float) -> tuple[float, float]:
        return 0.0, -self.sigma_max

    def time_at(self, log_snr: float) -> float:
        return max(0.0, 1 - math.exp(-log_snr) / self.sigma_max)


class Denoiser(FlowODE):
    """The ODE of a model that predicts data = c_skip x + c_out output.

    Args:
        coefficients: Returns (c_skip, c_out) for (alpha, sigma). Sigma is never 0.
    """

    def __init__(
        self,
        model: Model,
        schedule: Schedule,
        coefficients: Callable[[float, float], tuple[float, float]],
        shift: float | None,
    ) -> None:
        super().__init__(model, schedule, "data", shift=shift)
        self.prediction = "preconditioned"
        self._coefficients = coefficients

    def cache_key(self) -> tuple[object, ...]:
        return super().cache_key(), self._coefficients

    def conversion(self, form: Parameterisation, t: float) -> tuple[float, float] | None:
        alpha, sigma = self.schedule.scales(t)
        if sigma == 0:
            return None

        # The wanted quantity is a weighted sum of data and noise = (x - alpha data) / sigma.
        data_weight, noise_weight = self.schedule.rates(t) if isinstance(form, str) else form
        data_weight -= noise_weight * alpha / sigma
        c_skip, c_out = self._coefficients(alpha, sigma)
        return data_weight * c_skip + noise_weight / sigma, data_weight * c_out
