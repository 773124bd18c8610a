"""Rollouts, transitions and flow maps through the scheduler."""

import runpy
from pathlib import Path

import diffusers
import pytest
import torch
from torch.distributions import Normal

import flowsolve as fs
import flowsolve_torch as ft

X = torch.randn(3, 2, 4, 4, generator=torch.Generator().manual_seed(0))
FLOW = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0).config
CONFIGS = {
    "flow": FLOW,
    "clipped": diffusers.DDIMScheduler().config,
    "scaled latents": diffusers.EulerDiscreteScheduler(prediction_type="v_prediction").config,
}


def network(x):
    return torch.sin(2 * x)


def run(scheduler, x, **options):
    for t in scheduler.timesteps:
        scheduler.scale_model_input(x, t)
        x = scheduler.step(network(x), t, x, **options).prev_sample
    return x


def planned(config, steps=4, **options):
    scheduler = ft.Scheduler.from_config(config, **options)
    scheduler.set_timesteps(steps)
    return scheduler


@pytest.mark.parametrize("name", CONFIGS)
def test_a_transition_is_the_distribution_of_the_step(name):
    scheduler = planned(CONFIGS[name], solver="ddim", eta=0.7)
    noise = torch.randn_like(X)
    x = X
    for t in scheduler.timesteps[:-1]:
        scheduler.scale_model_input(x, t)
        step = scheduler.transition(network(x), t, x)
        x = scheduler.step(network(x), t, x, variance_noise=noise).prev_sample
        torch.testing.assert_close(x, step.mean + step.std * noise, atol=1e-4, rtol=1e-5)
        expected = Normal(step.mean, step.std).log_prob(x).sum((1, 2, 3))
        torch.testing.assert_close(step.log_prob(x), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_rollout_is_scored_again_with_a_timestep_for_each_sample(name, dtype):
    scheduler = planned(CONFIGS[name], solver="ddim", eta=0.7)
    with scheduler.record() as rollout:
        run(scheduler, X.to(dtype))
    recorded = len(rollout.log_probs)
    run(scheduler, X)
    assert len(rollout.log_probs) == recorded >= 3

    def one_step_of_each(steps):
        return torch.stack([steps[sample][sample] for sample in range(3)])

    x = one_step_of_each(rollout.latents)
    step = scheduler.transition(network(x).requires_grad_(), torch.stack(rollout.timesteps[:3]), x)
    log_prob = step.log_prob(one_step_of_each(rollout.next_latents))
    torch.testing.assert_close(log_prob, one_step_of_each(rollout.log_probs))
    assert log_prob.requires_grad


def test_a_pipeline_is_recorded_with_its_own_eta():
    unet = diffusers.UNet2DModel(
        sample_size=4,
        block_out_channels=(32,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
    )
    pipe = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler(clip_sample=False))
    pipe.scheduler = ft.Scheduler.from_pipeline(pipe, solver="ddim")
    with pipe.scheduler.record() as rollout:
        pipe(num_inference_steps=3, eta=1.0, output_type="np")

    x, t = rollout.latents[1], rollout.timesteps[1]
    step = pipe.scheduler.transition(unet(x, t).sample, t, x)
    torch.testing.assert_close(step.log_prob(rollout.next_latents[1]), rollout.log_probs[1])


@pytest.mark.parametrize("own_eta", [0.0, 0.3])
def test_a_new_scheduler_scores_a_rollout_with_the_eta_that_step_was_given(own_eta):
    scheduler = planned(FLOW, solver="ddim", eta=own_eta)
    with scheduler.record() as rollout:
        run(scheduler, X, eta=1.0)

    x, t = rollout.latents[1], rollout.timesteps[1]
    step = planned(FLOW, solver="ddim", eta=own_eta).transition(network(x), t, x, eta=1.0)
    torch.testing.assert_close(step.log_prob(rollout.next_latents[1]), rollout.log_probs[1])


@pytest.mark.parametrize("options", [{}, {"solver": "dpmpp", "eta": 1.0}, {"solver": "heun"}])
def test_other_steps_have_no_transition(options):
    scheduler = planned(FLOW, **options)
    with pytest.raises(ValueError, match='solver="ddim"'):
        scheduler.transition(X, scheduler.timesteps[0], X)
    with pytest.raises(ValueError, match='solver="ddim"'), scheduler.record():
        pass


@pytest.mark.parametrize("steps", [4, 12])
def test_index_for_timestep_is_diffusers(steps):
    ours = planned(FLOW, steps)
    theirs = diffusers.FlowMatchEulerDiscreteScheduler.from_config(FLOW)
    theirs.set_timesteps(steps)
    for t in theirs.timesteps:
        assert ours.index_for_timestep(t) == theirs.index_for_timestep(t)
        assert ours.index_for_timestep(t.bfloat16(), ours.timesteps) == theirs.index_for_timestep(t)
    with pytest.raises(ValueError, match="not one of"):
        ours.index_for_timestep(123.0)


def test_a_brownian_path_gives_the_noise_that_it_gives_a_solve():
    scheduler = planned(FLOW, solver="ddim", eta=1.0)
    options = {"solver": "ddim", "times": scheduler.plan.times, "eta": 1.0, "rng": fs.Brownian(2)}
    expected = fs.solve(lambda x, t: -network(x), X, **options).x
    torch.testing.assert_close(run(scheduler, X, generator=fs.Brownian(2)), expected)


@pytest.mark.parametrize(("steps", "options"), [(1, {}), (3, {}), (12, {"solver": "euler"})])
def test_an_exact_flow_map_is_exact_through_the_scheduler(steps, options):
    def std(timestep):  # of the latent, for data of deviation 0.5
        return torch.hypot(timestep / 1000, (1 - timestep / 1000) / 2)

    scheduler = planned(FLOW, steps, **options)
    x = X
    for t, r in zip(scheduler.timesteps, scheduler.next_timesteps, strict=True):
        mean_velocity = x * (std(r) / std(t) - 1) / ((r - t) / 1000)
        x = scheduler.step(mean_velocity, t, x).prev_sample
    torch.testing.assert_close(x, X / 2)


@pytest.mark.parametrize("options", [{}, {"solver": "heun"}, {"solver": "ddim", "eta": 1.0}])
def test_steps_for_one_time_offer_no_next_timesteps(options):
    with pytest.raises(ValueError, match='solver="euler"'):
        _ = planned(FLOW, 12, **options).next_timesteps


def test_in_the_flow_grpo_example_the_reward_rises_and_the_first_ratio_is_one():
    example = runpy.run_path(str(Path(__file__).parents[3] / "docs/examples/flow_grpo.py"))
    torch.manual_seed(0)
    rewards, ratios = zip(*example["fine_tune"](example["pretrain"]()), strict=True)
    assert rewards[0] < -1.2
    assert rewards[-1] > -0.6
    assert (torch.stack(ratios) - 1).abs().max() < 1e-4
