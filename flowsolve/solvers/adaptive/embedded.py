"""Solve to a tolerance with an embedded Runge-Kutta pair.

A step of size h from (x, t) evaluates the stages k_i, and from them the new state and its error:

    k_i = f(x + h sum_j a_ij k_j, t + c_i h)
    x_new = x + h sum_i b_i k_i
    error = h sum_i (b_i - b_embedded_i) k_i

The last stage is reused as the first stage of the next step. The step is accepted if the error
is at most atol + rtol max(|x|, |x_new|). With `ratio` the error over that bound, the next step
size is 0.9 h ratio^(-1 / order) [1]. The constants are torchdiffeq's, so both take the same steps.

References:
    [1] Hairer, Norsett and Wanner, "Solving Ordinary Differential Equations I: Nonstiff
        Problems", section II.4.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from flowsolve.arrays.aliases import Array, Span, State
from flowsolve.solvers.adaptive.base import Adaptive
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solvers.adaptive.dense import Piece
from flowsolve.solvers.adaptive.tableaus import TABLEAUS, Tableau

_SAFETY = 0.9
_MIN_FACTOR = 0.2
_MAX_FACTOR = 10.0


@dataclass(frozen=True)
class Embedded(Adaptive):
    """Takes adaptive steps with one of the pairs in `TABLEAUS`.

    Attributes:
        method: The name of the pair.
        convergence_order: The order of the solution that it keeps.
        caution: By how much it underestimates its error. Its default tolerances are that much
            tighter.
    """

    method: str
    convergence_order: int
    caution: float = 1.0

    @property
    def calls_a_step(self) -> int:
        return len(TABLEAUS[self.method].a)

    def default_rtol(self, noise: float = 0.0) -> float:
        return super().default_rtol(noise) / self.caution

    def march(self, course: Course, x: State, slope: State, span: Span) -> Iterator[Piece]:
        tableau = TABLEAUS[self.method]
        order = self.convergence_order
        method = _Method(tableau, course, span, slope)
        t = span[0]
        s = method.position_of(t)
        size = course.settings.first_step or method.first_step_size(x, slope, s, order)

        while t != span[1]:
            # Where interpolation costs model calls, it is cheaper to end a step on a save time.
            stop = span[1]
            if tableau.interpolation_parts > 1 and course.ahead:
                stop = min(stop, course.ahead[-1], key=method.position_of)
            s_stop = method.position_of(stop)
            s_next = min(s + min(size, course.max_step), s_stop)
            if not s_next > s:
                raise course.caller.stalled(*method.latest_call)

            step = method.step(x, slope, s, s_next)
            ratio = method.error_ratio(step)
            if math.isnan(ratio):  # the step may have left the model's domain
                size = course.shorter(s_next - s, *method.latest_call)
                continue
            size = (s_next - s) * _step_factor(ratio, order)
            if ratio > 1:
                # Rounding must not turn the shorter step back into the one that was rejected.
                size = min(size, math.nextafter(s_next, s) - s)
                continue

            x = step.x_end
            slope = step.stages[-1]
            s = s_next
            t = stop if s == s_stop else method.time_at(s)
            interpolant = _Interpolant(method, step)
            if course.settings.dense:
                interpolant.prepare()  # the model may change after the solve
            yield Piece(t, x, interpolant)


def _step_factor(error_ratio: float, order: int) -> float:
    """Return the factor for the next step size. An accepted step is never followed by less."""
    if error_ratio == 0:
        return _MAX_FACTOR
    least = 1.0 if error_ratio < 1 else _MIN_FACTOR
    factor: float = _SAFETY / error_ratio ** (1 / order)
    return min(_MAX_FACTOR, max(least, factor))


class _Step(NamedTuple):
    """Holds one step, between the positions `start` and `end`. `h` is its signed size in t."""

    start: float
    end: float
    h: float
    x_start: State
    x_end: State
    stages: Sequence[State]


class _Method:
    """Applies a tableau to one ODE, over one span.

    Steps are measured in a position s, which rises whichever way t runs. It counts from the point
    of the span that is nearest to t = 0, so that short steps survive on a span far from zero.

    Attributes:
        latest_call: The time and the output of the latest model call, for an error message.
    """

    def __init__(self, tableau: Tableau, course: Course, span: Span, slope: State) -> None:
        self.tableau = tableau
        self.backend = course.backend
        self.latest_call: tuple[float, State] = (span[0], slope)
        self._caller = course.caller
        self._tolerance = course.tolerance
        self._origin = min(max(0.0, min(span)), max(span))
        self._direction = 1.0 if span[1] > span[0] else -1.0

    def position_of(self, t: float) -> float:
        return self._direction * (t - self._origin)

    def time_at(self, s: float) -> float:
        return self._origin + self._direction * s

    def step(self, x: State, slope: State, start: float, end: float) -> _Step:
        """Take one step from x, whose velocity is `slope`, without testing its error."""
        h = self._direction * (end - start)
        stages = [slope]
        for weights, fraction in zip(self.tableau.a, self.tableau.c, strict=True):
            x_stage = self.advance(x, h, weights, stages)
            s = end if fraction == 1 else start + fraction * (end - start)
            stages.append(self._velocity(x_stage, s))

        if self.tableau.last_stage_is_solution:
            x_end = x_stage
        else:
            x_end = self.advance(x, h, self.tableau.b, stages)
        return _Step(start, end, h, x, x_end, stages)

    def advance(
        self, x: State, h: float, weights: Sequence[float], stages: Sequence[State]
    ) -> State:
        """Return x + h sum_i weights_i stages_i. x is added last, for less round-off."""
        terms = [(i, h * weight) for i, weight in enumerate(weights) if weight != 0]
        terms.append((len(stages), 1.0))
        return self.backend.combine(tuple(terms), [*stages, x])

    def error_ratio(self, step: _Step) -> float:
        """Return a step's estimated error over the error allowed, or NaN if any stage is NaN."""
        backend = self.backend
        # Weights of zero stay in the sum, so that a NaN in their stages shows.
        terms = tuple((i, step.h * weight) for i, weight in enumerate(self.tableau.b_error))
        with backend.no_grad():
            error = backend.combine(terms, step.stages)
            ends = zip(backend.split(step.x_start), backend.split(step.x_end), strict=True)
            magnitude = backend.join([backend.xp.maximum(abs(a), abs(b)) for a, b in ends])
        return self._tolerance.norms([error], magnitude)[0]

    def first_step_size(self, x: State, slope: State, s: float, order: int) -> float:
        """Return a size for the first step, from one trial step of Euler's method.

        The algorithm and its constants are those of the module's reference.
        """
        x_norm, slope_norm = self._tolerance.norms([x, slope], x)
        if min(x_norm, slope_norm) < 1e-5 or math.isinf(slope_norm):
            trial = 1e-6
        else:
            trial = 0.01 * x_norm / slope_norm

        x_trial = self.advance(x, self._direction * trial, [1.0], [slope])
        slope_change = self._velocity(x_trial, s + trial) - slope
        curvature = self._tolerance.norms([slope_change], x)[0] / trial

        rate = max(slope_norm, curvature)
        if rate <= 1e-15 or math.isinf(rate):
            return max(1e-6, 1e-3 * trial)
        size: float = (0.01 / rate) ** (1 / order)
        return min(100 * trial, size)

    def _velocity(self, x: State, s: float) -> State:
        """Return a copy of the model's velocity, since a model may reuse its output buffer."""
        t = self.time_at(s)
        velocity = 1.0 * self._caller.velocity(x, t)
        self.latest_call = (t, velocity)
        return velocity


