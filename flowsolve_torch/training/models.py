"""Trained networks: saving, loading, and the record that they carry."""

import json
import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from flowsolve.equations.records import BUFFER, Record, find_buffer, record_of
from flowsolve_torch.networks import MLP, Network
from flowsolve_torch.training.randomness import seeded
from flowsolve_torch.training.storage import Facts, load_tensors, save_tensors
from flowsolve_torch.unet import UNet

MODEL = "model.safetensors"
_REBUILT: dict[str, type[Network]] = {"mlp": MLP, "unet": UNet}


def set_record(net: nn.Module, record: Record) -> None:
    """A `Network`'s `state_dict` holds the record. That of a user's class keeps its own keys."""
    if (old := find_buffer(net)) is not None:  # perhaps of a network that `net` wraps
        for module in net.modules():
            if getattr(module, BUFFER, None) is old:
                _keep(module, None)
    if not record:
        return
    if not hasattr(net, BUFFER):
        net.register_buffer(BUFFER, None, persistent=False)
    is_hooked = _one_time_a_sample in net._forward_pre_hooks.values()
    if "sample_steps" in record and not (is_hooked or isinstance(net, Network)):
        net.register_forward_pre_hook(_one_time_a_sample)
    text = json.dumps(record, sort_keys=True).encode()
    _keep(net, torch.tensor(list(text), dtype=torch.uint8, device=next(net.parameters()).device))


def _keep(net: nn.Module, stored: Tensor | None) -> None:
    if isinstance(net, Network):
        net.keep_record(stored)
    else:
        setattr(net, BUFFER, stored)


def weights_of(net: nn.Module) -> dict[str, Tensor]:
    """The `state_dict` without any record."""
    return {name: value for name, value in net.state_dict().items() if not name.endswith(BUFFER)}


def _one_time_a_sample(net: nn.Module, arguments: tuple[object, ...]) -> tuple[object, ...]:
    """`solve` passes a bare network one t for the batch; it was trained with one a sample."""
    match arguments:
        case (Tensor() as x, Tensor(ndim=0) as t, *others):
            return x, t.expand(len(x)), *others
    return arguments


def is_finished(folder: Path | None) -> bool:
    return folder is not None and (folder / MODEL).exists()


def save(net: nn.Module, folder: Path, **facts: object) -> None:
    for name, kind in _REBUILT.items():
        facts[name] = net.arguments() if isinstance(net, kind) and type(net) is kind else None
    save_tensors(folder / MODEL, "model", weights_of(net), record=record_of(net), **facts)


def load(path: str | os.PathLike[str], net: nn.Module | None = None) -> nn.Module:
    """The network that a run left in its `out` folder, in eval mode. A student keeps its plan.

    An `MLP` or `UNet` is rebuilt. For any other class, pass an instance as `net` to be filled.
    """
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
            net = _REBUILT[name](**facts[name]).to(weights["head.weight"].dtype)
    # Checked first, as load_state_dict overwrites the weights that fit before it complains.
    ours = weights_of(net)
    odd = ours.keys() ^ weights.keys() or [
        name for name in ours if not is_lazy(ours[name]) and ours[name].shape != weights[name].shape
    ]
    if odd:
        raise ValueError(
            f"{path} holds the weights of another architecture, which differs in {min(odd)}; "
            "build the network as it was trained"
        )
    net.load_state_dict(weights)
    set_record(net, facts["record"] if facts["version"] > 1 else _record_of_version_1(file, facts))
    return net.eval()


def _record_of_version_1(file: Path, facts: Facts) -> Record:
    record = Record(sample_steps=facts["sample_steps"]) if facts["sample_steps"] else Record()
    with suppress(OSError, ValueError):  # only the settings of `train` tell of a source
        settings = json.loads(file.with_name("run.json").read_bytes())
        if settings.get("kind") == "train" and settings.get("source"):
            record["own_source"] = True
    return record
