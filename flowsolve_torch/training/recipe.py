"""The options that all stages share, checked, and what they make of a run's identity."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from flowsolve.checks import positive_number, whole_number
from flowsolve_torch.training import models
from flowsolve_torch.training.conditioning import Mask
from flowsolve_torch.training.fingerprints import sketch
from flowsolve_torch.training.history import Trackers, check_trackers
from flowsolve_torch.training.inputs import Columns, to_tensor
from flowsolve_torch.training.losses import Loss, Times, resolve_loss, resolve_times
from flowsolve_torch.training.optimizers import MakeOptimizer, describe_optimizer
from flowsolve_torch.training.probes import probe_calls, probe_network
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.randomness import if_repeatable
from flowsolve_torch.training.runs import Identity

MAX_STEPS, MAX_BATCH, _MAX_ACCUMULATE = 10**9, 2**22, 2**16


@dataclass(frozen=True)
class Recipe:
    """The options that `train` documents."""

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
        for name, limits in {
            "steps": (1, MAX_STEPS),
            "batch_size": (processes().count, MAX_BATCH),
            "accumulate": (1, _MAX_ACCUMULATE),
            "seed": (0, math.inf),
            "checkpoint_every": (1, math.inf),
        }.items():
            self._keep(name, whole_number(name, getattr(self, name), *limits))
        if self.validate_every is not None:
            whole_number("validate_every", self.validate_every)
        if self.learning_rate is not None:
            self._keep("learning_rate", positive_number("learning_rate", self.learning_rate))
        if self.weight_decay != 0:
            self._keep("weight_decay", positive_number("weight_decay", self.weight_decay))
        if not 0 <= self.ema < 1:
            raise ValueError(f"ema must be a decay in [0, 1), where 0 is none, not {self.ema}")
        self._keep("ema", float(self.ema))
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be one function of (step, loss), not {self.callback!r}")
        if self.optimizer is not None and not callable(self.optimizer):
            raise TypeError(
                "optimizer must be a function of the weights, as in "
                f"lambda weights: torch.optim.Adam(weights, 1e-3), not {self.optimizer!r:.40}"
            )
        if self.optimizer and self.weight_decay != Recipe.weight_decay:
            raise ValueError("give weight_decay to your own optimizer, and leave it out here")
        resolve_times(self.times)
        resolve_loss(self.loss)
        check_trackers(self.log_with)

    def _keep(self, name: str, value: float) -> None:
        """As a Python number, since JSON takes none of NumPy's."""
        object.__setattr__(self, name, value)

    def validates_at(self, step: int) -> bool:
        every = self.validate_every or min(1000, max(1, self.steps // 10))
        return step % every == 0 or step == self.steps

    def identity(self, net: nn.Module, example: Callable[[], Columns], mask: Mask) -> Identity:
        """Starting weights are left out: a checkpoint replaces them."""

        def times(count: int) -> object:
            return if_repeatable(lambda: sketch(to_tensor(resolve_times(self.times)(count))))

        loss = getattr(self.loss, "__name__", type(self.loss).__name__)
        plain = ("steps", "batch_size", "learning_rate", "weight_decay", "ema", "seed")
        settings = {name: getattr(self, name) for name in plain} | {
            "accumulate": None if self.accumulate == 1 else self.accumulate,
            "optimizer": self.optimizer and describe_optimizer(self.optimizer, net),
            "mask": mask.name,
            "times": times(64),
            "loss": self.loss if isinstance(self.loss, str) else loss,
            "network": {name: str(list(w.shape)) for name, w in models.weights_of(net).items()},
        }
        probed = probe_network(net) | probe_calls(net, example, mask, self.loss)
        return Identity(settings, probed | {"times' law": times(4096)})
