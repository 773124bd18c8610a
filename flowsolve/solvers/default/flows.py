"""The default solver for a flow: damped Adams steps on a grid that follows the data's detail.

Let r = sigma / (alpha scale), where `scale` is the data's scale. The method has three parts.

1. A change of variables (`StraightCoordinates`) turns the flow into a rectified flow. A path along
   which the prediction is constant becomes a straight line, and is solved exactly on any grid.
2. The nodes lie at equal steps in a parameter s from 0 to 1, where roughly

       r = (1 - s)^data_power / s^noise_power

3. Each step is an Adams predictor-corrector (adams.py). A polynomial extrapolates badly over a long
   step, so each divided difference is damped by

       1 / (1 + (length / cutoff)^3)

   A step's length is the fraction of the data's detail that emerges from the noise during it.

The plan that is made here is linear in the outputs, as calibration needs. limits.py then makes it
safe under guidance. The method is this library's own, and its constants are fitted. See
docs/derivations.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from flowsolve.arrays.types import Array, Span
from flowsolve.equations.coordinates import StraightCoordinates
from flowsolve.equations.ode import ODE
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.cache import pure
from flowsolve.plans.coefficients import Coefficients, coefficient_sequence
from flowsolve.plans.grids import Grid, nodes_at_ratios, noise_ratio
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.solvers.default.adams import Damping, adams_coefficients


class Tuning(NamedTuple):
    """The fitted constants. `python -m tests.fitting.fit_default` fits them anew."""

    # The grid.
    noise_power: float
    """Near the noise, r is s to minus this power. More moves the first nodes towards the noise."""
    data_power: float
    """Near the data, r is (1 - s) to this power. More moves the last nodes towards the data."""
    middle_density: float
    """log r gains this times (s - 1/2). More draws the nodes together in the middle."""
    offset: float
    """log r gains this times 4 / steps, which moves a coarse grid towards the noise."""

    # The change of variables.
    midpoint_ratio: float
    """The r at which the equivalent rectified flow is halfway from noise to data."""

    # The length of a step.
    finest_detail: float
    """The data's detail is taken to lie evenly in log r, from this r up to 1."""
    second_step_factor: float
    """The predictor counts the second step this much longer, as its slope starts at pure noise."""
    last_step_factor: float
    """The predictor counts the last step this much shorter, and leaves it to the limiter. Only
    its slope can restore the detail that is finer than the last call's noise."""

    # The damping.
    predictor_cutoff: float
    """The step length at which the predictor's first difference, the slope, is halved."""
    corrector_cutoff: float
    """The step length at which the corrector's second difference, the curvature, is halved."""
    cutoff_ratio: float
    """Each further difference has this times the cutoff of the one before."""
    fourth_difference: float
    """The damping factor of the predictor's fourth difference, on a very short step. It is
    negative, which keeps fine grids stable under guidance."""
    last_correction: float
    """A step onto the data keeps this fraction of the correction to the state that it starts
    from. A model that saw that correction would have taken the rest for noise."""

    # The first step's corrector, which is the trapezoid rule.
    first_output_bonus: float
    """If the solve starts at pure noise, the first output's weight rises by this fraction."""
    first_output_penalty: float
    """If it starts just short of pure noise, as a table of betas does, that weight falls in
    proportion to this. A model that predicts noise is least accurate there."""


SMALL = Tuning(
    noise_power=1.12,
    data_power=1.93,
    middle_density=1.16,
    offset=0.481,
    midpoint_ratio=0.57,
    finest_detail=0.112,
    second_step_factor=1.0,
    last_step_factor=0.326,
    predictor_cutoff=0.133,
    corrector_cutoff=0.289,
    cutoff_ratio=0.484,
    fourth_difference=-0.541,
    last_correction=0.9,
    first_output_bonus=0.0,
    first_output_penalty=1.0,
)
"""The constants for data of scale 1 or less."""

IMAGE_SCALE = 3
IMAGES = SMALL._replace(
    data_power=2.38,
    middle_density=0.578,
    offset=1.19,
    midpoint_ratio=IMAGE_SCALE * SMALL.midpoint_ratio,
    second_step_factor=1.66,
    predictor_cutoff=0.211,
    corrector_cutoff=IMAGE_SCALE * SMALL.corrector_cutoff,
    first_output_bonus=0.3,
)
"""The constants for data of `IMAGE_SCALE` or more. An image's detail spans more octaves."""

_FEW_STEPS = 4
_R_OFFSET = 0.002
"""The grid is spaced in r plus this, so that its last nodes stay apart in float32."""
_MAX_STEPS_INSIDE_TABLE = 100
"""Up to this many steps, no call has less noise than a table of betas was trained on. Finer grids
go further, so that they converge."""
_MAX_FIRST_CALL_GAIN = 3.0
"""How much the first call's error may be magnified in the predicted data. It is relative to
sigma / alpha at the first step's end, or to the data's scale if that is larger."""
_MIN_FIRST_CALL_SIGMA = 0.9
"""The first call may be moved to a time whose sigma is this fraction of the start's, or more."""
_NEWTON_ITERATIONS = 7
_PREDICTOR_DIFFERENCES = 4
_NEGLIGIBLE_FACTOR = 0.02
"""A smaller damping factor is set to 0, which saves a pass over the state."""


