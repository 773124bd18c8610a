"""Stochastic sampling: the distance between laws against calls, beside diffusers' samplers.

python -m tests.benchmarks.noise [case ...]
"""

import sys
from functools import partial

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


def mixture(*flow):
    law = GaussianMixture.random(6, 3, seed=11)

    def draw(count, seed):
        return torch.tensor(law.sample(count, np.random.default_rng(seed))).float()

    return law.ode(*flow), draw, 40_000, None


def spectrum(schedule, prediction):
    """Gaussian, with a small image's range of scales. Each counts alike."""
    stds = torch.tensor(np.geomspace(10, 0.03, 8)).float()

    def model(x, t):
        alpha, sigma = schedule.scales(float(t))
        pull = x / ((alpha * stds) ** 2 + sigma**2)
        return sigma * pull if prediction == "noise" else (alpha * stds**2 - sigma) * pull

    ode = fs.FlowODE(model, schedule, prediction, shift=3)
    return ode, lambda count, seed: stds * normal(count, 8, seed=seed), 40_000, stds


def network(name):
    """Its law is that of 100 steps, by the peers' own method."""
    case = CASES[name]()

    def draw(count, seed):
        noise = case.inputs(count, seed)[0]
        return fs.solve(case.ode, noise, solver="dpmpp", steps=100, eta=1.0, rng=seed).x

    return case.ode, draw, 4000, None


LAWS = {
    "mixture": mixture,
    "mixture-vp": partial(mixture, DDPM, "noise"),
    "spectrum": partial(spectrum, fs.RF(), "velocity"),
    "spectrum-vp": partial(spectrum, DDPM, "noise"),
    "diabetes": partial(network, "diabetes"),
    "digits": partial(network, "digits"),
}


def distance_to(law, unit):
    """The root mean square of the 2-Wasserstein distances along the law's principal axes."""
    axes = torch.linalg.eigh(law.T.cov()).eigenvectors if unit is None else (1 / unit).diag()
    quantiles = (law @ axes).sort(0).values.reshape(len(law) // 4, 4, -1).mean(1)
    return lambda x: ((x @ axes).sort(0).values - quantiles).square().mean().sqrt().item()


@torch.no_grad()
def measure(name):
    ode, draw, count, unit = LAWS[name]()
    law = draw(4 * count, 0)
    distance, x = distance_to(law, unit), normal(count, law.shape[1], seed=1)
    floor = distance(draw(count, 3))
    spacings = peers.FLOW_SPACINGS if ode.schedule == fs.RF() else peers.VP_SPACINGS
    for calls in CALLS:
        theirs = {}
        for method, make in PEERS.items():
            for spacing, options in spacings.items():
                torch.manual_seed(2)
                error = distance(peers.run_scheduler(make(**options), ode, x, calls, {}))
                theirs[method + spacing] = error if np.isfinite(error) else np.inf
        torch.manual_seed(2)
        ours = distance(fs.solve(ode, x, steps=calls, eta=1.0).x)
        best = min(theirs, key=theirs.get)
        cells = f"{ours:.4f} | {theirs[best]:.4f} | {best} | {theirs[best] / ours:.1f}x"
        print(f"| {name} | {calls} | {cells} | {floor:.4f} |", flush=True)


if __name__ == "__main__":
    print("| model | calls | default | best peer | which | ratio | sampling error |")
    print("|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or LAWS:
        measure(name)
