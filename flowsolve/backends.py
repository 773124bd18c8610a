"""All that the library does to arrays. A backend is made for one state, and knows its dtype."""

import cmath
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from flowsolve.aliases import State
from flowsolve.operators import Matrix, Sparse, Weight, apply, check_fits, entries, like

Terms = tuple[tuple[int, Weight], ...]


class Backend:
    """NumPy, and the base of the others.

    `start` is a private copy of the state in the working dtype, which is float32 or better: in
    half precision, small steps would round to nothing. `narrow` casts back to the user's dtype.
    """

    key: Hashable | None
    """What converted constants may be cached under; None while tracing."""

    def __init__(self, x: Any) -> None:
        if isinstance(x, list | tuple) and x and hasattr(x[0], "requires_grad"):
            raise TypeError("the state must be one tensor, not a sequence; stack or concatenate it")
        x = np.asarray(x)
        if x.dtype.kind not in "biufc":
            raise TypeError(f"the state must be a number or an array of numbers, not {x!r}")
        self._adopt(x, np, x.dtype if x.dtype.kind in "fc" else np.dtype(float))

    def _adopt(self, x: Any, xp: Any, dtype: Any) -> None:
        self.xp, self.shape, self.dtype = xp, tuple(x.shape), dtype
        self.working = self.key = xp.promote_types(dtype, xp.float32)
        self.is_narrow = self.working != dtype
        self.start = self.cast(x, self.working, copy=True)

    @property
    def is_complex(self) -> bool:
        return "complex" in str(self.working)

    @property
    def is_double(self) -> bool:
        return self.working in (self.xp.float64, self.xp.complex128)

    def cast(self, x: Any, dtype: Any, *, copy: bool = False) -> Any:
        return self.xp.array(x, dtype=dtype) if copy else self.xp.asarray(x, dtype=dtype)

    def narrow(self, x: Any) -> Any:
        return self.cast(x, self.dtype)

    def lend(self, x: State) -> State:
        """A state in the user's dtype, which its receiver may write to."""
        return self.cast(x, self.dtype, copy=True)

    def replaced(self, x: State, edited: State) -> State:
        """A lent state that comes back edited. What narrowing rounded away is put back."""
        edited = self.cast(self.accept(edited, "edit"), self.working, copy=True)
        return edited + (x - self.narrow(x)) if self.is_narrow else edited

    def call(self, model: Callable[..., Any], x: Any, t: Any, kwargs: Mapping[str, Any]) -> Any:
        """The model's raw output for a state in the working dtype, which it must not change."""
        return model(np.array(x, self.dtype), t, **kwargs)

    def accept(self, output: Any, source: str = "model") -> Any:
        """A model's output in the working dtype. Nothing is broadcast."""
        if (
            type(output) is np.ndarray
            and output.shape == self.shape
            and output.dtype == self.working
            and self.xp is np
        ):
            return output
        if isinstance(output, list):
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

    def sparse(self, matrix: Any) -> Any:
        """A SciPy sparse matrix as one of this backend's."""
        return matrix.astype(self.working, copy=False)

    def refuse_complex(self, values: Any) -> Any:
        if "complex" in str(getattr(values, "dtype", type(values))) and not self.is_complex:
            raise TypeError("the velocity is complex but the state is real; pass x + 0j")
        return values

    def resolve_times(self, nodes: Sequence[float]) -> None:
        """Give the model its times precisely enough for these nodes. A Python float is."""

    def time(self, t: float) -> Any:
        """A time as the model receives it."""
        return t

    def pack_times(self, times: Sequence[float]) -> Any:
        """Times in a form that can be cached; `unpack_times` gives them as the model gets them."""
        return times

    def unpack_times(self, packed: Any) -> Sequence[Any]:
        return packed  # type: ignore[no-any-return]

    def combine(self, terms: Terms, values: Sequence[Any]) -> Any:
        """The weighted sum of values[index] over (index, weight), always in new memory."""
        total = unscaled = None
        for index, weight in terms:
            if type(weight) is Matrix:
                term = apply(weight, values[index])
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

    def planning(self) -> AbstractContextManager[Any]:
        """Inside, a user's grid and schedule give values, even if the state is traced."""
        return nullcontext()

    def no_grad(self) -> AbstractContextManager[Any]:
        return getattr(self.xp, "no_grad", nullcontext)()

    def stack(self, states: Sequence[Any]) -> Any:
        return (
            self.xp.stack(states) if states else self.cast(np.empty((0, *self.shape)), self.dtype)
        )

    def is_finite(self, x: Any) -> bool:
        """True as well where there are no values to look at."""
        return bool(self.xp.isfinite(x).all())


