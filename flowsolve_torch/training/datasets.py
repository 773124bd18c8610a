"""The samples that `rectify` trains on, from a file or a built-in set, and their units."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowsolve_torch.training.inputs import checked_rows
from flowsolve_torch.training.tables import SUFFIXES, TableFormat, read_table

_BUILT_IN_SAMPLES = 20_000
_BUILT_IN_NOISE = 0.07
_CHUNK_VALUES = 2**20  # a memory-mapped file is read this many values at a time
_MAX_STANDARDISED = 8  # no standardised value is larger

_OUTLIER_CHECK_ROWS = 5000
# In standardised units. A trained flow blurs its samples by about 0.03.
_MIN_BULK_WIDTH = 0.085
_MIN_VARYING_FRACTION = 0.05


def _ring(u: np.ndarray) -> Any:
    """Return points at eight places on the unit circle."""
    return np.exp(2j * np.pi * np.floor(8 * u) / 8)


def _moons(u: np.ndarray) -> Any:
    """Return points on two interleaved half circles."""
    return np.exp(2j * np.pi * u) + np.where(u < 0.5, -0.5 - 0.25j, 0.5 + 0.25j)


def _spiral(u: np.ndarray) -> Any:
    """Return points on a spiral of two turns."""
    return 1.5 * np.sqrt(u) * np.exp(4j * np.pi * np.sqrt(u))


# Each function maps uniform numbers from [0, 1) to points in the complex plane.
BUILT_IN: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ring": _ring,
    "moons": _moons,
    "spiral": _spiral,
}


def is_table(name: str) -> bool:
    """Return whether the name is that of a text file with a table."""
    return Path(name).suffix.lower() in SUFFIXES and not Path(name).is_dir()


def read_samples(name: str, table_format: TableFormat | None = None) -> np.ndarray:
    """Return the samples of a built-in set, a table or a .npy file, one in each row.

    A .npy file is memory-mapped.

    Raises:
        FileNotFoundError: If `name` is neither a file nor a built-in set.
        ValueError: If the file does not hold at least two rows of finite real numbers.
    """
    if name in BUILT_IN:
        random = np.random.RandomState(0)
        points = BUILT_IN[name](random.rand(_BUILT_IN_SAMPLES))
        return random.normal(np.stack([points.real, points.imag], axis=1), _BUILT_IN_NOISE)

    path = Path(name)
    if not path.is_file():
        raise FileNotFoundError(
            f"{name} is not a file, a folder or a built-in set ({', '.join(BUILT_IN)})"
        )
    samples = read_table(path, table_format) if is_table(name) else _read_npy(path)

    if len(samples) < 2:
        raise ValueError(f"{name} has the shape {samples.shape}; it needs one row for each sample")
    for start, rows in _chunks(samples):
        not_finite = np.argwhere(~np.isfinite(rows))
        if len(not_finite):
            row = start + not_finite[0, 0]
            raise ValueError(f"row {row} of {name} holds NaN or infinity; drop or fill such rows")
    return samples


def _read_npy(path: Path) -> np.ndarray:
    """Return the one array in a .npy file as a memory map. Nothing is unpickled."""
    suffix = path.suffix.lower()
    if suffix in (".npz", ".pt", ".pth"):
        raise ValueError(
            f"{path} is an archive, not a .npy file; take the samples out of it, and write them "
            "with numpy.save"
        )
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError(f"{path} is a workbook; save its sheet as CSV")

    try:
        samples: np.memmap = np.lib.format.open_memmap(path, mode="r")
        checked_rows("it", samples)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"cannot use {path}: {error}. Write one numeric array with numpy.save, or name a .csv "
            "file or a folder of images"
        ) from None
    if path.stat().st_size > samples.offset + samples.nbytes:
        raise ValueError(
            f"{path} goes on after its first array, as when numpy.save is called in a loop; "
            "concatenate the arrays and save them once"
        )
    return samples


def _chunks(samples: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield consecutive blocks of rows in float64, each with the index of its first row."""
    rows = max(1, _CHUNK_VALUES * len(samples) // samples.size)
    for start in range(0, len(samples), rows):
        yield start, np.array(samples[start : start + rows], float, order="C")


@dataclass(frozen=True)
class Units:
    """The map from a network's values x to the data's: sample = center + scale x.

    Both arrays have the shape of one sample. A constant coordinate has the scale 0.
    """

    center: np.ndarray
    scale: np.ndarray

    @staticmethod
    def of(samples: np.ndarray) -> "Units":
        """Return the units that give each coordinate the mean 0 and the standard deviation 1.

        A coordinate with rare spikes gets a larger scale, so that no value exceeds 8.
        """
        # Take the sums after mapping the data to [-1, 1], where they cannot overflow.
        low = np.asarray(samples.min(axis=0), float)
        high = np.asarray(samples.max(axis=0), float)
        half_range = high / 2 - low / 2
        box = Units(center=low + half_range, scale=half_range)

        total = sum(box._standardise_chunk(rows).sum(axis=0) for _, rows in _chunks(samples))
        mean = total / len(samples)
        squares = sum(
            ((box._standardise_chunk(rows) - mean) ** 2).sum(axis=0) for _, rows in _chunks(samples)
        )
        deviation = np.sqrt(squares / len(samples))

        largest_distance = 1 + np.abs(mean)
        scale = np.maximum(deviation, largest_distance / _MAX_STANDARDISED)
        return Units(center=np.asarray(box.restore(mean)), scale=np.asarray(box.scale * scale))

    @staticmethod
    def of_pixels(shape: tuple[int, ...]) -> "Units":
        """Return the units that map pixel values from 0 to 255 onto [-1, 1]."""
        return Units(center=np.full(shape, 127.5), scale=np.full(shape, 127.5))

    def standardise(self, samples: np.ndarray) -> np.ndarray:
        """Return the samples in the network's units, as float32."""
        result = np.empty(samples.shape, np.float32)
        for start, rows in _chunks(samples):
            result[start : start + len(rows)] = self._standardise_chunk(rows)
        return result

    def restore(self, x: Any) -> np.ndarray:
        """Return a network's values in the data's units, as float64."""
        restored: np.ndarray = self.center + self.scale * np.asarray(x, float)
        return restored

    def _standardise_chunk(self, rows: np.ndarray) -> Any:
        return (rows - self.center) / np.where(self.scale > 0, self.scale, 1)


def check_outliers(samples: np.ndarray, units: Units, name: str) -> None:
    """Raise ValueError if outliers make a coordinate's scale so large that the rest would blur."""
    table = samples.reshape(len(samples), -1)
    scales = units.scale.reshape(-1)
    checked = np.sort(np.random.RandomState(0).permutation(len(table))[:_OUTLIER_CHECK_ROWS])

    for column, values in enumerate(table[checked].T):
        bulk = _bulk_range(values)
        if bulk is None:
            continue
        low, high = bulk
        # The values are halved before they are subtracted, so that nothing overflows.
        if high / 2 - low / 2 < _MIN_BULK_WIDTH * scales[column] / 2:
            row = int(np.abs(table[:, column] / 2 - low / 2).argmax())
            raise ValueError(
                f"row {row} of {name} holds {table[row, column]:g} in column {column} (both count "
                f"the numbers, from 0), whose values lie mostly from {low:g} to {high:g}. Beside "
                "such an outlier they would come out blurred; drop or clip it, or take logarithms"
            )


def _bulk_range(values: np.ndarray) -> tuple[float, float] | None:
    """Return the narrowest range that holds three quarters of the distinct values.

    Each value counts once, so that a code for "missing" lies outside however often it occurs.
    Return None if there is nothing to blur, as in a flag or in a constant with rare spikes.
    """
    distinct, counts = np.unique(values.astype(float), return_counts=True)
    if len(distinct) < 3:
        return None

    size = 3 * len(distinct) // 4
    lows = distinct[: len(distinct) - size + 1]
    highs = distinct[size - 1 :]
    first = int((highs / 2 - lows / 2).argmin())

    counts_inside = counts[first : first + size]
    if counts_inside.sum() - counts_inside.max() < _MIN_VARYING_FRACTION * len(values):
        return None
    return lows[first], highs[first]
