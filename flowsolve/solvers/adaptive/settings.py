"""The options of `solve` that adaptive solvers read."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from flowsolve.arrays.types import Array, State
from flowsolve.checks import positive_number, whole_number
from flowsolve.plans.ivp import IVP
from flowsolve.solvers.adaptive.events import Event, read_events


@dataclass(frozen=True)
class Settings:
    """The checked options of one solve. `solve` documents them."""

    rtol: float | None = None
    atol: State = None
    max_calls: int = 100_000
    max_step: float = math.inf
    first_step: float | None = None
    event: tuple[Event, ...] = ()
    dense: bool = False
    adjoint: Iterable[Array] | bool | None = None
    per_sample: Iterable[str] | bool = False
    jac: Any = None
    jac_sparsity: Any = None
    save_at: Any = None

    @classmethod
    def read(cls, ivp: IVP) -> "Settings":
        """Check the options of a solve, in which None stands for the default."""
        grid_spec = ivp.grid_spec
        if not (grid_spec.steps is None and grid_spec.times is None and grid_spec.grid is None):
            raise ValueError(
                "an adaptive solver chooses its own steps: leave out steps=, times= and grid=, "
                "and use rtol=, span= and save_at="
            )

        given = {name: value for name, value in ivp.options.items() if value is not None}
        if np.ndim(given.get("rtol", 0)) > 0:
            given["rtol"] = float(np.min(given["rtol"]))  # the tightest serves every entry
        for name, also_valid in (("rtol", 0), ("max_step", math.inf), ("first_step", None)):
            if name in given and given[name] != also_valid:
                given[name] = positive_number(name, given[name])
        if "max_calls" in given:
            given["max_calls"] = whole_number("max_calls", given["max_calls"])
        if "event" in given:
            given["event"] = read_events(given["event"])
        return cls(**given)

    @property
    def asks_for_adjoint(self) -> bool:
        """Whether `adjoint` is True or a list of tensors."""
        return self.adjoint is not None and self.adjoint is not False


OPTIONS = tuple(field.name for field in fields(Settings))
