"""Stochastic sampling: the distance between laws against calls, beside diffusers' samplers.

python -m tests.benchmarks.noise [case ...]
"""

import math
import sys
from bisect import bisect
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, SASolverScheduler

import flowsolve as fs
from flowsolve.testing.problems import GaussianMixture
from tests.benchmarks import peers
from tests.benchmarks.models import CASES, DDPM

CALLS = (10, 20)
SDE = {"algorithm_type": "sde-dpmsolver++"}
PEERS = {
    "DDPM": partial(DPMSolverMultistepScheduler, solver_order=1, **SDE),
    "SDE-DPM++ 2M": partial(DPMSolverMultistepScheduler, solver_order=2, **SDE),
    "SDE-DPM++ 3M": partial(DPMSolverMultistepScheduler, solver_order=3, **SDE),
    "SA-Solver": partial(SASolverScheduler, tau_func=lambda t: 1),
}


def normal(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class Path:
    """One Brownian motion over the SNR, from which a sampler on any grid can take its noise.

    Samplers that share it end near each other, so their sampling errors nearly cancel.
    """

    def __init__(self, shape):
        self.levels, self.values = [0.0], [torch.zeros(shape)]
        self.generator = torch.Generator().manual_seed(2)

    def at(self, snr):
        index = bisect(self.levels, snr)
        low, mean = self.levels[index - 1], self.values[index - 1]
        if snr == low:
            return mean
        share = (snr - low) / (self.levels[index] - low) if index < len(self.levels) else 0
        mean = mean.lerp(self.values[index], share) if share else mean
        draw = torch.randn(mean.shape, generator=self.generator)
        self.levels.insert(index, snr)
        self.values.insert(index, mean + math.sqrt((snr - low) * (1 - share)) * draw)
        return self.values[index]

    def draw(self, start, end):
        """The standard normal of a step between two SNRs."""
        if not start * 1.0001 < end < math.inf:
            return self.values[0]
        return (self.at(end) - self.at(start)) / math.sqrt(end - start)

    def solve(self, ode, x, **options):
        stepper = fs.Stepper(ode, x, **{"eta": 1.0, **options})
        for ends in pairwise(math.exp(2 * ode.schedule.log_snr(t)) for t in stepper.nodes):
            stepper.advance(ode.model(stepper.x, stepper.t), self.draw(*ends))
        return stepper.solution.x

    def run(self, scheduler, ode, x, calls):
        def draw(*arguments, **options):
            sigmas = scheduler.sigmas[scheduler.step_index :][:2].double()
            alphas = 1 - sigmas if scheduler.config.use_flow_sigmas else 1
            return self.draw(*((alphas / sigmas) ** 2).tolist())

        with mock.patch(f"{scheduler.__module__}.randn_tensor", draw):
            return peers.run_scheduler(scheduler, ode, x, calls, {})


def mixture(*flow):
    law = GaussianMixture.random(6, 3, seed=11)

    def draw(count, seed):
        return torch.tensor(law.sample(count, np.random.default_rng(seed))).float()

    return exact(law.ode(*flow), draw)


def spectrum(schedule, prediction):
    """Gaussian, with a small image's range of scales. Each counts alike."""
    stds = torch.tensor(np.geomspace(10, 0.03, 8)).float()

    def model(x, t):
        alpha, sigma = schedule.scales(float(t))
        pull = x / ((alpha * stds) ** 2 + sigma**2)
        return sigma * pull if prediction == "noise" else (alpha * stds**2 - sigma) * pull

    ode = fs.FlowODE(model, schedule, prediction, shift=3)
    return exact(ode, lambda count, seed: stds * normal(count, 8, seed=seed), stds)


def exact(ode, draw, unit=None, count=40_000):
    """(the ODE, the start, the path, the distance to the law, the least that can be measured)"""
    law = draw(4 * count, 0)
    x, distance = normal(count, law.shape[1], seed=1), distance_to(law, count, unit)
    return ode, x, Path(x.shape), distance, distance(draw(count, 3))


def network(name, count=2000):
    """Its law is that of 200 steps along the same path, by the peers' own method."""
    case = CASES[name]()
    x = case.inputs(count, 1)[0]
    path = Path(x.shape)
    with torch.no_grad():
        law, rougher = (path.solve(case.ode, x, solver="dpmpp", steps=each) for each in (200, 100))
    distance = distance_to(law, count)
    return case.ode, x, path, distance, distance(rougher)


LAWS = {
    "mixture": mixture,
    "mixture-vp": partial(mixture, DDPM, "noise"),
    "spectrum": partial(spectrum, fs.RF(), "velocity"),
    "spectrum-vp": partial(spectrum, DDPM, "noise"),
    "diabetes": partial(network, "diabetes"),
    "digits": partial(network, "digits"),
    "patches": partial(network, "patches"),
}


def distance_to(law, count, unit=None):
    """The root mean square of the 2-Wasserstein distances along the law's principal axes."""
    axes = torch.linalg.eigh(law.T.cov()).eigenvectors if unit is None else (1 / unit).diag()
    quantiles = (law @ axes).sort(0).values.reshape(count, len(law) // count, -1).mean(1)
    return lambda x: ((x @ axes).sort(0).values - quantiles).square().mean().sqrt().item()


@torch.no_grad()
def measure(name, ode, x, path, distance, floor):
    spacings = peers.FLOW_SPACINGS if ode.schedule == fs.RF() else peers.VP_SPACINGS
    for calls in CALLS:
        theirs = {}
        for method, make in PEERS.items():
            for spacing, options in spacings.items():
                error = distance(path.run(make(**options), ode, x, calls))
                theirs[method + spacing] = error if np.isfinite(error) else np.inf
        ours = distance(path.solve(ode, x, steps=calls))
        best = min(theirs, key=theirs.get)
        cells = f"{ours:.4f} | {theirs[best]:.4f} | {best} | {theirs[best] / ours:.1f}x"
        print(f"| {name} | {calls} | {cells} | {floor:.4f} |", flush=True)


if __name__ == "__main__":
    print("| model | calls | default | best peer | which | ratio | floor |")
    print("|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or LAWS:
        measure(name, *LAWS[name]())
