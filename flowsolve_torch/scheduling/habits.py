"""What the calling pipeline does with a scheduler, where neither config nor arguments tell it.

A pipeline is written for its stock scheduler, and some lean on more than the common interface. They
are known by class, on the call stack of `set_timesteps`. Any other caller has no habits.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flowsolve.equations.settings import Setting
from flowsolve_torch.models.identity import landmarks_of, read_landmarks

Locals = Mapping[str, Any]
_DEPTH = 8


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


class Caller:
    """The call of a pipeline that is in progress, if any. It keeps none of its tensors."""

    def __init__(self) -> None:
        call = _pipeline_locals()
        habit = habit_of(type(call.get("self")))
        if habit.refusal:
            raise ValueError(
                f"{type(call['self']).__name__} is not supported, as {habit.refusal}; keep its "
                "stock scheduler"
            )
        self.keeps_stock_nodes, self.has_whole_timesteps, self.drops_last, self.reshapes = habit[:4]
        self.kind, self.mu = habit.kind(call), habit.mu(call)
        self.generator = call.get("generator")
        """Many flow pipelines do not pass it on to `step`."""
        self.has_strength = "strength" in call and call.get("denoising_start") is None
        """Whether a begin index stands for a noise level of the stock grid."""
        self.denoising_end: float | None = call.get("denoising_end")

    def __deepcopy__(self, memo: object) -> "Caller":
        return self  # copies of a scheduler, as for sound and picture, must not draw the same noise


def pipeline_setting() -> Setting:
    """The guidance scale and the network of the pipeline call that is in progress, if any."""
    call = _pipeline_locals()
    scale = call.get("guidance_scale")
    nets = (getattr(call.get("self"), name, None) for name in ("transformer", "unet"))
    net = next((each for each in nets if hasattr(each, "parameters")), None)
    return Setting(
        (float(scale),) * 2 if isinstance(scale, int | float) else (),
        () if net is None else read_landmarks(landmarks_of(net)),
    )


def _pipeline_locals() -> Locals:
    """Of the nearest pipeline's outermost method, which has the user's arguments."""
    found: Locals = {}
    frame = inspect.currentframe()
    for _ in range(_DEPTH):
        if not (frame := frame and frame.f_back):
            break
        if frame.f_code.co_varnames[:1] != ("self",):
            continue
        owner = frame.f_locals.get("self")
        is_pipeline = any(kind.__name__ == "DiffusionPipeline" for kind in type(owner).__mro__)
        if is_pipeline and found.get("self", owner) is owner:
            found = {**found, **frame.f_locals}
    return found
