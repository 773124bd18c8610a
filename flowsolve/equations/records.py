"""What training recorded in a network, such as the steps for which it was distilled.

The record is a JSON object, held as bytes in one buffer, so that it is copied with the weights.
"""

import json
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypedDict, cast

BUFFER = "flowsolve_record"


class Record(TypedDict, total=False):
    """An entry is left out where the usual holds."""

    sample_steps: int
    """The network is a student, for exactly this many Euler steps."""
    own_source: bool
    """Its paths start elsewhere than at standard Gaussian noise."""
    needs_label: bool
    """It has an unconditional label, but its teacher could not teach it."""


def record_of(model: object) -> Record:
    stored = getattr(model, BUFFER, None) if type(model) is FunctionType else find_buffer(model)
    if stored is None or isinstance(stored, dict):  # a wrapper passes on what it has read
        return cast(Record, stored or {})
    return cast(Record, json.loads(bytes(map(int, stored.tolist()))))


def find_buffer(model: object) -> Any:
    return first_buffer(layers_of(model))


def first_buffer(layers: Iterable[object]) -> Any:
    for layer in layers:
        if (stored := getattr(layer, BUFFER, None)) is not None:
            return stored
    return None


def layers_of(model: Any) -> list[object]:
    """Looks through `partial`, bound methods, and modules that add no weights to one network."""
    if isinstance(model, partial):
        return layers_of(model.func)
    if isinstance(model, MethodType):
        return layers_of(model.__self__)
    if not hasattr(model, "named_children") or hasattr(model, BUFFER):
        return [model]
    weighted = [child for _, child in model.named_children() if _has_any(child.parameters())]
    is_shell = len(weighted) == 1 and not _has_any(model.parameters(recurse=False))
    return [model, *layers_of(weighted[0])] if is_shell else [model]


def _has_any(weights: Any) -> bool:
    return next(iter(weights), None) is not None
