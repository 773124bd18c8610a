"""Per-sample conditions: keyword arguments of the model that are sliced along with the batch.

A condition is a column, or columns nested in mappings, tuples and lists. A column is an array with
the samples on its first axis, or a plain list or tuple with one entry for each sample.
"""

from collections.abc import Mapping
from typing import Any

from flowsolve.arrays import trees


def shape_of(value: Any) -> tuple[int, ...]:
    """Return an array's shape, `(len(value),)` for a list or tuple, and `()` for anything else."""
    if isinstance(value, (list, tuple)):
        return (len(value),)
    return tuple(getattr(value, "shape", ()))


def is_per_sample(value: Any, samples: int) -> bool:
    """Return whether an array, list or tuple has one entry for each sample on its first axis."""
    return shape_of(value)[:1] == (samples,)


def is_column(node: Any, samples: int | None = None) -> bool:
    """Return whether a list or tuple is one column, and not a container of several.

    It is one if it holds no arrays, such as a list of prompts. It is also one if it has an entry
    for each sample and its arrays cannot all be columns, such as embeddings of different lengths.
    """
    is_namedtuple = hasattr(node, "_fields")
    if isinstance(node, Mapping) or is_namedtuple:
        return False

    arrays = [leaf for leaf in trees.leaves(node) if len(getattr(leaf, "shape", ())) > 0]
    if not arrays:
        return True
    return len(node) == samples and not all(is_per_sample(array, len(node)) for array in arrays)


def take(conditions: Mapping[str, Any], index: Any, samples: int | None = None) -> dict[str, Any]:
    """Return the conditions of the samples at `index`.

    If the number of `samples` is not given, a list that holds arrays counts as several columns.
    """
    taken = trees.map_leaves(
        lambda column: None if column is None else column[index],
        conditions,
        is_leaf=lambda node: is_column(node, samples),
    )
    return dict(taken)


def check_lengths(conditions: Mapping[str, Any], samples: int) -> None:
    """Raise unless every column has one entry for each sample, and can be read only one way."""

    def may_be_column(node: Any) -> bool:
        return is_column(node, samples) or (isinstance(node, list) and len(node) == samples)

    for name, column in trees.named_leaves(conditions, "conditions", may_be_column).items():
        if column is not None and not is_per_sample(column, samples):
            raise ValueError(
                f"{name} has shape {shape_of(column)} but needs one entry for each of "
                f"the {samples} samples; pass what all samples share in kwargs="
            )
        if isinstance(column, list | tuple) and not is_column(column, samples):
            raise ValueError(
                f"{name} is a list of {samples} arrays of {samples} rows; stack them if each is "
                "one sample's, or pass a tuple if each has a row for every sample"
            )
