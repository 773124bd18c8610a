"""Conditions in training: dropping them for guidance, and the mask of padded samples."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flowsolve.arrays import trees
from flowsolve_torch.networks import uncompiled
from flowsolve_torch.training.inputs import Conditions, Rows, parameters_of, to_tensor


@dataclass(frozen=True)
class Keywords:
    """The conditions that a network takes."""

    named: tuple[str, ...] = ()
    takes_any: bool = True

    @staticmethod
    def of(net: object) -> "Keywords":
        parameters = list(parameters_of(uncompiled(net)).values())
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters)
        return Keywords(tuple(each.name for each in parameters[2:]), takes_any)

    def accepts(self, name: str) -> bool:
        return self.takes_any or name in self.named


def blanked(given: Conditions, uncond: Conditions) -> dict[str, Any]:
    """`given` with every sample unconditional."""
    blank = trees.overlay(given, {name: uncond[name] for name in uncond if name in given}, "uncond")
    return dict(trees.map_leaves(_filled, given, blank))


def _filled(column: Tensor | None, blank: float | Tensor | None) -> Tensor | None:
    if column is None or blank is None:
        return None
    if blank is column:
        return column
    like = to_tensor(column)
    value = torch.as_tensor(blank).to(like)
    value = value.reshape((1,) * (like.ndim - value.ndim) + value.shape)
    # One row serves, in its own length: an empty prompt may be shorter than the others.
    sizes = zip(value.shape[1:], like.shape[1:], strict=True)
    return value[:1].expand(len(like), *(whole if size == 1 else size for size, whole in sizes))


def dropped(given: Conditions, uncond: Conditions, share: float, count: int) -> Conditions:
    """`given`, with a random share of the samples unconditional.

    Where a blank cannot stand among the other rows, being None or of another length, the whole
    batch is dropped or none of it.
    """
    if missing := [name for name in uncond if name not in given]:
        raise ValueError(f"uncond names {missing[0]!r}, but the conditions are {list(given)}")
    blank = blanked(given, uncond)
    if _shapes(given) != _shapes(blank):
        return blank if torch.rand(()) < share else given
    rows = torch.rand(count) < share

    def choose(column: Tensor, empty: Tensor) -> Tensor:
        if empty is column:
            return column
        return empty.where(rows.to(column.device).reshape(-1, *[1] * (column.ndim - 1)), column)

    return dict(trees.map_leaves(choose, given, blank))


def _shapes(conditions: Conditions) -> list[object]:
    return [getattr(leaf, "shape", None) for leaf in trees.leaves(conditions)]


@dataclass(frozen=True)
class Mask:
    """Which condition marks the real entries of padded samples, and whether the network gets it."""

    name: str | None = None
    is_passed: bool = True

    @staticmethod
    def of(
        mask: str | Rows | None, net: object, conditions: Conditions | None
    ) -> tuple["Mask", Conditions | None]:
        """Also gives the conditions, which an array joins so as to stay with its samples."""
        if mask is None:
            return Mask(), conditions
        if isinstance(mask, str):
            return Mask(mask, Keywords.of(net).accepts(mask)), conditions
        if (given := conditions or {}).get("mask", mask) is not mask:
            raise ValueError(
                'mask= and the condition "mask" differ; give the padding another name among the '
                'conditions, and pass that name, as in mask="is_real"'
            )
        is_passed = "mask" in given or "mask" in Keywords.of(net).named
        return Mask("mask", is_passed), {**given, "mask": mask}

    def for_network(self, conditions: Conditions) -> Conditions:
        return {
            name: each for name, each in conditions.items() if self.is_passed or name != self.name
        }

    def real_entries(self, data: Tensor, conditions: Conditions) -> Tensor | None:
        """Booleans of the data's shape."""
        if self.name is None:
            return None
        if conditions.get(self.name) is None:
            raise ValueError(f"mask names {self.name!r}, but the conditions are {list(conditions)}")
        mask = torch.as_tensor(conditions[self.name], device=data.device)
        sizes = zip(mask.shape, data.shape, strict=False)
        if mask.ndim > data.ndim or any(size not in (1, whole) for size, whole in sizes):
            raise ValueError(
                f"a mask of the shape {tuple(mask.shape)} does not match the first axes of the "
                f"data, {tuple(data.shape)}; give it a 1 for each axis to skip, as in mask[:, None]"
            )
        if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
            raise ValueError("a mask must be 1 or True where the data is real, and 0 in padding")
        return mask.bool().reshape(*mask.shape, *[1] * (data.ndim - mask.ndim)).expand_as(data)


def check_not_inverted(real: Tensor) -> None:
    """Inverted, a batch's samples of full length are empty, and none is full."""
    rows = real.reshape(len(real), -1)
    if not rows.any(dim=1).all() and not rows.all(dim=1).any():
        raise ValueError(
            "the mask leaves some samples empty and none whole, so it seems to mark the padding; "
            "it must be true where the data is real, as ~is_pad is"
        )
