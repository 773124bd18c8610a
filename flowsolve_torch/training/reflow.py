"""Reflow: training a student on the two ends of its teacher's paths.

With `out=`, a run of two rounds leaves these files:

    run.json                      the fingerprint of the whole call
    round-1/pairs/                the shards of the teacher's pairs
    round-1/branch/               the extra pairs of a conditional student
    round-1/model.safetensors     the first round's student, which teaches the second
    round-2/pairs/, branch/       the pairs of that student
    model.safetensors             the last round's student, which is the result

While a round trains, `checkpoint.safetensors` stands where its model will be.

To resume, `train_student` checks `run.json` and then goes through every round again. A round
whose model exists only loads it. The first round without one makes the shards that are missing,
and trains on from its checkpoint. `resume.py` has the check.
"""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack, cast

from torch import nn

from flowsolve.checks import whole_number
from flowsolve.equations.metadata import metadata_of
from flowsolve_torch.models.conventions import FORWARD
from flowsolve_torch.training.checkpoints import digest_weights, is_finished, set_metadata
from flowsolve_torch.training.conditioning import AcceptedConditions, Mask, resolve_mask
from flowsolve_torch.training.config import LoopOptions, TrainingConfig, TrainOptions
from flowsolve_torch.training.data import BatchParser
from flowsolve_torch.training.distillation_data import DistillationData, stop_dropping_conditions
from flowsolve_torch.training.inputs import Columns, Folder, Rows, check_option_names
from flowsolve_torch.training.loop import (
    Stage,
    Validation,
    config_fingerprint,
    example_batch,
    fit,
)
from flowsolve_torch.training.objective import Objective, Target
from flowsolve_torch.training.pairs import PairOptions, Pairs
from flowsolve_torch.training.randomness import derive_seed
from flowsolve_torch.training.resume import (
    Fingerprint,
    check_resume,
    claim_folder,
    network_fingerprint,
    network_output,
    original_steps,
)
from flowsolve_torch.training.teachers import Teacher, as_flow, network_of
from flowsolve_torch.training.trainer import trainable_weights

MAX_ROUNDS = 1000


class StudentOptions(LoopOptions, PairOptions, total=False):
    """The keyword arguments that `reflow` and `distill` share."""

    mask: str | Rows | None


class ReflowOptions(StudentOptions, TrainOptions, total=False):
    """The keyword arguments of `reflow`."""


def reflow(
    teacher: Teacher,
    *,
    pairs: int | Pairs = 50_000,
    steps: int = 4000,
    rounds: int = 1,
    student: nn.Module | None = None,
    out: Folder = None,
    resume: bool = False,
    **options: Unpack[ReflowOptions],
) -> nn.Module:
    """Train a new network that has the teacher's samples and straighter paths.

    The teacher's flow carries each noise z0 to a sample z1. The student v minimises the error of
    v(t z1 + (1 - t) z0, t) against z1 - z0 on these pairs, as in Liu, Gong and Liu, "Flow Straight
    and Fast: Learning to Generate and Transfer Data with Rectified Flow" (arXiv:2209.03003).

    Args:
        teacher: A network, a `FlowODE` or a velocity function. It is not changed.
        pairs: How many pairs to make in each round, or ready `Pairs` for a single round.
        steps: The optimizer steps of each round.
        rounds: How often to reflow. Each round's student teaches the next.
        student: The network to start from, which is copied. By default the teacher's own, if that
            is a rectified flow in forward time or comes from `train`.
        out: A folder for the pairs, checkpoints and result. Repeating the call resumes the run,
            or loads its result. With more steps it extends the last round.
        resume: True says that a run in `out` is this one, as far as that cannot be checked: for a
            function, a Dataset as `source`, or a `student` with other initial weights. Other
            settings, arrays or teacher's weights still raise. A new folder does not need it.
        shape, source, conditions, invert, solver, solver_steps: As in `make_pairs`.
        mask: As in `train`. It must be a condition that both networks take.
        times: As in `train`, but by default "early".
        loss: As in `train`, but by default "pseudo-huber".
        validation: Held-out `Pairs`, or a function from the network to a number.
        batch_size, accumulate, optimizer, learning_rate, weight_decay, ema, seed: As in `train`.
        validate_every, checkpoint_every, log_with, progress, callback: As in `train`.

    Returns:
        The student, in eval mode. It is a rectified flow that predicts velocity, whatever the
        teacher is.

    Raises:
        ValueError: If an option is invalid, the teacher needs a `student`, the pairs would not
            fit, or `out` holds another run, or may hold one and `resume` is false.
        TypeError: If an option is unknown, or an argument has the wrong type.
        FileExistsError: If `out` holds other files, or another run is working in it.
        FloatingPointError: If the loss is not finite.

    Example:
        >>> import torch
        >>> import flowsolve as fs
        >>> import flowsolve_torch as ft
        >>> teacher = ft.MLP(dim=2, width=8, depth=1)
        >>> student = ft.reflow(teacher, shape=(2,), pairs=64, steps=5)
        >>> fs.solve(ft.wrap(student), torch.randn(3, 2), steps=2).x.shape
        torch.Size([3, 2])
    """
    check_option_names(options, ReflowOptions)
    rounds = whole_number("rounds", rounds, 1, MAX_ROUNDS)
    options.setdefault("times", "early")
    options.setdefault("loss", "pseudo-huber")

    config = student_config(steps, options)
    net = copy_student(teacher, student)
    train_student(
        "reflow",
        teacher,
        net,
        pairs,
        config,
        options,
        out=out,
        resume=resume,
        is_teachers_copy=student is None,
        rounds=rounds,
    )
    return net


