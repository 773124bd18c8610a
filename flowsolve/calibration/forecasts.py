"""What the surrogate expects of any plan whose rows take its form."""

import math

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.calibration.surrogate import Surrogate
from flowsolve.equations.base import ODE
from flowsolve.plans.plan import Plan
from flowsolve.plans.tape import run_on_host


def error_of(plan: Plan, model: Surrogate) -> float:
    path = model.path

    def respond(call: int, x: Array) -> Array:
        position = path.position(plan.query_times[call])
        state, output, sigma = path.at(position)
        return output + model.respond(position, x - state) / sigma

    *_, x = run_on_host(plan.rows, path.at(path.position(plan.times[0]))[0], respond)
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
    path, jolts = model.path, np.eye(plan.calls)

    def respond(call: int, x: Array) -> Array:
        """x holds the state's response to each call's error."""
        t = plan.query_times[call]
        position = path.position(t)
        state, output, sigma = path.at(position)
        slope, c = model.mean_slope(position) / sigma, ode.query(plan.rows[call].form, t, 1e-3)[1]
        return slope * x + math.hypot(*(slope - c) * state, *output - c * state) * jolts[call]

    *_, x = run_on_host(plan.rows, np.zeros(plan.calls), respond)
    return float(x @ x)
