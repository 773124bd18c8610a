"""Training, reflow and distillation: one loop, with different pairs and different times."""

import copy
import inspect
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from flowsolve.checks import whole_number
from flowsolve.equations.schedules import Schedule
from flowsolve_torch.models.blanks import describe_uncond
from flowsolve_torch.training import models
from flowsolve_torch.training.batches import Draw
from flowsolve_torch.training.branches import keep_conditions
from flowsolve_torch.training.conditioning import Keywords, Mask
from flowsolve_torch.training.fingerprints import sketch
from flowsolve_torch.training.history import History
from flowsolve_torch.training.inputs import Conditions, Folder, Rows, check_names
from flowsolve_torch.training.items import Reader
from flowsolve_torch.training.lessons import Lessons
from flowsolve_torch.training.loaders import Data, as_batches
from flowsolve_torch.training.loop import Stage, first_steps, fit
from flowsolve_torch.training.objective import UNCOND_SHARE, Objective
from flowsolve_torch.training.optimizers import default_learning_rate, trainable
from flowsolve_torch.training.pairs import PAIR_OPTIONS, Pairs
from flowsolve_torch.training.randomness import derive, if_repeatable
from flowsolve_torch.training.recipe import Recipe
from flowsolve_torch.training.runs import Identity, claimed
from flowsolve_torch.training.sources import Source, SourceLike, starts_at_gaussian
from flowsolve_torch.training.starts import comes_from, describe_start, trained_in
from flowsolve_torch.training.targets import Target
from flowsolve_torch.training.teachers import Teacher, copy_to_train
from flowsolve_torch.training.validation import Validation

MAX_ROUNDS, _MAX_SAMPLE_STEPS = 1000, 10_000
_RECIPE_OPTIONS = set(inspect.signature(Recipe).parameters) - {"steps"}


