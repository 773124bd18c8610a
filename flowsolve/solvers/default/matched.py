"""The default solver under noise: weights that keep the variance right for data of every scale.

DDIM's noisy step has the right mean, but lacks the variance of the data given the state. A
polynomial through past predictions restores it only as the steps shrink, and overshoots on long
ones, because predictions along a noisy path are rough. So each step adds multiples of the latest
changes of the predicted data, and scales its noise, by the amounts that bring the state's variance
nearest to the true one for Gaussian data of all scales at once. That needs only the schedule.
The last step draws nothing, and there the changes restore the finest detail's variance.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from flowsolve.arrays.aliases import Array, Span
from flowsolve.equations.base import ODE
from flowsolve.equations.frames import DATA, StraightFrame
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.grids import Grid
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import Eta
from flowsolve.plans.tape import STATE, Row, output_lags
from flowsolve.solvers.default.flows import query_times
from flowsolve.solvers.stochastic import fresh_noise, kept_shares

# Chosen on three Gaussian mixtures that are not in the benchmark, on power-law spectra, and on four
# samples of the CIFAR network.
_CAUTION = 0.03
"""The price of a correction's own variance: real data is not Gaussian, and punishes large ones."""
_NOISE_CAUTION = 0.25
"""The same for a change of the noise, as a network takes surplus noise for texture."""
_LARGEST_GAIN = 3.0
"""Of the first call's error in the predicted data, over the sigma / alpha at that step's end."""
_WIDEST = 3.0
"""The largest scale that is matched, over the data's."""
_CROWDING = (1.5, 2.25)
"""How the nodes crowd towards data of the scale 1, and of 3, whose detail spans more octaves."""
_LONGEST_FALL = 6.0
"""A step that divides sigma / alpha by more skips scales, and to match those would spoil others."""
_MANY_STEPS = 15
"""From here on a third change is used."""


@dataclass(frozen=True)
class VarianceMatched(PlannedSolver):
    eta: Eta

    convergence_order = 1
    prefers_own_grid = True

    def default_grid(self, ode: ODE) -> Grid:
        return _Crowded(ode.scale)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        schedule, kept = ode.schedule, kept_shares(ode, times, self.eta)
        scales = [schedule.scales(t) for t in times]
        levels = [sigma / alpha for alpha, sigma in scales if alpha and sigma]
        resolved = [low for high, low in pairwise(levels) if high < _LONGEST_FALL * low]
        finest = min([*(resolved or levels), ode.scale])
        stds, queries = np.geomspace(finest, _WIDEST * ode.scale, 24), _query_times(ode, times)
        laws = _Gaussians(stds, scales[0], schedule.scales(queries[0]))
        changes, rows = 2 + (len(kept) >= _MANY_STEPS), []
        for step, rho in enumerate(kept):
            (alpha_s, sigma_s), (alpha_t, sigma_t) = scales[step : step + 2]
            G = rho * sigma_t / sigma_s
            weights, noise = [alpha_t - G * alpha_s], fresh_noise(schedule, times[step + 1], rho)
            if sigma_t or step:  # a lone step to the data has nothing to adjust
                weights, noise = laws.step(G, weights[0], noise, alpha_t, sigma_t, changes)
            terms = ((STATE, G), *zip(output_lags(len(weights)), weights, strict=True))
            rows.append(Row(DATA, terms, noise=noise))
        return self._assemble(ode, times, queries, rows)


def _query_times(ode: ODE, times: Sequence[float]) -> list[float]:
    """A noise model's first call comes late, where the state would be much the same noise.

    Its error enters the predicted data times sigma / alpha, and the next steps extrapolate that.
    """
    schedule, queries = ode.schedule, query_times(ode, times)
    limit = _LARGEST_GAIN * max(math.exp(-schedule.log_snr(times[1])), ode.scale)
    late, (_, gain) = schedule.time_at(-math.log(limit)), ode.data_weights(queries[0]) or (0, 0)
    is_alike = schedule.scales(late)[1] > 0.9 * schedule.scales(times[0])[1]
    if abs(gain) > limit and is_alike:
        queries[0] = max(queries[0], late)
    return queries


