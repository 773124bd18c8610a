"""Unconditional diffusers models, for the command line."""

import io
import math
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.pipeline_utils import DiffusionPipeline
from diffusers.utils.pil_utils import numpy_to_pil

from flowsolve.equations.flow import FlowODE
from flowsolve_torch.scheduling.preconditioning import from_diffusers


def load_pretrained(name: str) -> tuple[FlowODE, tuple[int, ...]]:
    """The model of a pipeline on the hub or in a folder, and the shape of one sample.

    Only safetensors weights are read, as the other formats are pickles.
    """
    index: Any = DiffusionPipeline.load_config(name)
    if {part for part in index if not part.startswith("_")} != {"unet", "scheduler"}:
        raise ValueError(
            f"{name} is not an unconditional pixel model, which has only a unet and a scheduler; "
            "use its own pipeline with flowsolve_torch.Scheduler"
        )
    pipe = DiffusionPipeline.from_pretrained(name, use_safetensors=True)
    unet = pipe.unet.to("cuda" if torch.cuda.is_available() else "cpu")
    size = unet.config.sample_size
    shape = unet.config.in_channels, *((size, size) if isinstance(size, int) else size)
    return from_diffusers(unet, pipe.scheduler), shape


def contact_sheet(images: Any) -> bytes:
    """A PNG of (count, channels, height, width) images with values in [-1, 1]."""
    count, channels, height, width = images.shape
    columns = math.ceil(math.sqrt(count))
    cells = np.ones((math.ceil(count / columns) * columns, channels, height + 2, width + 2))
    cells[:count, :, 1:-1, 1:-1] = np.clip(images / 2 + 0.5, 0, 1)
    sheet = cells.reshape(-1, columns, *cells.shape[1:]).transpose(0, 3, 1, 4, 2)
    (picture,) = numpy_to_pil(sheet.reshape(-1, columns * (width + 2), channels))
    picture.save(file := io.BytesIO(), "png")
    return file.getvalue()
