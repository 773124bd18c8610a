"""A real pipeline class for each way of driving a scheduler, against its original scheduler."""

import diffusers
import pytest
import torch

from tests.flowsolve_torch.pipelines.test_pipelines import build, distance, from_pipeline, ours
from tests.support import stub_pipelines, tiny_pipelines

EULER, DDIM, ANCESTRAL = {"solver": "euler"}, {"solver": "ddim"}, {"solver": "ddim", "eta": 1.0}
MATCHING = {
    "playground": {"solver": "dpmpp"},
    "stable_video": EULER,
    "cosmos": EULER,
    "cosmos2": EULER,
    "latent_upscaler": DDIM,
    "latent_consistency": {},
    "latent_consistency_img2img": {},
    "tcd": {},
    "sana_sprint": {},
    "ddim_with_eta": DDIM,
    "deepfloyd": ANCESTRAL,
    "mochi": EULER,
    "ltx_stochastic": {},
    "ltx_condition": EULER,
    "ltx_long": {},
    "kandinsky_img2img": DDIM,
    "panorama": DDIM,
    "stable_cascade": {},
    "wuerstchen": {},
}
ODES = [name for name, options in MATCHING.items() if options and "eta" not in options]
ODES.remove("ddim_with_eta")
ODES.remove("panorama")  # slow at 500 steps


def run(tiny, scheduler, steps, **arguments):
    torch.manual_seed(0)  # where a pipeline keeps its generator to itself
    return tiny(scheduler, steps, **arguments)


@pytest.mark.parametrize("name", MATCHING)
def test_the_matching_solver_is_the_original_scheduler(name):
    tiny = getattr(stub_pipelines, name)()
    scheduler = ours(tiny, **MATCHING[name])
    original = run(tiny, None, 10)
    assert distance(run(tiny, scheduler, 10), original) < 1e-4


@pytest.mark.parametrize("convert", [ours, from_pipeline])
@pytest.mark.parametrize("name", ODES)
def test_the_default_nears_the_original_schedulers_limit(name, convert):
    tiny = getattr(stub_pipelines, name)()
    scheduler = convert(tiny)
    original, limit = run(tiny, None, 20), run(tiny, None, 100 if name == "playground" else 500)
    assert distance(run(tiny, scheduler, 20), limit) < max(distance(original, limit), 0.01)


def test_each_view_of_a_panorama_has_its_own_step_index():
    tiny = stub_pipelines.swapped(stub_pipelines.panorama(), diffusers.EulerDiscreteScheduler())
    original = tiny(None, 5)
    assert distance(tiny(ours(tiny), 5), original) < 1e-5


def test_unclips_steps_are_ancestral():
    tiny = stub_pipelines.kandinsky_prior()
    scheduler = ours(tiny, **ANCESTRAL)
    original = tiny(None, 10)
    # The original last step divides a beta of 4e-5 by 1 - (1 - beta), in float32.
    assert distance(tiny(scheduler, 10), original) < 1e-3


def test_diffedit_inverts_reads_the_table_and_comes_back():
    tiny, image = stub_pipelines.diffedit(), tiny_pipelines._random(1, 4, 8, 8).sigmoid()
    tiny.pipe.inverse_scheduler = ours(tiny, inverse=True)
    tiny.pipe.image_processor.preprocess = lambda image: image
    options = {"num_inference_steps": 20, "num_reg_steps": 1, "lambda_kl": 0, "lambda_auto_corr": 0}
    path = tiny.pipe.invert(image=image, **tiny.inputs, **options).latents
    assert (
        distance(tiny(ours(tiny), 20, image_latents=path, mask_image=torch.ones(1, 8, 8)), image)
        < 0.02
    )


def test_edm_image_to_image_starts_at_the_original_level():
    tiny = stub_pipelines.playground("img2img")
    original = tiny(steps=40)
    assert distance(tiny(ours(tiny), 40), original) < 0.05


def test_latents_that_the_user_noised_start_at_the_original_level():
    tiny, latents = build("sd3", "img2img"), torch.ones(1, 16, 8, 8)
    scheduler = ours(tiny)
    tiny(scheduler, 20, latents=latents)
    assert scheduler.plan.times[0] == pytest.approx(0.27, abs=0.005)


def test_strength_hands_over_to_the_refiner_at_its_first_node():
    base = build("sdxl", "img2img")
    scheduler, refining = ours(base), ours(base)
    halfway = base(scheduler, 20, strength=0.8, denoising_end=0.7)
    base(refining, 20, image=halfway, denoising_start=0.7)
    first = len(refining.timesteps) - refining.plan.calls
    assert scheduler.timesteps[scheduler.step_index] == refining.timesteps[first]


def test_inversion_returns_to_the_image_and_a_callback_sees_previews():
    tiny, previews = build("sd3"), []

    def preview(pipe, index, timestep, tensors):
        previews.append(pipe.scheduler.pred_original_sample)
        return {}

    image = tiny_pipelines._random(1, 16, 8, 8)
    noise = tiny(from_pipeline(tiny, inverse=True), 20, latents=image)
    result = tiny(from_pipeline(tiny), 20, latents=noise, callback_on_step_end=preview)
    assert distance(result, image) < 0.01 < 0.1 < distance(noise, image)
    assert distance(previews[-1], image) < 0.01 < distance(previews[0], image)


@pytest.mark.parametrize("name", MATCHING)
def test_at_few_steps_a_pipeline_gives_what_it_gave(name):
    tiny = getattr(stub_pipelines, name)()
    if name == "playground":  # its scheduler is of second order
        tiny = stub_pipelines.swapped(tiny, diffusers.EDMEulerScheduler())
    original = run(tiny, None, 5)
    assert distance(run(tiny, from_pipeline(tiny), 5), original) < 1e-5
