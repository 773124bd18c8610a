"""Sequences that are computed a block at a time, so that a long solve takes little memory.

The coefficients of one model call take a few kilobytes as Python objects. A short plan holds them
all, so that it can be cached. A long plan computes them as the stepper comes to them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, TypeVar, overload

from flowsolve.arrays.host import untraced

T = TypeVar("T")

MAX_EAGER_LENGTH = 2048
"""A longer sequence is computed lazily."""
_BLOCK_SIZE = 256
_CACHED_BLOCKS = 3
"""A block of instructions is made from the same block of coefficients, and its two neighbours."""


class LazySequence(Sequence[T]):
    """A sequence that computes its items in blocks, and keeps only the latest few blocks.

    Args:
        length: The number of items.
        compute: Returns the items for a range of indices. It may be asked for a range again.
        block_size: How many items are computed at once.
    """

    def __init__(
        self, length: int, compute: Callable[[range], Sequence[T]], block_size: int = _BLOCK_SIZE
    ) -> None:
        self._length = length
        self._compute = compute
        self._block_size = block_size
        self._block = lru_cache(_CACHED_BLOCKS)(partial(_block, compute, length, block_size))

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        indices = range(self._length)
        if isinstance(index, slice):
            return [self[each] for each in indices[index]]
        block, offset = divmod(indices[index], self._block_size)
        return self._block(block)[offset]

    def __iter__(self) -> Iterator[T]:
        return map(self.__getitem__, range(self._length))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_block": None}  # the cache cannot be pickled

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        LazySequence.__init__(self, self._length, self._compute, self._block_size)


def _block(
    compute: Callable[[range], Sequence[T]], length: int, block_size: int, block: int
) -> Sequence[T]:
    start = block * block_size
    with untraced():  # this is planning, though it happens in the middle of a solve
        return compute(range(start, min(start + block_size, length)))


def lazy_if_long(length: int, compute: Callable[[range], Sequence[T]]) -> Sequence[T]:
    """Return all the items at once if they are few, and otherwise a `LazySequence`."""
    if length <= MAX_EAGER_LENGTH:
        return compute(range(length))
    return LazySequence(length, compute)
