"""Whether a network's starting weights may be those with which a stored run began.

A script with no seed builds other weights each time, and must still resume. So weights pass if
they are the same, or look like another draw of the same initialisation. Pretrained weights do
not, as training correlates the rows of a matrix.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from flowsolve_torch.training import models
from flowsolve_torch.training.fingerprints import digest
from flowsolve_torch.training.storage import SETTINGS, load_tensors

_FEWEST_ENTRIES, _FEWEST_ROWS, _BLOCK = 16, 4, 256
_folders: dict[str, frozenset[Path]] = {}
"""By the digest of the weights that a run left in this process, the runs that led to them."""


def describe_start(net: nn.Module) -> dict[str, list[list[float]]]:
    """For `fingerprints.differ`. A tensor with few entries tells nothing of its law."""
    weights = (each.detach() for each in net.parameters() if each.numel() >= _FEWEST_ENTRIES)
    blocks = (each.reshape(len(each), -1)[:_BLOCK, :_BLOCK].cpu().double() for each in weights)
    return {"draw": list(map(_summary, blocks))}


def _summary(block: Tensor) -> list[float]:
    """The mean and the mean deviation, the standard error of each, and `_structure`."""
    centred = block - block.mean()
    both = torch.stack([block, centred.abs()]).flatten(1)
    errors = both.std(dim=1) / block.numel() ** 0.5
    return [*both.mean(dim=1).tolist(), *errors.tolist(), _structure(centred)]


def _structure(block: Tensor) -> float:
    """By how many standard errors the rows' squared products exceed those under random signs."""
    rows = block if len(block) <= block.shape[1] else block.T
    found = (rows @ rows.T).square().triu(1).sum()
    expected = (rows.square() @ rows.square().T).triu(1).sum()
    return (
        float(found / expected - 1) * len(rows) / 2 if expected and len(rows) >= _FEWEST_ROWS else 0
    )


def comes_from(folder: Path, net: nn.Module) -> bool:
    """Whether the run in `folder` made these weights, as when a notebook's cell is run again."""
    if not (folder / SETTINGS).exists():
        return False
    ours = models.digest_weights(net)
    return folder.resolve() in _folders.get(ours, ()) or (
        models.is_finished(folder)
        and ours == digest([load_tensors(folder / models.MODEL, "model")[0]])
    )


@contextmanager
def trained_in(folder: Path, net: nn.Module) -> Iterator[None]:
    """Note for `comes_from` where the weights end up, even if the run is interrupted."""
    earlier = _folders.get(before := models.digest_weights(net), frozenset())
    try:
        yield
    finally:
        if (after := models.digest_weights(net)) != before:
            _folders[after] = earlier | {folder.resolve()}
