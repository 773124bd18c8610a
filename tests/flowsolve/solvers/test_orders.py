"""Every solver delivers the order that it declares, less 0.25, as the public kit measures it."""

from dataclasses import replace
from itertools import product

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


@pytest.mark.parametrize(
    "solver", ["etdrk4", "rk4", "default", fs.UniPC(4, start="full"), fs.UniPC(2, "lawson")]
)
@settings(max_examples=2)
@given(strategies.problems("varying"), strategies.grids())
def test_an_A_that_varies(solver, problem, grid):
    shows_its_order(solver, problem, grid, min_steps=32)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("order", ORDERS)
def test_every_unipc_configuration(order, variant):
    """The form matters only to flows."""
    cases = product([("bare", "data"), ("linear", "data"), *product(["flow"], FORMS)], STARTS)
    for seed, ((kind, form), start) in enumerate(cases):
        problem = Problem.random(kind, seed, schedule=["rf", "vp", "vp-cosine"][seed % 3])
        for corrector, lowered in product([True, False], repeat=2):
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
