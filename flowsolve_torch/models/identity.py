"""A few weights by which a fitted solver recognises its network, in any dtype."""

import torch
from torch import Tensor, nn

_TENSORS, _VALUES = 8, 4


def landmarks_of(net: nn.Module) -> list[Tensor]:
    """Weights from all depths."""
    weights: list[Tensor] = [each for each in net.parameters() if each.ndim > 1]
    return weights[:: len(weights) // _TENSORS + 1]


def read_landmarks(weights: list[Tensor]) -> tuple[float, ...]:
    """Nothing, if the weights are offloaded."""
    if any(each.is_meta for each in weights):
        return ()
    rows = (each.detach()[0].flatten()[:_VALUES] for each in weights)
    return tuple(float(value) for row in rows for value in row.tolist())


def can_read() -> bool:
    """Whether values may leave the device now."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (torch.compiler.is_compiling() or is_capturing)
