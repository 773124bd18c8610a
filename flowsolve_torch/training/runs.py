"""A run's folder: one run at a time works in it, and only the same run may go on with it."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from flowsolve.files import write_atomically
from flowsolve_torch.training.fingerprints import differ
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.storage import SETTINGS, VERSION, Facts, parse_facts

_LOCK = ".flowsolve.lock"


@dataclass(frozen=True)
class Identity:
    """What decides a run's result."""

    settings: Mapping[str, object] = field(default_factory=dict)
    """Always compared. A folder that lacks one has None, so a new option's default is None."""
    fingerprints: Mapping[str, object] = field(default_factory=dict)
    """Compared where both runs have one: None could not be taken, and version 1 has none."""

    def __or__(self, other: "Identity") -> "Identity":
        return Identity(
            {**self.settings, **other.settings}, {**self.fingerprints, **other.fingerprints}
        )

    def changes_from(self, stored: Facts) -> list[str]:
        """The settings that differ; if none does, the fingerprints."""
        taken = stored.get("fingerprints", {})
        changed = [name for name, ours in self.settings.items() if differ(stored.get(name), ours)]
        return changed or [
            name
            for name, ours in self.fingerprints.items()
            if None not in (ours, taken.get(name)) and differ(taken[name], ours)
        ]


def read_settings(folder: Path, kind: str) -> Facts:
    if not (folder / SETTINGS).is_file():
        raise FileNotFoundError(f"{folder} holds no run; name the folder that was given as out=")
    return parse_facts(folder / SETTINGS, kind, (folder / SETTINGS).read_bytes())


@contextmanager
def claimed(folder: Path, kind: str, identity: Identity) -> Iterator[None]:
    """Hold the folder for all processes: start a run in it, or check that its run is this one."""
    state = processes()
    with _held(folder, kind, identity) if state.is_main else nullcontext():
        state.wait_for_all()
        yield
        state.wait_for_all()


@contextmanager
def _held(folder: Path, kind: str, identity: Identity) -> Iterator[None]:
    if folder.is_file():
        raise FileExistsError(f"{folder} is a file; name a new or empty folder")
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder) if os.access(folder, os.W_OK) else nullcontext():
        if (folder / SETTINGS).exists():
            _rejoin(folder, kind, identity)
        else:
            _start(folder, kind, identity)
        try:
            yield
        except BaseException:
            _vacate_if_unused(folder)
            raise


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system releases the lock when its process dies, so a kill leaves no stale one."""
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


def _start(folder: Path, kind: str, identity: Identity) -> None:
    if any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise FileExistsError(f"{folder} holds other files; name a new or empty folder")
    document = {"kind": kind, "version": VERSION, **identity.settings}
    document["fingerprints"] = identity.fingerprints
    write_atomically(folder / SETTINGS, json.dumps(document, indent=1).encode())


def _rejoin(folder: Path, kind: str, identity: Identity) -> None:
    if changed := identity.changes_from(read_settings(folder, kind)):
        raise ValueError(
            f"{folder} holds a run that differs in its {', '.join(changed)}; repeat the same "
            "call to resume it, or name another folder"
        )
    for draft in folder.glob(".*.safetensors.*.tmp"):  # what a kill in mid-write leaves
        draft.unlink()


def _vacate_if_unused(folder: Path) -> None:
    """Take back a claim that no work has followed, so that a corrected call can use the folder."""
    entries = sorted(folder.rglob("*"), reverse=True)  # a folder after its contents
    if {entry for entry in entries if not entry.is_dir()} <= {folder / SETTINGS, folder / _LOCK}:
        (folder / SETTINGS).unlink(missing_ok=True)
        for entry in filter(Path.is_dir, entries):
            with suppress(OSError):
                entry.rmdir()
