import math
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import flowsolve as fs
from tests.support.gaussian import SCHEDULES, STD, Spy, exact, flow, variance, velocity

EULER_STEP = fs.StepSolver(lambda f, x, t, h: x + h * f(x, t), order=1)


def growth(x, t):
    return x


def never(x, t):
    raise AssertionError("the model was called")


def test_the_core_imports_nothing_heavy():
    code = (
        "import sys, flowsolve as fs; fs.solve(lambda x, t: x, 1.0, steps=9);"
        "print({'torch', 'scipy', 'tqdm', 'jax', 'flowsolve_torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_steps_means_steps():
    assert fs.solve(growth, 1.0, solver="euler", steps=4).x == 2.44140625
    for steps in range(1, 1001):
        spy = Spy()
        solution = fs.solve(spy, 1.0, solver="euler", steps=steps, span=(0.1, 0.7))
        assert len(spy.times) == solution.calls == len(solution.times) - 1 == steps
        assert (solution.times[0], solution.times[-1]) == (0.1, 0.7)


@pytest.mark.parametrize("steps", [1, 2, 3, 5, 10, 61])
@pytest.mark.parametrize(
    "ode", [velocity, flow(SCHEDULES["table"], "noise"), fs.LinearODE(-1, velocity)]
)
def test_the_default_makes_one_call_a_step(ode, steps):
    assert fs.solve(ode, 1.0, steps=steps).calls == steps


@pytest.mark.parametrize("solver", ["default", "euler", "ddim", "unipc"])
def test_the_model_is_told_the_users_nodes(solver):
    spy, times = Spy(), [0.0, 0.1, 0.35, 0.351, 1.0]
    solution = fs.solve(fs.FlowODE(spy), 1.0, solver=solver, times=times)
    assert spy.times == times[:-1]
    assert solution.times.tolist() == times


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"steps": 2, "times": [0, 1]}, ValueError, "leave out steps"),
        ({"steps": 2, "solver": "euler", "rtol": 1e-3}, ValueError, "adaptive"),
        ({"times": [0.1, 0.3, 0.5, 0.5, 0.7]}, ValueError, "index 3"),
        ({"times": [0, math.nan, 1]}, ValueError, "index 1"),
        ({"steps": 2, "solver": "eulr"}, ValueError, "euler.*heun"),
        ({"steps": 2, "grid": "karas"}, ValueError, "karras"),
        ({"steps": 2, "grid": [0, 0.5, 1]}, TypeError, "times="),
        ({"step": 2}, TypeError, "steps.*rtol"),
        ({}, ValueError, "steps="),
        ({"steps": 0}, ValueError, "from 1"),
        ({"steps": 10**9}, ValueError, "1,000,000"),
        ({"steps": 2.0}, TypeError, "integer"),
        ({"steps": 2, "span": (0, 0.5, 1)}, ValueError, "times="),
        ({"steps": 2, "span": (0, 2)}, ValueError, r"\[0, 1\]"),
        ({"steps": 2, "save_at": [1.5]}, ValueError, "outside"),
        ({"steps": 2, "save_at": "all"}, ValueError, "nodes"),
        ({"steps": 2, "solver": "dopri5"}, ValueError, "own steps"),
        ({"solver": "dopri5", "rtol": -1}, ValueError, "rtol"),
        ({"steps": 2, "solver": fs.UniPC}, TypeError, "a solver must be"),
    ],
)
def test_bad_arguments_raise_before_any_call(arguments, error, message):
    with pytest.raises(error, match=message):
        fs.solve(fs.FlowODE(never, prediction="noise"), 1.0, **arguments)


@pytest.mark.parametrize("arguments", [{"steps": 3}, {}, {"solver": "dopri5"}])
def test_an_empty_span_makes_no_call(arguments):
    x = np.arange(3.0)
    solution = fs.solve(never, x, span=(0.5, 0.5), save_at=[0.5], **arguments)
    assert solution.calls == 0
    assert solution.x.tolist() == solution.trajectory[0].tolist() == [0, 1, 2]
    assert solution.x is not x


@pytest.mark.parametrize("solver", ["default", "heun", EULER_STEP, "dopri5"])
def test_nan_from_the_model(solver):
    steps = None if solver == "dopri5" else 5
    spy = Spy(lambda x, t: x * (math.nan if t > 0.3 else 1))
    with pytest.raises(fs.SolveError, match="NaN"):
        fs.solve(spy, np.ones(2), solver=solver, steps=steps)
    assert len(spy.times) < (100 if steps else 300)  # an adaptive solver tries shorter steps


def test_a_non_finite_start_is_named():
    with pytest.raises(fs.SolveError, match="initial state"):
        fs.solve(growth, np.array([1, math.inf]), steps=2, solver="euler")


