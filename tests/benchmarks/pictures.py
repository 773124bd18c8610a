"""A perceptual distance and the figures, so that blur or grain cannot pass as a gain."""

from functools import cache

import torch
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.torch import load_file
from torch.nn import functional

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])[:, None, None]
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
RESNET_STAGES = (1, 2, 3, 4)
CURVE_COLOURS = ("0.65", "0.2", "C0", "C3")


def _to_unit_range(images):
    return images.clamp(-1, 1) / 2 + 0.5


@cache
def _resnet18_weights():
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def _conv_and_norm(x, conv, norm, stride=1):
    """Apply the ResNet's convolution and batch norm of these names."""
    weights = _resnet18_weights()
    kernel = weights[f"{conv}.weight"]
    x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)

    parts = ("running_mean", "running_var", "weight", "bias")
    return functional.batch_norm(x, **{part: weights[f"{norm}.{part}"] for part in parts})


def _residual_block(x, name):
    skip = x
    stride = 1
    if f"{name}.downsample.0.weight" in _resnet18_weights():
        stride = 2
        skip = _conv_and_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)

    hidden = _conv_and_norm(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
    return (_conv_and_norm(hidden, f"{name}.conv2", f"{name}.bn2") + skip).relu()


def _features(images):
    """Yield the unit-length features after each stage of a ResNet-18."""
    x = functional.interpolate(_to_unit_range(images), size=128, mode="bilinear")
    x = _conv_and_norm((x - IMAGENET_MEAN) / IMAGENET_STD, "conv1", "bn1", stride=2).relu()
    x = functional.max_pool2d(x, kernel_size=3, stride=2, padding=1)

    for stage in RESNET_STAGES:
        x = _residual_block(x, f"layer{stage}.0")
        x = _residual_block(x, f"layer{stage}.1")
        yield functional.normalize(x, dim=1)


def perceptual_distance(images, truth):
    """Return the RMS distance of the ResNet's features, averaged over images and stages."""
    total = 0
    for features, true_features in zip(_features(images), _features(truth), strict=True):
        squared_distances = (features - true_features).square().sum(1)
        total += squared_distances.mean((1, 2)).sqrt().mean()
    return float(total / len(RESNET_STAGES))


def contact_sheet(rows, path, count=8):
    """Draw the first images of each batch in `rows`, beside its label."""
    figure = Figure(figsize=(8, 0.66 * len(rows)), layout="constrained")
    for axes, (label, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        strip = torch.cat(list(_to_unit_range(images[:count])), dim=2)
        axes.imshow(strip.expand(3, -1, -1).permute(1, 2, 0), interpolation="nearest")
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(label, rotation=0, ha="right", va="center", fontsize=9)
    figure.savefig(path, dpi=105, bbox_inches="tight")


def error_plot(panels, path):
    """Plot error against calls, from `panels[title][label][calls]`."""
    figure = Figure(figsize=(3.8 * len(panels), 3.6), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]

    for axes, (title, curves) in zip(all_axes, panels.items(), strict=True):
        for (label, errors), colour in zip(curves.items(), CURVE_COLOURS, strict=False):
            axes.loglog(list(errors), list(errors.values()), "o-", color=colour, label=label, ms=4)
        axes.set(title=title, xlabel="model calls", ylabel="RMS error")
        axes.set_xticks([5, 10, 20, 50], labels=[5, 10, 20, 50])
        axes.set_xticks([], minor=True)

    all_axes[0].legend()
    figure.savefig(path, dpi=110)
