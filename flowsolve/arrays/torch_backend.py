"""torch tensors, on any device."""

import cmath
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array, DType, Model, State, Time
from flowsolve.arrays.backends import Backend, Terms
from flowsolve.arrays.operators import Matrix, Weight, apply


class TorchBackend(Backend):
    library = "torch"

    def __init__(self, x: State) -> None:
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
    def widest_float(self) -> DType:
        return self.xp.float32 if self.device.type == "mps" else self.xp.float64

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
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

    def sparse(self, matrix: State) -> State:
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

    def cast(self, x: Array, dtype: DType, *, copy: bool = False) -> Array:
        if not isinstance(x, self.xp.Tensor):
            x = self.xp.tensor(np.array(x))
        return x.to(self.device, dtype, copy=copy)

    def accept(self, output: State, source: str = "model") -> State:
        same = type(output) is self.xp.Tensor and output.dtype is self.working
        return output if same and output.shape == self.shape else super().accept(output, source)

    def time(self, t: float) -> Time:
        return self.xp.scalar_tensor(t, dtype=self._time_dtype, device=self.device)

    def pack_times(self, times: Sequence[float]) -> Array:
        return self.xp.tensor(times, dtype=self._time_dtype, device=self.device)

    def unpack_times(self, packed: Array) -> Sequence[Time]:
        return packed.clone().unbind()  # type: ignore[no-any-return]  # models may scale t in place

    def combine(self, terms: Terms, values: Sequence[State]) -> State:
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

    def _apply(self, weight: Weight, x: State) -> State:
        if type(weight) is not Matrix:
            return weight * x
        with self.xp.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            return apply(weight, x)

    def is_finite(self, x: State) -> bool:
        if self._traced or x.is_meta or (x.is_cuda and self.xp.cuda.is_current_stream_capturing()):
            return True
        # The sum is one pass without a mask; only if it overflows do the entries need a look.
        return cmath.isfinite(x.detach().sum().item()) or bool(x.isfinite().all())


def float32_resolves(nodes: Sequence[float]) -> bool:
    """Whether float32 moves a time by less than 1e-4 of the span and 1e-2 of the mean step."""
    rounding, length = 2**-24 * max(abs(nodes[0]), abs(nodes[-1])), abs(nodes[-1] - nodes[0])
    return not length or rounding <= length * min(1e-4, 1e-2 / (len(nodes) - 1))
