"""Fit the constants of the default solver for flows, the two instances of `Tuning`.

python -m tests.fitting.fit_default [small] [images] [--rounds 6]

A contest is one model at one number of calls, beside the best peer. The fit lowers the mean log
error over the contests, and above all the error of those in which the default is not ahead. It
starts from today's values, and prints new ones.
"""

import argparse
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize

import flowsolve as fs
from flowsolve.solvers.default.flows import IMAGES, SMALL, FlowDefault, Tuning
from tests.fitting.models import image_cases, small_cases
from tests.support import peers
from tests.support.cases import Case

IMPOSED_GRIDS = ((1, 6), (3, 5), (3, 10), (3, 20), (5, 8))
"""The (shift, calls) of grids on which the small models must also beat diffusers' UniPC."""
SOFTPLUS_SHARPNESS = 10

# A change to a constant is measured relative to its starting value.
UNIT_OF_ZERO = 0.3
"""The unit of change of a constant that starts at 0."""
DIFFERENCE_STEP = 0.01
MAX_CHANGE = 0.2
ATTEMPTS = 4


@dataclass(frozen=True)
class Target:
    """What to fit for one kind of data."""

    make_cases: Callable
    constants: tuple
    mean_weight: float
    """The weight of the mean log error, beside that of the contests that are lost."""


# Small image networks are too smooth to fit the damping on, so images share it with small data.
_IMAGE_CONSTANTS = tuple(
    name for name in Tuning._fields if getattr(IMAGES, name) != getattr(SMALL, name)
)
# Each key is a field of `FlowDefault`.
TARGETS = {
    "small": Target(small_cases, Tuning._fields, mean_weight=0.03),
    "images": Target(image_cases, _IMAGE_CONSTANTS, mean_weight=1),
}


class Contest:
    """One model at one number of calls, and the samples of the peer to beat."""

    def __init__(self, case: Case, calls, peer_samples, grid=None):
        self.ode = case.ode
        self.noise, kwargs = case.inputs()
        self.options = {"steps": calls, "grid": grid, "kwargs": kwargs}
        self.truth = case.truth()
        self.peer_error = peers.distance(peer_samples, self.truth)

    def residuals(self, solver):
        """Return the solver's errors over the peer's mean error, as (samples, values)."""
        x = fs.solve(self.ode, self.noise, solver=solver, **self.options).x
        return (x - self.truth).flatten(1).double().numpy() / self.peer_error


def contests_of(case):
    contests = [Contest(case, calls, case.best_peer(calls)[1]) for calls in case.calls]
    if not case.is_image:
        for shift, calls in IMPOSED_GRIDS:
            unipc_samples = case.ranked_peers(calls)[peers.shifted_unipc(shift)]
            contests.append(Contest(case, calls, unipc_samples, fs.Shifted(shift)))
    return contests


def mean_squares(residuals):
    """Return, for each contest, each sample's mean squared residual."""
    return [np.square(contest).mean(1) for contest in residuals]


def cost(squares, mean_weight):
    """Return the mean over the contests of mean_weight L + softplus(L)^2.

    L is the logarithm of our error over the peer's, so the second term counts only losses.
    """
    log_errors = np.log([np.sqrt(contest).mean() for contest in squares])
    losses = np.logaddexp(0, SOFTPLUS_SHARPNESS * log_errors) / SOFTPLUS_SHARPNESS
    return np.mean(mean_weight * log_errors + losses**2)


class Fit:
    """Levenberg-Marquardt on the samples' residuals, which are close to linear in the constants."""

    def __init__(self, name):
        self.name = name
        self.target = TARGETS[name]
        self.contests = [each for case in self.target.make_cases() for each in contests_of(case)]

        self.tuning = getattr(FlowDefault(), name)
        self.units = np.array([abs(value) or UNIT_OF_ZERO for value in self.values().values()])
        self.residuals = self._residuals_of(self.tuning)
        self.regularisation = self.target.mean_weight / 10

    def values(self):
        """Return the present value of each constant that is being fitted, by name."""
        return {name: getattr(self.tuning, name) for name in self.target.constants}

    def cost(self, residuals):
        return cost(mean_squares(residuals), self.target.mean_weight)

    def improve(self):
        """Take one step. If it raises the true cost, try again with more regularisation."""
        grams = self._gram_matrices()
        for _ in range(ATTEMPTS):
            tuning = self._changed(self._best_linearised_change(grams))
            residuals = self._residuals_of(tuning)
            if self.cost(residuals) < self.cost(self.residuals):
                self.tuning = tuning
                self.residuals = residuals
                self.regularisation /= 3
                return
            self.regularisation *= 4

    def _changed(self, change):
        values = np.array(list(self.values().values())) + self.units * change
        return self.tuning._replace(**dict(zip(self.values(), values.tolist(), strict=True)))

    def _residuals_of(self, tuning):
        solver = FlowDefault(**{self.name: tuning})
        return [contest.residuals(solver) for contest in self.contests]

    def _gram_matrices(self):
        """Return, for each contest, each sample's Gram matrix G of its residual and derivatives.

        After a change c, the sample's mean squared residual is about [1, c] G [1, c].
        """
        nudges = DIFFERENCE_STEP * np.eye(len(self.units))
        nudged = [self._residuals_of(self._changed(nudge)) for nudge in nudges]

        grams = []
        for index, residual in enumerate(self.residuals):
            derivatives = [(each[index] - residual) / DIFFERENCE_STEP for each in nudged]
            columns = np.stack([residual, *derivatives], axis=1)
            grams.append(columns @ columns.transpose(0, 2, 1) / residual.shape[1])
        return grams

    def _best_linearised_change(self, grams):
        def linearised_cost(change):
            point = np.append(1, change)
            squares = [gram @ point @ point for gram in grams]
            return cost(squares, self.target.mean_weight) + self.regularisation * change @ change

        bounds = [(-MAX_CHANGE, MAX_CHANGE)] * len(self.units)
        return minimize(linearised_cost, np.zeros_like(self.units), bounds=bounds).x


def run_fit(name, rounds):
    """Print the constants after each round, and then each contest's gain over its peer."""
    fit = Fit(name)
    for _ in range(rounds):
        fit.improve()
        values = ", ".join(f"{constant}={value:.3g}" for constant, value in fit.values().items())
        print(f"{name}, cost {fit.cost(fit.residuals):.4f}: {values}", flush=True)

    gains = [1 / np.sqrt(squares).mean() for squares in mean_squares(fit.residuals)]
    print("ratios:", *(f"{gain:.2f}" for gain in gains))


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TARGETS), help=" or ".join(TARGETS))
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    for name in arguments.names:
        run_fit(name, arguments.rounds)


if __name__ == "__main__":
    main()
