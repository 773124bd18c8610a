"""The scheduler inside diffusers' own pipelines, against their original schedulers."""

from functools import cache

import diffusers
import numpy as np
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.support import tiny_pipelines

TASKS = ("text", "img2img", "inpaint")
VP_CASES = [(family, task) for family in ("stable_diffusion", "sdxl") for task in TASKS]
EULER_CASES = [(family, task) for family in ("sd3", "flux") for task in TASKS]
WAN_CASES = [("wan", "text"), ("wan", "video")]
BH2 = fs.UniPC(order=2, variant="bh2")


@cache
def build(family, task="text"):
    return getattr(tiny_pipelines, family)(task)


def ours(tiny, **options):
    return ft.Scheduler.from_config(tiny.original, **options)


def from_pipeline(tiny, **options):
    tiny.pipe.scheduler = tiny.original
    return ft.Scheduler.from_pipeline(tiny.pipe, **options)


def distance(result, truth):
    return float((result.float() - truth).norm() / truth.norm())


@pytest.mark.parametrize(("family", "task"), VP_CASES)
def test_ddim_is_the_original_ddim(family, task):
    tiny = build(family, task)
    original = tiny(diffusers.DDIMScheduler.from_config(tiny.config), 10)
    assert distance(tiny(ours(tiny, solver="ddim"), 10), original) < 1e-5


@pytest.mark.parametrize(("family", "task"), EULER_CASES)
def test_euler_is_the_original_euler(family, task):
    tiny = build(family, task)
    original = tiny(diffusers.FlowMatchEulerDiscreteScheduler.from_config(tiny.config), 6)
    assert distance(tiny(ours(tiny, solver="euler"), 6), original) < 1e-5


@pytest.mark.parametrize(("family", "task"), WAN_CASES)
def test_bh2_is_wans_original_unipc(family, task):
    tiny = build(family, task)
    original = tiny(diffusers.UniPCMultistepScheduler(**tiny_pipelines.WAN_FLOW), 8)
    assert distance(tiny(ours(tiny, solver=BH2), 8), original) < 1e-5


def test_bh2_is_the_original_unipc_on_stable_diffusion():
    tiny = build("stable_diffusion")
    original = diffusers.UniPCMultistepScheduler(**tiny_pipelines.SD_BETAS)
    theirs = tiny(original, 8)
    result = tiny(ours(tiny, solver=BH2), timesteps=original.timesteps.tolist())
    assert distance(result, theirs) < 1e-5


@pytest.mark.parametrize(("family", "task"), [*VP_CASES[:4], *EULER_CASES[::3], *WAN_CASES])
def test_the_default_converges_to_the_original_result(family, task):
    tiny = build(family, task)
    is_vp = (family, task) in VP_CASES
    original = diffusers.DDIMScheduler if is_vp else diffusers.FlowMatchEulerDiscreteScheduler
    config = {"shift": 3.0} if family == "wan" else tiny.config
    # The original ones are of first order, so two runs extrapolate to their limit.
    truth = 2 * tiny(original.from_config(config), 100) - tiny(original.from_config(config), 50)
    coarse, fine = (
        distance(tiny(from_pipeline(tiny, solver="default"), steps), truth) for steps in (6, 40)
    )
    assert fine < min(coarse / 2, 0.01)


@pytest.mark.parametrize("solver", ["heun", "midpoint", "rk4"])
@pytest.mark.parametrize(("family", "task"), [("flux", "img2img"), ("wan", "video")])
def test_stages_keep_the_meaning_of_strength(family, task, solver):
    tiny = build(family, task)
    truth = tiny(ours(tiny, solver="unipc"), 40)
    assert distance(tiny(ours(tiny, solver=solver), 8), truth) < 0.01


@pytest.mark.parametrize("solver", ["default", "ipndm", "heun"])
def test_sdxl_hands_over_to_its_refiner(solver):
    base, refiner = build("sdxl"), build("sdxl", "img2img")
    whole = base(ours(base, solver=solver), 30)
    halfway = base(ours(base, solver=solver), 30, denoising_end=0.65)
    result = refiner(ours(refiner, solver=solver), 30, image=halfway, denoising_start=0.65)
    assert distance(result, whole) < 0.005


@pytest.mark.parametrize("strength", [0.3, 0.5])
def test_strength_sets_the_noise_level_whatever_the_solvers_own_grid(strength):
    tiny, told = build("stable_diffusion", "img2img"), []

    def note(pipe, index, timestep, tensors):
        told.append(float(timestep))
        return {}

    result = tiny(ours(tiny, solver="ipndm"), 40, strength=strength, callback_on_step_end=note)
    assert told[0] == pytest.approx(1000 * strength, abs=1000 / 40)
    assert len(told) == 40 * strength
    original = tiny(diffusers.DDIMScheduler.from_config(tiny.config), 100, strength=strength)
    assert distance(result, original) < 0.02


def test_a_bf16_pipeline_keeps_small_steps():
    truth = build("sd3")(ours(build("sd3")), 20, latents=torch.ones(1, 16, 8, 8))
    tiny = tiny_pipelines.sd3()
    tiny.pipe.to(torch.bfloat16)
    inputs = {name: each.bfloat16() for name, each in tiny.inputs.items() if "embeds" in name}
    result = tiny(ours(tiny), 200, latents=torch.ones(1, 16, 8, 8).bfloat16(), **inputs)
    assert result.dtype == torch.bfloat16
    assert distance(result, truth) < 0.01


def test_a_plan_is_saved_and_loaded_with_its_pipeline(tmp_path):
    tiny = build("sd3")
    plan = fs.make_plan(ours(tiny).ode, solver="heun", times=[0, 0.1, 0.5, 1])
    before = tiny(ours(tiny, solver=plan), 3)
    tiny.pipe.save_pretrained(tmp_path)
    absent = {name: None for name, part in tiny.pipe.components.items() if part is None}
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path, **absent)
    assert torch.equal(tiny_pipelines.Tiny(pipe, tiny.inputs)(steps=3), before)
    assert pipe.scheduler.plan == plan


def test_flux_raises_for_a_plan_made_at_another_size():
    tiny = build("flux")
    plan = fs.make_plan(ours(tiny).ode, steps=2)
    mu = diffusers.pipelines.flux.pipeline_flux.calculate_shift(16)
    tiny(ours(tiny, solver=plan, plan_mu=mu), 2)
    with pytest.raises(ValueError, match="made for mu="):
        tiny(steps=2, height=16)


def test_ddpm_pipeline_gives_solves_images():
    name = "google/ddpm-cifar10-32"
    try:
        unet = diffusers.UNet2DModel.from_pretrained(name, low_cpu_mem_usage=False)
        original = diffusers.DDPMScheduler.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    pipe = diffusers.DDPMPipeline(unet, original)
    pipe.scheduler = ft.Scheduler.from_pipeline(pipe)
    images = tiny_pipelines.Tiny(pipe, {"output_type": "np"})(steps=10)

    noise = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    solved = fs.solve(ft.from_diffusers(unet, original), noise, steps=10).x
    np.testing.assert_allclose(images, (solved / 2 + 0.5).clamp(0, 1).movedim(1, -1), atol=1e-3)
