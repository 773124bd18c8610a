import pytest
import torch
from torch import nn

import flowsolve_torch as ft
from flowsolve_torch.training.optimizers import build_optimizer
from tests.flowsolve_torch.training.toys import (
    Interrupt,
    interrupt_at,
    points,
    same_weights,
    small_mlp,
)


def first_updates(net):
    """Return how one step on random gradients changes each weight."""
    before = {name: weight.detach().clone() for name, weight in net.named_parameters()}
    for weight in net.parameters():
        weight.grad = torch.randn_like(weight)
    build_optimizer("muon", net, weight_decay=0.0).step()
    return {name: weight.detach() - before[name] for name, weight in net.named_parameters()}


def is_adams_first_step(update):
    return torch.allclose(update.abs(), torch.tensor(0.004), rtol=0.02)


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_muon_moves_a_kernel_along_its_orthogonalised_gradient(layout, has_bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    torch.manual_seed(0)
    net = ft.UNet(1, width=4, classes=2).to(memory_format=layout)
    updates = first_updates(net)

    left, _, right = torch.linalg.svd(net.bottom[0].first.weight.grad.flatten(1), False)
    update = updates["bottom.0.first.weight"].flatten(1)
    assert torch.cosine_similarity(update.flatten(), -(left @ right).flatten(), dim=0) > 0.97
    for name in ("stem.weight", "head.weight", "labels.weight", "bottom.0.first.bias"):
        assert is_adams_first_step(updates[name])


def test_a_cpu_without_bfloat16_multiplies_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    dtypes = set()
    addmm = torch.addmm

    def spy(matrix, *arguments, **options):
        dtypes.add(matrix.dtype)
        return addmm(matrix, *arguments, **options)

    monkeypatch.setattr(torch, "addmm", spy)
    first_updates(small_mlp())
    assert dtypes == {torch.float32}


def test_muon_leaves_the_outer_layers_of_a_users_network_to_adamw():
    torch.manual_seed(0)
    updates = first_updates(nn.Sequential(*(nn.Linear(8, 8) for _ in range(3))))
    assert [is_adams_first_step(updates[f"{i}.weight"]) for i in range(3)] == [True, False, True]


def test_a_run_resumes_only_with_its_own_optimizer(tmp_path):
    options = {"data": points(50), "steps": 4, "checkpoint_every": 2, "optimizer": "muon"}
    with pytest.raises(Interrupt):
        ft.train(small_mlp(), out=tmp_path, callback=interrupt_at(3), **options)
    with pytest.raises(ValueError, match="differs in its optimizer"):
        ft.train(small_mlp(), out=tmp_path, **options | {"optimizer": None})

    ft.train(resumed := small_mlp(), out=tmp_path, **options)
    ft.train(whole := small_mlp(), **options)
    assert same_weights(resumed, whole)
    with pytest.raises(ValueError, match="muon"):
        ft.train(small_mlp(), points(9), optimizer="lion")
