"""The options of `solve` that every adaptive solver reads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields

from flowsolve.arrays.aliases import Array, Model, State
from flowsolve.checks import positive_number, whole_number
from flowsolve.plans.ivp import IVP


@dataclass(frozen=True)
class Settings:
    rtol: float | None = None
    atol: State = None
    max_calls: int = 100_000
    max_step: float = math.inf
    first_step: float | None = None
    event: Model | None = None
    dense: bool = False
    adjoint: Iterable[Array] | bool | None = None

    @classmethod
    def read(cls, ivp: IVP) -> "Settings":
        """None stands for the default."""
        layout = ivp.layout
        if not (layout.steps is None and layout.times is None and layout.grid is None):
            raise ValueError(
                "an adaptive solver chooses its own steps: leave out steps=, times= and grid=, "
                "and use rtol=, span= and save_at="
            )
        given = {
            name: value
            for name, value in ivp.options.items()
            if name in OPTIONS and value is not None and value is not False
        }
        for name, harmless in (("rtol", 0), ("max_step", math.inf), ("first_step", None)):
            if name in given and given[name] != harmless:
                given[name] = positive_number(name, given[name])
        if "max_calls" in given:
            given["max_calls"] = whole_number("max_calls", given["max_calls"])
        if "event" in given and not callable(given["event"]):
            raise TypeError(f"event must be a function of (x, t), not {given['event']!r}")
        return cls(**given)


OPTIONS = tuple(field.name for field in fields(Settings))