class NumberBackend(Backend):
    """A Python number stays one."""

    def __init__(self, x: Any) -> None:
        super().__init__(x)
        self.start, self._number = self.start.item(), complex if type(x) is complex else float

    def narrow(self, x: Any) -> Any:
        return self._number(x)

    def lend(self, x: State) -> State:
        return self._number(x)

    def replaced(self, x: State, edited: State) -> State:
        return self.accept(edited, "edit")

    def call(self, model: Callable[..., Any], x: Any, t: Any, kwargs: Mapping[str, Any]) -> Any:
        return model(x, t, **kwargs)

    def accept(self, output: Any, source: str = "model") -> Any:
        return output if type(output) is float else self.narrow(super().accept(output, source))


class JaxBackend(Backend):
    def __init__(self, x: Any) -> None:
        jax = sys.modules["jax"]
        xp, self._tracer = jax.numpy, jax.core.Tracer
        self._adopt(x, xp, x.dtype if xp.issubdtype(x.dtype, xp.inexact) else xp.result_type(float))
        self.key = None  # a constant made under jit must not outlive the trace

    def call(self, model: Callable[..., Any], x: Any, t: Any, kwargs: Mapping[str, Any]) -> Any:
        return model(self.narrow(x) if self.is_narrow else x, t, **kwargs)

    def planning(self) -> AbstractContextManager[Any]:
        return untraced()

    def sparse(self, matrix: Any) -> Any:
        return import_module("jax.experimental.sparse").BCOO.from_scipy_sparse(
            super().sparse(matrix)
        )

    def accept(self, output: Any, source: str = "model") -> Any:
        same = isinstance(output, self.xp.ndarray) and output.dtype == self.working
        return output if same and output.shape == self.shape else super().accept(output, source)

    def combine(self, terms: Terms, values: Sequence[Any]) -> Any:
        if any(type(weight) is Matrix for _, weight in terms):
            return super().combine(terms, values)
        return _jax_sum()([weight for _, weight in terms], [values[index] for index, _ in terms])

    def is_finite(self, x: Any) -> bool:
        finite = self.xp.isfinite(x).all()
        return isinstance(finite, self._tracer) or bool(finite)


@cache
def _jax_sum() -> Any:
    """One dispatch and one pass over memory, however many terms."""
    return sys.modules["jax"].jit(lambda weights, arrays: sum(map(operator.mul, weights, arrays)))


