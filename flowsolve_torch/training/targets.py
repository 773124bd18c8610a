"""What a network is trained to return: the state at a time t, and the prediction that is right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flowsolve.equations.flow import FlowODE
from flowsolve.equations.metadata import Metadata, describe_schedule, metadata_of, schedule_of
from flowsolve.equations.schedules import RF, Schedule
from flowsolve.equations.targets import target_weights, trained_span
from flowsolve_torch.training.losses import along_first_axes

_SCHEDULE_TOLERANCE = 1e-4  # a stored schedule is a spline, which is about this accurate
_DATA_MINUS_NOISE = (1.0, -1.0)


class Comparison(NamedTuple):
    """The arguments of a loss."""

    output: Tensor
    target: Tensor
    x: Tensor
    t: Tensor


class Target:
    """The noise schedule and the prediction type of a flow, whose model is never used."""

    def __init__(self, flow: FlowODE) -> None:
        self.flow = flow
        is_rectified = isinstance(flow.schedule, RF)
        self.is_rectified_velocity = is_rectified and flow.prediction == "velocity"

    @staticmethod
    def of(
        net: object, schedule: str | Schedule | None = None, prediction: str | None = None
    ) -> "Target":
        """Return the target whose schedule and prediction default to those that `net` stores."""
        metadata = metadata_of(net)
        schedule = schedule or schedule_of(metadata)
        prediction = prediction or metadata.get("prediction", "velocity")
        return Target(FlowODE(lambda x, t: x, schedule, prediction))

    def metadata(self) -> Metadata:
        """Return what a network that was trained for this target must remember."""
        if self.is_rectified_velocity:
            return Metadata()

        # A schedule that was read from the metadata keeps its description, to the last digit.
        schedule = metadata_of(self.flow.model).get("schedule")
        if schedule is None or not _agree(schedule_of({"schedule": schedule}), self.flow.schedule):
            schedule = describe_schedule(self.flow.schedule)
        return Metadata(schedule=schedule, prediction=self.flow.prediction)

    def matches(self, other: "Target") -> bool:
        """Return whether both have the same prediction type and schedule."""
        has_same_prediction = self.flow.prediction == other.flow.prediction
        return has_same_prediction and _agree(other.flow.schedule, self.flow.schedule)

    def interpolate(self, data: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return x = alpha data + sigma noise, its time, and what the network should return."""
        if self.is_rectified_velocity:
            velocity = data - noise
            return torch.addcmul(noise, along_first_axes(t, data), velocity), t, velocity

        t = t.clamp(*trained_span(self.flow))
        rows = [target_weights(self.flow, time) for time in t.flatten().tolist()]
        alpha, sigma, data_weight, noise_weight = _columns(rows, t, data)
        return alpha * data + sigma * noise, t, data_weight * data + noise_weight * noise

    def compare(self, output: Tensor, target: Tensor, x: Tensor, t: Tensor) -> Comparison:
        """Return what the loss is given. A score needs a factor sigma for a finite variance."""
        if self.flow.prediction != "score":
            return Comparison(output, target, x, t)
        rows = [self.flow.schedule.scales(time) for time in t.flatten().tolist()]
        _, sigma = _columns(rows, t, x)
        return Comparison(sigma * output, sigma * target, x, t)


class StudentTarget(Target):
    """The target of a student that keeps a pretrained network's schedule and prediction type.

    Along a pair's path the data and the noise are constant, so one DDIM step is exact on it. The
    loss sees the path as the rectified flow's, x / (alpha + sigma) at the time alpha / (alpha +
    sigma). An error then counts by how far it moves the sample, whatever the network predicts.
    """

    def __init__(self, flow: FlowODE) -> None:
        super().__init__(flow)
        if flow.magnifies_errors(0.0):
            raise ValueError(
                f"at t = 0 this network's {flow.prediction} prediction does not tell the sample, "
                "so it cannot be its own student; pass another network as student="
            )

    def interpolate(self, data: Tensor, noise: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Interpolate on the path that starts at `noise`, even if alpha is not 0 there."""
        if not self.is_rectified_velocity:
            alpha, sigma = self.flow.schedule.scales(0.0)
            noise = (noise - alpha * data) / sigma
        return super().interpolate(data, noise, t)

    def compare(self, output: Tensor, target: Tensor, x: Tensor, t: Tensor) -> Comparison:
        """Return the two velocities, the state and the time of the rectified flow."""
        if self.is_rectified_velocity:
            return Comparison(output, target, x, t)

        times = t.flatten().tolist()
        conversions = [self.flow.query(_DATA_MINUS_NOISE, time, step=0.0)[1:] for time in times]
        c, d = _columns(conversions, t, x)
        alpha, sigma = _columns([self.flow.schedule.scales(time) for time in times], t, x)

        scale = alpha + sigma
        return Comparison(
            c * x + d * output, c * x + d * target, x / scale, (alpha / scale).reshape(t.shape)
        )


def _agree(first: Schedule, second: Schedule) -> bool:
    return np.allclose(first.fingerprint, second.fingerprint, atol=_SCHEDULE_TOLERANCE)


def _columns(rows: Sequence[Sequence[float]], t: Tensor, x: Tensor) -> list[Tensor]:
    """Return each column of a table with one row for each time, shaped to broadcast against x."""
    table = torch.tensor(rows, dtype=t.dtype).to(t.device)
    return [along_first_axes(column.reshape(t.shape), x) for column in table.T]
