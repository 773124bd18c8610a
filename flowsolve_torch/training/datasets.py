"""The samples that the command line trains on: a file or a built-in set, and their units."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from flowsolve_torch.training.csv_files import SUFFIXES, read_table
from flowsolve_torch.training.inputs import checked_rows

_BUILT_IN_SAMPLES, _JUDGED_ROWS = 20_000, 5000
_NARROWEST = 0.085  # in standardised units; a flow blurs by about 0.03


def _ring(u: np.ndarray) -> Any:
    return np.exp(2j * np.pi * np.floor(8 * u) / 8)


def _moons(u: np.ndarray) -> Any:
    return np.exp(2j * np.pi * u) + np.where(u < 0.5, -0.5 - 0.25j, 0.5 + 0.25j)


def _spiral(u: np.ndarray) -> Any:
    return 1.5 * np.sqrt(u) * np.exp(4j * np.pi * np.sqrt(u))


# Each maps uniform numbers to points in the complex plane, which are then blurred a little.
BUILT_IN: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ring": _ring,
    "moons": _moons,
    "spiral": _spiral,
}


def read_samples(name: str) -> np.ndarray:
    """Finite real samples, one a row. A .npy file is mapped, not loaded."""
    if name in BUILT_IN:
        random = np.random.RandomState(0)
        points = BUILT_IN[name](random.rand(_BUILT_IN_SAMPLES))
        return random.normal(np.stack([points.real, points.imag], axis=1), 0.07)
    if not Path(name).is_file():
        raise FileNotFoundError(
            f"{name} is no file, folder or built-in set ({', '.join(BUILT_IN)})"
        )
    is_table = Path(name).suffix.lower() in SUFFIXES
    samples = read_table(Path(name)) if is_table else _read_array(name)
    if len(samples) < 2:
        raise ValueError(f"{name} has the shape {samples.shape}; it needs one row for each sample")
    for start, rows in _chunks(samples):
        if len(bad := np.argwhere(~np.isfinite(rows))):
            raise ValueError(
                f"row {start + bad[0, 0]} of {name} holds NaN or infinity; drop or fill such rows"
            )
    return samples


def _read_array(name: str) -> np.ndarray:
    if Path(name).suffix in (".npz", ".pt", ".pth"):
        raise ValueError(
            f"{name} is an archive, not a .npy file; take the samples out of it, and write them "
            "with numpy.save"
        )
    if Path(name).suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError(f"{name} is a workbook; save its sheet as CSV")
    try:
        samples: np.memmap = np.lib.format.open_memmap(name, mode="r")
        checked_rows("it", samples)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"cannot use {name}: {error}. Write one numeric array with numpy.save, or name a .csv"
        ) from None
    if Path(name).stat().st_size > samples.offset + samples.nbytes:
        raise ValueError(
            f"{name} goes on after its first array, as when numpy.save is called in a loop; "
            "concatenate the arrays and save them once"
        )
    return samples


def _chunks(samples: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    rows = max(1, 2**20 * len(samples) // samples.size)
    for start in range(0, len(samples), rows):
        yield start, np.array(samples[start : start + rows], float, order="C")


@dataclass(frozen=True)
class Units:
    """sample = center + scale x, for each coordinate. A constant coordinate has the scale 0."""

    center: np.ndarray
    scale: np.ndarray

    @staticmethod
    def of(samples: np.ndarray) -> "Units":
        """Standardises, but keeps rare spikes within 8. Sums are taken in [-1, 1]: no overflow."""
        low, high = (np.asarray(ends, float) for ends in (samples.min(0), samples.max(0)))
        box = Units(low + (high / 2 - low / 2), high / 2 - low / 2)
        mean = sum(box._reduce(rows).sum(0) for _, rows in _chunks(samples)) / len(samples)
        squares = sum(((box._reduce(rows) - mean) ** 2).sum(0) for _, rows in _chunks(samples))
        spread = np.maximum(np.sqrt(squares / len(samples)), (1 + np.abs(mean)) / 8)
        return Units(np.asarray(box.restore(mean)), np.asarray(box.scale * spread))

    @staticmethod
    def of_pixels(shape: tuple[int, ...]) -> "Units":
        """Takes bytes to [-1, 1]."""
        return Units(np.full(shape, 127.5), np.full(shape, 127.5))

    def _reduce(self, rows: np.ndarray) -> Any:
        return (rows - self.center) / np.where(self.scale > 0, self.scale, 1)

    def check_resolved(self, samples: np.ndarray, name: str) -> None:
        """Refuse a coordinate whose outliers set a unit in which its other values blur together."""
        flat = samples.reshape(len(samples), -1)
        chosen = np.sort(np.random.RandomState(0).permutation(len(flat))[:_JUDGED_ROWS])
        for index, column in enumerate(flat[chosen].T):
            values, counts = np.unique(column.astype(float), return_counts=True)
            if len(values) < 3:
                continue
            # The narrowest range with three quarters of the distinct values. Each counts once, so
            # that a code for "missing" is found however often it stands there.
            inside = 3 * len(values) // 4
            widths = values[inside - 1 :] / 2 - values[: 1 - inside] / 2
            first = int(widths.argmin())
            held = counts[first : first + inside]
            varies = held.sum() - held.max() >= 0.05 * len(column)  # not a constant with spikes
            if varies and widths[first] < _NARROWEST * self.scale.reshape(-1)[index] / 2:
                row = int(np.abs(flat[:, index] / 2 - values[first] / 2).argmax())
                raise ValueError(
                    f"row {row} of {name} holds {flat[row, index]:g} in column {index} (both count "
                    "the numbers, from 0), whose values lie mostly from "
                    f"{values[first]:g} to {values[first + inside - 1]:g}. Beside such an outlier "
                    "they would come out blurred; drop or clip it, or take logarithms"
                )

    def standardise(self, samples: np.ndarray) -> np.ndarray:
        result = np.empty(samples.shape, np.float32)
        for start, rows in _chunks(samples):
            result[start : start + len(rows)] = self._reduce(rows)
        return result

    def restore(self, x: Any) -> np.ndarray:
        restored: np.ndarray = self.center + self.scale * np.asarray(x, float)
        return restored
