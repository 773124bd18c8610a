"""Training data in any form as an endless stream of shuffled batches.

A stream can start at any batch, which is how a run resumes, and each process takes its own rows of
every batch. `Table` serves arrays, `IndexedLoader` serves datasets with an index, and
`StreamLoader` serves those that can only be read in order.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from itertools import count, islice
from numbers import Number
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    default_collate,
)

from flowsolve.arrays import trees
from flowsolve.arrays.conditions import take
from flowsolve_torch.training.checkpoints import digest
from flowsolve_torch.training.conditioning import AcceptedConditions
from flowsolve_torch.training.fingerprints import Fingerprint
from flowsolve_torch.training.inputs import (
    Column,
    Columns,
    Conditions,
    Rows,
    collated_columns,
    make_columns,
    to_tensor,
)
from flowsolve_torch.training.randomness import derive_seed, seeded

_Batch = TypeVar("_Batch")
_SAMPLE_KEYS = ("data", "x")
_EXAMPLE_ROWS = 2048


@dataclass(frozen=True)
class BatchRequest:
    """Says which batches a process wants."""

    batch_size: int
    seed: int
    start: int = 0
    """The number of batches to skip."""
    rank: int = 0
    processes: int = 1

    def own_rows(self, size: int) -> slice:
        """Return this process's rows of a batch. In a short last batch, processes repeat rows."""
        return slice(self.rank % size, None, self.processes)


class BatchSource(Protocol):
    """What the training loop reads."""

    def batches(self, request: BatchRequest) -> Iterator[Columns]:
        """Yield this process's rows of each batch, without end."""


@dataclass(frozen=True)
class BatchParser:
    """Splits a batch of x, (x,), (x, label), (x, conditions) or {name: column} into `Columns`."""

    accepted: AcceptedConditions = field(default_factory=AcceptedConditions)
    key: str | None = None
    """The name of the samples in a dict."""
    mask: str | None = None
    """The name of the mask, which the network need not accept."""
    is_paired: bool = False
    """Whether noise comes first in a tuple, or as "noise" in a dict."""

    def __call__(self, batch: object) -> Columns:
        samples, conditions = self.split(batch)
        if not isinstance(samples["data"], Tensor):
            raise TypeError(
                f"a batch's samples must be one tensor, not {samples['data']!r:.60}; convert them "
                'in the dataset, as with with_format("torch")'
            )
        return collated_columns(conditions, **samples)

    def split(self, batch: object) -> tuple[dict[str, Any], Conditions]:
        """Return the samples, as "data" and perhaps "noise", and the conditions."""
        if isinstance(batch, Mapping):
            return self._split_dict(dict(batch))

        roles = ("noise", "data") if self.is_paired else ("data",)
        parts = list(batch) if isinstance(batch, list | tuple) else [batch]
        if len(parts) not in (len(roles), len(roles) + 1):
            x = "noise, x" if self.is_paired else "x"
            raise TypeError(
                f"a dataset's items must be ({x}), ({x}, label), ({x}, {{name: condition}}) or a "
                f"dict, but a batch of them is {batch!r:.80}"
            )

        samples = dict(zip(roles, parts, strict=False))
        if len(parts) == len(roles):
            return samples, {}
        if isinstance(parts[-1], Mapping):
            return samples, parts[-1]
        return samples, {"label": parts[-1]}

    def _split_dict(self, entries: dict[str, Any]) -> tuple[dict[str, Any], Conditions]:
        keys = {"noise": "noise"} if self.is_paired else {}
        candidates = [name for name in entries if name not in keys and name != self.mask]
        keys["data"] = self.key or self._default_key(candidates)
        for key in keys.values():
            if key not in entries:
                raise ValueError(f"the items have no {key!r}, only {list(entries)}")

        samples = {role: entries.pop(key) for role, key in keys.items()}
        for name in entries:
            if name != self.mask and not self.accepted.accepts(name):
                raise TypeError(
                    f"the items hold {name!r}, which the network does not take. Remove or rename "
                    f'it; if it marks padding pass mask={name!r}, or for "noise" coupling="given"'
                )
        return samples, entries

    def _default_key(self, names: list[str]) -> str:
        """Return "data" or "x", or else the one name that is not an argument of the network."""
        not_arguments = [name for name in names if name not in self.accepted.names]
        found = [name for name in not_arguments if name in _SAMPLE_KEYS] or not_arguments
        if len(found) != 1:
            suggestions = found or names or ["image"]
            raise ValueError(
                f"say which of the entries {names} holds the samples, as in key={suggestions[0]!r}"
            )
        return found[0]


