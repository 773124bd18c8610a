"""diffusers' own modular blocks on tiny networks, against the standard pipelines."""

import diffusers
import pytest
import torch

from flowsolve_torch import Scheduler
from tests.flowsolve_torch.pipelines.test_pipelines import distance
from tests.support import tiny_pipelines

BLOCKS = {"flux": "FluxAutoBlocks", "wan": "WanBlocks"}


def modular_twin(family):
    """Return a standard pipeline, and the modular one's denoising blocks on the same parts."""
    tiny = getattr(tiny_pipelines, family)()
    pipe = getattr(diffusers, BLOCKS[family])().sub_blocks["denoise"].init_pipeline()
    pipe.update_components(transformer=tiny.pipe.transformer, scheduler=tiny.original)
    pipe.vae = tiny.pipe.vae  # the blocks read the size of the latents from it
    if family == "wan":
        pipe.update_components(guider=diffusers.ClassifierFreeGuidance(guidance_scale=2.0))
    pipe.set_progress_bar_config(disable=True)
    return tiny, pipe


def sample(pipe, tiny, scheduler, steps):
    pipe.update_components(scheduler=scheduler)
    inputs = {name: value for name, value in tiny.inputs.items() if name != "guidance_scale"}
    generator = torch.Generator().manual_seed(0)
    latents = pipe(**inputs, num_inference_steps=steps, generator=generator, output="latents")
    if isinstance(tiny.pipe, diffusers.FluxPipeline):  # which returns them packed
        return torch.pixel_unshuffle(latents, 2).flatten(2).transpose(1, 2)
    return latents


@pytest.mark.parametrize("family", BLOCKS)
def test_both_ways_in_reach_the_standard_pipelines_result(family):
    tiny, pipe = modular_twin(family)
    schedulers = [Scheduler.from_config(tiny.config), Scheduler.from_pipeline(pipe, grid="auto")]
    schedulers.append(Scheduler.from_pipeline(pipe))
    limit = tiny(steps=100)

    for scheduler in schedulers:
        result = sample(pipe, tiny, scheduler, 12)
        assert scheduler.plan is not None
        assert distance(result, limit) < 0.01
        assert distance(result, tiny(scheduler, 12)) < 1e-4
