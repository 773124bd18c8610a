"""The calls that wrote the folders of these names with flowsolve 0.1.0, and must resume them.

Each was stopped after its third step, of four. "teacher" and "sourced" ran to the end.
"""

from pathlib import Path

import torch
from torch.utils.data import TensorDataset

import flowsolve_torch as ft

HERE = Path(__file__).parent
ROWS = torch.linspace(-1, 1, 6)[:, None]
LABELS = torch.arange(6) % 2
SHORT = {"steps": 4, "batch_size": 4, "checkpoint_every": 2}


def mlp(**options):
    return ft.MLP(1, width=2, depth=1, **options)


def teacher(**options):
    ft.train(mlp(classes=2), ROWS, conditions={"label": LABELS}, **SHORT, **options)


def sourced(**options):
    ft.train(mlp(), ROWS, source=ROWS + 3, **SHORT, **options)


def dataset(**options):
    ft.train(mlp(), TensorDataset(ROWS), source=ROWS + 3, loss=torch.dist, **SHORT, **options)


def reflowing(**options):
    request = {"shape": (1,), "pairs": 6, "conditions": {"label": [0, 1]}, "rounds": 2}
    ft.reflow(ft.load(HERE / "teacher"), **request, **SHORT, **options)


def distilling(**options):
    ft.distill(ft.load(HERE / "sourced"), source=ROWS + 3, pairs=6, **SHORT, **options)
