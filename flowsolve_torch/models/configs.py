"""Reading what a diffusers scheduler config says about its model."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.checks import one_of, positive_number, whole_number
from flowsolve.equations.schedules import RF, SCHEDULES, VP, Schedule
from flowsolve_torch.models.clock import Clock
from flowsolve_torch.models.dialects import diffusers_class
from flowsolve_torch.models.stock import classes_with_keys, maker_among

_VP_PREDICTIONS = {"epsilon": "noise", "sample": "data", "v_prediction": "v"}
_VP_PREDICTIONS["original_sample"] = "data"
_FLOW_PREDICTIONS = {"epsilon": "noise", "sample": "data", "flow_prediction": "velocity"}
SHIFT_KEYS = ("shift", "flow_shift")
OWN_KEYS = ("solver", "grid", "plan_mu")
OPTIONAL_KEYS = ("eta", "inverse", "schedule", "project", "whole_timesteps")
"""These and the above are the options of `Scheduler`, which its config holds."""
UNSUPPORTED = {
    "snr": "it belongs to a variance-exploding model that predicts its score",
    "euler_update_form": "it belongs to a model with steps of its own",
    "n_grid": "it belongs to a model that predicts a policy",
    "stages": "it belongs to a model that changes resolution as it samples",
    "scale_factors": "it belongs to a model that changes resolution as it samples",
}
_INVERSES = ("DDIMInverse", "DPMSolverMultistepInverse")
# The schedulers of ordinary VP models and flows, as named in diffusers, Wan and Cosmos.
_ORDINARY = (
    *("CogVideoXDDIM", "CogVideoXDPM", "DDIM", "DDIMParallel", "DDPM", "DDPMParallel"),
    *("DEISMultistep", "DPMSolverMultistep", "DPMSolverSDE", "DPMSolverSinglestep"),
    *("EulerAncestralDiscrete", "EulerDiscrete", "HeunDiscrete", "KDPM2AncestralDiscrete"),
    *("KDPM2Discrete", "LMSDiscrete", "PNDM", "SASolver", "UnCLIP", "UniPCMultistep"),
    *("FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete"),
    *("FlowDPMSolverMultistep", "FlowUniPCMultistep"),
)
# What each known class means beyond its keys.
_KNOWN: dict[str, dict[str, Any]] = {
    **{name: {} for name in _ORDINARY},
    **{name: {"inverse": True} for name in _INVERSES},
    "EDMDPMSolverMultistep": {"model_kind": "edm"},
    "EDMEuler": {"model_kind": "edm-euler"},
    "CosineDPMSolverMultistep": {"model_kind": "edm-cosine"},
    "LCM": {"model_kind": "lcm"},
    "TCD": {"model_kind": "tcd"},
    "SCM": {"model_kind": "trigflow"},
    "FlowMatchLCM": {"model_kind": "renoised-flow"},
    "FlowMapEulerDiscrete": {"model_kind": "flow-map"},
    "LTXEulerAncestralRF": {"model_kind": "ancestral-flow", "prediction_type": "flow_prediction"},
    "IPNDM": {"model_kind": "dance"},
    "DDPMWuerstchen": {"model_kind": "cascade"},
}

Config = Mapping[str, Any]


class Configured(Protocol):
    """A scheduler."""

    @property
    def config(self) -> Config: ...


def config_of(source: Configured | Config) -> Config:
    """The config of a scheduler whose class is known, with what its class and `set_shift` add."""
    config = getattr(source, "config", source)
    if not isinstance(config, Mapping):
        raise TypeError(
            "the config must be a mapping such as pipe.scheduler.config, not "
            f"{type(source).__name__}; load a saved one with from_pretrained"
        )
    name = config.get("_class_name")
    if config is not source:
        name = diffusers_class(source) or name
        if isinstance(getattr(type(source), "shift", None), property):
            config = {**config, "shift": source.shift}  # type: ignore[union-attr]
    if "flowsolve_version" in config:
        if not name or _short(name) not in _KNOWN:
            return config
        ours = {"flowsolve_version", *OWN_KEYS, *OPTIONAL_KEYS} - {"eta"}  # from a file of ours
        config = {key: value for key, value in config.items() if key not in ours}
    names = [name] if name else classes_with_keys(config)
    if not names:
        return config
    if not (known := [each for each in names if _short(each) in _KNOWN]):
        refuse_unsupported(config)  # which names the cause more closely
        raise ValueError(
            f"{names[0]} is not supported: its steps are not known to solve the ODE of a VP model "
            "or a flow from noise to data, so keep that scheduler. If they do, set the config's "
            '"_class_name" to "DDIMScheduler" or "FlowMatchEulerDiscreteScheduler"'
        )
    meaning = _KNOWN[_short(known[0])]
    if any(_KNOWN[_short(each)] != meaning for each in known):
        meaning = _KNOWN[_short(maker_among(known, config))]
    if meaning.get("model_kind") != "ancestral-flow":  # else it is another's leftover
        config = {key: value for key, value in config.items() if key != "eta"}
    return {**config, "model_kind": None, **meaning}


def _short(name: str) -> str:
    return name.removeprefix("Flax").removesuffix("Scheduler")


def kind_of(config: Config) -> str | None:
    """The model's family, unless it is an ordinary VP model or flow."""
    refuse_unsupported(config)
    if kind := config.get("model_kind"):
        return str(kind)
    if config.get("timestep_type") == "continuous":
        return "edm-continuous" if config.get("prediction_type") == "v_prediction" else None
    is_exploding = config.get("sigma_data") and config.get("use_karras_sigmas")
    if is_flow(config) and is_exploding and not config.get("use_flow_sigmas"):
        return "edm-cosmos2"
    if is_flow(config):
        return "renoised-flow" if config.get("stochastic_sampling") else None
    if "beta_schedule" not in config and config.get("sigma_data"):
        return "edm"
    # Where the class is known to be another, this key is left over from an earlier scheduler.
    is_lcm = config.get("original_inference_steps") and "model_kind" not in config
    return "lcm" if is_lcm else None


