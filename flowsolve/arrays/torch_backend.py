"""torch tensors, on any device."""

import cmath
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Array, DType, Model, State, Time
from flowsolve.arrays.backends import Backend, Mean, Operands, Terms
from flowsolve.arrays.operators import Matrix, Sparse, Weight, apply


class TorchBackend(Backend):
    library = "torch"

    def __init__(self, x: State) -> None:
        torch = sys.modules["torch"]
        self.device, self._tensor = x.device, torch.Tensor
        self._unwrap = torch.func.debug_unwrap
        self._traced = torch.compiler.is_compiling() or self._is_wrapped(torch.empty(0))
        floating = x.is_floating_point() or x.is_complex()
        self._adopt(x, torch, x.dtype if floating else torch.get_default_dtype())
        self._time_dtype = torch.float64 if self.is_double else torch.float32
        cacheable = not self._traced and type(self.start) is torch.Tensor
        is_inference = not self._traced and torch.is_inference_mode_enabled()
        self.key = (self.working, self.device, is_inference) if cacheable else None

    @property
    def widest_float(self) -> DType:
        return self.xp.float32 if self.device.type == "mps" else self.xp.float64

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
        return model(self.lend_to(model, x), t, **kwargs)

    def _is_wrapped(self, x: Array) -> bool:
        return self._unwrap(x) is not x

    def sparse(self, matrix: State) -> State:
        listed = matrix.tocoo()
        indices = self.cast(np.array([listed.row, listed.col]), self.xp.int64)
        values = self.cast(listed.data, self.working)
        return self.xp.sparse_coo_tensor(indices, values, listed.shape, check_invariants=False)

    def replaced(self, x: State, edited: State) -> State:
        if self.is_narrow and getattr(edited, "shape", None) == self.shape:
            return (x - x.to(self.dtype)).add_(edited)  # two passes fewer
        return super().replaced(x, edited)

    def resolve_times(self, nodes: Sequence[float]) -> None:
        if float32_resolves(nodes) or self.is_double:
            return
        if self.widest_float != self.xp.float64:
            raise ValueError(
                f"float32 cannot tell the times from {nodes[0]} to {nodes[-1]} apart, and "
                f"{self.device} has no float64; count the time from the start of the span"
            )
        self._time_dtype = self.xp.float64
        self.key = self.key and (self.key, self._time_dtype)

    def cast(self, x: Array, dtype: DType, *, copy: bool = False) -> Array:
        if not isinstance(x, self._tensor):
            x = self.xp.tensor(np.array(x))
        self._traced = self._traced or self._is_wrapped(x)
        if x.dtype is dtype and x.device == self.device:  # `to` is slow to find this out
            return x.clone() if copy else x
        return x.to(self.device, dtype, copy=copy)

    def accept(self, output: State, source: str = "model") -> State:
        if type(output) is self._tensor and output.shape == self.shape:
            self._traced = self._traced or self._is_wrapped(output)
            if output.dtype is self.working:
                return output
            if output.dtype is self.dtype:  # half precision
                return output.to(self.device, self.working)
        return super().accept(output, source)

    def narrow(self, x: State) -> State:
        if type(x) is not self._tensor:
            return self.cast(x, self.dtype)
        return x if x.dtype is self.dtype else x.to(self.dtype)

    def lend(self, x: State) -> State:
        if type(x) is self._tensor and x.dtype is self.dtype:
            return x.clone()
        return super().lend(x)

    def time(self, t: float) -> Time:
        return self.xp.scalar_tensor(t, dtype=self._time_dtype, device=self.device)

    def time_vector(self, times: Sequence[float]) -> Array:
        return self.pack_times(times)

    def detach(self, x: Array) -> Array:
        return x.detach()

    def has_values(self, x: State) -> bool:
        return not (x.is_meta or self._unwrap(x).ndim > x.ndim)

    def pack_times(self, times: Sequence[float]) -> Array:
        return self.xp.tensor(times, dtype=self._time_dtype, device=self.device)

    def unpack_times(self, packed: Array) -> Sequence[Time]:
        return packed.clone().unbind()  # type: ignore[no-any-return]  # models may scale t in place

    def combine(self, terms: Terms, values: Operands) -> State:
        if type(terms) is Mean and not self._traced:
            first = total = values[terms[0][0]]
            for index, share in terms.shares:
                total = (total.lerp if total is first else total.lerp_)(values[index], share)
            return total
        total, owned = None, False  # whether `total` is new memory
        for index, weight in terms:
            if type(weight) is not float:
                term = self.apply(weight, values[index])
                total = term if total is None else total + term
            elif total is None:
                if weight == 1.0:
                    total = values[index]
                    continue
                x = values[index]
                # `mul` first makes a tensor of its number, which doubles the cost on a small state.
                total = x.add(x, alpha=weight - 1) if weight > 0.5 else x.mul(weight)
            elif owned and not self._traced:
                total.add_(values[index], alpha=weight)
            else:
                total = total.add(values[index], alpha=weight)
            owned = True
        return total if owned else values[index].clone()

    def apply(self, weight: Weight, x: State) -> State:
        if type(weight) is not Matrix and type(weight) is not Sparse:
            return weight * x
        if x.is_meta or not self.xp.is_autocast_enabled(self.device.type):
            return apply(weight, x)
        with self.xp.autocast(self.device.type, enabled=False):
            return apply(weight, x)

    def generator(self, rng: Any) -> Any:
        if isinstance(rng, int):
            return self.xp.Generator(self.device).manual_seed(rng)
        if rng is not None and not isinstance(rng, self.xp.Generator):
            raise TypeError(f"rng must be a seed or a torch.Generator, not {rng!r}")
        return rng

    def normal(self, generator: Any, shape: tuple[int, ...]) -> Array:
        device = self.device if generator is None else generator.device
        drawn = self.xp.randn(shape, generator=generator, dtype=self.working, device=device)
        return self.cast(drawn, self.working)

    def is_finite(self, x: State) -> bool:
        if self._traced or x.is_meta or (x.is_cuda and self.xp.cuda.is_current_stream_capturing()):
            return True
        # The sum is one pass without a mask; only if it overflows do the entries need a look.
        return cmath.isfinite((x.detach() if x.requires_grad else x).sum().item()) or bool(
            x.isfinite().all()
        )


def float32_resolves(nodes: Sequence[float]) -> bool:
    """Whether float32 moves a time by less than 1e-4 of the span and 1e-2 of the mean step."""
    start, end = nodes[0], nodes[-1]
    rounding, length = 2**-24 * max(abs(start), abs(end)), abs(end - start)
    return not length or rounding * max(1e4, 1e2 * (len(nodes) - 1)) <= length
