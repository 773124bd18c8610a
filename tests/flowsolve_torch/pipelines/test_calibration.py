import diffusers
import pytest
import torch

import flowsolve_torch as ft
from tests.support import tiny_pipelines


@pytest.mark.parametrize("family", ["stable_diffusion", "flux"])
def test_a_pipeline_is_calibrated_with_its_prompts_and_keeps_the_plan(family, tmp_path):
    tiny = getattr(tiny_pipelines, family)("text")
    original = tiny.pipe.scheduler
    runs = [{"prompt_embeds": tiny.inputs["prompt_embeds"] * scale} for scale in (1, 0.9, 1.1, 1)]
    scheduler = ft.calibrate_pipeline(
        tiny.pipe, 4, runs, progress=False, num_images_per_prompt=4, **tiny.inputs
    )
    assert tiny.pipe.scheduler is original
    assert (scheduler.plan.report.fit_samples, scheduler.plan.report.fitted) == (12, True)

    scheduler.save_pretrained(tmp_path)
    loaded = ft.Scheduler.from_pretrained(tmp_path)
    assert loaded.plan.report == scheduler.plan.report
    fresh = {"seed": 99, "num_images_per_prompt": 4}
    truth = tiny(ft.Scheduler.from_config(tiny.config, grid="uniform"), 150, **fresh)
    default = tiny(ft.Scheduler.from_config(tiny.config, solver="default"), 4, **fresh)
    fitted = tiny(loaded, 4, **fresh)
    assert torch.equal(fitted, tiny(scheduler, 4, **fresh))
    assert (fitted - truth).norm() < 0.7 * (default - truth).norm()
    with pytest.raises(ValueError, match="no projection"):
        tiny(ft.Scheduler.from_config(loaded.config, project=lambda data, t: data), 4)
    with pytest.raises(ValueError, match="4 steps"):
        tiny(loaded, 5)


@pytest.mark.parametrize(
    "original",
    [
        diffusers.DDIMScheduler(thresholding=True, sample_max_value=1.5),
        diffusers.EDMEulerScheduler(),
        diffusers.EulerDiscreteScheduler(**tiny_pipelines.SD_BETAS),
    ],
    ids=["thresholding", "edm", "euler"],
)
def test_the_configs_way_to_the_predicted_data_is_fitted_too(original):
    tiny = tiny_pipelines.stable_diffusion()
    tiny.pipe.scheduler = original
    fitted = ft.calibrate_pipeline(
        tiny.pipe, 4, 2, progress=False, num_images_per_prompt=4, **tiny.inputs
    )
    default = ft.Scheduler.from_config(original.config, grid="auto")
    truth = tiny(default, 40, seed=9)
    errors = [(tiny(each, 4, seed=9) - truth).norm() for each in (fitted, default)]
    assert errors[0] < errors[1] / 2


def test_what_cannot_be_calibrated_raises_and_the_pipeline_is_left_alone():
    tiny = tiny_pipelines.stable_diffusion("img2img")
    with pytest.raises(ValueError, match="strength=1"):
        ft.calibrate_pipeline(tiny.pipe, 4, 2, **tiny.inputs)
    with pytest.raises(ValueError, match="no noise in their steps"):
        ft.calibrate_pipeline(tiny.pipe, 4, 2, **tiny.inputs | {"strength": 1, "eta": 1.0})
    with pytest.raises(ValueError, match="seed="):
        ft.calibrate_pipeline(tiny.pipe, 4, 2, generator=torch.Generator())
    with pytest.raises(ValueError, match="its own noise"):
        ft.calibrate_pipeline(tiny.pipe, 4, 2, latents=torch.ones(1, 4, 8, 8))
    assert isinstance(tiny.pipe.scheduler, diffusers.SchedulerMixin)
    assert not isinstance(tiny.pipe.scheduler, ft.Scheduler)


def test_a_pipeline_that_patches_its_network_for_a_run_gets_to_undo_that():
    plain = tiny_pipelines.stable_diffusion()
    before = plain(steps=2)
    pipe = diffusers.StableDiffusionPAGPipeline(
        **plain.pipe.components, requires_safety_checker=False, pag_applied_layers="down"
    )
    ft.calibrate_pipeline(pipe, 1, 2, progress=False, pag_scale=2.0, **plain.inputs)
    assert torch.equal(plain(steps=2), before)


def test_a_calibrated_pipeline_gives_the_same_images_when_loaded(tmp_path):
    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=(4,),
        norm_num_groups=2,
        layers_per_block=1,
        add_attention=False,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    pipe = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
    pipe.scheduler = ft.calibrate_pipeline(pipe, runs=2, progress=False, batch_size=2)
    pipe.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    images, loaded_images = (
        each(num_inference_steps=5, generator=torch.manual_seed(7), output_type="np").images
        for each in (pipe, loaded)
    )
    assert loaded.scheduler.plan == pipe.scheduler.plan
    assert loaded.scheduler.plan.report.fitted
    # The network's own kernels round differently on weights that were loaded from a file.
    torch.testing.assert_close(torch.tensor(loaded_images), torch.tensor(images), atol=1e-4, rtol=0)


def test_a_profile_serves_other_counts_sizes_and_strengths_and_knows_its_guidance(tmp_path):
    tiny = tiny_pipelines.flux("text")
    runs = [{"height": 8, "guidance_scale": 2.0}, {"height": 16, "guidance_scale": 4.0}]
    inputs = {**tiny.inputs, "num_images_per_prompt": 4}
    scheduler = ft.calibrate_pipeline(tiny.pipe, runs=runs, progress=False, **inputs)
    scheduler.save_pretrained(tmp_path)
    loaded = ft.Scheduler.from_pretrained(tmp_path)
    assert loaded.solver.report == scheduler.solver.report

    def gain(tiny, steps, **arguments):
        arguments.update(seed=99, guidance_scale=3.0, num_images_per_prompt=4)
        truth = tiny(ft.Scheduler.from_config(tiny.config), 60, **arguments)
        default = tiny(ft.Scheduler.from_config(tiny.config, solver="default"), steps, **arguments)
        fitted = tiny(
            ft.Scheduler.from_pipeline(tiny.pipe, solver=loaded.solver), steps, **arguments
        )
        return (default - truth).norm() / (fitted - truth).norm()

    assert gain(tiny, 6, height=12) > 1.2
    assert gain(tiny_pipelines.flux("img2img"), 10, height=8, width=8) > 1
    with pytest.warns(UserWarning, match="guidance 2 to 4, not 9"):
        tiny(scheduler, 6, guidance_scale=9.0)
    assert scheduler.plan.report is None

    other = tiny_pipelines.flux("text")
    for weight in other.pipe.transformer.parameters():
        weight.data *= 0.8
    with pytest.warns(UserWarning, match="another network"):
        other(ft.Scheduler.from_pipeline(other.pipe, solver=scheduler.solver), 6)
    tiny.pipe.scheduler = tiny.original
    with pytest.raises(ValueError, match="does not hold it"):
        other(scheduler, 6)
