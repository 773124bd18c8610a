"""The original scheduler: the diffusers scheduler that a config came from.

`Scheduler` keeps an instance of it. That instance supplies the timesteps, and takes the steps
wherever we have nothing better to offer. This module identifies its class and rebuilds it.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeAlias

import diffusers
import numpy as np
import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.schedulers.scheduling_flow_match_euler_discrete import (
    FlowMatchEulerDiscreteScheduler,
)

from flowsolve.arrays.types import Array

Config = Mapping[str, Any]
DiffusersScheduler: TypeAlias = Any
"""diffusers' schedulers share an interface by convention only, so there is no type for it."""

FIRST_ORDER = (
    "CogVideoXDDIMScheduler",
    "DDIMScheduler",
    "DDIMParallelScheduler",
    "DDPMScheduler",
    "DDPMParallelScheduler",
    "EDMEulerScheduler",
    "EulerDiscreteScheduler",
    "EulerAncestralDiscreteScheduler",
    "FlowMatchEulerDiscreteScheduler",
    "UnCLIPScheduler",
)
HIGHER_ORDER = (
    "CogVideoXDPMScheduler",
    "CosineDPMSolverMultistepScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "DPMSolverSinglestepScheduler",
    "EDMDPMSolverMultistepScheduler",
    "IPNDMScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "SASolverScheduler",
    "UniPCMultistepScheduler",
    # These make two model calls a step.
    "DPMSolverSDEScheduler",
    "FlowMatchHeunDiscreteScheduler",
    "HeunDiscreteScheduler",
    "KDPM2DiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler",
)
ODE_SOLVERS = FIRST_ORDER + HIGHER_ORDER
"""The schedulers whose steps approximate a model's ODE or SDE, which any solver can do instead."""

CONSISTENCY = ("LCMScheduler", "TCDScheduler")
"""Their models were trained for their steps."""

INVERSE_OF = {
    "DDIMInverseScheduler": "DDIMScheduler",
    "DPMSolverMultistepInverseScheduler": "DPMSolverMultistepScheduler",
}

_WAN_SCHEDULERS = ("FlowUniPCMultistepScheduler", "FlowDPMSolverMultistepScheduler")
"""From the repositories of Wan and Cosmos. `PlainFlowScheduler` has the same timesteps."""


class PlainFlowScheduler(FlowMatchEulerDiscreteScheduler):
    """Stands in as the original scheduler of a flow whose config names no class of diffusers.

    Its sigmas are evenly spaced and shifted once. The parent class shifts the last one twice.
    """

    def set_timesteps(  # type: ignore[override]
        self,
        num_inference_steps: int,
        device: Any = None,
        sigmas: Array = None,
        mu: float | None = None,
        timesteps: Array = None,
    ) -> None:
        config: Config = self.config
        if sigmas is None and timesteps is None:
            is_wan = "solver_order" in config
            highest = 1 - 1 / config["num_train_timesteps"] if is_wan else 1.0
            sigmas = np.linspace(highest, 0, num_inference_steps, endpoint=False)
        super().set_timesteps(num_inference_steps, device, sigmas, mu, timesteps)


def identify_scheduler(scheduler: DiffusersScheduler) -> str | None:
    """Return the name of a scheduler's class in diffusers, or None for Wan's schedulers.

    Raises:
        ValueError: If the scheduler has timesteps or steps that are not those of such a class.
    """
    for cls in type(scheduler).__mro__:
        if cls.__name__ in _WAN_SCHEDULERS:
            return None
        if getattr(diffusers, cls.__name__, None) is cls and cls.__name__.endswith("Scheduler"):
            return str(cls.__name__)
        if "step" in vars(cls) or "set_timesteps" in vars(cls):
            break
    raise _unknown_class(type(scheduler).__name__)


def identify_config(config: Config) -> str | None:
    """Return the name of the diffusers class that a config belongs to.

    Returns:
        None for Wan's configs, and for a config that was written by hand.

    Raises:
        ValueError: If the class is not one of diffusers, or if the config fits several classes
            whose steps differ.
    """
    if "_class_name" in config:
        name: str = config["_class_name"].removeprefix("Flax")
        if name in _WAN_SCHEDULERS:
            return None
        if not hasattr(diffusers, name):
            raise _unknown_class(name)
        return name

    if not isinstance(config, FrozenDict) and "_use_default_values" not in config:
        return None

    # A config that was never saved names no class, but it begins with that class's arguments.
    keys = [key for key in config if not key.startswith("_")]
    for count in range(len(keys), 0, -1):
        candidates = _classes_by_arguments().get(frozenset(keys[:count]))
        if candidates:
            return _choose_among(candidates)
    return None


