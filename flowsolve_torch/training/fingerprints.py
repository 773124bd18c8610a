"""Telling arrays apart exactly, and functions by what they return."""

import hashlib
import json
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from flowsolve_torch.training.inputs import Columns, flattened, to_tensor

Sketch = dict[str, list[float]]
_CHANCE = 10  # standard errors


def digest(groups: Iterable[Columns], text: str = "") -> str:
    """Identifies stored arrays exactly, reading a few megabytes at a time."""
    hasher = hashlib.sha256(text.encode())
    for name, values in (item for group in groups for item in sorted(flattened(group).items())):
        hasher.update(f"{name} {tuple(values.shape)}".encode())
        values = values if values.ndim else values[None]
        rows = max(1, 2**20 // max(1, math.prod(values.shape[1:])))
        for start in range(0, len(values), rows):
            part = to_tensor(values[start : start + rows]).cpu().contiguous().reshape(-1)
            hasher.update(part.view(torch.uint8).numpy().tobytes())
    return hasher.hexdigest()


def sketch(*outputs: Tensor) -> Sketch:
    """Identifies a function by some outputs, up to the rounding that differs between machines."""
    values = torch.cat([output.detach().cpu().double().reshape(-1) for output in outputs]).numpy()
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed
    return {"sketch": [float(values @ random.randn(len(values))) for _ in range(8)]}


def differ(stored: object, wanted: object) -> bool:
    match stored, wanted:
        case {"sketch": old}, {"sketch": new}:
            return bool(np.linalg.norm(np.subtract(old, new)) > 3e-3 * np.linalg.norm(old))
        case {"draw": old}, {"draw": new}:
            return _is_no_redraw(np.array(old), np.array(new))
    return bool(stored != json.loads(json.dumps(wanted)))


def _is_no_redraw(old: np.ndarray, new: np.ndarray) -> bool:
    """Of two results of `starts.describe_start`, which have a row for each tensor."""
    if old.shape != new.shape or not old.size:
        return old.shape != new.shape
    gaps, errors = np.abs(old[:, :2] - new[:, :2]), np.hypot(old[:, 2:4], new[:, 2:4])
    gaps -= 1e-6 * np.abs(old[:, :2])  # the rounding that differs between machines
    is_changed = (gaps > 1e-4 * errors).any(axis=1)
    is_trained = np.maximum(old[:, 4], new[:, 4]) > _CHANCE
    return bool((gaps > _CHANCE * errors).any() or (is_changed & is_trained).any())
