"""The training losses, and the distributions from which a sample's time is drawn."""

import inspect
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsolve.checks import one_of

Times = Callable[[int], Tensor]
"""A function that draws the given number of times from [0, 1]."""
Loss = Callable[..., Tensor]
"""A function of (output, target). It may have further parameters named `x`, `t` and `mask`."""

_HUBER_WIDTH = 0.01  # the RMS error below which the pseudo-Huber loss is quadratic
# A weight above 1 would outweigh the fit, and widen the bulk to make up for missed tails.
_SPREAD_WEIGHT = 0.5
# A teacher leaves noise on saturated values, so this fraction of the range counts as at its end.
_SATURATION_MARGIN = 0.025
_VARIANCE_EPSILON = 1e-6  # keeps the square root differentiable for a constant coordinate


def compute_loss(
    loss: str | Loss, output: Tensor, target: Tensor, *, x: Tensor, t: Tensor, mask: Tensor | None
) -> Tensor:
    """Return the loss of one batch as a scalar. It does not depend on any padding.

    Args:
        loss: A name in `LOSSES`, or a function of (output, target). A function with parameters
            named `x` and `t` is passed those too. One with a parameter `mask` is passed the mask,
            if there is one. Any other function sees only the real entries.
        output: The network's output.
        target: What it should be.
        x: The state that the network was given.
        t: Its time, one for each sample or token.
        mask: Booleans of the output's shape that are false in padding, or None.
    """
    function = resolve_loss(loss)
    parameters = _NAMED_PARAMETERS[loss] if isinstance(loss, str) else _extra_parameters(loss)
    state = {"x": x, "t": t} if {"x", "t"} <= parameters else {}
    if mask is None:
        return function(output, target, **state).mean()

    output = output.where(mask, 0)
    target = target.where(mask, 0)
    if "mask" in parameters:
        return function(output, target, mask=mask, **state).mean()
    return _loss_without_padding(function, output, target, state, mask)


def forgive_overshoot(
    output: Tensor, target: Tensor, x: Tensor, t: Tensor, bounds: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return both velocities, changed so that passing a bound is no error if the target is on it.

    Much of an image may be saturated, as the paper around a digit is. A network then has only to
    get beyond the bound there, which is far easier than to cancel the noise exactly. Where the
    target lies inside the range, the output keeps its error, and so its gradient.
    """
    low, high = bounds
    time_left = 1 - along_first_axes(t, x)
    true_end = (x + time_left * target).clamp(low, high)
    end = x + time_left * output

    clipped_end = end.clamp(low, high)
    is_right = (clipped_end - true_end).abs() < _SATURATION_MARGIN * (high - low)
    end = torch.where(is_right, clipped_end, end)
    return (end - x) / time_left, (true_end - x) / time_left


def along_first_axes(values: Tensor, x: Tensor) -> Tensor:
    """Return one value for each sample or token, shaped to broadcast against x."""
    return values.reshape(values.shape + (1,) * (x.ndim - values.ndim)).to(x.dtype)


def _extra_parameters(function: Loss) -> set[str]:
    """Return the names of a loss's parameters after (output, target)."""
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        )
    except ValueError:  # torch's built-in functions have no signature
        return set()
    return set(list(signature.parameters)[2:])


def _loss_without_padding(
    function: Loss, output: Tensor, target: Tensor, state: dict[str, Tensor], mask: Tensor
) -> Tensor:
    """Return the loss of a function that knows nothing of masks.

    The function is called once for each group of samples with the same mask, cropped to the real
    entries. The results are averaged, with the number of real entries as their weights.
    """
    patterns, pattern_of_sample = mask.cpu().unique(dim=0, return_inverse=True)
    total = output.new_zeros(()) * output.sum()  # a zero that has a gradient, for an empty batch
    for number, pattern in enumerate(patterns):
        if not pattern.any():
            continue
        samples = (pattern_of_sample == number).nonzero().flatten().to(output.device)
        cropped_state = {}
        if state:
            t = state["t"]
            time_pattern = pattern.reshape(*pattern.shape[: t.ndim - 1], -1).any(dim=-1)
            cropped_state = {
                "x": _crop(state["x"], samples, pattern),
                "t": _crop(t, samples, time_pattern),
            }
        cropped_output = _crop(output, samples, pattern)
        value = function(cropped_output, _crop(target, samples, pattern), **cropped_state).mean()

        # Padding that no crop removes, such as a hole in an image, is zero in both arguments. It
        # lowers a mean by the fraction that it fills, and counting it in the weight undoes that.
        total = total + value * cropped_output.numel()
    return total / mask.sum().clamp(min=1)