def train(
    net: nn.Module,
    data: Data,
    *,
    steps: int = 6000,
    conditions: Conditions | None = None,
    key: str | None = None,
    mask: str | Rows | None = None,
    schedule: str | Schedule | None = None,
    prediction: str | None = None,
    source: SourceLike | None = None,
    coupling: str = "independent",
    uncond: Conditions | None = None,
    uncond_share: float = UNCOND_SHARE,
    check_scale: bool = True,
    out: Folder = None,
    **options: Any,
) -> History:
    """Fit `net(x, t, **conditions)` in place. It ends in eval mode, holding the averaged weights.

    Args:
        data: a tensor, an array, a dict of them or `Pairs`; or a Dataset or DataLoader whose items
            are x, (x, label), (x, {name: condition}) or a dict.
        conditions: for a tensor or array, the network's keyword arguments, one row a sample.
        key: the samples' name in a dict, whose other entries are conditions. By default "data",
            "x", or the one entry that the network does not take.
        times, loss, mask, schedule, prediction, uncond, uncond_share: as in `flow_loss`. The
            network remembers its schedule, prediction and uncond.
        source: in place of Gaussian noise; see `make_pairs`.
        coupling: "ot" as in `flow_loss`; "given" if items are (noise, x, ...) or hold "noise".
        check_scale: whether to refuse data that is far from unit scale.
        out: a folder for checkpoints and the model. Repeating the call resumes, and with more
            steps extends a finished run.
        batch_size: over all processes; 256, or a DataLoader's own.
        accumulate: the number of batches in one step.
        optimizer: a function from the list of weights to a torch optimizer.
        learning_rate: the peak rate; by default 2 / (the largest fan-in, at least 256), or your
            optimizer's own.
        weight_decay: the default optimizer's, on matrices and kernels only, 0.05.
        ema: the decay of the weights' moving average, 0.99; 0 turns it off.
        seed: fixes the order of the data, the noise, t and dropout.
        validation: held-out data in a form of `data` or as (x, conditions), or a function from
            the network to a number.
        validate_every: a tenth of the steps, and at most 1000.
        checkpoint_every: steps between checkpoints, 1000.
        log_with: Accelerate's trackers, by name or as objects.
        progress: whether to show a bar on a terminal.
        callback: receives (step, loss) after each step, and `history` if it requires that. It ends
            the run by raising StopIteration.

    Raises:
        FloatingPointError: if the loss is not finite. The last checkpoint stays as it was.
    """
    trainable(net)
    check_names(options, _RECIPE_OPTIONS)
    if isinstance(data, DataLoader):
        own = data.batch_size or Recipe.batch_size
        if options.setdefault("batch_size", own) != own:
            raise ValueError("a DataLoader has its own batch size; leave batch_size= out")
    is_paired = isinstance(data, Pairs) or coupling == "given"
    if is_paired and (source is not None or coupling == "ot"):
        raise ValueError('pairs hold their own starting points; leave out source= and "ot"')
    recipe, target = Recipe(steps, **options), Target(net, schedule, prediction)
    masking, conditions = Mask.of(mask, net, conditions)
    objective = Objective(
        recipe.times, recipe.loss, target, masking, coupling, uncond, uncond_share
    )
    reader = Reader(Keywords.of(net), key, masking.name, is_paired)
    batches = as_batches(data, conditions, recipe.batch_size, reader)
    draw = None if source is None else Source(source)

    record = target.record()
    if uncond:
        record["uncond"] = describe_uncond(uncond)
    if isinstance(data, Pairs):
        is_gaussian = not data.has_own_source()
    elif is_paired:
        is_gaussian = starts_at_gaussian(batches, recipe.batch_size)
    else:
        is_gaussian = draw is None or draw.is_gaussian
    if not is_gaussian:
        record["own_source"] = True

    stage = Stage(
        "train",
        lambda: batches,
        objective,
        record,
        Validation.of(recipe, objective, reader, draw),
        source=draw,
        checks_scale=check_scale,
    )
    if out is None:
        return fit(net, stage, recipe, None)
    folder = Path(out)
    first = replace(recipe, steps=first_steps(folder, recipe.steps))
    identity = first.identity(net, batches.example, masking) | objective.identity()
    identity |= batches.identity(Draw(first.batch_size, first.seed), first.steps * first.accumulate)
    identity |= Identity(
        {"source": draw and if_repeatable(lambda: sketch(draw(4)))},
        {
            "source's rows": draw and draw.fingerprint(),
            "starting weights": None if comes_from(folder, net) else describe_start(net),
        },
    )
    with claimed(folder, "train", identity), trained_in(folder, net):
        return fit(net, stage, recipe, folder)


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
            is a rectified flow in forward time or comes from `train`. The result is a rectified
            flow that predicts velocity, whatever the teacher.
        out: a folder for the pairs, checkpoints and model. Repeating the call resumes.
        **options: those of `make_pairs`, and of `train` its `mask` and those from `batch_size` on.
            `validation` takes held-out pairs. `times` defaults to "early", and `loss` to
            "pseudo-huber".
    """
    options = {"times": "early", "loss": "pseudo-huber"} | options
    rounds = whole_number("rounds", rounds, 1, MAX_ROUNDS)
    return _teach("reflow", teacher, student, pairs, steps, out, options, rounds=rounds)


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
    return _teach("distill", teacher, student, pairs, steps, out, options, sample_steps=nodes)


def _teach(
    stage: str,
    teacher: Teacher,
    student: nn.Module | None,
    pairs: int | Pairs,
    steps: int,
    out: Folder,
    options: Mapping[str, Any],
    *,
    rounds: int = 1,
    sample_steps: int | None = None,
) -> nn.Module:
    check_names(options, _RECIPE_OPTIONS | PAIR_OPTIONS | {"mask"})
    request = {name: value for name, value in options.items() if name in PAIR_OPTIONS}
    recipe = Recipe(steps, **{name: options[name] for name in options.keys() & _RECIPE_OPTIONS})
    if isinstance(pairs, Pairs) and (request.keys() - {"shape"} or rounds > 1):
        raise ValueError(
            f"ready Pairs serve one round as they are; leave out rounds= and {sorted(request)}"
        )
    net = copy_to_train(teacher, student)
    if sample_steps and not (recipe.learning_rate or recipe.optimizer):
        recipe = replace(recipe, learning_rate=default_learning_rate(net) / 3)
    mask, conditions = Mask.of(options.get("mask"), net, request.get("conditions"))
    if not mask.is_passed or (isinstance(pairs, Pairs) and conditions):
        raise ValueError(
            "here mask= must be a condition that the networks take: an array beside pairs to make, "
            "or the name of one that ready Pairs hold"
        )
    objective = Objective(recipe.times, recipe.loss, mask=mask, coupling="given")
    validation = Validation.of(recipe, objective, Reader(Keywords.of(net), None, mask.name, True))

    root = None if out is None else Path(out)
    lessons = Lessons(teacher, net, pairs, request | {"conditions": conditions}, recipe, mask)
    if not models.is_finished(root):
        lessons.check_room(root)
    record, original = lessons.record(), first_steps(root, recipe.steps)
    if sample_steps:
        record["sample_steps"] = sample_steps

    def identity() -> Identity:
        # A student that the user built may be a fresh draw; a teacher's copy is exactly the same.
        start = models.digest_weights(net) if student is None else describe_start(net)
        own = Identity(
            {"rounds": rounds, "sample_steps": sample_steps}, {"starting weights": start}
        )
        return lessons.identity(original) | own

    with claimed(root, stage, identity()) if root else nullcontext():
        for number in range(1, rounds + 1):
            # The last round's model lies in `out` itself, and more steps extend only that round.
            workspace, is_last = root and root / f"round-{number}", number == rounds
            seed = derive(recipe.seed, stage, number)
            lesson = Stage(
                stage if rounds == 1 else f"{stage}-{number}",
                partial(lessons.make, teacher, seed, workspace),
                objective,
                record,
                validation,
                set_mode=keep_conditions if lessons.is_conditional else None,
            )
            length, folder = (recipe.steps, root) if is_last else (original, workspace)
            fit(net, lesson, replace(recipe, seed=seed, steps=length), folder)
            teacher = net if is_last else copy.deepcopy(net)
    return net
