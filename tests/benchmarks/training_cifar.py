"""Distil the pretrained CIFAR-10 network briefly, and sample it in diffusers' own pipeline.

python -m tests.benchmarks.training_cifar FOLDER [--pairs N] [--steps N] [--picture FILE]

The error is the RMS distance of one DDIM step from the teacher's sample of the same noise, on
noises that were not trained on. A repeated command resumes, or only measures.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve_torch.training.plots import plot_samples
from tests.benchmarks.measuring import timed

CIFAR = "google/ddpm-cifar10-32"
SHAPE = (3, 32, 32)
HELD_OUT = 16
HELD_OUT_SEED = 12345
SOLVER_STEPS = 10


def one_step_in_pipeline(unet, scheduler):
    """Return the pipeline's images for the held-out noise, scaled to [-1, 1]."""
    pipe = DDIMPipeline(unet, scheduler)
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(HELD_OUT_SEED)
    images = pipe(HELD_OUT, generator, num_inference_steps=1, output_type="np").images
    return 2 * torch.from_numpy(images).movedim(-1, 1) - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pairs", type=int, default=48)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--picture", type=Path, help="write the three rows of samples as a PNG")
    arguments = parser.parse_args()

    unet = UNet2DModel.from_pretrained(CIFAR).to(memory_format=torch.channels_last)
    scheduler = DDIMScheduler.from_pretrained(CIFAR, timestep_spacing="trailing")
    teacher = ft.from_diffusers(unet, scheduler)

    request = {"shape": SHAPE, "solver_steps": SOLVER_STEPS, "batch_size": HELD_OUT}
    out = arguments.folder / "pairs"
    pairs, seconds = timed(
        partial(ft.make_pairs, teacher, pairs=arguments.pairs, out=out, **request)
    )
    print(f"pairs took {seconds:.0f} s", flush=True)

    options = {name: getattr(arguments, name) for name in ("steps", "batch_size", "learning_rate")}
    out = arguments.folder / "student"
    student, seconds = timed(partial(ft.distill, teacher, pairs=pairs, out=out, **options))
    print(f"distillation took {seconds:.0f} s", flush=True)

    noise = torch.randn(HELD_OUT, *SHAPE, generator=torch.Generator().manual_seed(HELD_OUT_SEED))
    expected = fs.solve(teacher, noise, steps=SOLVER_STEPS).x
    rows = {
        "pretrained": one_step_in_pipeline(unet, scheduler),
        "student": one_step_in_pipeline(student, scheduler),
        "mean image": pairs.data.mean(dim=0).expand_as(expected),
    }
    for name, images in rows.items():
        print(f"{name:12} error {(images - expected).square().mean().sqrt():.3f}")

    gap = (fs.solve(ft.wrap(student), noise).x.clamp(-1, 1) - rows["student"]).abs().max()
    print(f"solve and the pipeline differ by at most {gap:.1g}")
    if arguments.picture:
        images = torch.cat([rows["pretrained"], rows["student"], expected]).numpy()
        arguments.picture.write_bytes(plot_samples(images, "pretrained, student, teacher"))


if __name__ == "__main__":
    main()
