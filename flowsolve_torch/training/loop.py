"""The one training loop, with its checkpoints."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from flowsolve.checks import positive_number, whole_number
from flowsolve.equations.records import Record
from flowsolve_torch.training import models
from flowsolve_torch.training.batches import Batches, Draw
from flowsolve_torch.training.fingerprints import sketch
from flowsolve_torch.training.inputs import (
    Columns,
    conditions_in,
    flattened,
    placed,
    to_tensor,
    working_dtype,
)
from flowsolve_torch.training.objective import (
    Loss,
    Times,
    check_labelled,
    flow_loss,
    output_of,
    resolve_loss,
    resolve_times,
)
from flowsolve_torch.training.probes import probe_calls, probe_network
from flowsolve_torch.training.processes import mixed_precision, on_device, processes, progress_bar
from flowsolve_torch.training.randomness import derive, if_repeatable, seeded
from flowsolve_torch.training.runs import Identity
from flowsolve_torch.training.sources import Source
from flowsolve_torch.training.storage import load_tensors, save_tensors

CHECKPOINT = "checkpoint.safetensors"
MAX_STEPS, MAX_BATCH = 10**9, 2**22
_WARMUP, _COOLDOWN = 0.03, 0.5  # the shares of the steps over which the rate rises and falls


@dataclass(frozen=True)
class Recipe:
    """The options that `train` documents."""

    steps: int
    batch_size: int = 256
    learning_rate: float | None = None
    times: str | Times = "uniform"
    loss: str | Loss = "mse"
    weight_decay: float = 0.05
    ema: float = 0.99
    seed: int = 0
    checkpoint_every: int = 1000
    progress: bool = True
    callback: Callable[[int, float], object] | None = None

    def __post_init__(self) -> None:
        whole_number("steps", self.steps, 1, MAX_STEPS)
        whole_number("batch_size", self.batch_size, processes().count, MAX_BATCH)
        whole_number("seed", self.seed, 0)
        whole_number("checkpoint_every", self.checkpoint_every)
        if self.learning_rate is not None:
            positive_number("learning_rate", self.learning_rate)
        if self.weight_decay != 0:
            positive_number("weight_decay", self.weight_decay)
        if not 0 <= self.ema < 1:
            raise ValueError(f"ema must be a decay in [0, 1), where 0 is none, not {self.ema}")
        resolve_times(self.times)
        resolve_loss(self.loss)

    def identity(self, net: nn.Module, example: Callable[[], Columns]) -> Identity:
        """Starting weights are left out: a checkpoint replaces them."""

        def times(count: int) -> object:
            return if_repeatable(lambda: sketch(to_tensor(resolve_times(self.times)(count))))

        loss = getattr(self.loss, "__name__", type(self.loss).__name__)
        plain = ("steps", "batch_size", "learning_rate", "weight_decay", "ema", "seed")
        settings = {name: getattr(self, name) for name in plain} | {
            "times": times(64),
            "loss": self.loss if isinstance(self.loss, str) else loss,
            "network": {name: str(list(w.shape)) for name, w in models.weights_of(net).items()},
        }
        probed = probe_network(net) | probe_calls(net, example, self.loss)
        return Identity(settings, probed | {"times' law": times(4096)})


def trainable(net: nn.Module) -> list[nn.Parameter]:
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
    """Adam moves a layer's output by about rate x fan-in, so the widest layer sets the rate."""
    return 2 / max(256, *(math.prod(weight.shape[1:]) for weight in trainable(net)))


