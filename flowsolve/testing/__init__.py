"""Check solvers and schedules in your own test suite. Hypothesis users: see `strategies`."""

from flowsolve.testing.cases import Problem, Uneven
from flowsolve.testing.contracts import check_schedule, check_solver
from flowsolve.testing.convergence import assert_order, observed_order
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
