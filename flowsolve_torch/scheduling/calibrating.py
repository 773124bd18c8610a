"""Calibration with a diffusers pipeline as the model, prompts and guidance included."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flowsolve.calibration.calibrating import HELD_OUT, fit_plans, read_budgets
from flowsolve.calibration.running import Batch, Show
from flowsolve.checks import whole_number
from flowsolve.plan import Plan
from flowsolve.results import SolveError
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
    stock, bar_config = pipe.scheduler, getattr(pipe, "_progress_bar_config", {})

    def run_with(scheduler: _Spy, index: int, steps: int) -> Tensor:
        pipe.scheduler, generator = scheduler, torch.Generator().manual_seed(seed + index)
        try:
            pipe(**{**arguments, **runs[index]}, num_inference_steps=steps, generator=generator)
        except _Stop as stop:
            return stop.args[0]  # type: ignore[no-any-return]
        raise ValueError("the pipeline stopped before its last step; calibrate on whole runs")

    def batch(index: int) -> Batch:
        def run(plan: Plan, show: Show) -> Tensor:
            spy = _Spy(stock.config, solver=plan, plan_mu=probe.mu)
            spy.show = show
            end = run_with(spy, index, plan.steps)
            if not end.isfinite().all():
                raise SolveError("the pipeline's latents are not finite; check its dtype")
            return end

        return run

    try:
        pipe.set_progress_bar_config(disable=True)
        probe = _Spy(
            stock.config, solver="default", grid=None
        )  # learns the grid and the mu of the pipeline
        run_with(probe, 0, calls)
        if probe.plan is None or probe.plan.calls != calls:
            raise ValueError("the pipeline skips steps; calibrate on whole runs, with strength=1")
        batches = [batch(index) for index in range(len(runs))]
        split = len(runs) - max(1, round(len(runs) * HELD_OUT))
        (plan,) = fit_plans(
            probe.ode,
            batches[:split],
            batches[split:],
            [probe.plan],
            history,
            progress,
            type(pipe).__name__,
        )
    finally:
        pipe.scheduler = stock
        pipe.set_progress_bar_config(**bar_config)
    scheduler = Scheduler(stock.config, solver=plan, plan_mu=probe.mu)
    scheduler.set_timesteps(mu=probe.mu)
    return scheduler


class _Stop(Exception):
    """Leaves the pipeline with the final latent, before it is decoded."""


class _Spy(Scheduler):
    """Shows each call. With nobody to show it to, it stops at the first."""

    show: Show | None = None

    def step(
        self, model_output: Tensor, timestep: Any, sample: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        result = super().step(model_output, timestep, sample, *args, **kwargs)
        if self.show:
            output = model_output.reshape(len(sample), -1)[
                :, : sample[0].numel()
            ]  # less a variance
            self.show(sample, -output if self.ode.prediction == "velocity" else output)
        if not self.show or self.step_index == len(self.timesteps):
            raise _Stop(result.prev_sample)
        return result
