"""Small networks and flows whose behaviour is known."""

import torch
from torch import nn

import flowsolve_torch as ft


def small_mlp(dim=2, **options):
    torch.manual_seed(0)
    return ft.MLP(dim, **{"width": 16, "depth": 1} | options)


def points(count, dim=2, seed=0):
    return torch.randn(count, dim, generator=torch.Generator().manual_seed(seed))


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[k], theirs[k]) for k in ours)


def shift_by_label(x, t, label):
    """The flow from noise to noise + label."""
    return label[:, None].to(x.dtype).expand_as(x)


class Noisy(nn.Module):
    """Has BatchNorm and dropout, and needs one t a sample."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(3, 16), nn.BatchNorm1d(16), nn.SiLU(), nn.Dropout(0.3), nn.Linear(16, 2)
        )

    def forward(self, x, t):
        return self.layers(torch.cat([x, t[:, None]], dim=1))


class Watcher(nn.Module):
    """With `loss=watcher.loss`, recovers the pairs and conditions of every training batch."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.zeros(()))
        self.seen = {}

    def forward(self, x, t, **conditions):
        if torch.is_grad_enabled():  # not in the passes that identify a run
            self.note(**conditions)
        return self.gain * x

    def loss(self, velocity, target, x, t):
        self.note(noise=x - t[:, None] * target, data=x + (1 - t[:, None]) * target, t=t)
        return (velocity - target).square().mean()

    def note(self, **tensors):
        for name, tensor in tensors.items():
            self.seen.setdefault(name, []).append(tensor)

    def __getitem__(self, name):
        return torch.cat(self.seen[name])

    def __deepcopy__(self, memo):
        return self  # so that it can watch as a student


class Interrupt(Exception):
    pass


def interrupt_at(call):
    """A callback that raises at its `call`-th call."""
    calls = iter(range(1, call + 1))

    def callback(*_):
        if next(calls) == call:
            raise Interrupt

    return callback
