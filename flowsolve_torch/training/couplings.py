"""The minibatch optimal-transport coupling of noise and data."""

from collections import defaultdict

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from flowsolve.arrays import trees
from flowsolve.arrays.conditions import is_per_sample
from flowsolve_torch.training.inputs import Conditions

# These tune the warm start in `_solve_assignment`. They change its speed, and not its result.
_SINKHORN_REGULARISATION = 0.04  # as a fraction of the mean cost
_SINKHORN_ITERATIONS = 30
_MIN_EXPONENT = -30  # keeps the kernel from underflowing in float32


def optimal_transport(noise: Tensor, data: Tensor, conditions: Conditions) -> Tensor:
    """Return the noise, reordered so that it is as near to the data as possible.

    The order is the permutation p that minimises the sum over i of |noise[p(i)] - data[i]|^2.
    The squared norms do not depend on p, so this maximises the sum of noise[p(i)] . data[i].

    Only samples with equal conditions exchange their noise. Otherwise each condition would be
    trained on its own region of the noise, and later be sampled from all of it. A mask counts as
    a condition. The caller sets padded data to zero, so that padding adds nothing to the sum.

    References:
        Tong et al., "Improving and Generalizing Flow-Based Generative Models with Minibatch
        Optimal Transport", arXiv:2302.00482.
    """
    batch_size = len(data)
    flat_noise = noise.detach().reshape(batch_size, -1).float()
    flat_data = data.detach().reshape(batch_size, -1).float()
    products = (flat_noise @ flat_data.T).nan_to_num().cpu().double().numpy()

    order = np.arange(batch_size)
    for group in _groups_with_equal_conditions(conditions, batch_size):
        is_whole_batch = len(group) == batch_size
        group_products = products if is_whole_batch else products[np.ix_(group, group)]
        partners = group[_solve_assignment(-group_products)]
        order[partners] = group
    return noise[torch.from_numpy(order)]


def _solve_assignment(costs: np.ndarray) -> np.ndarray:
    """Return the column of each row in the assignment with the least total cost.

    Adding a constant to a row or a column does not change the best assignment. Subtracting
    Sinkhorn's column potentials leaves the exact solver little to search. In few dimensions that
    halves its time.
    """
    costs = costs - costs.min(axis=1, keepdims=True)
    costs -= costs.min(axis=0)

    regularisation = _SINKHORN_REGULARISATION * costs.mean()
    if regularisation == 0:  # all costs are equal
        regularisation = 1.0
    kernel = np.exp(np.maximum(costs / -regularisation, _MIN_EXPONENT).astype(np.float32))
    column_scales = np.ones(len(costs), np.float32)
    for _ in range(_SINKHORN_ITERATIONS):
        row_scales = 1 / (kernel @ column_scales)
        column_scales = 1 / (row_scales @ kernel)

    _, columns = linear_sum_assignment(costs - regularisation * np.log(column_scales))
    return columns


def _groups_with_equal_conditions(conditions: Conditions, batch_size: int) -> list[np.ndarray]:
    """Return the indices of each group of two or more samples whose conditions are all equal."""
    condition_bytes = [
        leaf.detach().reshape(batch_size, -1).cpu().contiguous().view(torch.uint8).numpy()
        for leaf in trees.leaves(conditions)
        if isinstance(leaf, Tensor) and is_per_sample(leaf, batch_size)
    ]

    groups: defaultdict[bytes, list[int]] = defaultdict(list)
    for sample in range(batch_size):
        key = b"".join(condition[sample].tobytes() for condition in condition_bytes)
        groups[key].append(sample)
    return [np.array(group) for group in groups.values() if len(group) > 1]
