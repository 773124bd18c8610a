"""The calls that wrote the folders of these names with flowsolve 0.2.0, in format version 2.

"teacher", "pairs" and "own_class" ran to the end. The others were stopped after the third of their
four steps, and expected.safetensors holds the `head.bias` with which they end when left to run.
state_dict.safetensors is the `state_dict` of the student of "own_class".
"""

from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import flowsolve_torch as ft

HERE = Path(__file__).parent
ROWS = torch.linspace(-1, 1, 6)[:, None]
LABELS = torch.arange(6) % 2
SHORT = {"steps": 4, "batch_size": 4, "checkpoint_every": 2}


class Affine(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x, t):
        return self.gain * x


def seeded_mlp(**options):
    torch.manual_seed(0)
    return ft.MLP(1, width=2, depth=1, **options)


def teacher(**options):
    ft.train(seeded_mlp(classes=2), ROWS, conditions={"label": LABELS}, **SHORT, **options)


def pairs(**options):
    request = {"shape": (1,), "pairs": 6, "conditions": {"label": [0, 1]}}
    return ft.make_pairs(ft.load(HERE / "teacher"), **request, **options)


def own_class(**options):
    return ft.distill(Affine(), sample_steps=2, shape=(1,), pairs=6, **SHORT, **options)


def arrays(**options):
    target = {"schedule": "vp-cosine", "prediction": "v", "uncond": {"label": 2}}
    data = {"x": ROWS, "label": LABELS}
    ft.train(seeded_mlp(classes=2), data, source=ROWS + 3, **target, **SHORT, **options)


def dataset(**options):
    ft.train(seeded_mlp(), TensorDataset(ROWS), loss=torch.dist, **SHORT, **options)


def reflowing(**options):
    request = {"shape": (1,), "pairs": 6, "conditions": {"label": [0, 1]}, "rounds": 2}
    ft.reflow(ft.load(HERE / "teacher"), **request, **SHORT, **options)


def distilling(**options):
    request = {"pairs": ft.Pairs.open(HERE / "pairs"), "student": seeded_mlp(classes=2)}
    ft.distill(ft.load(HERE / "teacher"), **request, **SHORT, **options)
