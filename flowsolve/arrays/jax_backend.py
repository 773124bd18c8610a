"""JAX arrays, traced or not."""

import operator
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from importlib import import_module
from typing import Any

from flowsolve.arrays.aliases import Array, Model, State, Time
from flowsolve.arrays.backends import Backend, Operands, Terms
from flowsolve.arrays.host import untraced
from flowsolve.arrays.operators import Matrix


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
        return import_module("jax.experimental.sparse").BCOO.from_scipy_sparse(
            super().sparse(matrix)
        )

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