class Table:
    """Rows of arrays, in shards of which only the one in use has to be in memory."""

    def __init__(self, sizes: Sequence[int], read_shard: Callable[[int], Columns]) -> None:
        self._sizes = sizes
        self._read_shard = read_shard

    def __len__(self) -> int:
        return sum(self._sizes)

    def shards(self) -> Iterator[Columns]:
        """Yield each shard, in order."""
        return map(self._read_shard, range(len(self._sizes)))

    def example(self) -> Columns:
        """Return the first rows."""
        return take(self._read_shard(0), slice(_EXAMPLE_ROWS))

    def fingerprint(self) -> Fingerprint:
        """Return the hash of all rows."""
        return Fingerprint({"data": digest(self.shards())})

    def batches(self, request: BatchRequest) -> Iterator[Columns]:
        """Yield this process's rows of each batch. A batch may span shards and epochs."""
        parts: list[Columns] = []
        filled = 0
        for shard, order in self._shuffled_shards(request.seed, request.start * request.batch_size):
            while len(order):
                rows, order = np.split(order, [request.batch_size - filled])
                first_own = (request.rank - filled) % request.processes
                parts.append(take(shard, rows[first_own :: request.processes]))
                filled += len(rows)

                if filled == request.batch_size:
                    yield concatenate(parts)
                    parts = []
                    filled = 0

    def epoch(self, request: BatchRequest) -> Iterator[Columns]:
        """Yield as many batches as cover the rows once."""
        return islice(self.batches(request), math.ceil(len(self) / request.batch_size))

    def _shuffled_shards(
        self, seed: int, skipped_rows: int
    ) -> Iterator[tuple[Columns, npt.NDArray[np.int64]]]:
        """Yield shards with an order for their rows. Each epoch shuffles both anew."""
        first_epoch, skipped_rows = divmod(skipped_rows, len(self))
        for epoch in count(first_epoch):
            for index in np.random.default_rng([seed, epoch]).permutation(len(self._sizes)):
                size = self._sizes[index]
                if skipped_rows < size:
                    order = np.random.default_rng([seed, epoch, index + 1]).permutation(size)
                    yield self._read_shard(index), order[skipped_rows:]
                skipped_rows = max(0, skipped_rows - size)


class IndexedLoader:
    """The batches of a DataLoader over indices, with its own sampler, collation and workers."""

    def __init__(self, loader: "DataLoader[Any]", parser: BatchParser) -> None:
        self.loader = loader
        self.parser = parser

    def example(self) -> Columns:
        """Return the first item, as a batch."""
        return self.parser(self.loader.collate_fn([self.loader.dataset[0]]))

    def fingerprint(self) -> Fingerprint:
        """Return the dataset's length. Its items are not read, and so are unchecked."""
        dataset = self.loader.dataset
        length = len(dataset) if isinstance(dataset, Sized) else None
        return Fingerprint(
            compared_if_present={"data's length": length}, unchecked=frozenset({"data"})
        )

    def batches(self, request: BatchRequest) -> Iterator[Columns]:
        """Yield this process's rows of each batch. No other item is read, even to skip it."""
        sampler = cast(Iterable[list[int]], self.loader.batch_sampler)
        index_batches = islice(enumerate(_repeat(sampler, request.seed)), request.start, None)
        purpose = f"items {request.rank}"
        seeds_and_rows = (
            (derive_seed(request.seed, purpose, number), rows[request.own_rows(len(rows))])
            for number, rows in index_batches
        )

        workers = self.loader.num_workers
        yield from DataLoader(
            _SeededBatches(self.loader.dataset, self.loader.collate_fn),
            sampler=seeds_and_rows,
            batch_size=None,
            collate_fn=self.parser,
            num_workers=workers,
            pin_memory=self.loader.pin_memory,
            worker_init_fn=self.loader.worker_init_fn,
            multiprocessing_context=self.loader.multiprocessing_context if workers else None,
            generator=torch.Generator().manual_seed(request.seed),
        )

    def epoch(self, request: BatchRequest) -> Iterator[Columns]:
        """Yield the batches of one pass of the loader."""
        return islice(self.batches(request), len(self.loader))


class _SeededBatches(Dataset[Any]):
    """Reads a whole batch under a seed of its own, so that augmentation repeats in any worker."""

    def __init__(self, dataset: Dataset[Any], collate_fn: Callable[[list[Any]], Any]) -> None:
        self.dataset = dataset
        self.collate_fn = collate_fn

    def __getitem__(self, index: tuple[int, Sequence[int]]) -> Any:
        seed, rows = index
        with seeded(seed):
            return self.collate_fn([self.dataset[row] for row in rows])


