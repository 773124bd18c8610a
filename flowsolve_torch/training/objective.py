"""The rectified-flow loss, and the ways to draw its time."""

import inspect
import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from flowsolve.checks import one_of
from flowsolve_torch.networks import MLP
from flowsolve_torch.training.inputs import Conditions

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
    remaining = 1 - _beside(t, x)
    ends = torch.stack([x + remaining * velocity, x + remaining * target])
    variances = (ends - ends.mean(dim=1, keepdim=True)).square().mean(dim=1)
    gaps = (variances + 1e-6).sqrt().diff(dim=0)
    # A weight above 1 would outbid the fit, and widen the bulk to make up for missed tails.
    return _pseudo_huber(velocity, target) + 0.5 * gaps.abs().mean()


def _beside(t: Tensor, x: Tensor) -> Tensor:
    return t.reshape(-1, *[1] * (x.ndim - 1)).to(x.dtype)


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


def flow_loss(
    net: Callable[..., object],
    data: Tensor,
    noise: Tensor | None = None,
    *,
    times: str | Times | Tensor = "uniform",
    loss: str | Loss = "mse",
    conditions: Conditions | None = None,
) -> Tensor:
    """loss(net(x, t, **conditions), data - noise) at x = t data + (1 - t) noise, for one batch.

    Args:
        noise: the partner of each sample; by default fresh Gaussian noise.
        times: "uniform", "logit-normal", "u-shaped", "early", a function of the count, or a
            tensor with one t a sample.
        loss: "mse", "pseudo-huber", "keep-spread", or a function of (velocity, target). If that
            has further parameters named `x` and `t`, it is passed those too.
    """
    check_labelled(net, conditions)
    noise = torch.randn_like(data) if noise is None else noise
    t = times if isinstance(times, Tensor) else torch.as_tensor(resolve_times(times)(len(data)))
    if not isinstance(times, str) and t.is_cpu and ((t < 0) | (t > 1)).any():
        raise ValueError(
            f"times= gave t from {t.min():g} to {t.max():g}; scale it to run from 0 (noise) to 1"
        )
    if noise.shape != data.shape or t.shape != data.shape[:1]:
        raise ValueError(
            f"data of the shape {tuple(data.shape)} needs noise of that shape and one t a sample, "
            f"not the shapes {tuple(noise.shape)} and {tuple(t.shape)}"
        )
    t = t.to(data.device, torch.promote_types(data.dtype, torch.float32))
    target = data - noise
    x = torch.addcmul(noise, _beside(t, data), target)
    velocity = output_of(net(x, t, **(conditions or {})), x)
    measure = resolve_loss(loss)
    extras = {"x": x, "t": t} if _wants_state(measure) else {}
    return measure(velocity, target, **extras).mean()


def check_labelled(net: object, conditions: Conditions | None) -> None:
    if isinstance(net, MLP) and net.classes and net.training and not conditions:
        raise ValueError(
            "this MLP has classes but would be trained without labels, and learn no class; pass "
            'conditions={"label": labels}, or build it without classes='
        )


def output_of(returned: object, x: Tensor) -> Tensor:
    output = getattr(returned, "sample", returned)  # diffusers' models return a record
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"the network must return x's shape {tuple(x.shape)}, not {found}")
    return output


def _wants_state(loss: Loss) -> bool:
    function = loss.forward if isinstance(loss, torch.nn.Module) else loss
    if inspect.isbuiltin(function):  # torch's own have no signature
        return False
    return {"x", "t"} <= set(list(inspect.signature(function).parameters)[2:])
