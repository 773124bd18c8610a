"""The default for a bare callable, which may be any ODE: stabilised Adams on a near-uniform grid.

Adams weights with more history than their order needs spend the rest on stability. Each rung
below is stable while the mean step times the ODE's rate is above -1, as Euler's method is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import sub
from typing import NamedTuple

import numpy as np

from flowsolve.arrays.aliases import Array, Span
from flowsolve.equations.base import ODE
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.grids import Grid
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.tape import Row, run_on_host
from flowsolve.solvers.default.adams import Trust, adams_rows, is_rough


class Rung(NamedTuple):
    order: int
    least_steps: int
    """With fewer, its history would span too much of the solve."""
    predictor: tuple[float, ...]
    """The trust in each difference, from `python -m tests.benchmarks.derive_stable`."""

    @property
    def corrected(self) -> int:
        """How many differences its corrector takes."""
        return max(2, self.order - 1)


RUNGS = (
    Rung(2, 1, (-0.074,)),
    Rung(2, 5, (0.367, -0.235)),
    Rung(3, 9, (1, -0.911, 0.167)),
    Rung(4, 20, (1, 1, -2.152, 0.934, -0.119)),
    Rung(5, 100, (1, 1, 1, -5.522, 4.905, -1.732, 0.224)),
)
_TRAPEZOID = Rung(2, 1, (0.0,))
"""The last resort on a rough grid."""
_RAMP, _TAPER = 1 / 30, 1 / 8
LONGEST_STEP = 1 / (1 - _RAMP - _TAPER)
"""Of the own grid, over the mean step."""


@dataclass(frozen=True)
class PlainRule(PlannedSolver):
    convergence_order = 2

    def default_grid(self, ode: ODE) -> Grid:
        return tapered

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        t, steps = np.array(times), len(times) - 1
        longest = max(map(abs, map(sub, times[1:], times)))
        # Many short steps beside a few long ones make no fine grid.
        count = min(steps, LONGEST_STEP * abs(times[-1] - times[0]) / longest)
        rungs = [_TRAPEZOID, *(rung for rung in RUNGS if rung.least_steps <= count)]
        while True:
            rows = adams_rows(t, np.ones(len(t)), "velocity", _trust(steps, rungs))
            if len(rungs) == 1 or not is_rough(times, 1.02) or _is_stable(rows, t):
                return self._assemble(ode, times, times[:-1], rows)
            rungs.pop()


def tapered(steps: int, span: Span, schedule: Schedule) -> Array:
    """Equal steps that shrink at both ends.

    The ramp keeps the low-order start from capping the order. The taper serves a callable that is
    a rectified flow, whose velocity sharpens towards the data.
    """
    s = np.linspace(0, 1, steps + 1)
    shares = s - _RAMP * (1 - (1 - s) ** (1 / _RAMP)) - _TAPER * s ** (1 / _TAPER)
    return span[0] + (span[1] - span[0]) * shares / shares[-1]


def _is_stable(rows: Sequence[Row], t: Array) -> bool:
    """Whether the rows stay bounded on x' = r (cos(r t) - x), for any r that Euler bears."""
    rates = np.array([0.25, 0.5, 0.75, 1]) / max(np.diff(t), key=abs)
    forcing = np.cos((t[:-1, None] - t[0]) * rates)
    states = run_on_host(rows, np.zeros(len(rates)), lambda call, x: rates * (forcing[call] - x))
    return not any(abs(x).max() > 1.5 for x in states)  # the solution stays within 1


def _trust(steps: int, rungs: Sequence[Rung]) -> Trust:
    """The steps climb the rungs. A long history waits until the start's errors have decayed."""
    predictor = np.zeros((steps, len(rungs[-1].predictor)))
    corrector = np.ones((steps, rungs[-1].corrected))
    for rung in rungs:
        history = len(rung.predictor)
        first = max(history, rung.least_steps // 7)
        predictor[first:, :history] = rung.predictor
        corrector[first:] = np.arange(corrector.shape[1]) < rung.corrected
    return Trust(predictor, corrector)
