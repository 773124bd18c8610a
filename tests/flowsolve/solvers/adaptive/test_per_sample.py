import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft

RATES = np.array([0.1, 3.0, 30.0])


def wave(x, t, rate):
    """x = x(0) + sin(rate t), for a state of shape (samples, 1)."""
    assert t.shape == rate.shape == x.shape[:1]
    cos = torch.cos if isinstance(x, torch.Tensor) else np.cos
    return (rate * cos(rate * t))[:, None]


@pytest.mark.parametrize("convert", [np.array, torch.tensor, jnp.array])
def test_each_sample_has_its_own_steps_and_span(convert):
    sizes, ends = [], np.array([2.0, -1.0, 1.0])

    def model(x, t, rate):
        sizes.append(len(x))
        return wave(x, t, rate)

    options = {"rtol": 1e-5, "kwargs": {"rate": convert(RATES)}, "per_sample": True}
    solution = fs.solve(model, convert(np.ones((3, 1))), span=(0, convert(ends)), **options)
    np.testing.assert_allclose(solution.x[:, 0], 1 + np.sin(RATES * ends), atol=1e-4)
    np.testing.assert_array_equal(solution.t, ends)
    assert (solution.calls, solution.sample_calls.sum()) == (len(sizes), sum(sizes))
    assert solution.sample_calls[0] < solution.calls / 5


def test_a_sample_is_solved_as_if_alone():
    x, options = np.array([[0.1], [2.0], [9.0]]), {"rtol": 1e-6, "breaks": [0.5]}
    together = fs.solve(lambda x, t: np.sin(x * x), x, per_sample=True, **options)
    for i in range(3):
        alone = fs.solve(lambda x, t: np.sin(x * x), x[i : i + 1], **options)
        np.testing.assert_array_equal(together.times[i, : len(alone.times)], alone.times)
        np.testing.assert_array_equal(together.x[i], alone.x[0])


def test_saved_states_dense_output_and_nesting():
    def f(x, t, rate):
        return {"wave": wave(x["wave"], t, rate), "decay": -x["decay"]}

    x = {"wave": torch.zeros(3, 1), "decay": torch.ones(3)}
    options = {"kwargs": {"rate": torch.tensor(RATES).float()}, "span": (0, [1, 0.2, 1])}
    solution = fs.solve(f, x, per_sample=True, save_at=[0.5], dense=True, **options)
    np.testing.assert_allclose(solution.at(0.1)["wave"][:, 0], np.sin(0.1 * RATES), atol=1e-4)
    saved = solution.trajectory["decay"][0]
    np.testing.assert_allclose(saved, np.exp([-0.5, math.nan, -0.5]), atol=1e-4)


def test_gradients_and_events():
    rate = torch.tensor([1.0, 4.0], dtype=torch.float64, requires_grad=True)
    options = {"kwargs": {"rate": rate}, "per_sample": True, "rtol": 1e-7}
    x = torch.ones(2, dtype=torch.float64)
    fs.solve(lambda x, t, rate: -rate * x, x, **options).x.sum().backward()
    torch.testing.assert_close(rate.grad, -(-rate.detach()).exp(), rtol=1e-4, atol=0)
    hit = fs.solve(lambda x, t, rate: -rate * x, x, event=lambda x, t: x - 0.5, **options)
    (gradient,) = torch.autograd.grad(hit.t.sum(), rate)
    torch.testing.assert_close(gradient, -math.log(2) / rate.detach() ** 2, rtol=1e-4, atol=0)


def test_a_guided_network():
    torch.manual_seed(0)
    net = ft.MLP(2, 16, 2, classes=3)
    for parameter in net.parameters():
        parameter.data.normal_(0, 0.2)
    ode = ft.wrap(net, prediction="data", guidance=2, uncond={"label": 3})
    x, options = torch.randn(3, 2), {"kwargs": {"label": torch.arange(3)}, "span": (0, 0.9)}
    each, shared = (fs.solve(ode, x, rtol=1e-5, per_sample=how, **options) for how in (True, False))
    torch.testing.assert_close(each.x, shared.x, rtol=0, atol=1e-3)
    timed = ft.wrap(net, guidance=2, uncond={"label": 3}, interval=(0.2, 0.6))
    with pytest.raises(ValueError, match="depends on the time"):
        fs.solve(timed, x, per_sample=True, **options)


