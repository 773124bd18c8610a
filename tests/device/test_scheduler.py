"""The scheduler and the k-diffusion sampler on a second device."""

import diffusers as d
import pytest
import torch

import flowsolve_torch as ft
from tests.support.simulated_device import count_transfers
from tests.support.tiny_pipelines import SD_BETAS, WAN_FLOW

ORIGINALS = [
    d.FlowMatchEulerDiscreteScheduler(shift=3.0),
    d.UniPCMultistepScheduler(**WAN_FLOW),
    d.EulerDiscreteScheduler(**SD_BETAS),
    d.DDIMScheduler(**SD_BETAS),
    d.EDMEulerScheduler(),
]
each_original = pytest.mark.parametrize("original", ORIGINALS, ids=lambda each: type(each).__name__)


def loop(scheduler, x):
    x = scheduler.add_noise(x, x.flip(0), scheduler.timesteps[:1])
    for t in scheduler.timesteps:
        x = scheduler.step(torch.sin(scheduler.scale_model_input(x, t)), t, x).prev_sample
    return x


@each_original
@pytest.mark.parametrize(
    ("options", "steps"), [({}, 4), ({}, 12), ({"grid": "auto"}, 12), ({"solver": "heun"}, 3)]
)
def test_it_has_the_originals_devices_and_the_cpus_result(original, options, steps, device):
    scheduler, x = ft.Scheduler.from_config(original.config, **options), torch.randn(2, 3)
    scheduler.set_timesteps(steps)
    expected = loop(scheduler, x)

    for each in (scheduler, original):
        each.set_timesteps(steps, device=device)
    assert scheduler.timesteps.device == device
    if hasattr(original, "sigmas"):
        assert scheduler.sigmas.device == original.sigmas.device
    torch.testing.assert_close(loop(scheduler, x.to(device)).cpu(), expected)


@each_original
def test_a_run_that_is_told_its_start_never_waits_for_the_device(original, device):
    scheduler = ft.Scheduler.from_config(original.config, eta=1.0)
    x = torch.randn(2, 3, device=device)
    with count_transfers() as transfers:
        scheduler.set_timesteps(12, device=device)
        scheduler.set_begin_index(3)
        for t in scheduler.timesteps[3:]:
            x = scheduler.step(scheduler.scale_model_input(x, t), t, x).prev_sample
    # diffusers' own set_timesteps may copy its sigmas back.
    assert transfers.reads <= 2
    assert x.device == device


def test_a_timestep_for_each_sample(device):
    scheduler = ft.Scheduler.from_config({"shift": 3.0})
    scheduler.set_timesteps(10, device=device)
    x = torch.zeros(2, device=device)
    result = scheduler.step(x + 1, scheduler.timesteps[[1, 7]], x).prev_sample
    assert result.tolist() == pytest.approx([-0.0412, -0.1339], abs=1e-4)


def test_the_k_diffusion_sampler(device):
    def denoiser(x, sigma, seed):
        return x / (1 + sigma[:, None] ** 2)

    sample, x, sigmas = ft.k_sampler(eta=1.0), torch.randn(2, 3), torch.tensor([8.0, 3, 1, 0.3, 0])
    result = sample(denoiser, x.to(device), sigmas.to(device), {"seed": 1})
    torch.testing.assert_close(result.cpu(), sample(denoiser, x, sigmas, {"seed": 1}))
