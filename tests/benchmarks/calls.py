"""Error against model calls, beside the peers: python -m tests.benchmarks.calls [CASE ...]

The small models take 10 minutes on one core, and the two CIFAR cases 35.
"""

import argparse
import math
import warnings
from pathlib import Path

import numpy as np
import torch

import flowsolve as fs
from tests.benchmarks import peers, pictures
from tests.benchmarks.models import CASES

FRESH_SEED, FIT_SEED = 2024, 7
STOCK, BEST, DEFAULT, FITTED = (
    "diffusers' UniPC",
    "best peer",
    "flowsolve default",
    "flowsolve calibrated",
)


def distance(x, truth):
    error = float((x - truth).flatten(1).square().mean(1).sqrt().mean())
    return error if math.isfinite(error) else math.inf


def best_peer(setups, noise, kwargs, truth, calls):
    """On images, every set-up runs on two samples and the best four on all."""

    def run(names, count):
        ends = {name: setups[name](noise[:count], calls, kwargs) for name in names}
        return dict(sorted(ends.items(), key=lambda item: distance(item[1], truth[:count])))

    names = list(run(setups, 2))[:4] if noise.ndim == 4 else setups
    ends = run({*names, peers.DEFAULT}, len(noise))
    return *next(iter(ends.items())), ends[peers.DEFAULT]


def measure(case):
    """The samples of each contestant at each budget, and the truth."""
    noise, kwargs = case.inputs(case.samples, FRESH_SEED)
    truth, setups = case.truth(noise, kwargs), peers.setups(case.ode)
    ends, winners = {STOCK: {}, BEST: {}, DEFAULT: {}, FITTED: {}}, {}
    for calls in case.calls:
        winners[calls], ends[BEST][calls], ends[STOCK][calls] = best_peer(
            setups, noise, kwargs, truth, calls
        )
        ends[DEFAULT][calls] = fs.solve(case.ode, noise, steps=calls, kwargs=kwargs).x
    if 50 not in case.calls:
        ends[STOCK][50] = setups[peers.DEFAULT](noise, 50, kwargs)
    fit_noise, conditions = case.inputs(case.fit_samples, FIT_SEED)
    costs = {}
    for budgets in case.fitted:
        for plan in fs.calibrate(
            case.ode, fit_noise, budgets, conditions=conditions, progress=False
        ):
            ends[FITTED][plan.calls] = fs.solve(case.ode, noise, solver=plan, kwargs=kwargs).x
            costs[plan.calls] = plan.report.cost
    errors = {who: {n: distance(x, truth) for n, x in xs.items()} for who, xs in ends.items()}

    print(f"\n## {case.name}\n")
    print(
        f"| calls | {STOCK} | {BEST} | default | lead | calibrated | lead | its cost |\n"
        + "|---" * 8
        + "|"
    )
    for n in case.calls:
        best, fitted = errors[BEST][n], errors[FITTED].get(n)
        last = f"{fitted:.2g} | {best / fitted:.2f} | {costs[n]:,}" if fitted else " | | "
        ours = f"{errors[DEFAULT][n]:.2g} | {best / errors[DEFAULT][n]:.2f}"
        print(f"| {n} | {errors[STOCK][n]:.2g} | {best:.2g} ({winners[n]}) | {ours} | {last} |")
    print(
        "\nlead over diffusers' UniPC:",
        _row({n: errors[STOCK][n] / e for n, e in errors[DEFAULT].items()}),
    )
    if case.ode.schedule == fs.RF() and noise.ndim < 4:
        for shift in (3, 5):
            leads = {}
            for n in case.calls:
                theirs = setups[f"{peers.DEFAULT} shift {shift}"](noise, n, kwargs)
                ours = fs.solve(case.ode, noise, steps=n, grid=fs.Shifted(shift), kwargs=kwargs).x
                leads[n] = distance(theirs, truth) / distance(ours, truth)
            print(f"  both on the grid of shift {shift}:", _row(leads))
    for n in (20, 50):
        needed = {who: _calls_to_reach(errors[who], errors[STOCK][n]) for who in (DEFAULT, FITTED)}
        print(f"calls to equal diffusers' UniPC at {n} ({errors[STOCK][n]:.2g}):", needed)
    if noise.ndim == 4:
        for who, xs in ends.items():
            print(
                f"perceptual, {who}:",
                _row({n: pictures.perceptual_distance(x, truth) for n, x in xs.items()}, 3),
            )
    return errors, ends, truth


def _row(values, digits=2):
    return ", ".join(f"{n}: {value:.{digits}f}" for n, value in values.items())


def _calls_to_reach(curve, error):
    """Interpolated in log-log between the budgets measured."""
    calls, errors = np.log(sorted(curve.items())).T
    errors = np.minimum.accumulate(errors)
    if math.log(error) < errors[-1]:
        return f"over {max(curve)}"
    return f"{math.exp(np.interp(-math.log(error), -errors, calls)):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--figures", type=Path, help="a folder for the plot and the contact sheet")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {}
    for name in arguments.cases:
        with torch.no_grad():
            results[name], ends, truth = measure(CASES[name]())
        if name == "cifar" and arguments.figures:
            rows = {
                f"{who}, {n} calls": ends[who][n]
                for n in (5, 10)
                for who in (BEST, DEFAULT, FITTED)
            }
            pictures.contact_sheet(
                {**rows, "converged": truth}, arguments.figures / "contact-sheet.png"
            )
    if networks := [results[name] for name in ("digits", "diabetes", "patches") if name in results]:
        for who in (DEFAULT, FITTED):
            leads = [errors[BEST][n] / errors[who][n] for errors in networks for n in (5, 10, 20)]
            print(f"{who}, RF networks at 5, 10, 20 calls: {np.exp(np.log(leads).mean()):.2f}")
    titles = {"cifar": "CIFAR-10 DDPM", "digits": "rectified flow on digits"}
    panels = {title: results[name] for name, title in titles.items() if name in results}
    if panels and arguments.figures:
        pictures.error_plot(panels, arguments.figures / "error-against-calls.png")


if __name__ == "__main__":
    main()
