"""The models that the default solver is fitted on. The benchmarks report on none of them."""

import math

import torch
from sklearn import datasets
from torch.nn import functional

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.testing.problems import GaussianMixture
from tests.support import networks
from tests.support.cases import Case, as_ddpm, guided, image_case

NETWORK_SAMPLES = 60
MIXTURE_SAMPLES = 128
IMAGE_SAMPLES = 12
DDPM_MAX_NOISE_RATIO = 158
"""sigma / alpha at the last timestep of DDPM's table."""


def rescaled(flow, factor):
    """Return the flow of data that is `factor` times as large."""

    def velocity(x, t, **kwargs):
        scale = 1 - t + factor * t
        inner_state = x / scale
        inner_time = factor * t / scale
        inner_velocity = flow.model(inner_state, inner_time, **kwargs)

        data = inner_state + (1 - inner_time) * inner_velocity
        noise = inner_state - inner_time * inner_velocity
        return factor * data - noise

    return fs.FlowODE(velocity)


def with_noise_model_error(flow):
    """Return the flow with a noise model's typical error, which is largest near pure noise.

    The error has a part that depends on the state, and a constant tint for each colour.
    """
    tint = torch.tensor([0.35, 0.7, 1.05])[:, None, None]

    def velocity(x, t):
        error = 0.005 * (0.6 * x.flip(-1) / math.hypot(t, 1 - t) + tint) * (1 - t)
        decay = max(DDPM_MAX_NOISE_RATIO * t, 1) ** -1.35
        return flow.model(x, t) - DDPM_MAX_NOISE_RATIO * error * decay

    return fs.FlowODE(velocity)


def _small_mnist_network():
    images, labels = networks.mnist()
    rows = functional.avg_pool2d(images[..., 2:-2, 2:-2], 3).flatten(1)  # 8 x 8 pixels
    return networks.mlp("small mnist", rows, labels)


def _table_flow():
    table = datasets.load_breast_cancer().data
    return ft.wrap(networks.mlp("cancer", (table - table.mean(0)) / table.std(0)))


def _patches_flow():
    patches = networks.crops(datasets.load_sample_image("china.jpg"), size=5, count=20_000)
    return ft.wrap(networks.mlp("china", patches.flatten(1)))


def small_cases():
    """Return the cases for data of scale 1."""
    digits = _small_mnist_network()
    strongly_guided = guided(digits, 8)
    patches = _patches_flow()
    return [
        Case("f-cancer", _table_flow(), (30,), NETWORK_SAMPLES),
        Case("f-china", patches, (75,), NETWORK_SAMPLES),
        Case("f-chinax", rescaled(patches, 1.3), (75,), NETWORK_SAMPLES),
        Case("f-sm", ft.wrap(digits), (64,), NETWORK_SAMPLES),
        Case("f-g5", guided(digits, 5), (64,), NETWORK_SAMPLES, labelled=True),
        Case("f-g8", strongly_guided, (64,), NETWORK_SAMPLES, labelled=True),
        Case("f-g8x", rescaled(strongly_guided, 1.4), (64,), NETWORK_SAMPLES, labelled=True),
        Case("f-mixa", GaussianMixture.random(6, 16, seed=1).ode(), (16,), MIXTURE_SAMPLES),
        Case("f-mixb", GaussianMixture.random(16, 48, seed=2).ode(), (48,), MIXTURE_SAMPLES),
    ]


def image_cases():
    """Return the cases for images."""
    crops = networks.crops(datasets.load_sample_image("china.jpg"), size=32)
    flow = ft.wrap(networks.unet("china 32", crops))
    imperfect = with_noise_model_error(rescaled(flow, 0.6))

    odes = {"f-china32": flow, "f-noise": imperfect, "f-noise-vp": as_ddpm(imperfect)}
    return [image_case(name, ode, (3, 32, 32), IMAGE_SAMPLES) for name, ode in odes.items()]
