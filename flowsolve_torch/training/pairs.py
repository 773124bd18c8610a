"""Couplings (noise, data): given by the user, or made by following a teacher's flow."""

import inspect
import math
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import psutil
import torch
from torch import Tensor

from flowsolve.arrays.conditions import take
from flowsolve.checks import whole_number
from flowsolve.equations.records import record_of
from flowsolve.solving import solve
from flowsolve_torch.training import shards, teachers
from flowsolve_torch.training.batches import Table, concatenate
from flowsolve_torch.training.fingerprints import digest, sketch
from flowsolve_torch.training.inputs import (
    Columns,
    Conditions,
    Folder,
    Rows,
    check_names,
    checked_rows,
    conditions_in,
    flattened,
    make_columns,
    placed,
    to_tensor,
    working_dtype,
)
from flowsolve_torch.training.processes import on_device, processes, progress_bar
from flowsolve_torch.training.randomness import CPU, derive, if_repeatable, seeded
from flowsolve_torch.training.runs import Identity, claimed, read_settings
from flowsolve_torch.training.sources import Source, SourceLike, looks_gaussian

MAX_PAIRS, SOLVER_STEPS = 10**9, 20
_SHARD_ROWS, _SHARD_VALUES = 2048, 2**22


class Pairs(Table):
    """Row i of `noise` goes with row i of `data` and of each condition.

    Training streams stored pairs a shard at a time. The three attributes read them all.
    """

    _own_source: bool | None = None

    def __init__(self, noise: Rows, data: Rows, conditions: Conditions | None = None) -> None:
        columns = make_columns(conditions, noise=noise, data=data)
        if len(shapes := {tuple(columns[name].shape) for name in ("noise", "data")}) > 1:
            raise ValueError(f"noise and data must have one shape, not {sorted(shapes)}")
        super().__init__([len(columns["data"])], lambda _: columns)

    @classmethod
    def open(cls, folder: str | os.PathLike[str]) -> "Pairs":
        """The pairs that `make_pairs(out=folder)` stored."""
        path = Path(folder)
        settings = read_settings(path, "pairs")
        sizes = shards.sizes(settings["rows"], settings["shard rows"])
        own_source = settings.get("fingerprints", {}).get("own source")
        return cls._in_shards(sizes, lambda i: shards.load(path, i, sizes[i]), own_source)

    @classmethod
    def _in_shards(
        cls, sizes: Sequence[int], shard: Callable[[int], Columns], own_source: bool | None
    ) -> "Pairs":
        pairs = cls.__new__(cls)
        Table.__init__(pairs, sizes, shard)
        pairs._own_source = own_source
        return pairs

    def has_own_source(self) -> bool:
        """Whether the paths start elsewhere than at Gaussian noise."""
        if self._own_source is None:
            self._own_source = not looks_gaussian(to_tensor(self.example()["noise"]))
        return self._own_source

    @property
    def noise(self) -> Tensor:
        return torch.cat([to_tensor(shard["noise"]) for shard in self.shards()])

    @property
    def data(self) -> Tensor:
        return torch.cat([to_tensor(shard["data"]) for shard in self.shards()])

    @property
    def conditions(self) -> dict[str, Any]:
        return concatenate([conditions_in(shard) for shard in self.shards()])


