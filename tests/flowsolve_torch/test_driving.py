"""A real pipeline class for each way of driving a scheduler, against its stock scheduler."""

import copy

import diffusers
import numpy as np
import pytest
import torch

import flowsolve_torch as ft
from flowsolve_torch.scheduling.habits import HABITS
from tests import stub_pipelines, tiny_pipelines
from tests.benchmarks.survey import survey
from tests.flowsolve_torch.test_pipelines import build, distance, ours

EULER, DDIM, ANCESTRAL = {"solver": "euler"}, {"solver": "ddim"}, {"solver": "ddim", "eta": 1.0}
MATCHING = {
    "playground": {"solver": "dpmpp"},
    "stable_video": EULER,
    "cosmos": EULER,
    "cosmos2": EULER,
    "latent_upscaler": EULER,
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
}
ODES = [name for name, options in MATCHING.items() if options and "eta" not in options]
ODES.remove("ddim_with_eta")


def run(tiny, scheduler, steps, **arguments):
    torch.manual_seed(0)  # where a pipeline keeps its generator to itself
    return tiny(scheduler, steps, **arguments)


@pytest.mark.parametrize("name", MATCHING)
def test_the_matching_solver_is_the_stock_scheduler(name):
    tiny = getattr(stub_pipelines, name)()
    scheduler = ours(tiny, **MATCHING[name])
    stock = run(tiny, None, 10)
    assert distance(run(tiny, scheduler, 10), stock) < 1e-4


@pytest.mark.parametrize("name", ODES)
def test_the_default_nears_the_stock_schedulers_limit(name):
    tiny = getattr(stub_pipelines, name)()
    scheduler = ours(tiny)
    stock, limit = run(tiny, None, 20), run(tiny, None, 100 if name == "playground" else 500)
    assert distance(run(tiny, scheduler, 20), limit) < max(distance(stock, limit), 0.01)


@pytest.mark.parametrize("name", ["stable_cascade", "wuerstchen"])
def test_a_stock_scheduler_that_clamps_alpha_is_near(name):
    tiny = getattr(stub_pipelines, name)()
    scheduler = ours(tiny, **ANCESTRAL)
    stock = run(tiny, None, 40)
    assert distance(run(tiny, scheduler, 40), stock) < 0.05


def test_unclips_steps_are_ancestral():
    tiny = stub_pipelines.kandinsky_prior()
    nodes = [*np.linspace(0, 0.999, 10), 1]
    scheduler = ours(tiny, grid=lambda *_: nodes, **ANCESTRAL)
    stock = tiny(None, 10)
    # The stock last step divides a beta of 4e-5 by 1 - (1 - beta), in float32.
    assert distance(tiny(scheduler, 10), stock) < 1e-3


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


def test_edm_image_to_image_starts_at_the_stock_level():
    tiny = stub_pipelines.playground("img2img")
    stock = tiny(steps=40)
    assert distance(tiny(ours(tiny), 40), stock) < 0.05


def test_a_loop_that_drops_the_last_timestep_still_reaches_the_data():
    tiny = stub_pipelines.ltx_long()
    scheduler = ft.Scheduler.from_config({"shift": 1.0})
    tiny(scheduler, 12, sigmas=None)
    assert (scheduler.step_index, scheduler.plan.times[-1]) == (12, 1)


def test_a_flow_pipelines_generator_fixes_the_noise_in_the_steps():
    tiny = build("sd3")
    latents, scheduler = torch.ones(1, 16, 8, 8), ours(tiny, eta=1.0)
    first, again, other = (tiny(scheduler, 4, seed, latents=latents) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert distance(other, first) > 0.1


def test_latents_that_the_user_noised_start_at_the_stock_level():
    tiny, latents = build("sd3", "img2img"), torch.ones(1, 16, 8, 8)
    scheduler = ours(tiny)
    tiny(scheduler, 20, latents=latents)
    assert scheduler.sigmas[10] == pytest.approx(0.75)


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
    noise = tiny(ours(tiny, inverse=True), 20, latents=image)
    result = tiny(ours(tiny), 20, latents=noise, callback_on_step_end=preview)
    assert distance(result, image) < 0.01 < 0.1 < distance(noise, image)
    assert distance(previews[-1], image) < 0.01 < distance(previews[0], image)


def pipeline_named(name, **attributes):
    """A pipeline of that name, whose call is `body(scheduler)`."""

    def call(self, body):
        return body(self.scheduler)

    kind = type(name, (diffusers.DiffusionPipeline,), {"__call__": call})
    pipe = object.__new__(kind)
    pipe.__dict__.update(attributes, scheduler=ft.Scheduler.from_config({"shift": 1.0}))
    return pipe


def test_a_latent_that_is_cropped_in_mid_run_goes_on():
    def body(scheduler):
        scheduler.set_timesteps(12)
        x = torch.zeros(1, 5)
        for call, t in enumerate(scheduler.timesteps):
            x = x[:, :2] if call == 4 else x
            x = scheduler.step(-torch.ones_like(x), t, x).prev_sample
        return x

    torch.testing.assert_close(pipeline_named("ChronoEditPipeline")(body), torch.ones(1, 2))


def test_a_mean_flow_takes_eulers_steps_between_the_stock_nodes():
    def body(scheduler):
        scheduler.set_timesteps(12)
        return copy.deepcopy(scheduler).plan

    net = stub_pipelines.Part(use_meanflow=True)
    plan = pipeline_named("HunyuanImagePipeline", transformer=net)(body)
    assert plan.times == pytest.approx(np.linspace(0, 1, 13))
    assert all(len(row.next) == 2 and not row.noise for row in plan.rows)


def test_a_pipeline_that_redoes_the_stock_step_is_refused():
    with pytest.raises(ValueError, match="CycleDiffusionPipeline is not supported"):
        pipeline_named("CycleDiffusionPipeline")(lambda scheduler: scheduler.set_timesteps(4))


def test_the_survey_finds_no_pipeline_unread_and_no_habit_unused():
    results = survey()
    verdicts = [verdict for verdict, _ in results.values()]
    assert {
        name: cause for name, (verdict, cause) in results.items() if verdict == "unreviewed"
    } == {}
    assert verdicts.count("works") >= 19 * verdicts.count("refused")
    assert HABITS.keys() <= results.keys()
