"""The pairs that a student is trained on in reflow and distillation.

A conditional student must learn two models: one with the conditions and one without. Dropping
conditions at random, as `train` does, fails on a teacher's pairs. One noise leads to another sample
under each label, so a student that is not told the label learns their average. Instead the student
drops nothing, and the model that the main pairs leave out gets extra pairs of its own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

import torch
from torch import nn

from flowsolve.arrays.conditions import take
from flowsolve.equations.metadata import Metadata, metadata_of
from flowsolve.equations.ode import ODE
from flowsolve_torch.models.built_in import Network, uncompiled
from flowsolve_torch.models.conditions import encode_uncond
from flowsolve_torch.training.checkpoints import digest
from flowsolve_torch.training.conditioning import Mask, with_null_conditions
from flowsolve_torch.training.config import TrainingConfig
from flowsolve_torch.training.data import BatchRequest, BatchSource
from flowsolve_torch.training.fingerprints import Fingerprint
from flowsolve_torch.training.inputs import (
    Columns,
    Conditions,
    as_columns,
    conditions_in,
    parameters_of,
    to_device,
    to_tensor,
    working_dtype,
)
from flowsolve_torch.training.pairs import PairMaker, PairOptions, Pairs
from flowsolve_torch.training.processes import on_device
from flowsolve_torch.training.randomness import CPU, derive_seed, seeded
from flowsolve_torch.training.teachers import (
    Teacher,
    as_flow,
    input_device,
    input_placement,
    network_kwargs,
    network_of,
    uncond_of,
)

_UNCONDITIONAL_EVERY = 5  # one batch in five is unconditional, beside labelled main pairs
_LABELLED_EVERY = 2  # one batch in two is labelled, beside unconditional main pairs
_SOURCE_SHARDS = 8  # the shards of main pairs whose noise stands in for an unknown source


@dataclass(frozen=True)
class ExtraPairs:
    """Describes the pairs for the model, conditional or not, that the main pairs leave out."""

    conditions: Conditions
    """What the teacher is given to make them."""
    every: int
    """One batch in so many is drawn from them."""
    label: int | None = None
    """The label under which a built-in student learns them, if that is not the teacher's."""


