"""What a stock scheduler assumes of a VP model. Other families override what differs."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

from flowsolve.arrays.aliases import Array
from flowsolve.equations.flow import FlowODE, Projection
from flowsolve.equations.schedules import Schedule
from flowsolve.plans.solver import Eta, Solver, choose_solver
from flowsolve_torch.models.clock import Clock, Dial, falls
from flowsolve_torch.models.configs import Config, has_variance, read_config
from flowsolve_torch.models.outputs import OutputFormat
from flowsolve_torch.models.thresholding import projection_of
from flowsolve_torch.scheduling.nodes import LEAST_ALPHA, design_scale, passed_nodes, stock_nodes
from flowsolve_torch.scheduling.stepping import NoModel, Run

Nodes = Sequence[float]


class Request(NamedTuple):
    """The arguments of `set_timesteps`."""

    steps: int
    passed: Nodes | None
    """The times that `sigmas` or `timesteps` stand for."""
    sigmas: Array
    timesteps: Array
    mu: float | None
    shift: float | None
    use_kerras_sigma: bool
    original_inference_steps: int | None
    strength: float
    max_timesteps: float | None
    intermediate_timesteps: float | None

    @property
    def has_both(self) -> bool:
        return self.sigmas is not None and self.timesteps is not None


class Family:
    schedule: Schedule
    prediction: str
    clock: Dial
    init_noise_sigma = 1.0
    run: ClassVar[type[Run]] = Run
    has_whole_timesteps: ClassVar[bool] = False
    lists_end: ClassVar[bool] = False
    """Whether `timesteps` ends with one more entry, at which no call is made."""
    has_own_noise: ClassVar[bool] = False
    """Whether its stock scheduler's noise is part of the model, and is drawn as that draws it."""
    scales_input: ClassVar[bool] = False

    def __init__(self, config: Config) -> None:
        self.config = config
        self.schedule, self.prediction, self.clock = read_config(config)

    @property
    def output(self) -> OutputFormat:
        return OutputFormat(self.prediction, falls(self.clock), has_variance(self.config))

    @property
    def project(self) -> Projection | None:
        return projection_of(self.config)

    @cached_property
    def signal_powers(self) -> list[float]:
        """alpha^2 at each whole timestep."""
        if not isinstance(self.clock, Clock):
            raise AttributeError("an EDM model has no table of alphas")
        count = min(self.config["num_train_timesteps"], abs(self.clock.noise - self.clock.data))
        return [self.schedule.scales(self.clock.time_at(i))[0] ** 2 for i in range(int(count))]

    def ode(self, request: Request | None = None) -> FlowODE:
        return FlowODE(NoModel(), self.schedule, self.prediction, shift=design_scale(self.schedule))

    def solver(self, chosen: Solver | None, eta: Eta | None) -> Solver:
        """What runs, given the user's choice. `eta` is None if nobody gave one."""
        return choose_solver(self.ode(), chosen, eta or 0.0)

    def on_stock_nodes(self, solver: Solver) -> Solver:
        """What runs where the solver has not laid the nodes."""
        return solver

    def passed_nodes(self, sigmas: Array, timesteps: Array) -> Nodes | None:
        return passed_nodes(self.schedule, self.clock, sigmas, timesteps)

    def check(self, request: Request) -> None:
        if request.shift is not None or request.use_kerras_sigma or request.has_both:
            raise ValueError(
                "shift=, use_kerras_sigma= and sigmas= with timesteps= are for flows, and this "
                "config is not one; choose the spacing with grid="
            )

    def named_nodes(self, request: Request, solver: Solver) -> Nodes | None:
        """The nodes that the pipeline or the config asks for, if any."""
        return request.passed

    def respaced(self, request: Request, named: Nodes) -> Nodes:
        """Where the stock scheduler would put the named nodes."""
        return named

    def is_negotiable(self, request: Request) -> bool:
        """Whether the named nodes stand only for a count, so that a solver may lay better ones."""
        return False

    def stock_nodes(self, steps: int) -> Nodes:
        """Where the stock scheduler has its nodes, if none are named."""
        return stock_nodes(self.config, self.schedule, self.clock, steps)

    def clock_for(self, request: Request, solver: Solver) -> Dial:
        return self.clock

    def sigmas(self, times: Nodes) -> list[float]:
        """`scheduler.sigmas`, for the times of the calls and then the end."""
        return [sigma / (alpha or LEAST_ALPHA) for alpha, sigma in map(self.schedule.scales, times)]

    def input_scale(self, sigma: Array) -> Array:
        """What the model's input is multiplied by, if `scales_input`."""
        return 1.0