class PairMaker:
    """A checked request for pairs. Each shard depends only on the seed and its own index."""

    def __init__(
        self,
        teacher: teachers.Teacher,
        *,
        pairs: int,
        shape: Sequence[int] | None = None,
        source: SourceLike | None = None,
        conditions: Conditions | None = None,
        invert: Rows | None = None,
        solver: teachers.SolverLike = None,
        solver_steps: int | None = None,
        seed: int = 0,
    ) -> None:
        self.flow, self.seed = teachers.as_flow(teacher), whole_number("seed", seed, 0)
        self.dtype = working_dtype(teachers.network_of(self.flow))
        self.solver = teachers.solver_options(self.flow, solver, solver_steps, default=SOLVER_STEPS)
        real = {} if invert is None else {"data": checked_rows("invert", invert)}
        self.inverted = len(real.get("data", ()))
        self.rows = whole_number("pairs", pairs, 0 if real else 1, MAX_PAIRS) + self.inverted
        if real and shape is not None and tuple(shape) != real["data"].shape[1:]:
            raise ValueError(f"invert= holds samples of the shape {real['data'].shape[1:]}")
        had_source = record_of(self.flow.model).get("own_source", False)
        if had_source and source is None and pairs:
            raise ValueError(
                "the teacher was trained from a source of its own, not from Gaussian noise; pass "
                "the same as source="
            )
        self.draw = Source(source, real["data"].shape[1:] if real else shape)
        self.shape = self.draw.shape
        self._own_source = had_source if source is None else not self.draw.is_gaussian
        self.given = make_columns(conditions, **real)
        # Shuffled, so that no shard holds one class only.
        choices = len(next(iter(flattened(self.given).values()), [None]))
        self.order = np.random.default_rng(self.seed).permutation(choices)
        self.shard_rows = min(_SHARD_ROWS, math.ceil(_SHARD_VALUES / math.prod(self.shape)))

    def has_own_source(self) -> bool:
        return self._own_source

    def example(self) -> Columns:
        rows = np.resize(self.order, self.shard_rows)
        return take(self.given, rows) | {"data": torch.zeros(()).expand(len(rows), *self.shape)}

    def check_room(self, folder: Path | None) -> None:
        """Refuse at once what could not be kept."""
        row = sum(
            to_tensor(each[:1]).nbytes for each in flattened(conditions_in(self.given)).values()
        )
        needed = self.rows * (row + 2 * math.prod(self.shape) * self.dtype.itemsize)
        if folder is None:
            room, remedy = psutil.virtual_memory().total, "memory; ask for fewer, or pass out="
        else:
            existing = next(filter(Path.exists, [folder, *folder.absolute().parents]))
            room = shutil.disk_usage(existing).free + shards.bytes_in(folder)
            remedy = "disk; ask for fewer"
            shards.check_storable(self.given)
        if needed > room:
            raise ValueError(
                f"{self.rows:,} pairs take {needed / 1e9:,.1f} GB, and there are "
                f"{room / 1e9:,.1f} GB of {remedy}"
            )

    def identity(self) -> Identity:
        source = if_repeatable(lambda: sketch(self.draw(2)))
        with on_device(teachers.network_of(self.flow)), seeded(0):
            noise = self.draw(2) if source else torch.randn(2, *self.shape)
            start = self._rows(self.order[[0, -1]], noise=noise)
            teacher = teachers.describe(self.flow, start["noise"], conditions_in(start))
            ends = self._follow(start, "noise", "data")["data"]
            # More rows, for a teacher that has changed under some conditions only.
            rows = np.resize(self.order, np.clip(2**14 // math.prod(self.shape), 2, 32))
            wide = self._rows(rows, noise=torch.randn(len(rows), *self.shape))
            with torch.no_grad():
                field = self.flow.velocity(wide["noise"], 0.65, **conditions_in(wide))
        settings = teacher | {
            "rows": self.rows,
            "shard rows": self.shard_rows,
            "shape": self.shape,
            "source": source,
            "conditions or inverted data": digest([self.given]),
            "solutions": sketch(ends),
            "solver_steps": self.solver["steps"],
            "seed": self.seed,
        }
        fingerprints = {
            "source's rows": self.draw.fingerprint(),
            "own source": self._own_source,
            "teacher's field": sketch(field),
        }
        return Identity(settings, fingerprints)

    def make(self, batch_size: int, folder: Path | None, progress: bool) -> Pairs:
        self.check_room(folder)
        state, sizes = processes(), shards.sizes(self.rows, self.shard_rows)
        batch_size = math.ceil(whole_number("batch_size", batch_size) / state.count)
        ours, kept = list(range(state.rank, len(sizes), state.count)), []
        with claimed(folder, "pairs", self.identity()) if folder else nullcontext():
            if folder:
                ours = [index for index in ours if not shards.is_whole(folder, index, sizes[index])]
            bar = progress_bar("pairs", sum(sizes[index] for index in ours), progress)
            with bar, on_device(teachers.network_of(self.flow)):
                for index in ours:
                    with seeded(derive(self.seed, "pairs", index), state.device):
                        shard = self._shard(index, sizes[index], batch_size, bar.update)
                    if folder:
                        shards.save(folder, index, shard)
                    else:
                        kept.append((index, shard))
        if folder:
            return Pairs.open(folder)
        return Pairs._in_shards(sizes, dict(state.gather(kept)).__getitem__, self._own_source)

    def _shard(
        self, index: int, size: int, batch_size: int, tick: Callable[[int], object]
    ) -> Columns:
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

    def _rows(self, rows: npt.NDArray[np.int64], **more: Tensor) -> Columns:
        return placed(take(self.given, rows) | more, processes().device, self.dtype)

    @torch.no_grad()
    def _follow(
        self, batch: Columns, start: str, end: str, span: tuple[int, int] | None = None
    ) -> Columns:
        x, kwargs = batch[start], conditions_in(batch)
        batch[end] = solve(self.flow, x, span=span, kwargs=kwargs, **self.solver).x
        return placed(batch, CPU, self.dtype)


PAIR_OPTIONS = set(inspect.signature(PairMaker).parameters) - {"teacher", "pairs", "seed"}


def make_pairs(
    teacher: teachers.Teacher,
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
