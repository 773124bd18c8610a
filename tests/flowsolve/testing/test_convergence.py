import io
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from matplotlib import pyplot

import flowsolve as fs
from flowsolve.testing import OrderReport, Problem, Uneven, assert_order, observed_order
from tests.flowsolve.testing.specimens import BROKEN, RIGHT, kutta3, passes


def riccati(x, t):
    return 4 * x * x * math.cos(8 * t)


def riccati_solution(t):
    return 1 / (1 - math.sin(8 * t) / 2)


@pytest.mark.parametrize("name", BROKEN)
def test_broken_solvers_are_caught(name):
    assert not any(passes(BROKEN[name], seed) for seed in range(3))


@pytest.mark.parametrize("name", RIGHT)
def test_right_solvers_raise_no_alarm(name):
    assert all(passes(RIGHT[name], seed) for seed in (1, 2))


def test_the_errors_are_the_true_ones():
    problem = Problem(lambda x, t: x, 1.0, exact=math.exp)
    report = observed_order("euler", problem=problem, grid="uniform")
    truth = [math.e - (1 + 1 / n) ** n for n in report.steps]
    np.testing.assert_allclose(report.errors, truth, rtol=1e-9)
    assert report.slope == pytest.approx(1, abs=0.01)
    assert "     4   2.77e-01" in str(report)


def test_a_failure_shows_the_table():
    assert assert_order(kutta3, 3).slope == pytest.approx(3, abs=0.05)
    with pytest.raises(AssertionError, match=r"(?s)order 4\nkutta3 on.*slope.*observed order 3\.0"):
        assert_order(kutta3, 4)


def test_equal_step_methods_can_be_checked_on_their_grid():
    solver = BROKEN["uniform weights on an uneven grid"]
    with pytest.raises(AssertionError, match='grid="uniform"'):
        assert_order(solver)
    assert_order(solver, grid="uniform", problem="bare")


@pytest.mark.parametrize("exact", [riccati_solution, riccati_solution(1), None])
def test_a_users_problem(exact):
    problem = Problem(riccati, 1.0, exact=exact)
    assert assert_order("rk4", problem=problem).slope == pytest.approx(4, abs=0.3)
    with pytest.raises(AssertionError, match="stalls"):  # it converges, but to another answer
        assert_order(BROKEN["an RK4 weight off by 1e-3"], problem=problem)


@pytest.mark.parametrize(
    "problem",
    [
        Problem(lambda x, t: torch.sin(x + t), torch.ones(2, dtype=torch.float64)),
        Problem(fs.LinearODE([1j, -2], lambda x, t: x * x / 4), [1j, 1], span=(1, 0.2)),
        Problem(lambda x, t: -600 * (x - math.cos(9 * t)), 1.0, name="unstable at first"),
        Problem(lambda x, t: math.cos(t) + x - math.sin(t), 0.0, (0, math.pi), exact=0.0),
        Problem(lambda x, t: -x, 1e-30),
        Problem(lambda x, t: -x, 1e30),
        Problem(riccati, 1.0, exact=round(riccati_solution(1), 8), noise=1e-7),
    ],
)
def test_awkward_problems_raise_no_alarm(problem):
    assert assert_order("rk4", problem=problem).slope < 5.5


def test_a_high_order_is_read_above_round_off():
    report = assert_order(fs.UniPC(5, start="full"), problem=Problem(lambda x, t: -x, 1.0))
    assert report.errors[-1] < report.floor < report.errors[-2]
    assert report.slope == pytest.approx(6, abs=0.25)


@pytest.mark.parametrize(
    ("solver", "problem"),
    [
        ("rk4", Problem(lambda x, t: 4 * t**3, 0.0, exact=1.0)),
        ("euler", Problem(lambda x, t: 0.0, 0.0)),
        ("ddim", Problem(fs.LinearODE([-2, 1], 1), [0, 0])),
    ],
)
def test_exact_integration_is_reported_as_such(solver, problem):
    with pytest.raises(AssertionError, match=r"(?s)inconclusive.*exact"):
        assert_order(solver, 6, problem=problem)
    report = observed_order(solver, problem=problem)
    assert report.exact
    assert report.slope == math.inf


def test_leaving_instability_is_no_order():
    problem = Problem(lambda x, t: -40 * (x - t), 0.0, max_steps=32)
    with pytest.raises(AssertionError, match="inconclusive"):
        assert_order("euler", 8, problem=problem)


def test_a_slack_that_lets_all_pass_raises():
    with pytest.raises(ValueError, match="less slack"):
        assert_order("euler", 2, slack=2)


def test_a_solver_that_blows_up_fails():
    with pytest.raises(AssertionError, match=r"(?s)blew up.*not finite"):
        assert_order(lambda f, x, t, h: x * math.nan, 1)


def test_wrong_derivatives_of_a_schedule_show():
    schedule = fs.Schedule(lambda t: t, lambda t: 1 - t, lambda t: 1.001, lambda t: -1.0)
    with pytest.raises(AssertionError, match="stalls"):
        assert_order("heun", schedule=schedule)


def test_the_default_grid_stays_rough():
    lengths = np.diff(Uneven()(64, (0, 1), fs.RF()))
    assert np.abs(np.log(lengths[1:] / lengths[:-1])).min() > 0.2


def test_a_plot_keeps_names_as_text():
    report = OrderReport(r"_a $\bad$", r"$\worse$", (4, 8, 16), (math.inf, 1e-2, 25e-4), 1e-12)
    ax = report.plot()
    ax.figure.savefig(io.BytesIO())  # mathtext would raise
    pyplot.close(ax.figure)
    assert tuple(ax.lines[0].get_ydata()) == report.errors
    assert ax.get_legend().get_texts()[0].get_text().endswith(r"$\bad$: observed order 2.00")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: assert_order("dopri5"), ValueError, "check_solver"),
        (lambda: assert_order(fs.make_plan(riccati, steps=3)), ValueError, "one grid"),
        (lambda: assert_order(kutta3), TypeError, "declares no order"),
        (lambda: assert_order(fs.UniPC, 2), TypeError, r"fs.UniPC\(\)"),
        (lambda: assert_order("huen"), ValueError, "heun"),
        (lambda: assert_order("heun", "2"), TypeError, "number"),
        (lambda: assert_order("heun", problem=riccati), TypeError, r"Problem\(ode, x\)"),
        (lambda: assert_order("heun", problem="stiff"), ValueError, "varying"),
        (lambda: assert_order("heun", problem="bare", schedule="vp"), ValueError, "FlowODE"),
        (lambda: Problem(riccati, np.ones(2, np.float32)), ValueError, "float64"),
        (lambda: Problem(riccati, 1.0, span=(1, 1)), ValueError, "empty"),
        (lambda: Problem(riccati, [], exact=[]), ValueError, "empty"),
        (lambda: Problem(riccati, 1.0, exact=[1, 2]).answer, ValueError, r"shape \(\)"),
        (lambda: Problem(lambda x, t: x * x, 2.0).answer, ValueError, "exact="),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_kit_imports_no_extras():
    code = (
        "import sys, flowsolve.testing as kit; kit.assert_order('heun');"
        "assert not {'hypothesis', 'matplotlib', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
