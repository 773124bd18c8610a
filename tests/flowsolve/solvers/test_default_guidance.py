"""Under guidance the default is never clearly behind Euler's method, through any interface."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler

import flowsolve as fs
import flowsolve_torch as ft
from tests.support.gaussian import SCHEDULES
from tests.support.mixtures import GuidedMixture

# The constants were fitted on neither of these.
MODELS = [GuidedMixture.random(8, 16, 2, seed=20), GuidedMixture.random(12, 48, 4, seed=21)]
MODEL = MODELS[1]
STEPS = (3, 4, 5, 6, 8, 12, 20, 30)
BOUND = 1.1


def eulers_errors(model, steps, shift):
    grid = fs.Shifted(shift)
    return model.errors(fs.solve(model.ode(), model.noise, solver="ddim", steps=steps, grid=grid).x)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("shift", [None, 0.5, 3, 8])
def test_on_its_own_grid(model, shift):
    for steps in STEPS:
        errors = model.errors(fs.solve(model.ode(shift=shift), model.noise, steps=steps).x)
        assert (errors < BOUND * eulers_errors(model, steps, shift or 1)).all()


@pytest.mark.parametrize("shift", [None, 3])
def test_on_a_table_of_betas(shift):
    ode = MODEL.ode(SCHEDULES["table"], shift)
    truth = MODEL.converged(ode)
    for steps in STEPS:
        errors = MODEL.errors(fs.solve(ode, MODEL.noise, steps=steps).x, truth)
        ddim = MODEL.errors(fs.solve(ode, MODEL.noise, solver="ddim", steps=steps).x, truth)
        assert (errors < BOUND * ddim).all()


def test_as_a_bare_callable():
    for steps in STEPS:
        errors = MODEL.errors(fs.solve(MODEL.velocity, MODEL.noise, steps=steps).x)
        assert (errors < BOUND * eulers_errors(MODEL, steps, 1)).all()


@pytest.mark.parametrize("grid", ["original", "auto"])
@pytest.mark.parametrize("steps", [4, 5, 10])
def test_in_a_scheduler(grid, steps):
    def errors(scheduler):
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))
        x = torch.tensor(MODEL.noise)
        for timestep in scheduler.timesteps:
            velocity = MODEL.velocity(x.numpy(), 1 - float(timestep) / 1000)
            x = scheduler.step(-torch.tensor(velocity), timestep, x).prev_sample
        return MODEL.errors(x)

    euler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    ours = ft.Scheduler.from_config(euler.config, solver="default", grid=grid)
    assert (errors(ours) < BOUND * errors(euler)).all()


@pytest.mark.parametrize("steps", [4, 5, 10])
def test_in_k_sampler_on_karras_sigmas(steps):
    def denoiser(x, sigma):
        return torch.tensor(MODEL.data(x.numpy(), 1.0, float(sigma[0])))

    def sample(solver, count):
        sigmas = [*np.linspace(14.6 ** (1 / 7), 0.03 ** (1 / 7), count) ** 7, 0]
        start = torch.tensor(14.6 * MODEL.noise)
        return ft.k_sampler(solver)(denoiser, start, sigmas, disable=True).numpy()

    truth = sample("unipc", 200)
    errors, eulers = (MODEL.errors(sample(name, steps), truth) for name in ("default", "ddim"))
    assert (errors < BOUND * eulers).all()


@pytest.mark.parametrize("shift", [1, 3])
def test_with_noise_in_the_steps(shift):
    """The samples are random, so their sorted values are compared."""
    model = GuidedMixture(MODEL.mixture, MODEL.chosen, guidance=(4, 16), samples=500)

    def sorted_values(**options):
        x = fs.solve(model.ode(shift=shift), model.noise, eta=1.0, rng=0, **options).x
        return np.sort(x.reshape(2, 500, -1), axis=1).reshape(x.shape)

    truth = sorted_values(solver="dpmpp", steps=150)
    for steps in (3, 4, 5, 6, 8, 12):
        ddim = sorted_values(solver="ddim", steps=steps, grid=fs.Shifted(shift))
        assert (
            model.errors(sorted_values(steps=steps), truth) < BOUND * model.errors(ddim, truth)
        ).all()


def swinging(x, t):
    """A velocity of each entry by itself, which jumps as a guided one does."""
    return 20 / (1 + (x + 4) ** 4) * (1 - t) - x


def test_no_entry_depends_on_the_batch_the_shape_or_the_padding():
    ode = fs.FlowODE(swinging, shift=3)
    start = np.linspace(-5, 1, 12)
    alone = [fs.solve(ode, float(entry), steps=5).x for entry in start]
    for shape in [(12,), (1, 12), (12, 1), (2, 3, 2)]:
        np.testing.assert_allclose(fs.solve(ode, start.reshape(shape), steps=5).x.ravel(), alone)

    traced = jax.jit(jax.vmap(lambda x: fs.solve(ode, x, steps=5).x))
    np.testing.assert_allclose(traced(jnp.array(start)), alone, atol=1e-4)


@pytest.mark.parametrize("eta", [0, 1])
def test_a_saved_plan_is_as_safe_as_the_solve(tmp_path, eta):
    ode = MODEL.ode(shift=3)
    fs.make_plan(ode, steps=5, eta=eta).save(tmp_path / "plan.json")
    loaded = fs.solve(ode, MODEL.noise, solver=fs.Plan.load(tmp_path / "plan.json"), rng=0).x
    assert (loaded == fs.solve(ode, MODEL.noise, steps=5, eta=eta, rng=0).x).all()
