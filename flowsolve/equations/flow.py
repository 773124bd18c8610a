"""The ODE of a model with a schedule."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from flowsolve.arrays.aliases import Field, Model, Span, State, Time, Times
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.dispatch import backend_for
from flowsolve.checks import one_of, positive_number
from flowsolve.equations.base import ODE, evaluate
from flowsolve.equations.frames import DATA, NOISE, Frame, LogSNRFrame, StraightFrame
from flowsolve.equations.linear import LinearODE
from flowsolve.equations.records import Record, record_of, schedule_of
from flowsolve.equations.schedules import SCHEDULES, Schedule

PREDICTIONS = ("velocity", "data", "noise", "v", "score")
_UNIT_SIZE = 3 * 32 * 32 / 3**2
"""A sample of this many values has the scale 1, given that CIFAR-10's images have the scale 3."""
_LARGEST_GUESS = 8.0
"""Larger samples are latents, whose published shifts lie between 3 and about this."""
Projection = Callable[[State, float], State]


class FlowODE(ODE):
    """The probability-flow ODE of a model that predicts velocity, data, noise, v or score.

    `schedule` and `prediction` are by default those that `ft.train` recorded in the model, or else
    "rf" and "velocity".

    `shift` is the data's scale: the sigma / alpha by which about half of a sample is settled. It is
    the shift of SD3, Flux and Wan. It guides the default solver, and does not change the ODE.
    Without it, the scale is guessed from the size of a sample.

    `project(data, t)` replaces the data that each call predicts, to clip, inpaint or constrain it.
    """

    kind = "flow"

    def __init__(
        self,
        model: Model,
        schedule: str | Schedule | None = None,
        prediction: str | None = None,
        *,
        shift: float | None = None,
        project: Projection | None = None,
    ) -> None:
        super().__init__(model)
        record = record_of(model) if schedule is None or prediction is None else Record()
        settings = ("schedule", schedule), ("prediction", prediction)
        self._recorded = [(name, record.get(name)) for name, given in settings if given is None]
        self.schedule = schedule_of(record) if schedule is None else SCHEDULES.resolve(schedule)
        prediction = record.get("prediction", "velocity") if prediction is None else prediction
        self.prediction = one_of("prediction", prediction, PREDICTIONS)
        if project is not None and not callable(project):
            raise TypeError(f"project must be a function of (data, t), not {project!r}")
        self.project = project
        self.shift = None if shift is None else positive_number("shift", shift)

    @property
    def scale(self) -> float:
        return self.shift or 1.0

    def for_shape(self, shape: tuple[int, ...]) -> "FlowODE":
        """The noise that hides a picture grows with the square root of its pixel count."""
        size = math.prod(shape[1:])
        if self.shift or size <= _UNIT_SIZE:
            return self
        return self.with_shift(min(math.sqrt(size / _UNIT_SIZE), _LARGEST_GUESS))

    def with_shift(self, shift: float) -> "FlowODE":
        twin = copy.copy(self)
        twin.shift = shift
        return twin

    def cache_key(self) -> Hashable:
        return self.schedule.cache_key(), self.prediction, self.shift

    def check_record(self, record: Record) -> None:
        for name, recorded in self._recorded:
            if record.get(name) != recorded:
                raise ValueError(
                    f"the network was trained or loaded with another {name} after this ODE was "
                    "made; call ft.wrap(net) or fs.FlowODE again"
                )

    def choose_span(self, span: Times | None) -> Span:
        ends = super().choose_span(span)
        if min(ends) < 0 or max(ends) > 1:
            raise ValueError(f"a flow's times must lie in [0, 1], from noise to data, not {ends}")
        return ends

    def frame(self, form: str, times: Sequence[float]) -> Frame:
        if form == "straight":
            return self.straight_frame()
        return LogSNRFrame(self.schedule, DATA if form == "data" else NOISE)

    def straight_frame(self) -> Frame:
        return StraightFrame(self.schedule)

    def adaptive_frame(self, t: float) -> Frame:
        return StraightFrame(self.schedule, self.scale)

    def field(
        self,
        backend: Backend,
        kwargs: Mapping[str, Any],
        step: float,
        on_data: Callable[[State], None] | None = None,
    ) -> Field:
        def velocity(x: State, t: float) -> State:
            t, c, d = self.query("velocity", min(max(t, 0.0), 1.0), step)
            values = x, self._output(backend, x, t, kwargs)
            if on_data:
                on_data(backend.combine(tuple(enumerate(self.data_weights(t))), values))
            return backend.combine(((0, c), (1, d)), values) if (c, d) != (0, 1) else values[1]

        return velocity

    def projector(self, backend: Backend) -> Callable[[State, float, State], State] | None:
        return None if self.project is None else partial(self._projected, self.project, backend)

    def _projected(
        self, project: Projection, backend: Backend, x: State, t: float, output: State
    ) -> State:
        c, d = self.data_weights(t)
        if not d:  # at an end, the output says nothing of the data
            return output
        data = backend.whole(backend.combine(((0, c), (1, d)), (x, output)))
        data = backend.accept(project(data, t), "project function")
        return backend.combine(((0, -c / d), (1, 1 / d)), (x, data))

    def _output(self, backend: Backend, x: State, t: float, kwargs: Mapping[str, Any]) -> State:
        output = evaluate(self.model, backend, x, t, kwargs)
        if self.project is None:
            return output
        return self._projected(self.project, backend, x, t, output)

    def resolve_times(self, backend: Backend, nodes: Sequence[float]) -> None:
        """A flow's times lie in [0, 1], where float32 is what its network was trained on."""

    def data_weights(self, t: float) -> tuple[float, float]:
        """(c, d) for the predicted data. Where the output cannot tell, the state stands in."""
        return self.conversion(DATA, t) or (1.0, 0.0)

    def linear(self, form: str = "data") -> LinearODE:
        """The same flow as a `LinearODE` whose time is the log-SNR.

        data:   dx/dlambda = (dlog sigma / dlambda) x + alpha data,   G = sigma / sigma_s
        noise:  dx/dlambda = (dlog alpha / dlambda) x - sigma noise,  G = alpha / alpha_s
        """
        schedule = self.schedule
        kept = 1 if one_of("form", form, ("data", "noise")) == "data" else 0
        low, high = schedule.log_snr(0.0), schedule.log_snr(1.0)

        def time(log_snr: Time) -> float:
            if not low - 1e-5 <= float(log_snr) <= high + 1e-5:
                raise ValueError(f"log-SNR {log_snr} is outside this schedule's [{low}, {high}]")
            if 0 in schedule.scales(t := schedule.time_at(float(log_snr))):
                raise ValueError(f"at log-SNR {log_snr} the time rounds to an end; stay within 30")
            return t

        def A(log_snr: float) -> float:
            t = time(log_snr)
            logs = [r / s for r, s in zip(schedule.rates(t), schedule.scales(t), strict=True)]
            return logs[kept] / (logs[0] - logs[1])

        def b(x: State, log_snr: Time, **kwargs: Any) -> State:
            t, backend = time(log_snr), backend_for(x)
            alpha, sigma = schedule.scales(t)
            t, c, d = self.query((alpha, 0.0) if kept else (0.0, -sigma), t, 1e-3)
            return c * backend.start + d * self._output(backend, backend.start, t, kwargs)

        def G(end: float, start: float) -> float:
            return schedule.scales(time(end))[kept] / schedule.scales(time(start))[kept]

        linear = LinearODE(A, b, propagator=G)
        linear.default_span = None
        return linear
