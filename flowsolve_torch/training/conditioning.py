"""Conditions in training: which a network takes, dropping them, and the mask of padded samples.

A network learns its unconditional model from samples whose conditions are replaced by a null
condition, as in Ho and Salimans, "Classifier-Free Diffusion Guidance" (arXiv:2207.12598).
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flowsolve.arrays import trees
from flowsolve_torch.models.built_in import uncompiled
from flowsolve_torch.training.inputs import Conditions, Rows, parameters_of, to_tensor


@dataclass(frozen=True)
class AcceptedConditions:
    """The keyword arguments that a network takes after x and t."""

    names: tuple[str, ...] = ()
    takes_any: bool = True

    @staticmethod
    def of(net: object) -> "AcceptedConditions":
        """Read them from the signature of the network's `forward`."""
        parameters = list(parameters_of(uncompiled(net)).values())
        names = tuple(parameter.name for parameter in parameters[2:])
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
        return AcceptedConditions(names, takes_any)

    def accepts(self, name: str) -> bool:
        """Return whether the network can be passed a condition of this name."""
        return self.takes_any or name in self.names


def with_null_conditions(conditions: Conditions, uncond: Conditions) -> dict[str, Any]:
    """Return the conditions with those that `uncond` names replaced for every sample."""
    applicable = {name: null for name, null in uncond.items() if name in conditions}
    replaced = trees.overlay(conditions, applicable, "uncond")
    return dict(trees.map_leaves(_expand_null, conditions, replaced))


def _expand_null(column: Tensor | None, null: float | Tensor | None) -> Tensor | None:
    """Return a null condition with one row for each row of `column`."""
    if column is None or null is None:
        return None
    if null is column:  # `uncond` does not replace this one
        return column

    like = to_tensor(column)
    value = torch.as_tensor(null).to(like)
    value = value.reshape((1,) * (like.ndim - value.ndim) + value.shape)

    # Only axes of size 1 are broadcast, as an empty prompt may be shorter than the others.
    sizes = zip(value.shape[1:], like.shape[1:], strict=True)
    row_shape = [full if own == 1 else own for own, full in sizes]
    return value[:1].expand(len(like), *row_shape)


def drop_conditions(
    conditions: Conditions, uncond: Conditions, probability: float, batch_size: int
) -> Conditions:
    """Return the conditions with those of a random fraction of the samples replaced by `uncond`.

    If the null condition cannot be stacked with the real ones (it is None, or has another sequence
    length), conditions are dropped for whole batches, not for single samples.
    """
    for name in uncond:
        if name not in conditions:
            raise ValueError(f"uncond names {name!r}, but the conditions are {list(conditions)}")

    null_conditions = with_null_conditions(conditions, uncond)
    if _shapes(conditions) != _shapes(null_conditions):
        return null_conditions if torch.rand(()) < probability else conditions

    is_dropped = torch.rand(batch_size) < probability

    def choose(column: Tensor, null: Tensor) -> Tensor:
        if null is column:
            return column
        rows = is_dropped.to(column.device).reshape(-1, *[1] * (column.ndim - 1))
        return torch.where(rows, null, column)

    return dict(trees.map_leaves(choose, conditions, null_conditions))


def _shapes(conditions: Conditions) -> list[object]:
    return [getattr(leaf, "shape", None) for leaf in trees.leaves(conditions)]


@dataclass(frozen=True)
class Mask:
    """Names the condition that marks the real entries of padded samples."""

    name: str | None = None
    """None if the samples are not padded."""
    is_passed: bool = True
    """Whether the network gets this condition too."""

    def for_network(self, conditions: Conditions) -> Conditions:
        """Return the conditions to pass to the network."""
        if self.is_passed:
            return conditions
        return {name: value for name, value in conditions.items() if name != self.name}

    def real_entries(self, data: Tensor, conditions: Conditions) -> Tensor | None:
        """Return booleans of the data's shape that are false in padding, or None without a mask."""
        if self.name is None:
            return None
        if conditions.get(self.name) is None:
            raise ValueError(f"mask names {self.name!r}, but the conditions are {list(conditions)}")

        mask = torch.as_tensor(conditions[self.name], device=data.device)
        sizes = zip(mask.shape, data.shape, strict=False)
        if mask.ndim > data.ndim or any(own not in (1, full) for own, full in sizes):
            raise ValueError(
                f"a mask of the shape {tuple(mask.shape)} does not match the first axes of the "
                f"data, {tuple(data.shape)}; give it a 1 for each axis to skip, as in mask[:, None]"
            )
        if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
            raise ValueError("a mask must be 1 or True where the data is real, and 0 in padding")

        trailing_axes = [1] * (data.ndim - mask.ndim)
        return mask.bool().reshape(*mask.shape, *trailing_axes).expand_as(data)


def resolve_mask(
    mask: str | Rows | None, net: object, conditions: Conditions | None
) -> tuple[Mask, Conditions | None]:
    """Return the `Mask` for a `mask=` argument, and the conditions.

    An array becomes the condition "mask", so that its rows stay with their samples.
    """
    if mask is None:
        return Mask(), conditions

    accepted = AcceptedConditions.of(net)
    if isinstance(mask, str):
        return Mask(mask, is_passed=accepted.accepts(mask)), conditions

    conditions = conditions or {}
    if conditions.get("mask", mask) is not mask:
        raise ValueError(
            'mask= and the condition "mask" differ; give the padding another name among the '
            'conditions, and pass that name, as in mask="is_real"'
        )
    is_passed = "mask" in conditions or "mask" in accepted.names
    return Mask("mask", is_passed), {**conditions, "mask": mask}


def check_mask_polarity(real: Tensor) -> None:
    """Raise if a batch's mask seems inverted, which makes samples of full length empty."""
    rows = real.reshape(len(real), -1)
    has_empty_sample = not rows.any(dim=1).all()
    has_full_sample = rows.all(dim=1).any()
    if has_empty_sample and not has_full_sample:
        raise ValueError(
            "the mask leaves some samples empty and none whole, so it seems to mark the padding; "
            "it must be true where the data is real, as ~is_pad is"
        )
