"""A diffusers network without its pipeline, as an ODE for `flowsolve.solve`."""

import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack, cast

import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.utils.logging import disable_progress_bar
from torch import Tensor, nn

from flowsolve.arrays.types import Array
from flowsolve.equations.flow import FlowODE, Projection
from flowsolve.equations.schedules import Schedule
from flowsolve_torch.models.conventions import (
    Clock,
    ClockLike,
    OutputFormat,
    convention_of,
    is_decreasing,
    read_clock,
    takes_time_by_name,
    unwrapped,
)
from flowsolve_torch.models.guidance import Rule, ScaleLike
from flowsolve_torch.models.wrap import WrappedNetwork, check_network, wrap
from flowsolve_torch.pipelines.config import build_original, can_wrap, make_config, read_settings
from flowsolve_torch.pipelines.denoisers import Denoiser
from flowsolve_torch.pipelines.model_types import (
    EDMModel,
    FlowModel,
    ModelType,
    VPModel,
    read_model_type,
)
from flowsolve_torch.pipelines.originals import (
    INVERSE_OF,
    Config,
    DiffusersScheduler,
    has_special_steps,
    own_argument,
)


class WrapOptions(TypedDict, total=False):
    """The options of `wrap` that a scheduler's config leaves open."""

    shift: float | None
    clock: ClockLike
    guidance: ScaleLike
    uncond: Mapping[str, Any] | None
    shared: str | Collection[str]
    interval: tuple[float, float] | None
    rescale: float
    rule: Rule | None
    project: Projection | None
    grad: bool


def from_diffusers(
    net: nn.Module,
    scheduler: DiffusersScheduler | Config,
    *,
    mu: float | None = None,
    **options: Unpack[WrapOptions],
) -> FlowODE:
    """Wrap a network with the schedule and prediction type of a diffusers scheduler.

    The network receives the timestep that its pipeline would give it. An EDM model gets its
    preconditioning, and starts from unit noise like any other: its state is the pipeline's latent
    over sqrt(1 + sigma^2).

    Args:
        net: The network, such as `pipe.unet` or `pipe.transformer`.
        scheduler: Its scheduler, or that scheduler's config.
        mu: What the pipeline would pass to `set_timesteps`, under `use_dynamic_shifting`. It gives
            the data's scale, as the config's shift otherwise does.
        **options: Those of `wrap`, such as `guidance`. `clock` replaces the pipeline's timestep.

    Returns:
        The ODE, for `flowsolve.solve`.

    Raises:
        ValueError: If the model has no ODE outside its pipeline, as a latent consistency model has
            none. Also if the network is of a diffusers class whose timestep is not known, and no
            `clock` is given.

    Example:
        >>> import diffusers, torch
        >>> import flowsolve as fs
        >>> import flowsolve_torch as ft
        >>> unet = diffusers.UNet2DModel(
        ...     block_out_channels=(32,),
        ...     down_block_types=("DownBlock2D",),
        ...     up_block_types=("UpBlock2D",),
        ... )
        >>> ode = ft.from_diffusers(unet, diffusers.DDPMScheduler())
        >>> fs.solve(ode, torch.randn(1, 3, 4, 4), steps=3).calls
        3
    """
    check_network(net)
    model_type = _read_model(scheduler)
    options.setdefault("project", model_type.project)
    if isinstance(model_type, EDMModel):
        return _wrap_edm(net, model_type, options)

    if isinstance(model_type, FlowModel) and (mu is not None or not model_type.has_dynamic_shift):
        shift = model_type.shift_for(mu)
        options.setdefault("shift", None if shift == 1 else shift)  # 1 is the unset default

    if "clock" in options:
        is_reversed = is_decreasing(read_clock(options["clock"]))
    else:
        inner = unwrapped(net)
        convention = convention_of(inner)
        clock = cast(Clock, model_type.clock)
        options["clock"] = convention.clock(clock, getattr(inner, "config", None))
        is_reversed = convention.is_reversed and is_decreasing(clock)

    ode = wrap(net, schedule=model_type.schedule, prediction=model_type.prediction, **options)
    # DiT and PixArt have a learned variance that their schedulers' configs do not mention.
    output = OutputFormat(model_type.prediction, is_reversed, has_variance=True)
    cast(WrappedNetwork, ode.model).output = output
    return ode


