"""What the calling pipeline does with a scheduler, where neither config nor arguments tell it.

A pipeline is written for its stock scheduler, and some lean on more than the common interface.
diffusers tells a scheduler neither which pipeline drives it nor with what arguments, so both are
read off this thread's stack, once a run and never in a step. Any other caller has no habits.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from flowsolve.equations.settings import Setting
from flowsolve_torch.models.configs import Config
from flowsolve_torch.models.dialects import diffusers_class
from flowsolve_torch.models.identity import landmarks_of, read_landmarks

Locals = Mapping[str, Any]
_BASES = {"DiffusionPipeline", "ModularPipeline"}

STEP_SHARES = (
    *("control_guidance_start", "control_guidance_end", "adapter_conditioning_factor"),
    *("cfg_trunc_ratio", "cfg_interval_start", "cfg_interval_end"),
    "gligen_scheduled_sampling_beta",
)
"""Arguments that turn something on or off after a share of the steps. At 0 and 1 they do not."""
STEP_COUNTS = (
    *("skip_guidance_layers", "guidance_schedule", "num_temporal_reasoning_steps", "start_step"),
    *("max_iter_to_alter", "edit_warmup_steps", "edit_cooldown_steps", "sld_warmup_steps"),
)
"""Arguments that tie something to certain steps, if they are set."""


class Habit(NamedTuple):
    keeps_stock_nodes: bool = False
    """It picks a noise level by its index, and does not tell the scheduler."""
    has_whole_timesteps: bool = False
    """It indexes a table of its own by timestep. The stock nodes are kept then too."""
    drops_last: bool = False
    """It loops over `timesteps[:-1]`."""
    reshapes: bool = False
    """The latent's shape may change in mid-run."""
    kind: Callable[[Locals], str | None] = lambda call: None
    """The family of its model."""
    mu: Callable[[Locals], float | None] = lambda call: None
    """What it passes only to an instance of its stock class."""
    refusal: str | None = None


def _mean_flow(call: Locals) -> str | None:
    return "flow-map" if call["self"].transformer.config.get("use_meanflow") else None


def _wuerstchen(call: Locals) -> str | None:
    return "wuerstchen" if "scaler" in call["self"].scheduler.config else None


def _plain_flow_only(call: Locals) -> None:
    if call["self"].scheduler.config.get("model_kind") == "ancestral-flow":
        raise ValueError(
            "this pipeline keeps its conditions clean of the steps' noise only under an "
            "LTXEulerAncestralRFScheduler itself; keep that scheduler"
        )


def _bria_mu(call: Locals) -> float | None:
    config = call["self"].scheduler.config
    if not config.get("use_dynamic_shifting"):
        return None
    low, high = config["base_image_seq_len"], config["max_image_seq_len"]
    share = (call["latents"].shape[1] - low) / (high - low)
    return float((1 - share) * config["base_shift"] + share * config["max_shift"])


_PIPELINES = {
    Habit(keeps_stock_nodes=True): "StableDiffusionDiffEdit",
    Habit(has_whole_timesteps=True): "KandinskyImg2Img StableCascadePrior StableCascadeDecoder",
    Habit(has_whole_timesteps=True, reshapes=True): "TextToVideoZero TextToVideoZeroSDXL",
    Habit(keeps_stock_nodes=True, drops_last=True): "LTXI2VLongMultiPrompt",
    Habit(reshapes=True): "ChronoEdit",
    Habit(kind=lambda call: "upscaler"): "StableDiffusionLatentUpscale",
    Habit(kind=lambda call: "flow-map"): "AnyFlow AnyFlowFAR",
    Habit(kind=_mean_flow): "HunyuanImage HunyuanVideo15ImageToVideo",
    Habit(kind=_wuerstchen): "WuerstchenPrior WuerstchenDecoder",
    Habit(kind=_plain_flow_only): "LTX2DFR",
    Habit(mu=lambda call: 1.0): "EasyAnimate EasyAnimateControl EasyAnimateInpaint",
    Habit(mu=_bria_mu): "Bria",
    Habit(refusal="it solves for the noise of DDIM's own step"): "CycleDiffusion",
    Habit(refusal="it solves for the noise of its stock scheduler's own step"): (
        "LEditsPPPipelineStableDiffusion LEditsPPPipelineStableDiffusionXL"
    ),
    Habit(refusal="it takes many steps at once"): "StableDiffusionParadigms",
    Habit(refusal="it insists on its stock scheduler's class"): (
        "LTX2DFRTemporalRefine StableDiffusionSAG"
    ),
}
HABITS = {name: habit for habit, names in _PIPELINES.items() for name in names.split()}


