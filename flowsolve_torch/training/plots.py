"""PNG pictures of samples and of the paths to them."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

_MOST_POINTS, _MOST_TILES = 4000, 8


def plot_samples(samples: np.ndarray, title: str) -> bytes:
    return plot_panels({title: samples})


def plot_panels(panels: Mapping[str, np.ndarray]) -> bytes:
    """Sets of samples side by side, on one scale: as images, or by their first two coordinates."""
    figure, axes = _figure(list(panels))
    first = next(iter(panels.values()))[:_MOST_POINTS]
    for axis, samples in zip(axes, panels.values(), strict=True):
        samples = np.asarray(samples[:_MOST_POINTS], float)
        flat = samples.reshape(len(samples), -1)
        if (images := _as_images(samples)) is not None:
            low, high = np.quantile(np.asarray(first, float), [0.002, 0.998])
            shades = _tiled(((images - low) / (high - low or 1)).clip(0, 1))
            axis.imshow(shades, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axis.set_axis_off()
        elif flat.shape[1] == 1:
            # Binned as offsets: NumPy finds no edges in a range that is tiny beside its values.
            counts, edges = np.histogram(flat - flat.min(), 60, density=True)
            axis.stairs(counts, edges + flat.min(), fill=True)
        else:
            axis.scatter(flat[:, 0], flat[:, 1], s=2, linewidths=0)
    return _png(figure)


def plot_paths(panels: Mapping[str, np.ndarray]) -> bytes:
    """Trajectories of the shape (nodes, samples, coordinates), with nodes uniform in t."""
    figure, axes = _figure(list(panels))
    for axis, paths in zip(axes, panels.values(), strict=True):
        across, up = paths[..., 0], paths[..., min(1, paths.shape[-1] - 1)]
        if paths.shape[-1] == 1:
            across = np.broadcast_to(np.linspace(0, 1, len(paths))[:, None], up.shape)
        axis.plot(across, up, color="gray", linewidth=0.5)
        axis.scatter(across[0], up[0], s=6, label="noise", zorder=2)
        axis.scatter(across[-1], up[-1], s=6, label="sample", zorder=2)
    axes[0].legend(loc="upper right")
    return _png(figure)


def _as_images(samples: np.ndarray) -> np.ndarray | None:
    """Channels last, if the samples are (H, W) or have 1 or 3 channels first or last."""
    images = samples[..., None] if samples.ndim == 3 else samples
    if images.ndim == 4 and images.shape[-1] not in (1, 3):
        images = np.moveaxis(images, 1, -1)
    if images.ndim != 4 or images.shape[-1] not in (1, 3) or min(images.shape[1:3]) < 4:
        return None
    return images[: _MOST_TILES**2]


def _tiled(images: np.ndarray) -> np.ndarray:
    """White lines part the images, and white tiles fill the last row."""
    columns = min(_MOST_TILES, len(images))
    blanks = -len(images) % columns
    images = np.pad(images, [(0, blanks), (0, 1), (0, 1), (0, 0)], constant_values=1)
    grid = images.reshape(-1, columns, *images.shape[1:])
    return np.block([[[image] for image in row] for row in grid])


def _figure(titles: list[str]) -> tuple[Any, Any]:
    from matplotlib.figure import Figure  # an optional dependency

    figure = Figure(figsize=(3.6 * len(titles), 3.8), layout="constrained")
    axes = figure.subplots(1, len(titles), sharex=True, sharey=True, squeeze=False)[0]
    for axis, title in zip(axes, titles, strict=True):
        axis.set_title(title, parse_math=False, usetex=False)
    return figure, axes


def _png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
