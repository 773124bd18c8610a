"""The device and the dtype in which a network computes."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import State

_HALVES = (torch.float16, torch.bfloat16)


def map_tensors(function: Callable[..., Tensor], x: State, *others: State) -> State:
    """`trees.map_leaves`, at no cost for a state of one tensor."""
    return function(x, *others) if isinstance(x, Tensor) else trees.map_leaves(function, x, *others)


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    @property
    def is_half(self) -> bool:
        return self.dtype in _HALVES

    def state(self, x: Tensor) -> Tensor:
        """A copy, as a first layer may work in place."""
        if x.dtype is self.dtype and x.device == self.device:
            return x.clone()
        return x.to(self.device, x.dtype if x.is_complex() else self.dtype, copy=True)

    def times(self, t: float | Tensor, samples: int) -> Tensor:
        dtype = torch.float64 if self.dtype is torch.float64 else torch.float32
        if isinstance(t, Tensor):
            return t.to(self.device, dtype).expand(samples).clone()
        return torch.full((samples,), t, dtype=dtype, device=self.device)

    def autocast(self) -> AbstractContextManager[object]:
        """Lets t keep its precision up to the first layer that needs the weights' dtype."""
        if self.is_half and self.device.type != "meta":
            return torch.autocast(self.device.type, self.dtype)
        return nullcontext()


class Locator:
    """Finds a network's placement for each run, as `net.to` may change it."""

    def __init__(self, net: nn.Module) -> None:
        self._net, self._has_config = net, hasattr(net, "config")
        self._survey(next(_floating(chain(net.parameters(), net.buffers())), torch.empty(0)))

    def __call__(self, x: Tensor) -> Placement:
        """What the network leaves open is x's."""
        net = self._net
        first = next(_floating(chain(net.parameters(), net.buffers())), None)
        if first is None:
            return Placement(x.device, x.real.dtype)
        # diffusers' and transformers' models say both, and allow for their offloading and casting.
        if self._has_config and isinstance(dtype := getattr(net, "dtype", None), torch.dtype):
            device = torch.device(getattr(net, "device", first.device))
        else:
            device, dtype = first.device, self._dtype(first)
        # Offloaded weights wait on "meta", and their hooks fetch the inputs from wherever they are.
        return Placement(x.device if device.type == "meta" else device, dtype)

    def _dtype(self, first: Tensor) -> torch.dtype:
        if first.dtype in _HALVES:
            return first.dtype
        if self._surveyed != (self._main.dtype, first.dtype):
            self._survey(first)
        return self._main.dtype

    def _survey(self, first: Tensor) -> None:
        """A walk over all weights, which is repeated only when one of these two is cast."""
        self._main = _main_weight(self._net, first)
        self._surveyed = self._main.dtype, first.dtype


def _main_weight(net: nn.Module, default: Tensor) -> Tensor:
    """The largest weight in the commonest dtype: half-precision networks keep some in float32."""
    # A table may be large, but computes nothing.
    tables = {id(each.weight) for each in net.modules() if isinstance(each, nn.Embedding)}
    weights = [weight for weight in _floating(net.parameters()) if id(weight) not in tables]
    weights = [weight for weight in weights if not nn.parameter.is_lazy(weight)]
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.numel()
    return max(weights, key=lambda weight: (sizes[weight.dtype], weight.numel()), default=default)


def _floating(tensors: Iterator[Tensor]) -> Iterator[Tensor]:
    return (tensor for tensor in tensors if tensor.is_floating_point())
