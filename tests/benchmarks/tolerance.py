"""What a solve to a tolerance costs besides its calls, against the peers at equal achieved error.

python -m tests.benchmarks.tolerance [lotka-volterra] [network] [heat] [per-sample] [half]

Times are the best of several alternating runs, in CPU time on one thread. `lotka-volterra` and
`heat` import no torch. `per-sample` needs: pip install torchode
"""

import argparse
from functools import partial

import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp
from scipy.sparse.linalg import aslinearoperator, expm_multiply
from threadpoolctl import threadpool_limits

import flowsolve as fs
from tests.benchmarks.curves import cost_for
from tests.benchmarks.stiff import best_times

TIMING = {"rounds": 5, "at_least": 0}


def table(ladders, error_of, errors):
    """`ladders` has each solver's runs. Prints milliseconds for each error, and ratios to ours."""
    runs = {(name, i): run for name, ladder in ladders.items() for i, run in enumerate(ladder)}
    times, ours = best_times(runs, **TIMING), None
    for name, ladder in ladders.items():
        points = [(1e3 * times[name, i], error_of(run())) for i, run in enumerate(ladder)]
        costs = np.array([cost_for(points, error) for error in errors])
        ours = costs if ours is None else ours
        cells = [
            f"{cost:.1f} ({ratio:.2f}x)" for cost, ratio in zip(costs, costs / ours, strict=True)
        ]
        print(f"| {name} | {' | '.join(cells)} |")


def lotka_volterra():
    def theirs(method, tolerance):
        def f(t, x):
            return np.array([1.5 * x[0] - x[0] * x[1], x[0] * x[1] - 3 * x[1]])

        return solve_ivp(f, (0, 10), np.ones(2), method, rtol=tolerance, atol=tolerance).y[:, -1]

    def ours(tolerance):
        def f(x, t):
            return np.array([1.5 * x[0] - x[0] * x[1], x[0] * x[1] - 3 * x[1]])

        return fs.solve(f, np.ones(2), span=(0, 10), rtol=tolerance).x

    solvers = {"flowsolve": ours} | {m: partial(theirs, m) for m in ("RK45", "DOP853", "LSODA")}
    ladders = {
        name: [partial(run, 10.0**-d) for d in range(2, 13)] for name, run in solvers.items()
    }
    truth = theirs("DOP853", 3e-14)
    table(ladders, lambda x: abs(x - truth).max(), (1e-3, 1e-5, 1e-7, 1e-9))


def small_network():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2)
    return torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(64, 2)


def network():
    import torch
    from torchdiffeq import odeint

    (net, x), ends = small_network(), torch.tensor([0.0, 10])

    def theirs(method, tolerance):
        return odeint(lambda t, x: net(x), x, ends, method=method, rtol=tolerance, atol=tolerance)[
            1
        ]

    def ours(tolerance):
        return fs.solve(lambda x, t: net(x), x, span=(0, 10), rtol=tolerance).x

    solvers = {"flowsolve": ours} | {m: partial(theirs, m) for m in ("dopri5", "dopri8", "bosh3")}
    digits = (0.5, *range(1, 8))
    ladders = {name: [partial(run, 10.0**-d) for d in digits] for name, run in solvers.items()}
    truth = odeint(lambda t, x: net.double()(x), x.double(), ends, rtol=1e-11, atol=1e-11)[1]
    net.float()
    table(ladders, lambda x: (x - truth).square().mean().sqrt().item(), (1e-2, 1e-3, 1e-4, 1e-5))


def heat():
    line = 49**2 * sparse.diags([1.0, -2, 1], [-1, 0, 1], shape=(48, 48))
    A, x = sparse.kronsum(line, line).tocsr(), np.random.default_rng(0).normal(size=48**2)

    def solved(A, end, **options):
        return fs.solve(fs.LinearODE(A), x, span=(0, end), **options).x

    for end in (0.001, 0.01, 0.1):
        runs = {
            "expm_multiply": partial(expm_multiply, end * A, x),
            "propagate": lambda end=end: fs.LinearODE(A).propagate(x, end, 0),
            "operator": lambda end=end: fs.LinearODE(aslinearoperator(A)).propagate(x, end, 0),
            "rtol": partial(solved, A, end, rtol=1e-6),
            "10 steps": partial(solved, A, end, steps=10),
        }
        truth = runs["expm_multiply"]()
        error = max(abs(run() - truth).max() for run in runs.values())
        cells = [f"{name} {1e3 * t:.1f}" for name, t in best_times(runs, **TIMING).items()]
        print(f"| {end} | {' | '.join(cells)} | within {error:.0e} |")


def per_sample():
    """Van der Pol with mu from 0.1 to 10. torchode calls the whole batch until all are done."""
    import torch
    import torchode

    mu = torch.logspace(-1, 1, 64, dtype=torch.float64)
    x, ends = torch.tensor([2.0, 0]).double().repeat(64, 1), torch.tensor([0.0, 10]).double()
    sizes = []

    def f(x, t, mu=mu):
        sizes.append(len(x))
        return torch.stack([x[:, 1], mu * (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0]], 1)

    def theirs(method, tolerance):
        term = torchode.ODETerm(lambda t, x: f(x, t))
        control = torchode.IntegralController(atol=tolerance, rtol=tolerance, term=term)
        problem = torchode.InitialValueProblem(x, ends[0].expand(64), ends[1].expand(64))
        return torchode.AutoDiffAdjoint(method(term=term), control).solve(problem).ys[:, -1]

    def ours(per_sample, tolerance):
        options = {"kwargs": {"mu": mu}, "per_sample": per_sample}
        return fs.solve(f, x, span=(0, 10), rtol=tolerance, **options).x

    solvers = {
        "per_sample=True": partial(ours, True),
        "shared steps": partial(ours, False),
        "torchode Dopri5": partial(theirs, torchode.Dopri5),
        "torchode Tsit5": partial(theirs, torchode.Tsit5),
    }
    truth = theirs(torchode.Tsit5, 1e-11)
    for name, run in solvers.items():
        counts, times = [], []
        for digits in range(2, 9):
            sizes.clear()
            error = (run(10.0**-digits) - truth).abs().amax(1).mean().item()
            counts.append((sum(sizes), error))
            times.append((best_times({0: partial(run, 10.0**-digits)}, 1, 0)[0], error))
        cells = [f"{cost_for(counts, e):,.0f} in {cost_for(times, e):.2f} s" for e in (1e-3, 1e-6)]
        print(f"| {name} | {' | '.join(cells)} |")


def half():
    import torch

    from tests.benchmarks import models

    case = models.CASES["digits"]()
    x, _ = case.inputs(32, seed=11)
    with torch.no_grad():
        truth = fs.solve(case.ode, x, rtol=1e-6).x
        for dtype in (torch.float32, torch.bfloat16):
            case.ode.model.net.to(dtype)
            for solver in ("adams", "dopri5"):
                for options in ({}, {"rtol": 1e-5}):
                    end = fs.solve(case.ode, x, solver=solver, **options)
                    error = (end.x - truth).square().mean().sqrt()
                    print(f"| {dtype} | {solver} {options} | {end.calls} | {error:.1e} |")


def main():
    parts = {
        f.__name__.replace("_", "-"): f for f in (lotka_volterra, heat, network, per_sample, half)
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    with threadpool_limits(1):
        for name in parser.parse_args().names or parts:
            print(f"\n{name}")
            parts[name]()


if __name__ == "__main__":
    main()
