"""Training, reflow and distillation: one loop, with different pairs and different times."""

import copy
import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from flowsolve.checks import whole_number
from flowsolve.equations.records import Record
from flowsolve.equations.schedules import RF
from flowsolve_torch.models.clock import FORWARD
from flowsolve_torch.training import models, teachers
from flowsolve_torch.training.batches import Data, Draw, as_batches
from flowsolve_torch.training.branches import (
    keep_conditions,
)
from flowsolve_torch.training.fingerprints import sketch
from flowsolve_torch.training.inputs import (
    Conditions,
    Folder,
    check_names,
    check_unit_scale,
)
from flowsolve_torch.training.lessons import Lessons
from flowsolve_torch.training.loop import (
    Recipe,
    default_learning_rate,
    fit,
    is_finished,
    load_finished,
    trainable,
)
from flowsolve_torch.training.pairs import PAIR_OPTIONS, Pairs
from flowsolve_torch.training.randomness import derive, if_repeatable
from flowsolve_torch.training.runs import Identity, claimed
from flowsolve_torch.training.sources import Source, SourceLike
from flowsolve_torch.training.teachers import Teacher

MAX_ROUNDS, _MAX_SAMPLE_STEPS = 1000, 10_000
_RECIPE_OPTIONS = set(inspect.signature(Recipe).parameters) - {"steps"}


def train(
    net: nn.Module,
    data: Data,
    *,
    steps: int = 6000,
    conditions: Conditions | None = None,
    source: SourceLike | None = None,
    check_scale: bool = True,
    out: Folder = None,
    **options: Any,
) -> None:
    """Fit `net(x, t, **conditions)` in place. It ends in eval mode, holding the averaged weights.

    Args:
        data: a tensor, an array or `Pairs`; or a Dataset or DataLoader whose items are x,
            (x, label) or (x, {name: condition}).
        conditions: for a tensor or array, the network's keyword arguments, one row a sample.
        source: in place of Gaussian noise; see `make_pairs`.
        check_scale: whether to refuse data that is far from unit scale.
        out: a folder for checkpoints and the model. Repeating the call resumes.
        batch_size: over all processes; 256, or a DataLoader's own.
        learning_rate: AdamW's peak rate; by default 2 / (the largest fan-in, at least 256).
        times, loss: as in `flow_loss`.
        weight_decay: AdamW's, on matrices and kernels only, 0.05.
        ema: the decay of the weights' moving average, 0.99; 0 turns it off.
        seed: fixes the order of the data, the noise, t and dropout.
        checkpoint_every: steps between checkpoints, 1000.
        progress: whether to show a bar on a terminal.
        callback: receives (step, loss) after each step.

    Raises:
        FloatingPointError: if the loss is not finite. The last checkpoint stays as it was.
    """
    trainable(net)
    check_names(options, _RECIPE_OPTIONS)
    if isinstance(data, DataLoader):
        own = data.batch_size or Recipe.batch_size
        if options.setdefault("batch_size", own) != own:
            raise ValueError("a DataLoader has its own batch size; leave batch_size= out")
    if isinstance(data, Pairs) and source is not None:
        raise ValueError("Pairs hold their own starting points; leave source= out")
    recipe = Recipe(steps, **options)
    batches = as_batches(data, conditions, recipe.batch_size)
    draw = None if source is None else Source(source)
    own_source = data.has_own_source() if isinstance(data, Pairs) else draw and not draw.is_gaussian
    record = Record(own_source=True) if own_source else Record()

    def identity() -> Identity:
        inputs = batches.identity(Draw(recipe.batch_size, recipe.seed), recipe.steps)
        start = Identity(
            {"source": draw and if_repeatable(lambda: sketch(draw(4)))},
            {"source's rows": draw and draw.fingerprint()},
        )
        return recipe.identity(net, batches.example) | inputs | start

    check = check_unit_scale if check_scale else None
    folder = None if out is None else Path(out)
    with claimed(folder, "train", identity()) if folder else nullcontext():
        if not load_finished(net, folder, recipe, record):
            fit(net, batches, recipe, folder, name="train", record=record, source=draw, check=check)


