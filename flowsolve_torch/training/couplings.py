"""Minibatch optimal transport between noise and data."""

from collections import defaultdict

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from flowsolve.arrays import trees
from flowsolve_torch.training.inputs import Conditions

_BLUR, _SINKHORN_ROUNDS = 0.04, 30  # they bear on the time alone


def transported(noise: Tensor, data: Tensor, conditions: Conditions) -> Tensor:
    """The noise in the order that brings it nearest to the data, in summed squared distance.

    Only samples with equal conditions trade noise. Otherwise each condition would be trained on
    its own corner of the noise, and be sampled from all of it.
    """
    ends, starts = (x.detach().reshape(len(x), -1).float() for x in (data, noise))
    products = (starts @ ends.T).nan_to_num().cpu().double().numpy()
    order = np.arange(len(data))
    for rows in _alike(conditions, len(data)):
        costs = products if len(rows) == len(data) else products[np.ix_(rows, rows)]
        order[rows[_assignment(-costs)]] = rows
    return noise[torch.from_numpy(order)]


def _assignment(costs: np.ndarray) -> np.ndarray:
    """Each row's column, exactly.

    A constant in a row or column changes no assignment. Sinkhorn's potentials are constants that
    leave the exact solver little to search, which halves its time in few dimensions.
    """
    costs = costs - costs.min(axis=1, keepdims=True)
    costs -= costs.min(axis=0)
    blur = _BLUR * costs.mean() or 1.0
    kernel = np.exp(np.maximum(costs / -blur, -30).astype(np.float32))
    scales = np.ones(len(costs), np.float32)
    for _ in range(_SINKHORN_ROUNDS):
        scales = 1 / ((1 / (kernel @ scales)) @ kernel)
    return linear_sum_assignment(costs - blur * np.log(scales))[1]


def _alike(conditions: Conditions, count: int) -> list[np.ndarray]:
    """The groups of rows whose conditions are all equal."""
    columns = [
        leaf.detach().reshape(count, -1).cpu().contiguous().view(torch.uint8).numpy()
        for leaf in trees.leaves(conditions)
        if isinstance(leaf, Tensor) and leaf.shape[:1] == (count,)
    ]
    groups = defaultdict[bytes, list[int]](list)
    for row in range(count):
        groups[b"".join(column[row].tobytes() for column in columns)].append(row)
    return [np.array(rows) for rows in groups.values() if len(rows) > 1]
