"""What users pass as samples, conditions and sources, checked and turned into tensors."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.utils.data import DataLoader, Dataset, default_collate

from flowsolve.checks import whole_number
from flowsolve_torch.training.randomness import seeded

Columns = dict[str, Any]
"""Arrays with one row a sample: "data", perhaps "noise", and "condition.NAME" for each of those."""
Source = Callable[[int], Tensor]
Folder = str | os.PathLike[str] | None
_CONDITION = "condition."


def check_names(options: Mapping[str, Any], known: set[str]) -> None:
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"unknown option {unknown[0]!r}; choose from {', '.join(sorted(known))}")


def to_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    values = np.asarray(values)
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))


def checked_rows(name: str, values: Any) -> Any:
    """A tensor or array of real numbers with at least one row. A memory map stays one."""
    if isinstance(values, Tensor):
        is_real = not values.is_complex()
    elif isinstance(values, Dataset | DataLoader):  # NumPy would read (x,) as one more axis
        raise TypeError(f"{name} cannot be a {type(values).__name__}; pass one tensor or array")
    else:
        try:
            values = np.asanyarray(values)
        except ValueError:
            raise ValueError(
                f"the rows of {name} differ in shape; pass one tensor or array, and any labels as "
                'conditions={"label": labels}'
            ) from None
        is_real = values.dtype.kind in "biuf"
    if not is_real:
        raise TypeError(f"{name} must be a tensor or array of real numbers, not {values.dtype}")
    if values.ndim == 0 or 0 in values.shape:
        raise ValueError(f"{name} needs one row a sample, but has the shape {tuple(values.shape)}")
    return values


def make_columns(conditions: Mapping[str, Any] | None, **samples: Any) -> Columns:
    if not isinstance(conditions, Mapping | None):
        raise TypeError('conditions must name the network\'s arguments, as in {"label": labels}')
    named = samples | {_CONDITION + name: values for name, values in (conditions or {}).items()}
    columns = {name: checked_rows(name, values) for name, values in named.items()}
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"each sample needs one row of every array, but the lengths are {lengths}")
    return columns


def conditions_in(columns: Columns) -> dict[str, Any]:
    names = [name for name in columns if name.startswith(_CONDITION)]
    return {name.removeprefix(_CONDITION): columns[name] for name in names}


def batch_columns(batch: Any) -> Columns:
    """Read a DataLoader's batch: x, (x,), (x, label) or (x, conditions)."""
    match batch:
        case Tensor() as data:
            return make_columns(None, data=data)
        case [Tensor() as data]:
            return make_columns(None, data=data)
        case [Tensor() as data, Mapping() as conditions]:
            return make_columns(conditions, data=data)
        case [Tensor() as data, label]:
            return make_columns({"label": label}, data=data)
    raise TypeError(
        "a dataset's items must be x, (x, label) or (x, {name: condition}), but a batch of them "
        f"is {batch!r:.80}"
    )


def placed(columns: Columns, device: torch.device, dtype: torch.dtype) -> Columns:
    """Tensors as a network wants them. Only integer conditions keep their own dtype."""
    tensors = {name: to_tensor(values) for name, values in columns.items()}
    return {
        name: tensor.to(device)
        if name.startswith(_CONDITION) and not tensor.is_floating_point()
        else tensor.to(device, dtype)
        for name, tensor in tensors.items()
    }


def working_dtype(net: nn.Module | None) -> torch.dtype:
    is_double = net is not None and any(p.dtype == torch.float64 for p in net.parameters())
    return torch.float64 if is_double else torch.float32


def resolve_source(source: Any, shape: Sequence[int] | None) -> tuple[Source, tuple[int, ...]]:
    """A function from a count to that many starting points, and their shape."""
    if shape is not None:
        if not isinstance(shape, Sequence):
            raise TypeError(f"shape must be one sample's, as in shape=(64,), not {shape!r}")
        shape = tuple(whole_number("each entry of shape", size) for size in shape)
    if source is None:
        if shape is None:
            raise ValueError("say what one sample looks like with shape=, as in shape=(64,)")
        return lambda count: torch.randn(count, *shape), shape
    draw = _sampler(source)
    with seeded(0):
        drawn = tuple(draw(2).shape)
    if drawn != (2, *(drawn[1:] if shape is None else shape)):
        raise ValueError(
            f"asked for 2 samples, source= gave the shape {drawn}; it must give one row a sample, "
            f"with the data's shape {shape or ''}"
        )
    return draw, drawn[1:]


def _sampler(source: Any) -> Source:
    if isinstance(source, Distribution):
        return lambda count: source.sample((count,))
    if callable(source):
        return lambda count: to_tensor(source(count))
    rows: Any = source if isinstance(source, Dataset) else checked_rows("source", source)

    def draw(count: int) -> Tensor:
        chosen = torch.randint(len(rows), (count,)).numpy()
        if isinstance(source, Dataset):
            return to_tensor(batch_columns(default_collate([rows[int(i)] for i in chosen]))["data"])
        return to_tensor(rows[chosen])

    return draw
