"""What every ODE answers, as a bare velocity answers it. Other kinds override what differs."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, Literal

from flowsolve.arrays.aliases import Field, Model, Span, State, Times
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.dispatch import backend_for
from flowsolve.checks import finite_numbers, refuse_gradient
from flowsolve.equations.frames import DATA, NOISE, Form, Frame, PlainFrame
from flowsolve.equations.propagators import ConstantGreen, Green
from flowsolve.equations.records import Record, schedule_of
from flowsolve.equations.schedules import RF, Schedule

_LARGEST_GAIN = 1000  # from an error in the output to one in the predicted data


class ODE:
    """A bare callable: x' = model(x, t). Where a schedule is needed, it counts as RF."""

    kind: ClassVar[Literal["bare", "flow", "linear"]] = "bare"
    """Which family of grids and weights suits it, for a solver that has several."""
    schedule: Schedule = RF()
    prediction = "velocity"
    default_span: Span | None = (0.0, 1.0)
    has_large_plans = False
    """Whether its plans hold arrays. Then only the latest is cached, while the ODE lives."""

    def __init__(self, model: Model) -> None:
        if not callable(model):
            raise TypeError(
                f"the model must be a callable of (x, t), a FlowODE or a LinearODE, not {model!r}"
            )
        self.model = model

    def velocity(self, x: State, t: float, **kwargs: Any) -> State:
        """x' at (x, t)."""
        refuse_gradient("t", t)
        backend = backend_for(x)
        self.resolve_times(backend, (t, t + 1))
        return backend.narrow(self.field(backend, kwargs, 1e-3)(backend.start, float(t)))

    # What planning asks.

    @property
    def scale(self) -> float:
        """The data's scale, as far as it is known."""
        return 1.0

    def for_shape(self, shape: tuple[int, ...]) -> "ODE":
        """The ODE to plan for, given the state's shape. Asked once, before the cache is read."""
        return self

    def for_stretches(self, count: int) -> "ODE":
        """The ODE to plan each of this many stretches for, which breaks cut from one grid."""
        return self

    def cache_key(self) -> Hashable | None:
        """All that a plan for this ODE depends on; None if that may change unseen."""
        return self.kind

    def choose_span(self, span: Times | None) -> Span:
        ends = self.default_span if span is None else finite_numbers("span", span)
        if ends is None:
            raise ValueError(
                "this ODE's time is the log-SNR; say where to solve, as in span=(-5, 5)"
            )
        if len(ends) != 2:
            raise ValueError(
                f"span must be (start, end), not {span!r}; pass a grid's nodes as times="
            )
        return ends[0], ends[1]

    def green(self) -> Green:
        return ConstantGreen(0.0)

    def frame(self, form: str, times: Sequence[float]) -> Frame:
        """The ODE as an exponential method sees it. `form` matters only to flows."""
        return self.straight_frame()

    def straight_frame(self) -> Frame:
        """The coordinates in which its paths are nearest to straight."""
        return PlainFrame()

    def adaptive_frame(self, t: float) -> Frame:
        """The frame for a solver that chooses its steps, on a span around t."""
        return self.straight_frame()

    def check_record(self, record: Record) -> None:
        """Refuse a network that training left on another path than this ODE assumes."""
        if "prediction" in record:
            raise ValueError(
                f"this network was trained to predict {record['prediction']!r} on the schedule "
                f"{schedule_of(record).name!r}, but a bare model counts as a rectified flow's "
                "velocity; use ft.wrap(net)"
            )

    def check_form(self, form: Form) -> None:
        """Refuse a plan whose rows want what the model's output cannot be turned into."""

    def conversion(self, form: Form, t: float) -> tuple[float, float] | None:
        """(c, d) such that c x + d model(x, t) is `form`; None where the output cannot tell."""
        if form in (self.prediction, "forcing"):
            return 0.0, 1.0
        alpha, sigma = self.schedule.scales(t)
        p, q = self.schedule.rates(t) if isinstance(form, str) else form
        if self.prediction == "velocity":
            a, b = self.schedule.rates(t)
        elif self.prediction == "score":
            a, b = 0.0, -1 / sigma if sigma else math.nan
        else:
            a, b = {"data": DATA, "noise": NOISE, "v": (-sigma, alpha)}[self.prediction]
        if (p, q) == (a, b):
            return 0.0, 1.0
        determinant = alpha * b - sigma * a
        if determinant == 0 or not abs(determinant + p + q) < math.inf:  # `isfinite` is not traced
            return None
        return (p * b - q * a) / determinant, (alpha * q - sigma * p) / determinant

    def query(self, form: Form, t: float, step: float) -> tuple[float, float, float]:
        """(the model's time, c, d). At a singular end, a tenth of the step further in."""
        inside = t + math.copysign(step / 10, 0.5 - t)
        for time in (inside,) if t == 0 and self.magnifies_errors(t) else (t, inside):
            if conversion := self.conversion(form, time):
                return time, *conversion
        raise ValueError(f"{self.schedule} is singular at t = {t} for {self.prediction} prediction")

    def magnifies_errors(self, t: float) -> bool:
        """Whether the output says next to nothing about the data, as noise does at pure noise.

        That takes a small alpha. Where the gain comes from a large sigma, a later time would
        expect a smaller state.
        """
        conversion, sigma = self.conversion(DATA, t), self.schedule.scales(t)[1]
        return conversion is None or abs(conversion[1]) > _LARGEST_GAIN * max(sigma, 1) ** 2

    def data_weights(self, t: float) -> tuple[float, float] | None:
        """(c, d) for the predicted data; None if the model predicts none."""
        return None

    # What a run asks.

    def check_state(self, backend: Backend, t: float) -> None:
        """Refuse a state that the ODE cannot act on."""

    def resolve_times(self, backend: Backend, nodes: Sequence[float]) -> None:
        backend.resolve_times(nodes)

    def model_on(self, backend: Backend) -> Model:
        """What is called at each query time."""
        return self.model

    def linear_term(self, backend: Backend) -> Field | None:
        """The part of the velocity that the model leaves out, if any."""
        return None

    def projector(self, backend: Backend) -> Callable[[State, float, State], State] | None:
        """From (x, t, output) to the output that the solver is to use, if that is another."""
        return None

    def field(
        self,
        backend: Backend,
        kwargs: Mapping[str, Any],
        step: float,
        on_data: Callable[[State], None] | None = None,
    ) -> Field:
        """The whole velocity. `step` is as in `query`, and `on_data` gets each predicted data."""
        return BoundODE(self, backend, kwargs, on_data).velocity

    def parts(self) -> list[object]:
        """The callables and arrays that the velocity is made of."""
        return [self.model]