class StreamLoader:
    """The batches of a DataLoader that can only be read in order. Each process reads them all."""

    def __init__(self, loader: "DataLoader[Any]", parser: BatchParser) -> None:
        self.loader = loader
        self.parser = parser

    def example(self) -> Columns:
        """Return the first batch."""
        return self.parser(next(iter(self.loader)))

    def holds_iterator(self) -> bool:
        """Return whether the dataset is an iterator or holds one, and so is used up by reading."""
        dataset = self.loader.dataset
        attributes = getattr(dataset, "__dict__", {}).values()
        return isinstance(dataset, Iterator) or any(isinstance(a, Iterator) for a in attributes)

    def fingerprint(self) -> Fingerprint:
        """Return that the data is unchecked."""
        return Fingerprint(unchecked=frozenset({"data"}))

    def batches(self, request: BatchRequest) -> Iterator[Columns]:
        """Yield this process's rows of each batch. The batches to skip are read too."""
        batches = islice(_repeat(self.loader, request.seed), request.start, None)
        return self._own_rows(batches, request)

    def epoch(self, request: BatchRequest) -> Iterator[Columns]:
        """Yield the batches of one pass of the loader."""
        return self._own_rows(self.loader, request)

    def _own_rows(self, batches: Iterable[object], request: BatchRequest) -> Iterator[Columns]:
        for batch in batches:
            columns = self.parser(batch)
            yield take(columns, request.own_rows(len(columns["data"])))


def _repeat(batches: Iterable[_Batch], seed: int) -> Iterator[_Batch]:
    """Go through `batches` again and again. Whatever shuffles them sees only seeded generators."""
    seeds = (derive_seed(seed, "order", position) for position in count())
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


def as_batch_source(
    data: Data, conditions: Conditions | None, batch_size: int, parser: BatchParser
) -> Table | IndexedLoader | StreamLoader:
    """Return the source of batches that suits what the user passed as data."""
    if isinstance(data, Mapping) and data and all(is_dataset(entry) for entry in data.values()):
        raise TypeError(f"this holds several datasets; pass one, as in data[{next(iter(data))!r}]")
    if not (isinstance(data, Table | DataLoader) or is_dataset(data)):
        return _table_of_arrays(data, conditions, parser)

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
    if isinstance(data.sampler, DistributedSampler):
        raise ValueError("training splits each batch itself; drop the DistributedSampler")
    if isinstance(data.dataset, IterableDataset) or data.batch_sampler is None:
        return StreamLoader(data, parser)
    return IndexedLoader(data, parser)


def _table_of_arrays(data: Any, conditions: Conditions | None, parser: BatchParser) -> Table:
    samples = {"data": data}
    if isinstance(data, Mapping):
        samples, other_entries = parser.split(data)
        if other_entries:
            conditions = {**other_entries, **(conditions or {})}

    columns = make_columns(conditions, **samples)
    return Table([len(columns["data"])], lambda _: columns)


def is_dataset(data: Any) -> bool:
    """Return whether to read the data item by item. As for a DataLoader, any class can qualify."""
    if isinstance(data, Dataset):
        return True

    is_indexed = hasattr(data, "__getitem__") and isinstance(data, Sized)
    if not is_indexed or isinstance(data, Mapping) or hasattr(data, "__array__"):
        return False
    if isinstance(data, Sequence):  # a list of dicts is a dataset, and one of numbers an array
        return len(data) > 0 and isinstance(data[0], Mapping)
    return True


def collate(items: Sequence[Any]) -> Any:
    """Stack items as torch does, but take a list of numbers in a dict for one array.

    That is how Hugging Face datasets return their arrays.
    """

    def is_list_of_numbers(node: object) -> bool:
        return isinstance(node, list) and all(isinstance(n, Number) for n in trees.leaves(node))

    def list_to_tensor(leaf: object) -> object:
        return torch.tensor(leaf) if isinstance(leaf, list) else leaf

    if isinstance(items[0], Mapping):
        items = [
            trees.map_leaves(list_to_tensor, item, is_leaf=is_list_of_numbers) for item in items
        ]
    try:
        return default_collate(list(items))
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"the dataset's items do not stack ({error}). Turn images into tensors in the dataset; "
            "pad sequences to one length, and mark their real entries with mask="
        ) from None


def concatenate(parts: Sequence[Columns]) -> Columns:
    """Return the rows of several batches as one."""

    def join(*columns: Column) -> Column | None:
        if columns[0] is None:
            return None
        return torch.cat([to_tensor(column) for column in columns])

    return dict(trees.map_leaves(join, *parts))
