"""Adams' predictor-corrector with variable steps and order, at one model call a step.

In a frame with coordinate u, a step from u_n is x <- G x + integral of K N. With the modified
divided differences D_j of the past outputs N, and the Newton weights g_j of the frame's moments,

    predicted = G x + sum over j < p of g_j D_j,      corrected = predicted + g_p D'_p

where D' takes in the output at the predicted state. That output also opens the next step, as in
UniPC. The corrector's change is the predictor's error. It reaches the solution only through the
model, so that over a span it adds up to a multiple of the tolerance, however many the steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from flowsolve.arrays.aliases import Span, State
from flowsolve.arrays.operators import Weight
from flowsolve.equations.base import ODE
from flowsolve.equations.frames import Frame
from flowsolve.plans.ivp import IVP
from flowsolve.solvers.adaptive.base import Adaptive
from flowsolve.solvers.adaptive.calls import Call
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solvers.adaptive.dense import Piece
from flowsolve.solvers.adaptive.differences import Differences, GradientFound
from flowsolve.solvers.adaptive.per_sample import solve_each
from flowsolve.solvers.adaptive.small_states import differences_for
from flowsolve.solvers.multistep import newton_weights

MAX_ORDER = 9
"""Beyond it the method is stable only for uselessly short steps."""
_AIM, _LIMIT = 0.3, 3.0
"""In tolerances, the predictor's error that a step aims at, and that which rejects it. The gap
keeps rejections rare, and the corrected state is several times better than the predicted one."""
_MAX_GROWTH = 4.0
_ERROR_CONSTANTS = newton_weights(
    range(0, -MAX_ORDER - 2, -1), [1 / (k + 1) for k in range(MAX_ORDER + 2)]
)
_ERROR_CONSTANTS = [g / math.factorial(p) for p, g in enumerate(_ERROR_CONSTANTS)]
"""Of the predictor of each order, on equal steps."""


@dataclass(frozen=True)
class Adams(Adaptive):
    convergence_order = 2
    options = (*Adaptive.options, "per_sample")

    def frame(self, ode: ODE, t: float) -> Frame:
        return ode.adaptive_frame(t)

    def default_atol(self, rtol: float, values: int) -> float:
        """Of many values some always pass near zero, where their own size is no measure."""
        return rtol * min(1.0, values / 10) ** 2

    def run(self, ivp: IVP) -> tuple[State, Sequence[float]]:
        if ivp.options.get("per_sample") in (None, False):
            return super().run(ivp)
        return solve_each(self, ivp)

    def march(self, course: Course, x: State, slope: State, span: Span) -> Iterator[Call | Piece]:
        frame, caller, (t, end) = course.frame, course.caller, span
        table = differences_for(frame, course.tolerance, x, slope)
        control, u = _Control(course, x, slope, span), frame.coordinate(t)
        past = [u]  # the nodes in u, newest first
        while t != end:
            order, following = control.order, control.next_time(t, u)
            reached = frame.coordinate(following)
            if not (h := reached - u):
                raise caller.stalled(t, slope)
            G, moments = frame.integrals(t, following, order + 1)
            nodes, predictor, corrector, rescaling = _weights(past, h, moments)
            yield (call := caller.ask(table.predict(G, predictor), following))
            slope = caller.read(call, frame.form)
            try:
                error, sizes = table.correct(slope, rescaling, corrector, order)
            except GradientFound:
                table = table.with_gradients()
                continue
            if error <= _LIMIT:
                control.accept(h, error, sizes)
                past = [reached, *past[: control.order]]
                x, step = table.accept(len(past))
                at = partial(_state_at, frame, table, step, t, h, nodes, order)
                yield Piece(following, x, at)
                t, u = following, reached
            else:
                control.reject(h, error, sizes)


def _weights(
    past: list[float], h: float, moments: list[Weight]
) -> tuple[list[float], list[Weight], Weight, list[float]]:
    """The nodes in units of the step, the weights of predictor and corrector, and the factors
    that carry each D_j over to this step."""
    u, node, factor = past[0], 0.0, 1.0
    nodes, rescaling = [node], [factor]
    for earlier in past[1:]:
        gap, node = 1.0 - node, (earlier - u) / h
        factor *= gap / -node
        nodes.append(node)
        rescaling.append(factor)
    weights, before, after = newton_weights(nodes, moments), 1.0, 1.0
    for j in range(1, len(weights) - 1):
        before *= -nodes[j]
        after *= 1.0 - nodes[j]
        weights[j] = weights[j] / before
    return nodes, weights, weights.pop() / after, rescaling


def _state_at(
    frame: Frame,
    table: Differences,
    step: object,
    start: float,
    h: float,
    nodes: list[float],
    order: int,
    t: float,
) -> State:
    """Integrate the corrector's polynomial over a part of the step."""
    G, moments = frame.integrals(start, t, order + 1)
    fraction = (frame.coordinate(t) - frame.coordinate(start)) / h
    newton = newton_weights([1.0, *nodes], [m * fraction**k for k, m in enumerate(moments)])
    products = [math.prod([1.0 - node for node in nodes[:j]]) for j in range(len(newton))]
    return table.weighted(step, G, [w / p for w, p in zip(newton, products, strict=True)])


