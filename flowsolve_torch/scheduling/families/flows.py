"""Rectified flows."""

from dataclasses import dataclass

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.checks import finite_numbers
from flowsolve.equations.flow import FlowODE
from flowsolve.plans.solver import Solver
from flowsolve.solvers.unipc import UniPC
from flowsolve_torch.models.clock import Clock, Dial
from flowsolve_torch.models.configs import read_shift, shift_for
from flowsolve_torch.scheduling.families.base import Family, Nodes, Request
from flowsolve_torch.scheduling.nodes import (
    flow_nodes,
    is_stock,
    karras_nodes,
    passed_nodes,
    respaced_flow_nodes,
)
from flowsolve_torch.scheduling.stepping import NoModel

_LEAST_SIGMA = 1e-3


class Flow(Family):
    def ode(self, request: Request | None = None) -> FlowODE:
        named = request and (shift_for(self.config, request.mu) or request.shift)
        shift = named or read_shift(self.config)
        return FlowODE(NoModel(), self.schedule, self.prediction, shift=shift)

    def passed_nodes(self, sigmas: Array, timesteps: Array) -> Nodes | None:
        falling = Clock(self.config["num_train_timesteps"], 0)  # even with invert_sigmas
        return passed_nodes(self.schedule, falling, sigmas, timesteps)

    def check(self, request: Request) -> None:
        if request.has_both and not request.steps <= len(request.timesteps) <= len(request.sigmas):
            raise ValueError("sigmas= and timesteps= must be of one length")

    def named_nodes(self, request: Request, solver: Solver) -> Nodes | None:
        if request.use_kerras_sigma:
            return karras_nodes(request.steps + 1, 0.01, 200)  # Cosmos makes one call more
        if request.timesteps is not None and request.sigmas is None:
            return request.passed
        as_published = isinstance(solver, UniPC) and solver.variant.startswith("bh")
        return flow_nodes(
            self.config, request.steps, request.passed, request.mu, request.shift, as_published
        )

    def respaced(self, request: Request, named: Nodes) -> Nodes:
        is_explicit = request.timesteps is not None or request.shift is not None
        if is_explicit or not self.is_negotiable(request) or request.steps == 1:
            return named
        return respaced_flow_nodes(self.config, named, request.passed is None, request.mu) or named

    def is_negotiable(self, request: Request) -> bool:
        return is_stock(request.passed) and not request.use_kerras_sigma

    def clock_for(self, request: Request, solver: Solver) -> Dial:
        if not request.has_both:
            return self.clock
        readings = [*finite_numbers("timesteps", request.timesteps), 0.0][: request.steps + 1]
        return _Listed(self.named_nodes(request, solver) or (), readings)

    def sigmas(self, times: Nodes) -> list[float]:
        if self.config.get("invert_sigmas"):
            return list(times)
        *calls, end = (1 - t for t in times)
        # Some pipelines divide by a call's sigma, which is 0 at a last stage.
        least = min([_LEAST_SIGMA, *filter(None, (*calls, end))])
        return [*(sigma or least for sigma in calls), end]


@dataclass(frozen=True)
class _Listed:
    """A clock that shows the pipeline's timesteps at the shifted nodes."""

    nodes: Nodes
    readings: Nodes

    @property
    def noise(self) -> float:
        return self.readings[0]

    @property
    def data(self) -> float:
        return self.readings[-1]

    def __call__(self, t: Array) -> Array:
        return np.interp(t, self.nodes, self.readings)

    def time_at(self, reading: float) -> float:
        return float(np.interp(reading, self.readings[::-1], self.nodes[::-1]))
