"""Models whose latents are data + sigma noise, with EDM's preconditioning or one like it."""

import math
from dataclasses import dataclass, replace

import numpy as np
from array_api_compat import array_namespace

from flowsolve.arrays.aliases import Array
from flowsolve.checks import finite_numbers, one_of, positive_number
from flowsolve.equations.base import ODE
from flowsolve.equations.flow import FlowODE
from flowsolve.plans.layout import Layout
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import Solver
from flowsolve_torch.models.configs import Config
from flowsolve_torch.models.exploding import VE, Denoiser, SigmaClock
from flowsolve_torch.scheduling.families.base import Family, Nodes, Request
from flowsolve_torch.scheduling.nodes import design_scale
from flowsolve_torch.scheduling.stepping import WAIT, NoModel, RewindableRun


class EDM(Family):
    """data = c_skip x + c_out F(c_in x, log(sigma) / 4), as in Playground."""

    scales_input = True

    def __init__(self, config: Config) -> None:
        self.config, self.prediction = config, "preconditioned"
        self.lowest, self.highest = (positive_number(*each) for each in self._range().items())
        self.data_std = positive_number("sigma_data", config.get("sigma_data", 1.0))
        self.schedule = VE(self.highest)
        self.clock = SigmaClock(self.highest, self.reading_at, self._sigma_at)
        self.init_noise_sigma = self._start()

    def _range(self) -> dict[str, object]:
        return {key: self.config.get(key) for key in ("sigma_min", "sigma_max")}

    def _start(self) -> float:
        return math.hypot(self.highest, 1)

    def reading_at(self, sigma: Array) -> Array:
        return array_namespace(sigma).log(sigma) / 4

    def _sigma_at(self, reading: float) -> float:
        return math.exp(4 * reading)

    def data_weights(self, alpha: float, sigma: float) -> tuple[float, float]:
        signs = {"epsilon": 1, "v_prediction": -1}
        sign = signs[one_of("prediction_type", self.config.get("prediction_type"), signs)]
        share = self.data_std * self.input_scale(sigma)
        return share**2, sign * sigma * share

    def input_scale(self, sigma: Array) -> Array:
        return (sigma**2 + self.data_std**2) ** -0.5

    def ode(self, request: Request | None = None) -> FlowODE:
        return Denoiser(NoModel(), self.schedule, self.data_weights, design_scale(self.schedule))

    def on_stock_nodes(self, solver: Solver) -> Solver:
        stops_early = self.config.get("final_sigmas_type") == "sigma_min"
        return _StopsEarly(solver) if stops_early else solver

    def passed_nodes(self, sigmas: Array, timesteps: Array) -> Nodes | None:
        """Rising `sigmas` are fractions of the way along the config's grid."""
        ramp = () if sigmas is None else finite_numbers("sigmas", sigmas)
        if ramp[:1] == (0,) and ramp[-1] <= 1:
            return self._along(np.array(ramp))
        return super().passed_nodes(sigmas, timesteps)

    def named_nodes(self, request: Request, solver: Solver) -> Nodes:
        return request.passed or self.stock_nodes(request.steps)

    def is_negotiable(self, request: Request) -> bool:
        stock = self.stock_nodes(request.steps)
        return request.passed is None or np.allclose(request.passed, stock, rtol=0, atol=1e-6)

    def stock_nodes(self, steps: int) -> Nodes:
        return self._along(np.linspace(0, 1, steps))

    def _along(self, ramp: Array) -> Nodes:
        ratio, config = self.lowest / self.highest, self.config
        if config.get("sigma_schedule") == "exponential" or config.get("use_exponential_sigmas"):
            return [*(1 - ratio**ramp), 1.0]
        rho = config.get("rho", 7.0)
        return [*(1 - (1 + ramp * (ratio ** (1 / rho) - 1)) ** rho), 1.0]


class EDMEuler(EDM):
    """Cosmos takes a step to learn the predicted data, takes it back, and guides that data."""

    run = RewindableRun


class CosineEDM(EDM):
    """Stable Audio's time is the angle whose tangent is sigma, in right angles."""

    def reading_at(self, sigma: Array) -> Array:
        return array_namespace(sigma).atan(sigma) * 2 / math.pi

    def _sigma_at(self, reading: float) -> float:
        return math.tan(reading * math.pi / 2)


class ContinuousEuler(EDM):
    """Stable Video Diffusion. Where the config gives no range of sigmas, its betas do."""

    def _range(self) -> dict[str, object]:
        table = Family(self.config)
        ends = table.sigmas([table.schedule.last_time, 0.0])
        given = super()._range()
        return {key: given[key] or end for key, end in zip(given, ends, strict=True)}

    def _start(self) -> float:
        is_leading = self.config.get("timestep_spacing") == "leading"
        return super()._start() if is_leading else self.highest

    def stock_nodes(self, steps: int) -> Nodes:
        if self.config.get("use_karras_sigmas") or self.config.get("use_exponential_sigmas"):
            return super().stock_nodes(steps)
        table = Family(self.config)
        sigmas = np.array(table.sigmas(table.stock_nodes(steps)))
        return [*(1 - sigmas / max(sigmas[0], self.highest))]


class Upscaler(ContinuousEuler):
    """The latent upscaler's pipeline works out the data itself, from `sigmas`."""

    def data_weights(self, alpha: float, sigma: float) -> tuple[float, float]:
        return (1.0, -sigma) if self.config.get("prediction_type") == "epsilon" else (0.0, 1.0)


class Cosmos2(EDM):
    """Its pipelines do the preconditioning, and hand a flow scheduler the predicted noise."""

    scales_input = False

    def reading_at(self, sigma: Array) -> Array:
        return self.config["num_train_timesteps"] * sigma

    def _sigma_at(self, reading: float) -> float:
        return float(reading / self.config["num_train_timesteps"])

    def data_weights(self, alpha: float, sigma: float) -> tuple[float, float]:
        return 1.0, -sigma


@dataclass(frozen=True)
class _StopsEarly(PlannedSolver):
    """`final_sigmas_type="sigma_min"`: the last step has its calls, but goes nowhere."""

    method: Solver

    def plan(self, ode: ODE, times: Nodes) -> Plan:
        plan = self.method.plan_for(ode, Layout(times=times))
        stages = plan.calls // plan.steps
        return replace(plan, rows=plan.rows[:-stages] + (WAIT,) * stages)
