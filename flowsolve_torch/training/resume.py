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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout
from torch import Tensor, nn

from flowsolve.equations.metadata import metadata_of
from flowsolve.files import write_atomically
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
    weights_to_store,
)
from flowsolve_torch.training.fingerprints import Fingerprint, Sketch, gives_output, network_output
from flowsolve_torch.training.history import History
from flowsolve_torch.training.inputs import (
    Columns,
    Folder,
)
from flowsolve_torch.training.processes import mixed_precision, processes

_LOCK = ".flowsolve.lock"
# The entry of `run.json` that numbers the defaults with which a run began. 0.2 wrote none.
_DEFAULTS = "defaults"
_CURRENT_DEFAULTS = 2
_DESCRIPTIONS = {"solutions": "solutions (the teacher's output, or the solver)"}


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
    _write_settings(folder, kind, fingerprint, _CURRENT_DEFAULTS)


def _continue_run(folder: Path, kind: str, fingerprint: Fingerprint, resume: bool) -> None:
    """Raise unless the folder's run is this one, or the user says so of what cannot be checked."""
    stored = read_settings(folder, kind)
    differences = [_DESCRIPTIONS.get(name, name) for name in fingerprint.differences(stored)]
    if differences:
        raise ValueError(
            f"{folder} holds a run that differs in its {', '.join(differences)}; repeat the same "
            "call to resume it, or name another folder"
        )

    for draft in folder.rglob(".*.safetensors.*.tmp"):  # left by a kill in the middle of a write
        draft.unlink()

    doubt = fingerprint.doubt(stored)
    if doubt and not _holds_work(folder):  # killed before it stored anything: nothing to mix up
        _write_settings(folder, kind, fingerprint, stored.get(_DEFAULTS))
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


def _write_settings(
    folder: Path, kind: str, fingerprint: Fingerprint, defaults: int | None
) -> None:
    document = {
        "kind": kind,
        "version": VERSION,
        _DEFAULTS: defaults,
        **fingerprint.to_json(),
    }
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


def is_run_of_0_2(folder: Folder) -> bool:
    """Return whether flowsolve 0.2 or earlier began the run in a folder."""
    if folder is not None:
        with suppress(OSError, ValueError, TypeError):  # `claim_folder` will say what is wrong
            return dict(json.loads((Path(folder) / SETTINGS).read_bytes())).get(_DEFAULTS) is None
    return False


def is_complete(folder: Path | None, steps: int) -> bool:
    """Return whether the folder holds a result that a call with these steps would not extend."""
    if folder is None or not is_finished(folder):
        return False
    _, header = load_tensors(folder / MODEL, "model")
    return _planned_steps(folder, header, steps) >= steps


def _planned_steps(folder: Path, header: Header, steps: int) -> int:
    """Return the steps that a result was asked for. Version 1 has them only in `run.json`."""
    return header.get("steps") or original_steps(folder, steps)


def initial_output(
    net: nn.Module, model: nn.Module, example: Columns, folder: Path
) -> Sketch | None:
    """Return the output to compare with the one that the run in `folder` started from.

    Return None if the network has the very weights that this run ended with, as it has when a
    notebook's cell is run again.
    """
    if is_finished(folder) and (folder / SETTINGS).exists():
        result, _ = load_tensors(folder / MODEL, "model")
        if digest_weights(weights_to_store(net)) == digest([result]):
            return None
    return network_output(model, example)


def save_result(
    net: nn.Module,
    model: nn.Module,
    folder: Path,
    steps: int,
    history: History,
    example: Columns | None,
) -> None:
    """Store the result of a run that was asked for `steps`, and remove its checkpoint."""
    entries: Header = {"steps": steps, "step": history.steps}
    if example:
        entries["output"] = network_output(model, example)
        entries["mixed precision"] = mixed_precision() is not None

    save_tensors(folder / HISTORY, "history", history.tensors())
    save_model(net, folder, **entries)  # last, since this file marks the run as finished
    (folder / CHECKPOINT).unlink(missing_ok=True)


def load_result(
    net: nn.Module, model: nn.Module, folder: Path, steps: int, example: Columns | None
) -> tuple[History, int]:
    """Load the result of a finished run into `net`, which must then give the stored output.

    Returns:
        The run's history, and the steps that it was asked for. A callback may have stopped it
        before that.
    """
    _, header = load_tensors(folder / MODEL, "model")
    planned_steps = _planned_steps(folder, header, steps)
    if planned_steps > steps:
        raise ValueError(
            f"{folder} holds a run that differs in its steps, of which it has {planned_steps}; ask "
            "for as many to load it, or for more to extend it"
        )

    weights_before = copy.deepcopy(weights_to_store(net))
    metadata_before = metadata_of(net)
    load(folder, net)

    # This shows a change of code even if the last layer starts at zero and hid it at the start.
    stored_output = header.get("output")
    was_mixed = header.get("mixed precision", False)
    if example and stored_output and not gives_output(model, example, stored_output, was_mixed):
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
