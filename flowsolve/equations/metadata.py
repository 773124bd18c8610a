"""The metadata that training leaves on a network, and that says how to sample it.

The metadata is a dict of JSON values in the plain attribute `flowsolve_metadata`. It is not a
buffer, so the network's `state_dict` keeps the keys of its own class.
"""

import json
import math
from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType
from typing import Any, TypedDict

import numpy as np

from flowsolve.equations.schedules import SCHEDULES, Schedule

ATTRIBUTE = "flowsolve_metadata"
BUFFER = "flowsolve_record"
"""The `state_dict` key under which the metadata stands as the bytes of its JSON text.

The built-in networks have it, as do networks of any class that flowsolve 0.2 trained.
"""

_NAMED_SCHEDULES = {name: SCHEDULES.entries[name] for name in ("rf", "vp", "vp-cosine")}

# Any other schedule is stored as its values at t = sin^2(angle). As a function of the angle, a
# schedule is smooth even where sigma ends like a square root.
_ANGLES = np.linspace(0, math.pi / 2, 257)


class StoredConvention(TypedDict):
    """How a pretrained network is called and read, as `wrap` or `from_diffusers` was told."""

    clock: dict[str, Any] | None
    """The timesteps at "noise" and at "data", and their "floor". None for a user's function."""
    is_reversed: bool
    """Whether a predicted velocity is noise - data."""
    has_variance: bool
    """Whether the channels of a learned variance may follow the prediction's."""
    shift: float | None
    """The scale of the data."""


class Metadata(TypedDict, total=False):
    """What training tells about a network. One without any is a plain rectified flow."""

    shape: list[int]
    """The shape of the samples that it was trained on, if they all had the same."""
    sample_steps: int
    """The network was distilled for exactly this many Euler steps."""
    sample_times: list[float]
    """The nodes of those steps, unless they are equal steps of a rectified flow."""
    clip: list[float]
    """Its samples must be clipped to this range, which it was free to overshoot."""
    flow_map: bool | str
    """It takes a second time: as its third argument if True, or else under this name."""
    convention: StoredConvention
    """It keeps the time and the sign of the pretrained network that it started from."""
    own_source: bool
    """Its paths start from a distribution that may not be standard Gaussian noise."""
    needs_label: bool
    """It has a null label, which it did not learn, as its teacher had no unconditional model."""
    schedule: str | dict[str, Any]
    """The noise schedule, as `describe_schedule` returns it."""
    prediction: str
    """What the network predicts, such as "noise"."""
    uncond: dict[str, Any]
    """The null conditions, with each array encoded as text."""


def metadata_of(model: object) -> Metadata:
    """Return the metadata of a model, or of the network that it wraps."""
    if type(model) is FunctionType:  # the common case in a solve, with nothing to look through
        return _own_metadata(model)
    return metadata_in(layers_of(model))


def metadata_in(layers: Iterable[object]) -> Metadata:
    """Return the first metadata among the result of `layers_of`, which a caller may keep."""
    for layer in layers:
        metadata = _own_metadata(layer)
        if metadata:
            return metadata
    return {}


def _own_metadata(layer: object) -> Metadata:
    metadata: Metadata | None = getattr(layer, ATTRIBUTE, None)
    if metadata is not None:
        return metadata

    buffer = getattr(layer, BUFFER, None)
    return {} if buffer is None else decode_buffer(buffer)


def decode_buffer(buffer: Any) -> Metadata:
    """Return the metadata whose JSON text is in an array of bytes."""
    text = bytes(int(byte) for byte in buffer.tolist())
    metadata: Metadata = json.loads(text)
    return metadata


def layers_of(model: Any) -> list[object]:
    """Return a model and the networks that it wraps, from the outside in.

    This looks through `partial`, bound methods, and modules that add no weights to the one
    network inside them. It stops at a network that has metadata.
    """
    if isinstance(model, partial):
        return layers_of(model.func)
    if isinstance(model, MethodType):
        return layers_of(model.__self__)

    is_module = hasattr(model, "named_children")
    if not is_module or hasattr(model, BUFFER) or getattr(model, ATTRIBUTE, None):
        return [model]

    children = [child for _, child in model.named_children() if _has_any(child.parameters())]
    is_wrapper = len(children) == 1 and not _has_any(model.parameters(recurse=False))
    if is_wrapper:
        return [model, *layers_of(children[0])]
    return [model]


def _has_any(weights: Iterable[object]) -> bool:
    return next(iter(weights), None) is not None


def describe_schedule(schedule: Schedule) -> str | dict[str, Any]:
    """Return the name of a built-in schedule, or a table of the values of any other."""
    for name, known in _NAMED_SCHEDULES.items():
        if schedule == known:
            return name

    scales = [schedule.scales(math.sin(angle) ** 2) for angle in _ANGLES]
    return {"name": schedule.name, "last_time": schedule.last_time, "scales": scales}


def schedule_of(metadata: Metadata) -> Schedule:
    """Return the schedule that the metadata describes. A table becomes a cubic spline."""
    stored = metadata.get("schedule", "rf")
    if isinstance(stored, str):
        return _NAMED_SCHEDULES[stored]

    from scipy.interpolate import CubicSpline  # importing flowsolve must not load SciPy

    spline = CubicSpline(_ANGLES, stored["scales"])

    def scale(column: int, t: float) -> float:
        angle = math.atan2(math.sqrt(t), math.sqrt(1 - t))
        return abs(float(spline(angle)[column]))

    alpha = partial(scale, 0)
    sigma = partial(scale, 1)
    schedule = Schedule(alpha, sigma, name=stored["name"])
    schedule.last_time = stored["last_time"]
    return schedule
