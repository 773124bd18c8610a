"""Each family of model, stepped by hand beside its original scheduler with the same noise."""

import copy
import inspect
import math

import diffusers as d
import numpy as np
import pytest
import torch

import flowsolve as fs
from flowsolve_torch import Scheduler
from tests.flowsolve_torch.pipelines.test_scheduler import network
from tests.support import gaussian
from tests.support.tiny_pipelines import SD_BETAS, WAN_FLOW

SVD = {
    **SD_BETAS,
    **{"prediction_type": "v_prediction", "timestep_type": "continuous"},
    **{"use_karras_sigmas": True, "sigma_min": 0.002, "sigma_max": 700.0},
}
TRAILING = {**SD_BETAS, "timestep_spacing": "trailing"}
SDE = {"algorithm_type": "sde-dpmsolver++"}
THRESHOLD = {"thresholding": True, "dynamic_thresholding_ratio": 0.8, "sample_max_value": 1.5}
LEVELS = {"sigmas": [1, 0.9, 0.7, 0.4, 0.1]}
X = torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(1))


def sample(scheduler, arguments=None, x=X, generator=None, **step):
    """A pipeline's loop."""
    scheduler.set_timesteps(**arguments or {"num_inference_steps": 10})
    x, timesteps = x * getattr(scheduler, "init_noise_sigma", 1), scheduler.timesteps
    if "generator" in inspect.signature(scheduler.step).parameters:
        step["generator"] = generator or torch.Generator().manual_seed(0)
    for t in timesteps:
        scaled = getattr(scheduler, "scale_model_input", lambda x, t: x)(x, t)
        output = torch.sin(scaled + t / (timesteps.abs().max() or 1)) / 2 + scaled / 2
        x = scheduler.step(output, t, x, **step).prev_sample
    return x


def agree(ours, theirs):
    return (ours - theirs).norm() < 1e-4 * theirs.norm()


CASES = {
    "ddim eta": (d.DDIMScheduler(**TRAILING, clip_sample=False), {"solver": "ddim"}, {"eta": 0.6}),
    "ddpm": (d.DDPMScheduler(**TRAILING, clip_sample=False), {"solver": "ddim", "eta": 1.0}, {}),
    "ancestral": (d.EulerAncestralDiscreteScheduler(**TRAILING), {"solver": "euler", "eta": 1}, {}),
    "sde-dpm++": (
        d.DPMSolverMultistepScheduler(**TRAILING, **SDE),
        {"solver": "dpmpp", "eta": 1},
        {},
    ),
    "threshold": (d.DPMSolverMultistepScheduler(**TRAILING, **THRESHOLD), {"solver": "dpmpp"}, {}),
    "edm": (d.EDMEulerScheduler(), {"solver": "euler"}, {}),
    "edm to sigma_min": (
        d.EDMEulerScheduler(
            sigma_min=0.02, final_sigmas_type="sigma_min", prediction_type="v_prediction"
        ),
        {"solver": "ddim"},
        {},
    ),
    "edm dpm++": (d.EDMDPMSolverMultistepScheduler(), {"solver": "dpmpp"}, {}),
    "svd": (d.EulerDiscreteScheduler(**SVD), {"solver": "euler"}, {}),
    "lcm": (d.LCMScheduler(), {}, {}),
    "tcd": (d.TCDScheduler(), {}, {}),
    "tcd gamma": (d.TCDScheduler(), {}, {"eta": 0.8}),
    "tcd without noise": (d.TCDScheduler(), {}, {"eta": 0.0}),
}
FLOWS = {
    "reversed": (d.FlowMatchEulerDiscreteScheduler(shift=2.0, invert_sigmas=True), "euler"),
    "stochastic": (d.FlowMatchEulerDiscreteScheduler(shift=2.0, stochastic_sampling=True), None),
    "lcm": (d.FlowMatchLCMScheduler(shift=2.0), None),
    "map": (d.FlowMapEulerDiscreteScheduler(shift=2.0), None),
}


@pytest.mark.parametrize("name", CASES)
def test_it_is_the_original_scheduler_saved_or_not(name, tmp_path):
    original, options, step = CASES[name]
    scheduler, theirs = Scheduler.from_config(original, **options), sample(original, **step)
    scheduler.save_pretrained(tmp_path)
    for each in (scheduler, Scheduler.from_pretrained(tmp_path)):
        assert agree(sample(each, **step), theirs)
    assert agree(sample(type(original).from_config(scheduler.config), **step), theirs)


