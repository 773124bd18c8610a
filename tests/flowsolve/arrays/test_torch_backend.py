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


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("solver", ["default", "rk4"])
@pytest.mark.parametrize(
    ("make_ode", "exact"),
    [
        (lambda a: fs.FlowODE(lambda x, t: a * x), torch.exp),
        (
            lambda a: fs.FlowODE(lambda x, t: a * (t - 0.5) if t > 0.5 else 0 * x),
            lambda a: 1 + a / 8,
        ),
        (lambda a: fs.LinearODE(0.0, a), lambda a: 1 + a),
    ],
    ids=["model", "late", "b"],
)
def test_vmap_over_something_other_than_the_state(make_ode, exact, solver):
    def end(a):
        return fs.solve(make_ode(a), torch.ones(()), solver=solver, steps=40).x

    values = torch.tensor([0.5, -1.0])
    torch.testing.assert_close(torch.vmap(end)(values), exact(values), atol=5e-3, rtol=0)


def test_vmap_over_A():
    def end(A):
        return fs.solve(fs.LinearODE(lambda t: A), torch.ones(1), solver="rk4", steps=10).x

    rates = torch.tensor([0.5, -1.0])
    torch.testing.assert_close(torch.vmap(end)(rates[:, None, None])[:, 0], rates.exp())


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.functionalize, torch.vmap])
def test_a_transform_leaves_nothing_in_the_cache(transform):
    plan = fs.make_plan(lambda x, t: x, solver="rk4", steps=10)
    start = torch.ones(1)

    def end(a):
        return fs.solve(lambda x, t: a * t * x, start, solver=plan).x.sum()

    transform(end)(torch.ones(1))
    assert end(2.0).item() == pytest.approx(math.e, rel=1e-4)
