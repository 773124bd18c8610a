"""Noise in the steps of a multistep method, from a flow's ODE to its reverse-time SDE.

A step from s to t, of length h in the log-SNR, keeps the fraction rho of the state's noise, and
replaces the rest by a standard normal draw z:

    x <- rho (sigma_t / sigma_s) x + alpha_t (1 - rho exp(-h)) data + sigma_t sqrt(1 - rho^2) z
    rho^2 = 1 - eta^2 (1 - exp(-2 h))

With the newest predicted data, this is the stochastic step of Song et al. (2020), "Denoising
Diffusion Implicit Models", arXiv:2010.02502. A multistep method has several predictions in place
of one, and their weights are scaled to add up to the same total.

The SDE's exact kernel is not used. It would put more weight on the end of the step, where the data
is extrapolated furthest. That gains no order, and is unstable under much noise.
"""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Real

from flowsolve.equations.coordinates import DATA, Coordinates, LogSNRCoordinates
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.ode import ODE
from flowsolve.equations.propagators import Integrals
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.cache import pure
from flowsolve.plans.coefficients import Coefficients, coefficient_sequence, lookback_of
from flowsolve.plans.grids import Grid
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import Eta


@pure
@dataclass(frozen=True)
class Stochastic(PlannedSolver):
    """A method that interpolates the predicted data at one call a step, with noise in its steps."""

    method: PlannedSolver
    eta: Eta

    convergence_order = 1

    def default_grid(self, ode: ODE) -> Grid:
        return self.method.default_grid(ode)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        """Plan the method for the mean of each step, and then add the noise."""
        rhos = kept_noise_fractions(ode, times, self.eta)
        plan = self.method.plan(_MeanODE(ode, times, rhos), times)

        def with_noise(steps: range) -> list[Coefficients]:
            noisy = []
            for step in steps:
                noise = fresh_noise_std(ode.schedule, times[step + 1], rhos[step])
                noisy.append(replace(plan.coefficients[step], noise=noise))
            return noisy

        lookback = lookback_of(plan.coefficients)
        coefficients = coefficient_sequence(
            plan.calls, with_noise, lookback=lookback, is_noisy=True
        )
        return self.build_plan(ode, times, plan.query_times, coefficients)


def kept_noise_fractions(ode: ODE, times: Sequence[float], eta: Eta) -> Sequence[float]:
    """Return each step's rho. If eta is a function, it is read at the middle of the step."""
    if ode.kind == "linear" or not 0 <= times[0] < times[-1] <= 1:
        raise ValueError(
            "eta= needs a flow that is solved from noise towards data, inside [0, 1]; leave it out"
        )

    rhos = array("d")
    for s, t in pairwise(times):
        step_eta = _checked_eta(eta((s + t) / 2) if callable(eta) else eta)
        h = ode.schedule.log_snr(t) - ode.schedule.log_snr(s)
        replaced_variance = step_eta**2 * -math.expm1(-2 * h)
        rhos.append(math.sqrt(max(0.0, 1 - replaced_variance)))
    return rhos


def fresh_noise_std(schedule: Schedule, t: float, rho: float) -> float:
    """Return the standard deviation of the noise that is drawn in a step to the time t."""
    _, sigma = schedule.scales(t)
    return sigma * math.sqrt(1 - rho**2)


def _checked_eta(eta: object) -> float:
    if not isinstance(eta, Real) or not float(eta) >= 0:
        raise ValueError(f"eta must be a number from 0 up, or a function of t that is, not {eta!r}")
    return float(eta)


class _MeanODE(FlowODE):
    """A flow for which a multistep method plans the means of the noisy steps on one grid."""

    def __init__(self, ode: ODE, times: Sequence[float], rhos: Sequence[float]) -> None:
        super().__init__(ode.model, ode.schedule)
        self._times = times
        self._rhos = rhos

    def coordinates(self, form: str, times: Sequence[float]) -> Coordinates:
        return _MeanCoordinates(self.schedule, self._times, self._rhos)


class _MeanCoordinates(LogSNRCoordinates):
    """The data form, with each step's G multiplied by rho and its kernel raised to match."""

    def __init__(self, schedule: Schedule, times: Sequence[float], rhos: Sequence[float]) -> None:
        super().__init__(schedule, DATA)
        self._times = times
        self._rhos = rhos

    def integrals(self, s: float, t: float, count: int) -> Integrals:
        G, moments = super().integrals(s, t, count)
        rho, gain = self._factors(t)
        return rho * G, [gain * moment for moment in moments]

    def kernel(self, t: float, s: float) -> float:
        _, gain = self._factors(t)
        return gain * super().kernel(t, s)

    def _factors(self, t: float) -> tuple[float, float]:
        """Return the factors of G and of the kernel, for the step that ends at the node t."""
        step = bisect_left(self._times, t) - 1
        rho = self._rhos[step]
        decay = math.exp(self.coordinate(self._times[step]) - self.coordinate(t))
        return rho, (1 - rho * decay) / (1 - decay)
