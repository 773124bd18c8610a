"""The options that `train`, `reflow` and `distill` share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from flowsolve.checks import positive_number, whole_number
from flowsolve_torch.training.history import Trackers, check_trackers
from flowsolve_torch.training.losses import Loss, Times, resolve_loss, resolve_times
from flowsolve_torch.training.optimizers import MakeOptimizer
from flowsolve_torch.training.processes import processes

# Limits that no real run reaches, so that a mistyped number raises at once.
MAX_STEPS = 10**9
_MAX_BATCH_SIZE = 2**22
_MAX_ACCUMULATE = 2**16

_DEFAULT_VALIDATIONS = 10
_MAX_STEPS_BETWEEN_VALIDATIONS = 1000


class LoopOptions(TypedDict, total=False):
    """The keyword arguments of every stage. `train` documents them."""

    batch_size: int
    accumulate: int
    optimizer: MakeOptimizer | None
    learning_rate: float | None
    loss: str | Loss
    weight_decay: float
    ema: float
    seed: int
    validation: Any
    validate_every: int | None
    checkpoint_every: int
    log_with: Trackers
    progress: bool
    callback: Callable[..., object] | None


class TrainOptions(LoopOptions, total=False):
    """The keyword arguments of the stages in which the user chooses how t is drawn."""

    times: str | Times


@dataclass
class TrainingConfig:
    """The number of steps and the `TrainOptions`, checked and with their defaults."""

    steps: int
    batch_size: int = 256
    accumulate: int = 1
    optimizer: MakeOptimizer | None = None
    learning_rate: float | None = None
    times: str | Times = "uniform"
    loss: str | Loss = "mse"
    weight_decay: float = 0.05
    ema: float = 0.99
    seed: int = 0
    validation: Any = None
    validate_every: int | None = None
    checkpoint_every: int = 1000
    log_with: Trackers = ()
    progress: bool = True
    callback: Callable[..., object] | None = None

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_functions()
        check_trackers(self.log_with)

    def _check_numbers(self) -> None:
        """Check each number, and make it a Python number, since JSON takes none of NumPy's."""
        self.steps = whole_number("steps", self.steps, 1, MAX_STEPS)
        self.batch_size = whole_number(
            "batch_size", self.batch_size, processes().count, _MAX_BATCH_SIZE
        )
        self.accumulate = whole_number("accumulate", self.accumulate, 1, _MAX_ACCUMULATE)
        self.seed = whole_number("seed", self.seed, 0, math.inf)
        self.checkpoint_every = whole_number("checkpoint_every", self.checkpoint_every)
        if self.validate_every is not None:
            self.validate_every = whole_number("validate_every", self.validate_every)

        if self.learning_rate is not None:
            self.learning_rate = positive_number("learning_rate", self.learning_rate)
        if self.weight_decay != 0:
            self.weight_decay = positive_number("weight_decay", self.weight_decay)
        if not 0 <= self.ema < 1:
            raise ValueError(f"ema must be a decay in [0, 1), where 0 is none, not {self.ema}")
        self.ema = float(self.ema)

    def _check_functions(self) -> None:
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be one function of (step, loss), not {self.callback!r}")
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(
                "optimizer must be a function of the weights, as in "
                f"lambda weights: torch.optim.Adam(weights, 1e-3), not {self.optimizer!r:.40}"
            )
        if self.optimizer and self.weight_decay != TrainingConfig.weight_decay:
            raise ValueError("give weight_decay to your own optimizer, and leave it out here")

        resolve_times(self.times)
        resolve_loss(self.loss)

    def validates_at(self, step: int) -> bool:
        """Return whether the network is validated after this step."""
        default = min(_MAX_STEPS_BETWEEN_VALIDATIONS, max(1, self.steps // _DEFAULT_VALIDATIONS))
        return step % (self.validate_every or default) == 0 or step == self.steps


@dataclass(frozen=True)
class GridTimes:
    """Draws t from the times at which `steps` equal Euler steps call the model."""

    steps: int

    def __call__(self, count: int) -> Tensor:
        return torch.randint(self.steps, (count,)) / self.steps
