"""The one training loop, with its checkpoints."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, nn

from flowsolve.checks import positive_number, whole_number
from flowsolve_torch.training import models
from flowsolve_torch.training.batches import Draw, Loaded, Table
from flowsolve_torch.training.inputs import Source, conditions_in, placed, to_tensor, working_dtype
from flowsolve_torch.training.objective import Loss, Times, flow_loss, resolve_loss, resolve_times
from flowsolve_torch.training.processes import on_device, processes, progress_bar
from flowsolve_torch.training.randomness import derive, if_repeatable, seeded
from flowsolve_torch.training.storage import load_tensors, save_tensors, sketch

CHECKPOINT = "checkpoint.safetensors"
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
    callback: Callable[[int, float], Any] | None = None

    def __post_init__(self) -> None:
        whole_number("steps", self.steps)
        whole_number("batch_size", self.batch_size, processes().num_processes)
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

    def describe(self, net: nn.Module) -> dict[str, Any]:
        """What decides the result. Starting weights are left out: a checkpoint replaces them."""
        times = if_repeatable(lambda: sketch(to_tensor(resolve_times(self.times)(64))))
        loss = getattr(self.loss, "__name__", type(self.loss).__name__)
        plain = ("steps", "batch_size", "learning_rate", "weight_decay", "ema", "seed")
        return {name: getattr(self, name) for name in plain} | {
            "times": times,
            "loss": self.loss if isinstance(self.loss, str) else loss,
            "network": {name: str(list(w.shape)) for name, w in models.weights_of(net).items()},
        }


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

    def __init__(self, net: nn.Module, recipe: Recipe) -> None:
        self.net, self.recipe, self.weights = net, recipe, trainable(net)
        self.rate = recipe.learning_rate or default_learning_rate(net)
        self.accelerator = Accelerator()
        groups: list[dict[str, Any]] = [
            {
                "params": [w for w in self.weights if w.ndim > 1],
                "weight_decay": recipe.weight_decay,
            },
            {"params": [w for w in self.weights if w.ndim <= 1], "weight_decay": 0.0},
        ]
        adam = torch.optim.AdamW(groups, self.rate, betas=(0.9, 0.99), fused=True)
        self.prepared, self.optimizer = self.accelerator.prepare(_Holder(net), adam)
        self.average = [weight.detach().clone() for weight in self.weights]

    def step(self, step: int, batch: dict[str, Tensor]) -> float:
        recipe, accelerator = self.recipe, self.accelerator
        ramps = (step + 1) / _WARMUP, recipe.steps, (recipe.steps - step) / _COOLDOWN
        for group in self.optimizer.param_groups:
            group["lr"] = self.rate * min(ramps) / recipe.steps
        loss = flow_loss(
            self.prepared,
            batch["data"],
            batch.get("noise"),
            times=recipe.times,
            loss=recipe.loss,
            conditions=conditions_in(batch),
        )
        self.optimizer.zero_grad()
        accelerator.backward(loss)
        norm = accelerator.clip_grad_norm_(self.weights, 1.0)
        value = float(accelerator.reduce(loss.detach(), "mean"))
        # In float16 the scaler expects overflowing gradients, and skips those steps itself.
        if not math.isfinite(value if accelerator.scaler else value + float(norm)):
            bad = [name for name, values in batch.items() if not values.isfinite().all()]
            raise FloatingPointError(
                f"the loss or its gradient is not finite at step {step + 1}: "
                + (
                    f"the batch's {bad[0]} holds NaN or infinity"
                    if bad
                    else f"scale the data to about [-1, 1], or lower learning_rate={self.rate:.2g}"
                )
                + ". That step changed no weight and no checkpoint"
            )
        self.optimizer.step()
        with torch.no_grad():
            decay = min(recipe.ema, step / (step + 10))
            torch._foreach_lerp_(self.average, list[Tensor](self.weights), 1 - decay)
        return value

    def finish(self) -> None:
        self.optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_copy_(list[Tensor](self.weights), self.average)
            broadcast(list(self.net.buffers()))  # running statistics differ between processes

    def save(self, path: Path, done: int) -> None:
        tensors = {f"net/{name}": value for name, value in self.net.state_dict().items()}
        tensors |= {f"average/{index}": value for index, value in enumerate(self.average)}
        for index, moments in self.optimizer.state_dict()["state"].items():
            tensors |= {f"adam/{index}/{name}": value for name, value in moments.items()}
        scaler = self.accelerator.scaler
        save_tensors(path, "checkpoint", tensors, step=done, scaler=scaler and scaler.state_dict())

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
        if self.accelerator.scaler and facts["scaler"]:
            self.accelerator.scaler.load_state_dict(facts["scaler"])
        return int(facts["step"])


class _Holder(nn.Module):
    """Takes the patches that Accelerate puts on a module, so that the user's has none."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, *arguments: Any, **conditions: Any) -> Any:
        return self.net(*arguments, **conditions)


def load_finished(net: nn.Module, folder: Path | None, recipe: Recipe) -> bool:
    """Fill the network with the result in `folder`, if its run has finished."""
    if folder is None or not (folder / models.MODEL).exists():
        return False
    models.load(folder, net)
    if recipe.progress:
        processes().print(f"loaded the finished run in {folder}; nothing to train", file=sys.stderr)
    return True


def fit(
    net: nn.Module,
    data: Table | Loaded,
    recipe: Recipe,
    folder: Path | None,
    *,
    name: str,
    source: Source | None = None,
    sample_steps: int | None = None,
) -> None:
    """Train in place, from the checkpoint in `folder` if any, and leave the model there."""
    state, dtype = processes(), working_dtype(net)
    with on_device(net), torch.enable_grad():
        trainer, start = _Trainer(net.train(), recipe), 0
        if folder and (folder / CHECKPOINT).exists():
            start = trainer.restore(folder / CHECKPOINT)
        rank = state.process_index
        batches = data.batches(
            Draw(recipe.batch_size, recipe.seed, start, rank, state.num_processes)
        )
        with progress_bar(name, recipe.steps, recipe.progress, start) as bar:
            for step, batch in zip(range(start, recipe.steps), batches, strict=False):
                with seeded(derive(recipe.seed, f"step {rank}", step), state.device):
                    if source:
                        batch = batch | {"noise": source(len(batch["data"]))}
                    loss = trainer.step(step, placed(batch, state.device, dtype))
                done = step + 1
                if folder and state.is_main_process and done % recipe.checkpoint_every == 0:
                    trainer.save(folder / CHECKPOINT, done)
                bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
                bar.update()
                if recipe.callback:
                    recipe.callback(done, loss)
        trainer.finish()
    models.set_record(net.eval(), {"sample_steps": sample_steps} if sample_steps else {})
    if folder and state.is_main_process:
        models.save(net, folder)
        (folder / CHECKPOINT).unlink(missing_ok=True)
    state.wait_for_everyone()
