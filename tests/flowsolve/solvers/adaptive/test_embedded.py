import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torchdiffeq import odeint

import flowsolve as fs
from tests.support.gaussian import SCHEDULES, Spy, exact, flow

METHODS = ["dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("x", [np.zeros(1), torch.zeros(1)])
def test_no_call_leaves_the_span(method, x):
    spy = Spy(lambda x, t: 0 * x + math.sqrt(1 - t))
    solution = fs.solve(spy, x, solver=method, rtol=1e-6)
    assert solution.x.item() == pytest.approx(2 / 3, abs=2e-3 if method == "fehlberg2" else 1e-4)
    assert solution.calls == len(spy.times)


@pytest.mark.parametrize("span", [(0, 1e-3), (1e-3, 0)])
def test_the_first_probe_stays_inside(span):
    spy = Spy(lambda x, t: 1e-3 * x)
    fs.solve(spy, 1.0, solver="dopri5", span=span)
    assert 0 <= min(spy.times) < max(spy.times) <= 1e-3


def test_a_batch_does_not_dilute_the_tolerance():
    def error(rows):
        x = np.zeros((rows, 1))
        x[0] = 1.5
        end = fs.solve(lambda x, t: 4 * x**2 * math.cos(8 * t), x, solver="dopri5").x
        return abs(end[0, 0] - 5.8143746)

    assert error(1000) == pytest.approx(error(1), rel=1e-3)
    assert error(1) < 5e-3


def test_the_budget():
    spy = Spy(lambda x, t: -1e6 * x)
    with pytest.raises(fs.SolveError, match="max_calls=50"):
        fs.solve(spy, 1.0, solver="dopri5", max_calls=50)
    assert len(spy.times) == 50


def test_the_models_own_assertion_is_not_swallowed():
    def model(x, t):
        raise AssertionError("mine")

    with pytest.raises(AssertionError, match="mine"):
        fs.solve(model, 1.0, solver="dopri5")


@pytest.mark.parametrize(
    ("name", "prediction"), [("rf", "noise"), ("rf", "data"), ("table", "noise")]
)
def test_singular_ends_in_float32(name, prediction):
    wanted = [1e-5, 0.5, 1 - 1e-5]
    ode = flow(SCHEDULES[name], prediction)
    solution = fs.solve(ode, torch.ones(2), solver="dopri5", save_at=wanted)
    assert solution.x.tolist() == pytest.approx([exact(SCHEDULES[name])] * 2, abs=3e-4)
    truth = [exact(SCHEDULES[name], 0, t) for t in wanted]
    assert solution.trajectory[:, 0].tolist() == pytest.approx(truth, abs=3e-4)


class Growth(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a = torch.nn.Parameter(torch.tensor(0.5, dtype=torch.float64))

    def forward(self, x, t):
        assert 0 <= t <= 1
        return self.a * x


@pytest.mark.parametrize("how", ["module", "listed", "linear"])
def test_the_adjoint(how):
    net, x = Growth(), torch.ones(1, dtype=torch.float64, requires_grad=True)
    ode = {"module": net, "listed": lambda x, t: net(x, t), "linear": fs.LinearODE(net.a)}[how]
    adjoint = net.parameters() if how == "listed" else True
    fs.solve(ode, x, solver="dopri5", rtol=1e-8, adjoint=adjoint).x.backward()
    assert (net.a.grad, x.grad) == pytest.approx((1.6487213, 1.6487213), rel=1e-6)


def test_the_adjoint_raises_rather_than_lose_a_closures_parameters():
    with pytest.raises(TypeError, match="list them"):
        fs.solve(lambda x, t: x, torch.ones(1), solver="dopri5", adjoint=True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("end", [2.0, -2.0])
def test_the_steps_are_those_of_torchdiffeq(method, end):
    def van_der_pol(x, t):
        return torch.stack([x[:, 1], 3 * (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0] + t], 1)

    x = torch.tensor([[1.0, 0.5]], dtype=torch.float64)
    tolerances = {"rtol": 1e-4, "atol": 1e-6}
    ours = fs.solve(van_der_pol, x, solver=method, span=(0, end), **tolerances)

    spy, span = Spy(van_der_pol), torch.tensor([0, end], dtype=torch.float64)
    options = {"method": method, "options": {"step_t": span[1:]}}
    theirs = odeint(lambda t, x: spy(x, t), x, span, **options, **tolerances)[-1]
    assert ours.calls == len(spy.times)
    torch.testing.assert_close(ours.x, theirs, rtol=1e-9, atol=0)


def test_dopri5_interpolates_as_torchdiffeq_does():
    x, times = torch.ones(1, dtype=torch.float64), torch.linspace(0, 3, 7, dtype=torch.float64)
    tolerances = {"rtol": 1e-3, "atol": 1e-6}
    options = {"solver": "dopri5", "span": (0, 3), "save_at": times}
    ours = fs.solve(lambda x, t: t.cos() * x, x, **options, **tolerances).trajectory
    theirs = odeint(
        lambda t, x: t.cos() * x, x, times, options={"step_t": times[-1:]}, **tolerances
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=0)


def test_a_jax_state_is_solved_and_has_a_gradient():
    def end(rate):
        return fs.solve(lambda x, t: rate * x, jnp.ones(1), solver="dopri5").x[0]

    assert jax.value_and_grad(end)(0.5) == pytest.approx((math.exp(0.5),) * 2, rel=1e-4)


def test_torch_is_not_needed():
    code = "import sys, flowsolve as fs; sys.modules['torch'] = None\n"
    code += "print(fs.solve(lambda x, t: x, 1.0, solver='dopri5').x)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert float(printed) == pytest.approx(math.e, rel=1e-4)


def test_a_model_may_reuse_its_output_buffer():
    buffer = np.empty(1)
    end = fs.solve(lambda x, t: np.negative(x, out=buffer), np.ones(1), solver="dopri5").x
    assert end == pytest.approx(1 / math.e, rel=1e-4)


def test_the_adjoint_finds_tensors_nested_in_kwargs():
    a = torch.tensor(0.5, requires_grad=True)
    options = {"solver": "dopri5", "adjoint": [], "kwargs": {"extra": {"rates": [a]}}}
    fs.solve(lambda x, t, extra: extra["rates"][0] * x, torch.ones(1), **options).x.backward()
    assert a.grad == pytest.approx(1.6487213, rel=1e-3)


def oscillator(x, t):
    return x[..., ::-1] * np.array([1, -1], x.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [1e-20, 1e-9, 1e-4, 1e9])
def test_the_default_atol_follows_the_state(size, dtype):
    end = fs.solve(oscillator, np.array([size, 0], dtype), solver="dopri5", span=(0, 20)).x
    assert end[0] / size == pytest.approx(math.cos(20), abs=2e-4)


def test_a_small_sample_is_solved_as_well_as_a_large_one():
    x, rates = np.array([[1.0, 0], [1e-9, 0]]), np.array([[0.01], [1]])
    end = fs.solve(lambda x, t: rates * oscillator(x, t), x, solver="dopri5", span=(0, 20)).x
    assert end[1, 0] * 1e9 == pytest.approx(math.cos(20), abs=2e-4)


@pytest.mark.parametrize("start", [0.0, 1e-30])
@pytest.mark.parametrize("size", [1e-9, 1])
@pytest.mark.parametrize("end", [20, -20])
def test_a_state_that_starts_from_nothing_takes_its_size_from_the_velocity(start, size, end):
    result = fs.solve(lambda x, t: size * math.sin(t), start, solver="dopri5", span=(end, 0)).x
    assert result / size == pytest.approx(math.cos(end) - 1, abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_the_default_tolerance_means_much_the_same_in_every_method(method):
    end = fs.solve(lambda x, t: math.sqrt(1 - t) * x, 1.0, solver=method).x
    assert end == pytest.approx(math.exp(2 / 3), rel=5e-4)


def test_a_failure_has_its_place():
    spy = Spy(lambda x, t: x * (math.nan if t > 0.6 else 1))
    with pytest.raises(fs.SolveError, match=r"at t = .*step \d+, after \d+ calls.*NaN") as caught:
        fs.solve(spy, 1.0, solver="dopri5")
    assert (caught.value.t, caught.value.calls) == (spy.times[-1], len(spy.times))
    assert 0 < float(str(caught.value).rpartition("t = ")[2]) < 0.6


def test_the_adjoint_costs_the_same_in_both_directions():
    def calls(sign):
        spy, x = Spy(lambda x, t: sign * torch.sin(3 * x)), torch.ones(1, requires_grad=True)
        span = (sign * 1.0, sign * 2.0)
        fs.solve(spy, x, solver="dopri5", span=span, adjoint=[]).x.backward()
        return len(spy.times)

    assert calls(-1) == calls(1)


@pytest.mark.parametrize("method", ["dopri5", "dopri8"])
@pytest.mark.parametrize("end", [10, -10])
def test_saved_states_meet_the_tolerance(method, end):
    times = np.linspace(0, end, 8)
    options = {"rtol": 1e-8, "atol": 1e-10, "span": (0, end), "save_at": times}
    saved = fs.solve(oscillator, np.array([1.0, 0]), solver=method, **options).trajectory
    np.testing.assert_allclose(saved[:, 0], np.cos(times), rtol=0, atol=3e-8)


@pytest.mark.parametrize("method", ["bosh3", "fehlberg2"])
def test_a_saved_state_is_as_good_as_a_node(method):
    options = {"solver": method, "rtol": 1e-7, "dense": True}
    solution = fs.solve(lambda x, t: -x, 1.0, **options)
    nodes = solution.times
    on, between = (
        abs(solution.at(t) - np.exp(-t)).max() for t in (nodes, nodes[1:] - np.diff(nodes) / 2)
    )
    assert between < 1.5 * on


def test_a_users_pair_whose_last_stage_is_not_at_the_end():
    """This is the pair of Cash and Karp."""
    pair = fs.EmbeddedRungeKutta(
        a=[
            [1 / 5],
            [3 / 40, 9 / 40],
            [3 / 10, -9 / 10, 6 / 5],
            [-11 / 54, 5 / 2, -70 / 27, 35 / 27],
            [1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096],
        ],
        b=[37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771],
        b_embedded=[2825 / 27648, 0, 18575 / 48384, 13525 / 55296, 277 / 14336, 1 / 4],
        c=[0, 1 / 5, 3 / 10, 3 / 5, 1, 7 / 8],
        order=5,
    )
    times = np.linspace(0, 10, 8)
    options = {"solver": pair, "rtol": 1e-8, "span": (0, 10), "save_at": times}
    solution = fs.solve(oscillator, np.array([1.0, 0]), **options)
    np.testing.assert_allclose(solution.trajectory[:, 0], np.cos(times), atol=3e-7)
    assert solution.calls < 800
    with pytest.raises(ValueError, match="n entries"):
        fs.EmbeddedRungeKutta(a=[[1]], b=[1], b_embedded=[1, 0], c=[0, 1], order=2)
