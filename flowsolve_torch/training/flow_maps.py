"""The loss of a student that takes steps of any length along its teacher's paths.

The teacher's flow carries x(t) to x(s). The student u(x, t, s) learns the mean velocity

    (x(s) - x(t)) / (s - t)

by regression on stored paths. So it needs no derivative of the network, and no target that moves
with its own weights. For flow maps, see Boffi, Albergo and Vanden-Eijnden, "Flow map matching with
stochastic interpolants: A mathematical framework for consistency models" (arXiv:2406.07507).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from flowsolve_torch.models.wrap import NEXT_TIME
from flowsolve_torch.training.inputs import Columns, conditions_in, output_of
from flowsolve_torch.training.losses import along_first_axes, compute_loss
from flowsolve_torch.training.objective import Objective

_PATH_STEPS = 12  # a multiple of 1, 2, 3, 4 and 6, so those many steps meet only stored states
PATH_TIMES = tuple(index / _PATH_STEPS for index in range(_PATH_STEPS + 1))
"""The times at which a path is stored. Between them it is a cubic."""

_MOST_STEPS = 16  # the shortest step in training is one of so many
_UNEVEN_FRACTION = 0.25  # of the steps in training, which lie on no grid of equal steps
_CUBIC_NODES = 4


@dataclass(frozen=True)
class FlowMapObjective(Objective):
    """Computes the loss of a batch that has paths. It draws its own times."""

    def __call__(self, net: Callable[..., object], batch: Columns) -> Tensor:
        data = batch["data"]
        paths = torch.cat([batch["noise"][:, None], batch["path"], data[:, None]], dim=1)
        t, t_next = (times.to(data) for times in draw_steps(len(data)))
        x = states_at(paths, t)
        target = (states_at(paths, t_next) - x) / along_first_axes(t_next - t, x)

        conditions = conditions_in(batch)
        real = self.mask.real_entries(data, conditions)
        output = output_of(net(x, t, **conditions, **{NEXT_TIME: t_next}), x)
        return compute_loss(self.loss, output, target, x=x, t=t, mask=real)


def draw_steps(count: int) -> tuple[Tensor, Tensor]:
    """Return the starts and the ends of some steps.

    Each is one of n equal steps, where log n is uniform. So the long steps, which are the hardest,
    are drawn most often. For the uneven ones, neither n nor the step's number is a whole number.
    """
    steps = (_MOST_STEPS + 1) ** torch.rand(count)
    place = torch.rand(count)
    is_uneven = torch.rand(count) < _UNEVEN_FRACTION

    steps = torch.where(is_uneven, steps, steps.floor())
    number = torch.where(is_uneven, place * (steps - 1), (place * steps).floor())
    return number / steps, (number + 1) / steps


def states_at(paths: Tensor, t: Tensor) -> Tensor:
    """Return each path's state at its own time, by Lagrange's cubic through four stored states."""
    position = t * _PATH_STEPS
    first = (position.long() - 1).clamp(0, len(PATH_TIMES) - _CUBIC_NODES)
    offset = position - first
    rows = torch.arange(len(paths), device=paths.device)

    state = torch.zeros_like(paths[:, 0])
    for node in range(_CUBIC_NODES):
        weight = torch.ones_like(t)
        for other in range(_CUBIC_NODES):
            if other != node:
                weight = weight * (offset - other) / (node - other)
        state = state + along_first_axes(weight, state) * paths[rows, first + node]
    return state
