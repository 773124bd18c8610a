"""Measure model calls against achieved error, for the solvers that take a tolerance.

python -m tests.benchmarks.precision [NAME ...] [--plot]

Each solver runs at a range of tolerances. torchdiffeq's runs and the references are cached.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchdiffeq
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.stats import gmean

import flowsolve as fs
from tests.benchmarks.measuring import SMALLEST_ERROR, cost_for, parse_with_names, print_row
from tests.benchmarks.models import CASES
from tests.support import detest
from tests.support.networks import cached
from tests.support.peers import distance

OURS = "flowsolve"
FIGURE = Path(__file__).parents[2] / "docs" / "figures" / "work-precision.png"

# Networks

FLOWS = ("digits", "diabetes", "patches", "guidance-3", "guidance-7", "mnist", "cifar")
FLOW_ERRORS = (1e-2, 1e-3, 1e-4, 1e-6)
MLP_SAMPLES = 32
IMAGE_SAMPLES = {"mnist": 2, "cifar": 1}

# The tolerances that each method runs at, as digits: a tolerance is 10^-digits.
MLP_DIGITS = {
    OURS: np.arange(1, 7.1, 0.5),
    "dopri5": np.arange(1.5, 8.1, 0.5),
    "dopri8": np.arange(2, 8.1),
    "bosh3": np.arange(1.5, 5.6, 0.5),
    "adaptive_heun": np.arange(1, 3.1, 0.5),
    "fehlberg2": np.arange(3, 5.1, 0.5),
}
IMAGE_DIGITS = {
    "mnist": {
        OURS: [1.5, 2, 2.5, 3, 4, 5, 6],
        "dopri5": [2, 3, 4, 5, 6],
        "bosh3": [2, 3, 4],
        "adaptive_heun": [1.5, 2, 2.5],
    },
    "cifar": {OURS: [1.5, 2.25, 3, 3.75, 4.5], "dopri5": [3, 4, 5], "bosh3": [3, 4]},
}


def run_torchdiffeq(ode, x, span, kwargs, method, tolerance):
    """Return the final state and the number of calls, as tensors for the cache."""
    calls = 0

    def velocity(t, x):
        nonlocal calls
        calls += 1
        return ode.velocity(x, min(float(t), span[1]), **kwargs)

    ends = torch.tensor(span, dtype=torch.float64)
    options = {"step_t": ends[1:]}  # or it steps past the end, where the model is not defined
    states = torchdiffeq.odeint(
        velocity, x, ends, method=method, rtol=tolerance, atol=tolerance, options=options
    )
    return {"x": states[-1], "calls": torch.tensor(calls)}


@torch.no_grad()
def flow_curves(name):
    """Return each method's (calls, error) at each of its tolerances."""
    case = CASES[name]()
    span = case.reference.get("span", (0, 1))
    x, kwargs = case.inputs(IMAGE_SAMPLES.get(name, MLP_SAMPLES), seed=11)
    if not case.is_image:  # float32 cannot show an error of 1e-6
        x = x.double()
        case.ode.model.net.double()

    def run(method, digits):
        tolerance = 10.0**-digits
        if method == OURS:
            solution = fs.solve(case.ode, x, rtol=tolerance, span=span, kwargs=kwargs)
            return solution.calls, solution.x

        key = f"torchdiffeq {case.name} {len(x)} {method} {digits:g}"
        result = cached(key, partial(run_torchdiffeq, case.ode, x, span, kwargs, method, tolerance))
        return int(result["calls"]), result["x"]

    _, truth = run("dopri5", digits=7 if case.is_image else 10)

    curves = {}
    for method, all_digits in IMAGE_DIGITS.get(name, MLP_DIGITS).items():
        runs = [run(method, float(digits)) for digits in all_digits]
        curves[method] = [(calls, distance(end, truth)) for calls, end in runs]
    return curves


