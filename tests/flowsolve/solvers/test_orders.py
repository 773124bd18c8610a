"""Every solver delivers the order that it declares, less 0.25, as the public kit measures it."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import flowsolve as fs
from flowsolve.testing import Problem, assert_order, check_schedule, check_solver, strategies

ON_A_GRID = [name for name in fs.solver_names() if not fs.get_solver(name).is_adaptive]
ORDERS, VARIANTS = (1, 2, 3, 4, 5), ("exact", "lawson", "bh1", "bh2")
FORMS, STARTS = ("data", "noise", "straight"), ("ramp", "full")


def shows_its_order(solver, problem, grid=None, min_steps=128):
    problem = replace(problem, min_steps=min_steps)
    report = assert_order(solver, problem=problem, grid=grid)
    assert report.conclusive, report
    return report


@pytest.mark.parametrize("name", fs.solver_names())
def test_the_registry_keeps_the_contract(name):
    check_solver(name)


@pytest.mark.parametrize("name", ["rf", "vp", "vp-cosine"])
def test_the_schedules_keep_the_contract(name):
    check_schedule(name)


@pytest.mark.parametrize("name", ON_A_GRID)
@settings(max_examples=8)
@given(strategies.problems(), strategies.grids())
def test_the_registry_on_any_problem_and_grid(name, problem, grid):
    shows_its_order(name, problem, grid)


@pytest.mark.parametrize("solver", ["etdrk4", "rk4", "default", fs.UniPC(4, start="full")])
@settings(max_examples=2)
@given(strategies.problems("varying"), strategies.grids())
def test_an_A_that_varies(solver, problem, grid):
    shows_its_order(solver, problem, grid, min_steps=32)


def test_lawsons_kernel_with_an_A_that_varies():
    """A closed form keeps it quick: each weight takes a propagator of its own."""
    ode = fs.LinearODE(
        lambda t: np.cos(3 * t),
        lambda x, t: np.sin(x + t),
        propagator=lambda t, s: np.exp((np.sin(3 * t) - np.sin(3 * s)) / 3),
    )
    shows_its_order(fs.UniPC(2, "lawson"), Problem(ode, np.linspace(0, 3, 8)), min_steps=32)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("order", ORDERS)
def test_unipc_configurations(order, variant):
    """The form matters only to flows. The two switches take turns, so that each order and each
    variant meets each case in all four of their settings."""
    switches = [*product([True, False], repeat=2)]
    cases = product([("bare", "data"), ("linear", "data"), *product(["flow"], FORMS)], STARTS)
    for seed, ((kind, form), start) in enumerate(cases):
        problem = Problem.random(kind, seed, schedule=["rf", "vp", "vp-cosine"][seed % 3])
        corrector, lowered = switches[(seed // 2 + order + VARIANTS.index(variant)) % 4]
        solver = fs.UniPC(order, variant, form, corrector, start, lowered)
        shows_its_order(solver, problem, min_steps=64)


@settings(max_examples=60)
@given(
    st.builds(
        fs.UniPC,
        *map(
            st.sampled_from, [ORDERS, VARIANTS, FORMS, (True, False), STARTS[::-1], (False, True)]
        ),
    ),
    strategies.problems(),
    strategies.grids(),
)
def test_any_unipc_on_any_problem_and_grid(solver, problem, grid):
    shows_its_order(solver, problem, grid)


@pytest.mark.parametrize("order", ORDERS)
def test_a_full_start_and_the_corrector_give_one_more_order(order):
    report = shows_its_order(fs.UniPC(order, start="full"), Problem.random())
    assert report.slope == pytest.approx(order + 1, abs=0.25)
