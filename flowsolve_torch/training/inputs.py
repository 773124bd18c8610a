"""The samples and conditions that users pass, checked and held as named columns."""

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
"""An array with one row for each sample."""
Rows = Column | Sequence[Any]
"""What a user may pass for a `Column`."""
Conditions = Mapping[str, Any]
"""A network's keyword arguments: `Rows`, perhaps nested in mappings, tuples and lists."""
Columns = dict[str, Any]
"""A batch or a whole table. It has the columns "data", perhaps "noise" and "path", and each
condition as "condition.NAME", which is a column or a nest of them."""
Folder = str | os.PathLike[str] | None

_CONDITION = "condition."

# The range of root mean squares that `check_unit_scale` accepts.
_SMALLEST_RMS = 0.01
_LARGEST_RMS = 16


def check_option_names(options: Mapping[str, object], typed_dict: Any) -> None:
    """Raise for a keyword argument that is not a key of the `TypedDict` that describes them."""
    known = typed_dict.__optional_keys__
    unknown = options.keys() - known
    if unknown:
        raise TypeError(f"unknown option {min(unknown)!r}; choose from {', '.join(sorted(known))}")


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a function, or of a module's `forward`."""
    if isinstance(function, nn.Module):
        function = function.forward
    try:
        return inspect.signature(function).parameters
    except ValueError:  # builtins and TorchScript have no signature, and may take anything
        return inspect.signature(lambda x, t, **conditions: None).parameters


def output_of(returned: object, x: Tensor) -> Tensor:
    """Return the tensor that a network predicted, which must have the shape of its input x."""
    output = getattr(returned, "sample", returned)  # as diffusers' models return it
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"the network must return x's shape {tuple(x.shape)}, not {found}")
    return output


def to_tensor(values: Rows) -> Tensor:
    """Return a tensor without a graph. An array of any byte order or layout is copied."""
    if isinstance(values, Tensor):
        return values.detach()
    values = np.asarray(values)
    return torch.from_numpy(values.astype(values.dtype.newbyteorder("="), order="C"))


def checked_rows(name: str, values: Any) -> Column:
    """Return a tensor or array of real numbers with at least one row. A memory map stays one."""
    if isinstance(values, Dataset | DataLoader):  # NumPy would read an item (x,) as one more axis
        raise TypeError(f"{name} cannot be a {type(values).__name__}; pass one tensor or array")

    rows: Column
    if isinstance(values, Tensor):
        rows = values
        is_real = not values.is_complex()
    else:
        try:
            rows = np.asanyarray(values)
        except ValueError:
            raise ValueError(
                f"the rows of {name} differ in shape; pass one tensor or array, and any labels as "
                'conditions={"label": labels}'
            ) from None
        is_real = rows.dtype.kind in "biuf"  # boolean, integer, unsigned or float

    if not is_real:
        raise TypeError(f"{name} must be a tensor or array of real numbers, not {rows.dtype}")
    if rows.ndim == 0 or 0 in rows.shape:
        raise ValueError(f"{name} needs one row a sample, but has the shape {tuple(rows.shape)}")
    return rows


def make_columns(conditions: Conditions | None, **samples: Rows) -> Columns:
    """Check what a user passed. A list with an entry for each sample becomes one array."""
    if not isinstance(conditions, Mapping | None):
        raise TypeError('conditions must name the network\'s arguments, as in {"label": labels}')
    conditions = trees.map_leaves(_sequence_to_array, conditions or {})

    columns: Columns = {name: checked_rows(name, values) for name, values in samples.items()}
    count = next((len(column) for column in columns.values()), None)
    columns |= _condition_columns(conditions, count)

    _check_equal_lengths(columns)
    if conditions and count:
        check_lengths(conditions, count)  # raises for a list that may be a column or a nest
    return columns


def checked_kwargs(kwargs: Conditions | None) -> Conditions:
    """Return the keyword arguments that are the same in every call, which may be none."""
    if not isinstance(kwargs, Mapping | None):
        raise TypeError('kwargs must name the network\'s arguments, as in {"img_ids": ids}')
    return kwargs or {}


def collated_columns(conditions: Conditions, **samples: Rows) -> Columns:
    """Check a DataLoader's batch, in which a list is always a nest of several columns."""
    columns = make_columns(None, **samples) | _condition_columns(conditions, None)
    _check_equal_lengths(columns)
    return columns


def _sequence_to_array(leaf: object) -> object:
    """Convert a sequence that is no list or tuple, such as a Hugging Face dataset's column."""
    return np.asarray(leaf) if isinstance(leaf, Sequence) else leaf


def _condition_columns(conditions: Conditions, count: int | None) -> Columns:
    """Return the conditions as checked columns, for `count` samples if that is known."""

    def check(place: str, rows: object) -> Column | None:
        return None if rows is None else checked_rows(place, rows)

    def is_leaf(node: Any) -> bool:
        return bool(node) and is_column(node, count)

    return {
        name: trees.map_named(check, nest, name=name, is_leaf=is_leaf)
        for name, nest in as_columns(conditions).items()
    }


def _check_equal_lengths(columns: Columns) -> None:
    lengths = {name: len(values) for name, values in flatten_columns(columns).items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"each sample needs one row of every array, but the lengths are {lengths}")


def as_columns(conditions: Conditions, **samples: Column) -> Columns:
    """Join samples and conditions, without checking them."""
    return samples | {_CONDITION + name: nest for name, nest in conditions.items()}


def conditions_in(columns: Columns) -> dict[str, Any]:
    """Return the conditions among the columns, as the network's keyword arguments."""
    return {
        name.removeprefix(_CONDITION): nest
        for name, nest in columns.items()
        if name.startswith(_CONDITION)
    }


def flatten_columns(columns: Columns) -> dict[str, Column]:
    """Return every array by its path, as in "condition.text['mask']"."""
    return {
        path: values
        for name, nest in columns.items()
        for path, values in trees.named_leaves(nest, name).items()
        if values is not None
    }


def to_device(columns: Columns, device: torch.device, dtype: torch.dtype) -> Columns:
    """Return the columns as tensors on a device. All but integer conditions get `dtype`."""

    def convert(name: str, values: Column | None) -> Tensor | None:
        if values is None:
            return None
        tensor = to_tensor(values)
        keeps_dtype = name.startswith(_CONDITION) and not tensor.is_floating_point()
        return tensor.to(device, None if keeps_dtype else dtype)

    return {name: trees.map_named(convert, nest, name=name) for name, nest in columns.items()}


def working_dtype(net: nn.Module | None) -> torch.dtype:
    """Return float64 for a network with such weights, and float32 for any other model."""
    is_double = net is not None and any(p.dtype == torch.float64 for p in net.parameters())
    return torch.float64 if is_double else torch.float32


def check_unit_scale(batch: Columns) -> None:
    """Raise if a batch's data or noise is far from unit scale.

    The flow then changes within a tiny range of t, which training rarely draws.
    """
    for name, description in {"data": "the data", "noise": "the source"}.items():
        if name not in batch:
            continue

        rms = float(batch[name].square().mean(dim=0).max().sqrt())
        is_too_large = _LARGEST_RMS < rms < torch.inf  # the loop reports infinity itself
        is_too_small = name == "data" and 0 < rms < _SMALLEST_RMS
        if is_too_large or is_too_small:
            raise ValueError(
                f"{description} is not scaled: its largest coordinate has an RMS of {rms:.3g}, so "
                "samples would get the wrong spread. Scale it to about [-1, 1] or unit "
                "variance, as in images / 127.5 - 1; or, if the network allows for the scale "
                "itself, pass check_scale=False"
            )
