"""Where paths start: Gaussian noise, or a source of the user's."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils.data import DataLoader, Dataset

from flowsolve.checks import whole_number
from flowsolve_torch.training.batches import Draw, Table
from flowsolve_torch.training.fingerprints import digest, sketch
from flowsolve_torch.training.inputs import Rows, checked_rows, to_tensor
from flowsolve_torch.training.items import Reader, collate
from flowsolve_torch.training.loaders import Loaded, Streamed, is_dataset
from flowsolve_torch.training.randomness import if_repeatable, seeded

SourceLike = Rows | Dataset[Any] | Distribution | Callable[[int], Rows]


class Source:
    """A function from a count to that many starting points."""

    def __init__(self, given: SourceLike | None, shape: Sequence[int] | None = None) -> None:
        if shape is not None:
            if not isinstance(shape, Sequence):
                raise TypeError(f"shape must be one sample's, as in shape=(64,), not {shape!r}")
            shape = tuple(whole_number("each entry of shape", size) for size in shape)
        self._given = given
        if given is None:
            if shape is None:
                raise ValueError("say what one sample looks like with shape=, as in shape=(64,)")
            self.shape, self.is_gaussian = tuple(shape), True
            self._draw: Callable[[int], Tensor] = lambda count: torch.randn(count, *self.shape)
            return
        self._draw = _sampler(given)
        with seeded(0):
            drawn = self(2)
        if drawn.shape != (2, *(drawn.shape[1:] if shape is None else shape)):
            raise ValueError(
                f"asked for 2 samples, source= gave the shape {tuple(drawn.shape)}; it must give "
                f"one row a sample, with the data's shape {shape or ''}"
            )
        with seeded(0):
            self.shape = tuple(drawn.shape[1:])
            self.is_gaussian = torch.equal(drawn.cpu().float(), torch.randn(drawn.shape).float())

    def __call__(self, count: int) -> Tensor:
        return self._draw(count)

    def fingerprint(self) -> object:
        """Every row of stored samples, or many draws of a function."""
        given = self._given
        if is_dataset(given):
            loader = DataLoader(cast(Dataset[Any], given), 256, collate_fn=collate)
            return Loaded(loader, Reader()).digest_rows()
        if given is None:
            return None
        if isinstance(given, Distribution) or callable(given):
            count = max(2, min(2**16, 2**20 // math.prod(self.shape)))
            return if_repeatable(lambda: sketch(self(count)))
        return digest([{"source": checked_rows("source", given)}])


def _sampler(source: SourceLike) -> Callable[[int], Tensor]:
    if isinstance(source, Distribution):
        return lambda count: source.sample((count,))
    if callable(source):
        return lambda count: to_tensor(source(count))
    has_items = is_dataset(source)
    rows: Any = source if has_items else checked_rows("source", source)

    def draw(count: int) -> Tensor:
        chosen = torch.randint(len(rows), (count,)).numpy()
        if has_items:
            return to_tensor(Reader()(collate([rows[int(i)] for i in chosen]))["data"])
        return to_tensor(rows[chosen])

    return draw


def starts_at_gaussian(pairs: Table | Loaded | Streamed, batch_size: int) -> bool:
    """Judged by the first batches. A stream that can be read only once has none to spare."""
    if isinstance(pairs, Streamed) and pairs.reads_once():
        return False
    with seeded(0):
        batches = list(islice(pairs.epoch(Draw(batch_size, 0)), math.ceil(2048 / batch_size)))
    if "noise" not in batches[0]:
        raise ValueError('coupling="given" needs a dataset of (noise, x), or a dict with "noise"')
    return looks_gaussian(torch.cat([to_tensor(each["noise"]) for each in batches]))


def looks_gaussian(noise: Tensor) -> bool:
    """Whether each coordinate's mean and spread, and the law of all values, could be N(0, 1)'s."""
    values = noise.reshape(len(noise), -1).cpu().double()
    moments = torch.cat([values.mean(dim=0), values.std(dim=0, correction=0) - 1])
    levels = torch.special.ndtr(values.reshape(-1).sort().values)
    kolmogorov = (levels - torch.linspace(0, 1, len(levels))).abs().max()
    # The first term of each bound is a gap too small to matter, the second allows for chance.
    return bool(
        moments.abs().max() < 0.05 + 6 / math.sqrt(len(values))
        and kolmogorov < 0.01 + 3 / math.sqrt(len(levels))
    )
