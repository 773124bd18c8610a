"""Calling a network in eval mode and without autograd, and leaving it as it was."""

import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

_lock = threading.Lock()
_holds: dict[int, list[list[nn.Module]]] = {}
"""For each network in use, one entry a caller. The first holds the modules that were training."""


def modules_of(net: nn.Module) -> list[nn.Module]:
    """`net.modules()`, which takes five times as long, as it makes a name for each."""
    found: dict[int, nn.Module] = {}
    waiting: list[nn.Module | None] = [net]
    while waiting:
        if (module := waiting.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            waiting += reversed(module._modules.values())
    return list(found.values())


class EvalMode:
    """A context. The network's mode is restored when the last of several threads leaves."""

    def __init__(self, net: nn.Module) -> None:
        self.modules, self._key = modules_of(net), id(net)
        compiling = torch.compiler.is_compiling()
        self._lock: AbstractContextManager[object] = nullcontext() if compiling else _lock
        self._holds = {} if compiling else _holds

    def __enter__(self) -> None:
        with self._lock:
            training = [module for module in self.modules if module.training]
            self._holds.setdefault(self._key, []).append(training)
            for module in training:
                module.training = False

    def __exit__(self, *error: object) -> None:
        with self._lock:
            training = self._holds[self._key].pop()
            if not self._holds[self._key]:
                del self._holds[self._key]
                for module in training:
                    module.training = True


def evaluate_in_backward(net: nn.Module, output: Tensor) -> None:
    """Checkpointed activations are computed again in `backward`, which so needs eval mode too."""

    def hold(gradient: Tensor) -> None:
        mode = ExitStack()
        mode.enter_context(EvalMode(net))
        # torch has no public hook for the end of a backward pass.
        torch.autograd.Variable._execution_engine.queue_callback(mode.close)

    if output.requires_grad and not torch.compiler.is_compiling():
        output.register_hook(hold)


class NoGradient(torch.autograd.Function):
    """Ties an unrecorded output to its input, so that `backward` fails and does not mislead."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, output: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Its presence lets `torch.func` reach `backward`."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("the wrapped network recorded no gradients; pass wrap(net, grad=True)")
