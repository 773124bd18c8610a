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

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from torch import nn

from flowsolve.equations.flow import FlowODE
from flowsolve.equations.metadata import Metadata
from flowsolve_torch.training.adversarial import Critic
from flowsolve_torch.training.checkpoints import digest, is_finished
from flowsolve_torch.training.conditioning import AcceptedConditions, Mask, resolve_mask
from flowsolve_torch.training.config import LoopOptions, TrainingConfig
from flowsolve_torch.training.data import BatchParser
from flowsolve_torch.training.fingerprints import (
    Fingerprint,
    config_fingerprint,
    example_batch,
    kwargs_fingerprint,
    student_fingerprint,
)
from flowsolve_torch.training.flow_maps import FlowMapObjective
from flowsolve_torch.training.inputs import Folder, Rows
from flowsolve_torch.training.loop import (
    Stage,
    Validation,
    fit,
)
from flowsolve_torch.training.objective import Objective
from flowsolve_torch.training.optimizers import default_optimizer
from flowsolve_torch.training.pairs import PairOptions, Pairs
from flowsolve_torch.training.randomness import derive_seed
from flowsolve_torch.training.resume import (
    check_resume,
    claim_folder,
    is_complete,
    is_run_of_0_2,
    original_steps,
)
from flowsolve_torch.training.student_pairs import StudentPairs, stop_dropping_conditions
from flowsolve_torch.training.targets import StudentTarget, Target
from flowsolve_torch.training.teachers import Teacher, as_flow, network_of
from flowsolve_torch.training.trainable import Trainable

Student = nn.Module | FlowODE

_FINGERPRINTED_METADATA = ("sample_steps", "sample_times", "clip", "flow_map", "convention")


class StudentOptions(LoopOptions, PairOptions, total=False):
    """The keyword arguments that `reflow` and `distill` share."""

    mask: str | Rows | None


def choose_student(
    teacher: Teacher, student: Student | None, options: StudentOptions, is_flow_map: bool = False
) -> Trainable:
    """Return a trainable copy of the student, or else of the teacher's network."""
    if student is None:
        if not isinstance(teacher, nn.Module):
            teacher = as_flow(teacher)
            if network_of(teacher) is None:
                raise ValueError(
                    "this teacher is not a network, so it cannot be its own student; pass a "
                    "network as student="
                )
        return Trainable.of(teacher, options.get("kwargs")).as_student(is_flow_map)

    if not isinstance(student, nn.Module | FlowODE):
        raise TypeError(f"student must be an nn.Module, bare or wrapped, not {student!r}")
    return Trainable.of(student, options.get("kwargs")).as_student(is_flow_map)


def train_student(
    kind: str,
    teacher: Teacher,
    student: Trainable,
    pairs: int | Pairs,
    config: TrainingConfig,
    options: StudentOptions,
    *,
    out: Folder,
    resume: bool,
    is_teachers_copy: bool,
    rounds: int = 1,
    sampling: Metadata | None = None,
    critic: Critic | None = None,
) -> None:
    """Train the student in place on the teacher's pairs.

    `kind` is "reflow" or "distill", and `sampling` says how the latter's student is sampled.
    """
    check_resume(resume)
    root = None if out is None else Path(out)
    net = student.net
    sampling = sampling or Metadata()
    pair_options, mask = _read_pair_options(options, net, pairs, rounds)
    objective = replace(_objective(student, config, mask), clip=sampling.get("clip"), critic=critic)
    validation = None
    if config.validation is not None:
        parser = BatchParser(AcceptedConditions.of(net), mask=mask.name, is_paired=True)
        validation = Validation(config, objective, parser)

    data = StudentPairs(teacher, net, pairs, pair_options, config, mask, student.is_flow_map)
    data.check_rounds(rounds)
    if critic is not None:
        critic.check_shape(data.example["data"].shape[1:])
    if not is_finished(root):
        data.check_room(root, rounds)
    metadata = student.metadata(objective.target) | data.metadata() | sampling

    # More steps extend only the last round of a finished run. The others keep their length.
    config_before_extension = replace(config, steps=original_steps(root, config.steps))

    example = None
    claim: AbstractContextManager[None] = nullcontext()
    if root:
        example = example_batch(data.example, config, mask)
        fingerprint = config_fingerprint(config_before_extension, net, mask)
        fingerprint |= student_fingerprint(net, student.model, example, is_teachers_copy)
        fingerprint |= data.fingerprint() | kwargs_fingerprint(student.kwargs)
        settings = {name: metadata.get(name) for name in _FINGERPRINTED_METADATA}
        real = critic and digest([{"real": critic.real}])
        fingerprint |= Fingerprint({"rounds": rounds, "real": real, **settings})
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
                fit(student, stage, replace(config_before_extension, seed=seed), round_folder)
                teacher = student.as_teacher()
            else:
                fit(student, stage, replace(config, seed=seed), root)


def _objective(student: Trainable, config: TrainingConfig, mask: Mask) -> Objective:
    """Return the loss of a student, which is a rectified flow unless it is pretrained."""
    if student.is_flow_map:
        return FlowMapObjective(config.times, config.loss, mask=mask, coupling="given")
    target = StudentTarget(student.pretrained) if student.pretrained else Target.of(None)
    return Objective(config.times, config.loss, target, mask=mask, coupling="given")


def _read_pair_options(
    options: Mapping[str, Any], net: nn.Module, pairs: int | Pairs, rounds: int
) -> tuple[PairOptions, Mask]:
    """Return the options for making pairs, with a mask array among the conditions, and the mask."""
    names = options.keys() & PairOptions.__optional_keys__
    are_ready = isinstance(pairs, Pairs)
    unused = sorted(names - {"shape", "kwargs"})
    if are_ready and (unused or rounds > 1):
        raise ValueError(f"ready Pairs serve one round as they are; leave out rounds= and {unused}")

    mask, conditions = resolve_mask(options.get("mask"), net, options.get("conditions"))
    if not mask.is_passed or (are_ready and conditions):
        raise ValueError(
            "here mask= must be a condition that the networks take: an array if the pairs are to "
            "be made, or the name of a condition that ready Pairs hold"
        )

    pair_options = cast(PairOptions, {name: options[name] for name in names})
    pair_options["conditions"] = conditions
    return pair_options, mask


def student_optimizer(student: Trainable, out: Folder) -> str:
    """Return the default optimizer of a student. A run that 0.2 began keeps that version's."""
    return "adamw" if is_run_of_0_2(out) else default_optimizer(student.net)
