"""Models that were distilled to jump. Their steps belong to the model, and not to a solver."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from flowsolve.checks import one_of, positive_number, whole_number
from flowsolve.equations.base import ODE
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.frames import DATA
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import SOLVERS, Eta, Solver
from flowsolve.plans.tape import OUTPUT, STATE, Row
from flowsolve_torch.models.clock import Clock
from flowsolve_torch.models.configs import Config
from flowsolve_torch.models.exploding import Denoiser
from flowsolve_torch.scheduling.families.angles import Arc
from flowsolve_torch.scheduling.families.base import Family, Nodes, Request
from flowsolve_torch.scheduling.families.flows import Flow
from flowsolve_torch.scheduling.stepping import NoModel


@dataclass(frozen=True)
class Jumps(PlannedSolver):
    """Each step from s to t is DDIM's to `landing(s, t)`, and then fresh noise back to t."""

    landing: Callable[[float, float], float]
    noise_scale: float = 1.0

    convergence_order = 1

    def plan(self, ode: ODE, times: Nodes) -> Plan:
        if times[0] > times[-1]:
            raise ValueError("a model that is distilled to jump cannot be inverted")
        rows = []
        for s, t in pairwise(times):
            scales = map(ode.schedule.scales, (s, self.landing(s, t), t))
            (alpha_s, sigma_s), (alpha_u, sigma_u), (alpha_t, sigma_t) = scales
            kept = sigma_u * alpha_t / alpha_u
            terms = (STATE, kept / sigma_s), (OUTPUT, alpha_t - alpha_s * kept / sigma_s)
            fresh = math.sqrt(sigma_t**2 - kept**2) if kept < sigma_t * (1 - 1e-9) else 0.0
            rows.append(Row(DATA, terms, noise=self.noise_scale * fresh))
        return self._assemble(ode, times, times[:-1], rows)


class Consistency(Family):
    """Each call predicts the data, which is noised afresh to the next level."""

    has_own_noise = True

    def solver(self, chosen: Solver | None, eta: Eta | None) -> Solver:
        if chosen not in (None, *(SOLVERS.resolve(name) for name in ("default", "euler", "ddim"))):
            other = ". To solve its ODE regardless, pass stochastic_sampling=False"
            raise ValueError(
                "this config's model is distilled for steps of its own; leave solver= out"
                + (other if self.config.get("stochastic_sampling") else "")
            )
        return self._jumps(eta)

    def _jumps(self, eta: Eta | None) -> Jumps:
        if self.config.get("eta"):
            raise ValueError("this config's model fixes the noise in its steps; leave eta= out")
        return Jumps(self._landing)

    def _landing(self, s: float, t: float) -> float:
        return 1.0


class LCM(Consistency):
    """Its timesteps are among those of its distillation."""

    has_whole_timesteps = True

    def named_nodes(self, request: Request, solver: Solver) -> Nodes:
        if request.passed is not None:
            return request.passed[request.steps - max(int(request.steps * request.strength), 1) :]
        original = request.original_inference_steps or self.config["original_inference_steps"]
        stride, count = self.config["num_train_timesteps"] // original, original * request.strength
        steps = whole_number("this distilled model's steps", request.steps, 1, int(count))
        skipped = np.linspace(0, int(count), steps, endpoint=False).astype(int)
        return [*map(self.clock.time_at, ((int(count) - skipped) * stride - 1).tolist()), 1.0]


class TCD(LCM):
    """A jump goes the share eta, which its paper calls gamma, of the way on to timestep 0."""

    def named_nodes(self, request: Request, solver: Solver) -> Nodes:
        *nodes, end = super().named_nodes(request, solver)
        return [*nodes, self.schedule.last_time if nodes[-1] < self.schedule.last_time else end]

    def _jumps(self, eta: Eta | None) -> Jumps:
        gamma = 0.3 if eta is None else eta
        if callable(gamma) or not 0 <= gamma <= 1:
            raise ValueError(f"TCD's eta must be a number between 0 and 1, not {eta!r}")
        return Jumps(partial(self._overshoot, gamma))

    def _overshoot(self, gamma: float, s: float, t: float) -> float:
        reading = math.floor((1 - gamma) * float(self.clock(np.array(t))) + 1e-6)
        return max(t, self.clock.time_at(reading))


class TrigFlow(Consistency):
    """Sana Sprint: data = cos(angle) x - sin(angle) output, with noise as wide as the data."""

    lists_end = True

    def __init__(self, config: Config) -> None:
        self.config, self.clock = config, Clock(math.pi / 2, 0)
        self.prediction = one_of("prediction_type", config.get("prediction_type"), ["trigflow"])
        self._arc = Arc(positive_number("sigma_data", config.get("sigma_data")))
        self.schedule = self._arc.schedule()

    def ode(self, request: Request | None = None) -> FlowODE:
        return Denoiser(NoModel(), self.schedule, self._data_weights, None)

    def _data_weights(self, alpha: float, sigma: float) -> tuple[float, float]:
        return alpha, -sigma / self._arc.noise_std

    def named_nodes(self, request: Request, solver: Solver) -> Nodes:
        if request.passed is not None:
            return request.passed
        start = max(0.0, self.clock.time_at(request.max_timesteps or self.clock.noise))
        if request.steps == 2 and request.intermediate_timesteps:
            return [start, self.clock.time_at(request.intermediate_timesteps), 1.0]
        return [*np.linspace(start, 1, request.steps + 1)]


class RenoisedFlow(Consistency, Flow):
    """`stochastic_sampling`, and a flow's latent consistency model."""


class FlowMap(RenoisedFlow):
    """The model also receives the step's end, and predicts the mean velocity over it."""

    def _landing(self, s: float, t: float) -> float:
        return t


class AncestralFlow(RenoisedFlow):
    """LTX-Video's port of ComfyUI's sampler, whose eta is the share of a second, equal step."""

    def _jumps(self, eta: Eta | None) -> Jumps:
        if callable(eta := self.config.get("eta", 1.0)) or not 0 <= eta <= 1:
            raise ValueError(f"this config's eta must be a number between 0 and 1, not {eta!r}")
        return Jumps(partial(self._overshoot, eta), self.config.get("s_noise", 1.0))

    def _overshoot(self, eta: float, s: float, t: float) -> float:
        return 1 - (1 - t) * (1 + eta * ((1 - t) / (1 - s) - 1))

    def named_nodes(self, request: Request, solver: Solver) -> Nodes | None:
        return request.passed or super().named_nodes(request, solver)
