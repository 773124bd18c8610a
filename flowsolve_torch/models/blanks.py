"""The unconditional inputs that a network was trained with, as its record holds them."""

import base64
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from flowsolve.arrays import trees
from flowsolve.equations.records import Record


def describe_uncond(uncond: Mapping[str, Any]) -> dict[str, Any]:
    """For JSON: each array becomes the base64 of a safetensors file."""

    def described(leaf: Any) -> Any:
        if leaf is None or type(leaf) in (bool, int, float):
            return leaf
        tensor = torch.as_tensor(leaf).detach().cpu().contiguous()
        return base64.b64encode(safetensors.torch.save({"blank": tensor})).decode()

    return dict(trees.map_leaves(described, uncond))


def uncond_of(record: Record) -> dict[str, Any]:
    def restored(leaf: Any) -> Any:
        is_array = isinstance(leaf, str)
        return safetensors.torch.load(base64.b64decode(leaf))["blank"] if is_array else leaf

    return dict(trees.map_leaves(restored, record.get("uncond", {})))
