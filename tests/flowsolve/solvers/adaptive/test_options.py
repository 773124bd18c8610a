"""What every adaptive solver can do."""

import math

import numpy as np
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.support.gaussian import Spy

every_kind = pytest.mark.parametrize("solver", ["adams", "dopri5", "dopri8", "radau", "lsoda"])
PULSED = math.exp(-2) + 20 * (math.exp(-0.95) - math.exp(-1))


def pulse(x, t):
    return -x + 20.0 * (1 < t < 1.05)


def ball(x, t, gravity=9.81):
    return (x[1], -gravity + 0 * x[0])


def oscillator(x, t):
    return np.array([x[1], -x[0]])


@every_kind
@pytest.mark.parametrize("x", [1.0, torch.ones(1)])
def test_breaks_find_a_pulse_in_both_directions(solver, x):
    options = {"solver": solver, "breaks": [1.05, 7, 1.0]}
    solution = fs.solve(pulse, x, span=(0, 2), **options)
    assert float(solution.x) == pytest.approx(PULSED, abs=3e-5)
    assert {1.0, 1.05} < set(solution.times)
    assert solution.calls < 200
    assert float(fs.solve(pulse, solution.x, span=(2, 0), **options).x) == pytest.approx(
        1, abs=3e-4
    )


@every_kind
def test_max_step_finds_a_pulse_and_first_step_is_taken(solver):
    solution = fs.solve(pulse, 1.0, solver=solver, span=(0, 2), max_step=0.04, first_step=1e-4)
    assert solution.x == pytest.approx(PULSED, abs=1e-3)
    assert np.diff(solution.times).max() <= 0.04 * (1 + 1e-12)
    assert solution.times[1] == pytest.approx(1e-4)


@pytest.mark.parametrize("solver", ["adams", "dopri5", "radau"])
@pytest.mark.parametrize("as_state", [np.array, lambda pair: {"slow": pair[0], "fast": pair[1]}])
def test_an_atol_for_each_component(solver, as_state):
    def run(atol):
        def f(x, t):
            return as_state([0.0, 1e-8 * math.cos(30 * t)])

        end = fs.solve(f, as_state([1.0, 0.0]), solver=solver, atol=as_state(atol)).x
        return (end["fast"] if isinstance(end, dict) else end[1]) * 30e8 - math.sin(30)

    assert abs(run([1e-3, 1e-14])) < 1e-3 < abs(run([1e-14, 1e-3]))


@every_kind
@pytest.mark.parametrize("end", [6, -6])
def test_dense_output(solver, end):
    solution = fs.solve(oscillator, [1.0, 0], solver=solver, rtol=1e-8, span=(0, end), dense=True)
    times = np.linspace(0, end, 12)
    np.testing.assert_allclose(solution.at(times)[:, 0], np.cos(times), atol=2e-6)
    np.testing.assert_array_equal(solution.at(end), solution.x)
    with pytest.raises(ValueError, match="outside"):
        solution.at(-end)


@every_kind
def test_a_ball_bounces_from_event_to_event(solver):
    x, t, fall = (1.0, np.zeros(())), 0.0, math.sqrt(2 / 9.81)
    for bounce in range(3):
        hit = fs.solve(ball, x, solver=solver, span=(t, 9), rtol=1e-8, event=lambda x, t: x[0])
        x, t = (hit.x[0], np.array(-hit.x[1])), hit.t
        assert (t, x[0]) == pytest.approx(((2 * bounce + 1) * fall, 0), abs=1e-5)


def test_the_first_of_several_events_stops_the_solve():
    options = {"rtol": 1e-8, "span": (0, 9), "save_at": [0.5, 3]}
    hit = fs.solve(oscillator, [1.0, 0], event=lambda x, t: x - [0, -0.5], **options)
    assert hit.t == pytest.approx(math.pi / 6)
    np.testing.assert_allclose(hit.trajectory[:, 0], [math.cos(0.5), math.nan], atol=1e-7)
    assert fs.solve(oscillator, [1.0, 0], event=lambda x, t: x - 2, **options).t == 9


