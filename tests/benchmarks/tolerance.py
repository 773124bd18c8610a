"""Time solves to a tolerance, beside the peers at equal achieved error.

python -m tests.benchmarks.tolerance [NAME ...]

Times are the best of several alternating runs, in CPU time on one thread. The parts import torch
themselves, so that `lotka-volterra` and `heat` run without it. `per-sample` needs torchode:
pip install torchode
"""

import argparse
from functools import partial

import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import aslinearoperator, expm_multiply
from threadpoolctl import threadpool_limits

import flowsolve as fs
from tests.benchmarks.measuring import best_times, cost_for, parse_with_names, print_row, timed

OURS = "flowsolve"
SPAN = (0, 10)


def milliseconds(runs):
    times = best_times(runs, rounds=5, seconds=0)
    return {name: 1e3 * seconds for name, seconds in times.items()}


def print_times_at_errors(solvers, all_digits, error_of, errors):
    """Print each solver's milliseconds to reach each error, and their ratio to ours.

    A solver is a function of a tolerance, and runs at 10^-digits for each of `all_digits`.
    """
    runs = {
        (name, digits): partial(solve, 10.0**-digits)
        for name, solve in solvers.items()
        for digits in all_digits
    }
    times = milliseconds(runs)

    costs = {}
    for name in solvers:
        points = [(times[name, digits], error_of(runs[name, digits]())) for digits in all_digits]
        costs[name] = [cost_for(points, error) for error in errors]

    for name in solvers:
        pairs = zip(costs[name], costs[OURS], strict=True)
        print_row(name, *(f"{cost:.1f} ({cost / ours:.2f}x)" for cost, ours in pairs))


def lotka_volterra():
    """Time a NumPy model that is nearly free. Each side has its own, so neither pays a wrapper."""

    def run_scipy(method, tolerance):
        def f(t, x):
            return np.array([1.5 * x[0] - x[0] * x[1], x[0] * x[1] - 3 * x[1]])

        return solve_ivp(f, SPAN, np.ones(2), method, rtol=tolerance, atol=tolerance).y[:, -1]

    def run_flowsolve(tolerance):
        def f(x, t):
            return np.array([1.5 * x[0] - x[0] * x[1], x[0] * x[1] - 3 * x[1]])

        return fs.solve(f, np.ones(2), span=SPAN, rtol=tolerance).x

    solvers = {OURS: run_flowsolve}
    for method in ("RK45", "DOP853", "LSODA"):
        solvers[method] = partial(run_scipy, method)

    truth = run_scipy("DOP853", 3e-14)
    print_times_at_errors(
        solvers,
        all_digits=range(2, 13),
        error_of=lambda x: abs(x - truth).max(),
        errors=(1e-3, 1e-5, 1e-7, 1e-9),
    )


def network():
    """Time a small torch network, beside torchdiffeq."""
    import torch
    from torch import nn
    from torchdiffeq import odeint

    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2)).requires_grad_(False)
    start = torch.randn(64, 2)
    ends = torch.tensor(SPAN, dtype=torch.float32)

    def run_torchdiffeq(method, tolerance, x=start):
        states = odeint(lambda t, x: net(x), x, ends, method=method, rtol=tolerance, atol=tolerance)
        return states[-1]

    def run_flowsolve(tolerance):
        return fs.solve(lambda x, t: net(x), start, span=SPAN, rtol=tolerance).x

    solvers = {OURS: run_flowsolve}
    for method in ("dopri5", "dopri8", "bosh3"):
        solvers[method] = partial(run_torchdiffeq, method)

    net.double()
    truth = run_torchdiffeq("dopri5", 1e-11, start.double())
    net.float()
    print_times_at_errors(
        solvers,
        all_digits=(0.5, 1, 2, 3, 4, 5, 6, 7),
        error_of=lambda x: (x - truth).square().mean().sqrt().item(),
        errors=(1e-2, 1e-3, 1e-4, 1e-5),
    )


