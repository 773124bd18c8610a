"""A network in training: its optimizer, one step, the average of its weights, its checkpoint."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.swa_utils import get_ema_multi_avg_fn

from flowsolve.arrays import trees
from flowsolve_torch.training.checkpoints import (
    load_tensors,
    load_weights,
    save_tensors,
    weights_of,
)
from flowsolve_torch.training.config import MakeOptimizer, TrainingConfig
from flowsolve_torch.training.history import History
from flowsolve_torch.training.inputs import (
    Columns,
    conditions_in,
    flatten_columns,
    output_of,
    to_tensor,
)
from flowsolve_torch.training.objective import Objective
from flowsolve_torch.training.processes import mixed_precision, processes

# The fractions of the steps over which the learning rate rises at the start and falls at the end.
_WARMUP = 0.03
_COOLDOWN = 0.5
_MAX_GRADIENT_NORM = 1.0
_EMA_WARMUP = 10  # the decay at step n is at most n / (n + 10), so the first weights fade fast
_MIN_FAN_IN = 256  # which caps the default learning rate at 1/128


class Trainer:
    """Takes the steps that follow those in `history`, and adds their losses to it.

    `uses_all_weights` says that every batch reaches every weight, which saves several processes
    a search for the unused ones.
    """

    def __init__(
        self,
        net: nn.Module,
        config: TrainingConfig,
        objective: Objective,
        history: History,
        uses_all_weights: bool,
    ) -> None:
        self.net = net
        self.config = config
        self.objective = objective
        self.history = history
        self.first_step = history.steps  # above 0 where a finished run is extended
        self.processes = processes()

        self.weights = trainable_weights(net)
        self.average = [weight.detach().clone() for weight in self.weights]
        if config.optimizer:
            self.optimizer = _build_optimizer(config.optimizer, net)
        else:
            self.optimizer = default_optimizer(net, config.weight_decay)
        self.peak_rates = [
            config.learning_rate or float(group["lr"]) for group in self.optimizer.param_groups
        ]

        precision = mixed_precision()
        device_type = self.weights[0].device.type
        self.scaler = torch.amp.GradScaler(device_type, enabled=precision == torch.float16)
        self.model: nn.Module = _MixedPrecision(net, precision) if precision else net
        self.parallel_model = None
        if self.processes.count > 1:
            self.model = self.parallel_model = DistributedDataParallel(
                self.model, find_unused_parameters=not uses_all_weights
            )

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
            conditions = conditions_in(batch)
            loss = self.objective(self.model, batch["data"], batch.get("noise"), conditions)
            loss = loss / self.config.accumulate
            self.scaler.scale(loss).backward()

        self._losses.append(loss.detach())
        if is_first or not loss.isfinite():
            self._suspect_batch = batch

    def step(self) -> None:
        """Update the weights and their moving average with the accumulated gradient."""
        step = self.history.steps - self.first_step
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
        steps = self.config.steps - self.first_step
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
        tensors, optimizer_layout = _split_state(self.optimizer)
        tensors |= {f"net/{name}": value for name, value in weights_of(self.net).items()}
        tensors |= {f"average/{index}": value for index, value in enumerate(self.average)}
        tensors |= self.history.tensors()
        save_tensors(
            path,
            "checkpoint",
            tensors,
            step=self.history.steps,
            steps=self.config.steps,
            optimizer=optimizer_layout,
            scaler=self.scaler.state_dict(),
        )

    def load_checkpoint(self, path: Path) -> None:
        """Go back to the state that `save_checkpoint` wrote."""
        tensors, header = load_tensors(path, "checkpoint")
        if header["step"] <= self.first_step:  # the run was killed just after it saved its result
            return
        if header.get("steps", self.config.steps) != self.config.steps:
            raise ValueError(
                f"{path.parent} holds a run that differs in its steps; finish it with "
                f"steps={header['steps']}, or name another folder"
            )

        weights = {
            name.removeprefix("net/"): value
            for name, value in tensors.items()
            if name.startswith("net/")
        }
        load_weights(self.net, weights, path)
        for index, average in enumerate(self.average):
            average.copy_(tensors[f"average/{index}"])

        _restore_state(self.optimizer, tensors, header.get("optimizer"))
        if header["scaler"]:
            self.scaler.load_state_dict(header["scaler"])
        self.history = History.from_tensors(tensors, header["step"])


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


def trainable_weights(net: nn.Module) -> list[nn.Parameter]:
    """Return the weights that require a gradient, and raise if they cannot be trained."""
    if not isinstance(net, nn.Module):
        raise TypeError(f"training needs an nn.Module, not {net!r}")

    weights = [weight for weight in net.parameters() if weight.requires_grad]
    if not weights:
        raise ValueError("the network has no weights to train; call net.requires_grad_(True)")
    if any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights):
        raise ValueError(
            "half-precision weights lose their updates; call net.float(), and set "
            "ACCELERATE_MIXED_PRECISION=bf16 to compute in half precision"
        )
    return weights


def default_learning_rate(net: nn.Module) -> float:
    """Return 2 / (the largest fan-in).

    A step of Adam moves a layer's output by about the rate times its fan-in, so the widest layer
    limits the rate.
    """
    largest_fan_in = max(math.prod(weight.shape[1:]) for weight in trainable_weights(net))
    return 2 / max(_MIN_FAN_IN, largest_fan_in)


def default_optimizer(net: nn.Module, weight_decay: float) -> Optimizer:
    """Return AdamW, with weight decay on matrices and kernels but not on biases and gains."""
    weights = trainable_weights(net)
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, default_learning_rate(net), betas=(0.9, 0.99), fused=True)


def _build_optimizer(make_optimizer: MakeOptimizer, net: nn.Module) -> Optimizer:
    """Call the user's `optimizer=` function, and check what it returns."""
    optimizer = make_optimizer(trainable_weights(net))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer= must return a torch Optimizer, not {optimizer!r:.40}")

    optimized = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
    if not optimized <= {id(weight) for weight in net.parameters()}:
        raise ValueError(
            "the optimizer holds weights of another network; build it from the list that it is "
            "given, as in lambda weights: torch.optim.Adam(weights, 1e-3)"
        )
    return optimizer


