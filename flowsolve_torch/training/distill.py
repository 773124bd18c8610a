"""Distillation: reflow with t pinned to the grid on which the student will be sampled."""

from dataclasses import replace
from typing import Unpack

from torch import nn

from flowsolve.checks import whole_number
from flowsolve_torch.training.config import GridTimes
from flowsolve_torch.training.inputs import Folder, check_option_names
from flowsolve_torch.training.optimizers import default_learning_rate
from flowsolve_torch.training.pairs import Pairs
from flowsolve_torch.training.students import (
    StudentOptions,
    copy_student,
    student_config,
    train_student,
)
from flowsolve_torch.training.teachers import Teacher

_MAX_SAMPLE_STEPS = 10_000


def distill(
    teacher: Teacher,
    *,
    pairs: int | Pairs = 50_000,
    steps: int = 2000,
    sample_steps: int = 1,
    student: nn.Module | None = None,
    out: Folder = None,
    resume: bool = False,
    **options: Unpack[StudentOptions],
) -> nn.Module:
    """Train a new network that reaches the teacher's samples in exactly `sample_steps` Euler steps.

    This is one round of `reflow` in which t is drawn from 0, 1/k, ..., (k - 1)/k, for k steps. So
    a one-step student learns z1 = z0 + v(z0, 0). See Liu, Gong and Liu, "Flow Straight and Fast:
    Learning to Generate and Transfer Data with Rectified Flow" (arXiv:2209.03003).

    Args:
        teacher: A network, a `FlowODE` or a velocity function. It is not changed.
        pairs: How many pairs to make, or ready `Pairs`.
        steps: The number of optimizer steps.
        sample_steps: The number of Euler steps, and so of model calls, that the student is for.
        student: The network to start from, as in `reflow`.
        out: A folder for the pairs, checkpoints and result, as in `reflow`.
        resume: Not needed to resume. True says that a run in `out` is this one, as in `reflow`.
        shape, source, conditions, invert, solver, solver_steps: As in `make_pairs`.
        mask, validation: As in `reflow`.
        loss: As in `train`, but by default "keep-spread" for one step and "pseudo-huber" for more.
        learning_rate: As in `train`, but by default a third of that.
        batch_size, accumulate, optimizer, weight_decay, ema, seed: As in `train`.
        validate_every, checkpoint_every, log_with, progress, callback: As in `train`.

    Returns:
        The student, in eval mode. Its metadata holds `sample_steps`, so `solve` needs no `steps`.

    Raises:
        ValueError: If an option is invalid, the teacher needs a `student`, the pairs would not
            fit, or `out` holds another run, or may hold one and `resume` is false.
        TypeError: If `times` or an unknown option is given, or an argument has the wrong type.
        FileExistsError: If `out` holds other files, or another run is working in it.
        FloatingPointError: If the loss is not finite.

    Example:
        >>> import torch
        >>> import flowsolve as fs
        >>> import flowsolve_torch as ft
        >>> teacher = ft.MLP(dim=2, width=8, depth=1)
        >>> student = ft.distill(teacher, sample_steps=2, shape=(2,), pairs=64, steps=5)
        >>> fs.solve(ft.wrap(student), torch.randn(3, 2)).calls
        2
    """
    sample_steps = whole_number("sample_steps", sample_steps, 1, _MAX_SAMPLE_STEPS)
    if "times" in options:
        raise TypeError("distill pins t to the student's own grid; leave times= out")
    check_option_names(options, StudentOptions)
    options.setdefault("loss", "keep-spread" if sample_steps == 1 else "pseudo-huber")

    config = replace(student_config(steps, options), times=GridTimes(sample_steps))
    net = copy_student(teacher, student)
    if not (config.learning_rate or config.optimizer):
        config = replace(config, learning_rate=default_learning_rate(net) / 3)

    train_student(
        "distill",
        teacher,
        net,
        pairs,
        config,
        options,
        out=out,
        resume=resume,
        is_teachers_copy=student is None,
        sample_steps=sample_steps,
    )
    return net
