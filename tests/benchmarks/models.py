"""The models that error against calls is reported on. The default solver was tuned on none of them,
but for the CIFAR network, where it saw other noise.

Trained networks and references are cached in $FLOWSOLVE_CACHE, or ~/.cache/flowsolve.
"""

import math
import os
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler, UNet2DModel
from safetensors.torch import load_file, save_file
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.testing.problems import GaussianMixture

CACHE = Path(os.environ.get("FLOWSOLVE_CACHE", Path.home() / ".cache" / "flowsolve"))
CIFAR = "google/ddpm-cifar10-32"
DDPM = fs.VP(betas=np.linspace(1e-4, 0.02, 1000))


@dataclass
class Case:
    name: str
    ode: fs.FlowODE
    shape: tuple
    samples: int = 256
    fit_samples: int = 128
    calls: tuple = (4, 5, 6, 8, 10, 15, 20, 50)
    fitted: tuple = ((4, 5, 6, 8, 10), (15, 20))
    """The budgets to calibrate, grouped by shared references."""
    labelled: bool = False
    reference: dict = field(
        default_factory=lambda: {"solver": "dopri5", "rtol": 1e-6, "atol": 1e-6}
    )

    def inputs(self, count, seed):
        noise = torch.randn(count, *self.shape, generator=torch.Generator().manual_seed(seed))
        return noise, {"label": torch.arange(count) % 10} if self.labelled else {}

    def truth(self, noise, kwargs):
        def converged():
            x = fs.solve(self.ode, noise, kwargs=kwargs, **self.reference).x
            if self.reference.get("span"):  # the predicted data at index 0
                x = fs.solve(self.ode, x, solver="ddim", times=[self.reference["span"][1], 1]).x
            return {"x": x}

        return cached(f"truth {self.name} {len(noise)}", converged)["x"]


def cached(name, make):
    path = CACHE / f"{name.replace(' ', '-')}.safetensors"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        save_file({key: value.contiguous() for key, value in make().items()}, path)
    return load_file(path)


def _data(name):
    if name == "diabetes":
        data = datasets.load_diabetes().data
        return data / data.std(0)
    if name == "patches":
        photo = datasets.load_sample_image("flower.jpg")[::2, ::2]
        patches = extract_patches_2d(photo, (6, 6), max_patches=20_000, random_state=0)
        return patches.reshape(len(patches), -1) / 127.5 - 1
    return datasets.load_digits().data / 8 - 1


@cache
def _network(name, classes=0):
    data = torch.tensor(_data(name)).float()
    torch.manual_seed(0)
    net = ft.MLP(data.shape[1], width=128, depth=4, classes=classes)

    def trained():
        labels = {"label": torch.tensor(datasets.load_digits().target)} if classes else None
        with torch.enable_grad():
            ft.train(net, data, steps=4000, conditions=labels)
        return net.state_dict()

    net.load_state_dict(cached(f"net {name} {classes}", trained))
    return net


def _small(name):
    return Case(name, ft.wrap(_network(name)), (_network(name).dim,))


def _guided(scale, schedule=None):
    ode = ft.wrap(_network("digits", 10), guidance=scale, uncond={"label": 10})
    name = f"guidance {scale}"

    def noise(x, t, **kwargs):
        alpha, sigma = DDPM.scales(float(t))
        x, u = x / (alpha + sigma), alpha / (alpha + sigma)
        return x - u * ode.model(x, u, **kwargs)

    if schedule:
        return Case(f"{name} VP", fs.FlowODE(noise, DDPM, "noise"), (64,), labelled=True)
    return Case(name, ode, (64,), labelled=True)


def _mixture(name, *flow):
    return Case(name, GaussianMixture.random(10, 32, seed=7).ode(*flow), (32,))


def _cifar():
    unet = UNet2DModel.from_pretrained(CIFAR).to(memory_format=torch.channels_last)
    ode = ft.from_diffusers(unet, DDPMScheduler.load_config(CIFAR))
    reference = {"solver": fs.UniPC(3), "steps": 128, "grid": "logsnr", "span": (0, 0.999)}
    return Case(
        "CIFAR", ode, (3, 32, 32), 16, 16, (5, 10, 20), ((5, 8, 10), (20,)), False, reference
    )


def _cifar_as_flow():
    vp = _cifar().ode

    def velocity(x, t):
        """Beyond the table's noise levels the nearest one answers."""
        t = min(max(float(t), 1e-6), 1 - 1e-6)
        known = min(DDPM.time_at(math.log(t / (1 - t))), DDPM.last_time)
        alpha, sigma = DDPM.scales(known)
        scaled = x * math.hypot(t, 1 - t) ** -1
        noise = vp.model(scaled, known)
        return (scaled - sigma * noise) / alpha - noise

    reference = {"solver": fs.UniPC(3), "steps": 128, "grid": fs.LogSNR(0.002, 1000)}
    return Case(
        "CIFAR as RF",
        fs.FlowODE(velocity),
        (3, 32, 32),
        8,
        12,
        (5, 10, 20),
        ((5, 10),),
        False,
        reference,
    )


CASES = {
    **{name: partial(_small, name) for name in ("digits", "diabetes", "patches")},
    **{f"guidance-{scale}": partial(_guided, scale) for scale in (1, 3, 7)},
    "guidance-7-vp": partial(_guided, 7, DDPM),
    "mixture": partial(_mixture, "mixture"),
    "mixture-vp": partial(_mixture, "mixture VP", DDPM, "noise"),
    "cifar": _cifar,
    "cifar-rf": _cifar_as_flow,
}
