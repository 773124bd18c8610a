"""Flows with known paths, which a profile must also solve well when it has seen few samples.

A plan has enough weights to be exact on each of a few simple samples, and far off on any other.
So the surrogate gets further coordinates: the paths of Gaussian data of many standard deviations,
and the straight path to a constant. Together they count at most as much as one sample, so they
settle the weights that the samples leave free, and fade as samples are added.
"""

from typing import NamedTuple, cast

import numpy as np

from flowsolve.arrays.types import Array
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.coefficients import run_on_host
from flowsolve.plans.plan import Plan

_STDS = np.geomspace(0.1, 1.5, 8)
"""The standard deviations. Those of the modes of data in unit range lie among them."""
_CONSTANT = 1.0

PRIOR_SIZE = len(_STDS) + 1


class PriorPaths(NamedTuple):
    """Exact paths. Each has `PRIOR_SIZE` coordinates.

    Attributes:
        states: The state at each time.
        outputs: The model's output at each time, in the parameterisation that was asked for.
        end: The final state.
    """

    states: Array
    outputs: Array
    end: Array


def prior_paths(schedule: Schedule, times: Array, plan: Plan, samples_error: float) -> PriorPaths:
    """Return the paths at these times, with the outputs in the parameterisation of the plan's.

    The plan ended `samples_error` from the samples' solution. If it does worse on the Gaussians,
    the paths are scaled down until it does not, or the fit would serve them before the samples.
    """
    form = cast(tuple[float, float], plan.coefficients[0].form)
    paths = _exact_paths(schedule, times, form)

    # For Gaussian data, the output is proportional to the state.
    at_calls = _exact_paths(schedule, np.array(plan.query_times), form)
    gains = at_calls.outputs[:, :-1] / at_calls.states[:, :-1]
    *_, end = run_on_host(plan.coefficients, paths.states[0, :-1], lambda call, x: gains[call] * x)

    error = np.sqrt(np.mean((end - _STDS) ** 2))
    factor = min(samples_error / error, 1.0)
    return PriorPaths(*(factor * table for table in paths))


def _exact_paths(schedule: Schedule, times: Array, form: tuple[float, float]) -> PriorPaths:
    """Return the paths at these times, with the outputs p data + q noise for the form (p, q).

    For data of standard deviation s, the state is m = sqrt(alpha² s² + sigma²). It predicts the
    data alpha s² / m and the noise sigma / m.
    """
    alpha, sigma = np.array([schedule.scales(t) for t in times]).T[..., None]
    gaussians = np.hypot(alpha * _STDS, sigma)

    data = np.hstack([alpha * _STDS**2 / gaussians, np.full_like(alpha, _CONSTANT)])
    noise = np.hstack([sigma / gaussians, np.zeros_like(alpha)])
    p, q = form
    return PriorPaths(
        alpha * data + sigma * noise, p * data + q * noise, np.append(_STDS, _CONSTANT)
    )
