"""Count the samples that fall between the clusters of `flowsolve rectify ring`.

python -m tests.benchmarks.training_clusters FOLDER [--seed N]

A sample is between them if it lies over four standard deviations from every centre.
"""

import argparse
from pathlib import Path

import numpy as np

from flowsolve_torch.training.datasets import read_samples
from flowsolve_torch.training.rectify import sample_rectified
from tests.benchmarks.measuring import time_command

CENTRES = np.exp(2j * np.pi * np.arange(8) / 8)  # as points of the complex plane
CLUSTER_STD = 0.07


def report(name, samples):
    points = samples[:, 0] + 1j * samples[:, 1]
    distances = np.abs(points[:, None] - CENTRES)
    between = np.mean(distances.min(axis=1) > 4 * CLUSTER_STD)
    sizes = np.bincount(distances.argmin(axis=1)) / len(samples)
    print(f"{name:20} {between:.2%} between; clusters hold {sizes.min():.1%} to {sizes.max():.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    arguments, rectify_options = parser.parse_known_args()

    seconds = time_command("rectify", "ring", "-o", arguments.folder, *rectify_options)
    print(f"rectify took {seconds:.0f} CPU seconds")

    report("data", read_samples("ring"))
    report("reflowed, 20 steps", sample_rectified(arguments.folder, 20_000, steps=20, seed=0))
    report("student, 1 step", sample_rectified(arguments.folder, 100_000, steps=1, seed=0))


if __name__ == "__main__":
    main()
