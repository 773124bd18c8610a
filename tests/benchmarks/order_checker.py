"""Count the misses and false alarms of `assert_order`.

python -m tests.benchmarks.order_checker [--seeds 200]

Each seed draws new problems and a new uneven grid.
"""

import argparse
from functools import partial

from tests.benchmarks.measuring import timed
from tests.flowsolve.testing.specimens import BROKEN, RIGHT, passes


def report(heading, solvers, should_pass, seeds):
    """Print how often each solver gets the wrong verdict, and the time of its slowest check."""
    print(f"\n{'':46} {heading:>12}  slowest check, CPU s")
    for name, solver in solvers.items():
        checks = [timed(partial(passes, solver, seed)) for seed in range(seeds)]
        verdicts, times = zip(*checks, strict=True)
        wrong = f"{verdicts.count(not should_pass)} of {seeds}"
        print(f"{name:46} {wrong:>12}  {max(times):.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    seeds = parser.parse_args().seeds

    report("misses", BROKEN, should_pass=False, seeds=seeds)
    report("false alarms", RIGHT, should_pass=True, seeds=seeds)


if __name__ == "__main__":
    main()
