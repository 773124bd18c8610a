"""Times on torch: their gradients and their precision."""

import math

import numpy as np
import pytest
import torch

import flowsolve as fs

LATE = 1.7e9


def decay(x, t):
    return -x


@pytest.mark.parametrize("adjoint", [False, []])
@pytest.mark.parametrize("ends", [(0.2, 0.9), (0.9, 0.2), (0.5, 0.5)])
@pytest.mark.parametrize("as_span", [lambda span: span, tuple])
def test_gradients_reach_both_ends_of_the_span(adjoint, ends, as_span):
    span, truth = torch.tensor(ends, requires_grad=True), math.exp(ends[0] ** 2 - ends[1] ** 2)
    options = {"solver": "dopri5", "span": as_span(span), "adjoint": adjoint}
    fs.solve(lambda x, t: -2 * t * x, torch.ones(()), **options).x.backward()
    assert span.grad.tolist() == pytest.approx([2 * ends[0] * truth, -2 * ends[1] * truth], 1e-3)


def test_the_last_node_follows_the_end_and_a_second_derivative_raises():
    T = torch.tensor(0.5, requires_grad=True)
    x = torch.ones((), requires_grad=True)
    last = fs.solve(decay, x, solver="dopri5", span=(0, T), save_at="nodes").trajectory[-1]
    assert torch.autograd.grad(last, T, retain_graph=True)[0] == pytest.approx(-0.6065, abs=1e-4)
    (slope,) = torch.autograd.grad(last**2, T, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        slope.backward()


@pytest.mark.parametrize(
    "use",
    [
        lambda T: fs.solve(decay, torch.ones(1), steps=2, span=(0, T)),
        lambda T: fs.solve(decay, torch.ones(1), times=[0, T, 1]),
        lambda T: fs.solve(decay, torch.ones(1), steps=2, save_at=[T]),
        lambda T: fs.solve(decay, torch.ones(1), steps=2, grid=lambda *_: [0, T, 1]),
        lambda T: fs.solve(decay, 1.0, solver="dopri5", span=(0, T)),
        lambda T: fs.LinearODE(-1.0).propagate(torch.ones(1), T, 0),
        lambda T: fs.FlowODE(decay).velocity(torch.ones(1), T),
        lambda T: fs.Schedule(lambda t: T * t, lambda t: 1 - t),
    ],
)
def test_a_gradient_that_would_be_lost_raises(use):
    T = torch.tensor(0.5, requires_grad=True)
    with pytest.raises(ValueError, match="get a gradient"):
        use(T)
    with torch.no_grad():
        use(T)


@pytest.mark.parametrize("options", [{"steps": 200}, {"solver": "dopri5", "rtol": 1e-6}])
@pytest.mark.parametrize("x", [torch.zeros(1), np.zeros(1, np.float32)])
@pytest.mark.parametrize(("start", "length"), [(LATE, 10), (-LATE, -10), (LATE, -10), (1e6, 10)])
def test_times_far_from_zero(options, x, start, length):
    def model(x, t):
        return 0 * x + math.cos(t - start)

    solution = fs.solve(model, x, span=(start, start + length), **options)
    assert solution.x.dtype == x.dtype
    assert solution.x.item() == pytest.approx(math.sin(length), abs=2e-3)
    assert solution.times[[0, -1]].tolist() == [start, start + length]


@pytest.mark.parametrize("span", [(0, 1), (0.999, 1), (0, 1000), (100, 101)])
def test_ordinary_times_stay_float32(span):
    seen = set()
    fs.solve(lambda x, t: seen.add(t.dtype) or 0 * x, torch.ones(1), span=span, steps=20)
    assert seen == {torch.float32}
