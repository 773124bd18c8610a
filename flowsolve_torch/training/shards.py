"""The numbered files in which pairs are stored."""

import ast
from pathlib import Path
from typing import cast

from torch import Tensor

from flowsolve.arrays import trees
from flowsolve_torch.training.inputs import Columns, flattened
from flowsolve_torch.training.storage import load_tensors, save_tensors


def sizes(rows: int, shard_rows: int) -> list[int]:
    return [min(shard_rows, rows - start) for start in range(0, rows, shard_rows)]


def _path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:06}.safetensors"


def _layout(columns: Columns) -> str:
    """The nesting, as a Python literal with each array's name in its place."""

    def name_of(place: str, values: object) -> str | None:
        return None if values is None else place

    return repr({name: trees.map_named(name_of, nest, name=name) for name, nest in columns.items()})


def _is_namedtuple(node: object) -> bool:
    return hasattr(node, "_fields")


def save(folder: Path, index: int, shard: Columns) -> None:
    tensors = cast(dict[str, Tensor], flattened(shard))
    save_tensors(_path(folder, index), "shard", tensors, layout=_layout(shard))


def load(folder: Path, index: int, rows: int) -> Columns:
    tensors, facts = load_tensors(_path(folder, index), "shard")
    if len(tensors["data"]) != rows:
        raise ValueError(f"{folder} is damaged: shard {index} does not have its {rows} rows")
    if "layout" not in facts:  # version 1 has no nested conditions
        return tensors
    return dict(trees.map_leaves(tensors.get, ast.literal_eval(facts["layout"])))


def is_whole(folder: Path, index: int, rows: int) -> bool:
    try:
        load(folder, index, rows)
    except (FileNotFoundError, ValueError):
        return False
    return True


def bytes_in(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("shard-*"))


def check_storable(columns: Columns) -> None:
    if any(map(_is_namedtuple, trees.leaves(columns, is_leaf=_is_namedtuple))):
        raise TypeError("a namedtuple of conditions cannot be stored; pass a dict or tuple")
