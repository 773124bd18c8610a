"""The device and the dtype in which a network computes."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import State
from flowsolve_torch.models.modes import modules_of

_HALVES = (torch.float16, torch.bfloat16)
_META = torch.device("meta")


def map_tensors(function: Callable[..., Tensor], x: State, *others: State) -> State:
    """`trees.map_leaves`, at no cost for a state of one tensor."""
    return function(x, *others) if isinstance(x, Tensor) else trees.map_leaves(function, x, *others)


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def suits(self, x: State) -> bool:
        """Whether x is one tensor here, in a dtype that serves for its times too."""
        is_here = isinstance(x, Tensor) and x.dtype is self.dtype and x.device == self.device
        return is_here and self.dtype not in _HALVES

    def state(self, x: Tensor) -> Tensor:
        """A copy, as a first layer may work in place."""
        return x.to(self.device, x.dtype if x.is_complex() else self.dtype, copy=True)

    def times(self, t: float | Tensor, samples: int) -> Tensor:
        dtype = torch.float64 if self.dtype is torch.float64 else torch.float32
        if isinstance(t, Tensor):
            return t.to(self.device, dtype).expand(samples).clone()
        return torch.full((samples,), t, dtype=dtype, device=self.device)

    def autocast(self) -> AbstractContextManager[object]:
        """Lets t keep its precision up to the first layer that needs the weights' dtype."""
        if self.dtype in _HALVES and self.device.type != "meta":
            return torch.autocast(self.device.type, self.dtype)
        return nullcontext()


class Locator:
    """Finds a network's placement for each run, as `net.to` may change it."""

    def __init__(self, net: nn.Module) -> None:
        self._net, self._has_config = net, hasattr(net, "config")
        first = _first_weight(modules_of(net))
        self._survey(torch.empty(0) if first is None else first)

    def __call__(self, x: Tensor, modules: Sequence[nn.Module]) -> Placement:
        """`modules` are the network's. What it leaves open is x's."""
        net, first = self._net, _first_weight(modules)
        if first is None:
            return Placement(x.device, x.real.dtype)
        # diffusers' and transformers' models say both, and allow for their offloading and casting.
        if self._has_config and isinstance(dtype := getattr(net, "dtype", None), torch.dtype):
            device = torch.device(getattr(net, "device", first.device))
        else:
            device, dtype = first.device, self._dtype(first)
        # Offloaded weights wait on "meta", and their hooks fetch the inputs from wherever they are.
        return Placement(x.device if device == _META else device, dtype)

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
    weights = [w for w in net.parameters() if w.is_floating_point() and id(w) not in tables]
    weights = [weight for weight in weights if not nn.parameter.is_lazy(weight)]
    sizes: Counter[torch.dtype] = Counter()
    for weight in weights:
        sizes[weight.dtype] += weight.numel()
    return max(weights, key=lambda weight: (sizes[weight.dtype], weight.numel()), default=default)


def _first_weight(modules: Sequence[nn.Module]) -> Tensor | None:
    """Of the parameters, or else of the buffers. `parameters()` would walk the network again."""
    for kind in ("_parameters", "_buffers"):
        for module in modules:
            for weight in getattr(module, kind).values():
                if weight is not None and weight.is_floating_point():
                    return cast(Tensor, weight)
    return None
