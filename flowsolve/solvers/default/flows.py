"""The default for a flow: one rule from r = sigma / alpha, the step count and the data's scale.

The flow is solved in coordinates where it is a rectified flow (`StraightFrame`), so a straight path
is exact on any grid. Higher differences lose trust as a step settles more of the data, since
extrapolating over a long step is what fails under guidance. See docs/derivations.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from flowsolve.arrays.aliases import Array, Span
from flowsolve.equations.base import ODE
from flowsolve.equations.frames import StraightFrame
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.grids import Grid
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.solvers.default.adams import Trust, adams_rows


class Tuning(NamedTuple):
    """All that is fitted, by `python -m tests.benchmarks.fit_default`. Each r is over the scale."""

    noise_power: float
    """Near the noise, r falls as this power of the share of the steps taken."""
    data_power: float
    """Near the data, r falls as this power of the share of the steps left."""
    crowding: float
    """How far the nodes draw together in the middle."""
    coarse_power: float
    """What the coarsest grid adds to `noise_power`."""
    coarse_lift: float
    """What the coarsest grid adds to log r."""
    frame: float
    """The r at which the straight frame's coordinate is 1/2."""
    finest: float
    """The data's detail lies evenly in log r from here to 1. A step's length is its share of it."""
    reach: float
    """The step length at which the predictor trusts a slope by half."""
    corrector_reach: float
    """The same for the corrector's curvature."""
    reach_ratio: float
    """By how much each further difference shortens a reach."""
    third: float
    """The predictor's trust in its third difference, on a fine grid."""
    fourth: float
    """The same for the fourth. It is negative, which keeps fine grids stable under guidance."""
    boost: float
    """The corrector's extra curvature for each unit of length, for what the predictor left out."""
    second_stretch: float
    """How much longer the second step counts, as its slope rests on the call at pure noise."""
    last_stretch: float
    """The same for the last step, which no corrector follows."""
    first_bonus: float
    """The share that an output at pure noise gains on its weight in the trapezoid rule."""
    first_discount: float
    """What it loses where a table ends short of pure noise, as a noise model is worst there."""


SMALL = Tuning(
    noise_power=1.13,
    data_power=1.82,
    crowding=1.08,
    coarse_power=0.22,
    coarse_lift=0.1,
    frame=0.7,
    finest=0.1,
    reach=0.134,
    corrector_reach=0.59,
    reach_ratio=0.55,
    third=0.74,
    fourth=-0.6,
    boost=2.3,
    second_stretch=1.0,
    last_stretch=1.14,
    first_bonus=0.0,
    first_discount=0.0,
)
"""For data of the scale 1 or less."""

IMAGES = SMALL._replace(
    noise_power=1.14,
    data_power=2.86,
    crowding=0.617,
    coarse_lift=1.4,
    frame=2.85,
    finest=0.0302,
    second_stretch=2.01,
    last_stretch=3.72,
    first_bonus=0.336,
    first_discount=1.49,
)
"""For the scale 3 or more. An image's detail spans more octaves."""

_COARSEST = 4
_FLOOR = 0.002
"""Below this r the steps stop shrinking, so that the last times stay apart in float32."""
_MOST_SAMPLING_STEPS = 100
"""Up to here no call lies past a table's first index, where its network is not trained. Finer grids
go on, so that they converge."""
_NEGLIGIBLE = 0.02
"""A difference with less trust is left out, which saves a pass over the state."""


@dataclass(frozen=True)
class FlowRule(PlannedSolver):
    small: Tuning = SMALL
    images: Tuning = IMAGES

    convergence_order = 2

    def tuning(self, scale: float) -> Tuning:
        share = min(max(math.log(scale, 3), 0), 1)
        return Tuning(*(a + share * (b - a) for a, b in zip(self.small, self.images, strict=True)))

    def default_grid(self, ode: ODE) -> Grid:
        return partial(_nodes, self.tuning(ode.scale), ode.scale)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        # An inversion begins in the fine detail, and has no call at pure noise to distrust.
        tuning = self.tuning(ode.scale) if times[0] < times[-1] else self.small
        alpha, sigma = np.array([ode.schedule.scales(t) for t in times]).T
        signal = ode.scale * alpha
        scales = sigma + tuning.frame * signal
        u = tuning.frame * signal / scales
        settled = np.log((sigma + tuning.finest * signal) / (sigma + signal))
        trust = _trust(tuning, abs(np.diff(settled) / math.log(tuning.finest)))
        begun = min(u[0] / u[1], 1) if u[1] else 1  # 0 from pure noise, and 1 for a short step
        trust.corrector[0, 0] += (1 - begun) ** 2 * (
            tuning.first_bonus - tuning.first_discount * begun**0.5
        )
        if len(times) <= _COARSEST and ode.prediction in ("noise", "score"):
            # The last correction would bring the first call's magnified error into the sample.
            lost = min(tuning.first_discount, 1) * (sigma[1:, None] == 0)
            trust = trust._replace(carried=1 - lost)
        form = StraightFrame(ode.schedule, tuning.frame * ode.scale).form
        rows = adams_rows(u, scales, form, trust)
        return self._assemble(ode, times, query_times(ode, times), rows)


