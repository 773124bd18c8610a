"""A late start is at the stock scheduler's noise level, whatever grid the solver lays."""

from dataclasses import dataclass

import diffusers
import numpy as np
import pytest
import torch

import flowsolve as fs
from flowsolve_torch import Scheduler
from tests import gaussian
from tests.flowsolve_torch.test_scheduler import run
from tests.tiny_pipelines import SD_BETAS, WAN_FLOW, kandinsky_img2img

STEPS, SKIPPED = 50, 35
KARRAS = {"use_karras_sigmas": True}
STOCKS = {
    "leading": diffusers.DDIMScheduler(**SD_BETAS, steps_offset=1),
    "trailing": diffusers.DDIMScheduler(**SD_BETAS, timestep_spacing="trailing"),
    "linspace": diffusers.EulerDiscreteScheduler(**SD_BETAS),
    "multistep": diffusers.DPMSolverMultistepScheduler(**SD_BETAS),
    "multistep leading": diffusers.UniPCMultistepScheduler(**SD_BETAS, timestep_spacing="leading"),
    **{
        kind: diffusers.EulerDiscreteScheduler(**SD_BETAS, **{f"use_{kind}_sigmas": True})
        for kind in ("karras", "exponential", "beta")
    },
    **{
        f"flow {kind}": diffusers.FlowMatchEulerDiscreteScheduler(
            shift=3.0, **{f"use_{kind}_sigmas": True}
        )
        for kind in ("karras", "exponential", "beta")
    },
    "flow unipc karras": diffusers.UniPCMultistepScheduler(**WAN_FLOW, **KARRAS),
    "cosmos": diffusers.UniPCMultistepScheduler(
        **WAN_FLOW, **KARRAS, sigma_min=0.01, sigma_max=200
    ),
    "leading karras": diffusers.EulerDiscreteScheduler(
        **SD_BETAS, **KARRAS, timestep_spacing="leading", steps_offset=1
    ),
    "own ends": diffusers.EulerDiscreteScheduler(**SD_BETAS, **KARRAS, sigma_min=0.1, sigma_max=7),
    "zero snr karras": diffusers.EulerDiscreteScheduler(
        **SD_BETAS, **KARRAS, rescale_betas_zero_snr=True, prediction_type="v_prediction"
    ),
}


@dataclass(frozen=True)
class Crowded(fs.UniPC):
    def default_grid(self, ode):
        return lambda steps, span, _: np.interp(np.linspace(0, 1, steps + 1) ** 3, (0, 1), span)


def by_add_noise(scheduler, timesteps):
    return scheduler.add_noise(torch.zeros(2), torch.ones(2), timesteps[:1].repeat(2))[0]


def by_scale_noise(scheduler, timesteps):
    return scheduler.scale_noise(torch.zeros(2), timesteps[:1].repeat(2), torch.ones(2))[0]


def by_rounded_timestep(scheduler, timesteps):
    return by_add_noise(scheduler, timesteps.long())


def by_sigmas(scheduler, timesteps):
    sigma = scheduler.sigmas[scheduler.begin_index]
    return sigma if scheduler.ode.schedule == fs.RF() else sigma / (1 + sigma**2) ** 0.5


def late(config, solver="default", announce=False, noise=by_add_noise):
    """The scheduler, the pipeline's slice of its timesteps, and the sigma of the first latent."""
    scheduler = Scheduler.from_config(config, solver=solver)
    scheduler.set_timesteps(STEPS)
    timesteps = scheduler.timesteps[SKIPPED * scheduler.order :]
    if announce:
        scheduler.set_begin_index(SKIPPED * scheduler.order)
    return scheduler, timesteps, noise and noise(scheduler, timesteps)


@pytest.mark.parametrize("solver", ["default", "euler"])
@pytest.mark.parametrize("spacing", STOCKS)
def test_the_start_is_the_stock_schedulers(spacing, solver):
    stock = STOCKS[spacing]
    stock.set_timesteps(STEPS)
    _, timesteps, _ = late(stock.config, solver)
    rounding = 1 if spacing == "cosmos" else 0.6  # its timesteps are truncated
    assert float(timesteps[0]) == pytest.approx(float(stock.timesteps[SKIPPED]), abs=rounding)


@pytest.mark.parametrize("solver", ["default", "heun", Crowded(2)])
@pytest.mark.parametrize(
    ("config", "start"),
    [(STOCKS["leading"].config, 0.718), ({"prediction_type": "flow_prediction"}, 0.7)],
)
@pytest.mark.parametrize(
    ("announce", "noise"),
    [
        (False, by_add_noise),
        (False, by_scale_noise),
        (True, by_add_noise),
        (True, by_sigmas),
    ],
)
def test_however_a_pipeline_begins(config, start, solver, announce, noise):
    scheduler, timesteps, sigma = late(config, solver, announce, noise)
    schedule = scheduler.ode.schedule
    assert float(sigma) == pytest.approx(schedule.sigma(start), rel=1e-4)
    ode = gaussian.flow(schedule, scheduler.ode.prediction)
    solved = fs.solve(ode, 1.0, solver=solver, steps=STEPS - SKIPPED, span=(start, 1)).x
    assert run(scheduler, timesteps=timesteps) == pytest.approx(solved, rel=0.01)
    assert scheduler.step_index == len(scheduler.timesteps)


def test_a_rounded_timestep_is_still_the_start():
    _, timesteps, _ = late(STOCKS["leading"].config, Crowded(2), True, by_rounded_timestep)
    assert float(timesteps[0]) == pytest.approx(281)


def test_a_latent_that_was_noised_elsewhere_keeps_its_timestep():
    scheduler, timesteps, _ = late(SD_BETAS, Crowded(2), announce=True, noise=None)
    run(scheduler, timesteps=timesteps)
    assert scheduler.plan.times[0] == pytest.approx(0.7**3)


def test_another_start_on_the_same_timesteps_is_at_its_own_level():
    scheduler, _, _ = late(SD_BETAS, Crowded(2), announce=True)
    scheduler.set_begin_index(45)
    by_add_noise(scheduler, scheduler.timesteps[45:])
    assert float(scheduler.timesteps[45]) == pytest.approx(99)


def test_kandinsky_never_calls_set_begin_index():
    tiny, told = kandinsky_img2img(), []
    tiny.pipe.unet.register_forward_pre_hook(
        lambda net, args, kwargs: told.append(float(kwargs["timestep"])), with_kwargs=True
    )
    stock = tiny(steps=20)
    result = tiny(Scheduler.from_config(tiny.config, solver=Crowded(2)), 20)
    assert len(told) == 20
    assert told[10] == pytest.approx(told[0])
    assert (result - stock).norm() < 0.1 * stock.norm()


def test_an_unannounced_start_far_from_the_stock_level_is_refused():
    scheduler, timesteps, _ = late(SD_BETAS, Crowded(2), noise=None)
    with pytest.raises(ValueError, match=r"stock grid 299.*set_begin_index\(35\)"):
        run(scheduler, timesteps=timesteps)


def test_noising_for_every_timestep_moves_nothing():
    scheduler = Scheduler.from_config(SD_BETAS, solver=Crowded(2))
    scheduler.set_timesteps(10)
    before = scheduler.timesteps.clone()
    for timestep in before:
        scheduler.add_noise(torch.zeros(1), torch.ones(1), timestep)
    assert torch.equal(scheduler.timesteps, before)
