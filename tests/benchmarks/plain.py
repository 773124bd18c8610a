"""Compare the default solver with rk4 on DETEST, at equal calls.

python -m tests.benchmarks.plain
"""

from scipy.stats import gmean

from tests.benchmarks.measuring import print_row
from tests.support.detest import gains_over_rk4

CALLS = (400, 800, 1600)
LOSS_BELOW = 0.99


def main():
    for calls in CALLS:
        gains = gains_over_rk4(calls)
        losses = [f"{name} {gain:.2f}" for name, gain in gains.items() if gain < LOSS_BELOW]
        print_row(calls, f"{gmean(list(gains.values())):.1f}", ", ".join(losses) or "none")


if __name__ == "__main__":
    main()
