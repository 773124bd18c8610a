"""Kept only until its importers call `fingerprint_of`."""

from torch import nn

from flowsolve.equations.settings import Fingerprint
from flowsolve_torch.models.fingerprint import can_read, fingerprint_of

__all__ = ["can_read", "landmarks_of", "read_landmarks"]


def landmarks_of(net: nn.Module) -> nn.Module:
    return net


def read_landmarks(net: nn.Module) -> Fingerprint:
    return fingerprint_of(net)