def test_no_hidden_state():
    plan = fs.make_plan(velocity, solver="unipc", steps=30)
    states = [np.random.default_rng(0).normal(size=s) for s in [(2, 3), (5, 7), (2, 3)] * 10]
    factor = fs.solve(velocity, 1.0, solver=plan).x
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda x: fs.solve(velocity, x, solver=plan).x, states)
    for x, result in zip(states, results, strict=True):
        np.testing.assert_allclose(result, factor * x, rtol=1e-12)


@pytest.mark.parametrize("solver", ["default", "rk4", fs.UniPC(5, start="full")])
def test_memory_is_flat_in_the_step_count(solver):
    x = np.ones(100_000)

    def peak(steps):
        tracemalloc.start()
        fs.solve(flow(), x, solver=solver, steps=steps, span=(0.1, 0.9), save_at=[0.33])
        states = tracemalloc.get_traced_memory()[1] / x.nbytes
        tracemalloc.stop()
        return states

    assert peak(200) < min(peak(20) + 2, 16)


def test_kwargs_reach_the_model():
    assert fs.solve(lambda x, t, rate: rate, 0.0, steps=3, kwargs={"rate": 2.0}).x == pytest.approx(
        2
    )


@pytest.mark.parametrize(
    "solver", ["default", "heun", fs.UniPC(4, start="full"), EULER_STEP, "dopri5"]
)
def test_the_callback_sees_each_node(solver, capsys):
    seen, steps = [], None if solver == "dopri5" else 200
    solution = fs.solve(
        flow(),
        1.0,
        solver=solver,
        steps=steps,
        callback=seen.append,
        save_at="nodes",
        progress=True,
    )
    assert [step.t for step in seen] == solution.times[1:].tolist()
    assert [step.index for step in seen] == list(range(1, len(solution.times)))
    assert [1.0, *(step.x for step in seen)] == solution.trajectory.tolist()
    assert seen[-1].x == solution.x == fs.solve(flow(), 1.0, solver=solver, steps=steps).x
    for step in seen:
        x = exact(end=step.t)
        assert step.x == pytest.approx(x, abs=5e-3)
        if steps:
            assert step.data == pytest.approx(
                step.t * STD**2 * x / variance(fs.RF(), step.t), abs=0.03
            )
    assert "step" in capsys.readouterr().err


@pytest.mark.parametrize("span", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    ("solver", "steps", "error"), [("default", 40, 1e-3), ("rk4", 30, 2e-5), ("dopri5", None, 2e-4)]
)
@pytest.mark.parametrize("name", ["rf", "cosine"])
def test_save_at_between_nodes_changes_nothing_else(name, solver, steps, error, span):
    ode, wanted = (
        flow(SCHEDULES[name], "v" if solver == "default" else "velocity"),
        [0.77, 0, 0.251, 1, 0.77],
    )
    plain = fs.solve(ode, 1.0, solver=solver, steps=steps, span=span)
    saved = fs.solve(ode, 1.0, solver=solver, steps=steps, span=span, save_at=wanted)
    assert (saved.x, saved.calls) == (plain.x, plain.calls)
    truth = [exact(SCHEDULES[name], span[0], t) for t in wanted]
    np.testing.assert_allclose(saved.trajectory, truth, rtol=error)


def test_a_carried_plan_is_used_and_other_step_counts_raise():
    student = Spy(growth)
    student.flowsolve_record = np.frombuffer(b'{"sample_steps": 4}', np.uint8)
    assert fs.solve(student, 1.0).x == fs.solve(fs.FlowODE(student), 1.0, steps=4).x == 2.44140625
    with pytest.raises(ValueError, match="4 steps, not 5"):
        fs.solve(student, 1.0, steps=5)
    with pytest.raises(ValueError, match="distilled"):
        fs.solve(student, 1.0, solver="heun")


def test_writing_in_place_spoils_neither_the_solve_nor_the_saved_states():
    def step(f, x, t, h):
        x += h * f(x, t)
        return x

    options = {"steps": 2, "save_at": "nodes", "callback": lambda step: step.x.fill(0)}
    for solver in ("euler", fs.StepSolver(step, 1)):
        solution = fs.solve(growth, np.ones(1), solver=solver, **options)
        assert solution.trajectory.ravel().tolist() == [1, 1.5, 2.25]


def test_save_at_forgives_rounding_at_the_end():
    solution = fs.solve(growth, 1.0, steps=5, span=(0, 0.3), save_at=np.arange(4) * 0.1)
    assert solution.trajectory[-1] == solution.x


def test_a_flow_in_log_snr_has_no_default_span():
    with pytest.raises(ValueError, match="span="):
        fs.solve(flow().linear(), 1.0, steps=5)


def test_the_default_suits_an_exploding_schedule():
    schedule = fs.Schedule(lambda t: 1.0, lambda t: 80 * (1 - t))
    for steps, error in ((6, 0.35), (20, 0.01)):
        end = fs.solve(flow(schedule, "data"), 1.0, steps=steps).x
        assert end == pytest.approx(exact(schedule), rel=error)
