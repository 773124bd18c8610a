"""Calibration with a diffusers pipeline as the model, prompts and guidance included."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from flowsolve.calibration.calibrating import HELD_OUT, fit_plans, read_budgets
from flowsolve.calibration.running import Batch, Show
from flowsolve.checks import whole_number
from flowsolve.plans.plan import Plan
from flowsolve.results import SolveError
from flowsolve_torch.models.configs import config_of
from flowsolve_torch.scheduler import Scheduler


def calibrate_pipeline(
    pipe: Any,
    calls: int,
    runs: int | Sequence[Mapping[str, Any]] = 16,
    *,
    seed: int = 0,
    history: int = 8,
    progress: bool = True,
    **arguments: Any,
) -> Scheduler:
    """A scheduler whose plan of `calls` calls is fitted to this pipeline, which is left unchanged.

    `runs` holds the arguments that differ between runs, such as `[{"prompt": p} for p in prompts]`,
    or is their number. Each run has its own noise, and the last quarter is held out. `arguments`
    go to every run.
    """
    (calls,) = read_budgets([calls])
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
        if not spy.end.isfinite().all():
            raise SolveError("the pipeline's latents are not finite; check its dtype")
        return spy.end

    def batch(index: int) -> Batch:
        def run(plan: Plan, show: Show) -> Tensor:
            spy = _Spy(config, solver=plan, plan_mu=probe.mu)
            spy.show = show
            return run_with(spy, index, plan.steps)

        return run

    probe = _Spy(config, solver="default", grid=None)  # learns the pipeline's grid and mu
    try:
        pipe.set_progress_bar_config(disable=True)
        run_with(probe, 0, calls)
        batches = [batch(index) for index in range(len(runs))]
        split = len(runs) - max(1, round(len(runs) * HELD_OUT))
        (plan,) = fit_plans(
            probe.ode,
            batches[:split],
            batches[split:],
            [cast(Plan, probe.plan)],
            history,
            progress,
            type(pipe).__name__,
        )
    finally:
        pipe.scheduler = stock
        pipe.set_progress_bar_config(**bar_config)
    return Scheduler(config, solver=plan, plan_mu=probe.mu)


class _Spy(Scheduler):
    """Shows each call, and keeps the last latent."""

    show: Show | None = None
    end: Tensor | None = None

    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        result = super().step(model_output, timestep, sample, *args, **kwargs)
        if self.show:
            self.show(
                sample, self._family.output.read(model_output, sample.shape).reshape(sample.shape)
            )
        if self.step_index == len(self.timesteps):
            self.end = result.prev_sample.reshape(sample.shape).clone()
        return result
