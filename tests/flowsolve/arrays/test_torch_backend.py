"""What is particular to torch states: models that write to their input, and torch.func."""

import math

import pytest
import torch

import flowsolve as fs

SOLVES = [
    {"steps": 8},
    {"solver": "rk4", "steps": 8},
    {"solver": fs.StepSolver(lambda f, x, t, h: f(x, t) * h + x, order=1), "steps": 8},
    {"solver": "adams"},
    {"solver": "dopri5"},
]


@pytest.mark.parametrize("options", SOLVES)
@pytest.mark.parametrize(
    "overwrite",
    [lambda x: x.numpy().fill(0), lambda x: x.data.zero_(), torch.Tensor.zero_],
    ids=["numpy", "data", "in place"],
)
@pytest.mark.parametrize("make_ode", [lambda model: model, fs.FlowODE])
def test_a_model_may_begin_to_write_to_its_input_late(make_ode, overwrite, options):
    def model(x, t):
        if t > 0.4:
            overwrite(x)
        return -torch.ones_like(x)

    end = fs.solve(make_ode(model), torch.zeros(2), **options).x
    assert end.tolist() == pytest.approx([-1, -1], abs=1e-4)


@pytest.mark.parametrize("options", SOLVES)
def test_a_model_may_write_to_the_input_of_an_earlier_call(options):
    inputs = []

    def model(x, t):
        for earlier in inputs:
            earlier.data.zero_()
        inputs.append(x)
        return x.clone()

    expected = fs.solve(lambda x, t: x.clone(), torch.ones(2), **options).x
    assert fs.solve(model, torch.ones(2), **options).x.tolist() == expected.tolist()


def test_a_model_that_promises_not_to_write_gets_no_copy():
    def model(x, t):
        inputs.append(x)
        return -x

    inputs, nodes = [], []
    model.copies_state = True

    def euler(f, x, t, h):
        nodes.append(x)
        return x + h * f(x, t)

    fs.solve(model, torch.ones(2), solver=fs.StepSolver(euler, order=1), steps=2)
    assert [x.data_ptr() for x in inputs] == [x.data_ptr() for x in nodes]
