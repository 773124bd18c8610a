import math
import tracemalloc

import numpy as np
import pytest
import torch

import flowsolve as fs

BREAKS = [1.0, 1.05]


def pulse(x, t):
    return -x + 20.0 * (1 < t < 1.05)


def pulsed(t):
    return math.exp(-t) * (1 + 20 * (math.exp(min(max(t, 1), 1.05)) - math.e))


def heun(f, x, t, h):
    slope = f(x, t)
    return x + h / 2 * (slope + f(x + h * slope, t + h))


@pytest.mark.parametrize("x", [1.0, torch.ones(())])
@pytest.mark.parametrize(
    ("solver", "error"),
    [
        ("rk4", 1e-5),
        ("etdrk4", 1e-5),
        (None, 2e-2),
        ("unipc", 2e-2),
        (fs.StepSolver(heun, 2), 2e-3),
    ],
)
def test_a_grid_lands_on_breaks(x, solver, error):
    options = {"solver": solver, "steps": 31, "breaks": BREAKS}
    solution = fs.solve(pulse, x, span=(0, 2), save_at=[0.99, 1.06], **options)
    assert len(solution.times) == 34
    assert float(solution.x) == pytest.approx(pulsed(2), abs=error)
    np.testing.assert_allclose(solution.trajectory, [pulsed(0.99), pulsed(1.06)], atol=3 * error)
    assert float(fs.solve(pulse, solution.x, span=(2, 0), **options).x) == pytest.approx(1, abs=0.3)


def test_a_node_beside_a_break_gives_way():
    times = np.linspace(0, 2, 41, dtype=np.float32)
    solution = fs.solve(pulse, 1.0, solver="rk4", times=times, breaks=BREAKS)
    assert len(solution.times) == 41
    assert solution.x == pytest.approx(pulsed(2), abs=1e-6)


def test_plans_and_steppers_take_breaks():
    options = {"solver": "rk4", "steps": 20, "span": (0, 2), "breaks": BREAKS}
    plan, stepper = fs.make_plan(pulse, **options), fs.Stepper(pulse, 1.0, **options)
    while not stepper.done:
        stepper.advance(pulse(stepper.x, stepper.t))
    ends = stepper.solution.x, fs.solve(pulse, 1.0, solver=plan).x
    assert ends == pytest.approx((pulsed(2), pulsed(2)), abs=1e-5)
    with pytest.raises(ValueError, match="make_plan"):
        fs.solve(pulse, 1.0, solver=plan, breaks=BREAKS)


@pytest.mark.parametrize("options", [{"steps": 3}, {"rtol": 1e-6}, {"solver": "rk4", "steps": 9}])
def test_a_short_pulse_in_A(options):
    ode = fs.LinearODE(lambda t: -1.0 + 1e3 * (0.4 < t < 0.4001))
    end = fs.solve(ode, 1.0, breaks=[0.4, 0.4001], **options).x
    assert end == pytest.approx(math.exp(-0.9), rel=1e-5)


def test_a_propagator_takes_breaks():
    turn, shear = np.array([[0, 1.0], [-1, 0]]), np.array([[0, 1e4], [0, 0]])
    ode, breaks = fs.LinearODE(lambda t: shear if 0.4 < t < 0.4001 else turn), [0.4, 0.4001]

    def turned(angle):
        return np.cos(angle) * np.eye(2) + np.sin(angle) * turn

    G = turned(0.5999) @ np.array([[1, 1], [0, 1]]) @ turned(0.4)
    np.testing.assert_allclose(ode.propagator(1, 0, breaks=breaks), G, atol=1e-9)
    np.testing.assert_allclose(ode.propagate(G[:, 0], 0, 1, breaks=breaks), [1, 0], atol=1e-9)


@pytest.mark.parametrize("kind", ["bare", "linear"])
def test_a_plan_keeps_its_breaks_for_saved_times(kind):
    def turn(x, t):
        return 1.0 if t > 0.5 else -1.0

    ode = turn if kind == "bare" else fs.LinearODE(0.0, turn)
    plan = fs.make_plan(ode, steps=10, breaks=[0.5])
    if kind == "bare":
        plan = fs.Plan.from_dict(plan.to_dict())
    saved = fs.solve(ode, 0.0, solver=plan, save_at=[0.47, 0.53]).trajectory
    assert saved == pytest.approx([-0.47, -0.47], abs=1e-12)


def test_memory_does_not_follow_the_breaks():
    rates, breaks = -np.linspace(1, 50, 20_000), np.linspace(0, 1, 101) ** 2
    tracemalloc.start()
    end = fs.solve(fs.LinearODE(rates, 1.0), np.zeros(20_000), steps=1, breaks=breaks).x
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    np.testing.assert_allclose(end, np.expm1(rates) / rates)
    assert peak < 50 * rates.nbytes
