"""JAX arrays, traced or not."""

import operator
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple

from flowsolve.arrays.aliases import Array, Model, State, Time
from flowsolve.arrays.backends import Backend, Operands, Terms
from flowsolve.arrays.host import untraced
from flowsolve.arrays.operators import Matrix, Sparse, Weight


class JaxBackend(Backend):
    library = "jax"

    def __init__(self, x: State) -> None:
        jax = sys.modules["jax"]
        xp, self._tracer = jax.numpy, jax.core.Tracer
        self._adopt(x, xp, x.dtype if xp.issubdtype(x.dtype, xp.inexact) else xp.result_type(float))
        self.key = None  # a constant made under jit must not outlive the trace

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
        return model(self.narrow(x) if self.is_narrow else x, t, **kwargs)

    def planning(self) -> AbstractContextManager[object]:
        return untraced()

    def detach(self, x: Array) -> Array:
        return sys.modules["jax"].lax.stop_gradient(x)

    def has_values(self, x: State) -> bool:
        return not isinstance(self.detach(x), self._tracer)

    def sparse(self, matrix: State) -> State:
        coo = super().sparse(matrix).tocoo()
        return _Coo(self.xp.asarray(coo.row), self.xp.asarray(coo.col), self.xp.asarray(coo.data))

    def apply(self, weight: Weight, x: State) -> State:
        if type(weight) is Matrix:
            return self.xp.matmul(x, weight.values.T, precision="highest")
        if type(weight) is Sparse:
            return _sparse_product()(weight.values, x)
        return weight * x

    def accept(self, output: State, source: str = "model") -> State:
        same = isinstance(output, self.xp.ndarray) and output.dtype == self.working
        return output if same and output.shape == self.shape else super().accept(output, source)

    def combine(self, terms: Terms, values: Operands) -> State:
        if any(type(weight) is Matrix for _, weight in terms):
            return super().combine(terms, values)
        return _jax_sum()([weight for _, weight in terms], [values[index] for index, _ in terms])

    def generator(self, rng: Any) -> Any:
        """A stream of keys."""
        if not isinstance(rng, int | self.xp.ndarray):
            raise TypeError(f"a JAX state needs rng=, as a seed or a key, not {rng!r}")
        random = sys.modules["jax"].random
        key = random.key(rng) if isinstance(rng, int) else rng
        return map(partial(random.fold_in, key), range(2**31))

    def fold_in(self, rng: Any, salt: int) -> Any:
        if not isinstance(rng, self.xp.ndarray):
            return rng  # `generator` rejects it
        return sys.modules["jax"].random.fold_in(rng, salt)

    def normal(self, generator: Any, shape: tuple[int, ...]) -> Array:
        return sys.modules["jax"].random.normal(next(generator), shape, self.working)

    def is_finite(self, x: State) -> bool:
        finite = self.xp.isfinite(x).all()
        return isinstance(finite, self._tracer) or bool(finite)


@cache
def _jax_sum() -> Any:
    """One dispatch and one pass over memory, however many terms."""
    return sys.modules["jax"].jit(lambda weights, arrays: sum(map(operator.mul, weights, arrays)))


class _Coo(NamedTuple):
    rows: Array
    columns: Array
    entries: Array


@cache
def _sparse_product() -> Any:
    jax = sys.modules["jax"]

    def product(matrix: _Coo, x: Array) -> Array:
        vectors = x.reshape(-1, x.shape[-1]).T
        terms = matrix.entries[:, None] * vectors[matrix.columns]
        return jax.ops.segment_sum(terms, matrix.rows, len(vectors)).T.reshape(x.shape)

    return jax.jit(product)
