import numpy as np
import pytest
import torch
from scipy import special, stats

import flowsolve as fs
import flowsolve_torch as ft
from tests.flowsolve_torch.training.toys import Watcher, points


def test_time_runs_along_the_samples():
    seen = []

    def net(x, t):
        seen.append(x)
        return 3 * x

    loss = ft.flow_loss(net, torch.ones(2, 2), torch.zeros(2, 2), times=torch.tensor([0.0, 1.0]))
    assert seen[0].tolist() == [[0, 0], [1, 1]]
    assert loss == (1 + 4) / 2


@pytest.mark.parametrize(
    ("times", "cdf"),
    [
        ("uniform", lambda t: t),
        ("logit-normal", lambda t: stats.norm.cdf(special.logit(t))),
        ("u-shaped", lambda t: 0.5 + np.sinh(4 * t - 2) / (2 * np.sinh(2))),
        ("early", lambda t: (1 - np.exp(-2 * t)) / (1 - np.exp(-2))),
        (lambda count: torch.rand(count) ** 2, np.sqrt),
    ],
)
def test_times_have_their_laws(times, cdf):
    torch.manual_seed(0)
    watcher = Watcher()
    ft.flow_loss(watcher, points(20_000), times=times, loss=watcher.loss)
    assert stats.kstest(watcher["t"], cdf).statistic < 0.012


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("mse", 9),
        ("pseudo-huber", 2.99),
        ("keep-spread", 2.99 + 0.5 * 2.999),
        (torch.nn.L1Loss(reduction="none"), 3),
        (torch.nn.functional.smooth_l1_loss, 2.5),
    ],
)
def test_losses_of_a_network_that_predicts_the_mean(loss, expected):
    data, zeros = torch.tensor([[3.0, 3.0], [-3.0, -3.0]]), torch.zeros(2, 2)
    value = ft.flow_loss(lambda x, t: zeros, data, zeros, times=torch.zeros(2), loss=loss)
    assert value == pytest.approx(expected, abs=1e-3)


def test_nothing_is_broadcast_silently():
    with pytest.raises(ValueError, match=r"\(4, 2\), not \(4, 1\)"):
        ft.flow_loss(lambda x, t: x[:, :1], points(4))
    with pytest.raises(ValueError, match="needs noise of that shape"):
        ft.flow_loss(lambda x, t: x, points(4), points(1))


@pytest.mark.parametrize(
    "target", [{}, {"schedule": "vp", "prediction": "score"}, {"loss": "keep-spread"}]
)
def test_each_token_has_its_own_time(target):
    data, noise = points(12, 5).reshape(4, 3, 5), points(12, 5, seed=1).reshape(4, 3, 5)
    times = torch.linspace(0.1, 0.9, 12).reshape(4, 3)
    seen = []

    def net(x, t):
        seen.append(x)
        return x * t[..., None]

    loss = ft.flow_loss(net, data, noise, times=times, **target)
    as_samples = ft.flow_loss(
        net, data.flatten(0, 1), noise.flatten(0, 1), times=times.flatten(), **target
    )
    torch.testing.assert_close(seen[0].flatten(0, 1), seen[1])
    if "loss" not in target:  # which does not treat tokens as samples
        torch.testing.assert_close(loss, as_samples)


def test_the_times_of_padded_tokens_are_cropped_with_them():
    def loss(output, target, x, t):
        assert t.shape == x.shape[:2]
        return t.mean()

    times = torch.tensor([[0.1, 0.3, 1.0], [0.2, 0.4, 0.5]])
    value = ft.flow_loss(
        lambda x, t: x, torch.ones(2, 3, 4), times=times, loss=loss, mask=times < 1
    )
    assert value == pytest.approx(0.3)


def test_times_for_tokens_must_fit_the_data_and_the_network():
    with pytest.raises(ValueError, match="each sample or token"):
        ft.flow_loss(lambda x, t: x, torch.ones(2, 3, 4), times=torch.rand(2, 4))
    with pytest.raises(ValueError, match="needs a network of your own"):
        ft.flow_loss(ft.MLP(12, 4, 1), torch.ones(2, 3, 4), times=torch.rand(2, 3))


def test_a_loop_of_ones_own_must_standardise_wide_data():
    torch.manual_seed(0)
    net = ft.MLP(2, 16, 1)
    data = 12 * points(500)
    with pytest.raises(ValueError, match=r"net\.standardise\(data\)"):
        ft.flow_loss(net, data)

    net.standardise(data)
    optimizer = torch.optim.Adam(net.parameters())
    for _ in range(30):
        optimizer.zero_grad()
        ft.flow_loss(net, data).backward()
        optimizer.step()
    assert fs.solve(ft.wrap(net), points(2000), steps=10).x.std() == pytest.approx(12, rel=0.1)
