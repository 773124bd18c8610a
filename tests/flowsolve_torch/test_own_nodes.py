"""When the default lays its own nodes in a pipeline, and where it takes the data's scale from."""

import math

import diffusers
import numpy as np
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.gaussian import velocity
from tests.tiny_pipelines import SD_BETAS

FLUX = {"shift": 3.0, "use_dynamic_shifting": True}


def nodes(config, *steps, options=None, **arguments):
    scheduler = ft.Scheduler.from_config(config, **options or {})
    scheduler.set_timesteps(*steps, **arguments)
    return scheduler.plan.times


def stock(config, *steps, **arguments):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**config)
    scheduler.set_timesteps(*steps, **arguments)
    return pytest.approx(1 - scheduler.sigmas.numpy(), abs=1e-6)


def own(steps, shift):
    return pytest.approx(fs.make_plan(fs.FlowODE(velocity, shift=shift), steps=steps).times)


def uniform(steps):
    return np.linspace(1, 1 / steps, steps, dtype=np.float32)


def test_a_count_or_stock_sigmas_give_way_to_its_own_nodes():
    assert nodes({"shift": 5.0}, 9) == own(9, 5)
    assert nodes({"shift": 1.0}, 20, shift=7) == own(20, 7)
    assert nodes(FLUX, sigmas=uniform(28), mu=1.15) == own(28, math.exp(1.15))


def test_a_distilled_model_keeps_the_stock_nodes():
    assert nodes(FLUX, sigmas=uniform(8), mu=0.8) == stock(FLUX, sigmas=uniform(8), mu=0.8)
    turbo = diffusers.EulerDiscreteScheduler(**SD_BETAS | {"timestep_spacing": "trailing"})
    ours = ft.Scheduler.from_config(turbo.config)
    for scheduler in (turbo, ours):
        scheduler.set_timesteps(4)
    torch.testing.assert_close(ours.timesteps, turbo.timesteps)


def test_chosen_nodes_are_kept():
    chosen = np.linspace(1, 0.1, 12) ** 2
    assert nodes(FLUX, sigmas=chosen, mu=0.8) == stock(FLUX, sigmas=chosen, mu=0.8)
    assert nodes(FLUX, timesteps=1000 * uniform(10), mu=1) == pytest.approx(np.arange(11) / 10)
    shifted = {"grid": fs.Shifted(3)}
    assert nodes({"shift": 3.0}, 12, options=shifted) == stock({"shift": 3.0}, sigmas=uniform(12))


def test_other_solvers_keep_the_stock_nodes():
    arguments = {"sigmas": uniform(20), "mu": 0.8}
    assert nodes(FLUX, options={"solver": "unipc"}, **arguments) == stock(FLUX, **arguments)


def test_strength_starts_at_the_stock_level():
    ours = ft.Scheduler.from_config(FLUX)
    theirs = diffusers.FlowMatchEulerDiscreteScheduler(**FLUX)
    noised = []
    for scheduler in (ours, theirs):
        scheduler.set_timesteps(sigmas=uniform(20), mu=1.0)
        scheduler.set_begin_index(8)
        noised.append(
            scheduler.scale_noise(torch.zeros(1), scheduler.timesteps[8:9], torch.ones(1))
        )
    torch.testing.assert_close(*noised)


@pytest.mark.parametrize(
    ("config", "options", "shift"),
    [
        ({"shift": 5.0}, {}, 5),
        ({"shift": 5.0}, {"shift": 2}, 2),
        ({"shift": 1.0}, {}, None),
        ({"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 7.0}, {}, 7),
        (FLUX, {"mu": math.log(4)}, pytest.approx(4)),
        (FLUX, {}, None),
        (SD_BETAS, {}, None),
    ],
)
def test_from_diffusers_reads_the_shift(config, options, shift):
    assert ft.from_diffusers(ft.MLP(2, 8, 1), config, **options).shift == shift
