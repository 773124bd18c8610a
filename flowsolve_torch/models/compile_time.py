"""Runs a function while `torch.compile` traces, on real values and outside the graph.

The decorator loads the compiler, which takes seconds, so import this only while compiling.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def call_now(function: Callable[[nn.Module], tuple[Any, ...]], net: nn.Module) -> tuple[Any, ...]:
    """Return `function(net)` as a plain tuple, which the graph keeps as a constant."""
    return tuple(function(net))
