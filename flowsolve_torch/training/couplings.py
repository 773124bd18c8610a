"""Minibatch optimal transport between noise and data."""

from collections import defaultdict

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from flowsolve.arrays import trees
from flowsolve_torch.training.inputs import Conditions


def transported(noise: Tensor, data: Tensor, conditions: Conditions) -> Tensor:
    """The noise in the order that brings it nearest to the data, in summed squared distance.

    Only samples with equal conditions trade noise. Otherwise each condition would be trained on
    its own corner of the noise, and be sampled from all of it.
    """
    ends, starts = (x.detach().reshape(len(x), -1).float() for x in (data, noise))
    products = (ends @ starts.T).nan_to_num().cpu().double().numpy()
    order = np.arange(len(data))
    for rows in _alike(conditions, len(data)):
        order[rows] = rows[_assignment(-products[np.ix_(rows, rows)])]
    return noise[torch.from_numpy(order)]


def _assignment(costs: np.ndarray) -> np.ndarray:
    """A constant in a row or column changes no assignment, but these ones shorten the search."""
    costs = costs - costs.min(axis=1, keepdims=True)
    return linear_sum_assignment(costs - costs.min(axis=0))[1]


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
