"""What calibration gains and costs: python -m tests.benchmarks.calibration [PART ...]

On one core "cifar-refined" takes 12 minutes, and each other part 3 or less.
"""

import argparse
import time
import tracemalloc
import warnings
from collections import defaultdict
from functools import partial

import numpy as np
import torch
from sklearn import datasets

import flowsolve as fs
from tests.benchmarks import models, networks, peers, pictures
from tests.benchmarks.peers import distance

FRESH_SEED, FIT_SEED = 2024, 7
CALLS, COUNTS = (5, 10, 20), (3, 4, 5, 7, 10, 13, 20, 30, 50)
SMALL = ("digits", "diabetes", "patches")
calibrate = partial(fs.calibrate, progress=False)


def leads(title, case, solver_for, counts=CALLS):
    """Over the best peer, on noise that calibration has not seen."""
    noise, kwargs = case.inputs(case.samples, FRESH_SEED)
    truth, found = case.truth(noise, kwargs), []
    for calls in counts:
        best = next(iter(peers.ranked(case, noise, kwargs, truth, calls).values()))
        solver = solver_for(calls)
        x = fs.solve(case.ode, noise, solver=solver, steps=calls, kwargs=kwargs).x
        found.append(distance(best, truth) / distance(x, truth))
        theirs, ours = ((each - truth).flatten(1).norm(dim=1) for each in (best, x))
        line = f"{case.name}, {title}, {calls} calls: error {distance(x, truth):.2g}"
        line += f", ratio {found[-1]:.2f}, median ratio {(theirs / ours).quantile(0.5):.2f}"
        if solver:
            line += f", cost {solver.report.cost:,}"
        if noise.ndim == 4:
            line += f", perceptual {pictures.perceptual_distance(x, truth):.3f}"
        print(line, flush=True)
    return found


def over_default(title, ode, profile, x, counts, span=None, grid=None, **options):
    truth = fs.solve(ode, x, solver="dopri5", rtol=1e-6, atol=1e-6, span=span, **options).x

    def error(solver, calls):
        end = fs.solve(ode, x, solver=solver, steps=calls, span=span, grid=grid, **options).x
        return distance(end, truth)

    gains = {calls: round(error("default", calls) / error(profile, calls), 2) for calls in counts}
    print(f"{title}, over the default: {gains}", flush=True)


def small():
    found = defaultdict(list)
    for name in SMALL:
        case = models.CASES[name]()
        noise, fresh = case.inputs(128, FIT_SEED)[0], case.inputs(case.samples, FRESH_SEED)[0]
        profile = calibrate(case.ode, noise)
        found["default"] += leads("default", case, lambda calls: None)
        found["profile"] += leads("profile", case, dict.fromkeys(CALLS, profile).get)
        over_default(name, case.ode, profile, fresh, COUNTS)
        late = fs.solve(case.ode, fresh, steps=40, span=(0, 0.4)).x
        over_default(f"{name} from 0.4", case.ode, profile, late, COUNTS, (0.4, 1))
        over_default(f"{name} on shift 3", case.ode, profile, fresh, COUNTS, grid=fs.Shifted(3))
    for title, values in found.items():
        print(f"{title}: geometric mean {np.exp(np.log(values).mean()):.2f}")


def small_refined():
    found = []
    for name in SMALL:
        case = models.CASES[name]()
        noise = case.inputs(128, FIT_SEED)[0]
        found += leads("refined", case, partial(calibrate, case.ode, noise))
    print(f"refined: geometric mean {np.exp(np.log(found).mean()):.2f}")


def guidance():
    digits = datasets.load_digits()
    net, case = (
        networks.mlp("digits", digits.data / 8 - 1, digits.target),
        models.CASES["guidance-1"](),
    )
    noise, labels = case.inputs(128, FIT_SEED)
    profile = calibrate([models.guided(net, w) for w in (1, 2, 4, 8)], noise, conditions=labels)
    fresh, labels = case.inputs(case.samples, FRESH_SEED)
    for w in (1, 3, 5, 8):
        over_default(f"guidance {w}", models.guided(net, w), profile, fresh, COUNTS, kwargs=labels)


def planning():
    case = models.CASES["digits"]()
    profile = calibrate(case.ode, case.inputs(128, FIT_SEED)[0])
    for calls in (20, 50):
        start = time.process_time()
        plan = fs.make_plan(case.ode, solver=profile, steps=calls)
        print(f"{plan}, fitted {plan.is_fitted}: {time.process_time() - start:.2f} s")


def memory():
    def model(x, t):
        return np.tanh(x * np.float32(3 * t)) - x

    rng = np.random.default_rng(0)
    for shape, calls in ((16, 3, 32, 32), 50), ((50_000, 2), None), ((16, 16, 21, 60, 104), None):
        noise = rng.standard_normal(shape, np.float32)
        tracemalloc.start()
        calibrate(model, noise, calls)
        print(
            f"{shape}, calls={calls}: {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB", flush=True
        )
        tracemalloc.stop()


def image_profile(name):
    case = models.CASES[name]()
    profile = calibrate(case.ode, case.inputs(16, FIT_SEED)[0][:8], max_cost=1000)
    print(profile.report, flush=True)
    leads("default", case, lambda calls: None)
    leads("profile", case, lambda calls: profile)


def cifar_refined(counts=CALLS):
    case = models.CASES["cifar"]()
    leads("refined", case, partial(calibrate, case.ode, case.inputs(16, FIT_SEED)[0]), counts)


PARTS = {
    "small": small,
    "small-refined": small_refined,
    "guidance": guidance,
    "planning": planning,
    "memory": memory,
    **{name: partial(image_profile, name) for name in ("cifar", "cifar-rf")},
    "cifar-refined": cifar_refined,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    warnings.simplefilter("ignore")
    with torch.no_grad():
        for part in parser.parse_args().parts:
            PARTS[part]()
