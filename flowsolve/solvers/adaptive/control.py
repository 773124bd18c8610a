"""The operations on control values: a step's position, size, order and error.

A control value is a Python number if all samples share their steps, a NumPy array with an entry for
each sample under `per_sample`, and a traced scalar under a JAX transform. A method writes its
decisions with these operations, and so runs in all three cases.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.backend import Backend
from flowsolve.arrays.types import Array

Value: TypeAlias = Any
"""A control value."""

Result = TypeVar("Result")


class Control:
    """The operations on Python numbers. An array operation would cost ten times as much."""

    eps: float = sys.float_info.epsilon
    """The relative precision of a position."""
    power: Any = pow
    any: Any = bool

    def minimum(self, a: Value, b: Value) -> Value:
        """Return the smaller of two values. Python's own `min` takes twice as long."""
        return b if b < a else a

    def maximum(self, a: Value, b: Value) -> Value:
        """Return the larger of two values."""
        return b if b > a else a

    def clip(self, value: Value, low: Value, high: Value) -> Value:
        """Return the value, or the bound that it lies beyond."""
        if value < low:
            return low
        return high if value > high else value

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        """Return one of two values."""
        return if_true if condition else if_false

    def branch(
        self,
        condition: Value,
        if_true: Callable[..., Result],
        if_false: Callable[..., Result],
        *arguments: Any,
    ) -> Result:
        """Return the result of one of two functions. Both may be called."""
        return if_true(*arguments) if condition else if_false(*arguments)

    def length(self, count: Value, limit: int) -> int:
        """Return the length of a list that has room for `count` entries, at most `limit`."""
        return count  # type: ignore[no-any-return]

    def first(self, weights: list[Value], count: Value) -> list[Value]:
        """Return the first `count` weights. The others are dropped or set to zero."""
        return weights[:count]

    def pick(self, values: Sequence[Value], index: Value) -> Value:
        """Return `values[index]`. The values are control values, or blocks of a state."""
        return values[index]

    def multipliers(self, weights: list[Value]) -> list[Value]:
        """Return control values in a form that can multiply the blocks of a state."""
        return weights

    def apply(self, function: Callable[..., Any], results: int, *arguments: Value) -> Any:
        """Call a function of Python floats, which returns a tuple of `results` floats."""
        return function(*arguments)


class ArrayControl(Control):
    """The operations on arrays. Lists have a fixed length, and a branch computes both sides."""

    def branch(
        self,
        condition: Value,
        if_true: Callable[..., Result],
        if_false: Callable[..., Result],
        *arguments: Any,
    ) -> Result:
        selected: Result = self.select(condition, if_true(*arguments), if_false(*arguments))
        return selected

    def clip(self, value: Value, low: Value, high: Value) -> Value:
        return self.minimum(self.maximum(value, low), high)

    def select(self, condition: Value, if_true: Any, if_false: Any) -> Any:
        """Apply `where` to each pair of arrays in two records or lists."""
        if if_true is if_false:
            return if_true
        if not isinstance(if_true, (list, tuple)):
            return self.where(condition, if_true, if_false)

        entries = [self.select(condition, *pair) for pair in zip(if_true, if_false, strict=True)]
        return entries if isinstance(if_true, list) else type(if_true)(*entries)

    def length(self, count: Value, limit: int) -> int:
        return limit

    def first(self, weights: list[Value], count: Value) -> list[Value]:
        return [self.where(j < count, weight, 0.0) for j, weight in enumerate(weights)]


class SampleControl(ArrayControl):
    """The operations on NumPy arrays with an entry for each sample.

    The samples are on the last axis of each block, so these arrays broadcast against it.

    Args:
        samples: The number of samples.
        backend: The state's backend, if the blocks are torch tensors and not NumPy arrays.
    """

    minimum: Any = np.minimum
    maximum: Any = np.maximum
    power = np.float_power  # unlike `np.power`, it rounds as Python does
    any = staticmethod(np.count_nonzero)

    def __init__(self, samples: int, backend: Backend | None = None) -> None:
        self._samples = np.arange(samples)
        self._backend = backend.leaves[0] if backend else None

    def where(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if self._backend and _is_tensor(if_true):
            torch = self._backend.xp
            return torch.where(self._backend.cast(condition, torch.bool), if_true, if_false)
        return np.where(condition, if_true, if_false)

    def branch(
        self,
        condition: Value,
        if_true: Callable[..., Result],
        if_false: Callable[..., Result],
        *arguments: Any,
    ) -> Result:
        if np.all(condition):
            return if_true(*arguments)
        return super().branch(condition, if_true, if_false, *arguments)

    def pick(self, values: Sequence[Value], index: Value) -> Value:
        if isinstance(values[-1], float):
            return np.array(values)[index]

        # Only a few orders are in use at any time.
        lowest, highest = int(np.min(index)), int(np.max(index))
        picked = values[lowest]
        for j in range(lowest + 1, highest + 1):
            picked = self.where(index == j, values[j], picked)
        return picked

    def multipliers(self, weights: list[Value]) -> list[Value]:
        if self._backend is None:
            return weights
        # A finished sample's weights are NaN, which would spread through a gradient.
        matrix = np.nan_to_num(np.broadcast_arrays(self._samples, *weights)[1:])
        torch = self._backend.xp
        dtype = torch.float64 if self._backend.is_double else torch.float32
        return list(self._backend.cast(matrix, dtype))

    def apply(self, function: Callable[..., Any], results: int, *arguments: Value) -> Any:
        return apply_to_each(function, results, *arguments)

    def stack(self, records: Sequence[Any]) -> Any:
        """Return a record whose arrays hold those of all the records, along a new first axis."""

        def stack(*arrays: Array) -> Array:
            if self._backend and _is_tensor(arrays[0]):
                return self._backend.xp.stack(arrays)
            return np.stack(np.broadcast_arrays(self._samples, *arrays)[1:])

        return trees.map_leaves(stack, *records)

    def gather(self, stacked: Any, index: Array) -> Any:
        """Return a record in which sample i has its values from `records[index[i]]`."""

        def gather(array: Array) -> Array:
            return array[index, ..., self._samples].swapaxes(0, -1)

        return trees.map_leaves(gather, stacked)


NUMBERS = Control()


def apply_to_each(function: Callable[..., Any], results: int, *arguments: Array) -> list[Array]:
    """Call a function of floats on each entry of the arguments, and return one array a result."""
    arrays = np.broadcast_arrays(*arguments)
    rows = [function(*row) for row in zip(*[a.ravel().tolist() for a in arrays], strict=True)]
    return list(np.array(rows, float).T.reshape(results, *arrays[0].shape))


def _is_tensor(value: Value) -> bool:
    return hasattr(value, "requires_grad")
