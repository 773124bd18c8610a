"""Tensors in safetensors files, under a JSON header with a kind, a version and a checksum.

Version 1 has no checksum. A reader ignores the facts and tensors that it does not know, and takes
a missing one for its default, so adding either needs no new version.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from flowsolve.files import write_atomically
from flowsolve_torch.training.fingerprints import digest

VERSION = 2
SETTINGS = "run.json"
Facts = dict[str, Any]
"""A JSON object."""
_REMEDIES = {
    "checkpoint": "delete it to train from the start",
    "model": "restore it from a copy, or delete it and repeat the call that wrote it",
}


class DamagedFile(ValueError):
    def __init__(self, path: Path, kind: str, cause: str) -> None:
        remedy = _REMEDIES.get(kind, "repeat the call that wrote it")
        super().__init__(f"{path} is damaged{cause}; {remedy}")


def save_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], **facts: object) -> None:
    # Copied, because safetensors refuses tied weights and strided views.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    facts = {"kind": kind, "version": VERSION, **facts}
    header = json.dumps(facts | {"checksum": _checksum(copies, facts)})
    write_atomically(path, safetensors.torch.save(copies, {"flowsolve": header}), overwrite=True)


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], Facts]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; if its run was cut short, start it again")
    try:
        with safe_open(path, "pt") as file:
            facts = parse_facts(path, kind, (file.metadata() or {}).get("flowsolve", "{}"))
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise DamagedFile(path, kind, f" or not a safetensors file ({error})") from None
    stored = facts.pop("checksum", None)
    if (stored or facts["version"] > 1) and stored != _checksum(tensors, facts):
        raise DamagedFile(path, kind, ": its checksum does not match")
    return tensors, facts


def _checksum(tensors: Mapping[str, Tensor], facts: Facts) -> str:
    dtypes = {name: str(tensor.dtype) for name, tensor in tensors.items()}
    return digest([dict(tensors)], json.dumps([facts, dtypes], sort_keys=True))


def parse_facts(path: Path, kind: str, text: str | bytes) -> Facts:
    try:
        facts = dict(json.loads(text))
    except (ValueError, TypeError):
        raise ValueError(f"{path} is damaged: it holds no JSON object") from None
    if facts.get("kind") != kind:
        raise ValueError(f"{path} was not written by flowsolve for {kind!r}; name another path")
    if facts.get("version") not in range(1, VERSION + 1):
        raise ValueError(
            f"{path} has format version {facts.get('version')}, and this flowsolve reads up to "
            f"{VERSION}; upgrade flowsolve"
        )
    return facts
