"""What a backend does, as NumPy's does it. It is made for one state, and knows its dtype."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from numbers import Number
from typing import Any

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Array, DType, Model, State, Time
from flowsolve.arrays.host import wants_gradient
from flowsolve.arrays.operators import (
    Matrix,
    Sparse,
    Weight,
    apply,
    check_fits,
    entries,
    is_operator,
    like,
)

Terms = tuple[tuple[int, Weight], ...]
Operands = Sequence[State] | Mapping[int, State]


class Mean(tuple[tuple[int, float], ...]):
    """Terms whose weights add up to 1, as a flow's do. As a running mean they take a pass less."""

    shares: list[tuple[int, float]]
    """How far each entry after the first draws the mean towards itself."""

    @classmethod
    def if_so(cls, terms: Terms) -> Terms:
        total, shares = terms[0][1], []
        for index, weight in terms[1:]:
            total += weight
            if total < 0.5:  # the share would magnify round-off
                return terms
            shares.append((index, weight / total))
        if not shares or abs(total - 1) > 1e-14:
            return terms
        mean = cls(terms)
        mean.shares = shares
        return mean


class Backend:
    """NumPy, and the base of the others.

    `start` is a private copy of the state in the working dtype, which is float32 or better: in
    half precision, small steps would round to nothing. `narrow` casts back to the user's dtype.
    """

    library = "numpy"
    device: Any = "cpu"
    key: Hashable | None
    """What converted constants may be cached under; None while tracing."""

    def __init__(self, x: State) -> None:
        if isinstance(x, list) and x and (hasattr(x[0], "requires_grad") or wants_gradient(x[0])):
            raise TypeError("a list is one array; pass several tensors as a tuple, or stack them")
        x = np.asarray(x)
        if x.dtype.kind not in "biufc":
            raise TypeError(f"the state must be a number or an array of numbers, not {x!r}")
        self._adopt(x, np, x.dtype if x.dtype.kind in "fc" else np.dtype(float))

    def _adopt(self, x: Array, xp: Any, dtype: DType) -> None:
        self.xp, self.shape, self.dtype = xp, tuple(x.shape), dtype
        is_single = dtype is xp.float32
        self.working = self.key = dtype if is_single else xp.promote_types(dtype, xp.float32)
        self.is_narrow = self.working != dtype
        self.start = self.cast(x, self.working, copy=True)

    @property
    def is_complex(self) -> bool:
        return "complex" in str(self.working)

    @property
    def is_double(self) -> bool:
        return self.working in (self.xp.float64, self.xp.complex128)

    @property
    def widest_float(self) -> DType:
        return self.xp.float64

    @property
    def is_nested(self) -> bool:
        return self.leaves[0] is not self

    @property
    def leaves(self) -> Sequence["Backend"]:
        """The backend of each array in the state."""
        return (self,)

    def split(self, x: State) -> Sequence[Array]:
        """The arrays in a state, in the order of `leaves`."""
        return (x,)

    def join(self, arrays: Sequence[Array]) -> State:
        """The inverse of `split`."""
        return arrays[0]

    def whole(self, x: State) -> State:
        """A state in the user's structure, but still in the working dtype."""
        return x

    def as_array(self, x: State) -> Array:
        """A state as one array of `shape`."""
        return x

    def flatten(self, x: State, batch_ndim: int = 0) -> Array:
        """Return a state as one vector, or with `batch_ndim=1` as one row for each sample."""
        arrays = [self.xp.asarray(a) if np.isscalar(a) else a for a in self.split(x)]
        return trees.flatten_arrays(arrays, self.xp, batch_ndim)

    def unflatten(self, flat: Array) -> State:
        """Return the state that `flatten` turned into `flat`, in the working dtype."""
        arrays = trees.unflatten_array(flat, [leaf.shape for leaf in self.leaves])
        pairs = zip(self.leaves, arrays, strict=True)
        return self.join([leaf.accept(a if leaf.is_complex else a.real) for leaf, a in pairs])

    def cast(self, x: Array, dtype: DType, *, copy: bool = False) -> Array:
        return self.xp.array(x, dtype=dtype) if copy else self.xp.asarray(x, dtype=dtype)

    def narrow(self, x: State) -> State:
        return self.cast(x, self.dtype)

    def lend(self, x: State) -> State:
        """A state in the user's dtype, which its receiver may write to."""
        return self.cast(x, self.dtype, copy=True)

    def lend_to(self, model: Model, x: State) -> State:
        return self.narrow(x) if getattr(model, "copies_state", False) else self.lend(x)

    def replaced(self, x: State, edited: State) -> State:
        """A lent state that comes back edited. What narrowing rounded away is put back."""
        edited = self.cast(self.accept(edited, "edit"), self.working, copy=True)
        return edited + (x - self.narrow(x)) if self.is_narrow else edited

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
        """The model's raw output for a state in the working dtype, which it must not change."""
        return model(np.array(x, self.dtype), t, **kwargs)

    def accept(self, output: State, source: str = "model") -> State:
        """A model's output in the working dtype. Nothing is broadcast."""
        if (
            type(output) is np.ndarray
            and output.shape == self.shape
            and output.dtype == self.working
            and self.xp is np
        ):
            return output
        if isinstance(output, list) and any(map(wants_gradient, output)):
            raise TypeError(f"the {source} returned a list of arrays with gradients; stack them")
        if self.xp is np and wants_gradient(output):
            raise TypeError(
                f"the {source}'s output is traced or has a gradient, which a number or a NumPy "
                "state cannot carry; pass the state as a torch or JAX array"
            )
        is_numbers = isinstance(output, tuple) and all(isinstance(each, Number) for each in output)
        if isinstance(output, list) or is_numbers:
            output = np.asarray(output)
        if not (hasattr(output, "shape") or isinstance(output, int | float | complex)):
            raise TypeError(
                f"the {source} returned a {type(output).__name__}, not an array; "
                "return the one array that it predicts, such as output[0] or output.sample"
            )
        if tuple(np.shape(output)) != self.shape:
            raise ValueError(
                f"the {source} returned shape {tuple(np.shape(output))} "
                f"for a state of shape {self.shape}; they must be equal"
            )
        return self.cast(self.refuse_complex(output), self.working)

    def constant(self, weight: Weight) -> Weight:
        """A weight or forcing term on this backend, ready to meet the state."""
        if self.xp is np and type(weight) is np.ndarray and weight.dtype == self.working:
            return weight
        values = self.refuse_complex(entries(weight))
        if is_operator(values):
            if self.xp is not np:
                raise TypeError("a LinearOperator acts on NumPy states only; pass a sparse matrix")
            return weight
        if isinstance(weight, Sparse):
            return Sparse(self.sparse(values))
        if isinstance(values, float | complex):
            return complex(values) if isinstance(values, complex) else float(values)
        return like(weight, self.cast(values, self.working))

    def broadcast(self, b: State, move: Callable[["Backend", Weight], Weight]) -> State:
        """A constant forcing term in the state's shape. `move` brings it to this backend."""
        b = move(self, b if hasattr(b, "shape") else np.asarray(b))
        try:
            return self.xp.broadcast_to(self.cast(b, self.working), self.shape)
        except (ValueError, RuntimeError):
            raise ValueError(
                f"b has shape {tuple(np.shape(b))}, which does not broadcast to the state's "
                f"{self.shape}"
            ) from None

    def check_fits(self, weight: Weight) -> None:
        check_fits(weight, self.shape)
        self.refuse_complex(entries(weight))

    def apply(self, weight: Weight, x: State) -> State:
        """One weight, from `constant`, times a state."""
        return apply(weight, x)

    def sparse(self, matrix: State) -> State:
        """A SciPy sparse matrix as one of this backend's."""
        return matrix.astype(self.working, copy=False)

    def refuse_complex(self, values: Array) -> Array:
        if "complex" in str(getattr(values, "dtype", type(values))) and not self.is_complex:
            raise TypeError("the velocity is complex but the state is real; pass x + 0j")
        return values

    def resolve_times(self, nodes: Sequence[float]) -> None:
        """Give the model its times precisely enough for these nodes. A Python float is."""

    def time(self, t: float) -> Time:
        """A time as the model receives it."""
        return t

    def time_vector(self, times: Sequence[float]) -> Array:
        """One time for each sample."""
        return self.xp.asarray(times)

    def pack_times(self, times: Sequence[float]) -> Array:
        """Times in a form that can be cached; `unpack_times` gives them as the model gets them."""
        return times

    def unpack_times(self, packed: Array) -> Sequence[Time]:
        return packed  # type: ignore[no-any-return]

    def combine(self, terms: Terms, values: Operands) -> State:
        """The weighted sum of values[index] over (index, weight), always in new memory."""
        total = unscaled = None
        for index, weight in terms:
            if type(weight) is Matrix:
                term = self.apply(weight, values[index])
            elif unscaled is None and type(weight) is float and weight == 1.0:
                unscaled = values[index]  # added last, which saves a pass
                continue
            else:
                term = weight * values[index]
            if total is None:
                total = term
            else:
                total += term
        if total is None:
            return 1.0 * unscaled  # type: ignore[operator]
        if unscaled is not None:
            total += unscaled
        return total

    def generator(self, rng: Any) -> Any:
        """What `normal` draws from, given a seed, None, or the library's own generator."""
        if not isinstance(rng, int | np.random.Generator | np.random.RandomState | None):
            raise TypeError(f"rng must be a seed or a numpy.random.Generator, not {rng!r}")
        return np.random.default_rng(rng) if isinstance(rng, int | None) else rng

    def fold_in(self, rng: Any, salt: int) -> Any:
        """Derive an independent key from a stateless one. A generator is returned as it is."""
        return rng

    def normal(self, generator: Any, shape: tuple[int, ...]) -> Array:
        return self.cast(generator.standard_normal(shape), self.working)

    def planning(self) -> AbstractContextManager[object]:
        """Inside, a user's grid and schedule give values, even if the state is traced."""
        return nullcontext()

    def no_grad(self) -> AbstractContextManager[object]:
        return getattr(self.xp, "no_grad", nullcontext)()

    def detach(self, x: Array) -> Array:
        """An array's values, without a gradient."""
        return x

    def has_values(self, x: State) -> bool:
        """False while a compiler or `vmap` traces it."""
        return True

    def stack(self, states: Sequence[State]) -> State:
        return (
            self.xp.stack(states) if states else self.cast(np.empty((0, *self.shape)), self.dtype)
        )

    def is_finite(self, x: State) -> bool:
        """True as well where there are no values to look at."""
        return bool(self.xp.isfinite(x).all())

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "xp": self.xp.__name__}  # a module cannot be pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, xp=import_module(state["xp"]))


class NumberBackend(Backend):
    """A Python number stays one."""

    def __init__(self, x: State) -> None:
        super().__init__(x)
        self.start, self._number = self.start.item(), complex if type(x) is complex else float

    def narrow(self, x: State) -> State:
        return self._number(x)

    def lend(self, x: State) -> State:
        return self._number(x)

    def replaced(self, x: State, edited: State) -> State:
        return self.accept(edited, "edit")

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
        return model(x, t, **kwargs)

    def accept(self, output: State, source: str = "model") -> State:
        return output if type(output) is float else self.narrow(super().accept(output, source))