def heat(points=48):
    """Time the sparse heat equation on the unit square, beside `expm_multiply`."""
    line = (points + 1) ** 2 * sparse.diags([1.0, -2, 1], [-1, 0, 1], shape=(points, points))
    A = sparse.kronsum(line, line).tocsr()
    start = np.random.default_rng(0).normal(size=points**2)

    def propagate(end):
        return fs.LinearODE(A).propagate(start, end, 0)

    def propagate_operator(end):
        return fs.LinearODE(aslinearoperator(A)).propagate(start, end, 0)

    def solve(end, **options):
        return fs.solve(fs.LinearODE(A), start, span=(0, end), **options).x

    for end in (0.001, 0.01, 0.1):
        runs = {
            "expm_multiply": partial(expm_multiply, end * A, start),
            "propagate": partial(propagate, end),
            "operator": partial(propagate_operator, end),
            "rtol": partial(solve, end, rtol=1e-6),
            "10 steps": partial(solve, end, steps=10),
        }
        truth = runs["expm_multiply"]()
        error = max(abs(run() - truth).max() for run in runs.values())
        cells = [f"{name} {taken:.1f}" for name, taken in milliseconds(runs).items()]
        print_row(end, *cells, f"within {error:.0e}")


def per_sample(samples=64):
    """Count and time Van der Pol oscillators with mu from 0.1 to 10, beside torchode.

    torchode calls the model on the whole batch until all samples are done.
    """
    import torch
    import torchode

    mu = torch.logspace(-1, 1, samples, dtype=torch.float64)
    start = torch.tensor([2.0, 0], dtype=torch.float64).repeat(samples, 1)
    start_times, end_times = torch.tensor(SPAN, dtype=torch.float64).expand(samples, 2).T
    batch_sizes = []

    def f(x, t, mu=mu):
        batch_sizes.append(len(x))
        return torch.stack([x[:, 1], mu * (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0]], 1)

    def run_torchode(method, tolerance):
        term = torchode.ODETerm(lambda t, x: f(x, t))
        controller = torchode.IntegralController(atol=tolerance, rtol=tolerance, term=term)
        problem = torchode.InitialValueProblem(start, start_times, end_times)
        return torchode.AutoDiffAdjoint(method(term=term), controller).solve(problem).ys[:, -1]

    def run_flowsolve(tolerance, **options):
        return fs.solve(f, start, span=SPAN, rtol=tolerance, kwargs={"mu": mu}, **options).x

    solvers = {
        "per_sample=True": partial(run_flowsolve, per_sample=True),
        "shared steps": partial(run_flowsolve, per_sample=False),
        "torchode Dopri5": partial(run_torchode, torchode.Dopri5),
        "torchode Tsit5": partial(run_torchode, torchode.Tsit5),
    }
    truth = run_torchode(torchode.Tsit5, 1e-11)

    for name, solve in solvers.items():
        evaluations = []
        times = []
        for digits in range(2, 9):
            run = partial(solve, 10.0**-digits)
            batch_sizes.clear()
            error = (run() - truth).abs().amax(1).mean().item()
            evaluations.append((sum(batch_sizes), error))
            times.append((timed(run)[1], error))

        cells = [
            f"{cost_for(evaluations, error):,.0f} in {cost_for(times, error):.2f} s"
            for error in (1e-3, 1e-6)
        ]
        print_row(name, *cells)


def half_precision():
    """Count the calls and measure the error of a network in float32 and in bfloat16."""
    import torch

    from tests.benchmarks.models import CASES

    case = CASES["digits"]()
    case.ode.model.net.requires_grad_(False)
    noise, _ = case.inputs(32, seed=11)
    truth = fs.solve(case.ode, noise, rtol=1e-6).x

    for dtype in (torch.float32, torch.bfloat16):
        case.ode.model.net.to(dtype)
        for solver in ("adams", "dopri5"):
            for options in ({}, {"rtol": 1e-5}):
                solution = fs.solve(case.ode, noise, solver=solver, **options)
                error = (solution.x - truth).square().mean().sqrt()
                print_row(dtype, f"{solver} {options}", solution.calls, f"{error:.1e}")


PARTS = {
    "lotka-volterra": lotka_volterra,
    "heat": heat,
    "network": network,
    "per-sample": per_sample,
    "half": half_precision,
}


def main():
    arguments = parse_with_names(argparse.ArgumentParser(description=__doc__), PARTS)
    with threadpool_limits(1):
        for name in arguments.names:
            print(f"\n{name}")
            PARTS[name]()


if __name__ == "__main__":
    main()
