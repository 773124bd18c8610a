"""From what a network returns to what it predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class OutputFormat:
    prediction: str
    is_reversed: bool
    """Whether a velocity points from data to noise, as it does on a clock that falls."""
    has_variance: bool = False
    """Whether a learned variance may follow the prediction's channels."""

    @property
    def sign(self) -> float:
        return -1.0 if self.is_reversed and self.prediction == "velocity" else 1.0

    def without_variance(self, output: Tensor, state_shape: Sequence[int]) -> Tensor:
        if self.has_variance and output.ndim == len(state_shape) > 1:
            channels = state_shape[1]
            return output[:, :channels] if output.shape[1] == 2 * channels else output
        return output

    def read(self, output: Tensor, state_shape: Sequence[int]) -> Tensor:
        """The prediction alone, in flowsolve's time."""
        output = self.without_variance(output, state_shape)
        return output if self.sign == 1 else -output
