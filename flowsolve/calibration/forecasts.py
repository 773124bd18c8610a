"""What the surrogate expects of any plan whose rows take its form."""

import math

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.calibration.surrogate import Surrogate
from flowsolve.equations.base import ODE
from flowsolve.plans.plan import Plan


def error_of(plan: Plan, model: Surrogate) -> float:
    path, tape = model.path, []
    x = path.at(path.position(plan.times[0]))[0]
    for row, t in zip(plan.rows, plan.query_times, strict=True):
        position = path.position(t)
        state, output, sigma = path.at(position)
        tape += [x, output + model.respond(position, x - state) / sigma]
        x = sum(weight * tape[~lag] for lag, weight in row.next)
    return float(np.linalg.norm(x - path.end))


def bearable_roundoff(plan: Plan, seed: Plan, model: Surrogate, ode: ODE) -> float:
    """The round-off at which a plan adds as much more of it as `seed` errs, and so loses its gain.

    A fit leans on whatever is exact in its runs, such as a noise model's first outputs, of which
    half precision leaves little.
    """
    surplus = _variance(plan, model, ode) - _variance(seed, model, ode)
    return min(error_of(seed, model) / math.sqrt(surplus), 1.0) if surplus > 0 else 1.0


def _variance(plan: Plan, model: Surrogate, ode: ODE) -> float:
    """At the end, if the model's input and output each err by their own size at every call."""
    path, tape = model.path, []
    x: Array = np.zeros(plan.calls)  # its response to each call's error
    for row, t, jolt in zip(plan.rows, plan.query_times, np.eye(plan.calls), strict=True):
        position = path.position(t)
        state, output, sigma = path.at(position)
        slope, c = model.mean_slope(position) / sigma, ode.query(row.form, t, 1e-3)[1]
        size = math.hypot(*(slope - c) * state, *output - c * state)
        tape += [x, slope * x + size * jolt]
        x = sum(weight * tape[~lag] for lag, weight in row.next)
    return float(x @ x)
