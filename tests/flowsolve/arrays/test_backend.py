import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import flowsolve as fs
from tests.support.gaussian import SCHEDULES, Spy, exact, flow, velocity

HEUN_10 = 1.105**10  # x' = x from 1: 2.7140808


def heun_step(f, x, t, h):
    first = f(x, t)
    return x + h / 2 * (first + f(x + h * first, t + h))


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor, jnp.asarray])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (1, 2, 2, 2, 2)])
def test_the_result_is_like_the_state(convert, dtype, shape):
    x = convert(np.ones(shape, dtype))
    for ode in (velocity, flow(SCHEDULES["table"], "v"), fs.LinearODE(-math.log(2))):
        solution = fs.solve(ode, x, steps=30, save_at=[0.4, 1])
        assert (type(solution.x), solution.x.dtype, solution.x.shape) == (type(x), x.dtype, x.shape)
        assert (solution.trajectory.dtype, solution.trajectory.shape) == (x.dtype, (2, *shape))
        np.testing.assert_allclose(np.array(solution.x.tolist()), 0.5, atol=3e-3)


@pytest.mark.parametrize("arguments", [{"solver": "rk4", "steps": 20}, {"solver": "dopri5"}])
@pytest.mark.parametrize(
    ("x", "kind"),
    [
        (1, float),
        (1.0, float),
        (1 + 0j, complex),
        ([1, 1], np.ndarray),
        (np.ones(0), np.ndarray),
        (np.ones((4, 6), int)[::-2, ::3], np.ndarray),
        (torch.ones(3, 2, dtype=torch.int64).T, torch.Tensor),
    ],
)
def test_odd_states(x, kind, arguments):
    result = fs.solve(lambda x, t: x, x, **arguments).x
    assert type(result) is kind
    np.testing.assert_allclose(np.array(torch.as_tensor(result).tolist()), math.e, rtol=1e-4)


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
@pytest.mark.parametrize("solver", ["heun", fs.StepSolver(heun_step, 2), "unipc", "dopri5"])
@pytest.mark.parametrize("wrap", [lambda f: f, fs.FlowODE])
def test_outputs_are_never_aliased(ones, solver, wrap):
    buffer, steps = ones(3), None if solver == "dopri5" else 10

    def reuses(x, t):
        buffer[:] = x
        return buffer

    clean = fs.solve(wrap(lambda x, t: 1 * x), ones(3), solver=solver, steps=steps).x
    if solver not in ("unipc", "dopri5"):
        np.testing.assert_allclose(clean.tolist(), HEUN_10, rtol=1e-6)
    for model in (reuses, lambda x, t: x):
        x = ones(3)
        assert fs.solve(wrap(model), x, solver=solver, steps=steps).x.tolist() == clean.tolist()
        assert x.tolist() == [1, 1, 1]


def test_a_model_that_scales_t_in_place_does_not_spoil_the_next_solve():
    first, second = (
        fs.solve(lambda x, t: t.mul_(1000) + 0 * x, torch.zeros(1), steps=7).x for _ in "12"
    )
    assert first == second == pytest.approx(500, rel=0.05)


@pytest.mark.parametrize("solver", ["default", "euler"])
def test_half_precision_accumulates_in_float32(solver):
    def model(x, t):
        assert (x.dtype, t.dtype, t.shape) == (torch.bfloat16, torch.float32, ())
        return torch.ones_like(x)

    assert fs.solve(
        model, torch.ones(2, dtype=torch.bfloat16), solver=solver, steps=300
    ).x.tolist() == [2, 2]


@pytest.mark.parametrize("solver", ["default", "heun", "unipc"])
@pytest.mark.parametrize(
    "ode", [velocity, fs.FlowODE(velocity), fs.LinearODE(-np.eye(3), velocity)]
)
def test_nothing_is_read_back_from_the_device(ode, solver):
    assert fs.solve(ode, torch.ones(2, 3, device="meta"), solver=solver, steps=5).x.is_meta


@pytest.mark.parametrize("x", [np.ones((2, 3)), torch.ones(2, 3), jnp.ones((2, 3))])
@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (lambda x, t: x[:1], ValueError, r"\(1, 3\).*\(2, 3\)"),
        (lambda x, t: 1.0, ValueError, r"\(\).*\(2, 3\)"),
        (lambda x, t: (x,), TypeError, "tuple"),
        (lambda x, t: None, TypeError, "NoneType"),
        (lambda x, t: 1j * x, TypeError, "complex"),
    ],
)
def test_wrong_outputs(x, model, error, message):
    with pytest.raises(error, match=message):
        fs.solve(model, x, steps=2)


def test_t_is_a_float_off_torch():
    spy = Spy()
    fs.solve(spy, np.ones(2), solver="heun", steps=2)
    assert {type(t) for t in spy.times} == {float}


@pytest.mark.parametrize(
    "arguments",
    [{"steps": 200}, {"solver": "rk4", "steps": 20}, {"solver": "dopri5", "rtol": 1e-7}],
)
def test_gradients_reach_the_state_and_the_parameters(arguments):
    a, x = (torch.tensor(v, dtype=torch.float64, requires_grad=True) for v in (0.5, 1.0))
    fs.solve(lambda x, t: a * x, x, **arguments).x.backward()
    assert (a.grad, x.grad) == pytest.approx((1.6487213, 1.6487213), rel=1e-5)


def test_gradcheck_through_a_flow():
    x = torch.tensor([0.3, -1.0], dtype=torch.float64, requires_grad=True)
    ode = fs.FlowODE(lambda x, t: torch.sin(x + t), "vp", "v")
    assert torch.autograd.gradcheck(lambda x: fs.solve(ode, x, solver=fs.UniPC(3), steps=6).x, x)


def test_vmap_over_parameters():
    def end(a):
        return fs.solve(fs.FlowODE(lambda x, t: a * x), torch.ones(2), solver="unipc", steps=80).x

    rates = torch.tensor([0.5, -1.0])
    torch.testing.assert_close(torch.vmap(end)(rates)[:, 0], rates.exp(), atol=2e-3, rtol=0)


def test_jax_jit_grad_and_vmap():
    def end(a):
        return fs.solve(lambda x, t: a * x, jnp.ones(()), solver="rk4", steps=5).x

    assert jax.jit(jax.grad(end))(0.5) == pytest.approx(1.6487213, rel=1e-4)
    solve = jax.jit(jax.vmap(lambda x: fs.solve(flow(), x, steps=30).x))
    np.testing.assert_allclose(solve(jnp.ones((2, 3))), exact(), rtol=1e-3)
    with pytest.raises(fs.SolveError):
        fs.solve(lambda x, t: x * jnp.nan, jnp.ones(2), steps=2)


def test_a_model_may_return_a_tuple_of_numbers_but_no_list_with_gradients():
    end = fs.solve(lambda x, t: (x[1], -x[0]), [1.0, 0], rtol=1e-6).x
    assert end == pytest.approx([np.cos(1), -np.sin(1)], abs=1e-5)
    with pytest.raises(TypeError, match="stack them"):
        fs.solve(lambda x, t: [x[1], -x[0]], torch.ones(2, requires_grad=True), steps=2)
