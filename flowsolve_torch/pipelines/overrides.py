"""What `Scheduler.from_pipeline` reads from a pipeline: its class, signature and configs."""

import inspect
from collections.abc import Mapping
from typing import Any

from flowsolve.equations.settings import Setting
from flowsolve_torch.models.fingerprint import fingerprint_of

Pipeline = Any
"""A `DiffusionPipeline` or a `ModularPipeline`."""

ARGUMENTS_THAT_PICK_STEPS = frozenset(
    {
        # The run begins in the middle.
        "strength",
        "denoise_strength",
        "denoising_start",
        "inpaint_strength",
        "start_step",
        "t0",
        # Something is on for some of the steps only.
        "adapter_conditioning_factor",
        "ar_step",
        "audio_cover_strength",
        "cfg_trunc_ratio",
        "control_guidance_end",
        "control_guidance_start",
        "edit_cooldown_steps",
        "edit_warmup_steps",
        "gligen_scheduled_sampling_beta",
        "guidance_schedule",
        "max_iter_to_alter",
        "num_temporal_reasoning_steps",
        "sld_warmup_steps",
        # CogVideoX's guidance then jumps about with the exact value of each timestep.
        "use_dynamic_cfg",
    }
)
"""With these, a user names a noise level by a step's index, so the timesteps must not move."""

NEEDS_ORIGINAL_TIMESTEPS = frozenset(
    {
        "LTXI2VLongMultiPromptPipeline",  # it drops the last timestep
        "StableCascadeDecoderPipeline",  # these two round their timesteps, to index a table
        "StableCascadePriorPipeline",
        "StableDiffusionPix2PixZeroPipeline",  # it retraces an inversion on those timesteps
        "StableDiffusionSAGPipeline",  # it insists on integers
    }
)

NEEDS_ORIGINAL_SCHEDULER = frozenset(
    {
        # These solve for the noise of the original scheduler's step.
        "CycleDiffusionPipeline",
        "LEditsPPPipelineStableDiffusion",
        "LEditsPPPipelineStableDiffusionXL",
        # This calls methods that only the original has.
        "StableDiffusionParadigmsPipeline",
        # These predict the mean velocity over a step, for which only Euler's step is right.
        "AnyFlowFARPipeline",
        "AnyFlowPipeline",
        "Flux3DistilledModularPipeline",
    }
)

STEP_DISTILLED = frozenset({"WanAnimate2DistilledModularPipeline"})
"""Their models are distilled for 10 steps or more, so the count does not protect them."""

PASSES_MU_TO_ORIGINAL_ONLY = frozenset(
    {
        "BriaPipeline",
        "EasyAnimateControlPipeline",
        "EasyAnimateInpaintPipeline",
        "EasyAnimatePipeline",
    }
)
"""They test the scheduler's class, and pass `mu` to no other than diffusers' own."""

_GUIDERS = ("guider", "guider_2", "audio_guider", "ocr_guider")


def needs_original_scheduler(pipe: Pipeline) -> bool:
    """Tell whether the pipeline works only with the steps of its own scheduler."""
    names = _class_names(pipe)
    if names & PASSES_MU_TO_ORIGINAL_ONLY and pipe.scheduler.config.get("use_dynamic_shifting"):
        return True
    is_flow_map = _config_of(pipe, "transformer").get("use_meanflow")
    return bool(is_flow_map or names & NEEDS_ORIGINAL_SCHEDULER)


def prefers_original_scheduler(pipe: Pipeline) -> bool:
    """Tell whether the original's steps are the right ones, unless the user asks for others."""
    # CFG-Zero* skips steps with a zero output, from which a multistep solver would extrapolate.
    skips_steps = any(_config_of(pipe, name).get("zero_init_steps") for name in _GUIDERS)
    return skips_steps or bool(_class_names(pipe) & STEP_DISTILLED)


def needs_original_timesteps(pipe: Pipeline) -> bool:
    """Tell whether some call of the pipeline would go wrong on the solver's own grid."""
    has_timestep_table = _config_of(pipe, "unet").get("time_embedding_type") == "learned"
    arguments = call_arguments(pipe)
    # Most pipelines that can hand over to a refiner show in a property whether this call does.
    hands_over_unseen = "denoising_end" in arguments and not hasattr(type(pipe), "denoising_end")
    return bool(
        arguments & ARGUMENTS_THAT_PICK_STEPS
        or hands_over_unseen
        or _class_names(pipe) & NEEDS_ORIGINAL_TIMESTEPS
        or has_timestep_table
        or any(_guider_picks_steps(_config_of(pipe, name)) for name in _GUIDERS)
    )


def parts_sharing_scheduler(pipe: Pipeline) -> list[str]:
    """Return the names of a combined pipeline's parts that step with its scheduler."""
    return [
        name
        for name, part in vars(pipe).items()
        if name.endswith("_pipe") and getattr(part, "scheduler", None) is pipe.scheduler
    ]


def call_arguments(pipe: Pipeline) -> set[str]:
    """Return the names of the arguments that a call of the pipeline takes."""
    names = set(getattr(pipe, "default_call_parameters", ()))  # a modular pipeline's
    for cls in type(pipe).__mro__:  # a subclass may pass its `**kwargs` on
        if "__call__" in vars(cls):
            names.update(inspect.signature(cls.__call__).parameters)
    return names


def _guider_picks_steps(config: Mapping[str, Any]) -> bool:
    """Tell whether a guider with this config starts or stops something in mid-run."""
    for key, value in config.items():
        if key.endswith("start") and value != 0:
            return True
        if key.endswith("stop") and value != 1:
            return True
        if key.endswith("start_step") and value:
            return True
    return False


def _class_names(pipe: Pipeline) -> set[str]:
    return {cls.__name__ for cls in type(pipe).__mro__}


def _config_of(pipe: Pipeline, component: str) -> Mapping[str, Any]:
    config = getattr(getattr(pipe, component, None), "config", None)
    return config if isinstance(config, Mapping) else {}


class PipelineLink:
    """A scheduler's reference to its pipeline, for public attributes that follow each call.

    Copies of the scheduler share the link. A scheduler that is saved or pickled loses it.
    """

    def __init__(self, pipe: Pipeline, is_own_grid_safe: bool) -> None:
        self._pipe = pipe
        self._is_own_grid_safe = is_own_grid_safe

    def hands_over(self) -> bool:
        """Tell whether this call of the pipeline stops early, for a refiner to go on."""
        return getattr(self._pipe, "denoising_end", None) is not None

    def allows_own_grid(self) -> bool:
        """Tell whether this call of the pipeline is right on any timesteps."""
        return self._is_own_grid_safe and not self.hands_over()

    def setting(self) -> Setting:
        """Return the guidance, network and precision that a fitted solver is checked against."""
        scale = getattr(self._pipe, "guidance_scale", None)
        guidance = (float(scale), float(scale)) if isinstance(scale, int | float) else ()

        for name in ("transformer", "unet"):
            net = getattr(self._pipe, name, None)
            if net is not None:
                setting = Setting(guidance=guidance, network=fingerprint_of(net))
                return setting.with_dtypes(getattr(net, "dtype", None))
        return Setting(guidance=guidance)

    def is_in_pipeline(self) -> bool:
        """Tell whether the pipeline holds the scheduler that has this link."""
        return getattr(self._pipe.scheduler, "pipeline_link", None) is self

    def __deepcopy__(self, memo: dict[int, Any]) -> "PipelineLink":
        if id(self._pipe) in memo:  # the whole pipeline is being copied
            return PipelineLink(memo[id(self._pipe)], self._is_own_grid_safe)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()
