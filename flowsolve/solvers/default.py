"""The default solver: one rule from the schedule and the step count.

A flow is solved in the coordinates that make it a rectified flow (`StraightFrame`), by an Adams
predictor-corrector whose higher differences fade as the steps grow long: extrapolating over a long
step is what fails under strong guidance. With very few steps the data prediction extrapolates
better than the velocity, so there it is UniPC's bh2. docs/benchmarks.md says what it was tuned on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from flowsolve.arrays.aliases import Array, Span
from flowsolve.arrays.operators import Weight
from flowsolve.equations.base import ODE
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.frames import StraightFrame
from flowsolve.equations.schedules import RF, Schedule
from flowsolve.plans.grids import Grid, uniform
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.solvers.multistep import Builder, Multistep, Window, polynomial_weights
from flowsolve.solvers.unipc import UniPC

_WIDEST = 4.0  # data has about unit scale, whatever noise an exploding schedule has at t = 1/2


@dataclass(frozen=True)
class Default(PlannedSolver):
    """One model call a step. A `LinearODE` gets third-order exponential UniPC on equal steps."""

    convergence_order = 2

    def default_grid(self, ode: ODE) -> Grid:
        return uniform if ode.kind == "linear" else tuned_grid

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        if ode.kind == "linear":
            return UniPC(3).plan(ode, times)
        is_flow = ode.kind == "flow"
        if len(times) - 1 <= _few_steps(ode.schedule) and min(times) >= 0 and max(times) <= 1:
            return UniPC(2, "bh2").plan(ode if is_flow else FlowODE(ode.model), times)
        frame = default_frame(ode.schedule) if is_flow else ode.straight_frame()
        u = [frame.coordinate(t) for t in times]
        unit = max(1.0, abs(u[-1] - u[0]))
        longest = min(max(abs(b - a) for a, b in pairwise(u)) / unit, 1 / 3)
        fine = 1 - 12 * longest
        if ode.schedule == RF():  # on a coarse grid its predictor leans against the curvature
            reach, power = 2.9, 2
            curvature, boost = 0.45 * fine * (1 - 3 * longest), 6 * longest
        else:
            reach, power = 4.2, 3
            curvature, boost = max(0.0, 1 - 8 * longest), min(max(0.0, 7 * longest - 0.7), 0.5)

        def predictor(window: Window) -> list[Weight]:
            slope = max(0.0, 1 - abs(reach * window.h / unit) ** power)
            return _scaled_adams(window, slope, curvature)

        def corrector(window: Window) -> list[Weight]:
            # Overweighting the curvature makes up for what the predictor gave away.
            return _scaled_adams(window, 1.0, 1 + boost, max(0.0, fine))

        def final(window: Window) -> list[Weight]:
            return _scaled_adams(window, max(0.0, 1 - 15 * abs(window.h) / unit), 0.0)

        method = Multistep(
            predictor, history=3 if curvature else 2, order=2, corrector=corrector, final=final
        )
        return self._assemble(ode, times, *Builder(method, frame, times).build())


def _few_steps(schedule: Schedule) -> int:
    return 4 if schedule == RF() else 8


def _scaled_adams(window: Window, *trust: float) -> list[Weight]:
    """Adams weights in Newton's form, with the k-th divided difference scaled by trust[k - 1]."""
    weights = previous = [window.moments[0]]
    for count in range(2, len(window.nodes) + 1):
        current = polynomial_weights(window.nodes[:count], window.moments)
        share = trust[count - 2]
        triples = zip([*weights, 0.0], current, [*previous, 0.0], strict=True)
        weights, previous = [w + share * (new - old) for w, new, old in triples], current
    return weights


def tuned_grid(steps: int, span: Span, schedule: Schedule) -> Array:
    """Steps that shrink towards the data, where detail appears on every scale."""
    coarse = min(1.0, 4 / steps)
    if schedule == RF():
        if steps <= _few_steps(schedule):
            return uniform(steps, span, schedule)
        fractions = warp(steps, 1.03 - 0.22 * coarse**2, 0.05 + 0.54 * coarse**4, bulge=-1.0)
        return span[0] + (span[1] - span[0]) * fractions
    # Strong guidance bears no long step, so of very few only the last is shortened.
    if steps <= 6 and _middle(schedule) < _WIDEST:
        h = (span[1] - span[0]) / (steps - 0.15 * (steps > 4))
        return [*(span[0] + h * np.arange(steps)), span[1]]
    # The fewer the calls, the more of them go to high noise, where the layout is decided.
    frame = _balanced(schedule, 0.6 + 1.7 * coarse**3)
    first, last = (frame.coordinate(t) for t in span)
    u = first + (last - first) * warp(steps, 0.3, 0.2 if steps <= _few_steps(schedule) else 0.1)
    return [span[0], *map(frame.time_at, u[1:-1].tolist()), span[1]]


def warp(steps: int, start_slope: float, end_slope: float, bulge: float = 0.0) -> Array:
    """Equal steps through the cubic from 0 to 1 with these slopes, raised in the middle."""
    s = np.linspace(0, 1, steps + 1)
    bend = start_slope * (1 - s) - end_slope * s + bulge * s * (1 - s)
    return s * s * (3 - 2 * s) + s * (1 - s) * bend


def default_frame(schedule: Schedule) -> StraightFrame:
    return _balanced(schedule, 1.0 if schedule == RF() else 1.8)


def _balanced(schedule: Schedule, factor: float) -> StraightFrame:
    """u = 1/2 falls where sigma / alpha is `factor` times its value at t = 1/2."""
    return StraightFrame(schedule, factor * _middle(schedule))


def _middle(schedule: Schedule) -> float:
    return min(math.exp(-schedule.log_snr(0.5)), _WIDEST)
