"""Peak memory of a reflow whose pairs go to disk and are all read back, on Linux.

python -m tests.benchmarks.training_memory PAIRS
"""

import resource
import sys
import tempfile

import flowsolve_torch as ft

if __name__ == "__main__":
    pairs, teacher = int(sys.argv[1]), ft.MLP(dim=256, width=16, depth=1)
    with tempfile.TemporaryDirectory() as out:
        ft.reflow(teacher, shape=(256,), pairs=pairs, steps=pairs // 256, solver_steps=2, out=out)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{pairs:,} pairs ({pairs * 2048 / 2**20:.0f} MiB): peak {peak:.0f} MiB")