def describe_optimizer(make_optimizer: MakeOptimizer, net: nn.Module) -> list[object]:
    """Return an optimizer's class name and settings. Raise if a checkpoint could not hold them."""
    optimizer = _build_optimizer(make_optimizer, net)
    _, layout = _split_state(optimizer)
    return [type(optimizer).__name__, layout["param_groups"]]


def _split_state(optimizer: Optimizer) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return an optimizer's tensors by name, and its state as JSON with names in their places."""
    tensors = {}

    def to_json(place: str, leaf: object) -> object:
        if isinstance(leaf, Tensor):
            tensors[place] = leaf
            return place
        if not isinstance(leaf, bool | int | float | str | None):
            raise TypeError(
                f"a checkpoint holds tensors, numbers and text, but {place} is {leaf!r:.40}; use "
                "another optimizer, or train without out="
            )
        return leaf

    state = optimizer.state_dict()
    state["state"] = {str(index): entry for index, entry in state["state"].items()}
    layout = trees.map_named(to_json, state, name="optimizer")
    return tensors, layout


def _restore_state(
    optimizer: Optimizer, tensors: Mapping[str, Tensor], layout: Mapping[str, Any] | None
) -> None:
    """Undo `_split_state`."""
    if layout is None:  # version 1, which holds Adam's moments as "adam/INDEX/NAME"
        state = optimizer.state_dict()
        for key, tensor in tensors.items():
            if key.startswith("adam/"):
                _, index, name = key.split("/")
                state["state"].setdefault(index, {})[name] = tensor.clone()
    else:
        state = trees.map_leaves(
            lambda leaf: tensors[leaf].clone() if leaf in tensors else leaf, layout
        )

    state["state"] = {int(index): entry for index, entry in state["state"].items()}
    optimizer.load_state_dict(state)

    # A fused optimizer pairs its state with the weights in memory order, which files do not keep.
    for weight, entry in optimizer.state.items():
        for name, value in entry.items():
            if isinstance(value, Tensor) and value.shape == weight.shape:
                entry[name] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
