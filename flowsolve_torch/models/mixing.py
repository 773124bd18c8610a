"""How guidance makes one prediction of the conditional and the unconditional one."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from flowsolve.arrays.aliases import Time
from flowsolve.checks import finite_numbers

Scale = float | Sequence[float] | Tensor
Strength = Scale | Callable[[float], Scale]
Rule = Callable[[Tensor, Tensor, float | Tensor, Tensor, float], Tensor]
"""(cond, uncond, w, x, t) to the guided prediction. A w for each sample broadcasts against them."""


class Mixing:
    def __init__(self, weight: Strength = 1.0, rescale: float = 0.0, rule: Rule | None = None):
        self.weight = weight if callable(weight) else _checked(weight)
        (self.rescale,), self.rule = finite_numbers("rescale", [rescale]), rule
        if not 0 <= self.rescale <= 1:
            raise ValueError(f"rescale must lie between 0 and 1, not {rescale}")
        if rule is not None and not callable(rule):
            raise TypeError(f"rule must be a function of (cond, uncond, w, x, t), not {rule!r}")
        self.can_guide = not _is_one(self.weight)

    def at(self, t: Time) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        """A function of (cond, uncond, x); None where the conditional prediction is the result."""
        if not self.can_guide:
            return None
        weight = _checked(self.weight(float(t))) if callable(self.weight) else self.weight
        return None if _is_one(weight) else partial(self._mix, weight, t)

    def extremes(self) -> tuple[float, float]:
        """The least and the greatest w, over samples and time."""
        times = [i / 8 for i in range(9)]
        weights = map(self.weight, times) if callable(self.weight) else [self.weight]
        scales = [w for each in weights for w in torch.as_tensor(each).flatten().tolist()]
        return min(scales), max(scales)

    def for_samples(self, index: slice, samples: int) -> "Mixing":
        def part(weight: Scale) -> Scale:
            checked = _checked(weight)
            is_each = isinstance(checked, Tensor) and checked.numel() == samples
            return torch.as_tensor(checked)[index] if is_each else checked

        whole = self.weight
        weight = (lambda t: part(whole(t))) if callable(whole) else part(whole)
        return Mixing(weight, self.rescale, self.rule)

    def _mix(
        self, weight: float | Tensor, t: Time, cond: Tensor, uncond: Tensor, x: Tensor
    ) -> Tensor:
        if isinstance(weight, Tensor):
            if weight.numel() != 1 and weight.numel() != cond.shape[0]:
                raise ValueError(
                    f"guidance has {len(weight)} weights for {len(cond)} samples; give one a sample"
                )
            weight = weight.to(cond).reshape(-1, *[1] * (cond.ndim - 1))
        if self.rule is None:
            guided = uncond.lerp(cond, weight)
        else:
            guided = self.rule(cond, uncond, weight, x, float(t))
        if not self.rescale:
            return guided
        wanted, found = _spread(cond), _spread(guided)
        ratio = torch.where(found > 0, wanted / found, 1.0)
        return guided * (1 + self.rescale * (ratio - 1))


def _checked(weight: Scale) -> float | Tensor:
    """A tensor stays where it is, and may get a gradient."""
    if isinstance(weight, Tensor) and weight.ndim <= 1:
        return weight
    if type(weight) is float and abs(weight) < math.inf:  # as a compiler can trace it
        return weight
    if isinstance(weight, Sequence) or getattr(weight, "ndim", 0) > 0:
        return torch.tensor(finite_numbers("guidance", weight), dtype=torch.float64)
    return finite_numbers("guidance", [weight])[0]


def _is_one(weight: object) -> bool:
    return type(weight) is float and weight == 1


def _spread(prediction: Tensor) -> Tensor:
    """Each sample's standard deviation."""
    spread = prediction.reshape(prediction.shape[0], -1).std(1, correction=0)
    return spread.reshape(-1, *[1] * (prediction.ndim - 1))
