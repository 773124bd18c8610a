"""Training neither depends on what else the process does, nor changes it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator

import flowsolve_torch as ft
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.randomness import seeded
from tests.flowsolve_torch.training.toys import Noisy, points, same_weights


def trained(net):
    ft.train(net, points(50), steps=30, batch_size=8)
    return net


def test_a_users_accelerator_in_mid_accumulation_is_left_alone():
    alone, accelerator = trained(Noisy()), Accelerator(gradient_accumulation_steps=4)
    with accelerator.accumulate():
        assert same_weights(trained(Noisy()), alone)
        assert (accelerator.sync_gradients, accelerator.gradient_accumulation_steps) == (False, 4)
    Accelerator(gradient_accumulation_steps=1)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_a_callers_mode_does_not_reach_the_loop(mode):
    net = Noisy()
    with mode():
        trained(net)
    assert same_weights(net, trained(Noisy()))


def test_runs_in_threads_end_as_they_would_alone():
    alone, nets = trained(Noisy()), [Noisy() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert all(same_weights(net, alone) for net in pool.map(trained, nets))


def test_the_cpu_is_used_on_request(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    assert processes().device.type == "cuda"
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert processes().device.type == "cpu"


def test_the_device_in_use_is_seeded_and_not_the_current_one(monkeypatch):
    current, seeds = [0], {}

    @contextmanager
    def select(device):
        current.append(device.index)
        yield
        current.pop()

    cuda = SimpleNamespace(
        device=select, manual_seed=lambda seed: seeds.update({current[-1]: seed})
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: cuda)
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: nullcontext())
    with seeded(7, torch.device("cuda:1")):
        assert (seeds, current) == ({1: 7}, [0])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_ends_near_full_precision(precision, monkeypatch):
    full = trained(Noisy())
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    half = trained(Noisy())
    assert not same_weights(half, full)
    start, ours, theirs = (net.layers[4].weight for net in (Noisy(), half, full))
    assert torch.dist(ours, theirs) < 0.6 * torch.dist(start, theirs)  # fp16 skips its first step
