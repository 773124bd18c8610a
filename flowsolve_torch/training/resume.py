"""A run's folder: who may work in it, and whether a call continues the run that it holds.

Resuming has two parts.

1. `claim_folder` locks the folder. The first call writes its `Fingerprint` to `run.json`, and
   each later call must match that. What cannot be compared needs `resume=True`.
2. The call then does all its work again, and skips whatever it finds stored: a shard of pairs, a
   finished model (`load_result`), or the steps up to a checkpoint. No generator state is stored,
   because each random number depends only on the seed and its position in the run.
"""

import copy
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from flowsolve.equations.metadata import metadata_of
from flowsolve.files import write_atomically
from flowsolve_torch.models.built_in import MOMENTS, uncompiled
from flowsolve_torch.models.modes import EvalMode
from flowsolve_torch.training.checkpoints import (
    CHECKPOINT,
    HISTORY,
    MODEL,
    SETTINGS,
    VERSION,
    Header,
    digest,
    digest_weights,
    is_finished,
    load,
    load_tensors,
    load_weights,
    parse_header,
    save_model,
    save_tensors,
    set_metadata,
    weights_of,
)
from flowsolve_torch.training.history import History
from flowsolve_torch.training.inputs import (
    Columns,
    conditions_in,
    output_of,
    to_device,
    working_dtype,
)
from flowsolve_torch.training.processes import device_of, mixed_precision, on_device, processes
from flowsolve_torch.training.randomness import CPU, seeded

Sketch = dict[str, list[float]]
"""A few random projections of a tensor, which can be compared up to rounding."""

_LOCK = ".flowsolve.lock"
_PROJECTIONS = 8
# Outputs that differ by more than this fraction come from different functions. It leaves room for
# the reduced precision of some accelerators' float32.
_ROUNDING = 3e-3
# The initial output must agree more closely, as fine-tuned weights may be near their origin.
# A false alarm here only asks for resume=True.
_INITIAL_ROUNDING = 1e-5
_HALF_ROUNDING = 5e-2  # the same for a pass in mixed precision: a few times bfloat16's epsilon
_DESCRIPTIONS = {"solutions": "solutions (the teacher's output, or the solver)"}


@dataclass(frozen=True)
class Fingerprint:
    """All that decides the result of a run, as JSON values by name. Join two with `|`."""

    settings: Mapping[str, object] = field(default_factory=dict)
    """Always compared. A folder that lacks one has None, so a new option's default is None."""
    extras: Mapping[str, object] = field(default_factory=dict)
    """Compared only if both runs have a value, since older folders have fewer."""
    unchecked: frozenset[str] = frozenset()
    """The names of the inputs that cannot be compared, such as a dataset or a function."""
    initial_output: Sketch | None = None
    """One output of the network before training. A new random initialisation may change it, so
    `resume=True` overrules a difference."""

    def __or__(self, other: "Fingerprint") -> "Fingerprint":
        return Fingerprint(
            settings={**self.settings, **other.settings},
            extras={**self.extras, **other.extras},
            unchecked=self.unchecked | other.unchecked,
            initial_output=self.initial_output or other.initial_output,
        )

    def to_json(self) -> Header:
        """Return the entries of `run.json`."""
        return {
            **self.settings,
            "fingerprints": self.extras,
            "unchecked": sorted(self.unchecked),
            "initial output": self.initial_output,
        }

    def differences(self, stored: Header) -> list[str]:
        """Return the names of what is known to differ from the run in `run.json`."""
        changed_kind = self.unchecked ^ set(stored.get("unchecked", self.unchecked))
        if changed_kind:  # such as a dataset in place of an array
            return sorted(changed_kind)

        changed = [name for name, ours in self.settings.items() if _differ(stored.get(name), ours)]
        if changed:
            return changed

        extras = stored.get("fingerprints", {})
        return [
            name
            for name, ours in self.extras.items()
            if ours is not None and extras.get(name) is not None and _differ(extras[name], ours)
        ]

    def doubt(self, stored: Header) -> str | None:
        """Return why a run with no known difference may still be another one, if it may."""
        if self.unchecked:
            return (
                f"its {' and '.join(sorted(self.unchecked))} cannot be compared with this call's, "
                "as only plain arrays can be, and not datasets, loaders or functions"
            )

        stored_output = stored.get("initial output")
        is_comparable = stored_output and self.initial_output
        if is_comparable and _differ(stored_output, self.initial_output, _INITIAL_ROUNDING):
            return (
                "it started from a network with another output. This one may have other pretrained "
                "weights or other code. Or it only has the weights that an interrupted call left, "
                "or another random initialisation (to avoid that, call torch.manual_seed before "
                "you build it)"
            )
        return None


