"""Events that a solver's own steps would pass over."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import brentq

import flowsolve as fs


@pytest.mark.parametrize("solver", ["adams", "dopri5", "dopri8", "radau", "lsoda"])
def test_a_ball_grazes_a_ceiling(solver):
    def ball(x, t):
        return np.array([x[1], -10])

    hit = fs.solve(ball, [0, 10.0], span=(0, 5), solver=solver, event=lambda x, t: x[0] - 4.9995)
    assert hit.t == pytest.approx(0.99, abs=1e-3)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("power", [1, 2])
def test_a_straight_path_meets_a_small_obstacle(sign, power):
    for place in np.random.default_rng(0).uniform(0.1, 19, 20):

        def gap(x, t, place=place):
            return np.hypot(x - sign * place, 0.003) ** power - 0.005**power

        hit = fs.solve(lambda x, t: 1.0, 0.0, span=(0, sign * 20), event=gap)
        assert hit.t == pytest.approx(sign * (place - 0.004))


def test_a_step_of_many_turns():
    ode = fs.LinearODE(np.array([[0.01, 1], [-1, 0.01]]))
    hit = fs.solve(ode, [1.0, 0], span=(0, 200), event=lambda x, t: x[0] - 1.99)
    first = brentq(lambda t: math.exp(t / 100) * math.cos(t) - 1.99, 68, 22 * math.pi)
    assert hit.t == pytest.approx(first)


@pytest.mark.parametrize(
    "g", [lambda x, t: (t - 0.4) ** 2 + 1e-300, lambda x, t: 1 + 9 * (t > 0.4), lambda x, t: 0.0]
)
def test_a_touch_or_a_jump_is_no_event_and_is_soon_passed(g):
    times = []
    assert fs.solve(lambda x, t: -x, 1.0, event=lambda x, t: times.append(t) or g(x, t)).t == 1
    assert len(times) < 400


def test_a_start_within_round_off_of_the_event_does_not_count():
    x = np.nextafter(np.float32([1000]), 0)
    hit = fs.solve(lambda x, t: 0 * x + math.cos(t), x, span=(0, 4), event=lambda x, t: x - 1000)
    assert hit.t == pytest.approx(math.pi, abs=0.05)


def test_a_tuple_of_events_has_a_gradient():
    x = torch.tensor([3.0, 2.0], requires_grad=True)
    fs.solve(lambda x, t: -x, x, event=lambda x, t: (x[0] - 0.1, x[1] - 1, 5.0)).t.backward()
    assert x.grad.tolist() == pytest.approx([0, 0.5], abs=1e-3)
    with pytest.raises(TypeError, match="changes its sign"):
        fs.solve(lambda x, t: -x, [1.0], event=lambda x, t: [x[0] > 0.5])


def test_a_time_after_the_event_leaves_the_gradient_finite():
    rate = torch.tensor(2.0, requires_grad=True)
    options = {"event": lambda x, t: x - 0.5, "save_at": [0.1, 0.9]}
    fs.solve(lambda x, t: -rate * x, torch.ones(1), **options).trajectory.nansum().backward()
    assert rate.grad.item() == pytest.approx(-0.1 * math.exp(-0.2), rel=1e-3)


@pytest.mark.parametrize("solver", ["adams", "dopri5", "lsoda"])
@pytest.mark.parametrize("sign", [1, -1])
def test_several_events_with_directions_and_a_count(solver, sign):
    events = [
        fs.Event(lambda x, t: x[0], direction=-1, terminal=False),
        fs.Event(lambda x, t: x[0] - 0.5, direction=1, terminal=2),
    ]
    options = {"span": (0, 50 * sign), "solver": solver, "rtol": 1e-7, "event": events}
    solution = fs.solve(lambda x, t: (x[1], -x[0]), [1.0, 0], **options)
    assert [event.index for event in solution.events] == [0, 1, 0, 1]
    times = sign * np.pi * np.array([1 / 2, 5 / 3, 5 / 2, 11 / 3])
    assert [event.t for event in solution.events] == pytest.approx(times, abs=1e-4)
    assert [event.x[0] for event in solution.events] == pytest.approx([0, 0.5, 0, 0.5], abs=1e-9)
    assert solution.t == solution.events[-1].t


@pytest.mark.parametrize("per_sample", [False, True])
def test_an_event_that_does_not_stop_the_solve_has_a_gradient(per_sample):
    rate = torch.tensor([2.0, 4.0], requires_grad=True)
    options = {"kwargs": {"rate": rate}, "per_sample": per_sample}
    halving = fs.Event(lambda x, t: x - 0.5, terminal=False)
    solution = fs.solve(lambda x, t, rate: -rate * x, torch.ones(2), event=halving, **options)
    sum(event.t for event in solution.events).backward()
    assert rate.grad.tolist() == pytest.approx([-math.log(2) / 4, -math.log(2) / 16], rel=1e-3)
    assert [event.sample for event in solution.events] == ([0, 1] if per_sample else [None] * 2)


@pytest.mark.parametrize("solver", ["adams", "dopri5", "lsoda"])
@pytest.mark.parametrize("rate", [1e-9, 1.0, 1e6, -1.0])
def test_an_infinite_span_ends_at_its_event(solver, rate):
    span = (0, math.copysign(math.inf, rate))
    options = {"span": span, "solver": solver, "event": lambda x, t: x - 0.5}
    solution = fs.solve(lambda x, t: rate * (1 - x), 0.0, **options)
    assert solution.t * rate == pytest.approx(math.log(2), rel=1e-3)


def test_an_infinite_span_follows_a_forcing_that_starts_from_rest():
    solution = fs.solve(
        lambda x, t: math.sin(t - 5), 0.0, span=(5, math.inf), event=lambda x, t: x - 1
    )
    assert solution.t == pytest.approx(5 + math.pi / 2, rel=1e-5)


def test_an_infinite_span_needs_a_terminal_event():
    with pytest.raises(ValueError, match="terminal event"):
        fs.solve(lambda x, t: -x, 1.0, span=(0, math.inf))
