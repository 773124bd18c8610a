"""Calibration with a diffusers pipeline as the model, prompts and guidance included."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from flowsolve.calibration.budget import (
    PROBE_CALLS,
    choose_config,
    held_out_count,
    read_call_counts,
)
from flowsolve.calibration.calibrator import Calibration
from flowsolve.calibration.profile import Profile
from flowsolve.calibration.runner import Batch, Folder, Observer
from flowsolve.checks import whole_number
from flowsolve.equations.settings import Setting
from flowsolve.errors import SolveError
from flowsolve.plans.plan import Plan
from flowsolve.solving import make_plan
from flowsolve_torch.pipelines.overrides import Pipeline, PipelineLink, needs_original_scheduler
from flowsolve_torch.pipelines.runs import StepOutput, data_weights, output_predicting
from flowsolve_torch.pipelines.scheduler import Scheduler

_ANY_MU = [-1e9, 1e9]


def calibrate_pipeline(
    pipe: Pipeline,
    calls: int | None = None,
    runs: int | Sequence[Mapping[str, Any]] = 16,
    *,
    seed: int = 0,
    history: int = 8,
    max_cost: int | None = None,
    resume: Folder | None = None,
    progress: bool = True,
    **arguments: Any,
) -> Scheduler:
    """Fit a solver to a pipeline's model, as `flowsolve.calibrate` does to an ODE.

    Args:
        pipe: The pipeline. It is left unchanged.
        calls: The number of model calls (NFE) to refine a plan for. Without it, the result is a
            profile, which serves any number.
        runs: The arguments that differ between runs, such as `[{"prompt": p} for p in prompts]`,
            or the number of runs. Each has its own noise, and the last quarter is held out.
        seed: The first run's seed.
        history: How many past model outputs a step may use.
        max_cost: The most single-sample model calls to spend.
        resume: A folder that keeps finished runs, so that an interrupted calibration can go on.
        progress: Whether to show a progress bar.
        **arguments: The pipeline's own arguments, for every run.

    Returns:
        A scheduler with the fitted solver, to assign to `pipe.scheduler`.

    Raises:
        ValueError: If the runs skip steps or add noise, or the model is a distilled one.
        SolveError: If the pipeline's latents are not finite.

    Example:
        >>> import diffusers
        >>> import flowsolve_torch as ft
        >>> unet = diffusers.UNet2DModel(
        ...     sample_size=4,
        ...     block_out_channels=(32,),
        ...     down_block_types=("DownBlock2D",),
        ...     up_block_types=("UpBlock2D",),
        ... )
        >>> pipe = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())
        >>> pipe.scheduler = ft.calibrate_pipeline(pipe, calls=3, runs=2, progress=False)
        >>> pipe.scheduler.plan.calls
        3
    """
    budgets = read_call_counts(None if calls is None else [calls])
    history = whole_number("history", history)
    runner = _PipelineRunner(pipe, _read_runs(pipe, runs, arguments), seed)
    run_count = len(runner.runs)

    with runner.borrowing_pipeline():
        # One run of the default solver shows the batch size, the schedule and `mu`.
        probe = _ObservedScheduler(runner.original, solver="default", grid="auto")
        probe_calls = calls or PROBE_CALLS
        batch_size = len(runner.run(probe, 0, probe_calls))
        spent = batch_size * probe_calls

        def default_plan(steps: int) -> Plan:
            return cast(Plan, probe.plan) if calls else make_plan(probe.ode, steps=steps)

        config, used = choose_config(
            budgets, run_count, max_cost, 2, batch_size, resume is not None, spent
        )
        held_out = held_out_count(used)
        batches = [runner.batch(index, batch_size) for index in range(run_count)]

        name = type(pipe).__name__
        calibration = Calibration(
            probe.ode, probe.ode.scale, name, config, history, default_plan, spent, max_cost
        )
        result = calibration.run(batches[: used - held_out], batches[-held_out:], progress, resume)

    if isinstance(result, Profile):
        scheduler: Scheduler = Scheduler.from_pipeline(pipe, solver=result, grid=None)
    else:
        scheduler = Scheduler.from_pipeline(
            pipe, solver=result[budgets[0]], plan_mu=runner.mu_range
        )
    return scheduler


def _read_runs(
    pipe: Pipeline, runs: int | Sequence[Mapping[str, Any]], shared: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Return the pipeline's arguments for each run."""
    if needs_original_scheduler(pipe):
        raise ValueError(f"{type(pipe).__name__} works only with its own scheduler's steps")
    if not isinstance(runs, Sequence):
        runs = [{}] * whole_number("runs", runs)
    if len(runs) < 2 or not all(isinstance(run, Mapping) for run in runs):
        raise ValueError('runs must be two or more sets of arguments, as in [{"prompt": ...}, ...]')

    for name in ("generator", "num_inference_steps", "sigmas", "timesteps"):
        if any(name in arguments for arguments in (shared, *runs)):
            raise ValueError(
                f"calibration sets {name} itself; leave it out, and use calls= and seed="
            )
    if shared.get("latents") is not None:
        raise ValueError("each run needs its own noise; leave latents= out, or put it in runs")

    if "output_type" in inspect.signature(pipe).parameters:
        shared = {"output_type": "latent", **shared}  # the images are not needed
    return [{**shared, **run} for run in runs]


