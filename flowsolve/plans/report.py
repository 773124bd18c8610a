"""What a calibrated plan says about itself."""

from dataclasses import dataclass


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
