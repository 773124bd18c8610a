"""Model calls against achieved error, for the solvers that take a tolerance.

python -m tests.benchmarks.precision [detest] [NAME ...] [--plot]

Each solver runs over a ladder of tolerances. torchdiffeq's runs and the references are cached.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torchdiffeq
from scipy.integrate import solve_ivp
from scipy.stats import gmean

import flowsolve as fs
from tests.benchmarks import detest, models
from tests.benchmarks.curves import cost_for
from tests.benchmarks.networks import cached
from tests.benchmarks.peers import distance

OURS = "flowsolve"
FIGURES = Path(__file__).parents[2] / "docs" / "figures"
FLOWS = ("digits", "diabetes", "patches", "guidance-3", "guidance-7", "mnist", "cifar")
FLOW_ERRORS, DETEST_ERRORS = (1e-2, 1e-3, 1e-4, 1e-6), (1e-3, 1e-5, 1e-7, 1e-9)
LADDERS = {  # of digits in rtol = atol
    OURS: np.arange(1, 7.1, 0.5),
    "dopri5": np.arange(1.5, 8.1, 0.5),
    "dopri8": np.arange(2, 8.1),
    "bosh3": np.arange(1.5, 5.6, 0.5),
    "adaptive_heun": np.arange(1, 3.1, 0.5),
    "fehlberg2": np.arange(3, 5.1, 0.5),
}
CIFAR_LADDERS = {OURS: [1.5, 2.25, 3, 3.75, 4.5], "dopri5": [3, 4, 5], "bosh3": [3, 4]}
MNIST_LADDERS = {
    OURS: [1.5, 2, 2.5, 3, 4, 5, 6],
    "dopri5": [2, 3, 4, 5, 6],
    "bosh3": [2, 3, 4],
    "adaptive_heun": [1.5, 2, 2.5],
}


@torch.no_grad()
def flow_curves(name):
    """The small networks run in float64, as float32 cannot show an error of 1e-6."""
    case = models.CASES[name]()
    is_image = len(case.shape) > 1
    x, kwargs = case.inputs((1 if name == "cifar" else 2) if is_image else 32, seed=11)
    if not is_image:
        x, _ = x.double(), case.ode.model.net.double()
    span = case.reference.get("span", (0, 1))

    def theirs(method, tolerance):
        times, ends = [], torch.tensor(span, dtype=torch.float64)

        def velocity(t, x):
            times.append(t)
            return case.ode.velocity(x, min(float(t), span[1]), **kwargs)

        options = {"rtol": tolerance, "atol": tolerance, "options": {"step_t": ends[1:]}}
        end = torchdiffeq.odeint(velocity, x, ends, method=method, **options)[-1]
        return {"x": end, "calls": torch.tensor(len(times))}

    def run(method, digits):
        if method == OURS:
            return vars(fs.solve(case.ode, x, rtol=10**-digits, span=span, kwargs=kwargs))
        key = f"torchdiffeq {case.name} {len(x)} {method} {digits:g}"
        return cached(key, partial(theirs, method, 10.0**-digits))

    truth = run("dopri5", 7 if is_image else 10)["x"]
    curves = {}
    ladders = {"mnist": MNIST_LADDERS, "cifar": CIFAR_LADDERS}.get(name, LADDERS)
    for method, ladder in ladders.items():
        runs = [run(method, float(digits)) for digits in ladder]
        curves[method] = [(int(each["calls"]), distance(each["x"], truth)) for each in runs]
    return curves


def report_flow(name, curves):
    cells = []
    for error in FLOW_ERRORS:
        needs = {method: cost_for(points, error) for method, points in curves.items()}
        ours = needs.pop(OURS)
        best = min(needs, key=lambda method: np.nan_to_num(needs[method], nan=math.inf))
        cells.append(f"{ours:.0f} / {needs[best]:.0f} {best} ({ours / needs[best]:.2f})")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def detest_curves():
    """method -> problem -> (calls, error) for 2 to 13 digits. Calls for a Jacobian count."""

    def run(method, name, tolerance):
        (f, x), times, truth = detest.PROBLEMS[name], [], detest.reference(name)

        def counted(t, x):
            times.append(t)
            return f(x, t)

        if method == OURS:
            end = fs.solve(lambda x, t: counted(t, x), x, span=detest.SPAN, rtol=tolerance).x
        else:
            end = solve_ivp(counted, detest.SPAN, x, method, rtol=tolerance, atol=tolerance).y[
                :, -1
            ]
        return len(times), np.max(abs(end - truth) / (1 + abs(truth)))

    with np.errstate(all="ignore"):
        return {
            method: [
                [run(method, name, 10.0**-d) for d in range(2, 14)] for name in detest.PROBLEMS
            ]
            for method in (OURS, "RK45", "DOP853", "LSODA")
        }


def detest_means(curves, errors):
    needs = {
        method: np.array([[cost_for(points, error) for error in errors] for points in each])
        for method, each in curves.items()
    }
    needs["SciPy's best for each problem"] = np.fmin.reduce([needs[m] for m in needs if m != OURS])
    return {method: gmean(each) for method, each in needs.items()}


def report_detest(curves):
    for method, means in detest_means(curves, DETEST_ERRORS).items():
        print(f"| {method} | {' | '.join(f'{mean:.0f}' for mean in means)} |")
    ratios = gmean(np.array(curves[OURS])[:, :, 1].clip(1e-16)) * 10.0 ** np.arange(2, 14)
    print("error over rtol, from 1e-2 to 1e-13:", ratios.round(2))


def plot(panels):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(2, 4, figsize=(14, 7), layout="constrained")
    for axis, (name, curves) in zip(axes.flat, panels.items(), strict=False):
        for method, points in curves.items():
            style = {"color": "black", "linewidth": 2} if method == OURS else {"linewidth": 1}
            axis.loglog(*np.transpose(points), ".-", label=method, **style)
        axis.set(title=name, xlabel="model calls", ylabel="error")
        axis.tick_params(which="minor", labelbottom=False)
        axis.grid(alpha=0.3, which="both", axis="x")
        axis.legend(fontsize=7)
    figure.savefig(FIGURES / "work-precision.png", dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"detest, or any of {', '.join(FLOWS)}")
    parser.add_argument("--plot", action="store_true", help="write the manual's figure")
    arguments, panels = parser.parse_args(), {}
    for name in arguments.names or (*FLOWS, "detest"):
        if name == "detest":
            report_detest(curves := detest_curves())
            errors = 10.0 ** -np.arange(2, 10)
            means = detest_means(curves, errors)
            panels["DETEST, geometric mean"] = {m: np.transpose([means[m], errors]) for m in means}
        else:
            panels[name] = flow_curves(name)
            report_flow(name, panels[name])
    if arguments.plot:
        plot(panels)


if __name__ == "__main__":
    main()
