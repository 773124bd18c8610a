"""What a dataset's items mean: which part is the sample, and which are its conditions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from flowsolve.arrays import trees
from flowsolve_torch.training.conditioning import Keywords
from flowsolve_torch.training.inputs import Columns, Conditions, collated_columns

_SAMPLE_KEYS = ("data", "x")


@dataclass(frozen=True)
class Reader:
    """Reads a batch of x, (x,), (x, label), (x, conditions) or {name: column}."""

    keywords: Keywords = field(default_factory=Keywords)
    key: str | None = None
    """The name of the samples in a dict."""
    mask: str | None = None
    is_paired: bool = False
    """Whether noise comes first in a tuple, or as "noise" in a dict."""

    def __call__(self, batch: object) -> Columns:
        samples, conditions = self.split(batch)
        if not isinstance(samples["data"], Tensor):
            raise TypeError(
                f"a batch's samples must be one tensor, not {samples['data']!r:.60}; convert them "
                'in the dataset, as with with_format("torch")'
            )
        return collated_columns(conditions, **samples)

    def split(self, batch: object) -> tuple[dict[str, Any], Conditions]:
        if isinstance(batch, Mapping):
            return self._split_entries(dict(batch))
        names = ("noise", "data") if self.is_paired else ("data",)
        parts = list(batch) if isinstance(batch, list | tuple) else [batch]
        samples, rest = dict(zip(names, parts, strict=False)), parts[len(names) :]
        if len(samples) < len(names) or len(rest) > 1:
            x = "noise, x" if self.is_paired else "x"
            raise TypeError(
                f"a dataset's items must be ({x}), ({x}, label), ({x}, {{name: condition}}) or a "
                f"dict, but a batch of them is {batch!r:.80}"
            )
        given = rest[0] if rest else {}
        return samples, given if isinstance(given, Mapping) else {"label": given}

    def _split_entries(self, entries: dict[str, Any]) -> tuple[dict[str, Any], Conditions]:
        names = {"noise": "noise"} if self.is_paired else {}
        others = [name for name in entries if name not in (*names, self.mask)]
        names["data"] = self.key or self._guess_key(others)
        if missing := [name for name in names.values() if name not in entries]:
            raise ValueError(f"the items have no {missing[0]!r}, only {list(entries)}")
        samples = {role: entries.pop(name) for role, name in names.items()}
        if unused := [n for n in entries if n != self.mask and not self.keywords.accepts(n)]:
            raise TypeError(
                f"the items hold {unused[0]!r}, which the network does not take. Remove or rename "
                f'it; if it marks padding pass mask={unused[0]!r}, or for "noise" coupling="given"'
            )
        return samples, entries

    def _guess_key(self, names: list[str]) -> str:
        unclaimed = [name for name in names if name not in self.keywords.named]
        found = [name for name in unclaimed if name in _SAMPLE_KEYS] or unclaimed
        if len(found) != 1:
            raise ValueError(
                f"say which of the entries {names} holds the samples, as in "
                f"key={(found or names or ['image'])[0]!r}"
            )
        return found[0]


def collate(items: Sequence[Any]) -> Any:
    """Torch's collation, except that a list of numbers in a dict is one array, as in Arrow."""

    def is_numbers(node: object) -> bool:
        return isinstance(node, list) and all(isinstance(n, Number) for n in trees.leaves(node))

    def arrayed(leaf: object) -> object:
        return torch.tensor(leaf) if isinstance(leaf, list) else leaf

    if isinstance(items[0], Mapping):
        items = [trees.map_leaves(arrayed, item, is_leaf=is_numbers) for item in items]
    try:
        return default_collate(list(items))
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"the dataset's items do not stack ({error}). Turn images into tensors in the dataset; "
            "pad sequences to one length, and mark their real entries with mask="
        ) from None