class _Trainer:
    """A network on its device, with all else that a checkpoint holds."""

    def __init__(self, net: nn.Module, recipe: Recipe, uses_all_weights: bool) -> None:
        self.net, self.recipe, self.weights = net, recipe, trainable(net)
        self.rate = recipe.learning_rate or default_learning_rate(net)
        self.processes, precision = processes(), mixed_precision()
        groups: list[dict[str, Any]] = [
            {
                "params": [w for w in self.weights if w.ndim > 1],
                "weight_decay": recipe.weight_decay,
            },
            {"params": [w for w in self.weights if w.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, self.rate, betas=(0.9, 0.99), fused=True)
        device = self.processes.device
        self.scaler = torch.amp.GradScaler(device.type, enabled=precision == torch.float16)
        self.prepared: nn.Module = _InPrecision(net, precision) if precision else net
        if self.processes.count > 1:
            self.prepared = DistributedDataParallel(
                self.prepared, find_unused_parameters=not uses_all_weights
            )
        self.average = [weight.detach().clone() for weight in self.weights]

    def step(self, step: int, batch: Columns) -> float:
        recipe, scaler = self.recipe, self.scaler
        ramps = (step + 1) / _WARMUP, recipe.steps, (recipe.steps - step) / _COOLDOWN
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * min(ramps) / recipe.steps
        check_labelled(self.net, conditions_in(batch))  # which `prepared` may hide
        loss = flow_loss(
            self.prepared,
            batch["data"],
            batch.get("noise"),
            times=recipe.times,
            loss=recipe.loss,
            conditions=conditions_in(batch),
        )
        self.optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.weights, 1.0)
        value = self.processes.mean(loss)
        # In float16 the scaler expects overflowing gradients, and skips those steps itself.
        if not math.isfinite(value if scaler.is_enabled() else value + float(norm)):
            columns = flattened(batch).items()
            bad = [name for name, values in columns if not to_tensor(values).isfinite().all()]
            raise FloatingPointError(
                f"the loss or its gradient is not finite at step {step + 1}: "
                + (
                    f"the batch's {bad[0]} holds NaN or infinity"
                    if bad
                    else f"scale the data to about [-1, 1], or lower learning_rate={self.rate:.2g}"
                )
                + ". That step changed no weight and no checkpoint"
            )
        scaler.step(self.optimizer)
        scaler.update()
        update_average = get_ema_multi_avg_fn(min(recipe.ema, step / (step + 10)))
        update_average(self.average, self.weights, step)
        return value

    @torch.no_grad()
    def finish(self) -> None:
        self.optimizer.zero_grad()
        for weight, average in zip(self.weights, self.average, strict=True):
            weight.copy_(average)
        for buffer in self.net.buffers():  # running statistics differ between processes
            self.processes.copy_from_main(buffer)

    def save(self, path: Path, done: int) -> None:
        tensors = {f"net/{name}": value for name, value in models.weights_of(self.net).items()}
        tensors |= {f"average/{index}": value for index, value in enumerate(self.average)}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"adam/{index}/{name}": value for name, value in moments.items()}
        save_tensors(path, "checkpoint", tensors, step=done, scaler=self.scaler.state_dict())

    def restore(self, path: Path) -> int:
        tensors, facts = load_tensors(path, "checkpoint")
        weights, moments = {}, dict[int, dict[str, Tensor]]()
        for key, value in tensors.items():
            match key.split("/", 1):
                case ["net", name]:
                    weights[name] = value
                case ["average", index]:
                    self.average[int(index)].copy_(value)
                case ["adam", entry]:
                    index, name = entry.split("/")
                    moments.setdefault(int(index), {})[name] = value.clone()
        self.net.load_state_dict(weights)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        if facts["scaler"]:
            self.scaler.load_state_dict(facts["scaler"])
        return int(facts["step"])


class _InPrecision(nn.Module):
    """Runs the network in half precision, and leaves the loss in full."""

    def __init__(self, net: nn.Module, precision: torch.dtype) -> None:
        super().__init__()
        self.net, self.precision = net, precision

    def forward(self, x: Tensor, t: Tensor, /, **conditions: object) -> Tensor:
        # No cache, which inside a caller's autocast would outlive the weights' update.
        with torch.autocast(x.device.type, self.precision, cache_enabled=False):
            return output_of(self.net(x, t, **conditions), x).to(x.dtype)


def is_finished(folder: Path | None) -> bool:
    return folder is not None and (folder / models.MODEL).exists()


def load_finished(net: nn.Module, folder: Path | None, recipe: Recipe, record: Record) -> bool:
    """Fill the network with the result in `folder`, if its run has finished."""
    if folder is None or not is_finished(folder):
        return False
    models.set_record(models.load(folder, net), record)  # a file of version 1 holds only a part
    if recipe.progress:
        processes().print(f"loaded the finished run in {folder}; nothing to train", file=sys.stderr)
    return True


def fit(
    net: nn.Module,
    data: Batches,
    recipe: Recipe,
    folder: Path | None,
    *,
    name: str,
    record: Record,
    source: Source | None = None,
    check: Callable[[Columns], None] | None = None,
    set_mode: Callable[[nn.Module], None] | None = None,
) -> None:
    """Train in place, from the checkpoint in `folder` if any, and leave the model there.

    Args:
        record: what the network carries afterwards.
        check: sees the run's first batch before any weight changes.
        set_mode: adjusts the network once it is in training mode, for batches of several kinds.
    """
    state, dtype = processes(), working_dtype(net)
    with on_device(net), torch.inference_mode(False), torch.enable_grad():
        trainer, start = _Trainer(net, recipe, uses_all_weights=set_mode is None), 0
        if folder and (folder / CHECKPOINT).exists():
            start = trainer.restore(folder / CHECKPOINT)
        batches = data.batches(Draw(recipe.batch_size, recipe.seed, start, state.rank, state.count))
        with progress_bar(name, recipe.steps, recipe.progress, start) as bar:
            for step, batch in zip(range(start, recipe.steps), batches, strict=False):
                with seeded(derive(recipe.seed, f"step {state.rank}", step), state.device):
                    if source:
                        batch = batch | {"noise": source(len(batch["data"]))}
                    batch = placed(batch, state.device, dtype)
                    if check and step == 0:
                        check(batch)
                    if step == start:
                        models.set_record(net, {})
                    if step == start or not net.training:  # a callback may have called eval
                        net.train()
                        if set_mode:
                            set_mode(net)
                    loss = trainer.step(step, batch)
                done = step + 1
                if folder and state.is_main and done % recipe.checkpoint_every == 0:
                    trainer.save(folder / CHECKPOINT, done)
                bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
                bar.update()
                if recipe.callback:
                    recipe.callback(done, loss)
        trainer.finish()
    models.set_record(net.eval(), record)
    if folder and state.is_main:
        models.save(net, folder)
        (folder / CHECKPOINT).unlink(missing_ok=True)
    state.wait_for_all()
