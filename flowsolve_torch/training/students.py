"""Training a student on its teacher's pairs, which `reflow` and `distill` share.

With `out=`, a run of two rounds leaves these files:

    run.json                      the fingerprint of the whole call
    round-1/pairs/                the shards of the teacher's pairs
    round-1/branch/               the extra pairs of a conditional student (a name from 0.2)
    round-1/model.safetensors     the first round's student, which teaches the second
    round-2/pairs/, branch/       the pairs of that student
    model.safetensors             the last round's student, which is the result

The last round keeps its pairs in `round-N` like the others, but its model in `out` itself. While a
round trains, `checkpoint.safetensors` stands where its model will be.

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
from typing import Any, cast

from torch import nn

from flowsolve.equations.metadata import metadata_of
from flowsolve_torch.models.conventions import FORWARD
from flowsolve_torch.training.checkpoints import is_finished, set_metadata
from flowsolve_torch.training.conditioning import AcceptedConditions, Mask, resolve_mask
from flowsolve_torch.training.config import LoopOptions, TrainingConfig, TrainOptions
from flowsolve_torch.training.data import BatchParser
from flowsolve_torch.training.fingerprints import (
    Fingerprint,
    config_fingerprint,
    example_batch,
    student_fingerprint,
)
from flowsolve_torch.training.inputs import Folder, Rows
from flowsolve_torch.training.loop import (
    Stage,
    Validation,
    fit,
)
from flowsolve_torch.training.objective import Objective, Target
from flowsolve_torch.training.optimizers import check_trainable
from flowsolve_torch.training.pairs import PairOptions, Pairs
from flowsolve_torch.training.randomness import derive_seed
from flowsolve_torch.training.resume import (
    check_resume,
    claim_folder,
    is_complete,
    original_steps,
)
from flowsolve_torch.training.student_pairs import StudentPairs, stop_dropping_conditions
from flowsolve_torch.training.teachers import Teacher, as_flow, network_of


class StudentOptions(LoopOptions, PairOptions, total=False):
    """The keyword arguments that `reflow` and `distill` share."""

    mask: str | Rows | None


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

    data = StudentPairs(teacher, net, pairs, pair_options, config, mask)
    data.check_rounds(rounds)
    if not is_finished(root):
        data.check_room(root, rounds)
    metadata = data.metadata()
    if sample_steps:
        metadata["sample_steps"] = sample_steps

    # More steps extend only the last round of a finished run. The others keep their length.
    config_before_extension = replace(config, steps=original_steps(root, config.steps))

    example = None
    claim: AbstractContextManager[None] = nullcontext()
    if root:
        example = example_batch(data.example, config, mask)
        fingerprint = config_fingerprint(config_before_extension, net, mask)
        fingerprint |= student_fingerprint(net, example, is_teachers_copy)
        fingerprint |= data.fingerprint()
        fingerprint |= Fingerprint({"rounds": rounds, "sample_steps": sample_steps})
        claim = claim_folder(root, kind, fingerprint, resume)

    with claim:
        first_round = rounds if is_complete(root, config.steps) else 1
        for number in range(first_round, rounds + 1):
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
                fit(net, stage, replace(config_before_extension, seed=seed), round_folder)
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
    check_trainable(net)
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