@pytest.mark.parametrize("name", FLOWS)
def test_it_is_the_original_flow_scheduler(name):
    original, solver = FLOWS[name]
    scheduler = Scheduler.from_config(original, **{"solver": solver} if solver else {})
    assert agree(sample(scheduler, LEVELS), sample(original, LEVELS))
    torch.testing.assert_close(scheduler.sigmas, original.sigmas)


def test_sde_dpm_solver_on_a_flow():
    original = d.DPMSolverMultistepScheduler(**WAN_FLOW, **SDE)
    scheduler = Scheduler.from_config(original.config, solver="dpmpp", eta=1.0)
    assert agree(sample(scheduler), sample(original))


def test_stable_audios_clock_and_dance_diffusions():
    config = {"_class_name": "CosineDPMSolverMultistepScheduler", "sigma_schedule": "exponential"}
    config |= {"sigma_min": 0.3, "sigma_max": 500, "prediction_type": "v_prediction"}
    scheduler = Scheduler.from_config(config, solver="dpmpp")
    scheduler.set_timesteps(5)
    angles = np.arctan(np.geomspace(500, 0.3, 5))
    assert scheduler.timesteps.tolist() == pytest.approx(angles * 2 / math.pi)

    original = d.IPNDMScheduler()
    limit = sample(original, {"num_inference_steps": 400})
    assert (
        sample(Scheduler.from_config(original.config, grid="auto"), {"num_inference_steps": 40})
        - limit
    ).norm() < 0.01 * limit.norm()


@pytest.mark.parametrize("solver", ["default", "heun", "unipc"])
@pytest.mark.parametrize("original", [d.EDMEulerScheduler(), d.EulerDiscreteScheduler(**SVD)])
def test_an_edm_model_reaches_the_closed_form(original, solver):
    """For data ~ N(0, sigma_data^2), the ideal network returns 0."""
    scheduler = Scheduler.from_config(original.config, solver=solver, grid="auto")
    scheduler.set_timesteps(20 if solver == "default" else 80)
    x = scheduler.init_noise_sigma * torch.ones(1)
    for t in scheduler.timesteps:
        assert (t.isfinite() & scheduler.scale_model_input(x, t).isfinite()).all()
        x = scheduler.step(torch.zeros(1), t, x).prev_sample
    assert x.item() == pytest.approx(original.config.get("sigma_data", 1), rel=0.02)


def test_each_sample_may_have_its_generator():
    def generators(*seeds):
        return [torch.Generator().manual_seed(seed) for seed in seeds]

    original = d.EulerAncestralDiscreteScheduler(**TRAILING)
    scheduler = Scheduler.from_config(original.config, solver="ddim", eta=1.0)
    both = sample(scheduler, generator=generators(3, 4))
    assert agree(both, sample(original, generator=generators(3, 4)))
    assert agree(both[1:], sample(scheduler, x=X[1:], generator=generators(4)))


def gaussian_run(scheduler, steps, x):
    scheduler.set_timesteps(steps)
    net = network(scheduler)
    for t in scheduler.timesteps:
        x = scheduler.step(net(x, t), t, x, eta=0.0).prev_sample
    return x


@pytest.mark.parametrize("config", [SD_BETAS, WAN_FLOW])
def test_the_configs_eta_outlasts_a_pipelines_default(config):
    torch.manual_seed(0)
    x = gaussian_run(Scheduler.from_config(config, eta=1.0, grid="auto"), 12, torch.ones(5000))
    assert x.std() == pytest.approx(0.5, rel=0.06)


@pytest.mark.parametrize("solver", ["default", "heun", "dpmpp"])
@pytest.mark.parametrize("config", [SD_BETAS, WAN_FLOW])
def test_inverse_runs_from_data_to_noise(config, solver):
    scheduler = Scheduler.from_config(config, solver=solver, inverse=True)
    noise = gaussian_run(scheduler, 60, torch.ones(2))
    assert noise == pytest.approx(1 / gaussian.exact(scheduler.ode.schedule), rel=0.03)
    assert scheduler.timesteps[0] < scheduler.timesteps[-1]


