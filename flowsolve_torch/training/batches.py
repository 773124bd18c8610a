"""Endless shuffled batches that can start at any step, each process taking its own share."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Protocol

import numpy as np
import numpy.typing as npt
import torch

from flowsolve.arrays import trees
from flowsolve.arrays.conditions import take
from flowsolve_torch.training.fingerprints import digest
from flowsolve_torch.training.inputs import Column, Columns, to_tensor
from flowsolve_torch.training.runs import Identity


@dataclass(frozen=True)
class Draw:
    """Which batches a process wants."""

    batch_size: int
    seed: int
    start: int = 0
    rank: int = 0
    processes: int = 1

    def share(self, size: int) -> slice:
        """This process's rows of a batch. In a short last batch, processes repeat rows."""
        return slice(self.rank % size, None, self.processes)


class Batches(Protocol):
    def batches(self, draw: Draw) -> Iterator[Columns]: ...


class Table:
    """Rows in shards, of which only the one in use needs to be in memory."""

    def __init__(self, sizes: Sequence[int], shard: Callable[[int], Columns]) -> None:
        self._sizes, self._shard = sizes, shard

    def __len__(self) -> int:
        return sum(self._sizes)

    def shards(self) -> Iterator[Columns]:
        return map(self._shard, range(len(self._sizes)))

    def example(self) -> Columns:
        return take(self._shard(0), slice(2048))

    def identity(self, draw: Draw, steps: int) -> Identity:
        return Identity({"data": digest(self.shards())})

    def batches(self, draw: Draw) -> Iterator[Columns]:
        parts: list[Columns] = []
        filled = 0
        for shard, order in self._shuffled(draw.seed, draw.start * draw.batch_size):
            while len(order):
                rows, order = np.split(order, [draw.batch_size - filled])
                ours = rows[(draw.rank - filled) % draw.processes :: draw.processes]
                parts.append(take(shard, ours))
                filled += len(rows)
                if filled == draw.batch_size:
                    yield concatenate(parts)
                    parts, filled = [], 0

    def epoch(self, draw: Draw) -> Iterator[Columns]:
        return islice(self.batches(draw), math.ceil(len(self) / draw.batch_size))

    def _shuffled(self, seed: int, skip: int) -> Iterator[tuple[Columns, npt.NDArray[np.int64]]]:
        """Each epoch visits the shards in a new order, and the rows of each in a new order."""
        first_epoch, skip = divmod(skip, len(self))
        for epoch in count(first_epoch):
            for index in np.random.default_rng([seed, epoch]).permutation(len(self._sizes)):
                size = self._sizes[index]
                if skip < size:
                    order = np.random.default_rng([seed, epoch, index + 1]).permutation(size)
                    yield self._shard(index), order[skip:]
                skip = max(0, skip - size)


def concatenate(parts: Sequence[Columns]) -> Columns:
    def join(*columns: Column) -> Column | None:
        return None if columns[0] is None else torch.cat(list(map(to_tensor, columns)))

    return dict(trees.map_leaves(join, *parts))
