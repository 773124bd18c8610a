"""Batches from a user's Dataset or DataLoader, and which kind of data was passed."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, count, islice
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from flowsolve.arrays import trees
from flowsolve.arrays.conditions import take
from flowsolve_torch.training.batches import Draw, Table
from flowsolve_torch.training.fingerprints import digest
from flowsolve_torch.training.inputs import Columns, Conditions, Rows, make_columns
from flowsolve_torch.training.items import Reader, collate
from flowsolve_torch.training.randomness import derive, if_repeatable, seeded
from flowsolve_torch.training.runs import Identity

_Batch = TypeVar("_Batch")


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
