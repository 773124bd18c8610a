"""The `flowsolve` command. Its commands are thin over the library."""

import sys
import traceback
from collections.abc import Sequence

from flowsolve.cli.arguments import make_parser

_INTERRUPTED = 130  # as a shell reports Ctrl-C


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args((sys.argv[1:] if argv is None else argv) or ["--help"])
    try:
        arguments.run(arguments)
    except (Exception, KeyboardInterrupt) as error:
        if arguments.traceback:
            raise
        if isinstance(error, KeyboardInterrupt):
            print("flowsolve: interrupted", file=sys.stderr)
            return _INTERRUPTED
        print(f"flowsolve: error: {_describe(error)}", file=sys.stderr)
        return 1
    return 0


def _describe(error: Exception) -> str:
    """flowsolve's own errors explain themselves. One from a model needs its type and place."""
    if isinstance(error, ModuleNotFoundError):
        return (
            f"this needs {error.name}. All that the commands use comes with flowsolve's [all] "
            'extra, as in pip install ".[all]"'
        )
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return "out of memory; ask for fewer or smaller samples"
    *_, (frame, line) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__", "").startswith(("flowsolve.", "flowsolve_torch.")):
        return str(error)
    hint = "If the model takes tensors, pass --torch. " if "numpy.ndarray" in str(error) else ""
    place = f"{frame.f_code.co_filename}, line {line}"
    return (
        f"{type(error).__name__} in {place}: {error}\n{hint}--traceback shows the whole way there"
    )
