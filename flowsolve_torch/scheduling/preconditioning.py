"""A diffusers network without its pipeline, where its scheduler would scale its input."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flowsolve.equations.flow import FlowODE
from flowsolve.equations.schedules import Schedule
from flowsolve_torch.models import wrapping
from flowsolve_torch.models.configs import Config, Configured, config_of
from flowsolve_torch.models.dialects import takes_time_by_name, unwrapped
from flowsolve_torch.models.exploding import Denoiser
from flowsolve_torch.scheduling.families import family_of
from flowsolve_torch.scheduling.families.edm import EDM


def from_diffusers(
    net: nn.Module, scheduler: Configured | Config, *, mu: float | None = None, **options: Any
) -> FlowODE:
    """`wrap`, with the schedule and prediction of a diffusers scheduler or its config.

    The network receives the time that its pipeline would give it, unless `clock=` is passed. A
    flow's `shift` is the config's, or under `use_dynamic_shifting` the one for `mu`. An EDM model
    starts from unit noise like any other: its state is the latent over sqrt(1 + sigma^2).
    """
    family = family_of(config_of(scheduler))
    if not (isinstance(family, EDM) and family.scales_input and isinstance(net, nn.Module)):
        return wrapping.from_diffusers(net, scheduler, mu=mu, **options)
    if fixed := options.keys() & {"clock", "schedule", "prediction"}:
        raise ValueError(f"an EDM model's config decides its {min(fixed)}; leave that out")
    options.setdefault("project", family.project)
    circle = _Circle(family)
    schedule = Schedule(circle.alpha, circle.sigma, name=f"edm from {family.highest:g}")
    wrapped = wrapping.wrap(_Scaled(net, circle), schedule=schedule, prediction="data", **options)
    ode = Denoiser(wrapped.model, schedule, circle.data_weights, wrapped.shift)
    ode.project = wrapped.project
    return ode


@dataclass(frozen=True)
class _Circle:
    """alpha = cos(angle) and sigma = sin(angle), where EDM's sigma is the angle's tangent."""

    family: EDM

    def angle(self, t: Any) -> Any:
        return (1 - t) * math.atan(self.family.highest)

    def alpha(self, t: float) -> float:
        return math.cos(self.angle(t))

    def sigma(self, t: float) -> float:
        return math.sin(self.angle(t))

    def data_weights(self, alpha: float, sigma: float) -> tuple[float, float]:
        of_latent, of_output = self.family.data_weights(1.0, sigma / alpha)
        return of_latent / alpha, of_output


class _Scaled(nn.Module):
    """Gives the network its input and its time. The ODE reads the output, in float32."""

    def __init__(self, net: nn.Module, circle: _Circle) -> None:
        super().__init__()
        self.net, self._circle, self._names_time = net, circle, takes_time_by_name(unwrapped(net))

    def forward(self, x: Tensor, t: Tensor, /, **conditions: Any) -> Any:
        family, angle = self._circle.family, self._circle.angle(t)
        sigma = torch.tan(angle)
        scale = family.input_scale(sigma) / torch.cos(angle)
        scaled, time = (scale.view(-1, *[1] * (x.ndim - 1)) * x).to(x), family.reading_at(sigma)
        if self._names_time:
            return self.net(scaled, timestep=time, **conditions)
        return self.net(scaled, time, **conditions)
