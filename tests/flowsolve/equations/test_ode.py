"""The three stages of a model call: call, project and convert."""

import pytest

import flowsolve as fs
from flowsolve.arrays.dispatch import backend_for
from flowsolve.equations.coordinates import DATA, NOISE
from flowsolve.equations.ode import BoundODE


def test_an_output_is_projected_and_then_converted():
    # On a rectified flow, x = 1 at t = 1/2 with the data clipped to 3 means that the noise is -1.
    ode = fs.FlowODE(lambda x, t, data: data, prediction="data", project=lambda d, t: min(d, 3.0))
    seen = []
    bound = BoundODE(ode, backend_for(1.0), {"data": 5.0}, on_data=seen.append)
    assert bound.call_model(1.0, 0.5) == 5

    output = bound.output(1.0, 0.5)
    assert seen == [3]
    converted = [bound.convert(1.0, 0.5, output, form) for form in (DATA, NOISE, "velocity")]
    assert converted == pytest.approx([3, -1, 4])
    assert bound.convert(1.0, 1.0, output, NOISE) is None


def test_only_the_velocity_includes_the_linear_term():
    bound = BoundODE(fs.LinearODE(-2.0, b=1.0), backend_for(3.0), {})
    output = bound.output(3.0, 0.0)
    assert bound.convert(3.0, 0.0, output, "forcing") == 1
    assert bound.convert(3.0, 0.0, output, "velocity") == -5
