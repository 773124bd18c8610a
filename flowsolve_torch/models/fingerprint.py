"""Reads the few weights by which a fitted solver recognises its network."""

import math

import torch
from torch import Tensor, nn

from flowsolve.equations.settings import UNREADABLE, Fingerprint

# Stored plans and profiles hold the weights that these two numbers select, so they cannot change.
_MAX_TENSORS = 8
_VALUES_PER_TENSOR = 4

_NO_WEIGHTS = Fingerprint((0.0,))  # not empty, as that would pass for any network


def fingerprint_of(net: nn.Module) -> Fingerprint:
    """Return the first 4 values of up to 8 weight matrices, taken evenly through the network.

    The weights may be on any device, quantised, sharded or offloaded by Accelerate. Reading them
    waits for the device, so call this only for a fitted solver. If they are sharded, every
    process must call it, as with a forward pass.

    The result is `UNREADABLE`, which matches no fit, if the weights have no values to read, as
    under `torch.export`. Under `torch.compile` they are read once, when the graph is made.
    """
    if torch.compiler.is_dynamo_compiling():
        from flowsolve_torch.models.compile_time import call_now  # imports the compiler

        return Fingerprint(*call_now(_read_network, net))
    return _read_network(net) if can_read() else UNREADABLE


def can_read() -> bool:
    """Return whether values may leave the device now, which they cannot while a graph is made."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (torch.compiler.is_compiling() or is_capturing)


def _read_network(net: nn.Module) -> Fingerprint:
    """Return the network's fingerprint, at a time when values may leave the device."""
    parameters = dict(net.named_parameters())
    matrices = [name for name, parameter in parameters.items() if parameter.ndim > 1]
    names = matrices or list(parameters)
    if not names:
        return _NO_WEIGHTS

    stride = len(names) // _MAX_TENSORS + 1
    try:
        parts = [_read_parameter(net, name, parameters[name]) for name in names[::stride]]
    except (AssertionError, RuntimeError, TypeError, ValueError):
        # A tensor subclass may lack any operation, and a meta tensor has no values.
        return UNREADABLE

    weights = tuple(weight for part in parts for weight in part.weights)
    if not all(map(math.isfinite, weights)):
        return UNREADABLE
    return Fingerprint(weights, is_quantised=any(part.is_quantised for part in parts))


def _read_parameter(net: nn.Module, name: str, parameter: Tensor) -> Fingerprint:
    """Return the first values of one parameter, which is fetched first if it is offloaded."""
    if not parameter.is_meta:
        return _read_tensor(parameter)

    from accelerate.utils import align_module_device  # slow to import, and seldom needed

    owner_name, _, attribute = name.rpartition(".")
    owner = net.get_submodule(owner_name)
    with align_module_device(owner):
        return _read_tensor(getattr(owner, attribute))


def _read_tensor(weight: Tensor) -> Fingerprint:
    """Return the first values of the tensor's first row."""
    weight = weight.detach()
    if hasattr(weight, "full_tensor"):  # a DTensor, of which each process holds a shard
        weight = weight.full_tensor()

    # torchao's subclasses report a floating dtype, but hold integers and scales.
    is_packed = type(weight) is not Tensor and weight.is_floating_point()
    if is_packed and weight.ndim == 2:
        # Not all of them can be indexed or dequantised, but all can serve a linear layer.
        columns = weight.shape[1]
        count = min(columns, _VALUES_PER_TENSOR)
        unit_vectors = torch.eye(count, columns, dtype=weight.dtype, device=weight.device)
        first_row = nn.functional.linear(unit_vectors, weight)[:, 0]
    else:
        dense = weight.dequantize() if is_packed else weight
        first_row = dense[0] if dense.ndim > 1 else dense

    values = first_row.flatten()[:_VALUES_PER_TENSOR].real.tolist()
    is_quantised = is_packed or weight.dtype.itemsize == 1
    return Fingerprint(tuple(map(float, values)), is_quantised)
