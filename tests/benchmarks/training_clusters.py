"""The share of samples that fall between the clusters of `flowsolve rectify ring`.

python -m tests.benchmarks.training_clusters FOLDER [--seed N]

A sample is between them if it lies over four standard deviations from every centre.
"""

import argparse
from pathlib import Path

import numpy as np

from flowsolve.cli import main as command
from flowsolve_torch.training.datasets import read_samples
from flowsolve_torch.training.rectify import sample_rectified
from tests.benchmarks.training_digits import timed

CENTRES, SPREAD = np.exp(2j * np.pi * np.arange(8) / 8), 0.07


def report(name, samples):
    distances = np.abs((samples @ [1, 1j])[:, None] - CENTRES)
    shares = np.bincount(distances.argmin(axis=1)) / len(samples)
    between = np.mean(distances.min(axis=1) > 4 * SPREAD)
    print(
        f"{name:20} {between:.2%} between; clusters hold {shares.min():.1%} to {shares.max():.1%}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    options, passed_on = parser.parse_known_args()
    failed, seconds = timed(
        lambda: command(["rectify", "ring", "-o", str(options.folder), *passed_on])
    )
    if failed:
        raise SystemExit(failed)
    print(f"rectify took {seconds:.0f} CPU seconds")
    report("data", read_samples("ring"))
    report("reflowed, 20 steps", sample_rectified(options.folder, 20_000, steps=20, seed=0))
    report("student, 1 step", sample_rectified(options.folder, 100_000, steps=1, seed=0))


if __name__ == "__main__":
    main()
