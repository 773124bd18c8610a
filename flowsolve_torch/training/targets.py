"""What a network is trained to predict, and at which states."""

import torch
from torch import Tensor

from flowsolve.equations.flow import FlowODE
from flowsolve.equations.frames import DATA, NOISE
from flowsolve.equations.records import Record, describe_schedule, record_of, schedule_of
from flowsolve.equations.schedules import RF, Schedule

_MARGIN = 1e-5  # at an end of t, a score or a velocity may be unbounded or tell nothing


class Target:
    """A schedule and a prediction type. What is not given is what `net` remembers."""

    def __init__(
        self, net: object, schedule: str | Schedule | None = None, prediction: str | None = None
    ) -> None:
        record = record_of(net)
        self.flow = FlowODE(
            lambda x, t: x,
            schedule or schedule_of(record),
            prediction or record.get("prediction", "velocity"),
        )
        self.is_plain = isinstance(self.flow.schedule, RF) and self.flow.prediction == "velocity"

    def record(self) -> Record:
        if self.is_plain:
            return Record()
        schedule = describe_schedule(self.flow.schedule)
        return Record(schedule=schedule, prediction=self.flow.prediction)

    def mix(self, data: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state x, its time, and what the network should return there."""
        if self.is_plain:
            velocity = data - noise
            return torch.addcmul(noise, beside(t, data), velocity), t, velocity
        t = t.clamp(_MARGIN, min(self.flow.schedule.last_time, 1 - _MARGIN))
        weights = torch.tensor([self._weights(time) for time in t.tolist()], dtype=t.dtype)
        alpha, sigma, a, b = (beside(column, data) for column in weights.to(t.device).T)
        return alpha * data + sigma * noise, t, a * data + b * noise

    def _weights(self, t: float) -> tuple[float, float, float, float]:
        """Of (data, noise), in x and in the output. Solves `FlowODE`'s c x + d output = form."""
        alpha, sigma = self.flow.schedule.scales(t)
        for p, q in (DATA, NOISE):
            c, d = self.flow.conversion((p, q), t) or (0, 0)
            if d:
                return alpha, sigma, (p - c * alpha) / d, (q - c * sigma) / d
        raise ValueError(f"{self.flow.prediction} is undefined at t = {t:g}; leave that time out")

    def balanced(self, output: Tensor, target: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Both as the loss compares them. A score has a finite variance only times sigma."""
        if self.flow.prediction != "score":
            return output, target
        sigma = t.new_tensor([self.flow.schedule.scales(time)[1] for time in t.tolist()])
        return beside(sigma, output) * output, beside(sigma, target) * target


def beside(values: Tensor, x: Tensor) -> Tensor:
    """One value a sample, ready to broadcast against x."""
    return values.reshape(-1, *[1] * (x.ndim - 1)).to(x.dtype)
