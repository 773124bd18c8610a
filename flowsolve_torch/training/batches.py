"""Endless shuffled batches that can start at any step, each process taking its own share."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from flowsolve.arrays import trees
from flowsolve.arrays.conditions import take
from flowsolve_torch.training.fingerprints import digest
from flowsolve_torch.training.inputs import (
    Array,
    Columns,
    Conditions,
    Rows,
    make_columns,
    to_tensor,
)
from flowsolve_torch.training.items import Reader, collate
from flowsolve_torch.training.randomness import derive, if_repeatable, seeded
from flowsolve_torch.training.runs import Identity

_Batch = TypeVar("_Batch")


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
    def join(*columns: Array) -> Array | None:
        return None if columns[0] is None else torch.cat(list(map(to_tensor, columns)))

    return dict(trees.map_leaves(join, *parts))


class _Loading:
    def __init__(self, loader: "DataLoader[Any]", reader: Reader) -> None:
        if isinstance(loader.sampler, DistributedSampler):
            raise ValueError("training shares out each batch itself; drop the DistributedSampler")
        self.loader, self.dataset, self.reader = loader, loader.dataset, reader

    def _digest_attributes(self) -> str:
        """For items that never repeat: the arrays from which the dataset makes them."""
        held = trees.named_leaves(getattr(self.dataset, "__dict__", {}))
        numbers = {
            name: each
            for name, each in held.items()
            if torch.is_tensor(each) or (isinstance(each, np.ndarray) and each.dtype.kind in "biuf")
        }
        return digest([numbers])


class Streamed(_Loading):
    """The batches of a DataLoader that can only be read in order."""

    def example(self) -> Columns:
        if self.reads_once():
            raise ValueError("an example would be lost to training")
        return self.reader(next(iter(self.loader)))

    def reads_once(self) -> bool:
        held = getattr(self.dataset, "__dict__", {}).values()
        return any(isinstance(each, Iterator) for each in (self.dataset, *held))

    def identity(self, draw: Draw, steps: int) -> Identity:
        named = Identity({"data": type(self.dataset).__name__})
        if self.reads_once():
            return named
        if if_repeatable(lambda: digest([self.example()])) is None:
            return named | Identity({}, {"data's arrays": self._digest_attributes()})
        with seeded(0):
            read = digest(map(self.reader, islice(self.loader, steps)))
        return named | Identity({}, {"data's rows": read})

    def batches(self, draw: Draw) -> Iterator[Columns]:
        return self._shares(islice(_epochs(self.loader, draw.seed), draw.start, None), draw)

    def epoch(self, draw: Draw) -> Iterator[Columns]:
        return self._shares(self.loader, draw)

    def _shares(self, batches: Iterable[object], draw: Draw) -> Iterator[Columns]:
        for columns in map(self.reader, batches):
            yield take(columns, draw.share(len(columns["data"])))


class Loaded(_Loading):
    """The batches of a DataLoader over indices, with its own sampler, collation and workers."""

    def __len__(self) -> int:
        return len(cast(Sized, self.dataset))

    def example(self, row: int = 0) -> Columns:
        return self.reader(self.loader.collate_fn([self.dataset[row]]))

    def _digest_some(self) -> str | None:
        rows = range(0, len(self), len(self) // 4 + 1)
        return if_repeatable(lambda: digest(map(self.example, rows)))

    def digest_rows(self, rows: Sequence[int] | None = None) -> str | None:
        """None if augmentation has a generator of its own."""
        rows, size = range(len(self)) if rows is None else rows, self.loader.batch_size or 1
        chunks = [(start, rows[start : start + size]) for start in range(0, len(rows), size)]
        # Augmentation may touch only some items, so a few hundred must repeat.
        if if_repeatable(lambda: digest(self._read(chunks[: 1 + 255 // size], 0, 0))) is None:
            return None
        return digest(self._read(chunks, 0, self.loader.num_workers))

    def identity(self, draw: Draw, steps: int) -> Identity:
        try:  # copied, as a sampler may have a generator of its own
            sampler: Any = copy.deepcopy(
                self.loader.batch_sampler, {id(self.dataset): self.dataset}
            )
        except TypeError:
            sampler = []

        def first_epoch() -> list[int]:
            return list(chain.from_iterable(islice(sampler, steps)))

        order = if_repeatable(first_epoch)
        chosen = if_repeatable(lambda: sorted(first_epoch()))
        read = None
        if order and len(self) > steps * draw.batch_size:  # the run sees only a part
            read = sorted(set(chain.from_iterable(islice(_epochs(sampler, draw.seed), steps))))
        rows = self.digest_rows(read)
        return Identity(
            {"data": [len(self), self._digest_some()]},
            {
                "data's rows": rows,
                "data's arrays": None if rows else self._digest_attributes(),
                "data's order": order and digest([], str(np.asarray(order).tolist())),
                "data's sampler": chosen and digest([], str(np.asarray(chosen).tolist())),
            },
        )

    def batches(self, draw: Draw) -> Iterator[Columns]:
        # Only indices are replayed to reach the start, and only this process's share is read.
        sampler = cast(Iterable[list[int]], self.loader.batch_sampler)
        indices = islice(enumerate(_epochs(sampler, draw.seed)), draw.start, None)
        ours = (
            (derive(draw.seed, f"items {draw.rank}", step), rows[draw.share(len(rows))])
            for step, rows in indices
        )
        yield from self._read(ours, draw.seed, self.loader.num_workers)

    def epoch(self, draw: Draw) -> Iterator[Columns]:
        return islice(self.batches(draw), len(self.loader))

    def _read(
        self, batches: Iterable[tuple[int, Sequence[int]]], seed: int, workers: int
    ) -> Iterable[Columns]:
        return DataLoader(
            _WholeBatches(self.dataset, self.loader.collate_fn),
            sampler=batches,
            batch_size=None,
            collate_fn=self.reader,
            num_workers=workers,
            pin_memory=self.loader.pin_memory,
            worker_init_fn=self.loader.worker_init_fn,
            multiprocessing_context=self.loader.multiprocessing_context if workers else None,
            generator=torch.Generator().manual_seed(seed),
        )


class _WholeBatches(Dataset[Any]):
    """Reads a batch under a seed of its own, so that augmentation repeats in any worker."""

    def __init__(self, items: Dataset[Any], collate: Callable[[list[Any]], Any]) -> None:
        self.items, self.collate = items, collate

    def __getitem__(self, index: tuple[int, Sequence[int]]) -> Any:
        seed, rows = index
        with seeded(seed):
            return self.collate([self.items[row] for row in rows])


def _epochs(batches: Iterable[_Batch], seed: int) -> Iterator[_Batch]:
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


Data = Rows | Mapping[str, Any] | Table | Dataset[Any] | DataLoader[Any]


def as_batches(
    data: Data, conditions: Conditions | None, batch_size: int, reader: Reader
) -> Table | Loaded | Streamed:
    if isinstance(data, Mapping) and data and all(map(is_dataset, data.values())):
        raise TypeError(f"this holds several datasets; pass one, as in data[{next(iter(data))!r}]")
    if not (isinstance(data, Table | DataLoader) or is_dataset(data)):
        samples, own = reader.split(data) if isinstance(data, Mapping) else ({"data": data}, {})
        columns = make_columns({**own, **(conditions or {})} if own else conditions, **samples)
        return Table([len(columns["data"])], lambda _: columns)
    if conditions is not None:
        raise ValueError(
            "conditions= goes with a tensor or array, as does an array as mask=; Pairs hold their "
            "own, and a dataset's items can be dicts, (x, label) or (x, {name: condition})"
        )
    if isinstance(data, Table):
        return data
    if not isinstance(data, DataLoader):
        shuffle = not isinstance(data, IterableDataset)
        data = DataLoader(cast(Dataset[Any], data), batch_size, shuffle, collate_fn=collate)
    in_order = isinstance(data.dataset, IterableDataset) or data.batch_sampler is None
    return Streamed(data, reader) if in_order else Loaded(data, reader)


def is_dataset(data: Any) -> bool:
    """Whether to read it item by item. Like a DataLoader, this needs no subclass of Dataset."""
    if isinstance(data, Dataset):
        return True
    is_indexed = hasattr(data, "__getitem__") and isinstance(data, Sized)
    if not is_indexed or isinstance(data, Mapping) or hasattr(data, "__array__"):
        return False
    return not isinstance(data, Sequence) or (len(data) > 0 and isinstance(data[0], Mapping))
