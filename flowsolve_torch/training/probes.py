"""Fingerprints of a user's network and loss, from what they compute.

The network runs as a stand-in with fixed weights. So Tanh differs from ReLU wherever it is written,
while neither the starting weights nor an edit that changes no result stops a run from resuming.
"""

import copy
import math
import warnings
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flowsolve.arrays.conditions import take
from flowsolve.equations.records import BUFFER
from flowsolve_torch.networks import uncompiled
from flowsolve_torch.training.conditioning import Mask
from flowsolve_torch.training.fingerprints import Sketch, sketch
from flowsolve_torch.training.inputs import (
    Columns,
    Conditions,
    conditions_in,
    placed,
    working_dtype,
)
from flowsolve_torch.training.losses import Loss
from flowsolve_torch.training.models import set_record
from flowsolve_torch.training.objective import flow_loss, output_of
from flowsolve_torch.training.processes import on_device, processes
from flowsolve_torch.training.randomness import CPU, if_repeatable, seeded

_Copies = dict[int, Any]
"""`deepcopy`'s memo: by an object's id, what takes its place."""


def probe_network(net: nn.Module) -> dict[str, object]:
    """What can be read off a network without calling it."""
    return {
        "network's trained weights": [
            f"{name} {weight.dtype}"
            for name, weight in net.named_parameters()
            if weight.requires_grad
        ],
        "network's dropout": sorted(
            f"{place}.{name} {value:g}"
            for place, module in net.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, float) and (name == "p" or "drop" in name)
        ),
    }


@torch.no_grad()
def probe_calls(
    net: nn.Module, example: Callable[[], Columns], mask: Mask, loss: str | Loss
) -> dict[str, object]:
    """The outputs of network and loss for random states, with the conditions of `example`."""
    device, dtype, copies = processes().device, working_dtype(net), _Copies()

    def inputs() -> tuple[Tensor, Tensor, Conditions]:
        batch = example()
        known, *shape = batch["data"].shape
        rows = int(np.clip(2**12 // math.prod(shape), 2, 128))
        batch = take(batch, np.arange(rows) % known)
        batch["data"] = torch.randn(rows, *shape, dtype=torch.float32)
        batch = placed(batch, device, dtype)
        return (
            batch["data"],
            torch.linspace(0.02, 0.98, rows).to(batch["data"]),
            mask.for_network(conditions_in(batch)),
        )

    def outputs(training: bool) -> Sketch:
        x, t, conditions = inputs()
        return sketch(output_of(stand_in.train(training)(x, t, **conditions), x))

    def losses(measure: Loss) -> Sketch:
        x, t, _ = inputs()
        errors = torch.randn(x.shape, dtype=torch.float32).to(x)

        def loss_at(size: float) -> Tensor:
            return flow_loss(lambda *_: x + size * errors, x, 0 * x, times=t, loss=measure) / size

        return sketch(*map(loss_at, (0.1, 0.5, 3.0)))

    def attempt(probe: Callable[[], Sketch]) -> Sketch | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                return if_repeatable(probe, device)
        except Exception:  # a true fault is reported by the first step, with its own cause
            return None

    try:
        with seeded(0):
            stand_in = _stand_in(uncompiled(net), copies)
        set_record(stand_in, {})  # which a run adds, and which changes what a `Network` returns
    except Exception:  # it holds something that cannot be copied
        return {}
    with on_device(stand_in):
        found: dict[str, object] = {"network's function": attempt(lambda: outputs(False))}
        if device == CPU:  # each device draws its own dropout
            found["network's function in training"] = attempt(lambda: outputs(True))
        if callable(loss):
            measure = _copied(loss, copies)
            found["loss's values"] = attempt(lambda: losses(measure))
    return found


def _stand_in(net: nn.Module, copies: _Copies) -> nn.Module:
    """A copy in which all that a checkpoint would replace has fixed values."""
    for name, tensor in net.state_dict(keep_vars=True).items():
        if not name.endswith(BUFFER):
            copies[id(tensor)] = _fixed_like(tensor)
    stand_in = copies[id(net)] = copy.copy(net)  # so that closures over `net` can be redirected
    for module in net.modules():
        for value in vars(module).values():
            for function in value.values() if isinstance(value, dict) else [value]:
                if isinstance(function, FunctionType):
                    _copied(function, copies)
    vars(stand_in).update(copy.deepcopy(vars(net), copies))
    return stand_in


def _fixed_like(tensor: Tensor) -> Tensor:
    """Values that keep activations near 1, and running variances positive."""
    values = torch.rand(tensor.shape, dtype=torch.float32)
    if tensor.ndim > 1:
        values = (values - 0.5) * math.sqrt(12 / max(1, math.prod(tensor.shape[1:])))
    elif isinstance(tensor, nn.Parameter):
        values = 2 * values - 1
    values = values.to(tensor)
    return nn.Parameter(values, requires_grad=False) if isinstance(tensor, nn.Parameter) else values


def _copied(value: Any, copies: _Copies) -> Any:
    """A deep copy that includes a function's closure, so that a probe moves no user's counter."""
    try:
        if isinstance(value, FunctionType) and value.__closure__ and id(value) not in copies:
            cells = tuple(CellType() for _ in value.__closure__)
            twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
            twin.__kwdefaults__, copies[id(value)] = value.__kwdefaults__, twin
            for cell, original in zip(cells, value.__closure__, strict=True):
                cell.cell_contents = _copied(original.cell_contents, copies)
        return copy.deepcopy(value, copies)
    except Exception:  # a module, a lock or a file is shared instead
        copies[id(value)] = value
        return value
