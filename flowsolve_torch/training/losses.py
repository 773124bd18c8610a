"""The training losses, and the distributions from which a sample's time is drawn."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from flowsolve.checks import one_of

Times = Callable[[int], Tensor]
"""A function that draws the given number of times from [0, 1]."""
Loss = Callable[..., Tensor]
"""A function of (output, target). It may have further parameters named `x` and `t`."""

_HUBER_WIDTH = 0.01  # the RMS error below which the pseudo-Huber loss is quadratic
# A weight above 1 would outweigh the fit, and widen the bulk to make up for missed tails.
_SPREAD_WEIGHT = 0.5
_VARIANCE_EPSILON = 1e-6  # keeps the square root differentiable for a constant coordinate


def _logit_normal_times(count: int) -> Tensor:
    """Draw t = sigmoid(z), where z is standard normal.

    References:
        Esser et al., "Scaling Rectified Flow Transformers for High-Resolution Image Synthesis",
        arXiv:2403.03206.
    """
    return torch.randn(count).sigmoid()


def _u_shaped_times(count: int) -> Tensor:
    """Draw t with a density proportional to exp(4 t) + exp(4 (1 - t)), which favours both ends.

    References:
        Lee, Lin and Fanti, "Improving the Training of Rectified Flows", arXiv:2405.20320.
    """
    late = _exponential_times(count, rate=4)
    return torch.where(torch.rand(count) < 0.5, late, 1 - late)


def _early_times(count: int) -> Tensor:
    """Draw t with a density proportional to exp(-2 t), which favours the noisy end."""
    return _exponential_times(count, rate=-2)


def _exponential_times(count: int, rate: float) -> Tensor:
    """Draw t with a density proportional to exp(rate t), by inverting its CDF."""
    return torch.log1p(torch.rand(count) * math.expm1(rate)) / rate


def _mean_squared_error(output: Tensor, target: Tensor) -> Tensor:
    """Return the flow-matching loss, the mean of (output - target)^2 over all entries.

    References:
        Liu, Gong and Liu, "Flow Straight and Fast: Learning to Generate and Transfer Data with
        Rectified Flow", arXiv:2209.03003.
    """
    return functional.mse_loss(output, target)


def _pseudo_huber(output: Tensor, target: Tensor) -> Tensor:
    """Return the mean over the samples of sqrt(e^2 + c^2) - c, with c = 0.01.

    Here e is a sample's RMS error. The paper takes the error's norm, and scales c with the square
    root of the dimension. That is the same loss up to a constant factor, but with another c.

    References:
        Song and Dhariwal, "Improved Techniques for Training Consistency Models", arXiv:2310.14189.
    """
    squared_errors = (output - target).square().reshape(len(target), -1).mean(dim=1)
    return (squared_errors + _HUBER_WIDTH**2).sqrt().mean() - _HUBER_WIDTH


def _keep_spread(output: Tensor, target: Tensor, x: Tensor, t: Tensor) -> Tensor:
    """Return the pseudo-Huber loss plus a penalty on samples that vary too little or too much.

    A velocity v leads to the endpoint x + (1 - t) v. The penalty is

        0.5 mean over the coordinates of |std(true endpoints) - std(predicted endpoints)|,

    where std runs over the batch. It offsets the tendency of a regression to vary less than its
    targets, which blurs a one-step student. The penalty is flowsolve's own, and has no paper.
    """
    time_left = 1 - t.reshape((-1,) + (1,) * (x.ndim - 1)).to(x.dtype)
    endpoints = torch.stack([x + time_left * output, x + time_left * target])

    variances = (endpoints - endpoints.mean(dim=1, keepdim=True)).square().mean(dim=1)
    gaps = (variances + _VARIANCE_EPSILON).sqrt().diff(dim=0)
    return _pseudo_huber(output, target) + _SPREAD_WEIGHT * gaps.abs().mean()


TIMES: dict[str, Times] = {
    "uniform": torch.rand,
    "logit-normal": _logit_normal_times,
    "u-shaped": _u_shaped_times,
    "early": _early_times,
}
LOSSES: dict[str, Loss] = {
    "mse": _mean_squared_error,
    "pseudo-huber": _pseudo_huber,
    "keep-spread": _keep_spread,
}


def resolve_times(times: str | Times) -> Times:
    """Return the distribution of times with this name, or the function itself."""
    return times if callable(times) else TIMES[one_of("times", times, TIMES)]


def resolve_loss(loss: str | Loss) -> Loss:
    """Return the loss with this name, or the function itself."""
    return loss if callable(loss) else LOSSES[one_of("loss", loss, LOSSES)]
