"""Checks of solvers and schedules, for use in your own test suite.

`problems` has models whose exact solution is known, and `strategies` draws cases for Hypothesis.
"""

from flowsolve.testing.contracts import check_schedule, check_solver
from flowsolve.testing.convergence import Uneven, assert_order, observed_order
from flowsolve.testing.problems import Problem
from flowsolve.testing.report import OrderReport

__all__ = [
    "OrderReport",
    "Problem",
    "Uneven",
    "assert_order",
    "check_schedule",
    "check_solver",
    "observed_order",
]
