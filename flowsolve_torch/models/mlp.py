"""A residual MLP, for data of up to a few thousand dimensions."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsolve.checks import whole_number
from flowsolve_torch.models.built_in import TIME_FEATURES, Network

_MAX_DEPTH = 10_000


class MLP(Network):
    """A residual MLP that predicts a flow's velocity, called as `net(x, t, **conditions)`.

    It takes samples of any shape that hold `dim` values. `train` stores the schedule and the
    prediction type in its `state_dict`, and `load` rebuilds it from a run's folder.

    If the first batch of training is far from unit scale, the network stores the mean and the
    standard deviation of each value. It then standardises its input, and scales its output back.

    Args:
        dim: The number of values in one sample.
        width: The number of features in each hidden layer.
        depth: The number of residual blocks.
        classes: The number of class labels, which are counted from 0. The label `classes`, or no
            label, is unconditional. With 0 classes the network takes no label.
        label_dropout: The fraction of labels that training replaces by the unconditional label,
            for classifier-free guidance. The data may hold that label only if this is 0.
        condition_dim: The number of values in the argument `condition`, such as an observation.
            They should have about unit scale. With 0 the network takes none.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, or `label_dropout` is not in [0, 1).

    Example:
        >>> import torch
        >>> import flowsolve_torch as ft
        >>> net = ft.MLP(dim=6, width=16, depth=2, classes=3)
        >>> net(torch.randn(4, 3, 2), 0.5, label=torch.tensor([0, 1, 2, 0])).shape
        torch.Size([4, 3, 2])
        >>> policy = ft.MLP(dim=2, width=16, depth=2, condition_dim=5)
        >>> policy(torch.randn(4, 2), 0.5, condition=torch.randn(4, 5)).shape
        torch.Size([4, 2])
    """

    def __init__(
        self,
        dim: int,
        width: int = 256,
        depth: int = 6,
        classes: int = 0,
        label_dropout: float = 0.1,
        condition_dim: int = 0,
    ) -> None:
        super().__init__(classes, label_dropout, embedding_size=width)
        self.dim = whole_number("dim", dim)
        self.width = whole_number("width", width, 2)
        self.depth = whole_number("depth", depth, 1, _MAX_DEPTH)
        self.condition_dim = whole_number("condition_dim", condition_dim, 0)

        self.stem = nn.Linear(dim + TIME_FEATURES, width)
        self.labels = nn.Embedding(classes + 1, width) if classes else None
        self.condition = nn.Linear(condition_dim, width) if condition_dim else None
        self.blocks = nn.Sequential(*(_GatedBlock(width) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, 2 * dim)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def _check_and_reshape(self, x: Tensor) -> Tensor:
        if x.ndim == 0 or math.prod(x.shape[1:]) != self.dim:
            raise ValueError(
                f"MLP(dim={self.dim}) needs a batch of samples with {self.dim} values each, "
                f"not the shape {tuple(x.shape)}"
            )
        return x.reshape(x.shape[0], self.dim)

    def _layers(self, x: Tensor, time_embedding: Tensor, embedding: Tensor | None) -> Tensor:
        hidden = self.stem(torch.cat([x, time_embedding], dim=1))
        if embedding is not None:
            hidden = hidden + embedding
        hidden = self.blocks(hidden)
        output: Tensor = self.head(functional.silu(self.norm(hidden)))
        return output


class _GatedBlock(nn.Module):
    """A residual block with a SwiGLU activation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner_width = width // 2
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * inner_width)
        self.down = nn.Linear(inner_width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, value = self.up(self.norm(hidden)).chunk(2, dim=1)
        update: Tensor = self.down(functional.silu(gate) * value)
        return hidden + update
