"""The ways to draw a sample's time, and to measure its error."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from flowsolve.checks import one_of
from flowsolve_torch.training.targets import beside

Times = Callable[[int], Tensor]
Loss = Callable[..., Tensor]


def _exponential(count: int, rate: float) -> Tensor:
    """Density exp(rate t) on [0, 1], by its inverse CDF."""
    return torch.log1p(torch.rand(count) * math.expm1(rate)) / rate


def _u_shaped(count: int) -> Tensor:
    """Density exp(4t) + exp(4(1 - t))."""
    rising = _exponential(count, 4)
    return torch.where(torch.rand(count) < 0.5, rising, 1 - rising)


def _pseudo_huber(velocity: Tensor, target: Tensor) -> Tensor:
    """Each sample's RMS error, rounded off near zero."""
    squares = (velocity - target).square().reshape(len(target), -1).mean(dim=1)
    return (squares + 0.01**2).sqrt().mean() - 0.01


def _keep_spread(velocity: Tensor, target: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """Pseudo-Huber, plus the gap in each coordinate's standard deviation at the paths' ends.

    A regression's outputs vary less than its targets, which blurs a student's samples.
    """
    remaining = 1 - beside(t, x)
    ends = torch.stack([x + remaining * velocity, x + remaining * target])
    variances = (ends - ends.mean(dim=1, keepdim=True)).square().mean(dim=1)
    gaps = (variances + 1e-6).sqrt().diff(dim=0)
    # A weight above 1 would outbid the fit, and widen the bulk to make up for missed tails.
    return _pseudo_huber(velocity, target) + 0.5 * gaps.abs().mean()


TIMES: dict[str, Times] = {
    "uniform": torch.rand,
    "logit-normal": lambda count: torch.randn(count).sigmoid(),
    "u-shaped": _u_shaped,
    "early": lambda count: _exponential(count, -2),
}
LOSSES: dict[str, Loss] = {
    "mse": functional.mse_loss,
    "pseudo-huber": _pseudo_huber,
    "keep-spread": _keep_spread,
}


def resolve_times(times: str | Times) -> Times:
    return times if callable(times) else TIMES[one_of("times", times, TIMES)]


def resolve_loss(loss: str | Loss) -> Loss:
    return loss if callable(loss) else LOSSES[one_of("loss", loss, LOSSES)]
