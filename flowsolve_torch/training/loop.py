"""The one training loop."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from flowsolve.equations.records import Record, record_of
from flowsolve_torch.training import models
from flowsolve_torch.training.batches import Batches, Draw
from flowsolve_torch.training.conditioning import check_not_inverted
from flowsolve_torch.training.history import HISTORY, History, Log
from flowsolve_torch.training.inputs import (
    Columns,
    check_unit_scale,
    conditions_in,
    parameters_of,
    placed,
    working_dtype,
)
from flowsolve_torch.training.objective import Objective, check_labelled
from flowsolve_torch.training.processes import on_device, processes, progress_bar
from flowsolve_torch.training.randomness import derive, seeded
from flowsolve_torch.training.recipe import Recipe
from flowsolve_torch.training.sources import Source
from flowsolve_torch.training.storage import SETTINGS, load_tensors, save_tensors
from flowsolve_torch.training.trainer import Trainer
from flowsolve_torch.training.validation import Validation

CHECKPOINT = "checkpoint.safetensors"


@dataclass(frozen=True)
class Stage:
    """What sets one stage apart from another."""

    name: str
    data: Callable[[], Batches]
    """Called only if there are steps to take."""
    objective: Objective
    record: Record
    """What the network carries afterwards."""
    validation: Validation | None = None
    source: Source | None = None
    checks_scale: bool = False
    set_mode: Callable[[nn.Module], None] | None = None
    """Adjusts the network once it is in training mode, for batches of several kinds."""


def fit(net: nn.Module, stage: Stage, recipe: Recipe, folder: Path | None) -> History:
    """Train in place, from whatever `folder` holds, and leave the result there."""
    state, history = processes(), History()
    if folder and models.is_finished(folder):
        history, asked = _load_finished(net, folder, recipe.steps)
        if asked == recipe.steps:
            models.set_record(net, stage.record)  # a file of version 1 holds only a part
            if recipe.progress:
                state.print(f"loaded the finished run in {folder}; nothing to train", sys.stderr)
            return history
    data, record = stage.data(), record_of(net)
    with on_device(net), torch.inference_mode(False), torch.enable_grad():
        is_dense = not (stage.set_mode or stage.objective.uncond)
        trainer = Trainer(net, recipe, stage.objective, history, is_dense)
        start = history.steps
        try:
            models.set_record(net, stage.record)
            if folder and (folder / CHECKPOINT).exists():
                trainer.restore(folder / CHECKPOINT)
            _take_steps(trainer, data, stage, folder)
        finally:
            if trainer.history.steps == start:  # it failed, and the weights are as they were
                models.set_record(net, record)
        trainer.finish()
    net.eval()
    if folder and state.is_main:
        save_tensors(folder / HISTORY, "history", trainer.history.tensors())
        models.save(net, folder, steps=recipe.steps, step=trainer.history.steps)
        (folder / CHECKPOINT).unlink(missing_ok=True)
    state.wait_for_all()
    return trainer.history


def _take_steps(trainer: Trainer, data: Batches, stage: Stage, folder: Path | None) -> None:
    state, net, recipe, history = processes(), trainer.net, trainer.recipe, trainer.history
    first, dtype = history.steps * recipe.accumulate, working_dtype(net)
    batches = data.batches(Draw(recipe.batch_size, recipe.seed, first, state.rank, state.count))
    bar = progress_bar(stage.name, recipe.steps, recipe.progress, history.steps)
    with bar, Log(recipe.log_with, stage.name, folder) as log:
        for index in range(first, recipe.steps * recipe.accumulate):
            batch, ends_step = next(batches), (index + 1) % recipe.accumulate == 0
            with seeded(derive(recipe.seed, f"step {state.rank}", index), state.device):
                if stage.source:
                    batch = batch | {"noise": stage.source(len(batch["data"]))}
                batch = placed(batch, state.device, dtype)
                if index == first or not net.training:  # a callback may have called eval
                    net.train()
                    if stage.set_mode:
                        stage.set_mode(net)
                if index == 0:
                    _check_start(stage, net, batch)
                trainer.accumulate(batch)
                if not ends_step:
                    continue
                trainer.step()
            if stage.validation and recipe.validates_at(history.steps):
                with trainer.averaged():
                    history.validation[history.steps] = stage.validation(net)
            if folder and state.is_main and history.steps % recipe.checkpoint_every == 0:
                trainer.save(folder / CHECKPOINT)
            bar.set_postfix_str(f"loss {history.loss[-1]:.4g}", refresh=False)
            bar.update()
            stops = state.any(_asks_to_stop(recipe.callback, history))
            log.update(history, is_last=stops or history.steps == recipe.steps)
            if stops:
                return


def _check_start(stage: Stage, net: nn.Module, batch: Columns) -> None:
    """Before any weight changes."""
    mask, conditions = stage.objective.mask, conditions_in(batch)
    check_labelled(net, mask.for_network(conditions))
    real = mask.real_entries(batch["data"], conditions)
    if real is not None:
        check_not_inverted(real)
    if stage.checks_scale:
        check_unit_scale(batch if real is None else batch | {"data": batch["data"].where(real, 0)})
    if stage.validation:
        stage.validation.check_like(batch)


def _asks_to_stop(callback: Callable[..., object] | None, history: History) -> bool:
    if callback is None:
        return False
    parameter = parameters_of(callback).get("history")
    wants_history = parameter is not None and parameter.default is parameter.empty
    with suppress(StopIteration):
        callback(history.steps, history.loss[-1], **({"history": history} if wants_history else {}))
        return False
    return True


def _load_finished(net: nn.Module, folder: Path, steps: int) -> tuple[History, int]:
    """Fill the network with the result in `folder`. Also gives the steps that were asked of it."""
    _, facts = load_tensors(folder / models.MODEL, "model")
    asked = facts.get("steps") or first_steps(folder, steps)
    if asked > steps:
        raise ValueError(
            f"{folder} holds a run that differs in its steps, of which it has {asked}; ask for as "
            "many to load it, or for more to extend it"
        )
    models.load(folder, net)
    stored = load_tensors(folder / HISTORY, "history")[0] if (folder / HISTORY).exists() else {}
    return History.from_tensors(stored, facts.get("step") or asked), asked


def first_steps(folder: Path | None, steps: int) -> int:
    """The steps that identify a run. Once it has finished, they stay as it is extended."""
    if folder and models.is_finished(folder):
        with suppress(OSError, ValueError, KeyError):  # claiming the folder says what is wrong
            return int(json.loads((folder / SETTINGS).read_bytes())["steps"])
    return steps
