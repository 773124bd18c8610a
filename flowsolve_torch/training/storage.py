"""A run's folder: its settings in JSON and its tensors in safetensors, each with a version."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from flowsolve.files import write_atomically
from flowsolve_torch.training.inputs import to_tensor

VERSION = 1
SETTINGS = "run.json"


def save_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], **facts: Any) -> None:
    # Copied, because safetensors refuses tied weights and strided views.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
    header = json.dumps({"kind": kind, "version": VERSION, **facts})
    write_atomically(path, safetensors.torch.save(copies, {"flowsolve": header}), overwrite=True)


def load_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing; if its run was cut short, start it again")
    try:
        with safe_open(path, "pt") as file:
            facts = _parse(path, kind, (file.metadata() or {}).get("flowsolve", "{}"))
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, facts
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged or not a safetensors file ({error})") from None


def read_settings(folder: Path, kind: str) -> dict[str, Any]:
    if not (folder / SETTINGS).is_file():
        raise FileNotFoundError(f"{folder} holds no run; name the folder that was given as out=")
    return _parse(folder / SETTINGS, kind, (folder / SETTINGS).read_bytes())


def _parse(path: Path, kind: str, text: str | bytes) -> dict[str, Any]:
    try:
        facts = dict(json.loads(text))
    except (ValueError, TypeError):
        raise ValueError(f"{path} is damaged: it holds no JSON object") from None
    if facts.get("kind") != kind:
        raise ValueError(f"{path} was not written by flowsolve for {kind!r}; name another path")
    if facts.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {facts.get('version')}, and this flowsolve reads "
            f"{VERSION}; upgrade flowsolve"
        )
    return facts


def claim(folder: Path, kind: str, settings: Mapping[str, Any]) -> bool:
    """Start a run in an empty folder (True), or check that the run in it is this same one."""
    if (folder / SETTINGS).exists():
        stored = read_settings(folder, kind)
        if changed := [key for key, value in settings.items() if _differ(stored.get(key), value)]:
            raise ValueError(
                f"{folder} holds a run that differs in its {', '.join(changed)}; repeat the same "
                "call to resume it, or name another folder"
            )
        for draft in folder.glob(".*.safetensors.*.tmp"):  # what a kill in mid-write leaves
            draft.unlink()
        return False
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file; name a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    if any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise FileExistsError(f"{folder} holds other files; name a new or empty folder")
    document = {"kind": kind, "version": VERSION, **settings}
    write_atomically(folder / SETTINGS, json.dumps(document, indent=1).encode())
    return True


def release(folder: Path) -> None:
    """Take back a claim that no work has followed, so that a mended call can use the folder."""
    if list(folder.iterdir()) == [folder / SETTINGS]:
        (folder / SETTINGS).unlink()


def digest(groups: Iterable[Mapping[str, Any]]) -> str:
    """Identifies stored arrays exactly, reading a few megabytes at a time."""
    hasher = hashlib.sha256()
    for name, values in (item for arrays in groups for item in sorted(arrays.items())):
        hasher.update(f"{name} {tuple(values.shape)}".encode())
        values = values if values.ndim else values[None]
        rows = max(1, 2**20 // max(1, int(np.prod(values.shape[1:]))))
        for start in range(0, len(values), rows):
            part = to_tensor(values[start : start + rows]).cpu().contiguous().reshape(-1)
            hasher.update(part.view(torch.uint8).numpy().tobytes())
    return hasher.hexdigest()


def sketch(*outputs: Tensor) -> dict[str, list[float]]:
    """Identifies a function by some outputs, up to the rounding that differs between machines."""
    values = torch.cat([output.detach().cpu().double().reshape(-1) for output in outputs]).numpy()
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed
    return {"sketch": [float(values @ random.randn(len(values))) for _ in range(8)]}


def _differ(stored: Any, wanted: Any) -> bool:
    if all(isinstance(value, dict) and "sketch" in value for value in (stored, wanted)):
        old, new = np.array(stored["sketch"]), np.array(wanted["sketch"])
        return bool(np.linalg.norm(old - new) > 3e-3 * np.linalg.norm(old))
    return bool(stored != json.loads(json.dumps(wanted)))
