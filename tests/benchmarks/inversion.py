"""A round trip from CIFAR images to noise and back, beside diffusers' inverse schedulers.

python -m tests.benchmarks.inversion
"""

import diffusers as d
import torch

import flowsolve_torch as ft
from tests.benchmarks.calls import SEED
from tests.benchmarks.models import CASES, CIFAR

IMAGES, STEPS = 4, (10, 25)


def walk(scheduler, unet, x, steps):
    scheduler.set_timesteps(steps)
    for t in scheduler.timesteps:
        x = scheduler.step(unet(x, t).sample, t, x).prev_sample
    return x


@torch.no_grad()
def main():
    case, config = CASES["cifar"](), d.DDPMScheduler.load_config(CIFAR)
    unet, images = case.ode.model.net, case.truth(*case.inputs(case.samples, SEED))[:IMAGES]
    pairs = {
        "flowsolve": (
            ft.Scheduler.from_config(config, inverse=True),
            ft.Scheduler.from_config(config),
        ),
        "DDIM": [
            kind.from_config(config, clip_sample=False)
            for kind in (d.DDIMInverseScheduler, d.DDIMScheduler)
        ],
        "DPM-Solver++": [
            kind.from_config(config)
            for kind in (d.DPMSolverMultistepInverseScheduler, d.DPMSolverMultistepScheduler)
        ],
    }
    for name, (there, back) in pairs.items():
        trips = (walk(back, unet, walk(there, unet, images, steps), steps) for steps in STEPS)
        scores = (10 * (4 / (x - images).square().mean((1, 2, 3))).log10().mean() for x in trips)
        print(f"| {name} | " + " | ".join(f"{score:.1f}" for score in scores) + " |", flush=True)


if __name__ == "__main__":
    main()
