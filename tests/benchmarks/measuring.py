"""What the benchmarks share: timing, work-precision curves, tables and choosing parts by name."""

import math
import time

import numpy as np

from flowsolve import cli

MAX_ROUNDS = 100
SMALLEST_ERROR = 1e-16  # so that an exact result has a logarithm


def timed(work):
    """Return the result of `work()`, and the CPU seconds that it took."""
    start = time.process_time()
    result = work()
    return result, time.process_time() - start


def time_command(*arguments):
    """Run `flowsolve` with these arguments, and return its CPU seconds. Exit if it fails."""
    status, seconds = timed(lambda: cli.main([str(argument) for argument in arguments]))
    if status:
        raise SystemExit(status)
    return seconds


def best_times(runs, rounds=3, seconds=1):
    """Return the least CPU time of each run in a dict, over at least so many rounds and seconds.

    The runs take turns, so that a busy spell of the machine falls on all alike.
    """
    times = {name: [] for name in runs}
    for _ in range(MAX_ROUNDS):
        for name, run in runs.items():
            if len(times[name]) < rounds or sum(times[name]) < seconds:
                times[name].append(timed(run)[1])
    return {name: min(taken) for name, taken in times.items()}


def cost_for(points, error):
    """Return the cost of reaching `error`, or NaN if no run is that accurate.

    `points` holds each run's (cost, error). The result is interpolated, linearly in the
    logarithms, between the runs that no cheaper run beats.
    """
    front = []
    best_error = math.inf
    for cost, achieved in sorted(map(tuple, points)):
        if achieved < best_error:
            best_error = max(achieved, SMALLEST_ERROR)
            front.append((cost, best_error))

    log_costs, log_errors = np.log(front[::-1]).T
    return math.exp(np.interp(math.log(error), log_errors, log_costs, left=math.nan))


def print_row(*cells):
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles):
    """Print the first two lines of a Markdown table, after an empty one."""
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def parse_with_names(parser, known):
    """Parse the command line, whose positional `names` choose among `known`: by default all."""
    choices = ", ".join(known)
    parser.add_argument("names", nargs="*", default=list(known), help=f"any of {choices}")

    arguments = parser.parse_args()
    for name in arguments.names:
        if name not in known:
            parser.error(f"unknown name {name}; choose from {choices}")
    return arguments
