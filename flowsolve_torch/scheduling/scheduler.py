"""Any solver that has a plan, as a diffusers scheduler."""

import os
from numbers import Integral
from typing import Any, TypeVar, cast

import torch
from diffusers.configuration_utils import ConfigMixin
from diffusers.schedulers.scheduling_utils import SchedulerMixin
from torch import Tensor

from flowsolve.arrays.aliases import Array, Time
from flowsolve.arrays.noise import Rng
from flowsolve.checks import finite_numbers, positive_number, whole_number
from flowsolve.equations.flow import FlowODE
from flowsolve.plans.plan import Plan
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve.solving import make_plan
from flowsolve_torch.models.configs import Config, Configured, config_of
from flowsolve_torch.scheduling.config import check_can_save, edits_to, make_config, restore
from flowsolve_torch.scheduling.families import family_of
from flowsolve_torch.scheduling.families.base import Request
from flowsolve_torch.scheduling.habits import CallingPipeline
from flowsolve_torch.scheduling.planning import Planner
from flowsolve_torch.scheduling.stepping import Run, StepOutput
from flowsolve_torch.scheduling.stock_attributes import StockAttributes
from flowsolve_torch.scheduling.timetable import Timetable, calls_a_step
from flowsolve_torch.scheduling.tokens import TokenRun

Method = TypeVar("Method")


def _on_host(method: Method) -> Method:
    """Planning is NumPy's and SciPy's work, which torch.compile must not trace."""
    return cast(Method, torch.compiler.disable(method))