def _read_model(scheduler: DiffusersScheduler | Config) -> ModelType:
    """Return the scheduler's type of model, or raise if only its pipeline can run that."""
    config = make_config(scheduler, {})
    config["original_class"] = INVERSE_OF.get(config["original_class"], config["original_class"])
    original = build_original(config)

    if can_wrap(config) and not has_special_steps(original):
        model_type = read_model_type(original, read_settings(config))
        is_preconditioned = isinstance(model_type, EDMModel) and model_type.scales_input
        if is_preconditioned or isinstance(model_type, VPModel | FlowModel):
            return model_type

    message = (
        f"the model of this {type(original).__name__} has steps or a scaling that only its "
        "pipeline knows; use ft.Scheduler"
    )
    if own_argument(original, "stochastic_sampling"):
        message += ". To solve its ODE regardless, set stochastic_sampling to False"
    raise ValueError(message)


def _wrap_edm(net: nn.Module, model_type: EDMModel, options: WrapOptions) -> FlowODE:
    if "clock" in options:
        raise ValueError("an EDM model's config decides its clock; leave that out")

    circle = _QuarterCircle(model_type)
    schedule = Schedule(circle.alpha, circle.sigma, name=f"edm from {model_type.sigma_max:g}")
    wrapped = wrap(
        _PreconditionedInput(net, circle), schedule=schedule, prediction="data", **options
    )
    cast(WrappedNetwork, wrapped.model).owner = net

    ode = Denoiser(wrapped.model, schedule, circle.output_coefficients, wrapped.shift)
    ode.project = wrapped.project
    return ode


@dataclass(frozen=True)
class _QuarterCircle:
    """The schedule alpha = cos(angle), sigma = sin(angle). EDM's sigma is tan(angle)."""

    model_type: EDMModel

    def angle(self, t: Array) -> Array:
        return (1 - t) * math.atan(self.model_type.sigma_max)

    def alpha(self, t: float) -> float:
        return math.cos(self.angle(t))

    def sigma(self, t: float) -> float:
        return math.sin(self.angle(t))

    def output_coefficients(self, alpha: float, sigma: float) -> tuple[float, float]:
        c_skip, c_out = self.model_type.output_coefficients(1.0, sigma / alpha)
        return c_skip / alpha, c_out


class _PreconditionedInput(nn.Module):
    """Gives an EDM network its scaled input and its timestep. The ODE reads the raw output."""

    def __init__(self, net: nn.Module, circle: _QuarterCircle) -> None:
        super().__init__()
        self.net = net
        self._circle = circle
        self._takes_time_by_name = takes_time_by_name(unwrapped(net))

    def forward(self, x: Tensor, t: Tensor, /, **conditions: Any) -> Any:
        model_type = self._circle.model_type
        angle = self._circle.angle(t)
        sigma = torch.tan(angle)

        scale = model_type.input_scale(sigma) / torch.cos(angle)
        scaled = (scale.view(-1, *[1] * (x.ndim - 1)) * x).to(x)
        timestep = model_type.timestep_at_sigma(sigma)
        if self._takes_time_by_name:
            return self.net(scaled, timestep=timestep, **conditions)
        return self.net(scaled, timestep, **conditions)


def load_pretrained(name: str, shape: Sequence[int] | None) -> tuple[FlowODE, Sequence[int]]:
    """Load an unconditional pixel model onto the accelerator, for the command line.

    Only safetensors weights are read, because the other formats are pickles.

    Args:
        name: A pipeline's folder, or its repository on the Hugging Face Hub.
        shape: The shape of one sample, or None for the model's own.

    Returns:
        The model's ODE, and the shape of one sample.
    """
    parts = {part for part in _read_model_index(name) if not part.startswith("_")}
    if parts != {"unet", "scheduler"}:
        raise ValueError(
            f"{name} is not an unconditional pixel model, which has only a unet and a scheduler; "
            "use its own pipeline with flowsolve_torch.Scheduler"
        )

    disable_progress_bar()  # this one counts the two parts; a download has the hub's own
    try:
        pipe = DiffusionPipeline.from_pretrained(name, use_safetensors=True)
    except OSError as error:
        raise OSError(f"cannot load {name}, of which only safetensors are read: {error}") from error
    unet = pipe.unet.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")

    size = unet.config.sample_size
    height, width = (size, size) if isinstance(size, int) else size
    channels = unet.config.in_channels
    if shape and (len(shape) != 3 or shape[0] != channels):
        raise ValueError(
            f"{name} takes --shape {channels} HEIGHT WIDTH; without it, {(channels, height, width)}"
        )
    return from_diffusers(unet, pipe.scheduler), shape or (channels, height, width)


def _read_model_index(name: str) -> Any:
    try:
        with warnings.catch_warnings():  # diffusers passes the hub an argument that it has dropped
            warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")
            return DiffusionPipeline.load_config(name)
    except OSError as error:
        raise OSError(
            f"found no diffusers pipeline {name}: no such folder has a model_index.json, and the "
            "hub gave none or is out of reach. A model of your own is named as module:name"
        ) from error