class BoundODE:
    """An ODE together with a state's backend and the keyword arguments for its model.

    A model call has three stages: `call_model`, `project` and `convert`. `output` does the first
    two, and `velocity` all three. States go in and come out in the working dtype.

    Attributes:
        model: what is called. It may be replaced, such as by the result of `model.prepared()`.
        on_data: if given, `project` passes it the data that each output predicts.
    """

    def __init__(
        self,
        ode: ODE,
        backend: Backend,
        kwargs: Mapping[str, Any],
        on_data: Callable[[State], None] | None = None,
    ) -> None:
        self.ode = ode
        self.backend = backend
        self.kwargs = kwargs
        self.on_data = on_data
        self.model = ode.model_on(backend)
        self._takes_float_time = takes_float_time(self.model)
        self._projector = ode.projector(backend)
        self._linear_term: Field | None = None
        self._needs_linear_term = ode.kind == "linear"

    def call_model(self, x: State, t: float) -> State:
        """Return the model's output at (x, t), unchecked and in the model's own dtype."""
        time = t if self._takes_float_time else self.backend.time(t)
        return self.backend.call(self.model, x, time, self.kwargs)

    def project(self, x: State, t: float, raw_output: State) -> State:
        """Check an output, and apply the flow's `project`. This may return the model's buffer."""
        output = self.backend.accept(raw_output)
        if self._projector:
            output = self._projector(x, t, output)
        if self.on_data:
            weights = self.ode.data_weights(t)
            if weights:
                self.on_data(self._weighted_sum(weights, x, output))
        return output

    def output(self, x: State, t: float) -> State:
        """Return the model's checked and projected output at (x, t)."""
        return self.project(x, t, self.call_model(x, t))

    def convert(self, x: State, t: float, output: State, form: Form) -> State | None:
        """Return a projected output in the parameterisation `form`, or None if t is singular."""
        weights = self.ode.conversion(form, t)
        if weights is None:
            return None
        if weights != (0.0, 1.0):
            return self._weighted_sum(weights, x, output)
        if self._needs_linear_term and form == "velocity":
            return self._apply_linear_term(x, t) + output
        return output

    def velocity(self, x: State, t: float) -> State:
        """Return x' at (x, t). The time must not be a singular end; see `ODE.query`."""
        return self.convert(x, t, self.output(x, t), "velocity")

    def _weighted_sum(self, weights: tuple[float, float], x: State, output: State) -> State:
        return self.backend.combine(((0, weights[0]), (1, weights[1])), (x, output))

    def _apply_linear_term(self, x: State, t: float) -> State:
        # A is moved to the device on first use, because exponential solvers never need it there.
        if self._linear_term is None:
            self._linear_term = self.ode.linear_term(self.backend)
        assert self._linear_term is not None
        return self._linear_term(x, t)


def as_ode(ode: ODE | Model) -> ODE:
    return ode if isinstance(ode, ODE) else ODE(ode)


def takes_float_time(model: Model) -> bool:
    return getattr(model, "takes_float_time", False)


def evaluate(
    model: Model, backend: Backend, x: State, t: float, kwargs: Mapping[str, Any]
) -> State:
    """One checked call, from and to the working dtype."""
    time = t if takes_float_time(model) else backend.time(t)
    return backend.accept(backend.call(model, x, time, kwargs))