@pytest.mark.parametrize("solver", ["adams", "dopri5"])
@pytest.mark.parametrize("adjoint", [None, []])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_events_time_has_a_gradient(solver, adjoint, dtype):
    leaves = [torch.tensor(v, dtype=dtype, requires_grad=True) for v in (3.0, 9.0, 1.0, 0.25)]
    height, gravity, floor, start = leaves
    hit = fs.solve(
        ball,
        (height, 0 * height),
        solver=solver,
        span=(start, 5),
        kwargs={"gravity": gravity},
        event=lambda x, t: x[0] - floor,
        adjoint=adjoint,
    )
    fall = (2 * (height - floor) / gravity).sqrt()
    ours, truth = hit.t + 0.3 * hit.x[1], start + fall - 0.3 * gravity * fall
    gradients = [torch.stack(torch.autograd.grad(y, leaves)) for y in (ours, truth)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("solver", ["adams", "dopri5", "radau"])
def test_the_adjoint_serves_saved_states_and_breaks(solver):
    push = torch.tensor(20.0, dtype=torch.float64, requires_grad=True)
    x = torch.ones(1, dtype=torch.float64, requires_grad=True)
    options = {"span": (0, 2), "breaks": [1, 1.05], "save_at": [2, 0, 0.5], "adjoint": [push]}
    path = fs.solve(lambda x, t: -x + push * (1 < t < 1.05), x, solver=solver, **options).trajectory
    path.sum().backward()
    assert x.grad.item() == pytest.approx(1 + math.exp(-0.5) + math.exp(-2), rel=1e-4)
    assert push.grad.item() == pytest.approx(math.exp(-0.95) - math.exp(-1), rel=1e-3)


@pytest.mark.parametrize("solver", ["adams", "dopri5"])
@pytest.mark.parametrize("how", ["wrapped", "output", "autocast"])
def test_the_default_tolerance_follows_half_precision(solver, how):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16))
    x = torch.randn(4, 16)

    class Velocity(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, t):
            output = 4 * self.net(x.to(net[0].weight.dtype))
            return output - x / 3 if how == "autocast" else output

    with torch.no_grad():
        precise = fs.solve(Velocity(), x, solver=solver)
        half = Velocity() if how == "autocast" else Velocity().bfloat16()
        model = ft.wrap(half) if how == "wrapped" else half
        with torch.autocast("cpu", enabled=how == "autocast"):
            rough = fs.solve(model, x, solver=solver)
    assert rough.calls <= precise.calls
    assert (rough.x - precise.x).square().mean().sqrt() < 0.02


@pytest.mark.parametrize("solver", ["adams", "dopri5", "bosh3"])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_hidden_half_precision_is_solved_or_the_error_names_rtol(solver, half):
    def model(x, t):
        return (torch.cos(3 * t) * x.to(half)).float()

    x = torch.linspace(0.5, 2, 32).reshape(2, 16)
    truth = x * math.exp(math.sin(3) / 3)
    tight = fs.solve(model, x, solver=solver)
    torch.testing.assert_close(tight.x, truth, rtol=5e-3, atol=0)

    with pytest.raises(fs.SolveError, match="rtol=2e-3"):
        fs.solve(model, x, solver=solver, max_calls=tight.calls - 1)
    loose = fs.solve(model, x, solver=solver, rtol=2e-3, max_calls=tight.calls - 1)
    torch.testing.assert_close(loose.x, truth, rtol=2e-2, atol=0)


def test_the_default_tolerance_does_not_depend_on_the_bits_of_an_output():
    def model(x, t):
        return torch.sin(3 * x).bfloat16().float()

    x = torch.linspace(0.5, 2, 32).reshape(2, 16)
    assert torch.equal(fs.solve(model, x, solver="adams").x, fs.solve(model, x, rtol=1e-5).x)


def test_round_numbers_are_not_taken_for_half_precision():
    k = np.arange(1, 21) / 4
    end = fs.solve(lambda x, t: k * np.cos(k * t), np.ones(20), solver="adams").x
    np.testing.assert_allclose(end, 1 + np.sin(k), atol=2e-5)


