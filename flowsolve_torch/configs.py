"""Reading what a diffusers scheduler config says about its model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowsolve.checks import one_of, positive_number, whole_number
from flowsolve.schedules import RF, VP, Schedule

_VP_PREDICTIONS = {"epsilon": "noise", "sample": "data", "v_prediction": "v"}
_FLOW_PREDICTIONS = {"epsilon": "noise", "sample": "data", "flow_prediction": "velocity"}
UNSUPPORTED = {
    "thresholding": "dynamic thresholding is not linear in the model's outputs",
    "invert_sigmas": "its clock runs the other way",
    "sigma_data": "it belongs to an EDM-preconditioned or consistency model",
    "original_inference_steps": "it belongs to a latent consistency model",
    "snr": "it belongs to a variance-exploding model",
    "euler_update_form": "it belongs to a model whose clock runs the other way",
    "n_grid": "it belongs to a model that predicts a policy",
    "stages": "it belongs to a model that changes resolution as it samples",
    "scale_factors": "it belongs to a model that changes resolution as it samples",
}


@dataclass(frozen=True)
class Clock:
    """A network's own time, which runs linearly from `noise` at t = 0 to `data` at t = 1.

    It is never told less than `floor`. If its time falls, its velocity is reversed too.
    """

    noise: float
    data: float
    floor: float | None = None

    def __call__(self, t: Any) -> Any:
        """For a tensor or a NumPy array."""
        time = self.noise + (self.data - self.noise) * t
        return time if self.floor is None else time.clip(min=self.floor)

    def time_at(self, reading: float) -> float:
        """The t at which the clock shows `reading`."""
        return (reading - self.noise) / (self.data - self.noise)

    @property
    def is_reversed(self) -> bool:
        return self.data < self.noise


def read_config(config: Mapping[str, Any]) -> tuple[Schedule, str, Clock]:
    """The model's schedule, prediction type and clock. Keys about the old solver are ignored."""
    for key, reason in UNSUPPORTED.items():
        if config.get(key):
            raise ValueError(f"the config's {key}={config[key]!r} is not supported: {reason}")
    if config.get("timestep_type") == "continuous":
        raise ValueError(
            "the config's timestep_type='continuous' is not supported: it belongs to an "
            "EDM-preconditioned model"
        )
    count = whole_number("num_train_timesteps", config.get("num_train_timesteps", 1000))
    named = config.get("prediction_type")
    if is_flow(config):
        # Without use_flow_sigmas, these two are left over from a VP scheduler's defaults.
        stale = named in ("epsilon", "v_prediction") and not config.get("use_flow_sigmas")
        named = "flow_prediction" if stale or not named else named
        prediction = _FLOW_PREDICTIONS[one_of("prediction_type", named, _FLOW_PREDICTIONS)]
        return RF(), prediction, Clock(count, 0)
    betas = _betas(config, count)
    prediction = _VP_PREDICTIONS[one_of("prediction_type", named or "epsilon", _VP_PREDICTIONS)]
    return VP(betas=betas), prediction, Clock(len(betas) - 1, -1, floor=0)


def has_variance(config: Mapping[str, Any]) -> bool:
    """Whether the model's output may hold a learned variance after the prediction's channels."""
    return str(config.get("variance_type")).startswith("learned")


def is_flow(config: Mapping[str, Any]) -> bool:
    return bool(
        config.get("use_flow_sigmas")
        or config.get("prediction_type") == "flow_prediction"
        or ("Flow" in config.get("_class_name", "") and "flowsolve_version" not in config)
        or "shift" in config  # no VP scheduler has this key, but any may carry it along
    )


def _betas(config: Mapping[str, Any], count: int) -> Any:
    start, end = config.get("beta_start", 1e-4), config.get("beta_end", 0.02)
    kinds = ("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid")
    if config.get("trained_betas") is not None:
        betas = np.asarray(config["trained_betas"], float)
    elif "beta_schedule" not in config:
        raise ValueError(
            "the config describes neither a VP model nor a flow: it needs beta_schedule or "
            'trained_betas, or else shift or prediction_type="flow_prediction"'
        )
    elif (kind := one_of("beta_schedule", config["beta_schedule"], kinds)) == "linear":
        betas = np.linspace(start, end, count)
    elif kind == "scaled_linear":
        betas = np.linspace(math.sqrt(start), math.sqrt(end), count) ** 2
    elif kind == "sigmoid":
        betas = start + (end - start) / (1 + np.exp(-np.linspace(-6, 6, count)))
    else:
        alphas = VP("cosine").alpha(np.linspace(1, 0, count + 1))
        betas = np.minimum(1 - (alphas[1:] / alphas[:-1]) ** 2, 0.999)
    divisor = positive_number("snr_shift_scale", config.get("snr_shift_scale", 1))
    if divisor == 1 and not config.get("rescale_betas_zero_snr"):
        return betas
    signal = np.cumprod(1 - betas)
    alphas = np.sqrt(signal / (signal + divisor * (1 - signal)))
    if config.get("rescale_betas_zero_snr"):  # move alpha's last value to 0, and keep its first
        alphas = (alphas - alphas[-1]) * alphas[0] / (alphas[0] - alphas[-1])
    return 1 - (alphas / np.append(1, alphas[:-1])) ** 2
