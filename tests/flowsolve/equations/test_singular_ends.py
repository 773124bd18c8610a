import itertools
import math

import numpy as np
import pytest
import torch

import flowsolve as fs
from tests.support.gaussian import PREDICTIONS, SCHEDULES, Spy, exact, flow, velocity

NAMED = [name for name in fs.solver_names() if not fs.get_solver(name).is_adaptive]
UNIPC = [
    fs.UniPC(order, variant, form, corrector, start)
    for order, variant, form, (corrector, start) in itertools.product(
        range(1, 6),
        ["exact", "lawson", "bh1", "bh2"],
        ["data", "noise", "straight"],
        [(True, "ramp"), (False, "ramp"), (True, "full")],
    )
]
HEUN_STEP = fs.StepSolver(lambda f, x, t, h: x + h / 2 * (f(x, t) + f(x + h * f(x, t), t + h)), 2)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("name", SCHEDULES)
def test_named_solvers_are_finite_and_converge(name, prediction):
    ode, truth = flow(SCHEDULES[name], prediction), exact(SCHEDULES[name])
    for solver in [*NAMED, HEUN_STEP]:
        for steps in range(1, 21):
            assert math.isfinite(fs.solve(ode, 1.0, solver=solver, steps=steps).x)
        assert fs.solve(ode, 1.0, solver=solver, steps=400).x == pytest.approx(truth, abs=6e-3), (
            solver
        )


@pytest.mark.parametrize(
    ("name", "prediction"),
    [
        ("rf", "velocity"),
        ("rf", "noise"),
        ("table", "noise"),
        ("zero-snr", "v"),
        ("cosine", "data"),
    ],
)
def test_every_unipc_is_finite_and_converges(name, prediction):
    ode, truth = flow(SCHEDULES[name], prediction), exact(SCHEDULES[name])
    for solver in UNIPC:
        for steps in (1, 2, 3, 4, 6, 7):
            assert math.isfinite(fs.solve(ode, 1.0, solver=solver, steps=steps).x)
        assert fs.solve(ode, 1.0, solver=solver, steps=120).x == pytest.approx(truth, abs=2e-2), (
            solver
        )


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("name", SCHEDULES)
def test_dopri5(name, prediction):
    ode = flow(SCHEDULES[name], prediction)
    solution = fs.solve(ode, 1.0, solver="dopri5", rtol=1e-7, atol=1e-9)
    assert solution.x == pytest.approx(exact(SCHEDULES[name]), abs=1e-5)
    assert solution.calls < 1500
    assert (solution.times[0], solution.times[-1]) == (0, 1)


@pytest.mark.parametrize("grid", [None, "uniform", "karras", "logsnr"])
@pytest.mark.parametrize("name", ["rf", "zero-snr"])
def test_noise_prediction_at_zero_alpha_leaves_no_fixed_offset(name, grid):
    ode = flow(SCHEDULES[name], "noise")
    coarse, fine = (abs(fs.solve(ode, 1.0, steps=n, grid=grid).x - 0.5) for n in (100, 2000))
    # On a table, these two grids end with one step from its first index, which leaves 2e-6.
    assert fine < (5e-6 if name != "rf" and grid in ("karras", "logsnr") else coarse / 10)


@pytest.mark.parametrize("solver", ["default", "ddim", "euler", "heun", "unipc", "dpmpp"])
@pytest.mark.parametrize(
    "ode",
    [velocity, flow(), flow(prediction="data"), flow(SCHEDULES["table"], "noise")],
    ids=["bare", "velocity", "data", "table"],
)
def test_inversion_returns_to_the_start(ode, solver):
    def error(steps):
        there = fs.solve(ode, 1.0, solver=solver, steps=steps).x
        return abs(fs.solve(ode, there, solver=solver, steps=steps, span=(1, 0)).x - 1)

    assert error(640) < min(error(20) / 4, 2e-2)


def test_the_model_is_moved_off_the_node_only_where_it_cannot_tell():
    spy = Spy(flow(prediction="noise").model)
    fs.solve(fs.FlowODE(spy, prediction="noise"), 1.0, solver="ddim", steps=4)
    assert spy.times == [0.025, 0.25, 0.5, 0.75]


@pytest.mark.parametrize("solver", ["default", "ddim", "unipc"])
@pytest.mark.parametrize(("prediction", "highest"), [("score", 50), ("noise", 1348)])
def test_an_exploding_schedule_is_asked_at_its_start(solver, prediction, highest):
    """Its gain is large there, but any later time has another sigma."""
    schedule = fs.Schedule(lambda t: 1.0, lambda t: 0.01 * (highest / 0.01) ** (1 - t))
    ends = [
        fs.solve(flow(schedule, each), 1.0, solver=solver, steps=10).x
        for each in (prediction, "data")
    ]
    assert ends[0] == pytest.approx(ends[1], rel=1e-9)


@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize("name", ["rf", "cosine"])
def test_a_late_first_call_keeps_a_straight_path_exact(name, steps):
    schedule = SCHEDULES[name]

    def noise(x, t):  # all data lies at 2
        alpha, sigma = schedule.scales(t)
        return (x - 2 * alpha) / sigma

    ode = fs.FlowODE(noise, schedule, "noise", shift=8)
    assert fs.solve(ode, 1.0, steps=steps).x == pytest.approx(2)


@pytest.mark.parametrize("x", [torch.ones(2), np.ones(2, np.float32)])
def test_no_time_rounds_to_the_data_in_float32(x):
    times, ideal = [0, 0.5, 1 - 1e-9, 1], flow(fs.VP(), "noise").model

    def score(x, t):
        return -ideal(x, t) / fs.VP().sigma(float(np.float32(t)))

    ends = [
        fs.solve(fs.FlowODE(score, "vp", "score"), x, times=each, solver="ddim").x[0]
        for each in (times, [0, 0.5, 1])
    ]
    assert float(ends[0]) == pytest.approx(float(ends[1]), rel=1e-3)
