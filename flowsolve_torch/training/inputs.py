"""What users pass as samples and conditions, checked and turned into tensors."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from flowsolve.arrays import trees
from flowsolve.arrays.conditions import check_lengths, is_column

Column = Tensor | npt.NDArray[Any]
Rows = Column | Sequence[Any]
"""One row a sample."""
Conditions = Mapping[str, Any]
"""A network's keyword arguments: `Rows`, perhaps nested in mappings, tuples and lists."""
Columns = dict[str, Any]
"""A `Column` as "data" and perhaps as "noise", and as "condition.NAME" one or a nest of them."""
Folder = str | os.PathLike[str] | None
_CONDITION = "condition."
_LARGEST_RMS, _SMALLEST_RMS = 16, 0.01


def check_names(options: Mapping[str, object], known: set[str]) -> None:
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"unknown option {unknown[0]!r}; choose from {', '.join(sorted(known))}")


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """Of a module, its `forward`'s. Builtins and TorchScript, with no signature, take anything."""
    try:
        target = function.forward if isinstance(function, nn.Module) else function
        return inspect.signature(target).parameters
    except ValueError:
        return inspect.signature(lambda x, t, **conditions: None).parameters


def to_tensor(values: Rows) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    values = np.asarray(values)
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))


def checked_rows(name: str, values: Any) -> Column:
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
    rows: Column = values
    return rows


def make_columns(conditions: Conditions | None, **samples: Rows) -> Columns:
    """Check what a user passed. A list with an entry for each sample becomes one array."""
    if not isinstance(conditions, Mapping | None):
        raise TypeError('conditions must name the network\'s arguments, as in {"label": labels}')
    conditions = trees.map_leaves(_arrayed, conditions or {})
    columns: Columns = {name: checked_rows(name, values) for name, values in samples.items()}
    count = next(map(len, columns.values()), None)
    columns |= _checked(conditions, count)
    _check_one_length(columns)
    if conditions and count:
        check_lengths(conditions, count)  # refuses a list that could be read either way
    return columns


def _arrayed(leaf: object) -> object:
    """For sequences other than lists and tuples, such as a Hugging Face dataset's columns."""
    return np.asarray(leaf) if isinstance(leaf, Sequence) else leaf


def _checked(conditions: Conditions, count: int | None) -> Columns:
    return {
        name: trees.map_named(
            lambda place, rows: None if rows is None else checked_rows(place, rows),
            nest,
            name=name,
            is_leaf=lambda node: bool(node) and is_column(node, count),
        )
        for name, nest in as_columns(conditions).items()
    }


def _check_one_length(columns: Columns) -> None:
    lengths = {name: len(values) for name, values in flattened(columns).items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"each sample needs one row of every array, but the lengths are {lengths}")


def as_columns(conditions: Conditions, **samples: Column) -> Columns:
    return samples | {_CONDITION + name: nest for name, nest in conditions.items()}


def flattened(columns: Columns) -> dict[str, Column]:
    """Every array by its place, as in "condition.text['mask']"."""
    return {
        place: values
        for name, nest in columns.items()
        for place, values in trees.named_leaves(nest, name).items()
        if values is not None
    }


def conditions_in(columns: Columns) -> dict[str, Any]:
    names = [name for name in columns if name.startswith(_CONDITION)]
    return {name.removeprefix(_CONDITION): columns[name] for name in names}


def collated_columns(conditions: Conditions, **samples: Rows) -> Columns:
    """`make_columns` for a DataLoader's batch, in which every list holds several columns."""
    columns = make_columns(None, **samples) | _checked(conditions, None)
    _check_one_length(columns)
    return columns


def placed(columns: Columns, device: torch.device, dtype: torch.dtype) -> Columns:
    """Tensors as a network wants them. Only integer conditions keep their own dtype."""

    def place(name: str, values: Column | None) -> Tensor | None:
        if values is None:
            return None
        tensor = to_tensor(values)
        keeps_dtype = name.startswith(_CONDITION) and not tensor.is_floating_point()
        return tensor.to(device, None if keeps_dtype else dtype)

    return {name: trees.map_named(place, nest, name=name) for name, nest in columns.items()}


def working_dtype(net: nn.Module | None) -> torch.dtype:
    is_double = net is not None and any(p.dtype == torch.float64 for p in net.parameters())
    return torch.float64 if is_double else torch.float32


def check_unit_scale(batch: Columns) -> None:
    """Far from the noise's scale, the flow turns within a sliver of t, which training misses."""
    for name, called in {"data": "the data", "noise": "the source"}.items():
        if name in batch:
            size = float(batch[name].square().mean(dim=0).max().sqrt())
            if _LARGEST_RMS < size < torch.inf or (name == "data" and 0 < size < _SMALLEST_RMS):
                raise ValueError(
                    f"{called} is not scaled: its largest coordinate has an RMS of {size:.3g}, so "
                    "samples would get the wrong spread. Scale it to about [-1, 1] or unit "
                    "variance, as in images / 127.5 - 1; or, if the network allows for the scale "
                    "itself, pass check_scale=False"
                )