def test_named_conditions_leave_a_table_whole():
    def f(x, t, rate, table):
        return wave(x, t, rate) * table.sum()

    kwargs = {"rate": RATES, "table": np.full(3, 1 / 3)}
    end = fs.solve(f, np.zeros((3, 1)), kwargs=kwargs, per_sample=["rate"]).x
    np.testing.assert_allclose(end[:, 0], np.sin(RATES), atol=1e-3)


def test_errors_name_the_sample_or_the_fix():
    with pytest.raises(fs.SolveError, match=r"at t = 0\.5.*sample 1.*blows up"):
        fs.solve(lambda x, t: x * x, np.array([0.1, 2.0]), per_sample=True)
    with pytest.raises(ValueError, match="kwargs="):
        fs.solve(lambda x, t: -RATES * x, np.ones(3), per_sample=True)
    with pytest.raises(ValueError, match="one time, or 3"):
        fs.solve(lambda x, t: -x, np.ones(3), per_sample=True, span=(0, [1, 2]))
    with pytest.raises(ValueError, match="one value"):
        fs.solve(lambda x, t: -x, np.ones(3), per_sample=True, event=lambda x, t: x - RATES)
    with pytest.raises(ValueError, match="first axis"):
        fs.solve(lambda x, t: -x, 1.0, per_sample=True)


@pytest.mark.parametrize(
    ("f", "kwargs"),
    [
        (lambda x, t, p: -p[0] * x * x, {"p": (1.0, 5.0, 7.0)}),
        (lambda x, t, table: -table.sum() * x, {"table": RATES}),
        (lambda x, t: x.mean(0) - x, {}),
    ],
)
def test_a_model_that_mixes_the_samples_is_refused(f, kwargs):
    with pytest.raises(ValueError, match="rest of the batch"):
        fs.solve(f, np.outer(RATES, np.ones(3)), kwargs=kwargs, per_sample=True)


def test_a_time_that_a_sample_does_not_reach_is_nan():
    options = {"span": torch.tensor([[0, 0], [0.7, 1]]), "save_at": [0.7], "dense": True}
    solution = fs.solve(lambda x, t: -x, torch.ones(2), per_sample=True, **options)
    np.testing.assert_allclose(solution.trajectory[0], math.exp(-0.7), atol=1e-5)
    np.testing.assert_allclose(solution.at(0.9), np.exp([math.nan, -0.9]), atol=1e-5)
    with pytest.raises(ValueError, match="outside"):
        solution.at(1.1)


@pytest.mark.parametrize("xp", [torch, jnp])
def test_a_span_far_from_zero(xp):
    starts = np.array([0, 1.7e9])
    options = {"span": (starts, starts + 10), "kwargs": {"start": starts}, "per_sample": True}
    end = fs.solve(lambda x, t, start: np.cos(np.asarray(t) - start), xp.ones(2), **options).x
    np.testing.assert_allclose(end, 1 + math.sin(10), atol=1e-3)


def test_a_stiff_linear_part_costs_no_steps():
    ode = fs.LinearODE(np.array([[-1e5, 1], [0, -1]]), lambda x, t: 0 * x + t[:, None])
    ends = np.array([1.0, 2.0])
    solution = fs.solve(ode, np.ones((2, 2)), span=(0, ends), per_sample=True, save_at=[ends / 2])
    np.testing.assert_allclose(solution.x[:, 1], ends - 1 + 2 * np.exp(-ends), atol=1e-5)
    np.testing.assert_allclose(
        solution.trajectory[0, :, 1], ends / 2 - 1 + 2 * np.exp(-ends / 2), atol=1e-5
    )
    assert solution.calls < 50
