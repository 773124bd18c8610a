"""The exact flow of a mixture of Gaussians under classifier-free guidance, with its solution."""

from functools import cached_property

import numpy as np

import flowsolve as fs
from flowsolve.testing.problems import GaussianMixture

GUIDANCE = (1, 2, 4, 7.5, 16)
_LOWEST_LOGIT = -50  # lower ones would give subnormal numbers, which are slow


class GuidedMixture:
    """A mixture whose first `chosen` components are guided against the whole.

    One batch holds `samples` samples for each weight in `guidance`, so one solve serves all.
    """

    def __init__(self, mixture, chosen, guidance=GUIDANCE, samples=32):
        self.mixture = mixture
        self.chosen = chosen
        self.guidance = guidance
        self.weights = np.repeat(guidance, samples)
        shape = (len(self.weights), mixture.means.shape[1])
        self.noise = np.random.default_rng(0).normal(size=shape)

    @classmethod
    def random(cls, components, dimensions, chosen, seed, **options):
        return cls(GaussianMixture.random(components, dimensions, seed), chosen, **options)

    def data(self, x, alpha, sigma):
        """Return the guided prediction of the data, for x = alpha data + sigma noise."""
        means = self.mixture.means
        data_variances = self.mixture.stds[:, None] ** 2
        variances = alpha**2 * data_variances + sigma**2

        # The arrays below have a row for each component, and a column for each sample.
        centres = alpha * means
        distances = (x * x).sum(1) - 2 * centres @ x.T + (centres**2).sum(1, keepdims=True)
        logits = np.log(self.mixture.weights[:, None]) - x.shape[1] / 2 * np.log(variances)
        logits = logits - distances / (2 * variances)
        shares = (1 - self.weights) * _softmax(logits)
        shares[: self.chosen] += self.weights * _softmax(logits[: self.chosen])

        gains = alpha * data_variances / variances
        return (shares * gains).sum(0)[:, None] * x + (shares * (1 - alpha * gains)).T @ means

    def velocity(self, x, t):
        """Return the velocity of the rectified flow, for any t below 1."""
        return (self.data(x, t, 1 - t) - x) / (1 - t)

    def ode(self, schedule="rf", shift=None):
        """Return the flow on any schedule, as a model that predicts the data."""
        scales = fs.FlowODE(self.velocity, schedule).schedule.scales
        return fs.FlowODE(lambda x, t: self.data(x, *scales(t)), schedule, "data", shift=shift)

    @cached_property
    def truth(self):
        """The converged samples of the rectified flow."""
        return self.converged(self.ode())

    def converged(self, ode):
        grid = fs.LogSNR(0.002, 1000)
        return fs.solve(ode, self.noise, solver="etdrk4", steps=120, grid=grid).x

    def errors(self, x, truth=None):
        """Return the mean of the samples' RMS errors, for each guidance."""
        truth = self.truth if truth is None else truth
        errors = np.sqrt(np.square(np.asarray(x) - truth).mean(1))
        return errors.reshape(len(self.guidance), -1).mean(1)


def _softmax(logits):
    odds = np.exp(np.maximum(logits - logits.max(0), _LOWEST_LOGIT))
    return odds / odds.sum(0)