class _ObservedScheduler(Scheduler):
    """Shows the state and output of each model call to calibration, and keeps the last latent."""

    show: Observer | None = None
    end: Tensor | None = None

    @wraps(Scheduler.step)  # pipelines read the signature, to know what to pass
    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, *args: Any, **kwargs: Any
    ) -> StepOutput:
        result = super().step(model_output, timestep, sample, *args, **kwargs)
        sampler = self._require_sampler()
        model_type = sampler.model_type
        assert self.step_index is not None

        if self.show is not None:
            t = sampler.query_time(self.step_index - 1)
            of_sample, of_output = data_weights(self.ode, model_type, t)
            if model_type.project is not None and of_output != 0:
                # The plan weighs the projected output.
                data = result.pred_original_sample
                model_output = output_predicting(data, sample, (of_sample, of_output))
            output = model_type.output.read(model_output, sample.shape).reshape(sample.shape)
            self.show(sample / model_type.latent_scale(t), output)

        if self.step_index == len(self.timesteps):
            self.end = result.prev_sample.reshape(sample.shape).clone()
        return result

    def setting(self, pipe: Pipeline) -> Setting:
        """Return what the finished run was made with."""
        assert self.end is not None
        setting = PipelineLink(pipe, is_own_grid_safe=True).setting().with_dtypes(self.end.dtype)
        return setting.with_projection(self._require_sampler().model_type.project)


class _PipelineRunner:
    """Runs a pipeline under the plans that calibration tries."""

    def __init__(self, pipe: Pipeline, runs: list[dict[str, Any]], seed: int) -> None:
        self.original = pipe.scheduler
        self.runs = runs
        self._pipe = pipe
        self._seed = seed
        self._mus: set[float] = set()

    @property
    def mu_range(self) -> float | list[float] | None:
        """The one `mu` that the runs passed, or else the least and the greatest."""
        if len(self._mus) > 1:
            return [min(self._mus), max(self._mus)]
        return next(iter(self._mus), None)

    @contextmanager
    def borrowing_pipeline(self) -> Iterator[None]:
        """Silence the pipeline's progress bar, and restore that and its scheduler afterwards."""
        pipe = self._pipe
        bar_config = getattr(pipe, "_progress_bar_config", {})  # diffusers has no getter for it
        pipe.set_progress_bar_config(disable=True)
        try:
            yield
        finally:
            pipe.scheduler = self.original
            pipe.set_progress_bar_config(**bar_config)

    def batch(self, index: int, size: int) -> Batch:
        """Return one run as a batch, on which calibration can try any plan."""

        def run_plan(plan: Plan, show: Observer) -> tuple[Tensor, Setting]:
            plan_mu = _ANY_MU if self._mus else None
            scheduler = _ObservedScheduler(self.original, solver=plan, plan_mu=plan_mu)
            scheduler.show = show
            end = self.run(scheduler, index, plan.steps)
            return end, scheduler.setting(self._pipe)

        return Batch(size, run_plan, repr(self.runs[index].get("guidance_scale")))

    def run(self, scheduler: _ObservedScheduler, index: int, steps: int) -> Tensor:
        """Call the pipeline once, and return its final latents."""
        # The call is never cut short, because pipelines undo their patches at its end.
        self._pipe.scheduler = scheduler
        generator = torch.Generator().manual_seed(self._seed + index)
        self._pipe(**self.runs[index], num_inference_steps=steps, generator=generator)

        plan = scheduler.plan
        if scheduler.end is None or plan is None or plan.calls != steps:
            raise ValueError(
                "the pipeline skips steps; calibrate on whole runs, with strength=1 and no "
                "denoising_end"
            )
        if any(step.noise for step in plan.coefficients) or plan.times[0] > plan.times[-1]:
            raise ValueError(
                "calibration needs runs from noise to data with no noise in their steps; leave "
                "eta= and inverse= out"
            )
        if not scheduler.end.isfinite().all():
            raise SolveError("the pipeline's latents are not finite; check its dtype")

        if scheduler.mu is not None:
            self._mus.add(scheduler.mu)
        return scheduler.end
