"""A network of two times is sampled at any number of steps."""

import numpy as np
import pytest
import torch

import flowsolve as fs

DATA_STD = 0.5


def std(t, schedule=fs.RF()):  # noqa: B008
    return (schedule.alpha(t) ** 2 * DATA_STD**2 + schedule.sigma(t) ** 2) ** 0.5


def mean_velocity(x, t, t_next):
    """The exact flow map of Gaussian data, along which x / std is constant."""
    return x * (std(t_next) / std(t) - 1) / (t_next - t)


def never_called(*arguments):
    raise AssertionError("the model was called")


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor])
@pytest.mark.parametrize("grid", [{"steps": 1}, {"steps": 5}, {"times": [0, 0.1, 0.75, 1]}])
def test_an_exact_map_is_exact_at_any_number_of_steps(convert, grid):
    x = convert(np.array([1.0, -2.0]))
    solution = fs.solve(fs.FlowMap(mean_velocity), x, save_at="nodes", **grid)
    assert solution.calls == len(solution.times) - 1
    np.testing.assert_allclose(solution.trajectory, np.outer(std(solution.times), x))


def test_it_runs_backwards():
    assert fs.solve(fs.FlowMap(mean_velocity), DATA_STD, steps=2, span=(1, 0)).x == pytest.approx(1)


def test_a_consistency_trajectory_model_predicts_data():
    vp = fs.VP()

    def data(x, t, t_next):
        kept = vp.sigma(t_next) / vp.sigma(t)
        landing = x * std(t_next, vp) / std(t, vp)
        return (landing - kept * x) / (vp.alpha(t_next) - kept * vp.alpha(t))

    x = fs.solve(fs.FlowMap(data, vp, "data"), float(std(0.0, vp)), steps=3).x
    assert x == pytest.approx(DATA_STD)


def test_the_model_gets_both_times_and_its_conditions():
    seen = []

    def model(x, t, t_next, label):
        seen.append((t.item(), t_next.item(), label))
        t_next *= 1000
        return x

    for _ in range(2):
        fs.solve(fs.FlowMap(model), torch.ones(2), steps=2, kwargs={"label": 7})
    assert seen == [(0, 0.5, 7), (0.5, 1, 7)] * 2


def test_its_velocity_is_that_of_a_step_of_length_zero():
    assert fs.FlowMap(lambda x, t, t_next: x + t + 10 * t_next).velocity(1.0, 0.5) == 6.5


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "heun", "steps": 2},
        {"solver": "unipc", "steps": 2},
        {"solver": fs.make_plan(never_called, steps=2)},
        {"rtol": 1e-3},
    ],
)
def test_a_solver_for_one_time_raises(options):
    with pytest.raises(ValueError, match=r"FlowMap.*one time"):
        fs.solve(fs.FlowMap(never_called), 1.0, **options)


def test_a_stepper_tells_where_each_step_ends():
    stepper = fs.Stepper(fs.FlowMap(never_called), 1.0, steps=3)
    while not stepper.done:
        stepper.advance(mean_velocity(stepper.x, stepper.t, stepper.t_next))
    assert stepper.solution.x == pytest.approx(DATA_STD)

    with pytest.raises(ValueError, match="one time"):
        fs.Stepper(fs.FlowMap(never_called), 1.0, solver="heun", steps=3)
    with pytest.raises(ValueError, match="for a FlowMap"):
        _ = fs.Stepper(never_called, 1.0, solver="heun", steps=3).t_next


def test_it_takes_its_own_plan():
    ode = fs.FlowMap(mean_velocity)
    plan = fs.make_plan(ode, steps=3, grid="shifted")
    assert fs.solve(ode, 1.0, solver=plan).x == pytest.approx(DATA_STD)


def test_it_compiles_as_one_graph():
    ode = fs.FlowMap(mean_velocity)
    plan = fs.make_plan(ode, steps=2)
    solve = torch.compile(
        lambda x: fs.solve(ode, x, solver=plan).x, fullgraph=True, backend="eager"
    )
    torch.testing.assert_close(solve(torch.ones(2)), torch.full((2,), DATA_STD))
