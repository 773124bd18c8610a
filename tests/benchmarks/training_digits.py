"""Train, reflow and distil on scikit-learn's digits, with the library's defaults.

As in `flowsolve rectify`, both later stages learn one set of the first flow's pairs.

python -m tests.benchmarks.training_digits [--seed N] [--out FOLDER] [--picture FILE]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve_torch.training.measures import sliced_wasserstein
from flowsolve_torch.training.plots import plot_samples


def digits():
    return torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1


def held_out_noise(count):
    return torch.randn(count, 64, generator=torch.Generator().manual_seed(12345))


def timed(work):
    """The result, and the CPU seconds it took."""
    start = time.process_time()
    return work(), time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the networks here; a repeat reads them")
    parser.add_argument("--picture", type=Path, help="write the student's samples as a PNG")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(options.seed)
    data, noise, net = digits(), held_out_noise(4000), ft.MLP(dim=64)

    def stage(name, function, *arguments, **more):
        out = options.out and options.out / name
        return timed(lambda: function(*arguments, seed=options.seed, out=out, **more))

    def sample(model, steps, solver=None):
        return fs.solve(ft.wrap(model), noise, steps=steps, solver=solver).x

    def report(name, model, seconds):
        measured = ft.straightness(model, noise[:2000], steps=50)
        default, single = (
            sliced_wasserstein(sample(model, *how), data) for how in [(50,), (1, "euler")]
        )
        print(
            f"{name:9} straightness {measured.value:.3f} +- {measured.stderr:.3f}  "
            f"cost {measured.transport_cost:.1f}  SW at 50 steps {default:.4f}, "
            f"at 1 step {single:.4f}  {seconds:.0f} s",
            flush=True,
        )
        return measured.value, default

    _, seconds = stage("trained", ft.train, net, data)
    bent, default = report("trained", net, seconds)
    pairs, seconds = stage("pairs", ft.make_pairs, net, shape=(64,), pairs=100_000)
    print(f"pairs     {seconds:.0f} s")
    straight, seconds = stage("reflowed", ft.reflow, net, pairs=pairs)
    remaining, *_ = report("reflowed", straight, seconds)
    student, seconds = stage("distilled", ft.distill, straight, pairs=pairs)
    samples = sample(student, 1)
    single = sliced_wasserstein(samples, data)
    print(f"distilled SW at 1 step {single:.4f}  {seconds:.0f} s")
    print(f"one reflow cuts straightness {bent / remaining:.1f}x")
    print(f"one step over the first flow's 50: {single / default:.2f}x")
    if options.picture:
        images = np.asarray(samples).reshape(-1, 8, 8)
        options.picture.write_bytes(plot_samples(images, "distilled, one step"))


if __name__ == "__main__":
    main()
