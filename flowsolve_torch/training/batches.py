"""Endless shuffled batches that can start at any step, each process taking its own share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from flowsolve.conditions import take
from flowsolve_torch.training.inputs import Columns, batch_columns, make_columns, to_tensor
from flowsolve_torch.training.randomness import derive, if_repeatable, seeded
from flowsolve_torch.training.storage import digest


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


class Table:
    """Rows in shards, of which only the one in use needs to be in memory."""

    def __init__(self, sizes: Sequence[int], shard: Callable[[int], Columns]) -> None:
        self._sizes, self._shard = sizes, shard

    def __len__(self) -> int:
        return sum(self._sizes)

    def describe(self) -> Any:
        return digest(map(self._shard, range(len(self._sizes))))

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

    def _shuffled(self, seed: int, skip: int) -> Iterator[tuple[Columns, Any]]:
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
    return {name: torch.cat([to_tensor(part[name]) for part in parts]) for name in parts[0]}


class Loaded:
    """A DataLoader's batches, with its own sampler, collation and workers."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        if isinstance(loader.sampler, DistributedSampler):
            raise ValueError("training shares out each batch itself; drop the DistributedSampler")
        self.loader = loader

    def describe(self) -> Any:
        dataset: Any = self.loader.dataset
        if isinstance(dataset, IterableDataset) or self.loader.batch_sampler is None:
            return type(dataset).__name__
        rows = range(0, len(dataset), len(dataset) // 4 + 1)

        def some_items() -> str:
            return digest(batch_columns(self.loader.collate_fn([dataset[i]])) for i in rows)

        return [len(dataset), if_repeatable(some_items)]

    def batches(self, draw: Draw) -> Iterator[Columns]:
        loader = self.loader
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            for batch in islice(_epochs(loader, draw.seed), draw.start, None):
                columns = batch_columns(batch)
                yield take(columns, draw.share(len(columns["data"])))
            return
        # Only indices are replayed to reach the start, and only this process's share is read.
        indices = islice(enumerate(_epochs(loader.batch_sampler, draw.seed)), draw.start, None)
        yield from DataLoader(
            _WholeBatches(loader.dataset, loader.collate_fn),
            sampler=(
                (derive(draw.seed, f"items {draw.rank}", step), rows[draw.share(len(rows))])
                for step, rows in indices
            ),
            batch_size=None,
            collate_fn=batch_columns,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            worker_init_fn=loader.worker_init_fn,
            multiprocessing_context=loader.multiprocessing_context,
            generator=torch.Generator().manual_seed(draw.seed),
        )


class _WholeBatches(Dataset[Any]):
    """Reads a batch under a seed of its own, so that augmentation repeats in any worker."""

    def __init__(self, items: Dataset[Any], collate: Callable[[list[Any]], Any]) -> None:
        self.items, self.collate = items, collate

    def __getitem__(self, index: tuple[int, list[int]]) -> Any:
        seed, rows = index
        with seeded(seed):
            return self.collate([self.items[row] for row in rows])


def _epochs(batches: Iterable[Any], seed: int) -> Iterator[Any]:
    """Go through `batches` for ever. Whatever shuffles them sees only seeded generators."""
    seeds = (derive(seed, "order", position) for position in count())
    while True:
        with seeded(next(seeds)):
            epoch = iter(batches)
            batch = next(epoch, None)
        if batch is None:
            raise ValueError("the data gave no batch: it is empty, or can be read only once")
        while batch is not None:
            yield batch
            with seeded(next(seeds)):
                batch = next(epoch, None)


def as_batches(data: Any, conditions: Mapping[str, Any] | None, batch_size: int) -> Table | Loaded:
    if not isinstance(data, Table | DataLoader | Dataset):
        columns = make_columns(conditions, data=data)
        return Table([len(columns["data"])], lambda _: columns)
    if conditions is not None:
        raise ValueError(
            "conditions= goes with a tensor or array; Pairs hold their own, and a dataset's items "
            "can be (x, label) or (x, {name: condition})"
        )
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size, shuffle=not isinstance(data, IterableDataset))
    return data if isinstance(data, Table) else Loaded(data)
