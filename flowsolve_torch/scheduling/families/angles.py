"""Models with alpha = cos(angle) and sigma = sin(angle), whose time is that angle."""

import math
from dataclasses import dataclass

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.equations.schedules import VP, Schedule
from flowsolve_torch.models.clock import Clock
from flowsolve_torch.models.configs import Config
from flowsolve_torch.scheduling.families.base import Family, Nodes

_LEAST_SIGNAL = 1e-4
"""Stable Cascade was trained with no smaller alpha^2."""


@dataclass(frozen=True)
class Arc:
    """A quarter circle, whose noise is `noise_std` wide."""

    noise_std: float = 1.0

    def alpha(self, t: float) -> float:
        return math.sin(t * math.pi / 2)

    def sigma(self, t: float) -> float:
        return self.noise_std * math.cos(t * math.pi / 2)

    def schedule(self) -> Schedule:
        return Schedule(self.alpha, self.sigma, name="quarter circle")


class Dance(Family):
    """Dance Diffusion predicts v, and its time is the angle in right angles."""

    def __init__(self, config: Config) -> None:
        self.config, self.prediction = config, "v"
        self.schedule, self.clock = Arc().schedule(), Clock(1, 0)

    def stock_nodes(self, steps: int) -> Nodes:
        sigmas = np.sin(np.linspace(math.pi / 2, 0, steps + 1)) ** 2
        return [*(1 - np.arcsin(sigmas) * 2 / math.pi)]


class Cascade(Family):
    """A cosine schedule as a table. Stable Cascade finds its time from `betas` at a timestep."""

    def __init__(self, config: Config) -> None:
        if (config.get("scaler", 1), config.get("s", 0.008)) != (1, 0.008):
            raise ValueError(
                "a DDPMWuerstchenScheduler is supported with scaler=1 and s=0.008 only"
            )
        signal = VP("cosine").alpha(np.linspace(1, 0, config["num_train_timesteps"] + 1)) ** 2
        signal = signal[signal >= _LEAST_SIGNAL]
        betas = 1 - signal[1:] / signal[:-1]
        super().__init__({**config, "trained_betas": betas, "timestep_spacing": "trailing"})


class Wuerstchen(Cascade):
    """The same table, for pipelines that give the model the timestep as it is, from 1 to 0."""

    lists_end = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.clock = Clock((self.clock.noise + 1) / config["num_train_timesteps"], 0)

    def passed_nodes(self, sigmas: Array, timesteps: Array) -> Nodes | None:
        if timesteps is not None:
            timesteps = np.unique(np.minimum(np.asarray(timesteps), self.clock.noise))[::-1]
        return super().passed_nodes(sigmas, timesteps)
