"""Take CIFAR images to noise and back, beside diffusers' inverse schedulers.

python -m tests.benchmarks.inversion
"""

import diffusers
import torch

import flowsolve_torch as ft
from tests.benchmarks.measuring import print_row
from tests.benchmarks.models import CASES, CIFAR

IMAGES = 4
STEPS = (10, 25)
PIXEL_RANGE = 2  # from -1 to 1


def run_scheduler(scheduler, unet, x, steps):
    scheduler.set_timesteps(steps)
    for timestep in scheduler.timesteps:
        x = scheduler.step(unet(x, timestep).sample, timestep, x).prev_sample
    return x


def mean_psnr(images, originals):
    """Return the peak signal-to-noise ratio in dB, averaged over the images."""
    squared_errors = (images - originals).square().mean((1, 2, 3))
    return 10 * (PIXEL_RANGE**2 / squared_errors).log10().mean()


def scheduler_pairs(config):
    """Return each method's scheduler towards the noise, and its scheduler back to the data."""
    return {
        "flowsolve": (
            ft.Scheduler.from_config(config, grid="auto", inverse=True),
            ft.Scheduler.from_config(config, grid="auto"),
        ),
        "DDIM": (
            diffusers.DDIMInverseScheduler.from_config(config, clip_sample=False),
            diffusers.DDIMScheduler.from_config(config, clip_sample=False),
        ),
        "DPM-Solver++": (
            diffusers.DPMSolverMultistepInverseScheduler.from_config(config),
            diffusers.DPMSolverMultistepScheduler.from_config(config),
        ),
    }


@torch.no_grad()
def main():
    case = CASES["cifar"]()
    unet = case.ode.model.net
    images = case.truth()[:IMAGES]
    config = diffusers.DDPMScheduler.load_config(CIFAR)

    for name, (to_noise, to_data) in scheduler_pairs(config).items():
        cells = []
        for steps in STEPS:
            noise = run_scheduler(to_noise, unet, images, steps)
            restored = run_scheduler(to_data, unet, noise, steps)
            cells.append(f"{mean_psnr(restored, images):.1f}")
        print_row(name, *cells)


if __name__ == "__main__":
    main()
