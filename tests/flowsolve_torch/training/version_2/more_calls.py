"""More calls that flowsolve 0.2.0 made, whose defaults have changed since.

"wide" ran to the end. "wide_unfinished" was stopped after the third of its four steps, and "images"
has no checkpoint. more_expected.safetensors holds `probe` of each network that was left to run.
"""

import torch

import flowsolve_torch as ft

WIDE = 3 * torch.randn(200, 1, generator=torch.Generator().manual_seed(0))
IMAGES = torch.linspace(-1, 1, 96).reshape(6, 1, 4, 4)
SHORT = {"steps": 4, "batch_size": 4, "checkpoint_every": 2}


def probe(net):
    x = IMAGES if isinstance(net, ft.UNet) else WIDE[:6]
    return net(x, torch.linspace(0.1, 0.9, 6)).detach().contiguous()


def wide(**options):
    torch.manual_seed(0)
    ft.train(ft.MLP(1, width=8, depth=1), WIDE, steps=600, **options)


def wide_unfinished(**options):
    torch.manual_seed(0)
    ft.train(ft.MLP(1, width=2, depth=1), WIDE, **SHORT, **options)


def images(**options):
    torch.manual_seed(0)
    ft.train(ft.UNet(1, width=4), IMAGES, **SHORT, **options)
