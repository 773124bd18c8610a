"""Run a network in eval mode and without autograd, and leave it as it was afterwards."""

import threading
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

_lock = threading.Lock()
_switched: dict[int, list[list[nn.Module]]] = {}
"""For the id of each network in use, a stack of the modules that each user took out of training."""


class EvalMode:
    """Keeps a network in eval mode, as a context manager.

    Several threads may use one network at once. Each module gets its own mode back when the last
    of them leaves.

    Attributes:
        modules: All modules of the network.
    """

    def __init__(self, net: nn.Module) -> None:
        self.modules = list(net.modules())
        self._key = id(net)

        # torch.compile can trace neither a lock nor a change to a global.
        is_compiling = torch.compiler.is_compiling()
        self._lock: AbstractContextManager[object] = nullcontext() if is_compiling else _lock
        self._switched = {} if is_compiling else _switched

    def __enter__(self) -> None:
        with self._lock:
            training = [module for module in self.modules if module.training]
            self._switched.setdefault(self._key, []).append(training)
            for module in training:
                module.training = False

    def __exit__(self, *error: object) -> None:
        with self._lock:
            stack = self._switched[self._key]
            training = stack.pop()
            if not stack:
                del self._switched[self._key]
                for module in training:
                    module.training = True


def keep_eval_mode_in_backward(net: nn.Module, output: Tensor) -> None:
    """Put the network in eval mode for any backward pass through this output.

    Gradient checkpointing runs layers again during that pass. In training mode, their dropout
    would give a wrong gradient without an error.
    """

    def enter_eval_mode(gradient: Tensor) -> None:
        stack = ExitStack()
        stack.enter_context(EvalMode(net))
        # torch has no public hook for the end of a backward pass. Its own FSDP uses this one.
        torch.autograd.Variable._execution_engine.queue_callback(stack.close)

    if output.requires_grad and not torch.compiler.is_compiling():
        output.register_hook(enter_eval_mode)


class RaiseInBackward(torch.autograd.Function):
    """Links an output that was computed without autograd to its input, and raises in `backward`.

    Without the link, the network would count as a constant, and the gradient would be wrong.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, output: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Save nothing. `torch.func` needs this method to exist."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("the wrapped network recorded no gradients; pass wrap(net, grad=True)")
