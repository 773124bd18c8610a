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
    }
)
"""With these, a user names a noise level by a step's index, so the timesteps must not move."""

NEEDS_ORIGINAL_TIMESTEPS = frozenset(
    {
        "LTXI2VLongMultiPromptPipeline",  # it drops the last timestep
        "StableCascadeDecoderPipeline",  # these two round their timesteps, to index a table
        "StableCascadePriorPipeline",
    }
)

NEEDS_ORIGINAL_SCHEDULER = frozenset(
    {
        # These solve for the noise of the original scheduler's step.
        "CycleDiffusionPipeline",
        "LEditsPPPipelineStableDiffusion",
        "LEditsPPPipelineStableDiffusionXL",
        # These insist on the original's class, or call methods that only it has.
        "StableDiffusionParadigmsPipeline",
        "StableDiffusionSAGPipeline",
        # These predict the mean velocity over a step, for which only Euler's step is right.
        "AnyFlowFARPipeline",
        "AnyFlowPipeline",
    }
)

PASSES_MU_TO_ORIGINAL_ONLY = frozenset(
    {
        "BriaPipeline",
        "EasyAnimateControlPipeline",
        "EasyAnimateInpaintPipeline",
        "EasyAnimatePipeline",
    }
)


def needs_original_scheduler(pipe: Pipeline) -> bool:
    """Tell whether the pipeline works only with the steps of its own scheduler."""
    names = _class_names(pipe)
    if names & PASSES_MU_TO_ORIGINAL_ONLY and pipe.scheduler.config.get("use_dynamic_shifting"):
        return True
    is_flow_map = _config_of(pipe, "transformer").get("use_meanflow")
    return bool(is_flow_map or names & NEEDS_ORIGINAL_SCHEDULER)


def needs_original_timesteps(pipe: Pipeline) -> bool:
    """Tell whether some call of the pipeline would go wrong on the solver's own grid."""
    has_timestep_table = _config_of(pipe, "unet").get("time_embedding_type") == "learned"
    return bool(
        call_arguments(pipe) & ARGUMENTS_THAT_PICK_STEPS
        or _class_names(pipe) & NEEDS_ORIGINAL_TIMESTEPS
        or has_timestep_table
        or _guider_picks_steps(pipe)
    )


def call_arguments(pipe: Pipeline) -> set[str]:
    """Return the names of the arguments that a call of the pipeline takes."""
    names = set(getattr(pipe, "default_call_parameters", ()))  # a modular pipeline's
    for cls in type(pipe).__mro__:  # a subclass may pass its `**kwargs` on
        if "__call__" in vars(cls):
            names.update(inspect.signature(cls.__call__).parameters)
    return names


def _guider_picks_steps(pipe: Pipeline) -> bool:
    """Tell whether the pipeline's guider starts or stops something in mid-run."""
    for key, value in _config_of(pipe, "guider").items():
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