class _Control:
    """Chooses each step's order and its length, which is measured in u."""

    def __init__(self, course: Course, x: State, slope: State, span: Span) -> None:
        self._frame, self._end = course.frame, span[1]
        self._course = course
        start, self._last = map(self._frame.coordinate, span)
        self.order, self._is_starting, self._rejections = 1, True, 0
        length, first = self._last - start, course.settings.first_step
        if first is None:
            # Euler's error is h^2 x'', and x' may change about as fast as x, or over the span.
            size, speed = course.tolerance.norms([x, slope], x)
            step = abs(length) * math.sqrt(min(course.tolerance.rtol, 0.1))
            if 0 < speed < math.inf:
                duration = min(abs(length), size / speed) if size > 1 else abs(length)
                step = min(step, math.sqrt(duration / speed))
            self._step = math.copysign(max(step / 2, 16 * math.ulp(start)), length)
        elif first < abs(span[1] - span[0]):
            self._step = self._frame.coordinate(span[0] + math.copysign(first, length)) - start
        else:
            self._step = length

    def next_time(self, t: float, u: float) -> float:
        """The last two steps share what is left, so that neither is wasted."""
        steps_left = (self._last - u) / self._step if self._step else math.inf
        if steps_left <= 1.1:
            following = self._end
        else:
            step = self._step if steps_left > 2 else (self._last - u) / 2
            following = self._frame.time_at(u + step)
        if abs(following - t) > (max_step := self._course.max_step):
            left = self._end - t
            following = t + math.copysign(min(max_step, abs(left) / 2), left)
        # A rejected step that cannot be shortened is a stall, and so is one that turns back.
        is_stuck = self._rejections and abs(following - t) <= 4 * math.ulp(t)
        return t if is_stuck or (following - t) * (self._end - t) < 0 else following

    def accept(self, h: float, error: float, sizes: list[float]) -> None:
        """`sizes` are those of D'_j for j from order - 1 on. Take the order of the longest step."""
        order = best = self.order
        error += 1e-12
        growth = (_AIM / error) ** (1 / (order + 1))
        unit = error / (sizes[1] * _ERROR_CONSTANTS[order] + 1e-300)
        can_rise = len(sizes) > 2 and order < MAX_ORDER and (order == 1 or sizes[2] < sizes[0])
        other = order + 1 if can_rise else order - 1
        if other and (size := sizes[other - order + 1]):
            expected = unit * size * _ERROR_CONSTANTS[other] + 1e-300
            allowed = (_AIM / expected) ** (1 / (other + 1))
            if allowed > growth:
                best, growth = other, allowed
        if growth > _MAX_GROWTH and order >= 3:
            # More accuracy is of no use, and a high order on growing steps magnifies round-off.
            best, growth = max(order - 1, 3), _MAX_GROWTH
        elif self._is_starting:  # no difference tells of the next order yet, so it is tried
            self._is_starting = best == order < MAX_ORDER
            best += self._is_starting
        limit = 1.0 if self._rejections else _MAX_GROWTH if self._is_starting else _MAX_GROWTH / 2
        self.order, self._rejections = best, 0
        self._step = h * (growth if growth < limit else limit)

    def reject(self, h: float, error: float, sizes: list[float]) -> None:
        order = self.order
        self._rejections += 1
        self._is_starting = self._is_starting and order == 1
        self._step = h * max(0.1, (_AIM / error) ** (1 / (order + 1)) if error < math.inf else 0)
        if self._rejections > 2:  # the past says nothing here, as at a jump
            self.order = 1
        elif order > 1 and sizes[0] < sizes[1]:
            self.order -= 1
