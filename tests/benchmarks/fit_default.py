"""Fit the default's `Tuning` for flows: python -m tests.benchmarks.fit_default [small] [images]

None of these models is in the benchmark. The fit starts from today's values, and prints new ones.
It lowers the mean log error, and above all that of any cell which is not ahead of the best peer.
"""

import argparse
import math
import warnings

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn import datasets
from torch.nn import functional

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.solvers.default.flows import IMAGES, SMALL, FlowRule, Tuning
from flowsolve.testing.problems import GaussianMixture
from tests.benchmarks import models, networks, peers
from tests.benchmarks.models import Case

SEED = 2024
MEAN = {"small": 0.03, "images": 1}
"""For each row, the weight of the mean log error beside that of the cells that lose."""
IMPOSED = ((1, 6), (3, 5), (3, 10), (3, 20), (5, 8))
"""(shift, calls) of grids on which to beat diffusers' UniPC."""
FOR_IMAGES = [name for name in Tuning._fields if getattr(IMAGES, name) != getattr(SMALL, name)]
"""The trusts stay as fitted on the small models, as small image networks are too smooth."""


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
    """For each cell, a function from a solver to its samples' errors, over the peer's distance."""
    noise, kwargs = case.inputs(case.samples, SEED)
    truth = case.truth(noise, kwargs)

    def cell(theirs, calls, grid=None):
        def errors(solver):
            x = fs.solve(case.ode, noise, solver=solver, steps=calls, grid=grid, kwargs=kwargs).x
            return (x - truth).flatten(1).double().numpy() / peers.distance(theirs, truth)

        return errors

    ranked = {calls: peers.ranked(case, noise, kwargs, truth, calls) for calls in case.calls}
    found = [cell(next(iter(ranked[calls].values())), calls) for calls in case.calls]
    for shift, calls in IMPOSED if len(case.shape) == 1 else ():
        found.append(cell(ranked[calls][peers.unipc(shift)], calls, fs.Shifted(shift)))
    return found


def cost(squares, row):
    """From each cell's mean squared error of each sample."""
    logs = np.log([np.sqrt(each).mean() for each in squares])
    return np.mean(MEAN[row] * logs + (np.logaddexp(0, 10 * logs) / 10) ** 2)


def fit(row, names, cases, rounds):
    """Gauss-Newton on the samples' errors, which are close to linear in the values."""
    measures = [errors for case in cases for errors in cells(case)]
    tuning = getattr(FlowRule(), row)
    units = np.array([abs(getattr(tuning, name)) or 0.3 for name in names])

    def moved(moves):
        values = np.array([getattr(tuning, name) for name in names]) + units * moves
        return tuning._replace(**dict(zip(names, values.tolist(), strict=True)))

    def errors_after(moves):
        return [errors(FlowRule(**{row: moved(moves)})) for errors in measures]

    def true_cost(errors):
        return cost([np.square(each).mean(1) for each in errors], row)

    def linear_cost(moves, grams, caution):
        point = np.append(1, moves)
        return cost([gram @ point @ point for gram in grams], row) + caution * moves @ moves

    here, caution = errors_after(0 * units), MEAN[row] / 10
    for _ in range(rounds):
        grams = []
        for base, *near in zip(here, *map(errors_after, 0.01 * np.eye(len(names))), strict=True):
            columns = np.stack([base, *((each - base) / 0.01 for each in near)], 1)
            grams.append(columns @ columns.transpose(0, 2, 1) / base.shape[1])
        for _ in range(4):
            bounds = [(-0.2, 0.2)] * len(names)
            moves = minimize(linear_cost, 0 * units, (grams, caution), bounds=bounds).x
            there = errors_after(moves)
            if true_cost(there) < true_cost(here):
                tuning, here, caution = moved(moves), there, caution / 3
                break
            caution *= 4
        values = ", ".join(f"{name}={getattr(tuning, name):.3g}" for name in names)
        print(f"{row}, cost {true_cost(here):.4f}: {values}", flush=True)
    print("ratios:", *(f"{1 / np.sqrt(np.square(each).mean(1)).mean():.2f}" for each in here))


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
