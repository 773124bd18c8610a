"""Measure the peak memory of a reflow whose pairs go to disk and are all read back, on Linux.

python -m tests.benchmarks.training_memory PAIRS
"""

import argparse
import resource
import tempfile

import flowsolve_torch as ft

DIM = 256
BATCH_SIZE = 256
PAIR_BYTES = 2 * DIM * 4  # the noise and the sample, in float32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=int)
    pairs = parser.parse_args().pairs

    teacher = ft.MLP(dim=DIM, width=16, depth=1)
    one_pass = pairs // BATCH_SIZE
    with tempfile.TemporaryDirectory() as out:
        ft.reflow(teacher, shape=(DIM,), pairs=pairs, steps=one_pass, solver_steps=2, out=out)

    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{pairs:,} pairs ({pairs * PAIR_BYTES / 2**20:.0f} MiB): peak {peak_kib / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
