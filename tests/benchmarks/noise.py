"""Measure how far stochastic samplers end from the true distribution, beside diffusers'.

python -m tests.benchmarks.noise [NAME ...]
"""

import argparse
import math
from bisect import bisect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import torch
from diffusers import DPMSolverMultistepScheduler, SASolverScheduler

import flowsolve as fs
from flowsolve.testing.problems import GaussianMixture
from tests.benchmarks.measuring import parse_with_names, print_header, print_row
from tests.benchmarks.models import CASES
from tests.support import peers
from tests.support.cases import DDPM

CALLS = (10, 20)
SDE_DPM = partial(DPMSolverMultistepScheduler, algorithm_type="sde-dpmsolver++")
PEERS = {
    "DDPM": partial(SDE_DPM, solver_order=1),
    "SDE-DPM++ 2M": partial(SDE_DPM, solver_order=2),
    "SDE-DPM++ 3M": partial(SDE_DPM, solver_order=3),
    "SA-Solver": partial(SASolverScheduler, tau_func=lambda t: 1),
}


def normal(*shape, seed):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


class BrownianPath:
    """One Brownian motion over the SNR, from which a sampler on any grid can take its noise.

    Samplers that share it end near each other, so their sampling errors nearly cancel.
    """

    def __init__(self, shape):
        self.levels = [0.0]
        self.values = [torch.zeros(shape)]
        self.generator = torch.Generator().manual_seed(2)

    def at(self, snr):
        """Return the path's value. A new one is drawn from the bridge between its neighbours."""
        index = bisect(self.levels, snr)
        below = self.levels[index - 1]
        mean = self.values[index - 1]
        if snr == below:
            return mean

        variance = snr - below
        if index < len(self.levels):
            fraction = (snr - below) / (self.levels[index] - below)
            mean = mean.lerp(self.values[index], fraction)
            variance *= 1 - fraction

        value = mean + math.sqrt(variance) * torch.randn(mean.shape, generator=self.generator)
        self.levels.insert(index, snr)
        self.values.insert(index, value)
        return value

    def increment(self, start, end):
        """Return the standard normal noise of a step between two SNRs."""
        adds_noise = start * 1.0001 < end < math.inf  # not an empty step, nor one onto the data
        if not adds_noise:
            return torch.zeros_like(self.values[0])
        return (self.at(end) - self.at(start)) / math.sqrt(end - start)

    def solve(self, ode, x, **options):
        """Sample along this path with flowsolve."""
        stepper = fs.Stepper(ode, x, eta=1.0, **options)
        snrs = [math.exp(2 * ode.schedule.log_snr(t)) for t in stepper.nodes]
        for start, end in pairwise(snrs):
            stepper.advance(ode.model(stepper.x, stepper.t), self.increment(start, end))
        return stepper.solution.x

    def run_scheduler(self, scheduler, ode, x, calls):
        """Sample along this path with a diffusers scheduler."""

        def step_noise(*args, **kwargs):
            sigmas = scheduler.sigmas[scheduler.step_index :][:2].double()
            alphas = 1 - sigmas if scheduler.config.use_flow_sigmas else 1
            start, end = ((alphas / sigmas) ** 2).tolist()
            return self.increment(start, end)

        with mock.patch(f"{scheduler.__module__}.randn_tensor", step_noise):
            return peers.run_scheduler(scheduler, ode, x, calls, {})


@dataclass
class Problem:
    """A model, its starting noise, and a measure of samples against its true distribution."""

    ode: fs.FlowODE
    start: torch.Tensor
    path: BrownianPath
    distance: Callable
    floor: float
    """The least distance that can be measured."""