def sketch(output: Tensor) -> Sketch:
    """Return a few random projections of a tensor."""
    values = output.detach().cpu().double().reshape(-1).numpy()
    random = np.random.RandomState(0)  # NumPy keeps this generator's stream fixed
    return {"sketch": [float(values @ random.randn(len(values))) for _ in range(_PROJECTIONS)]}


def _differ(stored: object, ours: object, tolerance: float = _ROUNDING) -> bool:
    """Return whether a stored value differs from ours: exactly, or for sketches beyond rounding."""
    match stored, ours:
        case {"sketch": old}, {"sketch": new}:
            return bool(np.linalg.norm(np.subtract(old, new)) > tolerance * np.linalg.norm(old))
    return bool(stored != json.loads(json.dumps(ours)))


def network_fingerprint(net: nn.Module) -> Fingerprint:
    """Return what can be read off a network without calling it, apart from its weights' values."""
    shapes = {
        name: str(list(weight.shape))
        for name, weight in weights_of(net).items()
        if not name.endswith(MOMENTS)  # which training may add to a built-in network
    }
    trained = [
        f"{name} {weight.dtype}" for name, weight in net.named_parameters() if weight.requires_grad
    ]
    torch_layers = [
        type(module).__name__
        for module in net.modules()
        if type(module).__module__.startswith("torch.nn.") and not list(module.children())
    ]
    # Dropout does not show in the stored output, which is taken in eval mode.
    dropout_rates = [
        f"{place}.{name} {value:g}"
        for place, module in net.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, float) and (name == "p" or "drop" in name)
    ]
    extras = {
        "network's trained weights": trained,
        "network's layers": digest([], " ".join(torch_layers)),
        "network's dropout": sorted(dropout_rates),
    }
    return Fingerprint({"network": shapes}, extras)


def network_output(net: nn.Module, example: Columns) -> Sketch:
    """Return a sketch of one forward pass, on fixed noise and with the conditions of `example`.

    The pass runs in eval mode and in the precision of training, which some layers require. It
    leaves the network's mode and the random generators as they were.
    """
    net = uncompiled(net)  # or this one pass would be compiled too
    with on_device(net), EvalMode(net), torch.inference_mode(False), torch.no_grad():
        device = device_of(net)
        precision = mixed_precision()
        autocast = torch.autocast(
            device.type, precision, enabled=precision is not None, cache_enabled=False
        )
        with seeded(0, device):
            noise = torch.randn(example["data"].shape, dtype=torch.float32, device=CPU)
            batch = to_device(example | {"data": noise}, device, working_dtype(net))
            x = batch["data"]
            t = torch.linspace(0.02, 0.98, len(x)).to(x)
            with autocast:
                output = net(x, t, **conditions_in(batch))
    return sketch(output_of(output, x))