class _Interpolant:
    """Evaluates a Hermite polynomial over one step.

    The polynomial matches x and x' at both ends. For a higher degree it also matches the
    tableau's midpoint, or x and x' between the parts of the step, which each take a step.
    """

    def __init__(self, method: _Method, step: _Step) -> None:
        self._method = method
        self._step = step
        self._known: list[State] = []
        """The states that the polynomial matches, followed by the velocities."""

    def prepare(self) -> None:
        """Compute what the polynomial matches, and release the stages."""
        method = self._method
        step = self._step
        states = [step.x_start]
        slopes = [step.stages[0]]

        parts = method.tableau.interpolation_parts
        for i in range(1, parts):
            end = step.start + (step.end - step.start) * i / parts
            inner = method.step(step.x_start, step.stages[0], step.start, end)
            states.append(inner.x_end)
            slopes.append(inner.stages[-1])

        midpoint_weights = method.tableau.b_midpoint
        if midpoint_weights is not None:
            states.append(method.advance(step.x_start, step.h, midpoint_weights, step.stages))

        states.append(step.x_end)
        slopes.append(step.stages[-1])
        self._known = states + slopes
        self._step = step._replace(stages=())

    def __call__(self, t: float) -> State:
        """Return the state at a time inside the step."""
        if not self._known:
            self.prepare()

        step = self._step
        fraction = (self._method.position_of(t) - step.start) / (step.end - step.start)
        slope_count = self._method.tableau.interpolation_parts + 1
        state_count = len(self._known) - slope_count
        powers = fraction ** np.arange(len(self._known))
        weights = powers @ _hermite_basis(state_count, slope_count)
        weights[state_count:] *= step.h
        return self._method.backend.combine(tuple(enumerate(weights.tolist())), self._known)


@cache
def _hermite_basis(value_count: int, slope_count: int) -> Array:
    """Return the matrix from a polynomial's values and slopes to its coefficients.

    The values are evenly spaced over [0, 1], and so are the slopes.
    """
    powers = np.arange(value_count + slope_count)
    value_points = np.linspace(0, 1, value_count)[:, None]
    slope_points = np.linspace(0, 1, slope_count)[:, None]
    value_rows = value_points**powers
    slope_rows = powers * slope_points ** np.maximum(powers - 1, 0)
    return np.linalg.inv(np.vstack([value_rows, slope_rows]))