@pure
@dataclass(frozen=True)
class FlowDefault(PlannedSolver):
    """The default method for a `FlowODE`. The fields exist so that the constants can be fitted."""

    small: Tuning = SMALL
    images: Tuning = IMAGES

    convergence_order = 2

    def tuning(self, scale: float) -> Tuning:
        """Return the constants for data of this scale, interpolated in its logarithm."""
        fraction = min(max(math.log(scale, IMAGE_SCALE), 0), 1)
        pairs = zip(self.small, self.images, strict=True)
        return Tuning._make(small + fraction * (image - small) for small, image in pairs)

    def default_grid(self, ode: ODE) -> Grid:
        return partial(self._grid, ode.scale, ode.has_guessed_scale)

    def _grid(
        self, scale: float, is_guess: bool, steps: int, span: Span, schedule: Schedule
    ) -> list[float]:
        """Return the nodes. The fewer the steps, the nearer they stay to the model's usual ones.

        Under guidance, a long step can throw the state far off, and no weights bring it back.
        """
        if steps <= 2 and scale == 1:  # on a table of betas, this keeps the first step short
            return [float(t) for t in np.linspace(*span, steps + 1)]
        if steps < _FEW_STEPS and not is_guess:
            return _shifted_nodes(scale, steps, span, schedule)

        tuning = self.tuning(scale)
        if steps <= _FEW_STEPS:
            tuning = tuning._replace(offset=self.small.offset)
        return _nodes(tuning, scale, steps, span, schedule)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        """Return the plan for these nodes."""
        # An inversion begins in the fine detail, and makes no call at pure noise. So it has no use
        # for the constants for images.
        is_sampling = times[0] < times[-1]
        tuning = self.tuning(ode.scale) if is_sampling else self.small

        # In the variables y = x / scales and u, the flow is a rectified flow.
        alpha, sigma = np.fromiter(map(ode.schedule.scales, times), (float, 2), len(times)).T
        signal = ode.scale * alpha
        scales = sigma + tuning.midpoint_ratio * signal
        u = tuning.midpoint_ratio * signal / scales
        form = StraightCoordinates(ode.schedule, tuning.midpoint_ratio * ode.scale).form

        lengths = _step_lengths(tuning, signal, sigma)

        def damping_for(steps: slice) -> Damping:
            damping = _damping(tuning, lengths, steps)
            if steps.start == 0:
                damping.corrector[0, 0] += _first_output_adjustment(tuning, u)
            ends_at_data = sigma[1:][steps, None] == 0
            return damping._replace(correction=np.where(ends_at_data, tuning.last_correction, 1.0))

        coefficients = adams_coefficients(u, scales, form, damping_for, _PREDICTOR_DIFFERENCES)
        queries = query_times(ode, times, avoids_noisy_start=ode.scale > 1)
        return self.build_plan(ode, times, queries, coefficients)


def _shifted_nodes(scale: float, steps: int, span: Span, schedule: Schedule) -> list[float]:
    """Return the grid that is usual for a flow with this shift, at its noise levels."""
    coordinates = StraightCoordinates(schedule, scale)
    first, last = map(coordinates.coordinate, span)
    inner = np.linspace(first, last, steps + 1)[1:-1]
    return [span[0], *map(coordinates.time_at, inner.tolist()), span[1]]


def _nodes(tuning: Tuning, scale: float, steps: int, span: Span, schedule: Schedule) -> list[float]:
    """Return the default grid: equal steps in s, where `log_r` gives r as a function of s."""
    offset = tuning.offset * _FEW_STEPS / max(steps, _FEW_STEPS)
    noise_power = tuning.noise_power

    def log_r(s: float) -> float:
        powers = tuning.data_power * math.log1p(-s) - noise_power * math.log(s)
        return powers + tuning.middle_density * (s - 0.5) + offset

    def s_at(t: float) -> float:
        """Invert `log_r` by Newton's method in log(s / (1 - s)), in which it is nearly linear."""
        target = math.log(noise_ratio(schedule, t) / scale + _R_OFFSET)
        if target == math.inf:
            return 0.0
        s = 0.5
        logit = 0.0
        for _ in range(_NEWTON_ITERATIONS):
            descent = tuning.data_power * s + (noise_power - tuning.middle_density * s) * (1 - s)
            logit += (log_r(s) - target) / descent
            s = 1 / (1 + math.exp(-logit))
        return s

    start = s_at(span[0])
    end = s_at(span[1])
    if span[0] < schedule.last_time < span[1] and 1 < steps <= _MAX_STEPS_INSIDE_TABLE:
        # The last call, one step before the end, comes at the table's last time or earlier.
        end = min(end, start + (s_at(schedule.last_time) - start) * steps / (steps - 1))

    inner = map(float, np.linspace(start, end, steps + 1)[1:-1])
    ratios = (scale * (math.exp(log_r(s)) - _R_OFFSET) for s in inner)
    return nodes_at_ratios(schedule, span, ratios)


