"""The draws of a solve depend on its seed and on the time at which it starts."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.noise import Noise

SHAPE = (2, 2000)
SOURCES = [
    (np.zeros, int),
    (np.zeros, np.int64),
    (np.zeros, np.random.default_rng),
    (np.zeros, np.random.RandomState),
    (torch.zeros, int),
    (torch.zeros, lambda seed: torch.Generator().manual_seed(seed)),
    (jnp.zeros, int),
    (jnp.zeros, jax.random.key),
    (jnp.zeros, jax.random.PRNGKey),
]


def two_draws(zeros, rng, start_time):
    noise = Noise(backend_for(zeros(SHAPE)), rng, start_time)
    return np.concatenate([np.asarray(noise.draw()) for _ in range(2)])


@pytest.mark.parametrize(("zeros", "make_rng"), SOURCES)
@pytest.mark.parametrize("per_sample", [False, True])
def test_consecutive_spans_get_independent_noise(zeros, make_rng, per_sample):
    rng = [make_rng(0), make_rng(1)] if per_sample else make_rng(0)
    rows = np.concatenate([two_draws(zeros, rng, start) for start in (0, 0.25, 0.5, 0.5 + 1e-12)])
    # An entry's standard error is 1 / sqrt(2000) = 0.022, or 0.032 on the diagonal.
    np.testing.assert_allclose(np.cov(rows), np.eye(len(rows)), atol=0.12)


@pytest.mark.parametrize(("zeros", "make_rng"), SOURCES)
def test_a_late_start_is_reproducible(zeros, make_rng):
    first = two_draws(zeros, make_rng(3), 0.5)
    np.testing.assert_array_equal(first, two_draws(zeros, make_rng(3), np.float32(0.5)))
    assert not np.allclose(first, two_draws(zeros, make_rng(4), 0.5))


def test_a_generator_gives_its_own_draws_at_any_start():
    expected = np.random.default_rng(3).standard_normal((4, 2000))
    np.testing.assert_array_equal(two_draws(np.zeros, np.random.default_rng(3), 0.5), expected)


def test_a_solve_from_time_zero_keeps_the_streams_of_version_0_2():
    expected = np.random.default_rng(3 ^ 0x5BD1E995).standard_normal((4, 2000))
    np.testing.assert_array_equal(two_draws(np.zeros, 3, 0.0), expected)

    key = jax.random.key(3)
    expected = jax.random.normal(jax.random.fold_in(key, 0), SHAPE)
    np.testing.assert_array_equal(two_draws(jnp.zeros, key, 0.0)[:2], expected)


def test_a_traced_key_may_start_late():
    def draw(key, start_time):
        return Noise(backend_for(jnp.zeros(3)), key, start_time).draw()

    key = jax.random.key(0)
    np.testing.assert_allclose(jax.jit(partial(draw, start_time=0.5))(key), draw(key, 0.5), 1e-6)
