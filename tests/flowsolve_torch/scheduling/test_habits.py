"""What the scheduler learns from the pipeline that calls it, however that call is made."""

from concurrent.futures import ThreadPoolExecutor

import diffusers as d
import pytest
import torch
from diffusers.callbacks import SDCFGCutoffCallback
from diffusers.modular_pipelines import InputParam, ModularPipelineBlocks

from flowsolve_torch import Scheduler
from tests import stub_pipelines, tiny_pipelines
from tests.flowsolve_torch.test_pipelines import build, ours
from tests.tiny_pipelines import SD_BETAS

STOCK = pytest.approx([999 - 100 * step for step in range(10)])


class Pipeline(d.DiffusionPipeline):
    def __init__(self, scheduler):
        self.register_modules(scheduler=scheduler)

    def __call__(self, control_guidance_end=1.0, callback=None):
        self.scheduler.set_timesteps(10)
        return (callback or self.scheduler.timesteps.tolist)()


class Subclass(Pipeline):
    def __call__(self, control_guidance_end):
        return super().__call__(control_guidance_end / 2)


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def set_timesteps(self, steps):
        self.inner.set_timesteps(steps)


def test_a_share_of_the_steps_keeps_its_noise_level_however_the_call_is_made():
    scheduler = wrapped = Scheduler(SD_BETAS)
    for _ in range(10):
        wrapped = Wrapper(wrapped)
    assert Pipeline(scheduler)([1.0, 1.0]) != STOCK
    assert Pipeline(scheduler)([1.0, 0.5]) == STOCK
    assert Pipeline(wrapped)(0.5) == STOCK
    assert Subclass(scheduler)(1.0) == STOCK
    assert torch.compile(lambda pipe: pipe(0.5), backend="eager")(Pipeline(scheduler)) == STOCK
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(Pipeline(Scheduler(SD_BETAS)), end) for end in (0.5, 1.0)]
    assert [run.result() == STOCK for run in runs] == [True, False]


def test_a_loop_in_a_callback_is_the_users_own():
    def own_loop():
        scheduler = Scheduler(SD_BETAS, prediction_type="v_prediction")
        scheduler.set_timesteps(10)
        return scheduler.timesteps.tolist()

    assert Pipeline(Scheduler(SD_BETAS))(0.5, own_loop) == own_loop()


def test_guidance_is_cut_off_at_the_stock_timestep():
    tiny = build("stable_diffusion")
    scheduler = ours(tiny)
    tiny(scheduler, 10, callback_on_step_end=SDCFGCutoffCallback(cutoff_step_ratio=0.4))
    assert scheduler.timesteps.tolist() == STOCK


def test_a_pipelines_eta_is_the_configs():
    tiny = build("stable_diffusion")
    assert torch.equal(tiny(ours(tiny), 9, eta=1.0), tiny(ours(tiny, eta=1.0), 9))


def test_image_to_image_cannot_invert():
    tiny = build("sd3", "img2img")
    with pytest.raises(ValueError, match="needs it clean"):
        tiny(ours(tiny, inverse=True), 4)


def test_a_network_with_a_table_of_timesteps_gets_whole_ones():
    def rows(sample, timestep):
        told.append(timestep)
        return stub_pipelines.Output((sample,))

    unet, told = (
        stub_pipelines.Part(time_embedding_type="learned", sample_size=2, in_channels=3),
        [],
    )
    pipe = d.DDPMPipeline(unet.having(forward=rows), Scheduler(SD_BETAS))
    tiny_pipelines.Tiny(pipe, {"output_type": "np"})(steps=10)
    assert (torch.stack(told).dtype, torch.stack(told).tolist()) == (torch.int64, STOCK)


def test_a_modular_pipelines_generator_fixes_the_noise_in_the_steps():
    class Loop(ModularPipelineBlocks):
        inputs = (InputParam("generator"),)

        def __call__(self, components, state):
            scheduler, x = components.scheduler, torch.ones(3)
            scheduler.set_timesteps(3)
            for t in scheduler.timesteps:
                x = scheduler.step(x / 2, t, x).prev_sample
            state.set("latents", x)
            return components, state

    pipe = Loop().init_pipeline()
    pipe.scheduler = Scheduler(shift=3.0, eta=1.0)
    first, again, other = (
        pipe(generator=torch.Generator().manual_seed(seed), output="latents") for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
