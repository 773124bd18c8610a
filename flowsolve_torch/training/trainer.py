"""A network in training: one step of it, the average of its weights, and its checkpoint."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from flowsolve_torch.training import models, optimizers
from flowsolve_torch.training.history import History
from flowsolve_torch.training.inputs import Columns, conditions_in, flattened, to_tensor
from flowsolve_torch.training.objective import Objective, output_of
from flowsolve_torch.training.processes import mixed_precision, processes
from flowsolve_torch.training.recipe import Recipe
from flowsolve_torch.training.storage import load_tensors, save_tensors

_WARMUP, _COOLDOWN = 0.03, 0.5  # the shares of the steps over which the rate rises and falls


class Trainer:
    """Takes the steps that follow those in `history`, and adds their losses to it."""

    def __init__(
        self, net: nn.Module, recipe: Recipe, objective: Objective, history: History, dense: bool
    ) -> None:
        """`dense` says that every batch reaches every weight."""
        self.net, self.recipe, self.objective, self.history = net, recipe, objective, history
        self.weights, self.first = optimizers.trainable(net), history.steps
        self.average = [weight.detach().clone() for weight in self.weights]
        self.optimizer = (
            optimizers.users_optimizer(recipe.optimizer, net)
            if recipe.optimizer
            else optimizers.default_optimizer(net, recipe.weight_decay)
        )
        self.rates = [recipe.learning_rate or float(g["lr"]) for g in self.optimizer.param_groups]
        self.processes, precision = processes(), mixed_precision()
        device = self.processes.device
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
        self.local: nn.Module = _InPrecision(net, precision) if precision else net
        self.shared = None
        if self.processes.count > 1:
            self.shared = DistributedDataParallel(self.local, find_unused_parameters=not dense)
        self._losses: list[Tensor] = []
        self._suspect: Columns = {}

    def accumulate(self, batch: Columns) -> None:
        """Add one batch's share to the gradient."""
        conditions, count = conditions_in(batch), self.recipe.accumulate
        if not self._losses:
            for weight in self.weights:
                weight.grad = None
        is_last = len(self._losses) + 1 == count
        with self.shared.no_sync() if self.shared and not is_last else nullcontext():
            net = self.local if self.shared is None else self.shared
            loss = self.objective(net, batch["data"], batch.get("noise"), conditions) / count
            self.scaler.scale(loss).backward()
        self._losses.append(loss.detach())
        if len(self._losses) == 1 or not loss.isfinite():
            self._suspect = batch

    def step(self) -> None:
        scaler = self.scaler
        step, steps = self.history.steps - self.first, self.recipe.steps - self.first
        ramps = (step + 1) / _WARMUP, steps, (steps - step) / _COOLDOWN
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * min(ramps) / steps
        scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.weights, 1.0, foreach=self.weights[0].is_cpu or None)
        loss, self._losses = self.processes.mean(torch.stack(self._losses).sum()), []
        # In float16 the scaler expects overflowing gradients, and skips those steps itself.
        if not math.isfinite(loss if scaler.is_enabled() else loss + float(norm)):
            raise FloatingPointError(
                f"the loss or its gradient is not finite at step {self.history.steps + 1}: "
                f"{self._cause()}. That step changed no weight and no checkpoint"
            )
        scaler.step(self.optimizer)
        scaler.update()
        update_average = get_ema_multi_avg_fn(min(self.recipe.ema, step / (step + 10)))
        update_average(self.average, self.weights, step)
        self.history.loss.append(loss)

    def _cause(self) -> str:
        for name, values in flattened(self._suspect).items():
            if not to_tensor(values).isfinite().all():
                return f"the batch's {name} holds NaN or infinity"
        return f"scale the data to about [-1, 1], or lower learning_rate={self.rates[0]:.2g}"

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Lend the network, in eval mode, the weights that it would end with."""
        weights = [weight.detach().clone() for weight in self.weights]
        self._set_weights(self.average)
        self.net.eval()
        try:
            yield
        finally:
            self._set_weights(weights)

    @torch.no_grad()
    def _set_weights(self, values: list[Tensor]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.copy_(value)

    @torch.no_grad()
    def finish(self) -> None:
        self.net.zero_grad()
        self._set_weights(self.average)
        for buffer in self.net.buffers():  # running statistics differ between processes
            self.processes.copy_from_main(buffer)

    def save(self, path: Path) -> None:
        tensors, layout = optimizers.stored_state(self.optimizer)
        tensors |= {f"net/{name}": value for name, value in models.weights_of(self.net).items()}
        tensors |= {f"average/{index}": value for index, value in enumerate(self.average)}
        facts: dict[str, Any] = {"step": self.history.steps, "steps": self.recipe.steps}
        facts |= {"optimizer": layout, "scaler": self.scaler.state_dict()}
        save_tensors(path, "checkpoint", tensors | self.history.tensors(), **facts)

    def restore(self, path: Path) -> None:
        tensors, facts = load_tensors(path, "checkpoint")
        if facts["step"] <= self.first:  # left by a run that was killed just after it finished
            return
        if facts.get("steps", self.recipe.steps) != self.recipe.steps:
            raise ValueError(
                f"{path.parent} holds a run that differs in its steps; finish it with "
                f"steps={facts['steps']}, or name another folder"
            )
        weights = {
            key.removeprefix("net/"): value
            for key, value in tensors.items()
            if key.startswith("net/")
        }
        models.fill(self.net, weights, path)
        for index, average in enumerate(self.average):
            average.copy_(tensors[f"average/{index}"])
        optimizers.restore_state(self.optimizer, tensors, facts.get("optimizer"))
        if facts["scaler"]:
            self.scaler.load_state_dict(facts["scaler"])
        self.history = History.from_tensors(tensors, facts["step"])


class _InPrecision(nn.Module):
    """Runs the network in half precision, and leaves the loss in full."""

    def __init__(self, net: nn.Module, precision: torch.dtype) -> None:
        super().__init__()
        self.net, self.precision = net, precision

    def forward(self, x: Tensor, t: Tensor, /, **conditions: object) -> Tensor:
        # No cache, which inside a caller's autocast would outlive the weights' update.
        with torch.autocast(x.device.type, self.precision, cache_enabled=False):
            return output_of(self.net(x, t, **conditions), x).to(x.dtype)
