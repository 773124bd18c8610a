"""Atomic file writes: a crash leaves the old file or the new one, and never half a file."""

import os
from pathlib import Path


def check_writable(path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Raise the error that `write_atomically` would, so that a long job can fail before it runs."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file in it")
    if path.exists() and not overwrite:
        raise FileExistsError(
            f"{path} exists; choose another name, or pass overwrite=True (--overwrite)"
        )
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist; create it first")


def write_atomically(path: str | os.PathLike[str], data: bytes, *, overwrite: bool = False) -> None:
    """Write the bytes to a temporary file beside `path`, and then rename that file to `path`."""
    check_writable(path, overwrite=overwrite)
    target = Path(path).resolve()
    temporary = target.with_name(f".{target.name}.{os.urandom(4).hex()}.tmp")

    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
