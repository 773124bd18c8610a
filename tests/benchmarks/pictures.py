"""A perceptual distance and the figures, so that blur or grain cannot pass as a gain."""

from functools import cache

import torch
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.torch import load_file
from torch.nn import functional


@cache
def _resnet18():
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def _features(images):
    weights = _resnet18()

    def layer(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts))

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x = functional.interpolate(images.clamp(-1, 1) / 2 + 0.5, size=128, mode="bilinear")
    x = functional.max_pool2d(layer((x - mean) / std, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage in range(1, 5):
        for block in (f"layer{stage}.0", f"layer{stage}.1"):
            shrinks = f"{block}.downsample.0.weight" in weights
            y = layer(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks).relu()
            skip = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
            x = (layer(y, f"{block}.conv2", f"{block}.bn2") + skip).relu()
        yield functional.normalize(x, dim=1)


def perceptual_distance(images, truth):
    """The RMS distance of unit-length ResNet-18 features, averaged over images and the 4 stages."""
    pairs = zip(_features(images), _features(truth), strict=True)
    return float(sum((a - b).square().sum(1).mean((1, 2)).sqrt().mean() for a, b in pairs) / 4)


def contact_sheet(rows, path, count=8):
    figure = Figure(figsize=(8, 0.66 * len(rows)), layout="constrained")
    for axes, (label, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        axes.imshow(
            torch.cat(list(images[:count].clamp(-1, 1) / 2 + 0.5), 2)
            .expand(3, -1, -1)
            .permute(1, 2, 0),
            interpolation="nearest",
        )
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    figure.savefig(path, dpi=105, bbox_inches="tight")


def error_plot(panels, path):
    """panels: title -> label -> calls -> error."""
    figure = Figure(figsize=(3.8 * len(panels), 3.6), layout="constrained")
    for axes, (title, curves) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for (label, curve), colour in zip(
            curves.items(), ("0.65", "0.2", "C0", "C3"), strict=False
        ):
            axes.loglog(
                *zip(*sorted(curve.items()), strict=True), "o-", color=colour, label=label, ms=4
            )
        axes.set(title=title, xlabel="model calls", ylabel="RMS error")
        axes.set_xticks([5, 10, 20, 50], labels=[5, 10, 20, 50])
        axes.set_xticks([], minor=True)
    figure.axes[0].legend()
    figure.savefig(path, dpi=110)