class StudentPairs:
    """A checked request for a student's pairs, which makes those of any round."""

    def __init__(
        self,
        teacher: Teacher,
        student: nn.Module,
        pairs: int | Pairs,
        options: PairOptions,
        config: TrainingConfig,
        mask: Mask,
        keeps_paths: bool,
    ) -> None:
        self.teacher = teacher
        self.student = student
        self.pairs = pairs
        self.options = options
        self.config = config
        self.mask = mask
        self.keeps_paths = keeps_paths

        self.main = self._main_pairs(teacher, config.seed)  # describes them; makes none yet
        self.example = self.main.example()
        self.extra = self._extra_pairs(teacher)
        self.is_conditional = self.extra is not None or _has_conditions(self.example, mask.name)

    def check_rounds(self, rounds: int) -> None:
        """Raise if the teacher of a later round could not make its pairs."""
        if rounds > 1 and getattr(self.options.get("solver"), "is_fitted", False):
            raise ValueError(
                "a calibrated solver fits only the first teacher; leave out solver= or rounds="
            )

    def check_room(self, folder: Path | None, rounds: int) -> None:
        """Raise if the folder cannot hold the pairs of all rounds, or memory those of one."""
        if isinstance(self.main, PairMaker):
            extra_fraction = 0 if self.extra is None else 1 / (self.extra.every - 1)
            kept_rounds = rounds if folder else 1
            self.main.check_room(folder, kept_rounds * (1 + extra_fraction))

    def metadata(self) -> Metadata:
        """Return what a student of these pairs must remember."""
        metadata = Metadata()
        if self.main.has_own_source():
            metadata["own_source"] = True

        uncond = uncond_of(as_flow(self.teacher))
        if self.extra is None:
            if _count_classes(self.student):
                metadata["needs_label"] = True
        elif uncond and self.extra.label:
            metadata["uncond"] = {"label": self.extra.label}
        elif uncond:
            metadata["uncond"] = encode_uncond(uncond)
        return metadata

    def fingerprint(self) -> Fingerprint:
        """Return all that decides the pairs."""
        if isinstance(self.main, PairMaker):
            return self.main.fingerprint()

        ready = Fingerprint({"pairs": digest(self.main.shards())})
        if self.extra is None:
            return ready

        # Beside ready pairs, the teacher matters only because it makes the extra ones.
        maker = self._extra_maker(self.teacher, self.main, self.extra, self.config.seed)
        extra = maker.fingerprint()
        if_present = {**extra.settings, **extra.compared_if_present}
        return ready | replace(extra, settings={}, compared_if_present=if_present)

    def make(self, teacher: Teacher, seed: int, folder: Path | None) -> BatchSource:
        """Make one round's pairs with that round's teacher, or finish those in `folder`."""
        main = self._main_pairs(teacher, seed)
        if isinstance(main, PairMaker):
            main = self._run(main, folder, "pairs")
        if self.extra is None:
            return main

        # Found again, as a later round's teacher may have another null label.
        extra = self._extra_pairs(teacher) or self.extra
        maker = self._extra_maker(teacher, main, extra, derive_seed(seed, "branch"))
        return _Interleaved(main, self._run(maker, folder, "branch"), extra)

    def _extra_pairs(self, teacher: Teacher) -> ExtraPairs | None:
        kwargs = self.options.get("kwargs") or {}
        return _find_extra_pairs(
            as_flow(teacher), self.student, self.example, self.mask.name, kwargs
        )

    def _run(self, maker: PairMaker, folder: Path | None, name: str) -> Pairs:
        subfolder = folder / name if folder else None
        # resume=True, as the run around this folder has already passed the same check.
        return maker.make(self.config.batch_size, subfolder, self.config.progress, resume=True)

    def _main_pairs(self, teacher: Teacher, seed: int) -> Pairs | PairMaker:
        if isinstance(self.pairs, Pairs):
            return self.pairs
        return PairMaker(
            teacher, pairs=self.pairs, seed=seed, keeps_paths=self.keeps_paths, **self.options
        )

    def _extra_maker(
        self, teacher: Teacher, main: Pairs, extra: ExtraPairs, seed: int
    ) -> PairMaker:
        """Return the request for as many extra pairs as one epoch of the main pairs uses."""
        source = self.options.get("source")
        teacher_has_source = metadata_of(as_flow(teacher).model).get("own_source")
        if source is None and (teacher_has_source or main.has_own_source()):
            shards = islice(main.shards(), _SOURCE_SHARDS)
            source = torch.cat([to_tensor(shard["noise"]) for shard in shards])

        return PairMaker(
            teacher,
            pairs=math.ceil(len(main) / (extra.every - 1)),
            shape=self.example["data"].shape[1:],
            source=source,
            conditions=extra.conditions,
            kwargs=self.options.get("kwargs"),
            solver=self.options.get("solver"),
            solver_steps=self.options.get("solver_steps"),
            seed=seed,
            keeps_paths=self.keeps_paths,
        )


class _Interleaved:
    """Batches of the main pairs, with a batch of the extra pairs at a fixed interval."""

    def __init__(self, main: Pairs, extra: Pairs, description: ExtraPairs) -> None:
        self.main = main
        self.extra = extra
        self.every = description.every
        self.label = description.label

    def batches(self, request: BatchRequest) -> Iterator[Columns]:
        extra_done = request.start // self.every
        main = self.main.batches(replace(request, start=request.start - extra_done))
        extra = self.extra.batches(replace(request, start=extra_done))
        for number in count(request.start + 1):
            if number % self.every == 0:
                yield self._relabel(next(extra))
            else:
                yield next(main)

    def _relabel(self, batch: Columns) -> Columns:
        if self.label is None:
            return batch
        labels = torch.full((len(batch["data"]),), self.label)
        states = {name: batch[name] for name in ("noise", "path", "data") if name in batch}
        vector = {
            name: value for name, value in conditions_in(batch).items() if name == "condition"
        }
        return as_columns({"label": labels, **vector}, **states)