@contextmanager
def claim_folder(
    folder: Path, kind: str, fingerprint: Fingerprint, resume: bool = False
) -> Iterator[None]:
    """Hold a folder for all processes: start a run in it, or check that its run is this one.

    Raises:
        FileExistsError: If the folder holds other files, or another run is working in it.
        ValueError: If it holds another run, or may hold one and `resume` is false.
    """
    group = processes()
    if not group.is_main:
        group.wait_for_all()
        yield
        group.wait_for_all()
        return

    if folder.is_file():
        raise FileExistsError(f"{folder} is a file; name a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)

    with _lock(folder):
        if (folder / SETTINGS).exists():
            _continue_run(folder, kind, fingerprint, resume)
        else:
            _start_run(folder, kind, fingerprint)

        try:
            group.wait_for_all()
            yield
            group.wait_for_all()
        except BaseException:
            if not _holds_work(folder):
                _release(folder)
            raise


def _start_run(folder: Path, kind: str, fingerprint: Fingerprint) -> None:
    if any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise FileExistsError(f"{folder} holds other files; name a new or empty folder")
    _write_settings(folder, kind, fingerprint)


def _continue_run(folder: Path, kind: str, fingerprint: Fingerprint, resume: bool) -> None:
    """Raise unless the folder's run is this one, or the user says so of what cannot be checked."""
    stored = read_settings(folder, kind)
    differences = [_DESCRIPTIONS.get(name, name) for name in fingerprint.differences(stored)]
    if differences:
        raise ValueError(
            f"{folder} holds a run that differs in its {', '.join(differences)}; repeat the same "
            "call to resume it, or name another folder"
        )

    for draft in folder.glob(".*.safetensors.*.tmp"):  # left by a kill in the middle of a write
        draft.unlink()

    doubt = fingerprint.doubt(stored)
    if doubt and not _holds_work(folder):  # killed before it stored anything: nothing to mix up
        _write_settings(folder, kind, fingerprint)
    elif doubt and not resume:
        raise ValueError(
            f"{folder} holds a run that may not be this one, because {doubt}. If it is the same "
            "run, pass resume=True to continue from what it stored; otherwise name another folder"
        )
    elif fingerprint.initial_output and "initial output" not in stored and not resume:
        print(
            f"{folder} was written by an earlier flowsolve, which stored no output of the "
            "network; taking it for the same network, as the settings and the data agree",
            file=sys.stderr,
        )


def _write_settings(folder: Path, kind: str, fingerprint: Fingerprint) -> None:
    document = {"kind": kind, "version": VERSION, **fingerprint.to_json()}
    write_atomically(folder / SETTINGS, json.dumps(document, indent=1).encode(), overwrite=True)


def read_settings(folder: Path, kind: str) -> Header:
    """Return the content of a folder's `run.json`."""
    path = folder / SETTINGS
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no run; name the folder that was given as out=")
    return parse_header(path, kind, path.read_bytes())


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock of a process that is killed."""
    if not os.access(folder, os.W_OK):  # a finished run can still be loaded
        yield
        return

    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(
            f"{folder} is locked, as another run is working in it; wait for that one to end, or "
            "name another folder"
        ) from None

    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()


def _holds_work(folder: Path) -> bool:
    bookkeeping = (folder / SETTINGS, folder / _LOCK)
    return any(not entry.is_dir() and entry not in bookkeeping for entry in folder.rglob("*"))


def _release(folder: Path) -> None:
    """Empty a folder that holds no work, so that a corrected call can use it."""
    (folder / SETTINGS).unlink(missing_ok=True)
    for entry in sorted(folder.rglob("*"), reverse=True):  # each folder after its contents
        if entry.is_dir():
            with suppress(OSError):
                entry.rmdir()


def check_resume(resume: Any) -> None:
    """Raise unless `resume` is a bool. Other trainers take a checkpoint's path under this name."""
    if not isinstance(resume, bool | np.bool_):
        raise TypeError(f"resume must be True or False, not {resume!r}; name the folder as out=")


def original_steps(folder: Path | None, steps: int) -> int:
    """Return the steps for a run's fingerprint: those that it first finished with, or `steps`.

    So a finished run keeps its fingerprint when it is extended with more steps.
    """
    if folder and is_finished(folder):
        with suppress(OSError, ValueError, KeyError):  # `claim_folder` will say what is wrong
            return int(json.loads((folder / SETTINGS).read_bytes())["steps"])
    return steps


def initial_output(net: nn.Module, example: Columns, folder: Path) -> Sketch | None:
    """Return the output to compare with the one that the run in `folder` started from.

    Return None if the network has the very weights that this run ended with, as it has when a
    notebook's cell is run again.
    """
    if is_finished(folder) and (folder / SETTINGS).exists():
        result, _ = load_tensors(folder / MODEL, "model")
        if digest_weights(net) == digest([result]):
            return None
    return network_output(net, example)


def save_result(
    net: nn.Module, folder: Path, steps: int, history: History, example: Columns | None
) -> None:
    """Store the result of a run that was asked for `steps`, and remove its checkpoint."""
    entries: Header = {"steps": steps, "step": history.steps}
    if example:
        entries["output"] = network_output(net, example)
        entries["mixed precision"] = mixed_precision() is not None

    save_tensors(folder / HISTORY, "history", history.tensors())
    save_model(net, folder, **entries)  # last, since this file marks the run as finished
    (folder / CHECKPOINT).unlink(missing_ok=True)


def load_result(
    net: nn.Module, folder: Path, steps: int, example: Columns | None
) -> tuple[History, int]:
    """Load the result of a finished run into `net`, which must then give the stored output.

    Returns:
        The run's history, and the steps that it was asked for. A callback may have stopped it
        before that.
    """
    _, header = load_tensors(folder / MODEL, "model")
    planned_steps = header.get("steps") or original_steps(folder, steps)
    if planned_steps > steps:
        raise ValueError(
            f"{folder} holds a run that differs in its steps, of which it has {planned_steps}; ask "
            "for as many to load it, or for more to extend it"
        )

    weights_before = copy.deepcopy(weights_of(net))
    metadata_before = metadata_of(net)
    load(folder, net)

    # This shows a change of code even if the last layer starts at zero and hid it at the start.
    stored_output = header.get("output")
    tolerance = _HALF_ROUNDING if header.get("mixed precision") or mixed_precision() else _ROUNDING
    if (
        example
        and stored_output
        and _differ(stored_output, network_output(net, example), tolerance)
    ):
        load_weights(net, weights_before, "the network")
        set_metadata(net, metadata_before)
        raise ValueError(
            f"{folder} holds a run that differs in its network, which gave another output with "
            "the same weights; name another folder, or take the weights with load(folder, net)"
        )

    tensors: dict[str, Tensor] = {}
    if (folder / HISTORY).exists():  # version 1 has none
        tensors, _ = load_tensors(folder / HISTORY, "history")
    return History.from_tensors(tensors, header.get("step") or planned_steps), planned_steps
