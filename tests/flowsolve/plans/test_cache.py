"""What a user changes between two solves is seen by the second."""

import functools
import gc
import math
import weakref

import numpy as np
import pytest

import flowsolve as fs
from flowsolve.plans.grids import GridSpec
from flowsolve.solvers.multistep import exact_weights
from tests.support.gaussian import exact, flow


class Power:
    power = 1

    def __call__(self, steps, span, schedule):
        return np.linspace(*span, steps + 1) ** self.power


@pytest.mark.parametrize("ode", [lambda x, t: x, fs.LinearODE(-1.0)])
@pytest.mark.parametrize("as_grid", [lambda grid: grid, lambda grid: lambda *given: grid(*given)])
def test_a_changed_grid(ode, as_grid):
    state = Power()
    grid = as_grid(state)
    assert fs.solve(ode, 1.0, steps=2, grid=grid).times.tolist() == [0, 0.5, 1]
    state.power = 2
    assert fs.solve(ode, 1.0, steps=2, grid=grid).times.tolist() == [0, 0.25, 1]


def test_changed_weights():
    factor = [1]
    solver = fs.Multistep(lambda window: [factor[0] * window.h], history=1, order=1)
    assert fs.solve(lambda x, t: 1.0, 0.0, solver=solver, steps=2).x == 1
    factor[0] = 3
    assert fs.solve(lambda x, t: 1.0, 0.0, solver=solver, steps=2).x == 3


def test_a_changed_schedule():
    top = [1]
    schedule = fs.Schedule(lambda t: t, lambda t: top[0] * (1 - t))
    ode = flow(schedule, "data")
    plan = fs.make_plan(ode, steps=50)
    for solver in (plan, "default"):
        fs.solve(ode, 1.0, solver=solver, steps=50)
    top[0] = 2
    assert fs.solve(ode, 1.0, steps=50).x == pytest.approx(exact(schedule), rel=1e-2)
    with pytest.raises(ValueError, match="schedule"):
        fs.solve(ode, 1.0, solver=plan)


def test_a_plan_raises_once_its_varying_A_has_changed():
    rate = [1]
    ode = fs.LinearODE(lambda t: -2 * rate[0] * t)
    plan = fs.make_plan(ode, steps=2)
    assert fs.solve(ode, 1.0, solver=plan).x == pytest.approx(math.exp(-1))
    rate[0] = 2
    with pytest.raises(ValueError, match="another A"):
        fs.solve(ode, 1.0, solver=plan)


@pytest.mark.parametrize("solver", ["default", "rk4", "etdrk4", "ddim", "dpmpp", "ipndm", "unipc"])
@pytest.mark.parametrize("grid", [None, "karras"])
def test_built_in_solvers_are_planned_once(solver, grid, monkeypatch):
    first = fs.solve(flow(), 1.0, solver=solver, steps=7, grid=grid).x
    monkeypatch.setattr(type(fs.get_solver(solver)), "plan", None)
    assert fs.solve(flow(), 1.0, solver=solver, steps=7, grid=grid).x == first


def test_saving_between_nodes_keeps_a_linear_odes_plan(monkeypatch):
    ode, options = fs.LinearODE(-np.ones(2)), {"steps": 4, "save_at": [0.3, 0.6]}
    first = fs.solve(ode, np.ones(2), **options).x
    monkeypatch.setattr(type(fs.get_solver("default")), "plan", None)
    assert (fs.solve(ode, np.ones(2), **options).x == first).all()


def test_compiled_plans_go_with_their_owners():
    ode, plan = fs.LinearODE(-np.ones(2)), fs.make_plan(flow(), steps=2)
    references = [
        weakref.ref(fs.get_solver("default").compile(ode, GridSpec(2))),
        weakref.ref(plan.compile(flow(), GridSpec())),
    ]
    assert all(reference() for reference in references)
    del ode, plan
    gc.collect()
    assert not any(reference() for reference in references)


def test_an_ode_learns_the_shape_before_it_is_planned_for():
    class Sized(fs.FlowODE):
        def for_shape(self, shape):
            return fs.FlowODE(self.model, "vp" if shape == (2,) else "rf")

    for size, schedule in ((2, "vp"), (3, "rf")):
        stepper = fs.Stepper(Sized(lambda x, t: x), np.ones(size), steps=9)
        assert stepper.nodes == fs.make_plan(fs.FlowODE(lambda x, t: x, schedule), steps=9).times


def test_a_wrapper_that_takes_a_built_in_functions_name_is_not_cached():
    factor = [1]

    @functools.wraps(exact_weights)
    def weights(window):
        return [factor[0] * weight for weight in exact_weights(window)]

    solver = fs.Multistep(weights, history=1, order=1)
    assert fs.solve(lambda x, t: 1.0, 0.0, solver=solver, steps=2).x == 1
    factor[0] = 3
    assert fs.solve(lambda x, t: 1.0, 0.0, solver=solver, steps=2).x == 3