def reflow(
    teacher: Teacher,
    *,
    pairs: int | Pairs = 50_000,
    steps: int = 4000,
    rounds: int = 1,
    student: nn.Module | None = None,
    out: Folder = None,
    **options: Any,
) -> nn.Module:
    """A new network with straighter paths, trained on the pairs of the teacher's flow.

    Args:
        teacher: a network, a `FlowODE` or a velocity function. It is not changed.
        pairs: how many to make in each round, or ready `Pairs` for a single round.
        rounds: each round's network teaches the next.
        student: the network to start from, which is copied. By default the teacher's own, if that
            is a rectified flow in forward time.
        out: a folder for the pairs, checkpoints and model. Repeating the call resumes.
        **options: those of `make_pairs` and `train`. `times` defaults to "early", and `loss` to
            "pseudo-huber".
    """
    options = {"times": "early", "loss": "pseudo-huber"} | options
    rounds = whole_number("rounds", rounds, 1, MAX_ROUNDS)
    return _teach("reflow", teacher, student, pairs, steps, out, options, rounds, None)


def distill(
    teacher: Teacher,
    *,
    pairs: int | Pairs = 50_000,
    steps: int = 2000,
    sample_steps: int = 1,
    student: nn.Module | None = None,
    out: Folder = None,
    **options: Any,
) -> nn.Module:
    """A new network for exactly `sample_steps` Euler steps, a plan that it carries into `solve`.

    This is `reflow` with t pinned to the nodes of that plan, and takes the same arguments. The
    default learning rate is a third of `train`'s; for a single step `loss` is "keep-spread".
    """
    nodes = whole_number("sample_steps", sample_steps, 1, _MAX_SAMPLE_STEPS)
    if "times" in options:
        raise TypeError("distill pins t to the student's own grid; leave times= out")
    pinned = {"times": lambda count: torch.randint(nodes, (count,)) / nodes}
    options = {"loss": "keep-spread" if nodes == 1 else "pseudo-huber"} | options | pinned
    return _teach("distill", teacher, student, pairs, steps, out, options, 1, nodes)


def _teach(
    stage: str,
    teacher: Teacher,
    student: nn.Module | None,
    pairs: int | Pairs,
    steps: int,
    out: Folder,
    options: Mapping[str, Any],
    rounds: int,
    sample_steps: int | None,
) -> nn.Module:
    check_names(options, _RECIPE_OPTIONS | PAIR_OPTIONS)
    request = {name: value for name, value in options.items() if name in PAIR_OPTIONS}
    recipe = Recipe(steps, **{name: options[name] for name in options.keys() - request.keys()})
    if isinstance(pairs, Pairs) and (request.keys() - {"shape"} or rounds > 1):
        raise ValueError(
            f"ready Pairs serve one round as they are; leave out rounds= and {sorted(request)}"
        )
    net = _copy_to_train(teacher, student)
    if sample_steps and recipe.learning_rate is None:
        recipe = replace(recipe, learning_rate=default_learning_rate(net) / 3)

    root = None if out is None else Path(out)
    lessons = Lessons(teacher, net, pairs, request, recipe)
    if not is_finished(root):
        lessons.check_room(root)
    record = lessons.record()
    if sample_steps:
        record["sample_steps"] = sample_steps
    shape = Identity({"rounds": rounds, "sample_steps": sample_steps})
    with claimed(root, stage, lessons.identity() | shape) if root else nullcontext():
        for number in range(1, rounds + 1):
            # The last round's model lies in `out` itself, where `load` looks for it.
            workspace = root and root / f"round-{number}"
            folder = root if number == rounds else workspace
            if not load_finished(net, folder, recipe, record):
                seed = derive(recipe.seed, stage, number)
                fit(
                    net,
                    lessons.make(teacher, seed, workspace),
                    replace(recipe, seed=seed),
                    folder,
                    name=stage,
                    record=record,
                    set_mode=keep_conditions if lessons.is_conditional else None,
                )
            teacher = net
    return net


def _copy_to_train(teacher: Teacher, student: nn.Module | None) -> nn.Module:
    if student is None:
        flow = teachers.as_flow(teacher)
        student = teachers.network_of(flow)
        is_plain = isinstance(flow.schedule, RF) and flow.prediction == "velocity"
        if student is None or not is_plain or getattr(flow.model, "clock", None) != FORWARD:
            raise ValueError(
                "this teacher is not a network that predicts the rectified flow's velocity from t "
                "in [0, 1], so it cannot be its own student; pass a network as student="
            )
    if not isinstance(student, nn.Module):
        raise TypeError(f"student must be an nn.Module, not {student!r}")
    net = copy.deepcopy(student)
    if not any(weight.requires_grad for weight in net.parameters()):
        net.requires_grad_(True)  # a teacher is often frozen whole
    models.set_record(net, {})
    trainable(net)
    return net
