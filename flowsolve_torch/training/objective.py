"""The flow-matching loss of one batch."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from flowsolve.checks import one_of
from flowsolve.equations.schedules import Schedule
from flowsolve_torch.models.blanks import describe_uncond
from flowsolve_torch.networks import Network, built_in
from flowsolve_torch.training.conditioning import Mask, dropped
from flowsolve_torch.training.couplings import transported
from flowsolve_torch.training.fingerprints import digest, sketch
from flowsolve_torch.training.inputs import Conditions, parameters_of
from flowsolve_torch.training.losses import Loss, Times, resolve_loss, resolve_times
from flowsolve_torch.training.runs import Identity
from flowsolve_torch.training.targets import Target

UNCOND_SHARE = 0.1


@dataclass(frozen=True)
class Objective:
    """The options that `flow_loss` documents."""

    times: str | Times | Tensor
    loss: str | Loss
    target: Target = field(default_factory=lambda: Target(None))
    mask: Mask = field(default_factory=Mask)
    coupling: str = "independent"
    uncond: Conditions | None = None
    uncond_share: float = UNCOND_SHARE

    def __post_init__(self) -> None:
        one_of("coupling", self.coupling, ("independent", "ot", "given"))
        if not hasattr(self.uncond or {}, "keys"):
            raise TypeError('uncond must name the network\'s arguments, as in {"label": 10}')
        if not 0 < self.uncond_share < 1:
            raise ValueError(f"uncond_share must lie between 0 and 1, not {self.uncond_share}")

    def identity(self) -> Identity:
        """Of the options that `train` alone has."""
        record = self.target.record()
        scales = torch.tensor(self.target.flow.schedule.fingerprint)
        uncond = digest([], json.dumps(describe_uncond(self.uncond))) if self.uncond else None
        return Identity(
            {
                "schedule": sketch(scales) if record else None,
                "prediction": record.get("prediction"),
                "coupling": None if self.coupling == "independent" else self.coupling,
                "uncond": uncond,
                "uncond_share": self.uncond_share if self.uncond else None,
            }
        )

    def __call__(
        self, net: Callable[..., object], data: Tensor, noise: Tensor | None, conditions: Conditions
    ) -> Tensor:
        if noise is None and self.coupling == "given":
            raise ValueError('coupling="given" needs the noise that goes with each sample')
        noise = torch.randn_like(data) if noise is None else noise
        t = self._times(len(data))
        if noise.shape != data.shape or t.shape != data.shape[:1]:
            raise ValueError(
                f"data of the shape {tuple(data.shape)} needs noise of that shape and one t a "
                f"sample, not the shapes {tuple(noise.shape)} and {tuple(t.shape)}"
            )
        t = t.to(data.device, torch.promote_types(data.dtype, torch.float32))
        if (real := self.mask.real_entries(data, conditions)) is not None:
            data = data.where(real, 0)
        if self.coupling == "ot":
            noise = transported(noise, data, conditions)
        conditions = self.mask.for_network(conditions)
        if self.uncond:
            conditions = dropped(conditions, self.uncond, self.uncond_share, len(data))
        x, t, target = self.target.mix(data, noise, t)
        with _leaving_labels(net) if self.uncond else nullcontext():
            output = output_of(net(x, t, **conditions), x)
        output, target = self.target.balanced(output, target, t)
        if real is None:
            return self._measure(output, target, x, t)
        loss = self._measure(output.where(real, 0), target.where(real, 0), x, t)
        return loss * (real.numel() / real.sum().clamp(min=1))

    def _times(self, count: int) -> Tensor:
        times = self.times
        t = times if isinstance(times, Tensor) else torch.as_tensor(resolve_times(times)(count))
        if not isinstance(times, str) and t.is_cpu and ((t < 0) | (t > 1)).any():
            raise ValueError(
                f"times= gave t from {t.min():g} to {t.max():g}; it must run from 0 (noise) to 1"
            )
        return t

    def _measure(self, output: Tensor, target: Tensor, x: Tensor, t: Tensor) -> Tensor:
        measure = resolve_loss(self.loss)
        extras = {"x": x, "t": t} if self._wants_state else {}
        return measure(output, target, **extras).mean()

    @cached_property
    def _wants_state(self) -> bool:
        return {"x", "t"} <= set(list(parameters_of(resolve_loss(self.loss)))[2:])


def flow_loss(
    net: Callable[..., object],
    data: Tensor,
    noise: Tensor | None = None,
    *,
    times: str | Times | Tensor = "uniform",
    loss: str | Loss = "mse",
    conditions: Conditions | None = None,
    schedule: str | Schedule | None = None,
    prediction: str | None = None,
    coupling: str = "independent",
    uncond: Conditions | None = None,
    uncond_share: float = UNCOND_SHARE,
    mask: str | Tensor | None = None,
) -> Tensor:
    """loss(net(x, t, **conditions), target) at x = alpha data + sigma noise, for one batch.

    Args:
        noise: the partner of each sample; by default fresh Gaussian noise.
        times: "uniform", "logit-normal", "u-shaped", "early", a function of the count, or a
            tensor with one t a sample.
        loss: "mse", "pseudo-huber", "keep-spread", or a function of (output, target). If that
            has further parameters named `x` and `t`, it is passed those too.
        schedule, prediction: as in `wrap`. By default those that the network remembers, or else
            the rectified flow's velocity, data - noise.
        coupling: "ot" pairs noise and data by optimal transport, among samples with equal
            conditions.
        uncond: as in `wrap`. It replaces the conditions of a share `uncond_share` of the samples.
        mask: true where the data is real and false in padding, over the data's first axes; or the
            name of the condition that says so. The network gets it if it has such an argument.
    """
    masking, conditions = Mask.of(mask, net, conditions)
    check_labelled(net, masking.for_network(conditions or {}))
    target = Target(net, schedule, prediction)
    if (schedule or prediction) and built_in(net) is not None and not target.is_kept_by(net):
        raise ValueError(
            "an MLP or UNet gives the output that it remembers, at first a rectified flow's "
            "velocity; set another with train(net, data, schedule=, prediction=, steps=1)"
        )
    objective = Objective(times, loss, target, masking, coupling, uncond, uncond_share)
    return objective(net, data, noise, conditions or {})


@contextmanager
def _leaving_labels(net: object) -> Iterator[None]:
    """Stop flowsolve's own networks from dropping labels, where `uncond` does it for them."""
    modules = net.modules() if isinstance(net, nn.Module) else ()
    dropping = [each for each in modules if isinstance(each, Network) and each.training]
    for each in dropping:
        each.training = False
    try:
        yield
    finally:
        for each in dropping:
            each.training = True


def check_labelled(net: object, conditions: Conditions) -> None:
    modules = net.modules() if isinstance(net, nn.Module) and not conditions else ()
    if labelled := [m for m in modules if isinstance(m, Network) and m.classes and m.training]:
        name = type(labelled[0]).__name__
        raise ValueError(
            f"this {name} has classes but would be trained without labels, and learn "
            'no class; pass conditions={"label": labels}, or build it without classes='
        )


def output_of(returned: object, x: Tensor) -> Tensor:
    output = getattr(returned, "sample", returned)  # diffusers' models return a record
    if not isinstance(output, Tensor) or output.shape != x.shape:
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(f"the network must return x's shape {tuple(x.shape)}, not {found}")
    return output
