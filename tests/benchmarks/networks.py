"""Small flows trained on real data, for the benchmark and for fitting the default solver.

Weights and references are cached in $FLOWSOLVE_CACHE, or ~/.cache/flowsolve.
"""

import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

import flowsolve_torch as ft

CACHE = Path(os.environ.get("FLOWSOLVE_CACHE", Path.home() / ".cache" / "flowsolve"))


def cached(name, make):
    path = CACHE / f"{name.replace(' ', '-')}.safetensors"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        save_file({key: value.contiguous() for key, value in make().items()}, path)
    return load_file(path)


def trained(name, build, data, labels=None, **options):
    """`build()`, trained as a rectified flow on `data`."""
    torch.manual_seed(0)
    net = build()

    def weights():
        conditions = None if labels is None else {"label": torch.as_tensor(labels)}
        with torch.enable_grad():
            ft.train(net, torch.as_tensor(data).float(), conditions=conditions, **options)
        return net.state_dict()

    net.load_state_dict(cached(f"net {name}", weights))
    return net.eval()


def mlp(name, data, labels=None, steps=4000):
    classes = 0 if labels is None else int(max(labels)) + 1

    def build():
        return ft.MLP(data.shape[1], width=128, depth=4, classes=classes)

    return trained(f"{name} {classes}", build, data, labels, steps=steps)


def unet(name, images, labels=None, steps=3000):
    classes = 0 if labels is None else int(max(labels)) + 1

    def build():
        return UNet(images.shape[1], classes).to(memory_format=torch.channels_last)

    return trained(name, build, images, labels, steps=steps, batch_size=32, learning_rate=2e-3)


def crops(photo, size, count=8000):
    """Squares from all over a photo, of a tenth to a half of its height, shrunk to `size`."""
    photo = torch.tensor(photo).permute(2, 0, 1)[None] / 127.5 - 1
    height, width = photo.shape[2:]
    squares = []
    for zoom, down, across in torch.rand(count, 3, generator=torch.Generator().manual_seed(0)):
        side = int(height / 10 * 5**zoom)
        top, left = int(down * (height - side)), int(across * (width - side))
        square = photo[..., top : top + side, left : left + side]
        squares.append(functional.interpolate(square, size, mode="area"))
    squares = torch.cat(squares)
    squares[::2] = squares[::2].flip(-1)
    return squares


class UNet(nn.Module):
    """A velocity for images whose sides are multiples of 4. The label `classes` means none."""

    def __init__(self, channels, classes=0):
        super().__init__()
        self.classes = classes
        self.time = nn.Sequential(nn.Linear(17, 64), nn.SiLU(), nn.Linear(64, 64))
        self.labels = nn.Embedding(classes + 1, 64)
        self.stem, self.head = nn.Conv2d(4 * channels, 32, 1), nn.Conv2d(32, 4 * channels, 1)
        self.down, self.up = nn.Conv2d(32, 48, 2, 2), nn.ConvTranspose2d(48, 32, 2, 2)
        self.blocks = nn.ModuleList(_Block(width) for width in (32, 48, 48, 32))

    def forward(self, x, t, label=None):
        label = torch.full_like(t, self.classes).long() if label is None else label
        if self.training:
            label = label.masked_fill(torch.rand(len(x)) < 0.2, self.classes)
        angles = t[:, None] * torch.arange(1, 9) * torch.pi / 2
        clock = torch.cat([angles.sin(), angles.cos(), (1.02 - t[:, None]).log()], 1)
        context = functional.silu(self.time(clock) + self.labels(label))
        # Preconditioned as in EDM: the network corrects the velocity for data of variance 1/4.
        t = t[:, None, None, None]
        variance = (1 - t) ** 2 + t**2 / 4
        inputs = functional.pixel_unshuffle(x * variance.rsqrt(), 2)
        fine = self.blocks[0](self.stem(inputs.to(memory_format=torch.channels_last)), context)
        coarse = self.blocks[2](self.blocks[1](self.down(fine), context), context)
        output = self.head(self.blocks[3](fine + self.up(coarse), context))
        linear = (1.25 * t - 1) / variance * x
        return linear + functional.pixel_shuffle(output, 2) * variance.rsqrt() / 2


class _Block(nn.Module):
    """The image's mean features modulate each pixel, so that the layout is decided as a whole."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.modulation = nn.Linear(64 + width, 2 * width)

    def forward(self, hidden, context):
        update = self.first(functional.silu(self.norm(hidden)))
        summary = torch.cat([context, update.mean((2, 3))], 1)
        gain, bias = self.modulation(summary)[..., None, None].chunk(2, 1)
        return hidden + self.second(functional.silu(update * (1 + gain) + bias))
