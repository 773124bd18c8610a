"""Couplings (noise, data): given by the user, or made by following a teacher's flow."""

import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor

from flowsolve.checks import whole_number
from flowsolve.conditions import take
from flowsolve.solving import solve
from flowsolve_torch.training import teachers
from flowsolve_torch.training.batches import Table, concatenate
from flowsolve_torch.training.inputs import (
    Columns,
    Folder,
    check_names,
    checked_rows,
    conditions_in,
    make_columns,
    placed,
    resolve_source,
    working_dtype,
)
from flowsolve_torch.training.processes import claim_together, on_device, processes, progress_bar
from flowsolve_torch.training.randomness import CPU, derive, if_repeatable, seeded
from flowsolve_torch.training.storage import (
    digest,
    load_tensors,
    read_settings,
    save_tensors,
    sketch,
)

_SHARD_ROWS, _SHARD_VALUES = 2048, 2**22


class Pairs(Table):
    """Row i of `noise` goes with row i of `data` and of each condition.

    Training streams stored pairs a shard at a time. The three attributes read them all.
    """

    def __init__(self, noise: Any, data: Any, conditions: Mapping[str, Any] | None = None) -> None:
        columns = make_columns(conditions, noise=noise, data=data)
        if len(shapes := {tuple(columns[name].shape) for name in ("noise", "data")}) > 1:
            raise ValueError(f"noise and data must have one shape, not {sorted(shapes)}")
        super().__init__([len(columns["data"])], lambda _: columns)

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Pairs":
        """The pairs that `make_pairs(out=folder)` stored."""
        path = Path(folder)
        settings = read_settings(path, "pairs")
        sizes = _shard_sizes(settings["rows"], settings["shard rows"])
        return cls._in_shards(sizes, lambda i: load_tensors(_shard_path(path, i), "shard")[0])

    @classmethod
    def _in_shards(cls, sizes: Sequence[int], shard: Callable[[int], Columns]) -> "Pairs":
        pairs = cls.__new__(cls)
        Table.__init__(pairs, sizes, shard)
        return pairs

    @property
    def noise(self) -> Tensor:
        return self._whole(lambda shard: {"noise": shard["noise"]})["noise"]

    @property
    def data(self) -> Tensor:
        return self._whole(lambda shard: {"data": shard["data"]})["data"]

    @property
    def conditions(self) -> dict[str, Tensor]:
        return self._whole(conditions_in)

    def _whole(self, select: Callable[[Columns], Columns]) -> dict[str, Tensor]:
        return concatenate([select(self._shard(index)) for index in range(len(self._sizes))])


def _shard_sizes(rows: int, shard_rows: int) -> list[int]:
    return [min(shard_rows, rows - start) for start in range(0, rows, shard_rows)]


def _shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index:06}.safetensors"


