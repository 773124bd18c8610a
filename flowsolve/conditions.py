"""Per-sample conditions: keyword arguments that are sliced along with the batch."""

from collections.abc import Mapping
from typing import Any


def take(conditions: Mapping[str, Any], index: Any) -> dict[str, Any]:
    """The conditions of the samples at `index`."""
    return {name: values[index] for name, values in conditions.items()}


def check_lengths(conditions: Mapping[str, Any], samples: int) -> None:
    for name, values in conditions.items():
        shape = (len(values),) if isinstance(values, list | tuple) else getattr(values, "shape", ())
        if tuple(shape[:1]) != (samples,):
            raise ValueError(
                f"conditions[{name!r}] has shape {tuple(shape)} but needs one entry for each of "
                f"the {samples} samples; pass what all samples share in kwargs="
            )
