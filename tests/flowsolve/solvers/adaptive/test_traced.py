"""Solves under JAX's transforms. Each test compiles, so each checks several things."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flowsolve as fs
from flowsolve.solvers.adaptive.traced import solver as traced_solver


@jax.tree_util.register_dataclass
@dataclass
class Spring:
    position: jax.Array
    speed: jax.Array


def test_jit_and_vmap_with_traced_times_and_a_registered_pytree():
    def run(stiffness, end):
        def f(x, t):
            return Spring(x.speed, -stiffness * x.position)

        times = jnp.array([0.9, 0.0, 0.3, 1.0, 1.5]) * end
        solution = fs.solve(f, Spring(jnp.ones(()), jnp.zeros(())), span=(0, end), save_at=times)
        return solution.x.position, solution.trajectory.position, solution.calls

    ends, trajectories, calls = jax.jit(jax.vmap(run))(
        jnp.array([1.0, 4.0]), jnp.array([2.0, -3.0])
    )
    angles = np.array([2.0, 6.0])
    np.testing.assert_allclose(ends, np.cos(angles), atol=1e-4)
    truth = np.cos(np.outer(angles, [0.9, 0, 0.3, 1, math.nan]))
    np.testing.assert_allclose(trajectories, truth, atol=1e-4)
    assert 10 < calls[0] < calls[1] < 200


def test_gradients_at_rest_over_breaks_and_a_buffer_that_is_refilled(monkeypatch):
    monkeypatch.setattr(traced_solver, "_MAX_BUFFER_STEPS", 16)

    def loss(u, p, start, times):
        def f(x, t):
            forcing = p * jnp.sin(30 * t) + jnp.where(t < 0.5, 1.0, 0.0)
            return jnp.stack([x[1], u - 25 * x[0], forcing - x[2], -100 * x[3]])

        x = jnp.zeros(4).at[3].set(start)
        saved = fs.solve(f, x, span=(0, 10), breaks=[0.5, 12], save_at=times).trajectory
        return saved[0, 0] + saved[1, 2] + saved[1, 3]

    du, dp, dx, dt = jax.jit(jax.grad(loss, (0, 1, 2, 3)))(0.0, 0.0, 0.0, jnp.array([10.0, 1.0]))
    assert du == pytest.approx((1 - math.cos(50)) / 25, abs=5e-6)
    assert dp == pytest.approx((math.sin(30) - 30 * math.cos(30) + 30 / math.e) / 901, rel=2e-3)
    assert dx == pytest.approx(0, abs=1e-6)
    assert dt.tolist() == pytest.approx([0, math.exp(-1) - math.exp(-0.5)], abs=1e-4)


def test_forward_mode_at_rest():
    def end(p):
        return fs.solve(lambda x, t: p * jnp.sin(30 * t) - x, jnp.ones(()), adjoint=False).x

    truth = (math.sin(30) - 30 * math.cos(30) + 30 / math.e) / 901
    assert jax.jit(jax.jacfwd(end))(0.0) == pytest.approx(truth, rel=2e-3)


def test_a_flow_with_steps_for_each_sample():
    schedule = fs.VP()

    def predict_noise(x, t, std):
        assert t.shape == std.shape == x.shape[:1]
        alpha, sigma = schedule.alpha(t), schedule.sigma(t)
        return (sigma / ((alpha * std) ** 2 + sigma**2))[:, None] * x

    @jax.jit
    def sample(noise, std):
        ode = fs.FlowODE(predict_noise, schedule, "noise")
        return fs.solve(ode, noise, kwargs={"std": std}, per_sample=True).x

    np.testing.assert_allclose(sample(jnp.ones((2, 1)), jnp.array([0.5, 2]))[:, 0], [0.5, 2], 1e-3)


def test_a_dip_is_followed_and_a_failure_gives_nan():
    @jax.jit
    def end(square):
        return fs.solve(lambda x, t: (t - 8) * x + square * x * x, jnp.ones(()), span=(0, 16)).x

    assert end(0.0) == pytest.approx(1, abs=2e-3)
    assert math.isnan(end(20.0))


def test_what_cannot_be_traced_raises():
    def end(T, **options):
        return fs.solve(lambda x, t: -x, jnp.ones(()), span=(0, T), rtol=1e-2, **options).x

    passing = fs.Event(lambda x, t: x - 0.5, terminal=False)
    for options in ({"solver": "bdf"}, {"save_at": "nodes"}, {"event": passing}):
        with pytest.raises(TypeError, match="under jit"):
            jax.eval_shape(lambda T, options=options: end(T, **options), 1.0)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(end), 1.0)
    with pytest.raises(TypeError, match=r"jnp\.where"):
        jax.eval_shape(lambda x: fs.solve(lambda x, t: x if t < 1 else -x, x).x, jnp.ones(()))


def test_a_weak_parameter_up_to_an_event_on_an_infinite_span():
    def end(strong, weak):
        def f(x, t):
            return strong - x + 1e-4 * weak * jnp.sin(30 * t)

        return fs.solve(f, jnp.ones(()), span=(0, math.inf), event=lambda x, t: t - 2).x

    strong, weak = jax.jit(jax.grad(end, (0, 1)))(1.0, 0.0)
    assert strong == pytest.approx(1 - math.exp(-2), rel=1e-4)
    truth = (math.sin(60) - 30 * math.cos(60) + 30 * math.exp(-2)) / 901
    assert 1e4 * weak == pytest.approx(truth, rel=2e-3)


def test_a_second_derivative_needs_forward_mode():
    def end(rate, **options):
        return fs.solve(
            lambda x, t: -rate * x, jnp.ones(()), solver="bosh3", atol=1e-6, **options
        ).x

    with pytest.raises(TypeError, match="jacfwd twice"):
        jax.jit(jax.hessian(end))(0.5)
    second = jax.jit(jax.jacfwd(jax.jacfwd(lambda rate: end(rate, adjoint=False))))(0.5)
    assert second == pytest.approx(math.exp(-0.5), rel=1e-3)
