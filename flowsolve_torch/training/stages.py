"""Training, reflow and distillation: one loop, with different pairs and different times."""

import copy
import inspect
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from flowsolve.checks import whole_number
from flowsolve.schedules import RF
from flowsolve_torch.models.clock import FORWARD
from flowsolve_torch.training import teachers
from flowsolve_torch.training.batches import as_batches
from flowsolve_torch.training.inputs import Folder, check_names, resolve_source
from flowsolve_torch.training.loop import (
    Recipe,
    default_learning_rate,
    fit,
    load_finished,
    trainable,
)
from flowsolve_torch.training.pairs import PAIR_OPTIONS, PairMaker, Pairs
from flowsolve_torch.training.processes import claim_together
from flowsolve_torch.training.randomness import derive, if_repeatable
from flowsolve_torch.training.storage import release, sketch

_RECIPE_OPTIONS = set(inspect.signature(Recipe).parameters) - {"steps"}


def train(
    net: nn.Module,
    data: Any,
    *,
    steps: int = 6000,
    conditions: Mapping[str, Any] | None = None,
    source: Any = None,
    out: Folder = None,
    **options: Any,
) -> None:
    """Fit `net(x, t, **conditions)` in place. It ends in eval mode, holding the averaged weights.

    Args:
        data: a tensor, an array or `Pairs`; or a Dataset or DataLoader whose items are x,
            (x, label) or (x, {name: condition}).
        conditions: for a tensor or array, the network's keyword arguments, one row a sample.
        source: in place of Gaussian noise; see `make_pairs`.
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
    draw = None if source is None else resolve_source(source, None)[0]
    folder = None if out is None else Path(out)
    is_new = False
    if folder:
        drawn = draw and if_repeatable(lambda: sketch(draw(4)))
        inputs = {"data": batches.describe(), "source": drawn}
        is_new = claim_together(folder, "train", recipe.describe(net) | inputs)
    try:
        if not load_finished(net, folder, recipe):
            fit(net, batches, recipe, folder, name="train", source=draw)
    except BaseException:
        if folder and is_new:
            release(folder)
        raise


def reflow(
    teacher: Any,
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
    rounds = whole_number("rounds", rounds)
    return _teach("reflow", teacher, student, pairs, steps, out, options, rounds, None)


def distill(
    teacher: Any,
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
    nodes = whole_number("sample_steps", sample_steps)
    if "times" in options:
        raise TypeError("distill pins t to the student's own grid; leave times= out")
    pinned = {"times": lambda count: torch.randint(nodes, (count,)) / nodes}
    options = {"loss": "keep-spread" if nodes == 1 else "pseudo-huber"} | options | pinned
    return _teach("distill", teacher, student, pairs, steps, out, options, 1, nodes)


def _teach(
    stage: str,
    teacher: Any,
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

    def coupling(teacher: Any, seed: int) -> Pairs | PairMaker:
        if isinstance(pairs, Pairs):
            return pairs
        return PairMaker(teacher, pairs=pairs, seed=seed, **request)

    root = None if out is None else Path(out)
    if root:
        made_from = coupling(teacher, recipe.seed).describe()
        inputs = {"pairs": made_from} if isinstance(pairs, Pairs) else made_from
        shape = {"rounds": rounds, "sample_steps": sample_steps}
        claim_together(root, stage, recipe.describe(net) | inputs | shape)
    for number in range(1, rounds + 1):
        # The last round's model lies in `out` itself, where `load` looks for it.
        workspace = root and root / f"round-{number}"
        folder = root if number == rounds else workspace
        if not load_finished(net, folder, recipe):
            seed = derive(recipe.seed, stage, number)
            table = coupling(teacher, seed)
            if isinstance(table, PairMaker):
                shards = workspace and workspace / "pairs"
                table = table.make(recipe.batch_size, shards, recipe.progress)
            fit(
                net,
                table,
                replace(recipe, seed=seed),
                folder,
                name=stage,
                sample_steps=sample_steps,
            )
            del table
        teacher = net
    return net


def _copy_to_train(teacher: Any, student: nn.Module | None) -> nn.Module:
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
    trainable(net)
    return net