def _step_lengths(tuning: Tuning, signal: Array, sigma: Array) -> Array:
    """Return the fraction of the data's detail that emerges in each step, of shape (steps, 1)."""
    # This is log((r + finest_detail) / (r + 1)). It falls from 0 to log(finest_detail).
    emerged = np.log((sigma + tuning.finest_detail * signal) / (sigma + signal))
    lengths = abs(np.diff(emerged) / math.log(tuning.finest_detail))

    # A short step among long ones extrapolates from the long ones. So each length is replaced by
    # the geometric mean of itself and the mean length.
    return np.sqrt(lengths * lengths.mean())[:, None]


def _damping(tuning: Tuning, all_lengths: Array, steps: slice) -> Damping:
    """Return the damping factors for a slice of the steps, given the lengths of all."""
    lengths = all_lengths[steps]
    cutoff_ratios = tuning.cutoff_ratio ** np.arange(_PREDICTOR_DIFFERENCES)

    predictor_lengths = lengths.copy()
    if steps.start == 0:
        predictor_lengths[1:2] *= tuning.second_step_factor
    if steps.stop == len(all_lengths) > 2:  # a slope from pure noise gets no such trust
        predictor_lengths[-1] *= tuning.last_step_factor
    cutoffs = tuning.predictor_cutoff * cutoff_ratios[:3]
    slope, curvature, higher = (1 / (1 + (predictor_lengths / cutoffs) ** 3)).T
    fourth = tuning.fourth_difference * higher
    predictor = np.array([slope, slope * curvature, curvature * higher, fourth]).T

    # The corrector's slope is not damped, so the corrector is at least the trapezoid rule.
    corrector = np.ones((len(lengths), _PREDICTOR_DIFFERENCES + 1))
    corrector[:, 1:] /= 1 + (lengths / (tuning.corrector_cutoff * cutoff_ratios)) ** 3

    predictor[abs(predictor) < _NEGLIGIBLE_FACTOR] = 0
    corrector[abs(corrector) < _NEGLIGIBLE_FACTOR] = 0
    return Damping(predictor, corrector)


def _first_output_adjustment(tuning: Tuning, u: Array) -> float:
    """Return the fraction by which the first output's weight rises in the first corrector."""
    # This is 0 for a start at pure noise, and near 1 for a short step that starts far from it.
    head_start = min(u[0] / u[1], 1) if u[1] else 1
    change = tuning.first_output_bonus - tuning.first_output_penalty * head_start**0.5
    return float((1 - head_start) ** 2 * change)


def query_times(ode: ODE, times: Sequence[float], *, avoids_noisy_start: bool) -> list[float]:
    """Return the time of each model call. It is the step's start, except perhaps for the first.

    At pure noise, a predicted noise says next to nothing about the data. The step would multiply
    the model's error by r at the call over r at the step's end. So such a call is made a third of
    the way into the step.

    With `avoids_noisy_start`, the call is also delayed until that factor is at most 3, if the
    state is then still nearly all noise.
    """
    queries = list(times[:-1])
    if times[0] > times[1]:
        return queries
    if ode.magnifies_errors(times[0]):
        queries[0] += (times[1] - times[0]) / 3
    if not (avoids_noisy_start and ode.may_delay_first_call):
        return queries

    schedule = ode.schedule
    _, gain = ode.data_weights(queries[0]) or (0, 0)
    max_gain = _MAX_FIRST_CALL_GAIN * max(noise_ratio(schedule, times[1]), ode.scale)
    if abs(gain) > max_gain:
        late = schedule.time_at(-math.log(max_gain))
        _, late_sigma = schedule.scales(late)
        _, first_sigma = schedule.scales(times[0])
        if late_sigma > _MIN_FIRST_CALL_SIGMA * first_sigma:
            queries[0] = max(queries[0], late)
    return queries


def correct_for_late_first_call(plan: Plan, schedule: Schedule) -> Plan:
    """Return the plan, changed to use only the predicted data of a first call that is made late.

    The noise that such a call predicts belongs to its own time. The noise at the first node follows
    from the state and the predicted data, and with that a straight path stays exact.

    This is not a part of `FlowDefault.plan`, because calibration needs all calls in one form.
    """
    first = plan.coefficients[0]
    start = plan.times[0]
    late = plan.query_times[0]
    if late == start or isinstance(first.form, str):
        return plan

    # The plan wants p data + q noise, where x = alpha data + sigma noise. The call predicts a
    # late_noise with x = late_alpha data + late_sigma late_noise. Substitute for the noise.
    p, q = first.form
    alpha, sigma = schedule.scales(start)
    late_alpha, late_sigma = schedule.scales(late)
    form = (p + q * (late_alpha - alpha) / sigma, q * late_sigma / sigma)

    def after_calls(calls: range) -> list[Coefficients]:
        return [plan.coefficients[call] if call else replace(first, form=form) for call in calls]

    lookback = _PREDICTOR_DIFFERENCES + 1
    coefficients = coefficient_sequence(plan.calls, after_calls, lookback=lookback)
    return replace(plan, coefficients=coefficients)
