"""What users write with jax.numpy is still a value when the solve is traced."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

import flowsolve as fs


@pytest.mark.parametrize(
    "ode",
    [
        fs.LinearODE(lambda t: -2 * t),
        fs.LinearODE(lambda t: -2 * t * jnp.ones(2)),
        fs.LinearODE(lambda t: -2 * t * jnp.eye(2), b=0),
        fs.LinearODE(lambda t: -2 * t, propagator=lambda t, s: jnp.exp(s * s - t * t)),
        fs.LinearODE(-jnp.eye(2)),
        fs.LinearODE(-sparse.eye(2)),
    ],
)
@pytest.mark.parametrize(("solver", "steps"), [("default", 2), ("rk4", 6)])
def test_a_linear_ode_under_jit(ode, solver, steps):
    end = jax.jit(lambda x: fs.solve(ode, x, solver=solver, steps=steps).x)(jnp.ones((3, 2)))
    np.testing.assert_allclose(end, math.exp(-1), rtol=1e-3)


def test_a_grid_and_a_schedule_under_jit():
    schedule = fs.Schedule(lambda t: jnp.sin(t), lambda t: 1 - t)
    ode = fs.FlowODE(lambda x, t: 0 * x + 2, schedule, "data")
    options = {"solver": "ddim", "steps": 2, "grid": lambda n, span, _: jnp.linspace(*span, n + 1)}
    end = jax.jit(lambda x: fs.solve(ode, x, **options).x)(jnp.ones(2))
    np.testing.assert_allclose(end, 2 * math.sin(1), rtol=1e-6)


def test_a_table_takes_traced_times():
    schedule = fs.VP(betas=np.linspace(1e-4, 0.02, 100))
    assert jax.jit(schedule.alpha)(jnp.array(0.5)) == pytest.approx(schedule.alpha(0.5), rel=1e-5)


def test_a_traced_span_or_A_raises():
    with pytest.raises(ValueError, match="span is read on the host"):
        jax.grad(lambda T: fs.solve(lambda x, t: -x, jnp.ones(()), steps=2, span=(0, T)).x)(0.5)
    with pytest.raises(ValueError, match="A is traced"):
        jax.grad(lambda a: fs.solve(fs.LinearODE(lambda t: a * t), jnp.ones(()), steps=2).x)(0.5)


def test_a_schedule_in_jax_numpy():
    def run(x):
        trig = fs.Schedule(lambda t: jnp.sin(jnp.pi / 2 * t), lambda t: jnp.cos(jnp.pi / 2 * t))
        ode = fs.FlowODE(lambda x, t: 0 * x, trig, "velocity", project=lambda data, t: data)
        return fs.solve(ode, x, times=np.linspace(0, 1, 9), solver="heun", save_at=[0.3]).trajectory

    assert float(jax.jit(run)(2.0)[0]) == pytest.approx(2, rel=1e-2)


def test_a_gradient_needs_a_jax_state():
    with pytest.raises(TypeError, match="pass the state as a torch or JAX array"):
        jax.grad(lambda rate: fs.solve(lambda x, t: rate * x, 1.0, steps=2).x)(1.0)


@pytest.mark.parametrize("solver", ["default", "rk4"])
@pytest.mark.parametrize(
    "A",
    [
        np.array([[-2.0, 1.0], [1.0, -2.0]]),
        np.array([[-1.0, 1.0], [0.0, -1.0]]),
        lambda t: np.array([[0.0, 1.0], [-1 - t, 0.0]]),
    ],
    ids=["eigenbasis", "defective", "varying"],
)
def test_matrix_products_ask_for_the_highest_precision(A, solver):
    def loss(x):
        ode = fs.LinearODE(A, lambda x, t: jnp.sin(x))
        return ode.propagate(fs.solve(ode, x, solver=solver, steps=2).x, 1, 0).sum()

    program = jax.jit(jax.value_and_grad(loss)).lower(jnp.ones((3, 2))).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def test_a_sparse_product_is_elementwise_and_so_keeps_its_precision():
    A = sparse.random(40, 40, density=0.1, random_state=0)
    x = np.random.default_rng(0).normal(size=(2, 3, 40)).astype("float32")
    velocity = jax.jit(lambda x: fs.LinearODE(A).velocity(x, 0.0))
    assert "dot_general" not in velocity.lower(x).as_text()
    np.testing.assert_allclose(velocity(x), x @ A.toarray().T, atol=1e-5)
