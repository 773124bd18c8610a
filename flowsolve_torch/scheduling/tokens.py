"""A timestep for each token, as LTX-Video gives the frames that condition a video."""

import torch
from torch import Tensor

from flowsolve_torch.scheduling.stepping import BoundPlan, Run, StepOutput


class TokenRun(Run):
    """A token with a lower timestep waits there until the run reaches it.

    The solver's memory of such a token is of a state that did not move. So it takes Euler's steps,
    until it has kept pace for as many calls as the solver looks back. As in diffusers, the output
    has the other sign here: it is data - noise.
    """

    def __init__(self, bound: BoundPlan, sample: Tensor) -> None:
        super().__init__(bound, sample)
        plan = bound.plan
        if plan.calls != plan.steps or bound.output.sign != -1:
            raise ValueError(
                "per_token_timesteps needs a flow, and a solver with one call a step such as "
                '"default"'
            )
        self._memory = max(row.lags.bit_length() - 1 for row in plan.rows) // 2
        self._levels = (1 - torch.tensor(plan.times, dtype=torch.float32)).to(sample.device)
        self._in_step: Tensor | int = self._memory

    def step_tokens(
        self, output: Tensor, sample: Tensor, levels: Tensor, generator: object
    ) -> StepOutput:
        levels, now = levels[..., None].to(self._levels), self._levels[self.calls]
        # A pipeline may have rounded its timesteps.
        keeps_pace = levels > now * (1 - 2**-8)
        self._in_step = torch.where(keeps_pace, self._in_step + 1, 0)
        lower = self._levels * (self._levels < levels - 1e-6)
        euler = sample + (levels - lower.amax(-1, keepdim=True)) * output
        result = self.step(-output, sample, generator, None)
        merged = torch.where(self._in_step > self._memory, result.prev_sample, euler.to(sample))
        return StepOutput((merged, lambda: result.pred_original_sample))