def _choose_among(candidates: list[str]) -> str:
    """Choose among classes that have the same arguments."""
    if len(candidates) == 1:
        return candidates[0]
    if all(name in ODE_SOLVERS for name in candidates):  # they solve the same ODE on the same grid
        return min(candidates, key=ODE_SOLVERS.index)
    raise ValueError(
        f"this config fits {' and '.join(candidates)}, whose steps differ; pass the scheduler "
        "itself in place of its config"
    )


def _unknown_class(name: str) -> ValueError:
    return ValueError(
        f"{name} is not a scheduler of diffusers, so its steps are unknown; keep that scheduler. "
        'If it solves the same ODE as one of diffusers, pass a config whose "_class_name" says so, '
        'such as {**scheduler.config, "_class_name": "DDIMScheduler"}'
    )


@cache
def _classes_by_arguments() -> dict[frozenset[str], list[str]]:
    classes: dict[frozenset[str], list[str]] = {}
    for name in dir(diffusers):
        if name.endswith("Scheduler") and not name.startswith("Flax"):
            classes.setdefault(arguments_of(getattr(diffusers, name)), []).append(name)
    return classes


@cache
def arguments_of(function: Callable[..., Any]) -> frozenset[str]:
    """Return the names of the arguments of a class's constructor, or of a method."""
    return frozenset(inspect.signature(function).parameters) - {"self", "args", "kwargs"}


def original_class(name: str | None, config: Config) -> Any:
    """Return the class with this name. Without a name, return one that suits the config's keys."""
    if name is not None:
        return getattr(diffusers, name)
    if config.get("use_flow_sigmas"):
        return diffusers.UniPCMultistepScheduler
    if config.get("prediction_type") == "flow_prediction" or config.get("schedule") == "rf":
        return PlainFlowScheduler
    if "shift" in config and "beta_schedule" not in config:
        return PlainFlowScheduler
    if config.get("timestep_type") == "continuous":
        return diffusers.EulerDiscreteScheduler
    if config.get("original_inference_steps"):
        return original_class(_choose_among(list(CONSISTENCY)), config)
    if any(config.get(key) is not None for key in ("beta_schedule", "trained_betas", "schedule")):
        return diffusers.DDIMScheduler
    if "sigma_data" in config:
        return diffusers.EDMEulerScheduler
    raise ValueError(
        "the config describes neither a VP model nor a flow: it needs beta_schedule or "
        'trained_betas, or else shift or prediction_type="flow_prediction"'
    )


def build_scheduler(cls: type, config: Config) -> DiffusersScheduler:
    """Build a diffusers scheduler that holds every key of the config.

    diffusers' own `from_config` would drop keys that a pipeline or the scheduler may still read.
    """
    arguments = {key: config[key] for key in arguments_of(cls) if key in config}
    with torch.device("cpu"):  # the constructors pass their tensors to NumPy
        scheduler = cls(**arguments)
    scheduler.register_to_config(**config)
    return scheduler


def is_flow(cls: type, config: Config) -> bool:
    """Tell whether a scheduler of this class and config is for a rectified flow."""
    arguments = arguments_of(cls)
    if "use_flow_sigmas" in arguments:
        return bool(config.get("use_flow_sigmas"))
    return "shift" in arguments


def has_special_steps(original: DiffusersScheduler) -> bool:
    """Tell whether the steps belong to a distilled model, so that no solver may replace them."""
    if isinstance(original, FlowMatchEulerDiscreteScheduler):
        return bool(own_argument(original, "stochastic_sampling"))
    return type(original).__name__ in CONSISTENCY


def draws_noise(original: DiffusersScheduler) -> bool:
    """Tell whether a scheduler's steps are ancestral, or solve an SDE."""
    is_sde = str(own_argument(original, "algorithm_type")).startswith("sde")
    name = type(original).__name__
    return is_sde or any(word in name for word in ("Ancestral", "DDPM", "UnCLIP"))


def is_first_order(original: DiffusersScheduler) -> bool:
    """Tell whether the scheduler takes Euler's or DDIM's steps, with or without noise."""
    if isinstance(original, PlainFlowScheduler):
        config: Config = original.config
        return config.get("solver_order", 1) == 1 and config.get("prediction_type") != "sample"
    return type(original).__name__ in FIRST_ORDER or own_argument(original, "solver_order") == 1


def own_argument(original: DiffusersScheduler, key: str) -> Any:
    """Return a value from a scheduler's config, or None if its class has no such argument.

    A config also carries the keys of the schedulers that it has passed through. Those have no
    effect on the scheduler, so they must have none on us.
    """
    return original.config[key] if key in arguments_of(original.__class__) else None
