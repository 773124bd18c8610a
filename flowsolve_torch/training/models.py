"""Trained networks: saving, loading, and the record that they carry."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from flowsolve.equations.records import BUFFER, Record, layers_of, record_of
from flowsolve_torch.networks import MLP, Network, uncompiled
from flowsolve_torch.training.fingerprints import digest
from flowsolve_torch.training.randomness import seeded
from flowsolve_torch.training.storage import SETTINGS, Facts, load_tensors, save_tensors
from flowsolve_torch.unet import UNet

MODEL = "model.safetensors"
_REBUILT: dict[str, type[Network]] = {"mlp": MLP, "unet": UNet}


def set_record(net: nn.Module, record: Record) -> None:
    """A `Network`'s `state_dict` holds the record, and brings it to another.

    That of a user's class holds it only if the weights would be sampled wrongly without it. A
    plain `load_state_dict` then fails, where it would otherwise lose the record unnoticed.
    """
    net, stored = uncompiled(net), None
    if record:
        text = json.dumps(record, sort_keys=True).encode()
        stored = torch.tensor(list(text), dtype=torch.uint8, device=next(net.parameters()).device)
    inner = cast(nn.Module, uncompiled(layers_of(net)[-1]))
    if isinstance(inner, Network):
        inner.keep_record(stored)
        return
    if hasattr(inner, BUFFER):  # `net` may wrap the network that has the record
        delattr(net := inner, BUFFER)
    if record:
        net.register_buffer(BUFFER, stored, "sample_steps" in record or "prediction" in record)


def weights_of(net: nn.Module) -> dict[str, Tensor]:
    """The `state_dict` without any record."""
    return {name: value for name, value in net.state_dict().items() if not name.endswith(BUFFER)}


def digest_weights(net: nn.Module) -> str:
    return digest([weights_of(net)])


def fill(net: nn.Module, weights: Mapping[str, Tensor], origin: object) -> None:
    """Load what `weights_of` gave, whether or not either network was compiled. Records stay."""
    ours, state = weights_of(net), net.state_dict()
    names, weights = {_plain(name): name for name in ours}, _plainly_named(weights)
    # Checked first, as load_state_dict overwrites the weights that fit before it complains.
    odd = names.keys() ^ weights.keys() or [
        plain
        for plain, name in names.items()
        if not is_lazy(ours[name]) and ours[name].shape != weights[plain].shape
    ]
    if odd:
        raise ValueError(
            f"{origin} holds the weights of another architecture, which differs in {min(odd)}; "
            "build the network as it was trained"
        )
    state.update({name: weights[plain] for plain, name in names.items()})
    net.load_state_dict(state)


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _plainly_named(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {_plain(name): value for name, value in weights.items()}


def is_finished(folder: Path | None) -> bool:
    return folder is not None and (folder / MODEL).exists()


def save(net: nn.Module, folder: Path, **facts: object) -> None:
    inner = uncompiled(net)
    for name, kind in _REBUILT.items():
        facts[name] = inner.arguments() if isinstance(inner, kind) and type(inner) is kind else None
    save_tensors(folder / MODEL, "model", weights_of(net), record=record_of(net), **facts)


def load(
    path: str | os.PathLike[str] | Mapping[str, Tensor], net: nn.Module | None = None
) -> nn.Module:
    """The network that a run left in its `out` folder, in eval mode and with its record.

    An `MLP` or `UNet` is rebuilt. For any other class, pass an instance as `net` to be filled.
    A `state_dict` may take the place of the folder.
    """
    if isinstance(path, Mapping):
        if net is None:
            raise ValueError("a state_dict needs a network to fill; pass load(state_dict, net)")
        return _load_state(path, net)
    path = Path(path)
    if not (path / MODEL).exists() and (inner := sorted(path.glob(f"*/{MODEL}"))):
        raise FileNotFoundError(
            f"{path} holds no finished network of its own; finish its run, or load one of "
            + ", ".join(str(each.parent) for each in inner)
        )
    file = path / MODEL if path.is_dir() else path
    weights, facts = load_tensors(file, "model")
    if net is None:
        if (name := next((name for name in _REBUILT if facts.get(name)), None)) is None:
            raise ValueError(f"{path} holds a network of your own class; pass load(path, net)")
        with seeded(0):
            net = _REBUILT[name](**facts[name]).to(_plainly_named(weights)["head.weight"].dtype)
    fill(net, weights, path)
    set_record(net, facts["record"] if facts["version"] > 1 else _record_of_version_1(file, facts))
    return net.eval()


def _load_state(state: Mapping[str, Tensor], net: nn.Module) -> nn.Module:
    weights = _plainly_named(state)
    records = {name: weights.pop(name) for name in list(weights) if name.endswith(BUFFER)}
    fill(net, weights, "the state_dict")
    set_record(net, {})
    for name, stored in records.items():
        owner = uncompiled(net).get_submodule(name.rpartition(".")[0])
        set_record(owner, json.loads(bytes(map(int, stored.tolist()))))
    return net.eval()


def _record_of_version_1(file: Path, facts: Facts) -> Record:
    record = Record(sample_steps=facts["sample_steps"]) if facts["sample_steps"] else Record()
    with suppress(OSError, ValueError):  # only the settings of `train` tell of a source
        settings = json.loads(file.with_name(SETTINGS).read_bytes())
        if settings.get("kind") == "train" and settings.get("source"):
            record["own_source"] = True
    return record
