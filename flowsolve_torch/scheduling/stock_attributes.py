"""What pipelines and training scripts read off a stock scheduler, beside its run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flowsolve.arrays.aliases import Array
from flowsolve.equations.schedules import VP
from flowsolve_torch.scheduling.families.base import Family


class _Interpolating(Tensor):
    """A value for each whole timestep. A fractional timestep reads between two of them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __getitem__(self, index: Any) -> Tensor:
        if not (isinstance(index, float) or (torch.is_tensor(index) and index.is_floating_point())):
            return super().__getitem__(index)
        position = torch.as_tensor(index).to(self).clamp(0, len(self) - 1)
        below, above = self[position.floor().long()], self[position.ceil().long()]
        return below.lerp(above, position.frac())


class StockAttributes:
    """The part of `Scheduler` that depends on the model alone."""

    _family: Family
    # ChronoEdit crops this history of UniPC's when it crops the latent.
    model_outputs: tuple[Tensor, ...] = ()
    last_sample = None

    @property
    def init_noise_sigma(self) -> float:
        return self._family.init_noise_sigma

    @property
    def alphas_cumprod(self) -> Tensor:
        """alpha^2 at each whole timestep."""
        return torch.tensor(self._family.signal_powers, dtype=torch.float32).as_subclass(
            _Interpolating
        )

    @property
    def alphas(self) -> Tensor:
        powers = torch.tensor(self._family.signal_powers, dtype=torch.float64)
        return (powers / torch.cat([powers.new_ones(1), powers[:-1]])).float()

    @property
    def betas(self) -> Tensor:
        return 1 - self.alphas

    def get_velocity(self, sample: Tensor, noise: Tensor, timesteps: Array) -> Tensor:
        """alpha noise - sigma data, the target of v-prediction."""
        if not isinstance(self._family.schedule, VP):
            raise ValueError(
                "get_velocity is for VP models, and this config is not one; a flow's target is "
                "noise - sample"
            )
        readings = torch.as_tensor(timesteps).flatten().tolist()
        alpha, sigma = self._scales([*map(self._family.clock.time_at, readings)], sample)
        return (alpha * noise - sigma * sample).to(sample.dtype)

    def _get_conditioning_c_in(self, sigma: Array) -> Array:
        """Cosmos scales its conditioning frames with this."""
        return self._family.input_scale(sigma)

    def _scales(self, times: Sequence[float], like: Tensor) -> tuple[Tensor, Tensor]:
        """Alpha and sigma at one time, or at one for each sample."""
        clock = self._family.clock
        if not all(0 <= t <= 1 for t in times):
            raise ValueError(
                f"timesteps must lie between {clock.noise:g} and {max(clock.data, 0):g}"
            )
        working = torch.promote_types(like.dtype, torch.float32)
        scales = torch.tensor([*map(self._family.schedule.scales, times)], dtype=working)
        alpha, sigma = scales.T.reshape(2, -1, *[1] * (like.ndim - 1)).to(like.device)
        return alpha, sigma
