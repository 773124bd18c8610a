"""Times for each sample, transitions, flow maps and Brownian paths stay on the device."""

import diffusers
import numpy as np
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.device.helpers import NULL_LABEL, Network, assert_matches_cpu, normal
from tests.support.gaussian import velocity
from tests.support.simulated_device import count_transfers


def grids(steps):
    """Return a grid for each of four samples. The last ends early."""
    return np.linspace([0, 0.1, 0.2, 0], [1, 1, 0.9, 1.5], steps + 1).clip(max=1)


def model(x, t):
    return velocity(x, t.reshape(-1, 1))


def generators():
    return [torch.Generator().manual_seed(seed) for seed in range(4)]


@pytest.mark.parametrize("options", [{}, {"solver": "heun"}, {"eta": 1.0}])
def test_times_for_each_sample(options, device):
    ode = fs.FlowODE(model, project=lambda data, t: data.clamp(-1 - t, 1 + t))

    def run(where):
        times = torch.tensor(grids(6), device=where)
        x = normal(4, 2, device=where)
        return fs.solve(
            ode, x, times=times, rng=generators(), save_at="nodes", **options
        ).trajectory

    assert_matches_cpu(run, device)


@pytest.mark.parametrize(
    ("ode", "options"),
    [
        (fs.FlowODE(model), lambda steps: {"times": grids(steps)}),
        (fs.FlowMap(lambda x, t, t_next: model(x, t_next)), lambda steps: {"steps": steps}),
        (fs.FlowODE(model), lambda steps: {"steps": steps, "eta": 1.0, "rng": fs.Brownian(0)}),
        (model, lambda steps: {"steps": steps, "eta": 1.0, "solver": "ddim", "log_probs": True}),
    ],
    ids=["times", "flow map", "brownian", "rollout"],
)
def test_nothing_crosses_to_the_host_or_back_inside_the_loop(ode, options, device):
    x = normal(4, 2, device=device)

    def transfers(steps):
        with count_transfers() as counted:
            assert fs.solve(ode, x, **options(steps)).x.device == device
        return counted

    assert transfers(steps=5) == transfers(steps=11)


def test_a_transition_and_its_gradient(device):
    def run(where):
        x, output, x_next = normal(3, 4, 2, device=where)
        t = torch.tensor([0, 0.1, 0.2, 0.3], device=where)
        step = fs.transition(model, x, output.requires_grad_(), t, t + 0.5)
        log_prob = step.log_prob(x_next)
        return step.mean, step.std, log_prob, torch.autograd.grad(log_prob.sum(), output)

    assert_matches_cpu(run, device)


def test_cfg_plus_plus_with_times_for_each_sample(device):
    def run(where):
        ode = ft.wrap(Network().to(where), guidance=0.7, rule="cfg++", uncond={"label": NULL_LABEL})
        label = torch.tensor([0, 1, 2, 0], device=where)
        return fs.solve(ode, normal(4, 2, device=where), times=grids(4), kwargs={"label": label}).x

    assert_matches_cpu(run, device)


def test_a_rollout_from_the_scheduler(device):
    def run(where):
        config = diffusers.FlowMatchEulerDiscreteScheduler().config
        scheduler = ft.Scheduler.from_config(config, solver="ddim", eta=0.7)
        scheduler.set_timesteps(5, device=where)
        x = normal(4, 2, device=where)
        rng = generators()
        with scheduler.record() as rollout:
            for t in scheduler.timesteps:
                x = scheduler.step(x.sin(), t, x, generator=rng).prev_sample
        return rollout.log_probs, scheduler.transition(x, scheduler.timesteps[:4], x).log_prob(x)

    assert_matches_cpu(run, device)
