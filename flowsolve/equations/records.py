"""What training recorded in a network, such as the steps for which it was distilled.

The record is a JSON object, held as bytes in one buffer, so that it is copied with the weights.
"""

import json
import math
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypedDict, cast

import numpy as np

from flowsolve.equations.schedules import SCHEDULES, Schedule

BUFFER = "flowsolve_record"
_NAMED_SCHEDULES = {name: SCHEDULES.entries[name] for name in ("rf", "vp", "vp-cosine")}
# t = sin^2(angle). In the angle a schedule is smooth even where sigma ends like a square root.
_ANGLES = np.linspace(0, math.pi / 2, 257)


class Record(TypedDict, total=False):
    """An entry is left out where the usual holds."""

    sample_steps: int
    """The network is a student, for exactly this many Euler steps."""
    own_source: bool
    """Its paths start elsewhere than at standard Gaussian noise."""
    needs_label: bool
    """It has an unconditional label, but its teacher could not teach it."""
    schedule: str | dict[str, Any]
    """As `describe_schedule` gives it."""
    prediction: str
    uncond: dict[str, Any]
    """The conditions that make it unconditional, with each array as text."""


def describe_schedule(schedule: Schedule) -> str | dict[str, Any]:
    """A built-in schedule's name, or a table of any other's values."""
    for name, known in _NAMED_SCHEDULES.items():
        if schedule == known:
            return name
    scales = [schedule.scales(math.sin(angle) ** 2) for angle in _ANGLES]
    return {"name": schedule.name, "last_time": schedule.last_time, "scales": scales}


def schedule_of(record: Record) -> Schedule:
    stored = record.get("schedule", "rf")
    if isinstance(stored, str):
        return _NAMED_SCHEDULES[stored]
    from scipy.interpolate import CubicSpline

    spline = CubicSpline(_ANGLES, stored["scales"])

    def scale(column: int, t: float) -> float:
        return abs(float(spline(math.atan2(math.sqrt(t), math.sqrt(1 - t)))[column]))

    schedule = Schedule(partial(scale, 0), partial(scale, 1), name=stored["name"])
    schedule.last_time = stored["last_time"]
    return schedule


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
