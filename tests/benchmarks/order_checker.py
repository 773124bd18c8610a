"""False alarms and misses of `assert_order`. Each seed draws new problems and a new rough grid.

python -m tests.benchmarks.order_checker [--seeds 200]
"""

import argparse
import time

from tests.flowsolve.testing.specimens import BROKEN, RIGHT, passes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=200)
    seeds = range(parser.parse_args().seeds)
    for solvers, heading in [(BROKEN, "misses"), (RIGHT, "false alarms")]:
        print(f"\n{'':46} {heading:>12}  slowest check, CPU s")
        for name, solver in solvers.items():
            wrong, slowest = 0, 0.0
            for seed in seeds:
                start = time.process_time()
                wrong += passes(solver, seed) != (solvers is RIGHT)
                slowest = max(slowest, time.process_time() - start)
            print(f"{name:46} {f'{wrong} of {len(seeds)}':>12}  {slowest:.2f}", flush=True)


if __name__ == "__main__":
    main()
