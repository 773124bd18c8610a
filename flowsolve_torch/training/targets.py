"""What a network is trained to predict, and at which states."""

import numpy as np
import torch
from torch import Tensor

from flowsolve.equations.flow import FlowODE
from flowsolve.equations.records import Record, describe_schedule, record_of, schedule_of
from flowsolve.equations.schedules import RF, Schedule
from flowsolve.equations.targets import target_weights, trained_span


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

    def is_kept_by(self, net: object) -> bool:
        kept = Target(net).flow
        return kept.prediction == self.flow.prediction and np.allclose(
            kept.schedule.fingerprint, self.flow.schedule.fingerprint, atol=1e-4
        )

    def mix(self, data: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The state x, its time, and what the network should return there."""
        if self.is_plain:
            velocity = data - noise
            return torch.addcmul(noise, beside(t, data), velocity), t, velocity
        t = t.clamp(*trained_span(self.flow))
        weights = torch.tensor(
            [target_weights(self.flow, time) for time in t.tolist()], dtype=t.dtype
        )
        alpha, sigma, a, b = (beside(column, data) for column in weights.to(t.device).T)
        return alpha * data + sigma * noise, t, a * data + b * noise

    def balanced(self, output: Tensor, target: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Both as the loss compares them. A score has a finite variance only times sigma."""
        if self.flow.prediction != "score":
            return output, target
        sigma = t.new_tensor([self.flow.schedule.scales(time)[1] for time in t.tolist()])
        return beside(sigma, output) * output, beside(sigma, target) * target


def beside(values: Tensor, x: Tensor) -> Tensor:
    """One value a sample, ready to broadcast against x."""
    return values.reshape(-1, *[1] * (x.ndim - 1)).to(x.dtype)
