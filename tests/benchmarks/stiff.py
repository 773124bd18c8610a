"""Time to a maximum error of 1e-6 on stiff problems, set-up included, against SciPy's solve_ivp.

python -m tests.benchmarks.stiff [NAME ...]

Each side gets the loosest tolerance, or the fewest steps, that meets the target. A time is the
best of several runs, in process CPU time on one thread. flowsolve starts each run from a new
`LinearODE`, so it factorises and plans every time.
"""

import argparse
import time
from bisect import bisect_left
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import sparse
from scipy.integrate import solve_ivp
from threadpoolctl import threadpool_limits

import flowsolve as fs

TARGET, SIZE = 1e-6, 256
SOLVERS = {
    "etdrk4": "etdrk4",
    "UniPC(4, full)": fs.UniPC(4, start="full"),
    "UniPC(5, full)": fs.UniPC(5, start="full"),
    "UniPC(5, full, no corrector)": fs.UniPC(5, start="full", corrector=False),
}
STEPS = sorted({round(8 * 1.05**k) for k in range(85)})
TOLERANCES = 10 ** -np.arange(3, 10, 0.125)


def graded(steps, span, schedule):
    """Short first steps, for the transient of a rough state."""
    return span[0] + (span[1] - span[0]) * np.linspace(0, 1, steps + 1) ** 4


@dataclass
class Case:
    """x' = A x + b(x, t), on a real state, as LSODA and Radau need."""

    A: np.ndarray
    b: object
    x: np.ndarray
    end: float
    peers: dict
    """name -> options of solve_ivp. Names with a comma tell it the Jacobian's structure."""
    grid: object = "uniform"
    observe: object = np.asarray
    """The quantity whose error counts."""

    def ours(self, solver, steps, ode=None):
        ode = ode or fs.LinearODE(self.A, self.b)
        options = {"solver": solver, "steps": steps, "grid": self.grid, "span": (0, self.end)}
        return fs.solve(ode, self.x, **options).x

    def linear_part(self, x):
        return self.A * x if self.A.ndim == 1 else x @ self.A.T

    def scipy(self, options, tolerance):
        """An implicit method takes a batch state by state, or its Jacobian would be 16,384 wide."""
        whole = self.x.ndim == 1 or options["method"] in ("RK45", "DOP853")
        batch = self.x[None] if whole else self.x

        def f(t, x):
            return self.linear_part(x) + self.b(x, t)

        def flat(t, y):
            return f(t, y.reshape(self.x.shape)).ravel()

        field = f if batch.ndim == 2 else flat
        options = dict(options, t_eval=[self.end], rtol=tolerance, atol=tolerance)
        ends = [solve_ivp(field, (0, self.end), x.ravel(), **options).y for x in batch]
        return np.reshape(ends, self.x.shape)


def unhinted(*methods):
    return {method: {"method": method} for method in methods}


def spectral(rates, k, u, end):
    """u_t = -u u_z + a linear part with these rates. The state is the spectrum, as real pairs."""
    A, derivative = np.repeat(rates, 2), -0.5j * k

    def field(x):
        return np.fft.irfft(np.ascontiguousarray(x).view(complex))

    def b(x, t):
        return (derivative * np.fft.rfft(field(x) ** 2)).view(float)

    banded = {"method": "LSODA", "lband": 0, "uband": 0}
    peers = unhinted("LSODA", "BDF", "Radau") | {
        "LSODA, diagonal": banded,
        "LSODA, diagonal A given": banded | {"jac": lambda t, y: A[None]},
        "BDF, sparse A given": {"method": "BDF", "jac": sparse.diags(A).tocsc()},
    }
    return Case(A, b, np.fft.rfft(u).view(float), end, peers, observe=field)