class PairMaker:
    """A checked request for pairs. Each shard depends only on the seed and its own index."""

    def __init__(
        self,
        teacher: Any,
        *,
        pairs: int,
        shape: Sequence[int] | None = None,
        source: Any = None,
        conditions: Mapping[str, Any] | None = None,
        invert: Any = None,
        solver: Any = None,
        solver_steps: int | None = None,
        seed: int = 0,
    ) -> None:
        self.flow, self.seed = teachers.as_flow(teacher), whole_number("seed", seed, 0)
        self.dtype = working_dtype(teachers.network_of(self.flow))
        self.solver = teachers.solver_options(self.flow, solver, solver_steps, default=20)
        real = {} if invert is None else {"data": checked_rows("invert", invert)}
        self.inverted = len(real.get("data", ()))
        self.rows = whole_number("pairs", pairs, 0 if real else 1) + self.inverted
        if real and shape is not None and tuple(shape) != real["data"].shape[1:]:
            raise ValueError(f"invert= holds samples of the shape {real['data'].shape[1:]}")
        self.draw, self.shape = resolve_source(source, real["data"].shape[1:] if real else shape)
        self.given = make_columns(conditions, **real)
        # Shuffled, so that no shard holds one class only.
        choices = len(next(iter(self.given.values()), [None]))
        self.order = np.random.default_rng(self.seed).permutation(choices)
        self.shard_rows = min(_SHARD_ROWS, math.ceil(_SHARD_VALUES / math.prod(self.shape)))

    def describe(self) -> dict[str, Any]:
        source = if_repeatable(lambda: sketch(self.draw(2)))
        with on_device(teachers.network_of(self.flow)), seeded(0):
            noise = self.draw(2) if source else torch.randn(2, *self.shape)
            start = self._rows(self.order[[0, -1]], noise=noise)
            teacher = teachers.describe(self.flow, start["noise"], conditions_in(start))
            ends = self._follow(start, "noise", "data")["data"]
        return teacher | {
            "rows": self.rows,
            "shard rows": self.shard_rows,
            "shape": self.shape,
            "source": source,
            "conditions or inverted data": digest([self.given]),
            "solutions": sketch(ends),
            "solver_steps": self.solver["steps"],
            "seed": self.seed,
        }

    def make(self, batch_size: int, folder: Path | None, progress: bool) -> Pairs:
        state, sizes = processes(), _shard_sizes(self.rows, self.shard_rows)
        batch_size = math.ceil(whole_number("batch_size", batch_size) / state.num_processes)
        ours = list(range(state.process_index, len(sizes), state.num_processes))
        if folder:
            claim_together(folder, "pairs", self.describe())
            ours = [index for index in ours if not _shard_path(folder, index).exists()]
        kept = []
        bar = progress_bar("pairs", sum(sizes[index] for index in ours), progress)
        with bar, on_device(teachers.network_of(self.flow)):
            for index in ours:
                with seeded(derive(self.seed, "pairs", index), state.device):
                    shard = self._shard(index, sizes[index], batch_size, bar.update)
                if folder:
                    save_tensors(_shard_path(folder, index), "shard", shard)
                else:
                    kept.append((index, shard))
        state.wait_for_everyone()
        if folder:
            return Pairs.open(folder)
        return Pairs._in_shards(sizes, dict(gather_object(kept)).__getitem__)

    def _shard(self, index: int, size: int, batch_size: int, tick: Callable[[int], Any]) -> Columns:
        # Real samples are spread evenly: `real` counts those that come before each slot.
        slots = index * self.shard_rows + np.arange(size + 1)
        real = slots * self.inverted // self.rows
        drawn = np.arange(slots[0] - real[0], slots[-1] - real[-1]) % len(self.order)
        noise = self.draw(len(drawn)) if len(drawn) else torch.empty(0)
        parts = []
        for start in range(0, len(drawn), batch_size):
            chosen = slice(start, start + batch_size)
            batch = self._rows(self.order[drawn[chosen]], noise=noise[chosen])
            parts.append(self._follow(batch, "noise", "data"))
            tick(len(batch["noise"]))
        for start in range(real[0], real[-1], batch_size):
            batch = self._rows(self.order[start : min(start + batch_size, real[-1])])
            parts.append(self._follow(batch, "data", "noise", span=(1, 0)))
            tick(len(batch["data"]))
        return concatenate(parts)

    def _rows(self, rows: Any, **more: Tensor) -> Columns:
        return placed(take(self.given, rows) | more, processes().device, self.dtype)

    @torch.no_grad()
    def _follow(self, batch: Columns, start: str, end: str, span: Any = None) -> Columns:
        x, kwargs = batch[start], conditions_in(batch)
        batch[end] = solve(self.flow, x, span=span, kwargs=kwargs, **self.solver).x
        return placed(batch, CPU, self.dtype)


PAIR_OPTIONS = set(inspect.signature(PairMaker).parameters) - {"teacher", "pairs", "seed"}


def make_pairs(
    teacher: Any,
    *,
    pairs: int = 50_000,
    batch_size: int = 256,
    out: Folder = None,
    progress: bool = True,
    **request: Any,
) -> Pairs:
    """Follow a network, `FlowODE` or velocity function from `pairs` starting points to data.

    Args:
        out: a folder for safetensors shards. Memory then stays flat, and a repeated call resumes.
        shape: one sample's shape, unless `source` or `invert` tells it.
        source: in place of Gaussian noise: samples, a Dataset, a torch Distribution, or a function
            from a count to that many samples.
        conditions: arrays of the teacher's keyword arguments. Their rows are dealt out to the
            pairs in a shuffled order, again and again if there are fewer rows than pairs.
        invert: real samples, each solved backwards for one more pair. `conditions` are theirs.
        solver, solver_steps: as `solver` and `steps` in `flowsolve.solve`; 20 steps by default.
        seed: fixes the pairs, whatever the number of processes.
    """
    check_names(request, PAIR_OPTIONS | {"seed"})
    maker = PairMaker(teacher, pairs=pairs, **request)
    return maker.make(batch_size, None if out is None else Path(out), progress)
