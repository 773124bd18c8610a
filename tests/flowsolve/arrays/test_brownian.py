"""One path of noise serves any grid."""

import tracemalloc
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import flowsolve as fs
from flowsolve.arrays.brownian import increment
from flowsolve.testing.problems import GaussianMixture

X = np.random.default_rng(0).standard_normal((200, 1))


def weights(ratios):
    """Return each step's draw as a row of weights, over all the independent draws."""
    steps = [dict(increment(fs.Brownian(0), *step)) for step in pairwise(ratios)]
    seeds = sorted(set().union(*steps))
    return np.array([[step.get(seed, 0.0) for seed in seeds] for step in steps])


@pytest.mark.parametrize(
    "ratios", [np.linspace(0, 3, 8), np.geomspace(1e-4, 1e5, 40), 1.3 + 1e-7 * np.arange(6)]
)
def test_the_draws_of_a_grid_are_uncorrelated_and_of_unit_variance(ratios):
    draws = weights(ratios)
    stds = np.diff(ratios**2) ** 0.5
    allowed = np.maximum.outer(stds, stds) / np.minimum.outer(stds, stds) / 1000
    assert (abs(draws @ draws.T - np.eye(len(draws))) < allowed.clip(max=0.003)).all()


def test_overlapping_steps_have_the_correlation_of_a_brownian_motion():
    first = dict(increment(fs.Brownian(0), 0.3, 1.7))
    second = dict(increment(fs.Brownian(0), 0.9, 2.3))
    correlation = sum(weight * second.get(seed, 0) for seed, weight in first.items())
    overlap = 1.7**2 - 0.9**2
    assert correlation == pytest.approx(overlap / ((1.7**2 - 0.09) * (2.3**2 - 0.81)) ** 0.5, 1e-2)


@pytest.mark.parametrize(("schedule", "solver", "eta"), [("rf", "ddim", 1), ("vp", "default", 0.6)])
def test_more_steps_refine_one_sample(schedule, solver, eta):
    ode = GaussianMixture(means=[[0.5]], stds=0.7).ode(schedule)

    def sample(steps, seed=0):
        return fs.solve(ode, X, solver=solver, steps=steps, eta=eta, rng=fs.Brownian(seed)).x

    fine = sample(181)
    coarse_error, finer_error = (np.std(sample(steps) - fine) for steps in (10, 40))
    assert finer_error < coarse_error / 2.5
    assert finer_error < np.std(sample(40, seed=1) - fine) / 10


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray])
def test_a_chain_of_solves_draws_the_noise_of_one_solve(convert):
    def solve(x, times):
        return fs.solve(lambda x, t: x, x, solver="ddim", times=times, eta=1, rng=fs.Brownian(5)).x

    x = convert(X)
    whole = solve(x, [0, 0.3, 0.6, 1])
    np.testing.assert_array_equal(solve(solve(x, [0, 0.3]), [0.3, 0.6, 1]), whole)


def test_the_arrays_of_a_nested_state_get_different_standard_noise():
    zeros = np.zeros(20_000)
    options = {"solver": "ddim", "times": [0, 0.3], "eta": 1, "rng": fs.Brownian(0)}
    draws = fs.solve(lambda x, t: x, (zeros, zeros), **options).x
    np.testing.assert_allclose(np.cov(draws) / 0.7**2, np.eye(2), atol=0.04)


def test_memory_does_not_grow_with_the_steps():
    x = np.zeros(10_000)

    def peak(steps):
        plan = fs.make_plan(lambda x, t: x, solver="ddim", steps=steps, eta=1)
        tracemalloc.start()
        fs.solve(lambda x, t: x, x, solver=plan, rng=fs.Brownian(0))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(35) < peak(5) + x.nbytes


def test_the_seed_must_be_an_integer():
    with pytest.raises(TypeError, match="must be an integer"):
        fs.Brownian(torch.Generator())
