"""Any solver that has a plan, as a diffusers scheduler."""

import math
import os
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.configuration_utils import ConfigMixin

# Loading a pipeline looks this name up in the module of its scheduler.
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import Tensor

from flowsolve.arrays.aliases import Array, Time
from flowsolve.checks import finite_numbers, positive_number, whole_number
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.schedules import RF
from flowsolve.plans.layout import MAX_STEPS
from flowsolve.plans.plan import Plan
from flowsolve.plans.solver import choose_solver
from flowsolve.solvers.unipc import UniPC
from flowsolve.solving import make_plan
from flowsolve_torch.models.clock import falls
from flowsolve_torch.models.configs import (
    Config,
    Configured,
    config_of,
    has_variance,
    read_config,
    read_shift,
    refuse_noise,
    shift_for,
)
from flowsolve_torch.models.outputs import OutputFormat
from flowsolve_torch.scheduling.nodes import (
    DISTILLED_STEPS,
    design_scale,
    flow_nodes,
    is_stock,
    karras_nodes,
    passed_nodes,
    stock_nodes,
)
from flowsolve_torch.scheduling.settings import check_can_save, make_config, restore
from flowsolve_torch.scheduling.stepping import NoModel, Run, StepOutput
from flowsolve_torch.scheduling.timetable import Timetable, calls_a_step


