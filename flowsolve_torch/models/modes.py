"""Calling a network in eval mode and without autograd, and leaving it as it was."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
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


def evaluate_in_backward(net: nn.Module, output: Tensor) -> None:
    """Checkpointed activations are computed again in `backward`, which so needs eval mode too."""

    def hold(gradient: Tensor) -> None:
        mode = ExitStack()
        mode.enter_context(evaluating(net))
        # torch has no public hook for the end of a backward pass.
        torch.autograd.Variable._execution_engine.queue_callback(mode.close)

    if output.requires_grad and not torch.compiler.is_compiling():
        output.register_hook(hold)


class NoGradient(torch.autograd.Function):
    """Ties an unrecorded output to its input, so that `backward` fails and does not mislead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, output: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("the wrapped network recorded no gradients; pass wrap(net, grad=True)")
