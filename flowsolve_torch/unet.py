"""A small U-Net for images, made to train on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsolve.checks import whole_number
from flowsolve_torch.networks import CLOCK_FEATURES, Network

_CONTEXT, _GROUPS = 64, 4


class UNet(Network):
    """A velocity for images of the shape (channels, height, width). See `Network` for the labels.

    It works on patches of 2, 4 and 8 pixels a side, with `width`, 2 `width` and 3 `width` features.
    Its output has the form of `MLP`'s, gate (aim - x) / (1 - t).
    """

    def __init__(
        self, channels: int, width: int = 24, classes: int = 0, label_dropout: float = 0.1
    ) -> None:
        super().__init__(classes, label_dropout)
        self.channels, self.width = whole_number("channels", channels), whole_number("width", width)
        if width % _GROUPS:
            raise ValueError(f"width must be a multiple of {_GROUPS}, not {width}")
        fine, middle, coarse = width, 2 * width, 3 * width
        self.time = nn.Sequential(
            nn.Linear(CLOCK_FEATURES, _CONTEXT), nn.SiLU(), nn.Linear(_CONTEXT, _CONTEXT)
        )
        self.labels = nn.Embedding(classes + 1, _CONTEXT) if classes else None
        self.stem = nn.Conv2d(channels, fine, 4, stride=2, padding=1)
        self.encoder = nn.ModuleList([_Block(fine), _Block(middle)])
        self.down = nn.ModuleList([nn.Conv2d(fine, middle, 2, 2), nn.Conv2d(middle, coarse, 2, 2)])
        self.bottom = nn.ModuleList([_Block(coarse), _Block(coarse)])
        self.up = nn.ModuleList([nn.Conv2d(coarse, 4 * middle, 1), nn.Conv2d(middle, 4 * fine, 1)])
        self.decoder = nn.ModuleList([_Block(middle), _Block(fine)])
        self.head = nn.Conv2d(fine, 8 * channels, 1)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _velocity(self, x: Tensor, t: Tensor | float, label: Tensor | int | None) -> Tensor:
        if x.ndim != 4 or x.shape[1] != self.channels:
            raise ValueError(
                f"UNet(channels={self.channels}) needs images of the shape (batch, "
                f"{self.channels}, height, width), not {tuple(x.shape)}"
            )
        _, gain, clock = self._clock(t, x.shape[0])
        context = functional.silu(self._with_label(self.time(clock), label))
        hidden, skipped = self.stem(functional.pad(x, (0, x.shape[3] % 2, 0, x.shape[2] % 2))), []
        hidden = hidden.contiguous(memory_format=torch.channels_last)  # faster on a CPU
        for block, down in zip(self.encoder, self.down, strict=True):
            skipped.append(hidden := block(hidden, context))
            hidden = down(functional.pad(hidden, (0, hidden.shape[3] % 2, 0, hidden.shape[2] % 2)))
        for block in self.bottom:
            hidden = block(hidden, context)
        for up, block in zip(self.up, self.decoder, strict=True):
            skip = skipped.pop()
            hidden = block(skip + _enlarged(up(hidden), skip), context)
        aim, gate = _enlarged(self.head(hidden), x).chunk(2, dim=1)
        velocity: Tensor = (aim - x) * gate.sigmoid() * (2 * gain[..., None, None])
        return velocity


def _enlarged(patches: Tensor, like: Tensor) -> Tensor:
    return functional.pixel_shuffle(patches, 2)[..., : like.shape[2], : like.shape[3]]


class _Block(nn.Module):
    """The image's mean features modulate each pixel, so that the layout is decided as a whole."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(_GROUPS, width)
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.modulation = nn.Linear(_CONTEXT + width, 2 * width)

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        update = self.first(functional.silu(self.norm(hidden)))
        summary = torch.cat([context, update.mean(dim=(2, 3))], dim=1)
        gain, bias = self.modulation(summary)[..., None, None].chunk(2, dim=1)
        change: Tensor = self.second(functional.silu(torch.addcmul(bias, update, 1 + gain)))
        return hidden + change
