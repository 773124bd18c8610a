import diffusers
import pytest
import torch

import flowsolve_torch as ft
from tests import tiny_pipelines


@pytest.mark.parametrize("family", ["stable_diffusion", "flux"])
def test_a_pipeline_is_calibrated_with_its_prompts_and_keeps_the_plan(family, tmp_path):
    tiny = getattr(tiny_pipelines, family)("text")
    stock = tiny.pipe.scheduler
    runs = [{"prompt_embeds": tiny.inputs["prompt_embeds"] * scale} for scale in (1, 0.9, 1.1, 1)]
    scheduler = ft.calibrate_pipeline(
        tiny.pipe, 4, runs, progress=False, num_images_per_prompt=4, **tiny.inputs
    )
    assert tiny.pipe.scheduler is stock
    assert (scheduler.plan.report.fit_samples, scheduler.plan.report.fitted) == (12, True)

    scheduler.save_pretrained(tmp_path)
    loaded = ft.Scheduler.from_pretrained(tmp_path)
    fresh = {"seed": 99, "num_images_per_prompt": 4}
    truth = tiny(ft.Scheduler.from_config(tiny.config, grid="uniform"), 150, **fresh)
    default = tiny(ft.Scheduler.from_config(tiny.config), 4, **fresh)
    fitted = tiny(loaded, 4, **fresh)
    assert torch.equal(fitted, tiny(scheduler, 4, **fresh))
    assert (fitted - truth).norm() < 0.7 * (default - truth).norm()
    with pytest.raises(ValueError, match="4 steps"):
        tiny(loaded, 5)


def test_what_cannot_be_calibrated_is_refused_and_the_pipeline_is_left_alone():
    tiny = tiny_pipelines.stable_diffusion("img2img")
    with pytest.raises(ValueError, match="strength=1"):
        ft.calibrate_pipeline(tiny.pipe, 4, 2, **tiny.inputs)
    with pytest.raises(ValueError, match="seed="):
        ft.calibrate_pipeline(tiny.pipe, 4, 2, generator=torch.Generator())
    assert isinstance(tiny.pipe.scheduler, diffusers.SchedulerMixin)
    assert not isinstance(tiny.pipe.scheduler, ft.Scheduler)
