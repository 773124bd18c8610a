"""The device and the dtype in which a network computes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

_HALVES = (torch.float16, torch.bfloat16)


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def state(self, x: Tensor) -> Tensor:
        """A copy, as a first layer may work in place."""
        return x.to(self.device, x.dtype if x.is_complex() else self.dtype, copy=True)

    def times(self, t: float | Tensor, samples: int) -> Tensor:
        dtype = torch.promote_types(self.dtype, torch.float32)
        if isinstance(t, Tensor):
            return t.to(self.device, dtype).expand(samples).clone()
        return torch.full((samples,), t, dtype=dtype, device=self.device)

    def autocast(self) -> AbstractContextManager[object]:
        """Lets t keep its precision up to the first layer that needs the weights' dtype."""
        if self.dtype in _HALVES and self.device.type != "meta":
            return torch.autocast(self.device.type, self.dtype)
        return nullcontext()


def placement_of(net: nn.Module, x: Tensor) -> Placement:
    """Looked up for each call, as `net.to` may change it. What the network leaves open is x's."""
    first = next(_floating(chain(net.parameters(), net.buffers())), None)
    if first is None:
        return Placement(x.device, x.real.dtype)
    # diffusers' and transformers' models say both, and allow for their offloading and casting.
    device, dtype = getattr(net, "device", None), getattr(net, "dtype", None)
    if not isinstance(device, torch.device) or not hasattr(net, "config"):
        device, dtype = first.device, None
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        dtype = first.dtype if first.dtype in _HALVES else _main_dtype(net) or first.dtype
    # Offloaded weights wait on "meta", and their hooks fetch the inputs from wherever they are.
    return Placement(x.device if device.type == "meta" else device, dtype)


def _main_dtype(net: nn.Module) -> torch.dtype | None:
    """The dtype of most weights: half-precision networks keep some in float32."""
    weights = list(_floating(net.parameters()))
    if len({weight.dtype for weight in weights}) < 2:
        return None
    # A table may be large, but computes nothing.
    tables = {id(each.weight) for each in net.modules() if isinstance(each, nn.Embedding)}
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        sizes[weight.dtype] += 0 if id(weight) in tables else weight.numel()
    return max(sizes, key=lambda dtype: sizes[dtype])


def _floating(tensors: Iterator[Tensor]) -> Iterator[Tensor]:
    return (tensor for tensor in tensors if tensor.is_floating_point())
