"""The default beside rk4 on DETEST, at equal calls: python -m tests.benchmarks.plain"""

import numpy as np

import flowsolve as fs
from tests.benchmarks import detest


def ratios(calls):
    """For each problem, rk4's error at the end over the default's."""
    found = {}
    for name, (f, start) in detest.PROBLEMS.items():
        ours = fs.solve(f, start, steps=calls, span=detest.SPAN).x
        theirs = fs.solve(f, start, solver="rk4", steps=calls // 4, span=detest.SPAN).x
        errors = [np.linalg.norm(x - detest.reference(name)) + 1e-13 for x in (theirs, ours)]
        found[name] = errors[0] / errors[1]
    return found


if __name__ == "__main__":
    for calls in (400, 800, 1600):
        found = ratios(calls)
        losses = ", ".join(f"{name} {ratio:.2f}" for name, ratio in found.items() if ratio < 0.99)
        print(f"| {calls} | {np.exp(np.log([*found.values()]).mean()):.1f} | {losses or 'none'} |")
