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
    return bool(stored != json.loads(json.dumps(wanted)))
