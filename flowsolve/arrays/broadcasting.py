"""Values that differ between the samples or the tokens of a state.

They are NumPy arrays whose axes are the state's leading ones, such as (samples,) or
(samples, tokens). Array libraries broadcast from the last axis, so axes of length 1 are appended.
"""

from collections.abc import Callable, Sequence

import numpy as np

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.operators import Weight
from flowsolve.arrays.types import Array, State, Time


def check_leading_axes(name: str, shape: tuple[int, ...], backend: Backend) -> None:
    """Raise unless values of this shape fit the state. Any axis but the first may have length 1."""
    for leaf in backend.leaves:
        fits = len(shape) <= len(leaf.shape) and shape[0] == leaf.shape[0]
        pairs = zip(shape[1:], leaf.shape[1:], strict=False)
        if not fits or any(length not in (1, full) for length, full in pairs):
            raise ValueError(
                f"{name} has the shape {shape}, which is not how the state's shape {leaf.shape} "
                "begins; give one time for each sample, or for each sample and token"
            )


def spread_each(backend: Backend, rows: Array, *, is_mask: bool = False) -> list[Weight]:
    """Return each row as a weight or a mask that broadcasts against the state, on its device."""
    per_leaf = []
    for leaf in backend.leaves:
        padding = (1,) * (len(leaf.shape) + 1 - rows.ndim)
        on_device = leaf.cast(rows.reshape(rows.shape + padding), leaf.working_dtype)
        per_leaf.append(list(on_device != 0 if is_mask else on_device))
    return [backend.join(arrays) for arrays in zip(*per_leaf, strict=True)]


def spread(backend: Backend, values: Array, *, is_mask: bool = False) -> Weight:
    """Return the values as a weight or a mask that broadcasts against the state, on its device."""
    return spread_each(backend, values[None], is_mask=is_mask)[0]


def zero_outside(backend: Backend, mask: Weight, x: State) -> State:
    """Return x where a mask from `spread` holds, and 0 elsewhere, even if x is NaN there."""
    pairs = zip(backend.split(mask), backend.split(x), strict=True)
    return backend.join([backend.xp.where(kept, array, 0) for kept, array in pairs])


def map_times(function: Callable[[float], object], times: Array) -> Array:
    """Return the function's value at each of the times. It is called once for each distinct one."""
    distinct, places = np.unique(times, return_inverse=True)
    return np.array([function(t) for t in distinct.tolist()])[places.reshape(times.shape)]


def combine_at(
    backend: Backend,
    weights_at: Callable[[float], Sequence[float]],
    t: Time,
    operands: Sequence[State],
) -> State:
    """Return the sum of the operands times `weights_at(t)`, for one time or an array of times."""
    if not isinstance(t, np.ndarray):
        return backend.combine(tuple(enumerate(weights_at(t))), operands)
    weights = np.moveaxis(map_times(weights_at, t), -1, 0)
    return backend.combine(tuple(enumerate(spread_each(backend, weights))), operands)
