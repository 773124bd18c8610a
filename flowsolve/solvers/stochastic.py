"""Noise in the steps: a flow's reverse-time SDE, and all that lies between it and the ODE.

A step of h in log-SNR keeps the share rho of the state's noise, and draws the rest anew:

    x <- rho (sigma_t / sigma_s) x + alpha_t (1 - rho exp(-h)) data + sigma_t sqrt(1 - rho^2) z

With rho^2 = 1 - eta^2 (1 - exp(-2 h)) and the newest predicted data, that is DDIM. A multistep
method scales its weights to the same sum. The SDE's own kernel would lean further on the
extrapolated end of the step, which gains no order and is unstable under much noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real

from flowsolve.equations.base import ODE
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.frames import DATA, Frame, LogSNRFrame
from flowsolve.equations.propagators import Integrals
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.grids import Grid
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import Eta


@dataclass(frozen=True)
class Stochastic(PlannedSolver):
    """`method`, which interpolates the predicted data, with noise in its steps."""

    method: PlannedSolver
    eta: Eta

    convergence_order = 1

    def default_grid(self, ode: ODE) -> Grid:
        return self.method.default_grid(ode)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        kept = kept_shares(ode, times, self.eta)
        frame = _ForgetfulFrame(ode.schedule, times, kept)
        plan = self.method.plan(_InFrame(ode, frame), times)
        rows = [
            replace(row, noise=fresh_noise(ode.schedule, t, rho))
            for row, t, rho in zip(plan.rows, times[1:], kept, strict=True)
        ]
        return replace(plan, rows=tuple(rows), convergence_order=self.convergence_order)


def kept_shares(ode: ODE, times: Sequence[float], eta: Eta) -> list[float]:
    """Each step's rho. A function eta is read at the middle of the step."""
    if ode.kind == "linear" or not 0 <= times[0] < times[-1] <= 1:
        raise ValueError(
            "eta= needs a flow that is solved from noise towards data, inside [0, 1]; leave it out"
        )
    shares = []
    for s, t in pairwise(times):
        strength = _checked(eta((s + t) / 2) if callable(eta) else eta)
        renewed = -math.expm1(2 * (ode.schedule.log_snr(s) - ode.schedule.log_snr(t)))
        shares.append(math.sqrt(max(0.0, 1 - strength**2 * renewed)))
    return shares


def fresh_noise(schedule: Schedule, t: float, rho: float) -> float:
    return schedule.scales(t)[1] * math.sqrt(1 - rho**2)


def _checked(eta: object) -> float:
    if not isinstance(eta, Real) or not float(eta) >= 0:
        raise ValueError(f"eta must be a number from 0 up, or a function of t that is, not {eta!r}")
    return float(eta)


class _ForgetfulFrame(LogSNRFrame):
    """The data form, in which each step's G is smaller by its rho, and its kernel larger."""

    def __init__(self, schedule: Schedule, times: Sequence[float], kept: Sequence[float]) -> None:
        super().__init__(schedule, DATA)
        self._factors: dict[float, tuple[float, float]] = {}
        """Of G and of the kernel, by the step's end."""
        for (s, t), rho in zip(pairwise(times), kept, strict=True):
            decay = math.exp(self.coordinate(s) - self.coordinate(t))
            self._factors[t] = rho, (1 - rho * decay) / (1 - decay)

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        (G, moments), (rho, gain) = super().integrals(s, t, count), self._factors[t]
        return rho * G, [gain * moment for moment in moments]

    def kernel(self, t: float, s: float) -> float:
        return self._factors[t][1] * super().kernel(t, s)


class _InFrame(FlowODE):
    def __init__(self, ode: ODE, frame: Frame) -> None:
        super().__init__(ode.model, ode.schedule)
        self._frame = frame

    def frame(self, form: str, times: Sequence[float]) -> Frame:
        return self._frame