def query_times(ode: ODE, times: Sequence[float]) -> list[float]:
    queries = list(times[:-1])
    if times[0] < times[1] and ode.magnifies_errors(times[0]):
        # The step multiplies the model's error by r at the query over r at the step's end.
        queries[0] += (times[1] - times[0]) / 3
    return queries


def allowing_for_a_late_call(plan: Plan, schedule: Schedule) -> Plan:
    """A late first call's noise belongs to its own time. The first node's follows from the data.

    So a straight path stays exact. Calibration fits the rule's plans without this, in one form.
    """
    first, start, late = plan.rows[0], plan.times[0], plan.query_times[0]
    if late == start or isinstance(first.form, str):
        return plan
    (p, q), (alpha, sigma) = first.form, schedule.scales(start)
    late_alpha, late_sigma = schedule.scales(late)
    form = p + q * (late_alpha - alpha) / sigma, q * late_sigma / sigma
    return replace(plan, rows=(replace(first, form=form), *plan.rows[1:]))


def _nodes(tuning: Tuning, scale: float, steps: int, span: Span, schedule: Schedule) -> list[float]:
    """Equal steps in s, where r goes as (1 - s)^data_power / s^noise_power."""
    coarse = _COARSEST / max(steps, _COARSEST)
    noise_power = tuning.noise_power + coarse * tuning.coarse_power

    def log_r(s: float) -> float:
        powers = tuning.data_power * math.log1p(-s) - noise_power * math.log(s)
        return powers + tuning.crowding * (s - 0.5) + coarse * tuning.coarse_lift

    def position(t: float) -> float:
        """By Newton's method in log(s / (1 - s)), where log r is all but a straight line."""
        wanted, s, logit = math.log(math.exp(-schedule.log_snr(t)) / scale + _FLOOR), 0.5, 0.0
        if wanted == math.inf:
            return 0.0
        for _ in range(7):
            fall = tuning.data_power * s + (noise_power - tuning.crowding * s) * (1 - s)
            logit += (log_r(s) - wanted) / fall
            s = 1 / (1 + math.exp(-logit))
        return s

    start, end = map(position, span)
    if span[0] < schedule.last_time < span[1] and 1 < steps <= _MOST_SAMPLING_STEPS:
        end = min(end, start + (position(schedule.last_time) - start) * steps / (steps - 1))
    inner = np.linspace(start, end, steps + 1)[1:-1].tolist()
    ratios = (scale * (math.exp(log_r(s)) - _FLOOR) for s in inner)
    return [span[0], *(schedule.time_at(-math.log(r)) for r in ratios), span[1]]


def _trust(tuning: Tuning, lengths: Array) -> Trust:
    lengths = (lengths**3 * lengths.mean())[:, None] ** 0.25  # a short step among long ones
    ahead = lengths.copy()
    ahead[1:2] *= tuning.second_stretch
    ahead[-1] *= tuning.last_stretch
    reaches = tuning.reach_ratio ** np.arange(4)

    slope, curvature, higher = (1 / (1 + (ahead / (tuning.reach * reaches[:3])) ** 3)).T
    third, fourth = tuning.third * curvature * higher, tuning.fourth * higher
    predictor = np.array([slope, slope * curvature, third, fourth]).T
    corrector = np.ones((len(lengths), 5))
    corrector[:, 1:] /= 1 + (lengths / (tuning.corrector_reach * reaches)) ** 3
    corrector[:, 1:2] *= 1 + tuning.boost * lengths
    return Trust(*(np.where(abs(each) < _NEGLIGIBLE, 0, each) for each in (predictor, corrector)))