class Scheduler(SchedulerMixin, ConfigMixin):  # type: ignore[misc]  # as in all of diffusers
    """`pipe.scheduler = Scheduler.from_config(pipe.scheduler.config, solver=..., grid=...)`.

    `solver` and `grid` are as in `flowsolve.solve`. `plan_mu` is the `mu` that a plan was made
    for. Any other option replaces a key of the config that describes the model, such as `shift`.
    The old scheduler may stand in for its config, and then brings what `set_shift` gave it.
    """

    init_noise_sigma = 1.0
    ode: FlowODE
    """The config's schedule and prediction type, in flowsolve's time. It has no model to call."""
    order: int
    """Model calls for each step that the pipeline counts."""

    def __init__(self, config: Configured | Config | None = None, /, **options: Any) -> None:
        old = config_of({} if config is None else config)
        config = make_config(old, options)
        if "flowsolve_version" not in old:  # a saved one opens, and is refused when it runs
            refuse_noise(config)
        self.register_to_config(**config)  # type: ignore[no-untyped-call]
        self._read_config()
        self.num_inference_steps: int | None = None
        self.timesteps, self._sigmas = torch.empty(0), torch.empty(0)
        self.mu: float | None = None
        self.begin_index: int | None = None
        self._timetable: Timetable | None = None
        self._run: Run | None = None
        self._has_noised = False
        """Whether a noise level was given out for the start of the run."""

    @classmethod
    def from_config(  # type: ignore[override]
        cls, config: Configured | Config, return_unused_kwargs: bool = False, **options: Any
    ) -> Any:
        # diffusers' own would drop the keys left at their defaults, which tell a flow from VP.
        scheduler = cls(config, **options)
        return (scheduler, {}) if return_unused_kwargs else scheduler

    def _read_config(self) -> None:
        schedule, prediction, self._clock = read_config(self.config)
        self.ode = FlowODE(NoModel(), schedule, prediction, shift=design_scale(schedule))
        self._output = OutputFormat(prediction, falls(self._clock), has_variance(self.config))
        self._solver = choose_solver(self.ode, restore(self.config, "solver"))
        self._grid = restore(self.config, "grid")
        if self._solver.fixed_steps and self._grid is not None:
            raise ValueError("a plan has its own grid; leave grid= out")
        self.order = calls_a_step(self.ode, self._solver)
        self._config_read = self.config

    @property
    def plan(self) -> Plan | None:
        """The plan of the current run; after a late start, of the calls that are made."""
        if self._timetable:
            return self._timetable.bound.plan
        return make_plan(self.ode, solver=self._solver) if self._solver.fixed_steps else None

    @property
    def sigmas(self) -> Tensor:
        """The noise level of each call, and then the end's.

        Whoever reads it between `set_begin_index` and the run is about to noise a latent.
        """
        if self.begin_index and self.begin_index < len(self.timesteps):
            self._noise_for(self.begin_index)
        return self._sigmas

    @sigmas.setter
    def sigmas(self, sigmas: Tensor) -> None:
        self._sigmas = sigmas

    @property
    def step_index(self) -> int | None:
        """The index in `timesteps` of the next call; None before the first."""
        return self._table().first + self._run.calls if self._run else None

    @property
    def alphas_cumprod(self) -> Tensor:
        """alpha^2 at each whole timestep."""
        times = map(self._clock.time_at, range(self.config["num_train_timesteps"]))
        return torch.tensor([self.ode.schedule.scales(t)[0] ** 2 for t in times])

    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        sigmas: Array = None,
        mu: float | None = None,
        timesteps: Array = None,
        shift: float | None = None,
        use_kerras_sigma: bool = False,
    ) -> None:
        """Plan a run. `shift` and `use_kerras_sigma` are Wan's and Cosmos's arguments."""
        if self.config is not self._config_read:  # register_to_config was called
            self._read_config()
        refuse_noise(self.config)
        solver, is_flow = self._solver, isinstance(self.ode.schedule, RF)
        has_both = sigmas is not None and timesteps is not None
        if not is_flow and (shift is not None or use_kerras_sigma or has_both):
            raise ValueError(
                "shift=, use_kerras_sigma= and sigmas= with timesteps= are for flows, and this "
                "config is VP; choose the spacing with grid="
            )
        mu = None if mu is None else finite_numbers("mu", [mu])[0]
        shift = None if shift is None else positive_number("shift", shift)
        passed = passed_nodes(self.ode.schedule, self._clock, sigmas, timesteps)
        steps = self._count_steps(num_inference_steps, passed)
        is_fixed = self._grid is not None or not solver.needs_steps
        if solver.fixed_steps:
            self._check_mu(mu)

        nodes: Any = passed
        if use_kerras_sigma:
            nodes = karras_nodes(steps + 1, 0.01, 200)  # Cosmos makes one call more than asked
        elif is_flow and (has_both or (timesteps is None and not is_fixed)):
            as_published = isinstance(solver, UniPC) and solver.variant.startswith("bh")
            nodes = flow_nodes(self.config, steps, passed, mu, shift, as_published)
        clock: Any = self._clock
        if has_both:  # the model's clock shows these timesteps at the shifted nodes
            readings = [*finite_numbers("timesteps", timesteps), 0.0][: steps + 1]
            if not steps <= len(timesteps) <= len(sigmas):
                raise ValueError("sigmas= and timesteps= must be of one length")
            clock = partial(np.interp, xp=nodes, fp=readings)
        if is_flow:
            named = shift_for(self.config, mu) or shift or read_shift(self.config)
            self.ode = FlowODE(NoModel(), self.ode.schedule, self.ode.prediction, shift=named)
        lays_own = nodes is None and not is_fixed
        if solver.prefers_own_grid and not is_fixed and timesteps is None:
            if steps > DISTILLED_STEPS:
                lays_own = lays_own or (is_flow and is_stock(passed) and not use_kerras_sigma)
            elif lays_own:
                nodes = stock_nodes(self.config, self.ode.schedule, self._clock, steps)
                lays_own = nodes[0] > 0  # no model is distilled for a grid that skips the start
        if is_fixed or lays_own:
            plan = make_plan(self.ode, solver=solver, steps=steps, grid=self._grid)
        else:
            plan = make_plan(self.ode, solver=solver, times=nodes)
        stock = None
        if lays_own:  # a late start keeps the noise level of the nodes that were passed over
            stock = nodes or stock_nodes(self.config, self.ode.schedule, self._clock, steps)

        table = Timetable(self.ode, solver, plan, clock, self._output, stock)
        self._timetable, self._run, self.begin_index, self._has_noised = table, None, None, False
        self.timesteps, self._sigmas = table.timesteps.to(device, copy=True), table.sigmas.clone()
        self.num_inference_steps, self.mu = plan.steps, mu
        # A pipeline that passes its own grid goes on to count len(timesteps) steps.
        self.order = table.stages if passed is None else 1

    def _count_steps(self, asked: int | None, passed: list[float] | None) -> int:
        if passed is not None:
            if asked not in (None, len(passed) - 1):
                raise ValueError(
                    f"sigmas= or timesteps= gives {len(passed) - 1} steps, not {asked}; "
                    "leave num_inference_steps out"
                )
            asked = len(passed) - 1
        if fixed := self._solver.fixed_steps:
            if asked not in (None, fixed):
                raise ValueError(
                    f"this plan takes {fixed} steps, not {asked}; pass "
                    f"num_inference_steps={fixed}, or calibrate for that count"
                )
            return fixed
        return whole_number("num_inference_steps", asked, 1, MAX_STEPS)

    def _check_mu(self, mu: float | None) -> None:
        made_for = self.config["plan_mu"]
        if made_for is None and (mu is None or not self.config.get("use_dynamic_shifting")):
            return
        if mu is None or made_for is None or not math.isclose(mu, made_for, rel_tol=1e-6):
            raise ValueError(
                f"this plan was made for mu={made_for}, not mu={mu}, which follows the image size; "
                f"calibrate at this size, or to use the plan as it is, pass "
                f"solver=plan.for_any_shape() and plan_mu={mu}"
            )

    def set_begin_index(self, begin_index: int = 0) -> None:
        """Begin the run at this index of `timesteps`."""
        table = self._table()
        self.begin_index = whole_number("begin_index", begin_index, 0, len(table.timesteps))
        if begin_index < len(table.timesteps):  # else nothing is left, which the pipeline reports
            self._timetable = table.starting_at(self.begin_index)
        self._run, self._has_noised = None, False

    def scale_model_input(self, sample: Tensor, timestep: Time = None) -> Tensor:
        if sample.ndim == 0 and sample.untyped_storage() is self._sigmas.untyped_storage():
            raise ValueError(
                "this pipeline preconditions its model with sigmas of its own, as the latent "
                "upscaler does, which needs latents on a variance-exploding scale; keep its "
                "stock scheduler"
            )
        return sample

    def step(
        self,
        model_output: Tensor,
        timestep: Time,
        sample: Tensor,
        return_dict: bool = True,
        generator: Any = None,
        eta: float = 0.0,
        use_clipped_model_output: Any = None,
    ) -> StepOutput:
        """Take in one model call. Calls are counted: only a run's first `timestep` is looked at.

        The result serves both as the record and as the tuple. No noise is drawn, and nothing is
        clipped.
        """
        if eta:
            raise ValueError(f"eta={eta} asks for noise, but this is an ODE solver; pass eta=0")
        run = self._run
        if run is None or run.done:
            run = self._begin(timestep, sample)
        return run.step(model_output, sample)

    def _begin(self, timestep: Time, sample: Tensor) -> Run:
        table, is_rerun = self._table(), self._run is not None
        if is_rerun or table.has_moved or self.begin_index is None:
            call = table.locate(timestep, self.timesteps)
            if is_rerun and call != table.first:
                raise ValueError(
                    "the run is over: step takes one call for each of scheduler.timesteps; "
                    "call set_timesteps to begin another"
                )
            if self.begin_index is None and not self._has_noised and not is_rerun:
                table.check_stock_level(call)
            table = table.starting_at(call)
        self._timetable, self._run = table, Run(table.bound, sample)
        return self._run

    def _noise_for(self, call: int) -> None:
        """The first latent that is noised before a run is its start, at the stock level."""
        if self._run or self._has_noised:
            return
        self._has_noised, table = True, self._table()
        if (moved := table.at_stock_level(call)) is not table:
            self._timetable = moved
            self.timesteps.copy_(moved.timesteps)  # the pipeline's slices are views of these
            self._sigmas.copy_(moved.sigmas)

    def _start_at(self, readings: list[float]) -> int | None:
        """The call at which a run would begin with a latent noised to these timesteps."""
        table, begin = self._table(), self.begin_index
        if self._run or len(set(readings)) != 1:
            return None
        if begin is None:
            return table.opening_at(readings[0])
        is_begin = begin < len(self.timesteps) and table.rounds_to(begin, readings[0])
        return begin if is_begin and table.call_at(readings[0], begin) in (None, begin) else None

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Array) -> Tensor:
        """alpha data + sigma noise at a timestep, or at one for each sample."""
        readings = torch.as_tensor(timesteps).flatten().tolist()
        times = [self._clock.time_at(reading) for reading in readings]
        if table := self._timetable:
            calls = [table.call_at(reading, self.step_index or table.first) for reading in readings]
            if not self._has_noised and (start := self._start_at(readings)) is not None:
                self._noise_for(start)
                if (table := self._table()).has_moved:
                    calls = [start] * len(readings)
            elif self.begin_index is None and None not in calls:
                self._has_noised = True  # at several levels, which must then stay
            times = [
                t if call is None else table.state_times[call]
                for t, call in zip(times, calls, strict=True)
            ]
        if not all(0 <= t <= 1 for t in times):
            raise ValueError(f"timesteps must lie between {self._clock.noise} and 0: {readings}")
        working = torch.promote_types(original_samples.dtype, torch.float32)
        scales = torch.tensor([self.ode.schedule.scales(t) for t in times], dtype=working)
        shape = 2, -1, *[1] * (original_samples.ndim - 1)
        alpha, sigma = scales.T.reshape(shape).to(original_samples.device)
        noisy: Tensor = alpha * original_samples + sigma * noise
        return noisy.to(original_samples.dtype)

    def scale_noise(self, sample: Tensor, timestep: Time, noise: Tensor) -> Tensor:
        """`add_noise`, in the argument order of diffusers' flow schedulers."""
        return self.add_noise(sample, noise, timestep)

    def _table(self) -> Timetable:
        if self._timetable is None:
            raise ValueError("no run is planned; call set_timesteps first")
        return self._timetable

    def to_json_file(self, json_file_path: str | os.PathLike[str]) -> None:
        check_can_save(self.config)  # before the file is opened
        super().to_json_file(json_file_path)

    def __repr__(self) -> str:
        grid = "" if self._grid is None else f" on {self._grid!r}"
        return f"<{type(self).__name__} {self._solver!r}{grid} for {self.ode.schedule.name}>"
