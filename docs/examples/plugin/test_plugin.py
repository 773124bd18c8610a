from hypothesis import given, settings

from flowsolve.testing import assert_order, check_schedule, check_solver, strategies


def test_the_solver():
    check_solver("ralston3")


def test_the_schedule():
    check_schedule("trig")


def test_both_together():
    assert_order("ralston3", 3, schedule="trig")


@settings(max_examples=10, deadline=None)
@given(strategies.problems(), strategies.grids())
def test_the_order_on_any_problem_and_grid(problem, grid):
    assert_order("ralston3", 3, problem=problem, grid=grid)
