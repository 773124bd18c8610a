"""Calling a network in eval mode and without autograd, and leaving it as it was."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

_lock = threading.Lock()
_holds: dict[int, list[list[nn.Module]]] = {}
"""For each network in use, one entry a caller. The first holds the modules that were training."""


@contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """The mode is restored when the last of several threads leaves."""
    compiling = torch.compiler.is_compiling()
    lock, holds = (nullcontext(), {}) if compiling else (_lock, _holds)
    with lock:
        training = [module for module in net.modules() if module.training]
        holds.setdefault(id(net), []).append(training)
        for module in training:
            module.training = False
    try:
        yield
    finally:
        with lock:
            training = holds[id(net)].pop()
            if not holds[id(net)]:
                del holds[id(net)]
                for module in training:
                    module.training = True


class NoGradient(torch.autograd.Function):
    """Ties an unrecorded output to its input, so that `backward` fails and does not mislead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("the wrapped network recorded no gradients; pass wrap(net, grad=True)")