def _count_classes(net: object) -> int:
    """Return the classes of a built-in network, and 0 for anything else."""
    net = uncompiled(net)
    return net.classes if isinstance(net, Network) else 0


def _has_conditions(example: Columns, mask: str | None) -> bool:
    return bool(conditions_in(example).keys() - {mask})


def _find_extra_pairs(
    teacher: ODE, student: nn.Module, example: Columns, mask: str | None, kwargs: Conditions
) -> ExtraPairs | None:
    """Return the extra pairs that go with main pairs like `example`, if the teacher has any."""
    teacher_net = uncompiled(network_of(teacher))
    is_same_class = type(uncompiled(student)) is type(teacher_net)
    classes = _count_classes(student)
    uncond = uncond_of(teacher)

    # The main pairs are conditional, so the extra ones are unconditional.
    if _has_conditions(example, mask):
        if not (classes or is_same_class):
            return None
        null_conditions = _null_conditions(teacher, example, mask, kwargs)
        if null_conditions is None:
            return None
        shares_null_label = bool(uncond) and classes == _count_classes(teacher_net)
        label = classes if classes and not shares_null_label else None
        return ExtraPairs(null_conditions, _UNCONDITIONAL_EVERY, label)

    # The main pairs are unconditional. We know the conditions only of a built-in network.
    if classes > _count_classes(teacher_net):
        raise ValueError(
            "the student has classes, but would learn none; pass the teacher's labels, as in "
            'conditions={"label": labels}, or build it without classes='
        )
    if classes and "label" not in kwargs:
        return ExtraPairs({"label": torch.arange(classes)}, _LABELLED_EVERY)
    if uncond.keys() - kwargs.keys() and is_same_class:
        raise ValueError(
            f"the teacher has the conditions {list(uncond)}, which its student would not learn; "
            "pass samples of them as conditions="
        )
    return None


def _null_conditions(
    teacher: ODE, example: Columns, mask: str | None, kwargs: Conditions
) -> Conditions | None:
    """Return the conditions that make the teacher unconditional, if any. The mask is kept."""
    net = uncompiled(network_of(teacher))
    if net is None or (isinstance(net, Network) and net.needs_label):
        return None

    conditions = conditions_in(example)
    uncond = uncond_of(teacher)
    if uncond:
        return with_null_conditions(conditions, uncond)
    if isinstance(net, Network):
        if "condition" not in conditions:
            return {"label": [net.classes]}
        # A vector condition has no null of its own, so it stays.
        return with_null_conditions(conditions, {"label": net.classes}) if net.classes else None

    # Any other network is unconditional without its conditions, if they all default to None.
    parameters = parameters_of(net)
    for name in conditions.keys() - {mask}:
        if name not in parameters or parameters[name].default is not None:
            return None
    only_mask = {name: value for name, value in conditions.items() if name == mask}
    runs_without = _accepts(teacher, net, as_columns(only_mask, data=example["data"]), kwargs)
    return only_mask if runs_without else None


def _accepts(teacher: ODE, net: nn.Module, example: Columns, kwargs: Conditions) -> bool:
    """Return whether the teacher runs on the first row of `example`.

    A default of None does not tell, as many networks have one and still need the argument.
    """
    with on_device(net), torch.no_grad():
        device = input_device(teacher) or CPU
        row = to_device(take(example, slice(1)), device, working_dtype(net))
        arguments = network_kwargs(conditions_in(row), kwargs, input_placement(teacher), samples=1)
        try:
            with seeded(0, device):
                teacher.velocity(row["data"], 0.5, **arguments)
        except Exception:
            return False
    return True


def stop_dropping_conditions(net: nn.Module) -> None:
    """Put in eval mode the modules that may drop conditions: the outermost, and embedders."""
    outermost = uncompiled(net)
    for module in net.modules():
        is_embedder = any(isinstance(child, nn.Embedding) for child in module.children())
        if module is outermost or is_embedder:
            module.training = False
