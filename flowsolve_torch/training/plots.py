"""Plots of samples and of the paths that lead to them, as the content of PNG files."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_POINTS = 4000
_GRID_SIDE = 8  # a panel shows up to 8 x 8 images
_MIN_IMAGE_SIDE = 4  # smaller matrices are plotted as points
_HISTOGRAM_BINS = 60
_BLACK_AND_WHITE_QUANTILES = (0.002, 0.998)  # so that a few stray pixels do not set the contrast


def plot_samples(samples: np.ndarray, title: str) -> bytes:
    """Return a plot of one set of samples."""
    return plot_panels({title: samples})


def plot_panels(panels: Mapping[str, np.ndarray]) -> bytes:
    """Return a plot of sets of samples side by side, each under its title and all on one scale.

    Images are shown as a grid, single numbers as a histogram, and other samples by their first two
    coordinates. The first set decides which pixel values are black and white.
    """
    figure, all_axes = _new_figure(list(panels))
    sets = [np.asarray(samples[:_MAX_POINTS], float) for samples in panels.values()]
    for axes, samples in zip(all_axes, sets, strict=True):
        images = _as_images(samples)
        points = samples.reshape(len(samples), -1)
        if images is not None:
            black, white = np.quantile(sets[0], _BLACK_AND_WHITE_QUANTILES)
            _draw_images(axes, images, black, white)
        elif points.shape[1] == 1:
            _draw_histogram(axes, points)
        else:
            axes.scatter(points[:, 0], points[:, 1], s=2, linewidths=0)
    return _encode_png(figure)


def plot_paths(panels: Mapping[str, np.ndarray]) -> bytes:
    """Return a plot of sets of paths side by side, each under its title.

    A set has the shape (times, samples, coordinates), with times that are uniform in [0, 1]. The
    plot shows the first two coordinates, or a single coordinate against the time.
    """
    figure, all_axes = _new_figure(list(panels))
    for axes, paths in zip(all_axes, panels.values(), strict=True):
        if paths.shape[-1] == 1:
            y = paths[..., 0]
            x = np.broadcast_to(np.linspace(0, 1, len(paths))[:, None], y.shape)
        else:
            x = paths[..., 0]
            y = paths[..., 1]
        axes.plot(x, y, color="gray", linewidth=0.5)
        axes.scatter(x[0], y[0], s=6, label="noise", zorder=2)
        axes.scatter(x[-1], y[-1], s=6, label="sample", zorder=2)
    all_axes[0].legend(loc="upper right")
    return _encode_png(figure)


def _as_images(samples: np.ndarray) -> np.ndarray | None:
    """Return the samples with their channels last, or None if they are not images.

    An image has the shape (height, width), or has 1 or 3 channels first or last.
    """
    images = samples[..., None] if samples.ndim == 3 else samples
    if images.ndim != 4:
        return None
    if images.shape[-1] not in (1, 3):
        images = np.moveaxis(images, 1, -1)

    _, height, width, channels = images.shape
    is_image = channels in (1, 3) and min(height, width) >= _MIN_IMAGE_SIDE
    return images if is_image else None


def _draw_images(axes: Any, images: np.ndarray, black: float, white: float) -> None:
    """Draw the first images as a grid, with white lines between them."""
    contrast = white - black if white > black else 1
    images = ((images[: _GRID_SIDE**2] - black) / contrast).clip(0, 1)

    columns = min(_GRID_SIDE, len(images))
    empty_cells = -len(images) % columns
    cells = np.pad(images, [(0, empty_cells), (0, 1), (0, 1), (0, 0)], constant_values=1)
    rows = [np.hstack(list(row)) for row in np.split(cells, len(cells) // columns)]

    axes.imshow(np.vstack(rows), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set_axis_off()


def _draw_histogram(axes: Any, values: np.ndarray) -> None:
    # NumPy finds no bins in a range that is tiny beside its values, so bin the offsets instead.
    lowest = values.min()
    density, edges = np.histogram(values - lowest, _HISTOGRAM_BINS, density=True)
    axes.stairs(density, edges + lowest, fill=True)


def _new_figure(titles: list[str]) -> tuple[Any, Any]:
    """Return a figure, and its row of axes with one for each title."""
    from matplotlib.figure import Figure  # an optional dependency

    figure = Figure(figsize=(3.6 * len(titles), 3.8), layout="constrained")
    all_axes = figure.subplots(1, len(titles), sharex=True, sharey=True, squeeze=False)[0]
    for axes, title in zip(all_axes, titles, strict=True):
        axes.set_title(title, parse_math=False, usetex=False)
    return figure, all_axes


def _encode_png(figure: Any) -> bytes:
    file = io.BytesIO()
    # The signature keeps `rectify` from training on this plot.
    figure.savefig(file, format="png", dpi=110, metadata={"Software": "flowsolve"})
    return file.getvalue()
