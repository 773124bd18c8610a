"""Unconditional diffusers models, for the command line."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.utils.logging import disable_progress_bar

from flowsolve.equations.flow import FlowODE
from flowsolve_torch.scheduling.preconditioning import from_diffusers


def load_pretrained(name: str, shape: Sequence[int] | None) -> tuple[FlowODE, Sequence[int]]:
    """The model of a pipeline on the hub or in a folder, and one sample's shape, or else its own.

    Only safetensors weights are read, as the other formats are pickles.
    """
    if {part for part in _index(name) if not part.startswith("_")} != {"unet", "scheduler"}:
        raise ValueError(
            f"{name} is not an unconditional pixel model, which has only a unet and a scheduler; "
            "use its own pipeline with flowsolve_torch.Scheduler"
        )
    disable_progress_bar()  # the one over the two parts; a download has the hub's own
    try:
        pipe = DiffusionPipeline.from_pretrained(name, use_safetensors=True)
    except OSError as error:
        raise OSError(f"cannot load {name}, of which only safetensors are read: {error}") from error
    unet = pipe.unet.to("cuda" if torch.cuda.is_available() else "cpu")
    size = unet.config.sample_size
    own = unet.config.in_channels, *((size, size) if isinstance(size, int) else size)
    if shape and (len(shape) != 3 or shape[0] != own[0]):
        raise ValueError(f"{name} takes --shape {own[0]} HEIGHT WIDTH; without it, {own}")
    return from_diffusers(unet, pipe.scheduler), shape or own


def _index(name: str) -> Any:
    try:
        with warnings.catch_warnings():  # diffusers passes the hub an argument that it has dropped
            warnings.filterwarnings("ignore", ".*local_dir_use_symlinks")
            return DiffusionPipeline.load_config(name)
    except OSError as error:
        raise OSError(
            f"found no diffusers pipeline {name}: no such folder has a model_index.json, and the "
            "hub gave none or is out of reach. A model of your own is named as module:name"
        ) from error
