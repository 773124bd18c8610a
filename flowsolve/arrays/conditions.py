"""Per-sample conditions: keyword arguments that are sliced along with the batch.

A condition is a column, or columns nested in mappings, tuples and lists. A column is an array with
samples on its first axis, or a plain list or tuple with one entry a sample.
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


def take(conditions: Mapping[str, Any], index: Any, samples: int | None = None) -> dict[str, Any]:
    """The conditions of the samples at `index`.

    Without the number of `samples`, a list that holds arrays is read as several columns.
    """
    taken = trees.map_leaves(
        lambda column: None if column is None else column[index],
        conditions,
        is_leaf=lambda node: is_column(node, samples),
    )
    return dict(taken)


def check_lengths(conditions: Mapping[str, Any], samples: int) -> None:
    def stops_at(node: Any) -> bool:
        return is_column(node, samples) or (isinstance(node, list) and len(node) == samples)

    for name, column in trees.named_leaves(conditions, "conditions", stops_at).items():
        is_sequence = isinstance(column, list | tuple)
        shape = (len(column),) if is_sequence else tuple(getattr(column, "shape", ()))
        if column is not None and shape[:1] != (samples,):
            raise ValueError(
                f"{name} has shape {shape} but needs one entry for each of "
                f"the {samples} samples; pass what all samples share in kwargs="
            )
        if is_sequence and not is_column(column, samples):
            raise ValueError(
                f"{name} is a list of {samples} arrays of {samples} rows; stack them if each is "
                "one sample's, or pass a tuple if each has a row for every sample"
            )


def is_column(node: Any, samples: int | None = None) -> bool:
    """Whether a list or tuple has one entry a sample, as opposed to holding several columns."""
    if isinstance(node, Mapping) or hasattr(node, "_fields"):
        return False
    rows = [leaf.shape[0] for leaf in trees.leaves(node) if len(getattr(leaf, "shape", ())) > 0]
    return not rows or (len(node) == samples and any(count != samples for count in rows))
