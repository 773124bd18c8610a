"""Under `jax.jit`, a solve is a scan, and gives what the Python loop gives."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flowsolve as fs
from tests.flowsolve.plans.test_per_sample import Limited

X = jnp.linspace(-1, 1, 6).reshape(2, 3)


def model(x, t):
    return jnp.sin(2 * x + 3 * t) - x


def nested(x, t):
    return {"a": model(x["a"], t), "b": x["a"][0] - x["b"]}


CASES = {
    "default": (fs.FlowODE(model), X, {}),
    "rk4": (model, X, {"solver": "rk4", "save_at": "nodes"}),
    "limited": (fs.FlowODE(model, "vp", "v"), X, {"solver": Limited(), "save_at": "nodes"}),
    "full start": (model, X, {"solver": fs.UniPC(3, start="full"), "save_at": [0.47]}),
    "noise": (fs.FlowODE(model), X, {"eta": 1.0, "rng": 3, "save_at": "nodes"}),
    "nested": (nested, {"a": X, "b": X[0]}, {"eta": 0.5, "rng": 3, "save_at": "nodes"}),
    "flow map": (fs.FlowMap(lambda x, t, t_next: model(x, t * t_next)), X, {}),
}


def assert_jit_agrees(ode, x, **options):
    def solve(x):
        solution = fs.solve(ode, x, **options)
        return solution.x, solution.trajectory, solution.calls

    jitted, looped = (jax.tree.leaves(function(x)) for function in (jax.jit(solve), solve))
    for ours, expected in zip(jitted, looped, strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_scan_gives_the_loops_result(case):
    ode, x, options = CASES[case]
    assert_jit_agrees(ode, x, steps=16, **options)


@pytest.mark.parametrize("case", CASES)
def test_the_program_does_not_grow_with_the_steps(case):
    ode, x, options = CASES[case]

    def size(steps):
        program = jax.make_jaxpr(lambda x: fs.solve(ode, x, steps=steps, **options).x)(x)
        return len(str(program).splitlines())

    assert size(200) < 1.2 * size(20)


def test_a_plan_that_is_compiled_lazily():
    result = jax.jit(lambda x: fs.solve(lambda x, t: t * x, x, solver="heun", steps=1100).x)(X)
    np.testing.assert_allclose(result, math.exp(0.5) * X, rtol=1e-4)


def test_gradients_and_vmap():
    def solve(rate):
        return fs.solve(lambda x, t: rate * x, jnp.ones(()), solver="rk4", steps=12).x

    rates = jnp.array([-1.0, 0.5])
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(solve)))(rates), np.exp(rates), rtol=1e-4)


def test_the_time_does_not_promote_a_half_precision_state():
    dtypes = []

    def velocity(x, t):
        dtypes.append((t * x).dtype)
        return t * x

    jax.make_jaxpr(lambda x: fs.solve(velocity, x, steps=8).x)(X.astype(jnp.bfloat16))
    assert set(dtypes) == {jnp.dtype(jnp.bfloat16)}


@pytest.mark.parametrize(
    ("ode", "options"),
    [
        (lambda x, t: math.cos(t) * x, {}),
        (lambda x, t: x if t < 0.5 else -x, {}),
        (lambda x, t: [1, 2, 3, 4][int(4 * t)] * x, {}),
        (lambda x, t: np.cos(t) * x, {"eta": 1.0, "rng": 0, "save_at": "nodes"}),
        (fs.FlowODE(model, project=lambda data, t: data.clip(-math.exp(t), 1)), {}),
        (model, {"eta": 1.0, "rng": fs.Brownian(0), "solver": "ddim"}),
        (lambda x, t: (t - 1e6) * x, {"span": (1e6, 1e6 + 1)}),
    ],
)
def test_what_needs_the_host_still_works(ode, options):
    assert_jit_agrees(ode, X, steps=4, **options)


def counting():
    calls = itertools.count()
    return lambda x, t: next(calls) / 10 * x


def counting_and_branching():
    calls = itertools.count()
    return lambda x, t: next(calls) / 10 * (x if t < 0.5 else -x)


def drawing_in_numpy():
    rng = np.random.default_rng(0)
    return lambda x, t: x + rng.standard_normal(x.shape)


def splitting_a_key():
    key = jax.random.key(0)

    def velocity(x, t):
        nonlocal key
        key, own = jax.random.split(key)
        return jax.random.normal(own, x.shape)

    return velocity


def taking_the_next_key():
    with jax.ensure_compile_time_eval():
        keys = iter([jax.random.key(seed) for seed in range(8)])
    return lambda x, t: jax.random.normal(next(keys), x.shape)


def caching_every_other_output():
    outputs = []

    def velocity(x, t):
        outputs.append(outputs[-1] if len(outputs) % 2 else model(x, t))
        return outputs[-1]

    return velocity


@pytest.mark.parametrize(
    "make_model",
    [
        counting,
        counting_and_branching,
        drawing_in_numpy,
        splitting_a_key,
        taking_the_next_key,
        caching_every_other_output,
    ],
)
def test_a_model_with_state_gets_an_error_whose_advice_works(make_model):
    def solve(x, takes_float_time=True):
        velocity = make_model()
        velocity.takes_float_time = takes_float_time
        return fs.solve(velocity, x, solver="euler", steps=8).x

    with pytest.raises(ValueError, match="takes_float_time = True"):
        jax.jit(lambda x: solve(x, takes_float_time=False))(X)
    np.testing.assert_allclose(jax.jit(solve)(X), solve(X), atol=1e-5)


def test_a_pure_model_may_make_new_constants_and_functions_in_each_call():
    def velocity(x, t, weight):
        scaled = jax.jit(lambda x: jax.nn.relu(x) * np.arange(3.0))(x)
        same = jax.pure_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x)
        draw = jax.random.normal(jax.random.key(0), x.shape)
        return weight * jax.checkpoint(jnp.sin)(scaled) + np.ones(3) * same + draw

    def solve(x, weight):
        return fs.solve(velocity, x, steps=8, kwargs={"weight": weight}).x

    assert "scan" in str(jax.make_jaxpr(solve)(X, 0.5))
    np.testing.assert_allclose(jax.jit(solve)(X, 0.5), solve(X, 0.5), atol=1e-5)


def test_a_callback_sees_every_step():
    times = []

    def solve(x):
        return fs.solve(model, x, solver="euler", steps=8, callback=lambda s: times.append(s.t)).x

    jax.make_jaxpr(solve)(X)
    assert times == [step / 8 for step in range(1, 9)]


def test_a_models_own_error_reaches_the_caller():
    with pytest.raises(ValueError, match="returned shape"):
        jax.jit(lambda x: fs.solve(lambda x, t: x[0], x, steps=8).x)(X)
