"""An adversarial loss for a one-step student of images.

Regression on pairs blurs the samples on which a student cannot follow its teacher, and it can never
do better than that teacher. So a small critic D learns to tell the student's images from real ones,
and the student learns to fool it. Both losses compare one real and one generated image at a time:

    critic:  softplus(D(generated) - D(real))
    student: softplus(D(real) - D(generated)),  added to its loss on the pairs

This is the loss of Jolicoeur-Martineau, "The relativistic discriminator: a key element missing from
standard GAN" (arXiv:1807.00734).
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsolve_torch.training.inputs import Rows, checked_rows, to_tensor
from flowsolve_torch.training.optimizers import restore_state, split_state
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.randomness import CPU, derive_seed, seeded

# These three were chosen on MNIST, for images in [-1, 1].
_WEIGHT = 0.5  # of the student's adversarial loss, beside its loss on the pairs
_INPUT_NOISE = 0.3  # hides faint grain from the critic, which would win by that and teach no shapes
_LEARNING_RATE = 1e-3

_BETAS = (0.5, 0.99)  # little momentum, as the critic's target moves
_WIDTHS = (16, 32, 64)  # of the critic's layers, each of which halves the resolution
_LEAK = 0.2
_CHECKED_IMAGES = 256
_LARGEST_VALUE = 32  # far above any in scaled images, and below those of raw pixels


class Critic:
    """Judges a student's images, and takes one step of its own on each batch that it sees."""

    def __init__(self, real: Rows, seed: int) -> None:
        self.real = checked_rows("real", real)
        if self.real.ndim != 4:
            raise ValueError(
                "real= must hold images, in the shape (count, channels, height, width), not "
                f"{tuple(self.real.shape)}"
            )
        if to_tensor(self.real[:_CHECKED_IMAGES]).float().abs().max() > _LARGEST_VALUE:
            raise ValueError("real= must be scaled like the samples, as in images / 127.5 - 1")

        with seeded(derive_seed(seed, "critic")), CPU:
            self.net = _build_network(*self.real.shape[1:])
        self.optimizer = self._build_optimizer()

    def _build_optimizer(self) -> torch.optim.AdamW:
        return torch.optim.AdamW(self.net.parameters(), _LEARNING_RATE, _BETAS, fused=True)

    def check_shape(self, shape: Sequence[int]) -> None:
        """Raise unless the real images have this shape, which is that of the student's."""
        if tuple(self.real.shape[1:]) != tuple(shape):
            raise ValueError(
                f"real= holds images of the shape {tuple(self.real.shape[1:])}, but the student's "
                f"have {tuple(shape)}"
            )

    def start(self, like: Tensor) -> None:
        """Move to the device and the dtype of a weight of the student."""
        self.net.to(like)
        self.optimizer = self._build_optimizer()

    def __call__(self, generated: Tensor) -> Tensor:
        """Train the critic on these images, and return the student's loss for them."""
        rows = torch.randint(len(self.real), (len(generated),), device=CPU).numpy()
        real = to_tensor(self.real[rows]).to(generated)
        real = real + _INPUT_NOISE * torch.randn_like(real)
        generated = generated + _INPUT_NOISE * torch.randn_like(generated)

        real_score, generated_score = self.net(torch.cat([real, generated.detach()])).chunk(2)
        self._step(functional.softplus(generated_score - real_score).mean())

        self.net.requires_grad_(False)
        loss = functional.softplus(real_score.detach() - self.net(generated)).mean()
        self.net.requires_grad_(True)
        return _WEIGHT * loss

    def _step(self, loss: Tensor) -> None:
        weights = list(self.net.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
            # A fused optimizer pairs a gradient with its weight in memory order.
            weight.grad = processes().average(torch.empty_like(weight).copy_(gradient))
        self.optimizer.step()

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors and the optimizer's layout, for a checkpoint."""
        tensors, layout = split_state(self.optimizer)
        return tensors | self.net.state_dict(), layout

    def load_state(self, tensors: Mapping[str, Tensor], layout: Mapping[str, Any]) -> None:
        """Go back to what `state` returned."""
        self.net.load_state_dict({name: tensors[name] for name in self.net.state_dict()})
        restore_state(self.optimizer, tensors, layout)


def _build_network(channels: int, height: int, width: int) -> nn.Module:
    """Return strided convolutions and a linear layer, which give one score for each image."""
    layers: list[nn.Module] = []
    for features in _WIDTHS:
        if min(height, width) > 1:
            layers += [nn.Conv2d(channels, features, 4, stride=2, padding=1), nn.LeakyReLU(_LEAK)]
            channels = features
            height //= 2
            width //= 2

    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, 1))
    net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return net
