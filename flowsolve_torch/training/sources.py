"""The distribution from which paths start: Gaussian noise, or a source of the user's."""

import math
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils.data import Dataset

from flowsolve.checks import whole_number
from flowsolve_torch.training.checkpoints import digest
from flowsolve_torch.training.data import BatchParser, BatchRequest, Table, collate, is_dataset
from flowsolve_torch.training.fingerprints import Fingerprint, sketch
from flowsolve_torch.training.inputs import Column, Rows, checked_rows, to_tensor
from flowsolve_torch.training.randomness import CPU, seeded

SourceLike = Rows | Dataset[Any] | Distribution | Callable[[int], Rows]

_TESTED_ROWS = 2048  # the rows of given noise that are tested for being Gaussian


class Source:
    """Draws a given number of starting points, with the global random generators.

    Attributes:
        shape: The shape of one sample.
        device: The device of the draws.
        is_gaussian: Whether the draws are exactly those of `torch.randn`.
    """

    def __init__(self, given: SourceLike | None, shape: Sequence[int] | None = None) -> None:
        if shape is not None:
            if not isinstance(shape, Sequence):
                raise TypeError(f"shape must be one sample's, as in shape=(64,), not {shape!r}")
            shape = tuple(whole_number("each entry of shape", size) for size in shape)

        self._given = given
        self._array: Column | None = None
        if given is None:
            if shape is None:
                raise ValueError("say what one sample looks like with shape=, as in shape=(64,)")
            self.shape = tuple(shape)
            self.device = torch.get_default_device()
            self.is_gaussian = True
            return

        if not (isinstance(given, Distribution) or callable(given) or is_dataset(given)):
            self._array = checked_rows("source", given)

        # Two samples tell the shape, and whether the source is torch.randn under another name.
        with seeded(0):
            drawn = self(2)
        self.shape = tuple(drawn.shape[1:] if shape is None else shape)
        if drawn.shape != (2, *self.shape):
            raise ValueError(
                f"asked for 2 samples, source= gave the shape {tuple(drawn.shape)}; it must give "
                f"one row for each sample, with the data's shape {shape or ''}"
            )
        self.device = drawn.device
        with seeded(0):
            gaussian = torch.randn(drawn.shape)
        self.is_gaussian = torch.equal(drawn.cpu().float(), gaussian.cpu().float())

    def __call__(self, count: int) -> Tensor:
        given: Any = self._given
        if given is None:
            return torch.randn(count, *self.shape)
        if isinstance(given, Distribution):
            return given.sample((count,))
        if callable(given):
            return to_tensor(given(count))

        if self._array is not None:
            rows = torch.randint(len(self._array), (count,), device=CPU).numpy()
            return to_tensor(self._array[rows])
        items = [given[row] for row in torch.randint(len(given), (count,), device=CPU).tolist()]
        return to_tensor(BatchParser()(collate(items))["data"])

    def fingerprint(self, draws: int) -> Fingerprint:
        """Return the hash of an array's bytes. Any other source of the user's is unchecked.

        Format version 1 knows a source only by a sketch of some `draws`, so that is included.
        """
        if self._given is not None and self._array is None:
            return Fingerprint(unchecked=frozenset({"source"}))

        with seeded(0):
            drawn = sketch(self(draws))
        rows = None if self._array is None else digest([{"source": self._array}])
        return Fingerprint({"source": drawn}, {"source's rows": rows})


def starts_at_gaussian(pairs: Table, batch_size: int) -> bool:
    """Return whether the noise of some shuffled pairs looks standard Gaussian."""
    epoch = pairs.epoch(BatchRequest(batch_size, seed=0))
    batches = list(islice(epoch, math.ceil(_TESTED_ROWS / batch_size)))
    if "noise" not in batches[0]:
        raise ValueError('coupling="given" needs a dataset of (noise, x), or a dict with "noise"')
    return looks_gaussian(torch.cat([to_tensor(batch["noise"]) for batch in batches]))


def looks_gaussian(noise: Tensor) -> bool:
    """Return whether samples could come from N(0, I).

    This tests the mean and standard deviation of each coordinate, and the Kolmogorov distance of
    all values together. In each bound, the first term is a gap too small to matter, and the second
    allows for sampling error.
    """
    values = noise.reshape(len(noise), -1).cpu().double()
    moment_errors = torch.cat([values.mean(dim=0), values.std(dim=0, correction=0) - 1])
    moments_agree = moment_errors.abs().max() < 0.05 + 6 / math.sqrt(len(values))

    levels = torch.special.ndtr(values.reshape(-1).sort().values)
    kolmogorov = (levels - torch.linspace(0, 1, len(levels), device=CPU)).abs().max()
    return bool(moments_agree and kolmogorov < 0.01 + 3 / math.sqrt(len(levels)))