def kuramoto_sivashinsky(size=SIZE):
    """u_t = -u u_z - u_zz - u_zzzz on [0, 32 pi], or on a domain that grows with the size."""
    z, k = 32 * np.pi * np.arange(size) / SIZE, np.arange(size // 2 + 1) / 16 * SIZE / size
    return spectral(k**2 - k**4, k, np.cos(z / 16) * (1 + np.sin(z / 16)), 10.0)


def dense():
    """x' = A x + sin x + cos t from 64 random states. A is symmetric, with rates of 1 to 10,000."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(SIZE, SIZE)))[0]
    A = (basis * -np.geomspace(1, 1e4, SIZE)) @ basis.T
    peers = unhinted("RK45") | {
        "LSODA, A given": {"method": "LSODA", "jac": lambda t, y: A},
        "BDF, A given": {"method": "BDF", "jac": A},
    }
    x = rng.normal(size=(64, SIZE))
    return Case(A, lambda x, t: np.sin(x) + np.cos(t), x, 1.0, peers, graded)


class Tridiagonal(Case):
    def linear_part(self, x):
        return np.convolve(x, self.A[1, :3], "same")


def allen_cahn():
    """u_t = 0.01 u_zz + u - u^3 on [-1, 1] with u = 0 at the ends, by finite differences."""
    z, h = np.linspace(-1, 1, SIZE + 2, retstep=True)
    A = 0.01 / h**2 * (np.eye(SIZE, k=-1) - 2 * np.eye(SIZE) + np.eye(SIZE, k=1))
    x = 0.5 * np.sin(np.pi * z[1:-1]) + 0.3 * np.cos(1.5 * np.pi * z[1:-1])
    banded = {"method": "LSODA", "lband": 1, "uband": 1}
    peers = unhinted("LSODA", "BDF", "Radau") | {"LSODA, banded": banded}
    return Tridiagonal(A, lambda x, t: x - x * x * x, x, 3.0, peers)


CASES = {
    "ks": kuramoto_sivashinsky,
    "ks-512": partial(kuramoto_sivashinsky, 512),
    "dense": dense,
    "allen-cahn": allen_cahn,
}


def cheapest(run, settings, meets_target):
    """The first setting that meets the target. Slow runs are bisected, not scanned."""

    def works(setting):
        try:
            with np.errstate(all="ignore"):
                return meets_target(run(setting))
        except (fs.SolveError, ValueError):  # blew up
            return False

    if seconds(partial(works, settings[0])) < 0.2:
        return next(filter(works, settings))
    return settings[bisect_left(settings, True, key=works)]


def seconds(run):
    start = time.process_time()
    run()
    return time.process_time() - start


def best_times(runs, rounds=3, at_least=1):
    """Runs take turns, so that a busy spell of the machine falls on all alike."""
    times = {name: [] for name in runs}
    for _ in range(100):
        for name, run in runs.items():
            if len(times[name]) < rounds or sum(times[name]) < at_least:
                times[name].append(seconds(run))
    return {name: min(each) for name, each in times.items()}


def measure(name, case):
    reference = case.observe(case.scipy({"method": "DOP853"}, 1e-11))

    def meets_target(x):
        return np.abs(case.observe(x) - reference).max() <= TARGET

    runs = {label: partial(case.ours, solver) for label, solver in SOLVERS.items()}
    runs |= {label: partial(case.scipy, options) for label, options in case.peers.items()}
    settings = {
        label: cheapest(run, STEPS if label in SOLVERS else TOLERANCES, meets_target)
        for label, run in runs.items()
    }
    times = best_times({label: partial(run, settings[label]) for label, run in runs.items()})
    best = min(SOLVERS, key=times.get)
    again = partial(runs[best], settings[best], fs.LinearODE(case.A, case.b))
    print(f"\n{name:32} steps or tolerance        ms   / our best")
    for label, taken in (times | best_times({"our best, plan reused": again})).items():
        setting = settings.get(label, settings[best])
        print(f"{label:32} {setting:18.3g} {1e3 * taken:9.2f} {taken / times[best]:12.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown problem {unknown.pop()}; choose from {', '.join(CASES)}")
    with threadpool_limits(1):
        for name in names:
            measure(name, CASES[name]())


if __name__ == "__main__":
    main()