@pytest.mark.parametrize("solver", ["bdf", "radau", "lsoda"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_robertson(solver, dtype):
    def f(y, t):
        slow, fast = 0.04 * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return np.array([-slow, slow - fast, fast], dtype)

    solution = fs.solve(f, np.array([1, 0, 0], dtype), solver=solver, span=(0, 40))
    np.testing.assert_allclose(solution.x, [0.7158271, 9.185535e-6, 0.2841637], rtol=1e-3)
    assert solution.calls < 600


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("solver", ["adams", "dopri5", "bdf", "lsoda"])
@pytest.mark.parametrize(
    ("f", "time", "cause"),
    [
        (lambda x, t: 2 * x * x, 0.5, "blows up"),
        (lambda x, t: x * (math.nan if t > 0.6 else 1), 0.6, "NaN"),
        (lambda x, t: x * math.inf, 0, "NaN or infinity"),
    ],
)
def test_a_solve_that_cannot_go_on_ends_soon(solver, f, time, cause):
    spy = Spy(f)
    with pytest.raises(fs.SolveError, match=f"at t = .*{cause}") as caught:
        fs.solve(spy, np.ones(1), solver=solver)
    assert time - 1e-3 <= caught.value.t <= time + (0.4 if cause == "NaN" else 1e-3)
    assert caught.value.calls == len(spy.times) < 3000


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"atol": [1e-3] * 3}, ValueError, "broadcast"),
        ({"atol": [1e-3, 0]}, ValueError, "positive"),
        ({"max_step": 0}, ValueError, "max_step"),
        ({"max_step": 1e-7}, ValueError, "more than max_calls"),
        ({"first_step": -1}, ValueError, "first_step"),
        ({"breaks": 0.5}, TypeError, "breaks"),
        ({"event": 1}, TypeError, "function"),
        ({"event": lambda x, t: x > 0}, TypeError, "changes its sign"),
        ({"rtol": 1e-3, "steps": 4}, ValueError, "adaptive"),
        ({"rtoll": 1e-3}, TypeError, "choose from"),
        ({"per_sample": True, "solver": "dopri5"}, ValueError, "adams"),
        ({"dense": True, "adjoint": []}, ValueError, "save_at"),
        ({"solver": "bdf"}, ValueError, "no gradient"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fs.solve(lambda x, t: -x, torch.ones(2, requires_grad=True), **options)


def test_at_needs_dense():
    with pytest.raises(ValueError, match="dense=True"):
        fs.solve(lambda x, t: -x, 1.0, steps=2).at(0.5)


def test_a_failed_adjoint_solve_leaves_autograd_on():
    with pytest.raises(ZeroDivisionError) as caught:
        fs.solve(lambda x, t: 1 / 0, torch.ones(1), adjoint=[])
    assert caught.tb
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("options", [{"rtol": 1e-5}, {"solver": "dopri5"}, {"per_sample": True}])
def test_the_predicted_data_is_projected(options):
    ode = fs.FlowODE(lambda x, t: 0 * x + 3, prediction="data", project=lambda x, t: x.clamp(max=1))
    end = fs.solve(ode, torch.zeros(2, 1), span=(0, 0.5), **options).x
    assert end.flatten().tolist() == pytest.approx([0.5, 0.5], abs=1e-4)


@pytest.mark.parametrize("solver", ["adams", "dopri5"])
def test_a_state_at_rest_has_the_right_gradient(solver):
    x, weight = torch.zeros(1, requires_grad=True), torch.zeros((), requires_grad=True)
    fs.solve(lambda x, t: -torch.sin(x), x, span=(0, 10), solver=solver).x.backward()
    assert x.grad.item() == pytest.approx(math.exp(-10), rel=0.01)
    options = {"span": (3, 0), "solver": solver}
    fs.solve(lambda x, t: weight * torch.cos(9 * t) * x, torch.ones(1), **options).x.backward()
    assert weight.grad.item() == pytest.approx(-math.sin(27) / 9, rel=0.01)


def test_a_state_that_leaves_its_rest_takes_long_steps():
    weight = torch.ones((), requires_grad=True)
    assert fs.solve(lambda x, t: weight * t + 0 * x, torch.ones(1), rtol=1e-5).calls < 25


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("solver", ["adams", "dopri5", "bdf", "radau", "lsoda"])
def test_a_step_that_leaves_the_models_domain_is_shortened(solver):
    options = {"span": (0, 5), "event": lambda x, t: x - 1e-4, "solver": solver}
    drained = fs.solve(lambda x, t: -np.sqrt(x), np.ones(1), **options)
    assert drained.t == pytest.approx(1.98, abs=1e-3)


@pytest.mark.parametrize("solver", ["adams", "dopri8"])
def test_a_tight_rtol_is_met_as_far_as_the_dtype_allows(solver):
    for dtype, error in ((np.float64, 1e-11), (np.float32, 1e-5)):
        x, options = np.array([1, 0], dtype), {"span": (0, 10), "rtol": 1e-12, "solver": solver}
        solution = fs.solve(oscillator, x, max_calls=3000, **options)
        assert solution.x[0] == pytest.approx(math.cos(10), abs=error)


@pytest.mark.parametrize("solver", ["adams", "dopri8"])
def test_dense_output_outlives_changes_to_the_model_and_the_result(solver):
    rate = [-1.0]
    solution = fs.solve(lambda x, t: rate[0] * x, np.ones(1), solver=solver, dense=True)
    rate[0] = solution.x[0] = 5
    times = np.linspace(0, 1, 9)
    np.testing.assert_allclose(solution.at(times)[:, 0], np.exp(-times), atol=1e-5)


def test_round_constants_are_not_taken_for_half_precision():
    k, x = np.arange(1, 21) / 4, (np.ones(20), np.ones(2))
    end = fs.solve(lambda x, t: (k, x[1] * math.cos(t)), x, span=(0, 10), solver="adams").x
    np.testing.assert_allclose(end[1], math.exp(math.sin(10)), atol=2e-5)


def test_fehlberg2_stays_cautious_in_half_precision():
    options = {"span": (0, 6), "solver": "fehlberg2"}
    end = fs.solve(lambda x, t: (x * torch.cos(t)).bfloat16(), torch.ones(1), **options).x
    assert end.item() == pytest.approx(math.exp(math.sin(6)), abs=0.01)


def test_a_span_that_starts_on_a_break_has_the_gradient_from_inside():
    start = torch.ones((), requires_grad=True)
    fs.solve(
        lambda x, t: 0 * x + 1 + (t > 1), torch.ones(1), span=(start, 2), breaks=[1]
    ).x.backward()
    assert start.grad == -2


def test_a_second_derivative_of_a_time_is_right_or_refused():
    def end(T, rate=1.0):
        return fs.solve(lambda x, t: -rate * x, torch.ones(()), span=(0, T), rtol=1e-5).x

    T, rate = (torch.tensor(value, requires_grad=True) for value in (0.5, 2.0))
    hit = fs.solve(lambda x, t: -rate * x, torch.ones(1), event=lambda x, t: x - 0.5)
    (slope,) = torch.autograd.grad(hit.t, rate, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        slope.backward()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.func.jacfwd(torch.func.jacfwd(end))(T.detach())
    assert torch.func.grad(lambda T: end(T) ** 2)(T.detach()) == pytest.approx(
        -2 / math.e, rel=1e-3
    )
    (slope,) = torch.autograd.grad(end(T, rate / 4), T, create_graph=True)
    mixed = torch.autograd.grad(slope, rate)[0].item()
    assert mixed == pytest.approx(-0.75 * math.exp(-0.25) / 4, rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"solver": "lsoda"}, {"per_sample": True}])
def test_an_error_holds_what_was_solved(options):
    with pytest.raises(fs.SolveError) as caught:
        fs.solve(lambda x, t: 2 * x * x, np.ones(1), save_at=[0.25, 0.75], **options)
    solution = caught.value.solution
    assert solution.t == pytest.approx(0.5, abs=1e-3)
    assert solution.x > 1e6
    np.testing.assert_allclose(solution.trajectory[:, 0], [2, math.nan], rtol=1e-3)


def test_an_error_on_a_grid_holds_what_was_solved():
    with pytest.raises(fs.SolveError) as caught:
        fs.solve(lambda x, t: math.nan if t >= 0.5 else 1.0, 0.0, solver="euler", steps=4)
    assert (caught.value.solution.x, caught.value.solution.t) == (0.5, 0.5)


def test_an_empty_state_has_a_saved_state_for_each_node():
    solution = fs.solve(lambda x, t: x, np.zeros(0), save_at="nodes")
    assert solution.trajectory.shape == (len(solution.times), 0)
