"""The options that `train`, `reflow` and `distill` share."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from flowsolve.checks import one_of, positive_number, whole_number
from flowsolve.plans.grids import shift_levels
from flowsolve_torch.training.history import Trackers, check_trackers
from flowsolve_torch.training.losses import Loss, Times, resolve_loss, resolve_times
from flowsolve_torch.training.optimizers import OPTIMIZERS, MakeOptimizer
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
    optimizer: str | MakeOptimizer | None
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
    optimizer: str | MakeOptimizer = "adamw"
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
        if isinstance(self.optimizer, str):
            one_of("optimizer", self.optimizer, OPTIMIZERS)
        elif not callable(self.optimizer):
            raise TypeError(
                "optimizer must be a name or a function of the weights, as in "
                f"lambda weights: torch.optim.Adam(weights, 1e-3), not {self.optimizer!r:.40}"
            )
        elif self.weight_decay != TrainingConfig.weight_decay:
            raise ValueError("give weight_decay to your own optimizer, and leave it out here")

        resolve_times(self.times)
        resolve_loss(self.loss)

    def validates_at(self, step: int) -> bool:
        """Return whether the network is validated after this step."""
        default = min(_MAX_STEPS_BETWEEN_VALIDATIONS, max(1, self.steps // _DEFAULT_VALIDATIONS))
        return step % (self.validate_every or default) == 0 or step == self.steps


@dataclass(frozen=True)
class GridTimes:
    """Draws t from the times at which the steps between these nodes call the model."""

    nodes: tuple[float, ...]

    def __call__(self, count: int) -> Tensor:
        starts = torch.tensor(self.nodes[:-1])
        return starts[torch.randint(len(starts), (count,))]


@dataclass(frozen=True)
class ShiftedTimes:
    """Draws t from a named distribution, and moves it towards the noise as `Shifted` does."""

    name: str
    shift: float

    def __call__(self, count: int) -> Tensor:
        levels: Tensor = shift_levels(1 - resolve_times(self.name)(count), self.shift)
        return (1 - levels).clamp(0, 1)


def make_config(
    steps: int, options: Mapping[str, Any], optimizer: str, shift: float | None
) -> TrainingConfig:
    """Return the config made of those options that concern the training loop.

    Args:
        steps: The number of optimizer steps.
        options: The user's options, with the stage's own defaults.
        optimizer: The optimizer to take if they name none.
        shift: That of a pretrained flow's grid, by which a named distribution of times is moved.
    """
    chosen = {name: options[name] for name in options.keys() & TrainOptions.__optional_keys__}
    if chosen.get("optimizer") is None:
        chosen["optimizer"] = optimizer

    config = TrainingConfig(steps, **chosen)
    if shift and isinstance(config.times, str):
        config.times = ShiftedTimes(config.times, shift)
    return config
