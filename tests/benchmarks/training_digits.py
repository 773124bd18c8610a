"""Train, reflow and distil on scikit-learn's digits, with the library's defaults.

python -m tests.benchmarks.training_digits [--seed N] [--out FOLDER] [--picture FILE]

As in `flowsolve rectify`, both later stages learn one set of the first flow's pairs. SW is the
sliced Wasserstein distance from the samples to the data. A student for any number of steps is then
distilled from the first flow.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_digits

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve_torch.training.metrics import sliced_wasserstein
from flowsolve_torch.training.plots import plot_samples
from tests.benchmarks.measuring import timed

PIXELS = 64
PAIRS = 100_000


def digits():
    """Return the digits as rows of values in [-1, 1]."""
    return torch.tensor(load_digits().data, dtype=torch.float32) / 8 - 1


def held_out_noise(count):
    return torch.randn(count, PIXELS, generator=torch.Generator().manual_seed(12345))


def sample(net, steps, solver=None):
    return fs.solve(ft.wrap(net), held_out_noise(4000), steps=steps, solver=solver).x


def report(name, net, seconds):
    """Print a flow's figures, and return its straightness and its SW at 50 steps."""
    straightness = ft.straightness(net, held_out_noise(4000)[:2000], steps=50)
    converged_distance = sliced_wasserstein(sample(net, 50), digits())
    one_step_distance = sliced_wasserstein(sample(net, 1, "euler"), digits())
    print(
        f"{name:9} straightness {straightness.value:.3f} +- {straightness.stderr:.3f}  "
        f"cost {straightness.transport_cost:.1f}  SW at 50 steps {converged_distance:.4f}, "
        f"at 1 step {one_step_distance:.4f}  {seconds:.0f} s",
        flush=True,
    )
    return straightness.value, converged_distance


def report_flow_map(teacher, student):
    """Print the RMS distance of both from the teacher's converged samples, at a few calls."""
    converged = sample(teacher, 100)
    for calls in (1, 2, 3, 4, 5, 8):
        errors = [
            (sample(net, calls) - converged).square().mean().sqrt() for net in (teacher, student)
        ]
        print(
            f"{calls} calls: error of the teacher {errors[0]:.4f}, of the flow map {errors[1]:.4f}"
            f"  {errors[0] / errors[1]:.1f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep the networks here; a repeat reads them")
    parser.add_argument("--picture", type=Path, help="write the student's samples as a PNG")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(arguments.seed)

    def run_stage(name, stage, *args, **kwargs):
        out = arguments.out / name if arguments.out else None
        return timed(partial(stage, *args, seed=arguments.seed, out=out, **kwargs))

    net = ft.MLP(dim=PIXELS)
    _, seconds = run_stage("trained", ft.train, net, digits())
    first_straightness, first_distance = report("trained", net, seconds)

    pairs, seconds = run_stage("pairs", ft.make_pairs, net, pairs=PAIRS)
    print(f"pairs     {seconds:.0f} s")

    reflowed, seconds = run_stage("reflowed", ft.reflow, net, pairs=pairs)
    reflowed_straightness, _ = report("reflowed", reflowed, seconds)

    student, seconds = run_stage("distilled", ft.distill, reflowed, pairs=pairs)
    samples = sample(student, 1)
    student_distance = sliced_wasserstein(samples, digits())
    print(f"distilled SW at 1 step {student_distance:.4f}  {seconds:.0f} s")

    print(f"one reflow cuts straightness {first_straightness / reflowed_straightness:.1f}x")
    print(f"one step over the first flow's 50: {student_distance / first_distance:.2f}x")

    flow_map, seconds = run_stage("flow-map", ft.distill, net, sample_steps="any")
    print(f"flow map  {seconds:.0f} s")
    report_flow_map(net, flow_map)

    if arguments.picture:
        images = samples.reshape(-1, 8, 8).numpy()
        arguments.picture.write_bytes(plot_samples(images, "distilled, one step"))


if __name__ == "__main__":
    main()
