"""Teaching a student both branches of a conditional network: with its conditions and without.

Dropping conditions at random, as `train` does, fails on a teacher's pairs. One noise leads to
another sample under each label, and a student that is not told the label learns their average. So
the student drops nothing, and the branch that the pairs leave out gets pairs of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import torch
from torch import nn

from flowsolve.arrays.conditions import take
from flowsolve.equations.base import ODE
from flowsolve_torch.networks import Network, uncompiled
from flowsolve_torch.training import teachers
from flowsolve_torch.training.batches import Batches, Draw
from flowsolve_torch.training.conditioning import blanked
from flowsolve_torch.training.inputs import (
    Columns,
    Conditions,
    as_columns,
    conditions_in,
    parameters_of,
    placed,
    working_dtype,
)
from flowsolve_torch.training.processes import on_device, processes
from flowsolve_torch.training.randomness import seeded

_UNCONDITIONAL_EVERY = 5


@dataclass(frozen=True)
class Branch:
    conditions: Conditions
    """What the teacher is given for this branch's pairs."""
    every: int
    """One step in so many trains on them."""
    label: int | None = None
    """The label under which a `Network` learns them, if not the teacher's."""


def classes_of(net: object) -> int:
    net = uncompiled(net)
    return net.classes if isinstance(net, Network) else 0


def missing_branch(
    teacher: ODE, student: nn.Module, example: Columns, mask: str | None
) -> Branch | None:
    """The branch that pairs like `example` leave out, if the teacher can teach it."""
    net, student = uncompiled(teachers.network_of(teacher)), uncompiled(student)
    classes, uncond = classes_of(student), teachers.uncond_of(teacher)
    if conditions_in(example).keys() - {mask}:
        blank = _blank(teacher, example, mask) if classes or type(student) is type(net) else None
        label = None if uncond and classes == classes_of(net) else classes or None
        return None if blank is None else Branch(blank, _UNCONDITIONAL_EVERY, label)
    if classes > classes_of(net):
        raise ValueError(
            "the student has classes, but would learn none; pass the teacher's labels, as in "
            'conditions={"label": labels}, or build it without classes='
        )
    if uncond and not classes and type(student) is type(net):
        raise ValueError(
            f"the teacher has the conditions {list(uncond)}, which its student would not learn; "
            "pass samples of them as conditions="
        )
    return Branch({"label": torch.arange(classes)}, 2) if classes else None


def _blank(teacher: ODE, example: Columns, mask: str | None) -> Conditions | None:
    """The conditions that make the teacher unconditional. Padding stays as it is."""
    net, given = uncompiled(teachers.network_of(teacher)), conditions_in(example)
    if net is None or (isinstance(net, Network) and net.needs_label):
        return None
    if uncond := teachers.uncond_of(teacher):
        return blanked(given, uncond)
    if isinstance(net, Network):
        return {"label": [net.classes]}
    kept = {name: given.pop(name) for name in given.keys() & {mask}}
    parameters = parameters_of(net)
    if not all(name in parameters and parameters[name].default is None for name in given):
        return None
    row = placed(
        take(as_columns(kept, data=example["data"]), slice(1)),
        processes().device,
        working_dtype(net),
    )
    try:
        with on_device(net), seeded(0, processes().device), torch.no_grad():
            teacher.velocity(row["data"], 0.5, **conditions_in(row))
    except Exception:  # a default of None may only make the argument a keyword
        return None
    return kept


class Alternating:
    """Batches of `main`, and at each turn of the branch one of `other`."""

    def __init__(self, main: Batches, other: Batches, branch: Branch) -> None:
        self.main, self.other, self.branch = main, other, branch

    def batches(self, draw: Draw) -> Iterator[Columns]:
        every, label = self.branch.every, self.branch.label
        turns = draw.start // every
        main = self.main.batches(replace(draw, start=draw.start - turns))
        other = self.other.batches(replace(draw, start=turns))
        for step in count(draw.start + 1):
            if step % every:
                yield next(main)
            elif label is None:
                yield next(other)
            else:
                batch = next(other)
                labels = {"label": torch.full((len(batch["data"]),), label)}
                yield as_columns(labels, noise=batch["noise"], data=batch["data"])


def keep_conditions(net: nn.Module) -> None:
    """Take out of training mode the modules that drop conditions: the outermost, and embedders."""
    for module in net.modules():
        if module is uncompiled(net) or any(
            isinstance(child, nn.Embedding) for child in module.children()
        ):
            module.training = False