def refuse_unsupported(config: Config) -> None:
    for key, reason in UNSUPPORTED.items():
        if config.get(key):
            raise ValueError(f"the config's {key}={config[key]!r} is not supported: {reason}")


def read_config(config: Config) -> tuple[Schedule, str, Clock]:
    """The model's schedule, prediction type and clock. Keys about the old solver are ignored."""
    count = whole_number("num_train_timesteps", config.get("num_train_timesteps", 1000))
    named = config.get("prediction_type")
    given = SCHEDULES.resolve(config["schedule"]) if config.get("schedule") else None
    if is_flow(config):
        # Without use_flow_sigmas, these two are left over from a VP scheduler's defaults.
        stale = named in ("epsilon", "v_prediction") and not config.get("use_flow_sigmas")
        named = "flow_prediction" if stale or not named else named
        prediction = _FLOW_PREDICTIONS[one_of("prediction_type", named, _FLOW_PREDICTIONS)]
        clock = Clock(0, count) if config.get("invert_sigmas") else Clock(count, 0)
        return given or RF(), prediction, clock
    prediction = _VP_PREDICTIONS[one_of("prediction_type", named or "epsilon", _VP_PREDICTIONS)]
    if given:
        return given, prediction, Clock(count - 1, -1, floor=0)
    betas = read_betas(config)
    return VP(betas=betas), prediction, Clock(len(betas) - 1, -1, floor=0)


def read_shift(config: Config) -> float | None:
    """A flow's static shift. A config that has passed through two schedulers may hold two."""
    keys = [key for key in config if key in SHIFT_KEYS and config[key] is not None]
    if "_class_name" in config:  # saving sorts the keys; else the last scheduler's come first
        keys.sort(reverse="Flow" in config["_class_name"])
    shifts = [positive_number(key, config[key]) for key in keys]
    return next((shift for shift in shifts if shift != 1), 1.0) if shifts else None


def shift_for(config: Config, mu: float | None) -> float | None:
    """The shift that `mu` stands for, where the config has `use_dynamic_shifting`."""
    if mu is None or not config.get("use_dynamic_shifting"):
        return None
    kind = config.get("time_shift_type", "exponential")
    is_linear = one_of("time_shift_type", kind, ("exponential", "linear")) == "linear"
    if is_linear and mu <= 0:
        raise ValueError(f"mu must be positive when time_shift_type is 'linear', not {mu}")
    return mu if is_linear else math.exp(mu)


def has_variance(config: Config) -> bool:
    """Whether the model's output may hold a learned variance after the prediction's channels."""
    return str(config.get("variance_type")).startswith("learned")


def is_flow(config: Config) -> bool:
    return bool(
        config.get("use_flow_sigmas")
        or config.get("prediction_type") == "flow_prediction"
        or ("Flow" in config.get("_class_name", "") and "flowsolve_version" not in config)
        or config.get("schedule") in ("rf", RF())
        or "shift" in config  # no VP scheduler has this key, but any may carry it along
    )


def read_betas(config: Config) -> Array:
    count = config.get("num_train_timesteps", 1000)
    start, end = config.get("beta_start", 1e-4), config.get("beta_end", 0.02)
    kinds = ("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "exp")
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
    elif kind == "exp":
        betas = np.full(count, -math.expm1(-12 / count))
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