def report_flow(name):
    """Print our calls and the best peer's for each error, and return the curves."""
    curves = flow_curves(name)

    cells = []
    for error in FLOW_ERRORS:
        calls = {method: cost_for(points, error) for method, points in curves.items()}
        ours = calls.pop(OURS)
        best = min(calls, key=lambda method: np.nan_to_num(calls[method], nan=math.inf))
        cells.append(f"{ours:.0f} / {calls[best]:.0f} {best} ({ours / calls[best]:.2f})")
    print_row(name, *cells)
    return curves


# DETEST

SCIPY_METHODS = ("RK45", "DOP853", "LSODA")
DETEST_TOLERANCES = [10.0**-digits for digits in range(2, 14)]
DETEST_ERRORS = (1e-3, 1e-5, 1e-7, 1e-9)
PLOTTED_ERRORS = 10.0 ** -np.arange(2, 10)


def run_detest(method, name, tolerance):
    """Return the calls, including those for a Jacobian, and the largest error at the end."""
    f, start = detest.PROBLEMS[name]
    calls = 0

    def counted(t, x):
        nonlocal calls
        calls += 1
        return f(x, t)

    if method == OURS:
        end = fs.solve(lambda x, t: counted(t, x), start, span=detest.SPAN, rtol=tolerance).x
    else:
        solution = solve_ivp(counted, detest.SPAN, start, method, rtol=tolerance, atol=tolerance)
        end = solution.y[:, -1]

    truth = detest.reference(name)
    return calls, np.max(abs(end - truth) / (1 + abs(truth)))


@np.errstate(all="ignore")
def detest_curves(method):
    """Return, for each problem, the method's (calls, error) at each tolerance."""
    return [
        [run_detest(method, name, tolerance) for tolerance in DETEST_TOLERANCES]
        for name in detest.PROBLEMS
    ]


def mean_calls(curves, errors):
    """Return each method's calls for each error, as a geometric mean over the problems."""
    calls = {
        method: np.array([[cost_for(points, error) for error in errors] for points in problems])
        for method, problems in curves.items()
    }
    calls["SciPy's best for each problem"] = np.fmin.reduce([calls[name] for name in SCIPY_METHODS])
    return {method: gmean(table) for method, table in calls.items()}


def report_detest():
    """Print each method's mean calls for each error, and return the mean curves."""
    curves = {method: detest_curves(method) for method in (OURS, *SCIPY_METHODS)}
    for method, means in mean_calls(curves, DETEST_ERRORS).items():
        print_row(method, *(f"{mean:.0f}" for mean in means))

    our_errors = np.array(curves[OURS])[:, :, 1].clip(SMALLEST_ERROR)
    ratios = gmean(our_errors) / DETEST_TOLERANCES
    print("error over rtol, from 1e-2 to 1e-13:", ratios.round(2))

    return {
        method: np.transpose([means, PLOTTED_ERRORS])
        for method, means in mean_calls(curves, PLOTTED_ERRORS).items()
    }


def plot(panels):
    """Draw the manual's figure, from the (calls, error) points in `panels[title][method]`."""
    figure = Figure(figsize=(14, 7), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(2, 4).flat, panels.items(), strict=False):
        for method, points in curves.items():
            style = {"color": "black", "linewidth": 2} if method == OURS else {"linewidth": 1}
            calls, errors = np.transpose(points)
            axes.loglog(calls, errors, ".-", label=method, **style)

        axes.set(title=title, xlabel="model calls", ylabel="error")
        axes.tick_params(which="minor", labelbottom=False)
        axes.grid(alpha=0.3, which="both", axis="x")
        axes.legend(fontsize=7)
    figure.savefig(FIGURE, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", action="store_true", help="write the manual's figure")
    arguments = parse_with_names(parser, [*FLOWS, "detest"])

    panels = {}
    for name in arguments.names:
        if name == "detest":
            panels["DETEST, geometric mean"] = report_detest()
        else:
            panels[name] = report_flow(name)
    if arguments.plot:
        plot(panels)


if __name__ == "__main__":
    main()
