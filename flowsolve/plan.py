"""A plan: the table of coefficients that a solver computes for one grid.

The executor keeps a tape x_0, N_0, x_1, N_1, ...: the state given to each model call, and that
call's output in the row's form. A row is a weighted sum over the tape, addressed by lag: 0 is the
newest output, 1 the state it came from, 2 the output before, and so on. Lags let equal steps
share one row.
"""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from flowsolve.backends import Terms
from flowsolve.ode import ODE, Form, LinearODE
from flowsolve.propagators import Green

OUTPUT, STATE = 0, 1


@dataclass(frozen=True)
class Row:
    """What follows one model call."""

    form: Form
    next: Terms
    """The state for the next call; in the last row, the result."""
    reached: tuple[Terms | None, ...] = (None,)
    """The states at the nodes that this call completes. None stands for `next`."""

    lags: int = field(init=False, repr=False)
    """The lags that the row reads, as a bit mask."""

    def __post_init__(self) -> None:
        read = {lag for terms in (self.next, *self.reached) for lag, _ in terms or ()}
        self.__dict__["lags"] = sum(1 << lag for lag in read)


@dataclass(frozen=True)
class Report:
    """What `calibrate` measured on samples that it did not fit."""

    error: float
    """The plan's RMS distance from the converged solution."""
    default_error: float
    """The same for the default solver with as many calls."""
    fitted: bool
    """False if the fit did not beat the default, so that the plan is the default's."""
    model: str
    state_shape: tuple[int, ...]
    fit_samples: int
    validation_samples: int
    cost: int
    """Single-sample model calls spent, references included."""

    @property
    def gain(self) -> float:
        return self.default_error / self.error if self.error else 1.0

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse a sample, or a batch of samples, of another shape than the fit saw."""
        if self.fitted and shape and self.state_shape not in (shape, shape[1:]):
            raise ValueError(
                f"this plan was fitted to samples of shape {self.state_shape}, and on a state of "
                f"shape {shape} it may be far worse than the default solver; calibrate at this "
                "size, or insist with plan.for_any_shape()"
            )

    def __str__(self) -> str:
        outcome = f"{self.gain:.2f}x lower" if self.fitted else "no gain, so the default is kept"
        return (
            f"error {self.error:.3g} against the default's {self.default_error:.3g} ({outcome}) "
            f"on {self.validation_samples} held-out samples; fitted to {self.model} on "
            f"{self.fit_samples} samples of shape {self.state_shape} with {self.cost:,} calls"
        )


@dataclass(frozen=True, repr=False)
class Plan:
    """A solver fixed to one grid. Pass it as `solver=`."""

    times: tuple[float, ...]
    """The grid's nodes."""
    query_times: tuple[float, ...]
    """The time that the model is told at each call."""
    rows: tuple[Row, ...]
    convergence_order: int
    schedule: str = "rf"
    fingerprint: tuple[float, ...] = ODE.schedule.fingerprint
    report: Report | None = None
    green: Green | None = None
    """The Green's function of the `LinearODE` whose A the weights hold, if any."""
    programs: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def calls(self) -> int:
        return len(self.rows)

    @property
    def span(self) -> tuple[float, float]:
        return self.times[0], self.times[-1]

    def for_any_shape(self) -> "Plan":
        """The same weights without the report, and so for samples of any shape."""
        return replace(self, report=None)

    def check_ode(self, ode: ODE) -> None:
        """Refuse an ODE that the weights were not made for."""
        if self.green is not None and self.green != ode.green():
            raise ValueError("this plan's weights hold another A; make a plan for this ODE")
        if isinstance(ode, LinearODE) and isinstance(self.rows[0].form, tuple):
            raise ValueError("this plan was made for a flow; make a plan for this LinearODE")
        if not all(
            math.isclose(ours, theirs, rel_tol=1e-3, abs_tol=1e-7)
            for ours, theirs in zip(self.fingerprint, ode.schedule.fingerprint, strict=True)
        ):
            raise ValueError(
                f"this plan was made for the schedule {self.schedule!r}, and the model's "
                f"({ode.schedule.name!r}) differs; make or calibrate a plan for this model"
            )

    def to_dict(self) -> dict[str, Any]:
        """The plan as plain JSON values."""
        from flowsolve.plan_format import encode

        return encode(self)

    @staticmethod
    def from_dict(document: Mapping[str, Any]) -> "Plan":
        from flowsolve.plan_format import decode

        return decode(document)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the plan as JSON. An existing file is kept unless `overwrite` is set."""
        from flowsolve.plan_format import save

        save(self, path, overwrite)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        from flowsolve.plan_format import load

        return load(path)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "programs": {}}

    def __repr__(self) -> str:
        return f"<Plan of {self.calls} calls over {self.span} on {self.schedule}>"