class TorchBackend(Backend):
    def __init__(self, x: Any) -> None:
        torch = sys.modules["torch"]
        self.device = x.device
        floating = x.is_floating_point() or x.is_complex()
        self._adopt(x, torch, x.dtype if floating else torch.get_default_dtype())
        self._time_dtype = torch.float64 if self.is_double else torch.float32
        self._traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
        cacheable = not self._traced and type(self.start) is torch.Tensor
        self.key = (
            (self.working, x.device, torch.is_inference_mode_enabled()) if cacheable else None
        )
        # Elsewhere a tensor's version counter tells of a write, for less than a copy costs.
        self._lends_copies = self.is_narrow or self._traced or torch.is_inference_mode_enabled()

    @property
    def widest_float(self) -> Any:
        return self.xp.float32 if self.device.type == "mps" else self.xp.float64

    def call(self, model: Callable[..., Any], x: Any, t: Any, kwargs: Mapping[str, Any]) -> Any:
        if self._lends_copies:
            return model(x.to(self.dtype, copy=True), t, **kwargs)
        version = x._version
        output = model(x, t, **kwargs) if kwargs else model(x, t)
        if x._version != version:
            raise ValueError(
                "the model wrote to its input, which the solver still needs; begin it with "
                "x = x.clone(), or leave out in-place operations such as x.mul_ and inplace=True"
            )
        return output

    def sparse(self, matrix: Any) -> Any:
        listed = matrix.tocoo()
        indices = self.cast(np.array([listed.row, listed.col]), self.xp.int64)
        values = self.cast(listed.data, self.working)
        return self.xp.sparse_coo_tensor(indices, values, listed.shape, check_invariants=False)

    def replaced(self, x: State, edited: State) -> State:
        if self.is_narrow and getattr(edited, "shape", None) == self.shape:
            return (x - self.narrow(x)).add_(edited)  # two passes fewer
        return super().replaced(x, edited)

    def resolve_times(self, nodes: Sequence[float]) -> None:
        if self.is_double or float32_resolves(nodes):
            return
        if self.widest_float != self.xp.float64:
            raise ValueError(
                f"float32 cannot tell the times from {nodes[0]} to {nodes[-1]} apart, and "
                f"{self.device} has no float64; count the time from the start of the span"
            )
        self._time_dtype = self.xp.float64
        self.key = self.key and (self.key, self._time_dtype)

    def cast(self, x: Any, dtype: Any, *, copy: bool = False) -> Any:
        if not isinstance(x, self.xp.Tensor):
            x = self.xp.tensor(np.array(x))
        return x.to(self.device, dtype, copy=copy)

    def accept(self, output: Any, source: str = "model") -> Any:
        same = type(output) is self.xp.Tensor and output.dtype is self.working
        return output if same and output.shape == self.shape else super().accept(output, source)

    def time(self, t: float) -> Any:
        return self.xp.scalar_tensor(t, dtype=self._time_dtype, device=self.device)

    def pack_times(self, times: Sequence[float]) -> Any:
        return self.xp.tensor(times, dtype=self._time_dtype, device=self.device)

    def unpack_times(self, packed: Any) -> Sequence[Any]:
        return packed.clone().unbind()  # type: ignore[no-any-return]  # models may scale t in place

    def combine(self, terms: Terms, values: Sequence[Any]) -> Any:
        index, weight = terms[0]
        total = values[index]
        owned = type(weight) is not float or weight != 1.0 or len(terms) == 1
        if owned:
            total = total * weight if type(weight) is float else self._apply(weight, total)
        for index, weight in terms[1:]:
            if type(weight) is not float:
                total = total + self._apply(weight, values[index])
            elif owned and not self._traced:
                total.add_(values[index], alpha=weight)
            else:
                total = total.add(values[index], alpha=weight)
            owned = True
        return total

    def _apply(self, weight: Weight, x: Any) -> Any:
        if type(weight) is not Matrix:
            return weight * x
        with self.xp.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            return apply(weight, x)

    def is_finite(self, x: Any) -> bool:
        if self._traced or x.is_meta or (x.is_cuda and self.xp.cuda.is_current_stream_capturing()):
            return True
        # The sum is one pass without a mask; only if it overflows do the entries need a look.
        return cmath.isfinite(x.detach().sum().item()) or bool(x.isfinite().all())


def backend_for(x: Any) -> Backend:
    """Neither torch nor JAX is imported here: whoever holds such an array has done it."""
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return TorchBackend(x)
    if (jax := sys.modules.get("jax")) and isinstance(x, jax.Array):
        return JaxBackend(x)
    return NumberBackend(x) if type(x) in (bool, int, float, complex) else Backend(x)


def float32_resolves(nodes: Sequence[float]) -> bool:
    """Whether float32 moves a time by less than 1e-4 of the span and 1e-2 of the mean step."""
    rounding, length = 2**-24 * max(abs(nodes[0]), abs(nodes[-1])), abs(nodes[-1] - nodes[0])
    return not length or rounding <= length * min(1e-4, 1e-2 / (len(nodes) - 1))


def is_compiling() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.compiler.is_compiling())


def untraced() -> AbstractContextManager[Any]:
    """Inside, a user's function of plain numbers gives values, even under `jax.jit`."""
    jax = sys.modules.get("jax")
    return jax.ensure_compile_time_eval() if jax else nullcontext()


def to_host(x: Any) -> Any:
    """A NumPy copy in float64 or complex128, cut off from any gradient."""
    if hasattr(x, "detach"):
        x = x.detach().cpu().resolve_conj()
        x = x.numpy() if x.is_complex() else x.double().numpy()
    x = np.asarray(x)
    return x.astype(complex if x.dtype.kind == "c" else float)


def wants_gradient(x: Any) -> bool:
    """Whether a copy to the host would lose a derivative that the caller is recording."""
    if hasattr(x, "requires_grad"):
        torch = sys.modules["torch"]
        is_dual = torch.autograd.forward_ad.unpack_dual(x).tangent is not None
        return is_dual or bool(x.requires_grad and torch.is_grad_enabled())
    return "jax" in sys.modules and isinstance(x, sys.modules["jax"].core.Tracer)
