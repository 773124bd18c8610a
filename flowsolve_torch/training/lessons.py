"""What a student is taught in reflow and distillation: pairs, for each branch of the network."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn

from flowsolve.equations.records import Record, record_of
from flowsolve_torch.models.blanks import describe_uncond
from flowsolve_torch.training.batches import Batches
from flowsolve_torch.training.branches import Alternating, Branch, classes_of, missing_branch
from flowsolve_torch.training.conditioning import Mask
from flowsolve_torch.training.fingerprints import digest
from flowsolve_torch.training.inputs import conditions_in, to_tensor
from flowsolve_torch.training.pairs import PairMaker, Pairs
from flowsolve_torch.training.randomness import derive
from flowsolve_torch.training.recipe import Recipe
from flowsolve_torch.training.runs import Identity
from flowsolve_torch.training.teachers import Teacher, as_flow, uncond_of


class Lessons:
    """A checked request for the pairs of any round. `request` holds the options of `make_pairs`."""

    def __init__(
        self,
        teacher: Teacher,
        student: nn.Module,
        pairs: int | Pairs,
        request: Mapping[str, Any],
        recipe: Recipe,
        mask: Mask,
    ) -> None:
        self.teacher, self.student, self.recipe = teacher, student, recipe
        self.pairs, self.request, self.mask = pairs, request, mask
        self.first = self._main(teacher, recipe.seed)
        self.example = self.first.example()
        self.branch = missing_branch(as_flow(teacher), student, self.example, mask.name)
        self.is_conditional = bool(self.branch or conditions_in(self.example).keys() - {mask.name})

    def check_room(self, folder: Path | None) -> None:
        if isinstance(self.first, PairMaker):
            self.first.check_room(folder)

    def record(self) -> Record:
        record = Record(own_source=True) if self.first.has_own_source() else Record()
        uncond, branch = uncond_of(as_flow(self.teacher)), self.branch
        if classes_of(self.student) and branch is None:
            record["needs_label"] = True
        elif branch and uncond:
            record["uncond"] = {"label": branch.label} if branch.label else describe_uncond(uncond)
        return record

    def identity(self, steps: int) -> Identity:
        student = replace(self.recipe, steps=steps).identity(
            self.student, lambda: self.example, self.mask
        )
        if isinstance(self.first, PairMaker):
            return student | self.first.identity()
        given = Identity({"pairs": digest(self.first.shards())})
        if self.branch:  # only then does the teacher matter beside ready pairs
            other = self._other(self.teacher, self.first, self.branch, self.recipe.seed).identity()
            given |= Identity(fingerprints={**other.settings, **other.fingerprints})
        return student | given

    def make(self, teacher: Teacher, seed: int, workspace: Path | None) -> Batches:
        def made(maker: PairMaker, name: str) -> Pairs:
            folder = workspace and workspace / name
            return maker.make(self.recipe.batch_size, folder, self.recipe.progress)

        main = self._main(teacher, seed)
        main = made(main, "pairs") if isinstance(main, PairMaker) else main
        if self.branch is None:
            return main
        # Asked anew, as a later round's teacher may have another unconditional label.
        branch = missing_branch(as_flow(teacher), self.student, self.example, self.mask.name)
        branch = branch or self.branch
        other = self._other(teacher, main, branch, derive(seed, "branch"))
        return Alternating(main, made(other, "branch"), branch)

    def _main(self, teacher: Teacher, seed: int) -> Pairs | PairMaker:
        if isinstance(self.pairs, Pairs):
            return self.pairs
        return PairMaker(teacher, pairs=self.pairs, seed=seed, **self.request)

    def _other(self, teacher: Teacher, main: Pairs, branch: Branch, seed: int) -> PairMaker:
        source = self.request.get("source")
        had_source = record_of(as_flow(teacher).model).get("own_source")
        if source is None and (had_source or main.has_own_source()):
            source = torch.cat([to_tensor(shard["noise"]) for shard in islice(main.shards(), 8)])
        return PairMaker(
            teacher,
            pairs=math.ceil(len(main) / (branch.every - 1)),
            shape=self.example["data"].shape[1:],
            source=source,
            conditions=branch.conditions,
            solver=self.request.get("solver"),
            solver_steps=self.request.get("solver_steps"),
            seed=seed,
        )
