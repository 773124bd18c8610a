"""A small U-Net for images, sized to train on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsolve.checks import whole_number
from flowsolve_torch.models.built_in import TIME_FEATURES, Network

_CONTEXT_FEATURES = 64  # the size of the joint embedding of the time and the label
_NORM_GROUPS = 4


class UNet(Network):
    """A U-Net that predicts a flow's velocity for images, called as `net(x, t, label=None)`.

    It takes batches of the shape (batch, channels, height, width), of any height and width, and
    is sized for about 32 x 32 pixels. Its three levels work on patches of 2, 4 and 8 pixels a
    side. `train` stores the schedule and the prediction type in its `state_dict`, and `load`
    rebuilds it from a run's folder.

    If the first batch of training is far from unit scale, the network stores the mean and the
    standard deviation of each channel. It then standardises its input, and scales its output back.

    Args:
        channels: The number of channels in an image.
        width: The number of features at the finest level, a multiple of 4. The other two levels
            have two and three times as many.
        classes: The number of class labels, which are counted from 0. The label `classes`, or no
            label, is unconditional. With 0 classes the network takes no label.
        label_dropout: The fraction of labels that training replaces by the unconditional label,
            for classifier-free guidance. The data may hold that label only if this is 0.

    Raises:
        TypeError: If a size is not an integer.
        ValueError: If a size is out of range, `width` is not a multiple of 4, or `label_dropout`
            is not in [0, 1).

    Example:
        >>> import torch
        >>> import flowsolve_torch as ft
        >>> net = ft.UNet(channels=3, width=8)
        >>> net(torch.randn(2, 3, 9, 12), torch.tensor([0.1, 0.7])).shape
        torch.Size([2, 3, 9, 12])
    """

    def __init__(
        self, channels: int, width: int = 24, classes: int = 0, label_dropout: float = 0.1
    ) -> None:
        super().__init__(classes, label_dropout, embedding_size=_CONTEXT_FEATURES)
        self.channels = whole_number("channels", channels)
        self.width = whole_number("width", width)
        if width % _NORM_GROUPS:
            raise ValueError(f"width must be a multiple of {_NORM_GROUPS}, not {width}")

        self.time = nn.Sequential(
            nn.Linear(TIME_FEATURES, _CONTEXT_FEATURES),
            nn.SiLU(),
            nn.Linear(_CONTEXT_FEATURES, _CONTEXT_FEATURES),
        )
        self.labels = nn.Embedding(classes + 1, _CONTEXT_FEATURES) if classes else None

        fine = width
        middle = 2 * width
        coarse = 3 * width
        self.stem = nn.Conv2d(channels, fine, 4, stride=2, padding=1)
        self.encoder = nn.ModuleList([_Block(fine), _Block(middle)])
        self.down = nn.ModuleList(
            [nn.Conv2d(fine, middle, 2, stride=2), nn.Conv2d(middle, coarse, 2, stride=2)]
        )
        self.bottom = nn.ModuleList([_Block(coarse), _Block(coarse)])

        # Upsampling turns each 4 channels into a patch of 2 x 2 pixels.
        self.up = nn.ModuleList([nn.Conv2d(coarse, 4 * middle, 1), nn.Conv2d(middle, 4 * fine, 1)])
        self.decoder = nn.ModuleList([_Block(middle), _Block(fine)])
        self.head = nn.Conv2d(fine, 4 * 2 * channels, 1)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _check_and_reshape(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] != self.channels:
            raise ValueError(
                f"UNet(channels={self.channels}) needs images of the shape (batch, "
                f"{self.channels}, height, width), not {tuple(x.shape)}"
            )
        return x

    def _layers(self, x: Tensor, time_embedding: Tensor, embedding: Tensor | None) -> Tensor:
        context = self.time(time_embedding)
        context = functional.silu(context if embedding is None else context + embedding)

        hidden = self.stem(_pad_to_even(x))
        hidden = hidden.contiguous(memory_format=torch.channels_last)  # faster on a CPU

        skips = []
        for block, down in zip(self.encoder, self.down, strict=True):
            hidden = block(hidden, context)
            skips.append(hidden)
            hidden = down(_pad_to_even(hidden))

        for block in self.bottom:
            hidden = block(hidden, context)

        for up, block in zip(self.up, self.decoder, strict=True):
            skip = skips.pop()
            hidden = block(skip + _upsample(up(hidden), like=skip), context)
        return _upsample(self.head(hidden), like=x)


def _pad_to_even(images: Tensor) -> Tensor:
    """Pad the right and bottom edges with zeros, so that the height and width are even."""
    height, width = images.shape[2:]
    return functional.pad(images, (0, width % 2, 0, height % 2))


def _upsample(patches: Tensor, like: Tensor) -> Tensor:
    """Double the resolution by a pixel shuffle, and crop to the height and width of `like`."""
    height, width = like.shape[2:]
    return functional.pixel_shuffle(patches, 2)[..., :height, :width]


class _Block(nn.Module):
    """A residual block whose features are scaled and shifted by a function of the context.

    That function also sees the mean features of the whole image. Distant pixels can therefore
    agree on one layout, although the network has no attention.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(_NORM_GROUPS, width)
        self.first = nn.Conv2d(width, width, 3, padding=1)
        self.second = nn.Conv2d(width, width, 3, padding=1)
        self.modulation = nn.Linear(_CONTEXT_FEATURES + width, 2 * width)

    def forward(self, hidden: Tensor, context: Tensor) -> Tensor:
        features = self.first(functional.silu(self.norm(hidden)))

        summary = torch.cat([context, features.mean(dim=(2, 3))], dim=1)
        scale, shift = self.modulation(summary)[..., None, None].chunk(2, dim=1)
        features = torch.addcmul(shift, features, 1 + scale)

        update: Tensor = self.second(functional.silu(features))
        return hidden + update