def _crop(batch: Tensor, samples: Tensor, pattern: Tensor) -> Tensor:
    """Return the given samples, without the slices in which their mask `pattern` is all false."""
    cropped = batch[samples]
    for axis, size in enumerate(pattern.shape):
        is_used = pattern.movedim(axis, 0).reshape(size, -1).any(dim=1)
        if not is_used.all():
            cropped = cropped.index_select(axis + 1, is_used.nonzero().flatten().to(batch.device))
    return cropped


def _logit_normal_times(count: int) -> Tensor:
    """Draw t = sigmoid(z), where z is standard normal.

    References:
        Esser et al., "Scaling Rectified Flow Transformers for High-Resolution Image Synthesis",
        arXiv:2403.03206.
    """
    return torch.randn(count).sigmoid()


def _early_logit_normal_times(count: int) -> Tensor:
    """Draw t = sigmoid(z - 0.8), which favours the times at which an image's layout is decided."""
    return (torch.randn(count) - 0.8).sigmoid()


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


def _mean_squared_error(output: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the flow-matching loss, the mean of (output - target)^2 over the real entries.

    References:
        Liu, Gong and Liu, "Flow Straight and Fast: Learning to Generate and Transfer Data with
        Rectified Flow", arXiv:2209.03003.
    """
    loss = functional.mse_loss(output, target)
    return loss if mask is None else loss * (mask.numel() / mask.sum().clamp(min=1))


def _pseudo_huber(output: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the mean over the samples of sqrt(e^2 + c^2) - c, with c = 0.01.

    Here e is a sample's RMS error over its real entries. Samples that are all padding are left out.
    The paper uses the error's norm, and a c that grows with the square root of the dimension. That
    is the same form up to a constant factor.

    References:
        Song and Dhariwal, "Improved Techniques for Training Consistency Models", arXiv:2310.14189.
    """
    squares = (output - target).square().reshape(len(target), -1)
    if mask is None:
        return (squares.mean(dim=1) + _HUBER_WIDTH**2).sqrt().mean() - _HUBER_WIDTH

    counts = mask.reshape(len(target), -1).sum(dim=1)
    mean_squares = squares.sum(dim=1) / counts.clamp(min=1)
    losses = (mean_squares + _HUBER_WIDTH**2).sqrt() - _HUBER_WIDTH
    return _weighted_mean(losses, weights=counts > 0)


def _keep_spread(
    output: Tensor, target: Tensor, x: Tensor, t: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Return the pseudo-Huber loss plus a penalty on samples that vary too little or too much.

    A velocity v leads to the endpoint x + (1 - t) v. The penalty is

        0.5 mean over the coordinates of |std(true endpoints) - std(predicted endpoints)|,

    where std runs over the batch. It offsets the tendency of a regression to vary less than its
    targets, which blurs a one-step student. The penalty is flowsolve's own, and has no paper.

    With a mask, std runs over the samples in which the coordinate is real, and the mean weights
    each coordinate by their number.
    """
    time_left = 1 - along_first_axes(t, x)
    endpoints = torch.stack([x + time_left * output, x + time_left * target])

    if mask is None:
        variances = (endpoints - endpoints.mean(dim=1, keepdim=True)).square().mean(dim=1)
        penalty = _deviation_gaps(variances).mean()
    else:
        counts = mask.sum(dim=0)
        means = endpoints.where(mask, 0).sum(dim=1, keepdim=True) / counts.clamp(min=1)
        variances = (endpoints - means).where(mask, 0).square().sum(dim=1) / counts.clamp(min=1)
        penalty = _weighted_mean(_deviation_gaps(variances), weights=counts)
    return _pseudo_huber(output, target, mask) + _SPREAD_WEIGHT * penalty


def _deviation_gaps(variances: Tensor) -> Tensor:
    """Return the absolute difference of the standard deviations, given two rows of variances."""
    deviations = (variances + _VARIANCE_EPSILON).sqrt()
    return (deviations[1] - deviations[0]).abs()


def _weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean with integer or boolean weights. It is 0 if they are all zero."""
    return (values * weights).sum() / weights.sum().clamp(min=1)


TIMES: dict[str, Times] = {
    "uniform": torch.rand,
    "logit-normal": _logit_normal_times,
    "early-logit-normal": _early_logit_normal_times,
    "u-shaped": _u_shaped_times,
    "early": _early_times,
}
LOSSES: dict[str, Loss] = {
    "mse": _mean_squared_error,
    "pseudo-huber": _pseudo_huber,
    "keep-spread": _keep_spread,
}
_NAMED_PARAMETERS = {name: _extra_parameters(loss) for name, loss in LOSSES.items()}


def resolve_times(times: str | Times) -> Times:
    """Return the distribution of times with this name, or the function itself."""
    return times if callable(times) else TIMES[one_of("times", times, TIMES)]


def resolve_loss(loss: str | Loss) -> Loss:
    """Return the loss with this name, or the function itself."""
    return loss if callable(loss) else LOSSES[one_of("loss", loss, LOSSES)]
