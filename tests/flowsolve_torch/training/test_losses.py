"""The losses of padded batches, against the same samples without their padding."""

import numpy as np
import pytest
import torch

from flowsolve_torch.training.losses import compute_loss

LENGTHS = [4, 2, 4, 3, 1, 2]
RANDOM = np.random.default_rng(0)
OUTPUT, TARGET, X = RANDOM.normal(size=(3, 6, 4, 2))
T = RANDOM.uniform(size=6)
ERRORS = [(OUTPUT - TARGET)[sample, :length] for sample, length in enumerate(LENGTHS)]


def padded_loss(loss, extra_length=0, empty_samples=0):
    """Return the loss and the output's gradient, with NaN in all of the padding."""
    padding = [(0, empty_samples), (0, extra_length), (0, 0)]
    lengths = torch.tensor(LENGTHS + [0] * empty_samples)
    mask = (torch.arange(4 + extra_length) < lengths[:, None])[..., None].expand(-1, -1, 2)
    output, target, x = (
        torch.tensor(np.pad(values, padding)).where(mask, torch.nan)
        for values in (OUTPUT, TARGET, X)
    )
    t = torch.tensor(np.pad(T, padding[0]))
    value = compute_loss(loss, output.requires_grad_(), target, x=x, t=t, mask=mask)
    return float(value.detach()), torch.autograd.grad(value, output)[0]


def pseudo_huber():
    return np.mean([np.hypot(np.sqrt((errors**2).mean()), 0.01) - 0.01 for errors in ERRORS])


def keep_spread():
    ends = [X + (1 - T[:, None, None]) * velocity for velocity in (OUTPUT, TARGET)]
    gaps, counts = [], []
    for position in range(4):
        is_real = np.array(LENGTHS) > position
        predicted, true = (np.sqrt(each[is_real, position].var(0) + 1e-6) for each in ends)
        gaps.append(np.abs(predicted - true).mean())
        counts.append(is_real.sum())
    return pseudo_huber() + 0.5 * np.average(gaps, weights=counts)


def largest_error(output, target):
    return (output - target).abs().amax(dim=(1, 2))


def data_error(output, target, x, t):
    assert x.shape == output.shape
    return ((1 - t[:, None, None]) * (output - target)).abs()


def own_masking(output, target, mask):
    return (output - target)[mask].abs().median()


ALL_ERRORS = np.concatenate(ERRORS)
SCALED_ERRORS = np.concatenate([(1 - t) * errors for t, errors in zip(T, ERRORS, strict=True)])
EXPECTED = {
    "mse": (ALL_ERRORS**2).mean(),
    "pseudo-huber": pseudo_huber(),
    "keep-spread": keep_spread(),
    torch.nn.L1Loss(): np.abs(ALL_ERRORS).mean(),
    largest_error: np.average([np.abs(errors).max() for errors in ERRORS], weights=LENGTHS),
    data_error: np.abs(SCALED_ERRORS).mean(),
    own_masking: np.quantile(np.abs(ALL_ERRORS), 0.5, method="lower"),
}


@pytest.mark.parametrize("loss", EXPECTED)
@pytest.mark.parametrize("padding", [(0, 0), (30, 0), (3, 5)])
def test_a_loss_and_its_gradient_do_not_depend_on_the_padding(loss, padding):
    value, gradient = padded_loss(loss, *padding)
    assert value == pytest.approx(EXPECTED[loss], rel=1e-6)
    assert gradient.isfinite().all()
    torch.testing.assert_close(gradient[:6, :4], padded_loss(loss)[1], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("loss", ["mse", "pseudo-huber", "keep-spread", largest_error])
def test_a_mask_of_everything_changes_nothing_and_one_of_nothing_gives_zero(loss):
    output, target, x, t = (torch.tensor(values) for values in (OUTPUT, TARGET, X, T))
    everything = torch.ones(output.shape, dtype=torch.bool)
    unmasked, masked, empty = (
        compute_loss(loss, output.requires_grad_(), target, x=x, t=t, mask=mask)
        for mask in (None, everything, ~everything)
    )
    torch.testing.assert_close(masked, unmasked)
    assert empty == 0
    assert not torch.autograd.grad(empty, output)[0].any()


def test_a_users_mean_skips_the_holes_of_a_mask():
    output, target, x, t = (torch.tensor(values) for values in (OUTPUT, TARGET, X, T))
    value = compute_loss(torch.nn.L1Loss(), output, target, x=x, t=t, mask=x > 0)
    assert value == pytest.approx(np.abs(OUTPUT - TARGET)[X > 0].mean())