def distance_to(true_samples, count, scales=None):
    """Return a function that measures a batch of `count` samples against the true ones.

    It gives the root mean square of the 2-Wasserstein distances along the principal axes of the
    true samples. With `scales`, it uses the coordinates instead, each divided by its scale.
    """
    if scales is None:
        axes = torch.linalg.eigh(true_samples.T.cov()).eigenvectors
    else:
        axes = (1 / scales).diag()
    ordered = (true_samples @ axes).sort(0).values
    quantiles = ordered.reshape(count, len(true_samples) // count, -1).mean(1)

    def distance(x):
        return ((x @ axes).sort(0).values - quantiles).square().mean().sqrt().item()

    return distance


def exact_problem(ode, draw, scales=None, count=40_000):
    """Return the problem of an exact model, whose true samples come from `draw(count, seed)`."""
    true_samples = draw(4 * count, seed=0)
    start = normal(count, true_samples.shape[1], seed=1)
    distance = distance_to(true_samples, count, scales)
    floor = distance(draw(count, seed=3))
    return Problem(ode, start, BrownianPath(start.shape), distance, floor)


def mixture_problem(schedule, prediction):
    mixture = GaussianMixture.random(6, 3, seed=11)

    def draw(count, seed):
        return torch.tensor(mixture.sample(count, np.random.default_rng(seed))).float()

    return exact_problem(mixture.ode(schedule, prediction), draw)


def spectrum_problem(schedule, prediction):
    """Return a Gaussian with a small image's range of scales, each of which counts alike."""
    stds = torch.tensor(np.geomspace(10, 0.03, 8)).float()

    def model(x, t):
        alpha, sigma = schedule.scales(float(t))
        minus_score = x / ((alpha * stds) ** 2 + sigma**2)
        if prediction == "noise":
            return sigma * minus_score
        return (alpha * stds**2 - sigma) * minus_score

    def draw(count, seed):
        return stds * normal(count, len(stds), seed=seed)

    return exact_problem(fs.FlowODE(model, schedule, prediction, shift=3), draw, scales=stds)


def network_problem(name, count=2000):
    """Return a network's problem. Its true samples take 200 steps of the peers' own method."""
    case = CASES[name]()
    start, _ = case.inputs(count, seed=1)
    path = BrownianPath(start.shape)

    distance = distance_to(path.solve(case.ode, start, solver="dpmpp", steps=200), count)
    floor = distance(path.solve(case.ode, start, solver="dpmpp", steps=100))
    return Problem(case.ode, start, path, distance, floor)


PROBLEMS = {
    "mixture": partial(mixture_problem, fs.RF(), "velocity"),
    "mixture-vp": partial(mixture_problem, DDPM, "noise"),
    "spectrum": partial(spectrum_problem, fs.RF(), "velocity"),
    "spectrum-vp": partial(spectrum_problem, DDPM, "noise"),
    "diabetes": partial(network_problem, "diabetes"),
    "digits": partial(network_problem, "digits"),
    "patches": partial(network_problem, "patches"),
}


def best_peer(problem, calls):
    """Return the name and the distance of the peers' best set-up."""
    distances = {}
    for method, make_scheduler in PEERS.items():
        for spacing, options in peers.spacings_for(problem.ode).items():
            scheduler = make_scheduler(**options)
            samples = problem.path.run_scheduler(scheduler, problem.ode, problem.start, calls)
            distance = problem.distance(samples)
            distances[method + spacing] = distance if math.isfinite(distance) else math.inf

    name = min(distances, key=distances.get)
    return name, distances[name]


@torch.no_grad()
def main():
    arguments = parse_with_names(argparse.ArgumentParser(description=__doc__), PROBLEMS)

    print_header("model", "calls", "default", "best peer", "which", "ratio", "floor")
    for name in arguments.names:
        problem = PROBLEMS[name]()
        for calls in CALLS:
            peer, theirs = best_peer(problem, calls)
            ours = problem.distance(problem.path.solve(problem.ode, problem.start, steps=calls))
            ratio = f"{theirs / ours:.1f}x"
            print_row(
                name, calls, f"{ours:.4f}", f"{theirs:.4f}", peer, ratio, f"{problem.floor:.4f}"
            )


if __name__ == "__main__":
    main()
