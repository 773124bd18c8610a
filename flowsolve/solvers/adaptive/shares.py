"""Each sample's share of a batch: of its state, its span, its atol and the model's kwargs."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Array, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.conditions import is_column
from flowsolve.arrays.host import to_host


class States:
    """Splits a batch into batches of one, which are NumPy copies if `on_host`, and joins them."""

    def __init__(self, backend: Backend, on_host: bool) -> None:
        self._backend, self._is_nested = backend, backend.is_nested
        self.on_host = on_host and backend.library != "numpy"

    def split(self, x: State, backend: Backend) -> list[State]:
        """`backend` is that of x, which may hold only some of the samples."""
        arrays = backend.split(x)
        if self.on_host:
            arrays = list(map(_as_numpy, arrays, backend.leaves))
        if not self._is_nested:
            return list(arrays[0][:, None])
        samples = zip(*[list(array[:, None]) for array in arrays], strict=True)
        return [backend.whole(backend.join(sample)) for sample in samples]

    def join(self, states: Sequence[State]) -> State:
        backend = self._backend
        concatenate = np.concatenate if self.on_host else backend.xp.concatenate
        if not self._is_nested:
            return backend.cast(concatenate(states), backend.working)
        columns = zip(backend.leaves, zip(*map(backend.split, states), strict=True), strict=True)
        return backend.join([leaf.cast(concatenate(each), leaf.working) for leaf, each in columns])


def _as_numpy(array: Array, leaf: Backend) -> Array:
    host = to_host(array)
    return host if leaf.is_double else host.astype(np.complex64 if leaf.is_complex else np.float32)


class Kwargs:
    """Of the arguments that `per_sample` names, all as long as the batch have a row a sample."""

    def __init__(self, kwargs: Mapping[str, Any], chosen: Any, count: int) -> None:
        names = list(kwargs) if chosen is True else [chosen] if isinstance(chosen, str) else chosen
        if unknown := [name for name in names if name not in kwargs]:
            raise ValueError(f"per_sample names {unknown[0]!r}, which is not in kwargs")
        self._kwargs, self._is_column = kwargs, partial(is_column, samples=count)
        self._places = {
            place
            for name in names
            for place, value in trees.named_leaves(kwargs[name], name, self._is_column).items()
            if _shape(value)[:1] == (count,)
        }

    def of(self, samples: list[int]) -> dict[str, Any]:
        def take(place: str, value: Any) -> Any:
            if place not in self._places:
                return value
            if isinstance(value, list | tuple):
                return type(value)(value[i] for i in samples)
            return value[np.array(samples)]

        return {
            name: trees.map_named(take, value, name=name, is_leaf=self._is_column)
            for name, value in self._kwargs.items()
        }


def atol_of(index: int, atols: Sequence[Array], backend: Backend) -> State:
    """From the atol of each of the batch's arrays."""
    shares = [
        np.broadcast_to(atol, leaf.shape)[index : index + 1] if np.ndim(atol) else atol
        for atol, leaf in zip(atols, backend.leaves, strict=True)
    ]
    return backend.whole(backend.join(shares))


def spans_of(span: Any, count: int) -> list[Any]:
    """Each end is a number, or has one entry a sample."""
    if span is None:
        return [span] * count
    if _shape(span)[:1] != (2,):
        raise ValueError("span must be a pair (start, end), each a number or one for each sample")
    ends = []
    for end in span:
        if (shape := _shape(end)) not in ((), (count,)):
            raise ValueError(f"an end of span has shape {shape}; give one time, or {count}")
        ends.append(list(end) if shape else [end] * count)
    return list(zip(*ends, strict=True))


def _shape(value: Any) -> tuple[int, ...]:
    return (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))
