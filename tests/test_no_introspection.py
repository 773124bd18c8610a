"""A result depends only on the arguments, so the source never looks behind them.

ruff's banned-api rule cannot check this: it sees neither attributes of values nor wildcards.
"""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SOURCES = sorted([*ROOT.glob("flowsolve/**/*.py"), *ROOT.glob("flowsolve_torch/**/*.py")])

# These read the stack, the heap, closure cells or a tensor's place in memory.
BANNED_NAMES = {
    "currentframe",
    "f_locals",
    "_getframe",
    "get_objects",
    "__closure__",
    "storage_offset",
}
# Their private names are banned. `xp` is a backend's array library, which may be torch.
LIBRARIES = {"torch", "torchdiffeq", "xp"}
# torch has no public hook for the end of a backward pass, which eval mode must outlast.
EXCEPTIONS = {"flowsolve_torch/models/modes.py": "torch.autograd.Variable._execution_engine"}


def attribute_chain(node):
    """Return the names in `a.b.c`, back to the first thing that is not a name, such as a call."""
    if isinstance(node, ast.Attribute):
        return [*attribute_chain(node.value), node.attr]
    return [node.id] if isinstance(node, ast.Name) else []


def dotted_names(tree):
    """Yield each imported name, attribute chain and string in the code, as a list of parts."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield attribute_chain(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):  # as for getattr
            yield [node.value]


def is_banned(parts):
    if BANNED_NAMES.intersection(parts):
        return True

    is_in_library = False
    for part in parts:
        if is_in_library and part.startswith("_") and not part.endswith("__"):
            return True
        is_in_library = is_in_library or part in LIBRARIES
    return False


def banned_uses(code):
    return sorted({".".join(parts) for parts in dotted_names(ast.parse(code)) if is_banned(parts)})


def test_the_source_uses_no_banned_name():
    found = []
    for path in SOURCES:
        file = path.relative_to(ROOT).as_posix()
        for use in banned_uses(path.read_text()):
            if file not in EXCEPTIONS or not use.startswith(EXCEPTIONS[file]):
                found.append(f"{file}: {use}")
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    "code",
    [
        "from inspect import currentframe",
        "frame.f_locals",
        "sys._getframe(1)",
        "gc.get_objects()",
        "getattr(function, '__closure__')",
        "timesteps[0].storage_offset()",
        "import torch._dynamo",
        "torch.autograd.Variable._execution_engine",
        "backend.xp._C",
        "from torchdiffeq._impl import rk_common",
    ],
)
def test_the_check_finds(code):
    assert banned_uses(code)
