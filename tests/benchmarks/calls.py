"""The default's error against model calls, beside the peers: python -m tests.benchmarks.calls

The first run takes 25 minutes on one core, for the networks, the references and the peers.
"""

import argparse
import math
import warnings
from pathlib import Path

import numpy as np
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.benchmarks import peers, pictures
from tests.benchmarks.models import CASES, SMALL
from tests.benchmarks.peers import distance

SEED = 2024
STOCK, BEST, DEFAULT = "diffusers' UniPC", "best peer", "flowsolve default"


def as_flux_drives_it(ode, x, calls, shift):
    scheduler = ft.Scheduler.from_config({"shift": 3.0, "use_dynamic_shifting": True})
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / calls, calls), mu=math.log(shift))
    for timestep in scheduler.timesteps:
        x = scheduler.step(-ode.model(x, 1 - timestep / 1000), timestep, x).prev_sample
    return x


def contestants(case, noise, kwargs):
    """name -> a function from the calls to the samples."""

    def solved(ode):
        return lambda calls: fs.solve(ode, noise, steps=calls, kwargs=kwargs).x

    found = {DEFAULT: solved(case.ode)}
    if case.name == "CIFAR as RF":
        found["shift=3"] = solved(fs.FlowODE(case.ode.model, shift=3))
        found["as Flux drives it"] = lambda calls: as_flux_drives_it(case.ode, noise, calls, 3)
    elif case.ode.schedule == fs.RF():
        found["bare callable"] = solved(case.ode.model)
    return found


def measure(case):
    """Each contestant's errors and samples at each budget, and the truth."""
    noise, kwargs = case.inputs(case.samples, SEED)
    truth = case.truth(noise, kwargs)
    ranked = {n: peers.ranked(case, noise, kwargs, truth, n) for n in case.calls}
    winners = {n: next(iter(ranked[n])) for n in case.calls}
    ends = {
        STOCK: {n: ranked[n][peers.DEFAULT] for n in case.calls},
        BEST: {n: ranked[n][winners[n]] for n in case.calls},
    }
    for name, run in contestants(case, noise, kwargs).items():
        ends[name] = {n: run(n) for n in case.calls}
    errors = {who: {n: distance(x, truth) for n, x in xs.items()} for who, xs in ends.items()}

    print(f"\n## {case.name}")
    _print("calls", case.calls)
    _print("winning peer", winners.values())
    for who, curve in errors.items():
        _print(f"error, {who}", (f"{error:.2g}" for error in curve.values()))
    for who in list(errors)[2:]:
        _print(f"ratio, {who}", (f"{errors[BEST][n] / errors[who][n]:.2f}" for n in case.calls))
    _print(f"over {STOCK}", (f"{errors[STOCK][n] / errors[DEFAULT][n]:.2f}" for n in case.calls))
    if noise.ndim == 4:
        for who in (BEST, DEFAULT):
            distances = (pictures.perceptual_distance(x, truth) for x in ends[who].values())
            _print(f"perceptual, {who}", (f"{each:.3f}" for each in distances))
    elif case.ode.schedule == fs.RF():
        for shift in (1, 3, 5):
            ratios = []
            for n in case.calls:
                ours = fs.solve(case.ode, noise, steps=n, grid=fs.Shifted(shift), kwargs=kwargs).x
                ratios.append(
                    distance(ranked[n][peers.unipc(shift)], truth) / distance(ours, truth)
                )
            _print(f"both on the grid of shift {shift}", (f"{ratio:.2f}" for ratio in ratios))
    return errors, ends, truth


def _print(title, cells):
    print("|", " | ".join(map(str, (title, *cells))), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--figures", type=Path, help="a folder for the plot and the contact sheet")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    results, rows = {}, {}
    for name in arguments.cases:
        with torch.no_grad():
            results[name], ends, truth = measure(CASES[name]())
        if title := {"cifar-rf": "CIFAR as RF", "mnist-guided": "MNIST"}.get(name):
            rows |= {
                f"{who}, {n} calls, {title}": ends[who][n]
                for n in (5, 10)
                for who in (BEST, DEFAULT)
            }
            rows[f"converged, {title}"] = truth
    for title, names in {"small models": SMALL, "unguided MLPs": list(SMALL)[:3]}.items():
        if found := [results[name] for name in names if name in results]:
            ratios = [each[BEST][n] / each[DEFAULT][n] for each in found for n in (5, 10, 20)]
            print(
                f"{title}, geometric mean at 5, 10, 20 calls: {np.exp(np.log(ratios).mean()):.2f}"
            )
    titles = {"cifar-rf": "CIFAR-10 as a flow", "cifar": "CIFAR-10 DDPM", "digits": "digits"}
    panels = {
        title: {who: results[name][who] for who in (STOCK, BEST, DEFAULT)}
        for name, title in titles.items()
        if name in results
    }
    if arguments.figures:
        pictures.error_plot(panels, arguments.figures / "error-against-calls.png")
        pictures.contact_sheet(rows, arguments.figures / "contact-sheet.png")


if __name__ == "__main__":
    main()
