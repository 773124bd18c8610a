import math

import numpy as np
import pytest
import torch

import flowsolve as fs
from tests.support.gaussian import LINEAR_BETAS, PREDICTIONS, SCHEDULES, exact, flow


@pytest.mark.parametrize("name", SCHEDULES)
def test_rates_and_inverse(name):
    schedule = SCHEDULES[name]
    for t in (0.0103, 0.4, 0.9876):
        slopes = (np.array(schedule.scales(t + 1e-7)) - schedule.scales(t - 1e-7)) / 2e-7
        np.testing.assert_allclose(schedule.rates(t), slopes, rtol=1e-5)
        assert schedule.time_at(schedule.log_snr(t)) == pytest.approx(t, abs=1e-12)
    assert schedule.scales(1.0) == (1, 0)
    assert [schedule.time_at(end) for end in (-np.inf, -60, 60, np.inf)] == pytest.approx(
        [0, 0, 1, 1]
    )


def test_a_table_passes_through_its_checkpoints_values():
    times = 1 - np.arange(1, 1001) / 1000
    np.testing.assert_allclose(
        SCHEDULES["table"].alpha(times) ** 2, np.cumprod(1 - LINEAR_BETAS), rtol=1e-10
    )
    assert SCHEDULES["zero-snr"].scales(0.0) == (0, 1)


@pytest.mark.parametrize("name", ["rf", "linear", "cosine", "table"])
def test_schedules_take_tensors(name):
    schedule = SCHEDULES[name]
    for t in (torch.tensor([0, 0.3, 1]), torch.tensor(0.3), np.array([[0.3, 0.9]])):
        expected = [schedule.scales(each) for each in t.reshape(-1).tolist()]
        found = [schedule.alpha(t).reshape(-1).tolist(), schedule.sigma(t).reshape(-1).tolist()]
        np.testing.assert_allclose(np.transpose(found), expected, atol=1e-6)


def test_a_table_is_smooth_enough_for_rk4():
    schedule = SCHEDULES["table"]
    end = fs.solve(flow(schedule, "noise"), 1.0, solver="rk4", steps=333, span=(0, 0.95)).x
    assert end == pytest.approx(exact(schedule, 0, 0.95), abs=1e-7)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("form", ["data", "noise"])
@pytest.mark.parametrize("name", ["rf", "table"])
def test_both_linear_forms_are_the_same_flow(name, form, prediction):
    schedule = SCHEDULES[name]
    ode, span = (
        flow(schedule, prediction).linear(form),
        (schedule.log_snr(0.2), schedule.log_snr(0.9)),
    )
    for solver in ("rk4", "etdrk4")[: 1 + (prediction == "noise")]:
        end = fs.solve(ode, 1.0, solver=solver, steps=40, span=span).x
        assert end == pytest.approx(exact(schedule, 0.2, 0.9), abs=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fs.Schedule(lambda t: 1 - t, lambda t: t), "use 1 - t"),
        (lambda: fs.Schedule(lambda t: math.nan, lambda t: 1 - t), "finite"),
        (lambda: fs.VP(betas=[0.1, 1.0, 0.2]), "only the last"),
        (lambda: fs.VP("cosin"), "linear, cosine"),
        (lambda: fs.FlowODE(abs, prediction="epsilon"), "velocity, data, noise"),
    ],
)
def test_bad_schedules(make, message):
    with pytest.raises(ValueError, match=message):
        make()