def train_student(
    kind: str,
    teacher: Teacher,
    net: nn.Module,
    pairs: int | Pairs,
    config: TrainingConfig,
    options: StudentOptions,
    *,
    out: Folder,
    resume: bool,
    is_teachers_copy: bool,
    rounds: int = 1,
    sample_steps: int | None = None,
) -> None:
    """Train `net` in place on the teacher's pairs. `kind` is "reflow" or "distill"."""
    check_resume(resume)
    root = None if out is None else Path(out)
    pair_options, mask = _read_pair_options(options, net, pairs, rounds)
    objective = Objective(config.times, config.loss, mask=mask, coupling="given")
    validation = None
    if config.validation is not None:
        parser = BatchParser(AcceptedConditions.of(net), mask=mask.name, is_paired=True)
        validation = Validation(config, objective, parser)

    data = DistillationData(teacher, net, pairs, pair_options, config, mask)
    if not is_finished(root):
        data.check_room(root)
    metadata = data.metadata()
    if sample_steps:
        metadata["sample_steps"] = sample_steps

    # More steps extend only the last round of a finished run. The others keep their length.
    original_config = replace(config, steps=original_steps(root, config.steps))

    example = None
    claim: AbstractContextManager[None] = nullcontext()
    if root:
        example = example_batch(data.example, config, mask)
        fingerprint = config_fingerprint(original_config, net, mask)
        fingerprint |= _student_fingerprint(net, example, is_teachers_copy)
        fingerprint |= data.fingerprint()
        fingerprint |= Fingerprint({"rounds": rounds, "sample_steps": sample_steps})
        claim = claim_folder(root, kind, fingerprint, resume)

    with claim:
        for number in range(1, rounds + 1):
            round_folder = root / f"round-{number}" if root else None
            seed = derive_seed(config.seed, kind, number)
            stage = Stage(
                kind if rounds == 1 else f"{kind}-{number}",
                make_data=partial(data.make, teacher, seed, round_folder),
                objective=objective,
                metadata=metadata,
                example=example,
                validation=validation,
                adjust_mode=stop_dropping_conditions if data.is_conditional else None,
            )

            # `fit` loads a finished round without making its pairs, and continues a checkpoint.
            if number < rounds:
                fit(net, stage, replace(original_config, seed=seed), round_folder)
                teacher = copy.deepcopy(net)
            else:
                fit(net, stage, replace(config, seed=seed), root)


def student_config(steps: int, options: Mapping[str, Any]) -> TrainingConfig:
    """Return the config made of those options that concern the training loop."""
    names = options.keys() & TrainOptions.__optional_keys__
    return TrainingConfig(steps, **{name: options[name] for name in names})


def copy_student(teacher: Teacher, student: nn.Module | None) -> nn.Module:
    """Return a trainable copy of the student or the teacher's network, with no metadata."""
    if student is None:
        student = _teachers_network(teacher)
    if not isinstance(student, nn.Module):
        raise TypeError(f"student must be an nn.Module, not {student!r}")

    net = copy.deepcopy(student)
    if not any(weight.requires_grad for weight in net.parameters()):
        net.requires_grad_(True)  # a teacher is often frozen whole
    trainable_weights(net)
    set_metadata(net, {})
    return net


def _teachers_network(teacher: Teacher) -> nn.Module:
    """Return the teacher's network, if it can be called as the training loop calls a student."""
    flow = as_flow(teacher)
    net = network_of(flow)
    is_rectified = Target(None, flow.schedule, flow.prediction).is_rectified_velocity
    was_trained_here = "prediction" in metadata_of(net)
    has_forward_time = getattr(flow.model, "clock", None) == FORWARD
    if net is None or not has_forward_time or not (is_rectified or was_trained_here):
        raise ValueError(
            "this teacher is not a network that predicts the rectified flow's velocity from t "
            "in [0, 1], so it cannot be its own student; pass a network as student="
        )
    return net


def _read_pair_options(
    options: Mapping[str, Any], net: nn.Module, pairs: int | Pairs, rounds: int
) -> tuple[PairOptions, Mask]:
    """Return the options for making pairs, with a mask array among the conditions, and the mask."""
    names = options.keys() & PairOptions.__optional_keys__
    are_ready = isinstance(pairs, Pairs)
    if are_ready and (names - {"shape"} or rounds > 1):
        raise ValueError(
            f"ready Pairs serve one round as they are; leave out rounds= and {sorted(names)}"
        )

    mask, conditions = resolve_mask(options.get("mask"), net, options.get("conditions"))
    if not mask.is_passed or (are_ready and conditions):
        raise ValueError(
            "here mask= must be a condition that the networks take: an array if the pairs are to "
            "be made, or the name of a condition that ready Pairs hold"
        )

    pair_options = cast(PairOptions, {name: options[name] for name in names})
    pair_options["conditions"] = conditions
    return pair_options, mask


def _student_fingerprint(net: nn.Module, example: Columns, is_teachers_copy: bool) -> Fingerprint:
    """Return the fingerprint of a student before it is trained."""
    # A copy of the teacher must have the same bytes. A user's student may be initialised anew.
    weights = digest_weights(net) if is_teachers_copy else None
    start = Fingerprint(
        extras={"starting weights": weights}, initial_output=network_output(net, example)
    )
    return network_fingerprint(net) | start
