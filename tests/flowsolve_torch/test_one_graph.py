"""Whole solves through `wrap` compile and export as one graph, for any batch size."""

import pytest
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.arrays import trees


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 3), nn.Dropout())

    def forward(self, x, t, seen):
        if not isinstance(x, dict):
            return self.layers(torch.cat([x, t[:, None], seen], 1))
        arm = self(x["arm"], t, seen["image"] + seen["joints"][0])
        return {"arm": arm, "grip": (arm[:, :1] - x["grip"][0],)}


class Sampler(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.net = Policy()
        self.ode = ft.wrap(self.net, **options)
        self.plan = fs.make_plan(self.ode, steps=3)

    def forward(self, x, seen):
        return fs.solve(self.ode, x, solver=self.plan, kwargs={"seen": seen}).x


def single(samples):
    return torch.randn(samples, 3), torch.randn(samples, 4)


def nested(samples):
    x, seen = single(samples)
    return {"arm": x, "grip": (torch.randn(samples, 1),)}, {"image": seen, "joints": [seen.cos()]}


def exported(sampler, inputs):
    batch = torch.export.Dim("batch")
    shapes = trees.map_leaves(lambda _: {0: batch}, inputs)
    return torch.export.export(sampler, inputs, dynamic_shapes=shapes, strict=False).module()


def compiled(sampler, inputs):
    torch.compiler.reset()
    for tensor in trees.leaves(inputs):
        torch._dynamo.mark_dynamic(tensor, 0)  # which raises if the graph holds for one size only
    graph = torch.compile(sampler, fullgraph=True, backend="eager")
    graph(*inputs)
    return graph


@pytest.mark.parametrize("trace", [exported, compiled])
@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (single, {}),
        (nested, {"guidance": lambda t: 2 + t, "uncond": {"seen": 0}, "interval": (0.1, 1)}),
        (
            single,
            {
                "guidance": torch.tensor(2.0),
                "uncond": {"seen": torch.ones(1, 4)},
                "rescale": 0.5,
                "schedule": "vp",
                "prediction": "v",
            },
        ),
    ],
)
def test_a_solve_is_one_graph_for_any_batch(trace, batch, options):
    sampler, inputs = Sampler(**options), batch(7)
    graph = trace(sampler, batch(5))
    torch.testing.assert_close(graph(*inputs), sampler(*inputs))
    assert sampler.net.training


class LabelledSampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = ft.MLP(3, width=4, depth=1, classes=2)
        nn.init.normal_(self.net.head.weight)
        self.ode = ft.wrap(self.net, guidance=2, uncond={"label": 2})

    def forward(self, x, label):
        return fs.solve(self.ode, x, steps=2, kwargs={"label": label}).x


def test_our_own_network_leaves_the_batch_open():
    sampler, (x, label) = LabelledSampler(), (torch.randn(7, 3), torch.arange(7) % 2)
    graph = exported(sampler, (x[:5].clone(), label[:5].clone()))
    torch.testing.assert_close(graph(x, label), sampler(x, label))
