"""A long plan is computed block by block. It must take little memory, and change no result."""

import copy
import gc
import math
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import torch

import flowsolve as fs
from flowsolve.plans import cache, lazy
from flowsolve.plans.coefficients import run_on_host
from tests.support.gaussian import SCHEDULES, flow

LONG = lazy.MAX_EAGER_LENGTH + 77


def decay(x, t):
    return -x


MATRIX = np.array([[-1.0, 2], [2, -5]])
CASES = {
    "default, bare": (decay, {}),
    "default, flow": (flow(), {}),
    "default, late first call": (flow(SCHEDULES["cosine"], "noise"), {}),
    "default, linear": (fs.LinearODE(-1.0, decay), {"grid": "shifted"}),
    "default, matrix": (fs.LinearODE(MATRIX, decay), {}),
    "euler, equal steps": (decay, {"solver": "euler"}),
    "heun": (flow(prediction="data"), {"solver": "heun", "grid": "shifted"}),
    "etdrk4": (fs.LinearODE(-1.0, decay), {"solver": "etdrk4", "grid": "shifted"}),
    "unipc": (flow(), {"solver": "unipc"}),
    "ddim with noise": (flow(), {"solver": "ddim", "eta": 1.0, "rng": 0}),
    "breaks": (decay, {"breaks": np.linspace(0, 1, 40)}),
    "step function": (decay, {"solver": fs.StepSolver(lambda f, x, t, h: x + h * f(x, t), 1)}),
}


def peak_at_start(ode, steps, **options):
    """The most bytes that a solve takes until its third step."""

    class Enough(Exception):
        pass

    def stop(step):
        if step.index == 3:
            raise Enough(tracemalloc.get_traced_memory()[1])

    cache.clear()
    tracemalloc.start()
    try:
        with pytest.raises(Enough) as stopped:
            fs.solve(ode, np.ones(2), steps=steps, callback=stop, **options)
    finally:
        tracemalloc.stop()
    return stopped.value.args[0]


@pytest.mark.parametrize("name", [name for name in CASES if name != "breaks"])
def test_planning_takes_little_more_than_the_nodes(name):
    ode, options = CASES[name]
    fs.solve(ode, np.ones(2), steps=3, **options)  # so that imports do not count
    assert peak_at_start(ode, 20_000, **options) < 4e6 + 150 * 20_000


@pytest.mark.parametrize("name", ["default, bare", "unipc", "breaks"])
def test_memory_does_not_grow_during_a_solve(name):
    ode, options = CASES[name]
    held = []

    def note(step):
        if step.index == 1:
            tracemalloc.start()
        elif step.index % 1024 == 0:
            held.append(tracemalloc.get_traced_memory()[0])

    try:
        fs.solve(ode, 1.0, steps=4100, callback=note, **options)
    finally:
        tracemalloc.stop()
    assert held[-1] < 1.3 * held[0] < 5e6


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"solver": "rk4", "grid": "shifted"},
        {"solver": fs.UniPC(4, start="full"), "grid": "beta"},
    ],
)
def test_blocks_give_what_the_whole_table_gives(options):
    plan = fs.make_plan(decay, steps=LONG, **options)
    *_, expected = run_on_host(plan.coefficients, 1.0, lambda call, x: -x)
    found = fs.solve(decay, 1.0, steps=LONG, **options).x
    assert found == pytest.approx(expected, rel=1e-12)
    assert found == pytest.approx(math.exp(-1), rel=1e-9)


@pytest.mark.parametrize("options", [{}, {"solver": "unipc"}, {"breaks": [0.01, 0.5]}])
@pytest.mark.parametrize("x", [1.0, torch.ones(2, dtype=torch.float64)])
def test_a_long_solve_of_a_flow_converges(x, options):
    solution = fs.solve(flow(), x, steps=LONG, save_at=[0.3], **options)
    np.testing.assert_allclose(solution.x, 0.5, atol=1e-6)
    np.testing.assert_allclose(solution.trajectory, math.hypot(0.7, 0.15), atol=1e-6)


@pytest.mark.parametrize("solver", ["default", "ddim"])
def test_a_long_noisy_solve_has_the_right_spread(solver):
    noise = np.random.default_rng(0).normal(size=2000)
    samples = fs.solve(flow(), noise, solver=solver, steps=LONG, eta=1.0, rng=1).x
    assert samples.std() == pytest.approx(0.5, abs=0.03)
    assert abs(np.corrcoef(samples, noise)[0, 1]) < 0.1


def test_a_long_plan_is_a_whole_table_that_can_be_stored(tmp_path):
    plan = fs.make_plan(flow(), steps=LONG)
    plan.save(tmp_path / "plan.json")
    assert fs.Plan.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))
    assert fs.solve(flow(), 1.0, solver=plan).x == fs.solve(flow(), 1.0, steps=LONG).x


def test_a_long_stepper_forks():
    stepper = fs.Stepper(decay, 1.0, steps=LONG)
    for _ in range(300):
        stepper.advance(-stepper.x)
    for each in (copy.deepcopy(stepper), stepper):
        while not each.done:
            each.advance(-each.x)
        assert each.solution.x == pytest.approx(math.exp(-1), rel=1e-9)


def test_a_long_solve_keeps_neither_its_model_nor_its_plan_alive():
    ode = fs.FlowODE(lambda x, t: -x, "rf", "data")
    plan = fs.make_plan(ode, solver="ddim", steps=LONG)
    fs.solve(ode, 1.0, solver=plan)
    fs.solve(ode, 1.0, solver="dpmpp", steps=LONG)
    references = [weakref.ref(ode.model), weakref.ref(plan)]
    del ode, plan
    gc.collect()
    assert [reference() for reference in references] == [None, None]