class Scheduler(StockAttributes, SchedulerMixin, ConfigMixin):  # type: ignore[misc]  # as in all of diffusers
    """`pipe.scheduler = Scheduler.from_config(pipe.scheduler.config, solver=..., grid=...)`.

    `solver`, `grid` and `eta` are as in `flowsolve.solve`, and `schedule` and `project` as in
    `FlowODE`. `inverse` runs from data to noise, `whole_timesteps` gives integer timesteps, and
    `plan_mu` is the `mu` that a plan was made for. Any other option replaces a key of the config
    that describes the model, such as `shift`.
    The old scheduler may stand in for its config, and then brings what `set_shift` gave it.
    """

    __module__ = "flowsolve_torch.scheduler"  # which saved pipelines name

    ode: FlowODE
    """The config's schedule and prediction type, in flowsolve's time. It has no model to call."""
    order: int
    """Model calls for each step that the pipeline counts."""

    def __init__(self, config: Configured | Config | None = None, /, **options: Any) -> None:
        old = config_of({} if config is None else config)
        self.register_to_config(**make_config(old, options))  # type: ignore[no-untyped-call]
        self._read_config(None)
        # Refuse a solver that the model cannot take. Version 1 must open, so is refused at its run.
        if old.get("flowsolve_version") != 1:
            self._family.solver(self._chosen, self.config.get("eta"))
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

    def _read_config(self, kind: str | None) -> None:
        self._family = family = family_of(self.config, kind)
        self._chosen, self._grid = restore(self.config, "solver"), restore(self.config, "grid")
        self.ode = family.ode()
        self._solver = choose_solver(self.ode, self._chosen)
        if self._solver.fixed_steps and self._grid is not None:
            raise ValueError("a plan has its own grid; leave grid= out")
        if self.config.get("inverse") and self.config.get("eta"):
            raise ValueError("noise in the steps cannot be inverted; pass eta=0 with inverse=True")
        self.order = calls_a_step(self.ode, self._solver)
        self._config_read, self._kind = dict(self.config), kind

    def _follow_edits(self, kind: str | None) -> None:
        """Read the config again if it was assigned to, or the pipeline knows the model's kind."""
        if edits := edits_to(self.config, self._config_read):
            self.register_to_config(**edits)  # type: ignore[no-untyped-call]
        if edits or kind != self._kind:
            self._read_config(kind)

    @property
    def solver(self) -> Solver:
        """What makes the plans, such as the profile from `calibrate_pipeline`."""
        return self._solver

    @property
    def plan(self) -> Plan | None:
        """The plan of the current run; after a late start, of the calls that are made."""
        if current := self._run or self._timetable:
            return current.bound.plan
        return make_plan(self.ode, solver=self._solver) if self._solver.fixed_steps else None

    @property
    def sigmas(self) -> Tensor:
        """The noise level of each call, and then the end's.

        Whoever reads it between `set_begin_index` and the run is about to noise a latent.
        """
        if self.begin_index and self.begin_index < self._table().calls:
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
    def _step_index(self) -> int | None:
        return self.step_index

    @_step_index.setter
    def _step_index(self, index: int) -> None:
        """Cosmos takes a step back this way."""
        if self._run is None or index + 1 != self.step_index:
            raise ValueError("only the latest step can be taken back; call set_timesteps")
        self._run = self._run.rewound()

    @property
    def pred_original_sample(self) -> Tensor | None:
        """The data that the latest call predicted, as for a preview in `callback_on_step_end`."""
        latest = self._run and self._run.latest
        return latest.pred_original_sample if latest else None

    @_on_host
    def set_timesteps(
        self,
        num_inference_steps: int | None = None,
        device: str | torch.device | None = None,
        sigmas: Array = None,
        mu: float | None = None,
        timesteps: Array = None,
        shift: float | None = None,
        use_kerras_sigma: bool = False,
        original_inference_steps: int | None = None,
        strength: float = 1.0,
        max_timesteps: float | None = None,
        intermediate_timesteps: float | None = 1.3,
    ) -> None:
        """Plan a run. The arguments from `shift` on are Wan's, Cosmos's, LCM's and SCM's."""
        caller = CallingPipeline(self.config)
        self._follow_edits(caller.kind)
        solver = self._family.solver(self._chosen, caller.eta or self.config.get("eta"))
        planner = Planner(self._family, solver, self._grid)
        mu = caller.mu if mu is None else finite_numbers("mu", [mu])[0]
        shift = None if shift is None else positive_number("shift", shift)
        passed = self._family.passed_nodes(sigmas, timesteps)
        request = Request(
            steps=planner.count_steps(num_inference_steps, passed),
            passed=passed,
            sigmas=sigmas,
            timesteps=timesteps,
            mu=mu,
            shift=shift,
            use_kerras_sigma=use_kerras_sigma,
            original_inference_steps=original_inference_steps,
            strength=strength,
            max_timesteps=max_timesteps,
            intermediate_timesteps=intermediate_timesteps,
        )
        table = planner.timetable(request, caller)
        self._timetable, self._run, self.begin_index, self._has_noised = table, None, None, False
        self.timesteps, self._sigmas = table.timesteps.to(device, copy=True), table.sigmas.clone()
        self.ode, self.mu, self._caller = self._family.ode(request), mu, caller
        self.num_inference_steps = table.bound.plan.steps
        # A pipeline that passes its own grid goes on to count len(timesteps) steps.
        self.order = table.stages if passed is None else 1

    @_on_host
    def set_begin_index(self, begin_index: int = 0) -> None:
        """Begin the run at this index of `timesteps`."""
        table = self._table()
        self.begin_index = whole_number("begin_index", begin_index, 0, len(table.timesteps))
        if begin_index and self._caller.has_strength and self.config.get("inverse"):
            raise ValueError(
                "strength noises the image, and inverse=True needs it clean; pass its latents to "
                "the text-to-image pipeline"
            )
        self._run, self._has_noised = None, False
        if begin_index < table.calls:  # else nothing is left, which the pipeline reports
            self._timetable = table.starting_at(self.begin_index)
            if self._caller.has_strength:
                self._move_to_stock_level(self.begin_index)

    def scale_model_input(self, sample: Tensor, timestep: Time = None) -> Tensor:
        if not self._family.scales_input:
            if sample.ndim == 0 and sample.untyped_storage() is self._sigmas.untyped_storage():
                raise ValueError(
                    "this pipeline preconditions its model with sigmas of its own, as the latent "
                    "upscaler does, but is not known to; keep its stock scheduler"
                )
            return sample
        table, run = self._table(), self._run
        call = table.first + run.calls if run and not run.done else self.begin_index
        call = table.locate(timestep, self.timesteps) if call is None else call
        scaled: Tensor = sample * self._family.input_scale(table.sigmas[call].item())
        return scaled

    def step(
        self,
        model_output: Tensor,
        timestep: Time,
        sample: Tensor,
        return_dict: bool = True,
        generator: Rng = None,
        eta: float | None = None,
        use_clipped_model_output: Any = None,
        variance_noise: Tensor | None = None,
        pred_original_sample: Tensor | None = None,
        per_token_timesteps: Tensor | None = None,
        prev_timestep: Time = None,
    ) -> StepOutput:
        """Take in one model call. Calls are counted, and only a run's first `eta` is read.

        The result serves both as the record and as the tuple.
        """
        run = self._run
        if run is None or run.done or (self._caller.reshapes and sample.shape != run.shape):
            _check_step_arguments(return_dict, generator)
            kind = self._family.run if per_token_timesteps is None else TokenRun
            run = self._begin(kind, timestep, sample, eta)
        elif table := self._timetable:
            table.check_turn(table.first + run.calls, timestep, self.timesteps)
        if generator is None and not self._family.has_own_noise:
            generator = self._caller.generator
        if pred_original_sample is not None:
            model_output = run.bound.output_for(run.calls, sample, pred_original_sample)
        if per_token_timesteps is None:
            return run.step(model_output, sample, generator, variance_noise)
        if not isinstance(run, TokenRun):
            raise ValueError("per_token_timesteps must be passed from a run's first step on")
        levels = per_token_timesteps / self.config["num_train_timesteps"]
        return run.step_tokens(model_output, sample, levels, generator)

    def _begin(self, kind: type[Run], timestep: Time, sample: Tensor, eta: float | None) -> Run:
        table, run = self._table(), self._run
        if run and not run.done:  # the latent has a new shape, so the history is of no use
            table = table.starting_at(table.first + run.calls)
        elif run or table.has_moved or self.begin_index is None:
            call = table.locate(timestep, self.timesteps)
            if run and call != table.first:
                raise ValueError(
                    "the run is over: step takes one call for each of scheduler.timesteps; "
                    "call set_timesteps to begin another"
                )
            if self.begin_index is None and not self._has_noised and not run:
                table.check_stock_level(call)
            table = table.starting_at(call)
        self._timetable = table
        # Pipelines pass eta=0 unasked, so that does not undo the config's.
        if eta or (eta == 0 and self.config.get("eta") is None and self._family.has_own_noise):
            table = table.solved_by(self._family.solver(self._chosen, eta))
        self._run = kind(table.bound, sample)
        return self._run

    def _noise_for(self, call: int) -> None:
        """The first latent that is noised before a run is its start, at the stock level."""
        if not self._run and not self._has_noised:
            self._has_noised = True
            self._move_to_stock_level(call)

    @_on_host
    def _move_to_stock_level(self, call: int) -> None:
        table = self._table()
        if (moved := table.at_stock_level(call)) is not table:
            self._timetable = moved
            self.timesteps.copy_(moved.timesteps)  # the pipeline's slices are views of these
            self._sigmas.copy_(moved.sigmas)

    def add_noise(self, original_samples: Tensor, noise: Tensor, timesteps: Array) -> Tensor:
        """alpha data + sigma noise at a timestep, or at one for each sample."""
        readings = torch.as_tensor(timesteps).flatten().tolist()
        times = [self._family.clock.time_at(reading) for reading in readings]
        if table := self._timetable:
            calls = [table.call_at(reading, self.step_index or table.first) for reading in readings]
            is_first = not (self._run or self._has_noised)
            if is_first and (start := table.start_for(readings, self.begin_index)) is not None:
                self._noise_for(start)
                if (table := self._table()).has_moved:
                    calls = [start] * len(readings)
            elif self.begin_index is None and None not in calls:
                self._has_noised = True  # at several levels, which must then stay
            times = [
                t if call is None else table.state_times[call]
                for t, call in zip(times, calls, strict=True)
            ]
        alpha, sigma = self._scales(times, original_samples)
        return (alpha * original_samples + sigma * noise).to(original_samples.dtype)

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


def _check_step_arguments(return_dict: object, generator: Rng) -> None:
    if not isinstance(return_dict, bool | None):  # DDIM has eta in this place, and DDPM generator
        raise TypeError(f"step got return_dict={return_dict!r}; pass eta= and generator= by name")
    generators = generator if isinstance(generator, list | tuple) else [generator]
    if any(isinstance(each, Integral) for each in generators):
        raise TypeError(
            "a seed would give every step the same noise; pass one "
            "torch.Generator().manual_seed(seed) to all of them"
        )
