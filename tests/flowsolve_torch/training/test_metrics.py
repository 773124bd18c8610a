"""Metrics and the optimal-transport coupling on padded samples, and the sliced distance."""

from itertools import permutations

import pytest
import torch

import flowsolve_torch as ft
from flowsolve_torch.training.metrics import sliced_wasserstein

LENGTHS = torch.tensor([1, 3, 2, 3, 3, 1])


def real_entries(length):
    return torch.arange(length) < LENGTHS[:, None]


def accelerating(x, t):
    """Each entry moves by t^2, which has the straightness 1/3 and the transport cost 1."""
    return torch.full_like(x, 2 * t)


@pytest.mark.parametrize("length", [3, 20])
def test_straightness_measures_only_real_entries(length):
    noise = torch.zeros(6, length, 2)
    real = real_entries(length)
    entries = 2 * LENGTHS.float().mean().item()

    def takes_mask(x, t, is_real):
        assert is_real.shape == x.shape[:2]
        return accelerating(x, t)

    options = {"solver": "heun", "steps": 50, "batch_size": 4, "profile": True}
    for result in (
        ft.straightness(accelerating, noise, mask=real, **options),
        ft.straightness(takes_mask, noise, conditions={"is_real": real}, mask="is_real", **options),
    ):
        assert result.value == pytest.approx(entries / 3, rel=1e-3)
        assert result.profile.mean() == pytest.approx(entries / 3, rel=1e-3)
        assert result.transport_cost == pytest.approx(entries, rel=1e-4)


@pytest.mark.parametrize("length", [3, 20])
def test_optimal_transport_pairs_samples_by_their_real_entries(length):
    data, noise = torch.randn(2, 6, length, generator=torch.Generator().manual_seed(0))
    real = real_entries(length)
    states = []

    def net(x, t):
        states.append(x)
        return x

    ft.flow_loss(net, data.where(real, 99), noise, times=torch.zeros(6), coupling="ot", mask=real)
    for size in (1, 2, 3):
        group = size == LENGTHS
        candidates = [noise[group][list(order)] for order in permutations(range(group.sum()))]
        best = min(candidates, key=lambda each: (each - data[group])[:, :size].square().sum())
        torch.testing.assert_close(states[0][group], best)


def test_the_sliced_distance_of_a_translation_is_its_rms_projection():
    samples = torch.randn(500, 4, generator=torch.Generator().manual_seed(0))
    offset = torch.tensor([6.0, 0, 0, 0])
    assert sliced_wasserstein(samples, samples + offset) == pytest.approx(6 / 4**0.5, rel=0.08)


def test_kwargs_reach_every_batch():
    def scaled(x, t, gain, table):
        assert (len(gain), len(table)) == (len(x), 7)
        return gain * accelerating(x, t)

    kwargs = {"gain": torch.tensor([[3.0]]), "table": torch.zeros(7)}
    measured = ft.straightness(
        scaled, torch.zeros(5, 1), kwargs=kwargs, batch_size=2, solver="heun"
    )
    assert measured.value == pytest.approx(3, rel=0.01)
