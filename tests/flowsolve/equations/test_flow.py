"""`project=` against a data model that has the projection built in."""

import numpy as np
import pytest

import flowsolve as fs
from tests.support import gaussian

X = np.linspace(-3, 3, 7)
EULER_STEP = fs.StepSolver(lambda f, x, t, h: x + h * f(x, t), order=1)


def clip(data, t):
    return data.clip(-0.2 - t / 4, 0.3)


@pytest.mark.parametrize("solver", ["unipc", "midpoint", EULER_STEP])
@pytest.mark.parametrize("prediction", gaussian.PREDICTIONS)
@pytest.mark.parametrize("name", ["rf", "table"])
def test_it_is_the_model_that_predicts_the_projected_data(name, prediction, solver):
    schedule, options = gaussian.SCHEDULES[name], {"steps": 8, "span": (0.05, 1), "solver": solver}
    data, model = (gaussian.flow(schedule, kind).model for kind in ("data", prediction))
    truth = fs.FlowODE(lambda x, t: clip(data(x, t), t), schedule, "data")
    result = fs.solve(fs.FlowODE(model, schedule, prediction, project=clip), X, **options)
    np.testing.assert_allclose(result.x, fs.solve(truth, X, **options).x, atol=1e-9)


def test_the_stepper_and_the_callback_see_the_projection():
    ode, seen = fs.FlowODE(gaussian.velocity, project=lambda data, t: data.clip(-0.1, 0.1)), []
    stepper = fs.Stepper(ode, X, steps=6, callback=lambda step: seen.append(step.data))
    while not stepper.done:
        stepper.advance(gaussian.velocity(stepper.x, stepper.t))
    assert np.abs(seen).max() == pytest.approx(0.1)
    np.testing.assert_array_equal(stepper.solution.x, fs.solve(ode, X, steps=6).x)


@pytest.mark.parametrize("steps", [3, 10, 40])
@pytest.mark.parametrize("eta", [0, 1])
def test_what_is_projected_comes_out_exactly(steps, eta):
    def pin(data, t):
        return {"known": np.full(7, 0.25), "free": data["free"]}

    ode = fs.FlowODE(lambda x, t: {key: gaussian.velocity(x[key], t) for key in x}, project=pin)
    x = fs.solve(ode, {"known": X, "free": X}, steps=steps, eta=eta).x
    np.testing.assert_allclose(x["known"], 0.25, atol=1e-9)


def test_a_wrong_shape_is_named():
    with pytest.raises(ValueError, match="the project function returned shape"):
        fs.solve(fs.FlowODE(gaussian.velocity, project=lambda data, t: data[:1]), X, steps=2)
