"""Fit the default's `Tuning` for flows: python -m tests.benchmarks.fit_default [small] [images]

None of these models is in the benchmark. The fit starts from today's values, and prints new ones.
It lowers the mean log error, and above all that of any cell which is not ahead of the best peer.
"""

import argparse
import math
import warnings

import numpy as np
import torch
from scipy.optimize import least_squares
from sklearn import datasets
from torch.nn import functional

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.solvers.default.flows import IMAGES, SMALL, FlowRule, Tuning
from flowsolve.testing.problems import GaussianMixture
from tests.benchmarks import models, networks, peers
from tests.benchmarks.models import Case

SEED = 2024
IMPOSED = ((1, 6), (3, 5), (3, 10), (3, 20), (5, 8))
"""(shift, calls) of grids on which to beat diffusers' UniPC."""
FOR_IMAGES = [name for name in Tuning._fields if getattr(IMAGES, name) != getattr(SMALL, name)]


def rescaled(flow, factor):
    """The flow of data that is `factor` times as large."""

    def velocity(x, t, **kwargs):
        size = 1 - t + factor * t
        x, u = x / size, factor * t / size
        v = flow.model(x, u, **kwargs)
        return factor * (x + (1 - u) * v) - (x - u * v)

    return fs.FlowODE(velocity)


def from_noise_model(flow):
    """With a noise model's typical error, which is largest at the end of its training range."""
    tint = torch.tensor([0.35, 0.7, 1.05])[:, None, None]

    def velocity(x, t):
        error = 0.005 * (0.6 * x.flip(-1) / math.hypot(t, 1 - t) + tint) * (1 - t)
        return flow.model(x, t) - 158 * error * max(158 * t, 1) ** -1.35

    return fs.FlowODE(velocity)


def small_cases():
    digits, labels = models.mnist()
    digits = functional.avg_pool2d(digits[..., 2:-2, 2:-2], 3).flatten(1)
    digits = networks.mlp("small mnist", digits, labels)
    table = datasets.load_breast_cancer().data
    table = ft.wrap(networks.mlp("cancer", (table - table.mean(0)) / table.std(0)))
    patches = networks.crops(datasets.load_sample_image("china.jpg"), 5, 20_000).flatten(1)
    patches = ft.wrap(networks.mlp("china", patches))
    strong = models.guided(digits, 8)
    return [
        Case("f-cancer", table, (30,), 60),
        Case("f-china", patches, (75,), 60),
        Case("f-chinax", rescaled(patches, 1.3), (75,), 60),
        Case("f-sm", ft.wrap(digits), (64,), 60),
        Case("f-g5", models.guided(digits, 5), (64,), 60, labelled=True),
        Case("f-g8", strong, (64,), 60, labelled=True),
        Case("f-g8x", rescaled(strong, 1.4), (64,), 60, labelled=True),
        Case("f-mixa", GaussianMixture.random(6, 16, seed=1).ode(), (16,), 128),
        Case("f-mixb", GaussianMixture.random(16, 48, seed=2).ode(), (48,), 128),
    ]


def image_cases():
    crops = networks.crops(datasets.load_sample_image("china.jpg"), 32)
    flow = ft.wrap(networks.unet("china 32", crops))
    imperfect = from_noise_model(rescaled(flow, 0.6))
    odes = {"f-china32": flow, "f-noise": imperfect, "f-noise-vp": models.as_ddpm(imperfect)}
    return [models.images(name, ode, (3, 32, 32), 12) for name, ode in odes.items()]


def cells(case):
    """For each cell, a function from a solver to its log error over the peer's."""
    noise, kwargs = case.inputs(case.samples, SEED)
    truth = case.truth(noise, kwargs)

    def cell(theirs, calls, grid=None):
        def measure(solver):
            x = fs.solve(case.ode, noise, solver=solver, steps=calls, grid=grid, kwargs=kwargs).x
            return np.log(peers.distance(x, truth) / peers.distance(theirs, truth))

        return measure

    ranked = {calls: peers.ranked(case, noise, kwargs, truth, calls) for calls in case.calls}
    found = [cell(next(iter(ranked[calls].values())), calls) for calls in case.calls]
    for shift, calls in IMPOSED if len(case.shape) == 1 else ():
        found.append(cell(ranked[calls][peers.unipc(shift)], calls, fs.Shifted(shift)))
    return found


def fit(row, names, cases, rounds):
    """Gauss-Newton, with differences wide enough to see past a sample that changes its mode."""
    measures = [measure for case in cases for measure in cells(case)]
    start = getattr(FlowRule(), row)
    units = np.array([max(abs(getattr(start, name)), 0.1) for name in names])

    def tuning(moves):
        values = np.array([getattr(start, name) for name in names]) + units * moves
        return start._replace(**dict(zip(names, values.tolist(), strict=True)))

    def residuals(moves):
        logs = np.array([measure(FlowRule(**{row: tuning(moves)})) for measure in measures])
        return np.concatenate([np.logaddexp(0, 10 * logs) / 10, MEAN[row] * (logs + 5), moves / 20])

    def jacobian(moves):
        here = residuals(moves)
        return np.transpose(
            [(residuals(moves + each) - here) / 0.04 for each in 0.04 * np.eye(len(moves))]
        )

    result = least_squares(residuals, 0 * units, jacobian, x_scale=0.3, max_nfev=rounds, verbose=2)
    for name in names:
        print(f"    {name}={getattr(tuning(result.x), name):.3g},")


MEAN = {"small": 0.06, "images": 0.3}
"""The weight of the mean log error, beside that of losing cells."""

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(MEAN))
    parser.add_argument("--rounds", type=int, default=6)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    with torch.no_grad():
        if "small" in arguments.rows:
            fit("small", Tuning._fields, small_cases(), arguments.rounds)
        if "images" in arguments.rows:
            fit("images", FOR_IMAGES, image_cases(), arguments.rounds)
