"""A network in training: its optimizer, one step, the average of its weights, its checkpoint."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from flowsolve_torch.training.checkpoints import (
    load_tensors,
    load_weights,
    save_tensors,
    weights_to_store,
)
from flowsolve_torch.training.config import TrainingConfig
from flowsolve_torch.training.history import History
from flowsolve_torch.training.inputs import (
    Columns,
    flatten_columns,
    output_of,
    to_tensor,
)
from flowsolve_torch.training.objective import Objective
from flowsolve_torch.training.optimizers import (
    build_optimizer,
    restore_state,
    split_state,
    trainable_weights,
)
from flowsolve_torch.training.processes import mixed_precision, processes

# The fractions of the steps over which the learning rate rises at the start and falls at the end.
_WARMUP = 0.03
_COOLDOWN = 0.5
_MAX_GRADIENT_NORM = 1.0
_EMA_WARMUP = 10  # the decay at step n is at most n / (n + 10), so the first weights fade fast


class Trainer:
    """Takes the steps that follow those in `history`, and adds their losses to it.

    `model` is `net` as the loss calls it. `uses_all_weights` says that every batch reaches every
    weight, which saves several processes a search for the unused ones.
    """

    def __init__(
        self,
        net: nn.Module,
        model: nn.Module,
        config: TrainingConfig,
        objective: Objective,
        history: History,
        uses_all_weights: bool,
    ) -> None:
        self.net = net
        self.config = config
        self.objective = objective
        self.history = history
        self.schedule_start = history.steps
        """The step at which the learning rate starts to rise. An extended run has a later one."""
        self.processes = processes()

        self.weights = trainable_weights(net)
        self.average = [weight.detach().clone() for weight in self.weights]
        self.optimizer = build_optimizer(config.optimizer, net, config.weight_decay)
        self.peak_rates = [
            config.learning_rate or float(group["lr"]) for group in self.optimizer.param_groups
        ]

        if objective.critic:
            objective.critic.start(like=self.weights[0])

        precision = mixed_precision()
        device_type = self.weights[0].device.type
        self.scaler = torch.amp.GradScaler(device_type, enabled=precision == torch.float16)
        self.model: nn.Module = _MixedPrecision(model, precision) if precision else model
        self.parallel_model = None
        if self.processes.count > 1:
            self.model = self.parallel_model = DistributedDataParallel(
                self.model, find_unused_parameters=not uses_all_weights
            )

        self._shapes: set[tuple[int, ...]] = set()  # of the samples; two show that they vary
        self._losses: list[Tensor] = []  # of the batches that were accumulated for this step
        self._suspect_batch: Columns = {}  # the one to examine if the step is not finite

    def accumulate(self, batch: Columns) -> None:
        """Add one batch's contribution to the gradient."""
        is_first = not self._losses
        if is_first:
            for weight in self.weights:
                weight.grad = None

        # Processes exchange gradients only once a step, with its last batch.
        is_last = len(self._losses) + 1 == self.config.accumulate
        parallel = self.parallel_model
        with parallel.no_sync() if parallel is not None and not is_last else nullcontext():
            loss = self.objective(self.model, batch) / self.config.accumulate
            self.scaler.scale(loss).backward()

        self._losses.append(loss.detach())
        if len(self._shapes) < 2:
            self._shapes.add(tuple(batch["data"].shape[1:]))
        if is_first or not loss.isfinite():
            self._suspect_batch = batch

    def sample_shape(self) -> list[int] | None:
        """Return the shape that all samples so far have had, in every process, if there is one."""
        shapes = set(self.processes.gather(list(self._shapes)))
        return list(shapes.pop()) if len(shapes) == 1 else None

    def step(self) -> None:
        """Update the weights and their moving average with the accumulated gradient."""
        step = self.history.steps - self.schedule_start
        self._set_learning_rate(step)

        self.scaler.unscale_(self.optimizer)
        foreach = self.weights[0].is_cpu or None  # torch's default on the CPU is a slower loop
        norm = nn.utils.clip_grad_norm_(self.weights, _MAX_GRADIENT_NORM, foreach=foreach)
        loss = self.processes.mean(torch.stack(self._losses).sum())
        self._losses = []

        # In float16 the scaler expects overflowing gradients, and skips those steps itself.
        has_bad_gradient = not self.scaler.is_enabled() and not math.isfinite(float(norm))
        if has_bad_gradient or not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss or its gradient is not finite at step {self.history.steps + 1}: "
                f"{self._explain_failure()}. That step changed no weight and no checkpoint"
            )

        self.scaler.step(self.optimizer)
        self.scaler.update()
        decay = min(self.config.ema, step / (step + _EMA_WARMUP))
        get_ema_multi_avg_fn(decay)(self.average, self.weights, step)
        self.history.loss.append(loss)

    def _set_learning_rate(self, step: int) -> None:
        """Follow a trapezoid: a linear rise, a plateau at the peak rate, and a linear fall."""
        steps = self.config.steps - self.schedule_start
        rising = (step + 1) / _WARMUP
        falling = (steps - step) / _COOLDOWN
        for group, peak in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = peak * min(rising, steps, falling) / steps

    def _explain_failure(self) -> str:
        for name, values in flatten_columns(self._suspect_batch).items():
            if not to_tensor(values).isfinite().all():
                return f"the batch's {name} holds NaN or infinity"
        return f"scale the data to about [-1, 1], or lower learning_rate={self.peak_rates[0]:.2g}"

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Put the network in eval mode, and give it the averaged weights for a while."""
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
        """Leave the network with the averaged weights, and the same in every process."""
        self.net.zero_grad()
        self._set_weights(self.average)
        for buffer in self.net.buffers():  # running statistics differ between processes
            self.processes.copy_from_main(buffer)

    def save_checkpoint(self, path: Path) -> None:
        """Write all that the next step depends on."""
        tensors, optimizer_layout = split_state(self.optimizer)
        tensors |= {f"net/{name}": value for name, value in weights_to_store(self.net).items()}
        tensors |= {f"average/{index}": value for index, value in enumerate(self.average)}
        tensors |= self.history.tensors()

        critic_layout = None
        if self.objective.critic:
            critic_tensors, critic_layout = self.objective.critic.state()
            tensors |= {f"critic/{name}": value for name, value in critic_tensors.items()}
        save_tensors(
            path,
            "checkpoint",
            tensors,
            step=self.history.steps,
            steps=self.config.steps,
            optimizer=optimizer_layout,
            critic=critic_layout,
            scaler=self.scaler.state_dict(),
            shapes=sorted(self._shapes),
        )

    def load_checkpoint(self, path: Path) -> None:
        """Go back to the state that `save_checkpoint` wrote."""
        tensors, header = load_tensors(path, "checkpoint")
        if (
            header["step"] <= self.schedule_start
        ):  # the run was killed just after it saved its result
            return
        if header.get("steps", self.config.steps) != self.config.steps:
            raise ValueError(
                f"{path.parent} holds a run that differs in its steps; finish it with "
                f"steps={header['steps']}, or name another folder"
            )

        load_weights(self.net, _under("net/", tensors), path)
        for index, average in enumerate(self.average):
            average.copy_(tensors[f"average/{index}"])

        restore_state(self.optimizer, tensors, header.get("optimizer"))
        if self.objective.critic:
            self.objective.critic.load_state(_under("critic/", tensors), header["critic"])
        if header["scaler"]:
            self.scaler.load_state_dict(header["scaler"])
        self._shapes = {tuple(shape) for shape in header.get("shapes", [])}
        self.history = History.from_tensors(tensors, header["step"])


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with the prefix, without it."""
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors[name] for name in names}


class _MixedPrecision(nn.Module):
    """Runs the network in half precision, and leaves the loss in full precision."""

    def __init__(self, net: nn.Module, precision: torch.dtype) -> None:
        super().__init__()
        self.net = net
        self.precision = precision

    def forward(self, x: Tensor, t: Tensor, /, **conditions: object) -> Tensor:
        # No cache, which inside a caller's autocast would outlive the update of the weights.
        with torch.autocast(x.device.type, self.precision, cache_enabled=False):
            return output_of(self.net(x, t, **conditions), x).to(x.dtype)