def habit_of(pipeline: type) -> Habit:
    names = (kind.__name__.removesuffix("Pipeline") for kind in pipeline.__mro__)
    return next((HABITS[name] for name in names if name in HABITS), Habit())


def _picks_steps(call: Locals) -> bool:
    """Whether the call means a noise level by a step's index, as `control_guidance_end=0.5` does.

    So do diffusers' own callbacks, which all cut something off, and a guider with a start or stop.
    """
    guider = getattr(getattr(call.get("self"), "guider", None), "config", None) or {}
    shares = [*map(call.get, STEP_SHARES), *map(guider.get, ("start", "stop"))]
    counts = [*map(call.get, STEP_COUNTS), guider.get("adaptive_projected_guidance_start_step")]
    return (
        any(0 < share < 1 for each in shares if each is not None for share in np.ravel(each))
        or any(each is not None and (not isinstance(each, int) or each) for each in counts)
        or diffusers_class(call.get("callback_on_step_end")) is not None
    )


def _looks_up_timesteps(call: Locals) -> bool:
    """Whether the pipeline's UNet has a learned embedding for each whole timestep."""
    config = getattr(getattr(call.get("self"), "unet", None), "config", None)
    return getattr(config, "time_embedding_type", None) == "learned"


class CallingPipeline:
    """What the pipeline needs of a scheduler with this config. It keeps none of its tensors.

    A user's own loop needs nothing, even in the callback of a pipeline with another scheduler.
    """

    def __init__(self, config: Config) -> None:
        call = _pipeline_locals()
        if call and not _has_scheduler(call["self"], config):
            call = {}
        habit = habit_of(type(call.get("self")))
        if habit.refusal:
            raise ValueError(
                f"{type(call['self']).__name__} is not supported, as {habit.refusal}; keep its "
                "stock scheduler"
            )
        self.keeps_stock_nodes = habit.keeps_stock_nodes or _picks_steps(call)
        self.has_whole_timesteps = habit.has_whole_timesteps or _looks_up_timesteps(call)
        self.drops_last, self.reshapes = habit.drops_last, habit.reshapes
        self.kind, self.mu = habit.kind(call), habit.mu(call)
        self.generator = call.get("generator")
        """Many flow pipelines do not pass it on to `step`."""
        self.eta: float | None = call.get("eta") or None
        """What it will pass to `step`, known early so that the nodes can suit it."""
        self.has_strength = "strength" in call and call.get("denoising_start") is None
        """Whether a begin index stands for a noise level of the stock grid."""
        self.denoising_end: float | None = call.get("denoising_end")

    def __deepcopy__(self, memo: object) -> "CallingPipeline":
        return self  # copies of a scheduler, as for sound and picture, must not draw the same noise


def pipeline_setting() -> Setting:
    """The guidance, network and precision of the pipeline call that is in progress, if any."""
    call = _pipeline_locals()
    scale = call.get("guidance_scale")
    nets = (getattr(call.get("self"), name, None) for name in ("transformer", "unet"))
    net = next((each for each in nets if hasattr(each, "parameters")), None)
    return Setting(
        (float(scale),) * 2 if isinstance(scale, int | float) else (),
        () if net is None else read_landmarks(landmarks_of(net)),
    ).in_dtypes(getattr(net, "dtype", None))


def _has_scheduler(pipeline: object, config: Config) -> bool:
    """A scheduler is known by its config, which its copies and its wrappers share."""
    parts = (part for name, part in vars(pipeline).items() if "scheduler" in name)
    configs = (getattr(part, "config", None) for part in parts)
    return any(isinstance(each, Mapping) and {**each} == {**config} for each in configs)


def _pipeline_locals() -> Locals:
    """Those of the nearest pipeline's methods, out to its `__call__`. The nearest value wins."""
    found: dict[str, Any] = {}
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        owner = frame.f_locals.get("self")
        if owner is not found.get("self", owner):
            continue
        if _BASES.isdisjoint(kind.__name__ for kind in type(owner).__mro__):
            continue
        found = {**frame.f_locals, **found}
        if frame.f_code.co_name == "__call__":
            break
    inputs = getattr(found.get("state"), "values", None)  # a modular pipeline's arguments
    return {**inputs, **found} if isinstance(inputs, Mapping) else found
