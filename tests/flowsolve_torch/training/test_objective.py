import numpy as np
import pytest
import torch
from scipy import special, stats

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
