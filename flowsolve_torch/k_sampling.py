"""Any solver that has a plan, in the calling convention of k-diffusion and ComfyUI."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import trange

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.dispatch import backend_for
from flowsolve.checks import finite_numbers
from flowsolve.equations.schedules import RF
from flowsolve.plans.grids import checked_times
from flowsolve.plans.ivp import IVP
from flowsolve.plans.layout import Layout
from flowsolve.plans.solver import SOLVERS, Eta, Solver
from flowsolve.plans.stepper import Stepper
from flowsolve_torch.models.exploding import VE, Denoiser
from flowsolve_torch.scheduling.stepping import NoModel


def k_sampler(
    solver: str | Solver = "default",
    *,
    flow: bool = False,
    eta: Eta = 0.0,
    shift: float | None = None,
) -> Callable[..., Tensor]:
    """`sample(denoiser, x, sigmas, extra_args=None, callback=None, disable=None)`.

    `denoiser(x, sigma, **extra_args)` predicts the data, from x = data + sigma noise, or with
    `flow` from x = (1 - sigma) data + sigma noise. `sigmas` are the nodes. Noise for `eta` comes
    from a `noise_sampler=` of `sample`, or else from the seed that ComfyUI puts in `extra_args`.
    """
    chosen = SOLVERS.resolve(solver)
    return _Sampler(chosen.with_noise(eta) if eta else chosen, flow, shift).sample


@dataclass(frozen=True)
class _Sampler:
    solver: Solver
    flow: bool
    shift: float | None

    @torch.no_grad()
    def sample(
        self,
        model: Callable[..., Tensor],
        x: Tensor,
        sigmas: Array,
        extra_args: Mapping[str, Any] | None = None,
        callback: Callable[[dict[str, Any]], object] | None = None,
        disable: bool | None = None,
        noise_sampler: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        # A grid that is picked from a table may repeat a sigma.
        levels = [level for level, _ in groupby(finite_numbers("sigmas", sigmas))]
        if len(levels) < 2:
            return x
        if min(checked_times("sigmas", levels)) < 0 or (self.flow and max(levels) > 1):
            raise ValueError(
                f"sigmas run from {levels[0]:g} to {levels[-1]:g}, but none may be negative, and a "
                "flow's end at 1; for x = data + sigma noise, pass flow=False"
            )
        highest = 1.0 if self.flow else max(levels)
        schedule = RF() if self.flow else VE(highest)
        ode = Denoiser(NoModel(), schedule, _as_it_is, self.shift).for_shape(x.shape)
        times = [1 - level / highest for level in levels]
        layout = Layout(times=times)
        if self.solver.is_fitted and self.solver.fixed_steps:  # its nodes were fitted too
            layout = Layout(len(times) - 1, span=(times[0], times[-1]))
            levels = [highest * (1 - t) for t in self.solver.plan_for(ode, layout).times]
        program, extra_args = self.solver.program_for(ode, layout), extra_args or {}
        stepper = Stepper.over(
            IVP(ode, backend_for(x), layout, rng=extra_args.get("seed")), program
        )
        nodes, batch, told = torch.tensor(levels).to(x.device), x.shape[:1], -1
        calls, steps = len(program.query_times), len(program.nodes) - 1
        for call in range(calls) if disable else trange(calls, disable=disable):
            x, step = stepper.x, call * steps // calls
            sigma = stepper.state.new_full(batch, highest * (1 - stepper.query_time))
            denoised = model(x, sigma, **extra_args)
            if callback and step > told:
                told, level = step, nodes[step]
                callback(
                    {"x": x, "i": step, "sigma": level, "sigma_hat": level, "denoised": denoised}
                )
            draws = program.instructions[call].draws
            noise = noise_sampler(*nodes[step : step + 2]) if noise_sampler and draws else None
            stepper.advance(denoised, noise)
        result: Tensor = stepper.solution.x
        return result


def _as_it_is(alpha: float, sigma: float) -> tuple[float, float]:
    return 0.0, 1.0
