"""Imagen's dynamic thresholding, as a projection of the predicted data."""

from dataclasses import dataclass

from torch import Tensor

from flowsolve.checks import positive_number
from flowsolve.equations.flow import Projection
from flowsolve_torch.models.configs import Config


@dataclass(frozen=True)
class Threshold:
    """Clips each sample at a quantile of its sizes, held to [1, `highest`], and scales it to 1."""

    quantile: float
    highest: float

    def __call__(self, data: Tensor, t: float) -> Tensor:
        limit = data.reshape(len(data), -1).abs().quantile(self.quantile, dim=1)
        limit = limit.clamp(1, self.highest).reshape(-1, *[1] * (data.ndim - 1))
        return data.clamp(-limit, limit) / limit


def projection_of(config: Config) -> Projection | None:
    """The user's own replaces the config's thresholding."""
    return config.get("project") or _threshold_of(config)


def _threshold_of(config: Config) -> Threshold | None:
    if not config.get("thresholding"):
        return None
    defaults = {"dynamic_thresholding_ratio": 0.995, "sample_max_value": 1.0}
    ratio, highest = (positive_number(key, config.get(key, defaults[key])) for key in defaults)
    if ratio > 1:
        raise ValueError(f"dynamic_thresholding_ratio is a quantile, as in 0.995, not {ratio:g}")
    return Threshold(ratio, highest)