def test_an_inverse_schedulers_config_is_inverse_and_does_not_pass_that_on():
    scheduler = Scheduler.from_config(d.DDIMInverseScheduler().config, solver="default")
    back = Scheduler.from_config(d.DDIMScheduler.from_config(scheduler.config).config)
    assert (scheduler.config["inverse"], back.config.get("inverse")) == (True, None)


def test_the_table_may_be_read_at_the_timesteps():
    original = d.DDPMScheduler(**SD_BETAS)
    scheduler = Scheduler.from_config(original.config)
    scheduler.set_timesteps(12)
    expected = 1 / (1 + scheduler.sigmas[:-1] ** 2)
    torch.testing.assert_close(scheduler.alphas_cumprod[scheduler.timesteps], expected)
    torch.testing.assert_close(scheduler.betas, original.betas)
    timesteps = torch.tensor([3, 700])
    velocities = (each.get_velocity(X, X.flip(0), timesteps) for each in (scheduler, original))
    torch.testing.assert_close(*velocities)


@pytest.mark.parametrize("grid", [None, "karras"])
def test_whole_timesteps_are_the_nodes(grid):
    scheduler = Scheduler.from_config(SD_BETAS, whole_timesteps=True, grid=grid)
    x = gaussian_run(scheduler, 70, torch.ones(1))
    assert scheduler.timesteps.dtype == torch.int64
    assert scheduler.timesteps.tolist() == pytest.approx(
        999 - 1000 * np.array(scheduler.plan.times[:-1])
    )
    assert x == pytest.approx(gaussian.exact(scheduler.ode.schedule), rel=0.03)


def test_the_beta_grid_is_diffusers():
    original = d.EulerDiscreteScheduler(**SD_BETAS, use_beta_sigmas=True)
    flow = d.FlowMatchEulerDiscreteScheduler(use_beta_sigmas=True)
    for each in (original, flow):
        scheduler = Scheduler.from_config(each.config, grid="beta")
        for one in (each, scheduler):
            one.set_timesteps(9)
        torch.testing.assert_close(scheduler.sigmas, each.sigmas, rtol=1e-4, atol=1e-6)


def test_a_registered_schedule_and_a_projection(tmp_path):
    scheduler = Scheduler(schedule="vp-cosine", prediction_type="v_prediction", grid="auto")
    scheduler.save_pretrained(tmp_path)
    loaded = Scheduler.from_pretrained(tmp_path)
    assert loaded.ode.schedule == fs.VP("cosine")
    assert gaussian_run(loaded, 30, torch.ones(1)) == pytest.approx(0.5, rel=0.01)
    pinned = Scheduler.from_config(loaded.config, project=lambda data, t: 0 * data + 0.25)
    assert gaussian_run(pinned, 12, torch.ones(1)) == pytest.approx(0.25, abs=1e-5)
    with pytest.raises(ValueError, match="cannot be saved"):
        pinned.save_pretrained(tmp_path)


def test_a_waiting_token_joins_the_run_without_its_history():
    scheduler = Scheduler.from_config({"shift": 1.0}, grid="uniform")
    scheduler.set_timesteps(40)
    x, highest = torch.ones(1, 2, 1), torch.tensor([[1000.0, 500.0]])
    for t in scheduler.timesteps:
        timesteps = torch.minimum(t, highest)
        velocity = gaussian.velocity(x, 1 - timesteps[..., None] / 1000)
        result = scheduler.step(velocity, t, x, per_token_timesteps=timesteps).prev_sample
        x = torch.where((t <= highest)[..., None], result, x)
    assert x[0, 0] == pytest.approx(0.5, rel=1e-3)
    assert x[0, 1] == pytest.approx(gaussian.exact(start=0.5), rel=0.02)


def test_the_latest_predicted_data_is_at_hand_and_a_copy_works():
    scheduler = Scheduler.from_config(WAN_FLOW, eta=1.0, grid="auto")
    scheduler.set_timesteps(4)
    assert scheduler.pred_original_sample is None
    x = scheduler.step(X, scheduler.timesteps[0], 3 * X).prev_sample
    torch.testing.assert_close(scheduler.pred_original_sample, 2 * X)
    results = (
        each.step(X, None, x, variance_noise=X).prev_sample
        for each in (copy.deepcopy(scheduler), scheduler)
    )
    assert torch.equal(*results)
