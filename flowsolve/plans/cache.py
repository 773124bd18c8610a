"""The one cache: programs, and the plans of distilled models, by all that they were made from.

Programs that belong to an object, a plan or an ODE with a large A, are dropped when it is.
"""

import weakref
from dataclasses import fields, is_dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from flowsolve.arrays.host import is_compiling
from flowsolve.plans.program import Program

if TYPE_CHECKING:
    from flowsolve.plans.plan import Plan

_MAX_ENTRIES, _MAX_CALLS = 64, 10_000
_programs: dict[int, dict[object, "Program | Plan"]] = {}
"""By the owner's id, or 0."""


def find(owner: object, key: object) -> Any:
    """What was kept under this key, or None."""
    owned = _programs.get(0 if owner is None else id(owner))
    try:
        return None if owned is None else owned.get(key)
    except TypeError:  # a user's grid or solver that cannot be hashed
        return None


def keep(owner: object, key: object, program: "Program | Plan", *, alone: bool = False) -> None:
    """`alone` drops the owner's other programs."""
    is_bounded = owner is None or alone  # a plan's programs are no larger than the plan
    if is_compiling() or (is_bounded and len(program.query_times) > _MAX_CALLS):
        return
    address = 0 if owner is None else id(owner)
    if address not in _programs and owner is not None:
        weakref.finalize(owner, _programs.pop, address, None)
    owned = _programs.setdefault(address, {})
    if alone or len(owned) >= _MAX_ENTRIES:
        owned.clear()
    owned[key] = program


def clear() -> None:
    for owned in list(_programs.values()):
        owned.clear()


def cannot_change(value: object) -> bool:
    """Whether a solver or a grid is plain values and our own code, so that it may be a key.

    A user's function or object may give other results tomorrow, and still be equal to itself.
    """
    if isinstance(value, tuple):
        return all(map(cannot_change, value))
    if not getattr(value, "__module__", "").startswith("flowsolve."):
        return value is None or isinstance(value, int | float | str | np.number)
    if is_dataclass(value):
        return all(cannot_change(getattr(value, field.name)) for field in fields(value))
    return isinstance(value, FunctionType) and value.__closure__ is None
