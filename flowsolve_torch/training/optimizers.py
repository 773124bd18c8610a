"""The optimizers of training, and their state as a checkpoint holds it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from flowsolve.arrays import trees

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]

_MIN_FAN_IN = 256  # which caps the default learning rate at 1/128


def trainable_weights(net: nn.Module) -> list[nn.Parameter]:
    """Return the weights that require a gradient."""
    return [weight for weight in net.parameters() if weight.requires_grad]


def check_trainable(net: object) -> None:
    """Raise unless this is a network with weights that can be trained."""
    if not isinstance(net, nn.Module):
        raise TypeError(f"training needs an nn.Module, not {net!r}")

    weights = trainable_weights(net)
    if not weights:
        raise ValueError("the network has no weights to train; call net.requires_grad_(True)")
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights):
        raise ValueError(
            "half-precision weights lose their updates; call net.float(), and set "
            "ACCELERATE_MIXED_PRECISION=bf16 to compute in half precision"
        )


def default_learning_rate(net: nn.Module) -> float:
    """Return 2 / (the largest fan-in).

    A step of Adam moves a layer's output by about the rate times its fan-in, so the widest layer
    limits the rate.
    """
    largest_fan_in = max(math.prod(weight.shape[1:]) for weight in trainable_weights(net))
    return 2 / max(_MIN_FAN_IN, largest_fan_in)


def default_optimizer(net: nn.Module, weight_decay: float) -> Optimizer:
    """Return AdamW, with weight decay on matrices and kernels but not on biases and gains."""
    weights = trainable_weights(net)
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, default_learning_rate(net), betas=(0.9, 0.99), fused=True)


def build_optimizer(make_optimizer: MakeOptimizer, net: nn.Module) -> Optimizer:
    """Call the user's `optimizer=` function, and check what it returns."""
    optimizer = make_optimizer(trainable_weights(net))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer= must return a torch Optimizer, not {optimizer!r:.40}")

    optimized = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if not optimized <= {id(weight) for weight in net.parameters()}:
        raise ValueError(
            "the optimizer holds weights of another network; build it from the list that it is "
            "given, as in lambda weights: torch.optim.Adam(weights, 1e-3)"
        )
    return optimizer


def describe_optimizer(make_optimizer: MakeOptimizer, net: nn.Module) -> list[object]:
    """Return an optimizer's class name and settings. Raise if a checkpoint could not hold them."""
    optimizer = build_optimizer(make_optimizer, net)
    _, layout = split_state(optimizer)
    return [type(optimizer).__name__, layout["param_groups"]]


def split_state(optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return an optimizer's tensors by name, and its state as JSON with names in their places."""
    tensors = {}

    def to_json(place: str, leaf: object) -> object:
        if isinstance(leaf, Tensor):
            tensors[place] = leaf
            return place
        if not isinstance(leaf, bool | int | float | str | None):
            raise TypeError(
                f"a checkpoint holds tensors, numbers and text, but {place} is {leaf!r:.40}; use "
                "another optimizer, or train without out="
            )
        return leaf

    state = optimizer.state_dict()
    state["state"] = {str(index): entry for index, entry in state["state"].items()}
    layout = trees.map_named(to_json, state, name="optimizer")
    return tensors, layout


def restore_state(
    optimizer: Optimizer, tensors: Mapping[str, Tensor], layout: Mapping[str, Any] | None
) -> None:
    """Undo `split_state`."""
    if layout is None:  # version 1, which holds Adam's moments as "adam/INDEX/NAME"
        state = optimizer.state_dict()
        for key, tensor in tensors.items():
            if key.startswith("adam/"):
                _, index, name = key.split("/")
                state["state"].setdefault(index, {})[name] = tensor.clone()
    else:
        state = trees.map_leaves(
            lambda leaf: tensors[leaf].clone() if leaf in tensors else leaf, layout
        )

    state["state"] = {int(index): entry for index, entry in state["state"].items()}
    optimizer.load_state_dict(state)

    # A fused optimizer pairs its state with the weights in memory order, which files do not keep.
    for weight, entry in optimizer.state.items():
        for name, value in entry.items():
            if isinstance(value, Tensor) and value.shape == weight.shape:
                entry[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
