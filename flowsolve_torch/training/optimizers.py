"""The weights to train, and what trains them."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flowsolve.arrays import trees

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]


def trainable(net: nn.Module) -> list[nn.Parameter]:
    if not isinstance(net, nn.Module):
        raise TypeError(f"training needs an nn.Module, not {net!r}")
    weights = [weight for weight in net.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("the network has no weights to train; call net.requires_grad_(True)")
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights):
        raise ValueError(
            "half-precision weights lose their updates; call net.float(), and set "
            "ACCELERATE_MIXED_PRECISION=bf16 to compute in half precision"
        )
    return weights


def default_learning_rate(net: nn.Module) -> float:
    """Adam moves a layer's output by about rate x fan-in, so the widest layer sets the rate."""
    return 2 / max(256, *(math.prod(weight.shape[1:]) for weight in trainable(net)))


def default_optimizer(net: nn.Module, weight_decay: float) -> Optimizer:
    weights = trainable(net)
    groups: list[dict[str, Any]] = [
        {"params": [w for w in weights if w.ndim > 1], "weight_decay": weight_decay},
        {"params": [w for w in weights if w.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, default_learning_rate(net), betas=(0.9, 0.99), fused=True)


def users_optimizer(make: MakeOptimizer, net: nn.Module) -> Optimizer:
    optimizer, ours = make(trainable(net)), set(map(id, net.parameters()))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer= must return a torch Optimizer, not {optimizer!r:.40}")
    if any(
        id(weight) not in ours for group in optimizer.param_groups for weight in group["params"]
    ):
        raise ValueError(
            "the optimizer holds weights of another network; build it from the list that it is "
            "given, as in lambda weights: torch.optim.Adam(weights, 1e-3)"
        )
    return optimizer


def describe_optimizer(make: MakeOptimizer, net: nn.Module) -> list[object]:
    """Its class and each group's settings. Raises now if a checkpoint could not hold them."""
    optimizer = users_optimizer(make, net)
    return [type(optimizer).__name__, stored_state(optimizer)[1]["param_groups"]]


def stored_state(optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Its tensors by name, and for JSON the rest, with those names in the tensors' places."""
    tensors = {}

    def described(place: str, leaf: object) -> object:
        if isinstance(leaf, Tensor):
            tensors[place] = leaf
            return place
        if not isinstance(leaf, bool | int | float | str | None):
            raise TypeError(
                f"a checkpoint holds tensors, numbers and text, but {place} is {leaf!r:.40}; use "
                "another optimizer, or leave out= out"
            )
        return leaf

    state = optimizer.state_dict()
    state["state"] = {str(index): each for index, each in state["state"].items()}
    return tensors, trees.map_named(described, state, name="optimizer")


def restore_state(
    optimizer: Optimizer, tensors: Mapping[str, Tensor], layout: Mapping[str, Any] | None
) -> None:
    """Undoes `stored_state`. A checkpoint of version 1 has no layout, and holds Adam's moments."""
    state = optimizer.state_dict()
    if layout is None:
        for key in (key for key in tensors if key.startswith("adam/")):
            _, index, name = key.split("/")
            state["state"].setdefault(index, {})[name] = tensors[key].clone()
    else:
        state = trees.map_leaves(
            lambda leaf: tensors[leaf].clone() if leaf in tensors else leaf, layout
        )
    state["state"] = {int(index): each for index, each in state["state"].items()}
    optimizer.load_state_dict(state)
