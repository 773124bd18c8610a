"""The limits that keep the default solver's long steps safe under guidance.

Guidance pushes hard at first, and lets go once the sample fits its condition. So the output jumps
between two calls, and a polynomial through such outputs is far worse than Euler's step. The
limiter (plans/limiter.py) fades out a difference d between two outputs once

    h |d| > displacement sqrt(n)

Here n is the number of steps. h is the mean length of the two steps that meet at the newer output,
or the largest weight that any step gives to d if that is more. So h |d| is how far the difference
can move the state, in units of the noise's deviation. On a smooth path it falls as 1 / n^2, so the
limiter soon leaves such a path alone.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from flowsolve.equations.schedules import Schedule
from flowsolve.plans.coefficients import ENTRIES_PER_CALL, OUTPUT_LAG, STATE_LAG
from flowsolve.plans.limiter import over_differences, with_limit
from flowsolve.plans.plan import Plan

MAX_LIMITED_STEPS = 32
"""More steps can follow the jump at a guidance of up to 16, so the limiter's cost is saved."""
_SHORTEST_REACH = 1e-16  # keeps the limit finite between nodes that differ only by round-off


class Limits(NamedTuple):
    """The fitted constants of the limiter."""

    displacement: float
    """The limit on h |d|, divided by the square root of the number of steps."""
    last_step_factor: float
    """The last step's limit is this much lower, as no model call can mend what it does."""


LIMITS = Limits(displacement=0.38, last_step_factor=0.3)


def limited(plan: Plan, schedule: Schedule, limits: Limits = LIMITS) -> Plan:
    """Return a plan of one call a step, with the limits that the module describes."""

    def limits_of(plan: Plan) -> list[float]:
        bound = limits.displacement * math.sqrt(plan.steps)
        values = [bound / h for h in _reaches(plan, schedule)]
        values[-1] *= limits.last_step_factor
        return values

    return with_limits(plan, limits_of)


def with_limits(plan: Plan, limits_of: Callable[[Plan], list[float]]) -> Plan:
    """Return the plan with the limits of its calls after the first, unless it has many steps."""
    if not 1 < plan.steps <= MAX_LIMITED_STEPS:
        return plan
    first, *later = plan.coefficients
    return replace(plan, coefficients=(first, *map(with_limit, later, limits_of(plan))))


def _reaches(plan: Plan, schedule: Schedule) -> list[float]:
    """Return the h of each difference, for a state that is scaled as a rectified flow's."""
    state_scales = [sum(schedule.scales(t)) for t in plan.times]
    weights = []
    for step, scale in zip(plan.coefficients, state_scales[1:], strict=True):
        terms = over_differences(step.next_state)
        weights.append({lag: abs(weight) / scale for lag, weight in terms})

    reaches = []
    for call in range(1, plan.steps):
        # A step's length is its weight of the newest output. The earlier one grows with the state.
        growth = weights[call][STATE_LAG] * state_scales[call]
        earlier, current = (step.get(OUTPUT_LAG, 0.0) for step in weights[call - 1 : call + 1])
        mean_length = (growth * earlier + current) / 2

        later_steps = enumerate(weights[call:], start=1)
        uses = [step.get(ENTRIES_PER_CALL * age, 0.0) for age, step in later_steps]
        reaches.append(max(mean_length, *uses, _SHORTEST_REACH))
    return reaches
