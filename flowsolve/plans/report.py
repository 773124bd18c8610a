"""What a calibrated plan says about itself."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from flowsolve.equations.base import ODE
from flowsolve.equations.settings import Setting, roundoff_of, setting_of


class Scope(NamedTuple):
    """What a fit holds for, as far as is known."""

    sizes: tuple[float, ...] = ()
    """The fewest and the most values in a sample, if more than one shape will do."""
    guidance: tuple[float, ...] = ()
    network: tuple[float, ...] = ()
    projected: tuple[float, ...] = ()
    roundoff: tuple[float, ...] = ()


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
    scope: Scope | None = None

    @property
    def gain(self) -> float:
        return self.default_error / self.error if self.error else 1.0

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse a sample, or a batch of samples, of another shape than the fit saw."""
        low, high = (self.scope and self.scope.sizes) or (0, -1)
        is_in_range = low <= math.prod(shape[1:] if len(shape) > 1 else shape) <= high
        sample = shape[1:] if len(shape) > len(self.state_shape) else shape
        if self.fitted and shape and not (is_in_range or sample == self.state_shape):
            raise ValueError(
                f"this plan was fitted to samples of shape {self.state_shape}, and on a state of "
                f"shape {shape} it may be far worse than the default solver; calibrate at this "
                "size, or insist with the plan's or profile's for_any_shape()"
            )

    def check_dtypes(self, dtypes: Iterable[object]) -> None:
        """Refuse a state whose round-off the weights would magnify."""
        if self.fitted and self.scope and (roundoff_of(dtypes),) > (self.scope.roundoff or (1,)):
            raise ValueError(
                "this plan was fitted in a higher precision, and would magnify this state's "
                "round-off beyond the default solver's error; calibrate in this dtype, take fewer "
                "steps, or insist with the plan's or profile's for_any_shape()"
            )

    def bearing(self, roundoff: float) -> "Report":
        """The same, for weights that hold up to this round-off."""
        return replace(self, scope=(self.scope or Scope())._replace(roundoff=(roundoff,)))

    def mismatch(self, ode: ODE) -> str | None:
        """What the fit saw, in words, if this model tells of another setting."""
        if not (self.fitted and self.scope):
            return None
        setting, project = setting_of(ode.model), getattr(ode, "project", None)
        return Setting(*self.scope[1:]).mismatch(setting.under(project) if project else setting)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "Report":
        scope = Scope(*map(tuple, fields["scope"])) if "scope" in fields else None
        return Report(**{**fields, "state_shape": tuple(fields["state_shape"]), "scope": scope})

    def __str__(self) -> str:
        outcome = f"{self.gain:.2f}x lower" if self.fitted else "no gain, so the default is kept"
        return (
            f"error {self.error:.3g} against the default's {self.default_error:.3g} ({outcome}) "
            f"on {self.validation_samples} held-out samples; fitted to {self.model} on "
            f"{self.fit_samples} samples of shape {self.state_shape} with {self.cost:,} calls"
        )