@dataclass(frozen=True)
class _Crowded:
    """Uniform in a root of sigma / (sigma + scale alpha)."""

    scale: float

    def __call__(self, steps: int, span: Span, schedule: Schedule) -> Array:
        frame = StraightFrame(schedule, self.scale)
        power = np.interp(np.log(self.scale), (0, np.log(3)), _CROWDING)
        first, last = ((1 - frame.coordinate(t)) ** (1 / power) for t in span)
        inner = 1 - np.linspace(first, last, steps + 1)[1:-1] ** power
        return [span[0], *map(frame.time_at, inner.tolist()), span[1]]


class _Gaussians:
    """A run on data ~ N(0, s^2) for many s. There the predicted data is a gain times the state."""

    def __init__(self, stds: Array, start: tuple[float, float], query: tuple[float, float]) -> None:
        """`start` and `query` are the (alpha, sigma) of the first state, and of its call."""
        self._variances = stds**2
        self._covariance = self._true(*start)[:, None, None]
        """Of the latest states, newest first, for each s."""
        self._gains = self._gain(*query)

    def _true(self, alpha: float, sigma: float) -> Array:
        return alpha**2 * self._variances + sigma**2

    def _gain(self, alpha: float, sigma: float) -> Array:
        return (alpha * self._variances / self._true(alpha, sigma))[:, None]

    def step(
        self, G: float, held: float, noise: float, alpha: float, sigma: float, changes: int
    ) -> tuple[list[float], float]:
        """Improve x <- G x + held data + noise z, and take it. Gives the new weights."""
        true, (count, known) = self._true(alpha, sigma), self._gains.shape
        # A next state is a vector of weights on the known states and then on z.
        gram = np.zeros((count, known + 1, known + 1))
        gram[:, :-1, :-1], gram[:, -1, -1] = self._covariance, 1.0
        differences = (np.eye(known) - np.eye(known, k=-1))[:, :-1]
        plain, options = np.zeros((count, known + 1)), np.zeros((count, known + 1, known))
        plain[:, 0], plain[:, -1] = G + held * self._gains[:, 0], noise
        options[:, :-1, :-1], options[:, -1, -1] = self._gains[..., None] * differences, noise

        amounts = _match(gram / true[:, None, None], plain, options)
        state = plain + options @ amounts
        shared = (gram @ state[..., None])[..., 0]
        gram[:, 1:, 1:] = self._covariance
        gram[:, 0, 1:] = gram[:, 1:, 0] = shared[:, :-1]
        gram[:, 0, 0] = (shared * state).sum(1)
        self._covariance = gram[:, : changes + 1, : changes + 1]
        self._gains = np.hstack([self._gain(alpha, sigma), self._gains[:, :changes]])
        weights = differences @ amounts[:-1]
        weights[0] += held
        return weights.tolist(), float(noise * (1 + amounts[-1]))


def _match(gram: Array, plain: Array, options: Array) -> Array:
    """The amounts that bring each norm of plain + options amounts near 1, by Gauss-Newton."""
    weighted = gram @ options
    amounts = np.zeros(options.shape[-1])
    cautions = np.append(amounts[1:] + _CAUTION, _NOISE_CAUTION)
    price = cautions * (weighted * options).sum((0, 1)) + 1e-30
    for _ in range(6):
        state = plain + options @ amounts
        norms = np.sqrt(np.einsum("si,sij,sj->s", state, gram, state))
        slopes = np.einsum("si,sik->sk", state, weighted) / norms[:, None]
        gradient = slopes.T @ (norms - 1) + price * amounts
        amounts -= np.linalg.solve(slopes.T @ slopes + np.diag(price), gradient)
    return amounts
