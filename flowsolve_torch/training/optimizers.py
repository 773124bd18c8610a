"""The optimizers of training, and their state as a checkpoint holds it."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from flowsolve.arrays import trees
from flowsolve_torch.models.built_in import built_in
from flowsolve_torch.models.unet import UNet

MakeOptimizer = Callable[[list[nn.Parameter]], Optimizer]

OPTIMIZERS = ("muon", "adamw")

_MIN_FAN_IN = 256  # which caps AdamW's default learning rate at 1/128
_MUON_LEARNING_RATE = 0.004  # Muon's steps have one size for any width, and so has its best rate
_BETAS = (0.9, 0.99)
_BFLOAT16_INSTRUCTIONS = ("avx512_bf16", "amx_bf16", "bf16")  # of x86, and of ARM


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


def default_optimizer(net: nn.Module) -> str:
    """Return "muon" for a `UNet` and for a built-in flow map, and else "adamw".

    Muon doubles the cost of a step of the default `MLP`. On a table, that bought almost nothing in
    `train` and `reflow`, and the network memorised the rows sooner.
    """
    network = built_in(net)
    if network is None:
        return "adamw"
    return "muon" if isinstance(network, UNet) or network.next_time is not None else "adamw"


def default_learning_rate(net: nn.Module, optimizer: str) -> float:
    """Return the peak rate of a named optimizer. AdamW's is 2 / (the largest fan-in).

    A step of Adam moves a layer's output by about the rate times its fan-in, so the widest layer
    limits the rate.
    """
    if optimizer == "muon":
        return _MUON_LEARNING_RATE
    largest_fan_in = max(math.prod(weight.shape[1:]) for weight in trainable_weights(net))
    return 2 / max(_MIN_FAN_IN, largest_fan_in)


def build_optimizer(choice: str | MakeOptimizer, net: nn.Module, weight_decay: float) -> Optimizer:
    """Return the optimizer of this name, or the one that the user's function makes."""
    if not isinstance(choice, str):
        return _users_optimizer(choice, net)

    hidden = _hidden_weights(net) if choice == "muon" else []
    hidden_ids = {id(weight) for weight in hidden}
    others = [weight for weight in trainable_weights(net) if id(weight) not in hidden_ids]

    # Matrices and kernels decay, and biases and gains do not.
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in others if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in others if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    rate = default_learning_rate(net, choice)
    adamw = torch.optim.AdamW(groups, rate, betas=_BETAS, fused=True)
    return _MuonAndAdamW(hidden, adamw, weight_decay) if hidden else adamw


def _hidden_weights(net: nn.Module) -> list[nn.Parameter]:
    """Return the trainable weights of all linear layers and convolutions but the outer ones.

    In a user's network, the first and the last that it registers count as the outer ones.
    """
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = [module for module in net.modules() if isinstance(module, kinds)]
    network = built_in(net)
    if network is None:
        layers = layers[1:-1]
    else:
        outer = (network.stem, network.head, network.condition, network.next_time)
        layers = [layer for layer in layers if layer not in outer]

    layer_weights = {id(layer.weight) for layer in layers}
    return [weight for weight in trainable_weights(net) if id(weight) in layer_weights]


class _MuonAndAdamW(Optimizer):
    """Steps the hidden weights by torch's Muon, and all others by AdamW.

    Muon replaces the momentum of a matrix by the nearest orthogonal matrix. A kernel counts as a
    matrix with one row for each output channel. The step is scaled to the size of AdamW's, so that
    both take the same learning rate.

    This object holds the groups and the state of both, so a checkpoint sees one optimizer.
    """

    def __init__(
        self, hidden: list[nn.Parameter], adamw: torch.optim.AdamW, weight_decay: float
    ) -> None:
        rate = adamw.defaults["lr"]
        super().__init__([{"params": hidden}, *adamw.param_groups], {"lr": rate})
        self._adamw = adamw
        self._matrices = [_as_matrix(weight.detach(), like=weight) for weight in hidden]
        self._muon = torch.optim.Muon(
            self._matrices, rate, weight_decay, adjust_lr_fn="match_rms_adamw"
        )

        capabilities = torch.cpu.get_capabilities()
        has_bfloat16 = any(capabilities.get(name) for name in _BFLOAT16_INSTRUCTIONS)
        self._avoids_bfloat16 = hidden[0].is_cpu and not has_bfloat16

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Take one step of each optimizer."""
        # Loading a checkpoint replaces the groups and the state, so both are handed over anew.
        hidden_group, *self._adamw.param_groups = self.param_groups
        self._adamw.state = self.state
        self._adamw.step()

        self._muon.param_groups[0]["lr"] = hidden_group["lr"]
        for weight, matrix in zip(hidden_group["params"], self._matrices, strict=True):
            self._muon.state[matrix] = self.state[weight]
            matrix.grad = None if weight.grad is None else _as_matrix(weight.grad, like=weight)

        with _WithoutBFloat16() if self._avoids_bfloat16 else nullcontext():
            self._muon.step()
        self._muon.zero_grad()


class _WithoutBFloat16(TorchFunctionMode):
    """Turns casts to bfloat16 into copies.

    Muon multiplies its matrices in bfloat16. A CPU that must emulate that takes up to 80 times as
    long as one that has the instructions.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.bfloat16:
            func = Tensor.clone
        return func(*args, **(kwargs or {}))


def _as_matrix(tensor: Tensor, like: Tensor) -> Tensor:
    """Return a kernel with one row for each output. It is a view, if its strides are `like`'s."""
    if like.ndim > 2 and not like.is_contiguous():  # the channels are last in memory
        tensor = tensor.movedim(1, -1)
    return tensor.flatten(1)


def _users_optimizer(make_optimizer: MakeOptimizer, net: nn.Module) -> Optimizer:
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


def describe_optimizer(choice: str | MakeOptimizer, net: nn.Module) -> object:
    """Return an optimizer as `run.json` holds it. Raise if a checkpoint could not hold it."""
    if isinstance(choice, str):
        return None if choice == "adamw" else choice  # 0.2 had only AdamW, and stored None
    optimizer = _users_optimizer(choice, net)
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
