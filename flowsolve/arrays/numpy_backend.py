"""The backends for NumPy arrays and for Python numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.host import wants_gradient
from flowsolve.arrays.operators import Weight, is_numeric
from flowsolve.arrays.types import Array, Model, State, Time


class NumpyBackend(Backend):
    """The backend for a NumPy array, and for a list or tuple of numbers."""

    library = "numpy"

    def __init__(self, x: State) -> None:
        if isinstance(x, list) and x and (hasattr(x[0], "requires_grad") or wants_gradient(x[0])):
            raise TypeError("a list is one array; pass several tensors as a tuple, or stack them")
        x = np.asarray(x)
        if not is_numeric(x):
            raise TypeError(f"the state must be a number or an array of numbers, not {x!r}")

        is_floating = x.dtype.kind in "fc"
        super().__init__(x, np, x.dtype if is_floating else np.dtype(float))
        self.key = self.working_dtype

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
        # `copy` is written out here, as the extra method calls would show on a small state.
        return model(np.array(x, self.dtype), t, **kwargs)

    def accept(self, output: State, source: str = "model") -> State:
        if (
            type(output) is np.ndarray
            and output.shape == self.shape
            and output.dtype == self.working_dtype
        ):
            return output
        if wants_gradient(output):
            raise TypeError(
                f"the {source}'s output is traced or has a gradient, which a number or a NumPy "
                "state cannot carry; pass the state as a torch or JAX array"
            )
        return super().accept(output, source)

    def constant(self, weight: Weight) -> Weight:
        if type(weight) is np.ndarray and weight.dtype == self.working_dtype:
            return weight
        return super().constant(weight)

    def generator(self, rng: Any) -> Any:
        if rng is None or isinstance(rng, int):
            return np.random.default_rng(rng)
        if not isinstance(rng, np.random.Generator | np.random.RandomState):
            raise TypeError(f"rng must be a seed or a numpy.random.Generator, not {rng!r}")
        return rng

    def normal(self, generator: Any, shape: tuple[int, ...]) -> Array:
        return self.cast(generator.standard_normal(shape), self.working_dtype)


class NumberBackend(NumpyBackend):
    """The backend for a Python number, which stays a Python number throughout the solve."""

    def __init__(self, x: State) -> None:
        super().__init__(x)
        self.start = self.start.item()
        self._number_type = complex if type(x) is complex else float

    def downcast(self, x: State) -> State:
        return self._number_type(x)

    def copy(self, x: State) -> State:
        return self._number_type(x)

    def apply_edit(self, x: State, edited: State) -> State:
        return self.accept(edited, "edit")

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
        return model(x, t, **kwargs)

    def accept(self, output: State, source: str = "model") -> State:
        if type(output) is float:
            return output
        return self.downcast(super().accept(output, source))
