"""One number that tells how well a network does on what it was not trained on."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import nn

from flowsolve_torch.training.batches import Draw
from flowsolve_torch.training.inputs import Columns, conditions_in, placed, working_dtype
from flowsolve_torch.training.items import Reader
from flowsolve_torch.training.loaders import Streamed, as_batches
from flowsolve_torch.training.objective import Objective
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.randomness import derive, seeded
from flowsolve_torch.training.recipe import Recipe
from flowsolve_torch.training.sources import Source

_MOST_BATCHES = 100


class Validation:
    """A function of the network, or the loss on held-out data, with the same noise each time."""

    def __init__(
        self,
        given: Any,
        batch_size: int,
        objective: Objective,
        reader: Reader,
        source: Source | None = None,
    ) -> None:
        self.objective, self.source = replace(objective, uncond=None), source
        self.batch_size = batch_size
        self.measure: Callable[[nn.Module], float] = given if callable(given) else self._loss
        self.example: Columns | None = None
        if callable(given):
            return
        match given:
            case (data, Mapping() as conditions) if not isinstance(data, Mapping):
                self.data = as_batches(data, conditions, batch_size, reader)
            case _:
                self.data = as_batches(given, None, batch_size, reader)
        if isinstance(self.data, Streamed) and self.data.reads_once():
            raise ValueError("validation= is read at every score, and this stream only once")
        with seeded(0):
            self.example = self.data.example()
        if objective.coupling == "given" and "noise" not in self.example:
            raise ValueError("validation= needs held-out pairs here, as from make_pairs(seed=1)")

    def check_like(self, batch: Columns) -> None:
        """Now, and not a tenth of the way through the run."""
        if self.example is None:
            return
        if missing := conditions_in(batch).keys() - conditions_in(self.example).keys():
            raise ValueError(
                f"validation= needs its own {min(missing)}, as in (x, {{{min(missing)!r}: ...}})"
            )

    @staticmethod
    def of(
        recipe: Recipe, objective: Objective, reader: Reader, source: Source | None = None
    ) -> "Validation | None":
        if recipe.validation is None:
            return None
        return Validation(recipe.validation, recipe.batch_size, objective, reader, source)

    @torch.no_grad()
    def __call__(self, net: nn.Module) -> float:
        state = processes()
        with seeded(derive(0, "validation", state.rank), state.device):
            return state.mean(torch.tensor(float(self.measure(net)), device=state.device))

    def _loss(self, net: nn.Module) -> float:
        state, total, rows = processes(), 0.0, 0
        draw = Draw(self.batch_size, 0, 0, state.rank, state.count)
        for batch in islice(self.data.epoch(draw), _MOST_BATCHES):
            size = len(batch["data"])
            batch = batch | {"noise": self.source(size)} if self.source else batch
            batch = placed(batch, state.device, working_dtype(net))
            loss = self.objective(net, batch["data"], batch.get("noise"), conditions_in(batch))
            total += size * float(loss)
            rows += size
        return total / rows
