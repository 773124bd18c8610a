"""Calibration with a diffusers pipeline as the model, prompts and guidance included."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from flowsolve.calibration.learning import Calibration
from flowsolve.calibration.profile import Profile
from flowsolve.calibration.recipes import PROBE_CALLS, afford, held_out_of, read_budgets
from flowsolve.calibration.running import Batch, Folder, Show
from flowsolve.checks import whole_number
from flowsolve.equations.settings import Setting
from flowsolve.plans.plan import Plan
from flowsolve.results import SolveError
from flowsolve.solving import make_plan
from flowsolve_torch.models.configs import config_of
from flowsolve_torch.scheduler import Scheduler
from flowsolve_torch.scheduling.habits import pipeline_setting

_ANY_MU = [-1e9, 1e9]


def calibrate_pipeline(
    pipe: Any,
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
    """A scheduler with this pipeline's profile, or with a plan refined for `calls` calls.

    `runs` holds the arguments that differ between runs, such as `[{"prompt": p} for p in prompts]`,
    or is their number. Each run has its own noise, and the last quarter is held out. `arguments`
    go to every run. The other options are those of `fs.calibrate`. The pipeline is left unchanged.
    """
    budgets = read_budgets(None if calls is None else [calls])
    history = whole_number("history", history)
    if not isinstance(runs, Sequence):
        runs = [{}] * whole_number("runs", runs)
    if len(runs) < 2 or not all(isinstance(run, Mapping) for run in runs):
        raise ValueError('runs must be two or more sets of arguments, as in [{"prompt": ...}, ...]')
    for name in ("generator", "num_inference_steps", "sigmas", "timesteps"):
        if any(name in each for each in (arguments, *runs)):
            raise ValueError(
                f"calibration sets {name} itself; leave it out, and use calls= and seed="
            )
    if arguments.get("latents") is not None:
        raise ValueError("each run needs its own noise; leave latents= out, or put it in runs")
    if "output_type" in inspect.signature(pipe).parameters:
        arguments.setdefault("output_type", "latent")  # the images are not needed
    stock, config = pipe.scheduler, config_of(pipe.scheduler)
    bar_config = getattr(pipe, "_progress_bar_config", {})  # it has a setter, but no getter

    def run_with(spy: _Spy, index: int, steps: int) -> Tensor:
        # The call is never cut short: pipelines undo their patches and offloading at its end.
        pipe.scheduler, generator = spy, torch.Generator().manual_seed(seed + index)
        pipe(**{**arguments, **runs[index]}, num_inference_steps=steps, generator=generator)
        if spy.end is None or spy.plan is None or spy.plan.calls != steps:
            raise ValueError(
                "the pipeline skips steps; calibrate on whole runs, with strength=1 and no "
                "denoising_end"
            )
        if any(row.noise for row in spy.plan.rows) or spy.plan.times[0] > spy.plan.times[-1]:
            raise ValueError(
                "calibration needs runs from noise to data with no noise in their steps; leave "
                "eta= and inverse= out, and do not calibrate a distilled model such as an LCM"
            )
        if not spy.end.isfinite().all():
            raise SolveError("the pipeline's latents are not finite; check its dtype")
        return spy.end

    def batch(index: int) -> Batch:
        def run(plan: Plan, show: Show) -> tuple[Tensor, Setting]:
            spy = _Spy(config, solver=plan, plan_mu=None if probe.mu is None else _ANY_MU)
            spy.show = show
            end = run_with(spy, index, plan.steps)
            mus.add(spy.mu)
            return end, spy.setting

        return Batch(each, run, repr(runs[index].get("guidance_scale")))

    def default(steps: int) -> Plan:
        return cast(Plan, probe.plan) if calls else make_plan(probe.ode, steps=steps)

    probe = _Spy(config, solver=None, grid=None)  # learns the pipeline's grid, mu and batch
    try:
        pipe.set_progress_bar_config(disable=True)
        each, mus = len(run_with(probe, 0, calls or PROBE_CALLS)), {probe.mu}
        spent = each * (calls or PROBE_CALLS)
        recipe, used = afford(budgets, len(runs), max_cost, 2, each, resume is not None, spent)
        batches, held_out = list(map(batch, range(len(runs)))), held_out_of(used)
        name, ode = type(pipe).__name__, probe.ode
        calibration = Calibration(ode, ode.scale, name, recipe, history, default, spent, max_cost)
        result = calibration.run(batches[: used - held_out], batches[-held_out:], progress, resume)
    finally:
        pipe.scheduler = stock
        pipe.set_progress_bar_config(**bar_config)
    if isinstance(result, Profile):
        return Scheduler(config, solver=result, grid=None)
    seen = sorted(mu for mu in mus if mu is not None)
    plan_mu = [seen[0], seen[-1]] if len(seen) > 1 else probe.mu
    return Scheduler(config, solver=result[budgets[0]], plan_mu=plan_mu)


class _Spy(Scheduler):
    """Shows each call, and keeps the last latent."""

    show: Show | None = None
    end: Tensor | None = None
    setting = Setting()

    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        result = super().step(model_output, timestep, sample, *args, **kwargs)
        if self.show and (run := self._run):
            bound, call = run.bound, run.calls - 1
            if bound.project and bound.data_weights[call][1]:  # the plan's rows weigh this output
                model_output = bound.output_for(call, sample, result.pred_original_sample)
            self.show(sample, bound.output.read(model_output, sample.shape).reshape(sample.shape))
        if self.step_index == len(self.timesteps):
            self.end = result.prev_sample.reshape(sample.shape).clone()
            setting = pipeline_setting().in_dtypes(sample.dtype)
            self.setting = setting.under(self._run and self._run.bound.project)
        return result
