"""The backend for JAX arrays, whether they are traced or not.

This module does not import JAX, which is an optional dependency.
"""

import operator
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from flowsolve.arrays.backend import Backend, Operands, Terms
from flowsolve.arrays.host import untraced
from flowsolve.arrays.operators import Matrix, Sparse, Weight
from flowsolve.arrays.types import Array, Model, State, Time


class JaxBackend(Backend):
    """The backend for one JAX array."""

    library = "jax"
    key = None  # a constant that is made under `jit` must not outlive the trace

    def __init__(self, x: State) -> None:
        xp = _jax().numpy
        is_floating = xp.issubdtype(x.dtype, xp.inexact)
        super().__init__(x, xp, x.dtype if is_floating else xp.result_type(float))

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
        # JAX arrays are immutable, so the model needs no copy.
        return model(self.downcast(x) if self.is_low_precision else x, t, **kwargs)

    def accept(self, output: State, source: str = "model") -> State:
        if (
            isinstance(output, self.xp.ndarray)
            and output.dtype == self.working_dtype
            and output.shape == self.shape
        ):
            return output
        return super().accept(output, source)

    def sparse(self, matrix: Any) -> Any:
        coo = super().sparse(matrix).tocoo()
        return _CooMatrix(
            rows=self.xp.asarray(coo.row),
            columns=self.xp.asarray(coo.col),
            entries=self.xp.asarray(coo.data),
        )

    def apply(self, weight: Weight, x: State) -> State:
        if type(weight) is Matrix:
            # On a GPU or TPU, a float32 product keeps fewer bits by default.
            return self.xp.matmul(x, weight.values.T, precision="highest")
        if type(weight) is Sparse:
            return _jitted(_sparse_product)(weight.values, x)
        return weight * x

    def combine(self, terms: Terms, values: Operands) -> State:
        if any(type(weight) is Matrix for _, weight in terms):
            return super().combine(terms, values)

        # Jitted, the sum takes one dispatch and one pass over memory for any number of terms.
        weights = [weight for _, weight in terms]
        arrays = [values[index] for index, _ in terms]
        return _jitted(_weighted_sum)(weights, arrays)

    def generator(self, rng: Any) -> Any:
        if isinstance(rng, int):
            return _KeyStream(_jax().random.key(rng))
        if not isinstance(rng, self.xp.ndarray):
            raise TypeError(f"a JAX state needs rng=, as a seed or a key, not {rng!r}")
        return _KeyStream(rng)

    def fold_in(self, rng: Any, salt: int) -> Any:
        if not isinstance(rng, self.xp.ndarray):
            return rng  # `generator` raises the error for it
        return _jax().random.fold_in(rng, salt)

    def normal(self, generator: Any, shape: tuple[int, ...]) -> Array:
        return _jax().random.normal(generator.next_key(), shape, self.working_dtype)

    def planning(self) -> AbstractContextManager[object]:
        return untraced()

    def detach(self, x: Array) -> Array:
        return _jax().lax.stop_gradient(x)

    def has_values(self, x: State) -> bool:
        # Under `grad` alone, detaching a tracer leaves a concrete array.
        return not isinstance(self.detach(x), _jax().core.Tracer)

    def is_finite(self, x: State) -> bool:
        finite = self.xp.isfinite(x).all()
        return isinstance(finite, _jax().core.Tracer) or bool(finite)


def is_jitting() -> bool:
    """Return whether JAX is tracing for compilation, where even a sum of constants is traced."""
    return isinstance(_jax().lax.add(0, 0), _jax().core.Tracer)


@dataclass
class _KeyStream:
    """A sequence of independent keys that are derived from one."""

    key: Array
    count: int = 0

    def next_key(self) -> Array:
        key = _jax().random.fold_in(self.key, self.count)
        self.count += 1
        return key


class _CooMatrix(NamedTuple):
    """A square sparse matrix, as the row, the column and the value of each entry."""

    rows: Array
    columns: Array
    entries: Array


def _sparse_product(matrix: _CooMatrix, x: Array) -> Array:
    """Return the matrix applied to the last axis of x.

    JAX's own sparse product ignores `precision=`. Elementwise products need no such setting.
    """
    vectors = x.reshape(-1, x.shape[-1]).T
    terms = matrix.entries[:, None] * vectors[matrix.columns]
    products = _jax().ops.segment_sum(terms, matrix.rows, num_segments=len(vectors))
    return products.T.reshape(x.shape)


def _weighted_sum(weights: list[Weight], arrays: list[Array]) -> Array:
    return sum(map(operator.mul, weights, arrays))


@cache
def _jitted(function: Callable[..., Array]) -> Any:
    return _jax().jit(function)


def _jax() -> Any:
    """Return the JAX module, which whoever passed a JAX array has imported."""
    return sys.modules["jax"]
