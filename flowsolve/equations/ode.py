"""The interface between an ODE and the solvers, and the one place that calls its model."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.types import Array, Model, Span, State, Time, Times, VectorField
from flowsolve.checks import check_no_gradient, finite_numbers
from flowsolve.equations.coordinates import (
    DATA,
    NOISE,
    Coordinates,
    Parameterisation,
    PlainCoordinates,
)
from flowsolve.equations.metadata import Metadata, schedule_of
from flowsolve.equations.propagators import ConstantGreen, Green
from flowsolve.equations.schedules import RF, Schedule

Projector = Callable[[State, Time, State], State]
"""A function from (x, t, the model's output) to the output that the solver is to use."""

NO_CONVERSION = (0.0, 1.0)
"""The weights (c, d) for which c x + d output is the output itself."""

NOMINAL_STEP = 1e-3
"""The step size that `ODE.query` is given where there is no grid."""

# An error in the output counts as magnified if it is this many times larger in the predicted data.
_MAX_ERROR_GAIN = 1000


class ODE:
    """The ODE x' = model(x, t) of a bare callable, and the base class of all other kinds.

    Where a solver or a grid needs a noise schedule, a bare callable counts as a rectified flow.
    """

    kind: ClassVar[Literal["bare", "flow", "linear"]] = "bare"
    """Tells a solver that has several families of grids and weights which one to use."""
    schedule: Schedule = RF()
    prediction = "velocity"
    default_span: Span | None = (0.0, 1.0)
    takes_next_time: ClassVar[bool] = False
    """Whether the model is also told the time at which its step ends, as a `FlowMap`'s is."""
    converts_every_output: ClassVar[bool] = False
    """Whether `conversion` changes units, and so applies even to the form that is predicted."""
    has_large_plans = False
    """Whether its plans hold arrays. If so, only its latest plan is cached, while it lives."""
    has_guessed_scale = False
    """Whether `scale` comes from the state's shape, and not from the user."""
    may_delay_first_call = False
    """Whether a solver may make its first model call a little after the first node."""

    def __init__(self, model: Model) -> None:
        if not callable(model):
            raise TypeError(
                f"the model must be a callable of (x, t), a FlowODE or a LinearODE, not {model!r}"
            )
        self.model = model

    def velocity(self, x: State, t: float, **kwargs: Any) -> State:
        """Return the velocity x' at (x, t), from one model call.

        Args:
            x: a state, as `solve` takes it.
            t: the time. Where a flow's output does not determine the velocity, such as a data
                prediction at t = 1, the model is called 1e-4 further inside [0, 1].
            **kwargs: passed to the model.

        Returns:
            The velocity, with the type, shape and dtype of x.

        Raises:
            ValueError: if t needs a gradient, or the model's output has another shape than x.

        Example:
            >>> import flowsolve as fs
            >>> fs.FlowODE(lambda x, t: 3.0, prediction="data").velocity(1.0, 0.5)
            4.0
        """
        check_no_gradient("t", t)
        backend = backend_for(x)
        self.resolve_times(backend, (t, t + 1))

        field = self.vector_field(backend, kwargs, NOMINAL_STEP)
        return backend.downcast(field(backend.start, float(t)))

    # What a solver asks while it plans

    @property
    def scale(self) -> float:
        """The data's scale, or 1 if it is not known."""
        return 1.0

    def for_shape(self, shape: tuple[int, ...]) -> "ODE":
        """Return the ODE to plan for, given the state's shape. It is asked before the cache is."""
        return self

    def for_segments(self, count: int) -> "ODE":
        """Return the ODE to plan each segment for, if breaks cut one grid into `count` of them."""
        return self

    def cache_key(self) -> Hashable | None:
        """Return all that a plan for this ODE depends on, or None if plans may not be cached."""
        return self.kind

    def choose_span(self, span: Times | None) -> Span:
        """Return the user's span as two floats, or the default span if there is none."""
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
        """Return the Green's function of the ODE's linear term."""
        return ConstantGreen(0.0)

    def coordinates(self, form: str, times: Sequence[float]) -> Coordinates:
        """Return the coordinates in which an exponential method steps through these times.

        `form` is one of `FORMS`, and matters only to flows.
        """
        return self.straight_coordinates()

    def straight_coordinates(self) -> Coordinates:
        """Return the coordinates in which the ODE's paths are closest to straight lines."""
        return PlainCoordinates()

    def adaptive_coordinates(self, span: Span) -> Coordinates:
        """Return the coordinates for an adaptive solver on this span."""
        return self.straight_coordinates()

    def check_metadata(self, metadata: Metadata) -> None:
        """Raise if the network was trained for another schedule or prediction than this ODE has."""
        if "prediction" in metadata:
            raise ValueError(
                f"this network was trained to predict {metadata['prediction']!r} on the schedule "
                f"{schedule_of(metadata).name!r}, but a bare model counts as a rectified flow's "
                "velocity; use ft.wrap(net)"
            )
        if "convention" in metadata or "clip" in metadata:
            raise ValueError(
                "this network was trained with a timestep, a sign or a clipping of its own, which "
                "a bare model does not get; use ft.wrap(net)"
            )

    def check_form(self, form: Parameterisation) -> None:
        """Raise if the model's output can never be converted to this parameterisation."""

    def conversion(self, form: Parameterisation, t: float) -> tuple[float, float] | None:
        """Return the weights (c, d) for which c x + d model(x, t) is the quantity `form`.

        The state, the output and the wanted quantity are all sums of the data and the noise:

            x      = alpha data + sigma noise
            output =     a data +     b noise
            form   =     p data +     q noise

        Cramer's rule gives (c, d). The result is None where the system is singular, such as for a
        noise prediction at alpha = 0.
        """
        if form in (self.prediction, "forcing"):
            return NO_CONVERSION

        alpha, sigma = self.schedule.scales(t)
        p, q = self.schedule.rates(t) if isinstance(form, str) else form
        if self.prediction == "velocity":
            a, b = self.schedule.rates(t)
        elif self.prediction == "score":
            a = 0.0
            b = -1 / sigma if sigma else math.nan
        else:
            a, b = {"data": DATA, "noise": NOISE, "v": (-sigma, alpha)}[self.prediction]
        if (p, q) == (a, b):
            return NO_CONVERSION

        determinant = alpha * b - sigma * a
        is_finite = abs(determinant + p + q) < math.inf  # torch.compile cannot trace `isfinite`
        if determinant == 0 or not is_finite:
            return None
        return (p * b - q * a) / determinant, (alpha * q - sigma * p) / determinant

    def query(self, form: Parameterisation, t: float, step: float) -> tuple[float, float, float]:
        """Return the time at which to call the model for the node t, and the (c, d) of that time.

        That time is t, except at a singular end. There it lies a tenth of `step` further inside.
        """
        inside = t + math.copysign(step / 10, 0.5 - t)
        candidates = (inside,) if t == 0 and self.magnifies_errors(t) else (t, inside)
        for time in candidates:
            weights = self.conversion(form, time)
            if weights is not None:
                c, d = weights
                return time, c, d
        raise ValueError(f"{self.schedule} is singular at t = {t} for {self.prediction} prediction")

    def magnifies_errors(self, t: float) -> bool:
        """Return whether a small error in the output becomes a huge one in the predicted data.

        This happens to a noise prediction where alpha is small. A gain that comes from a large
        sigma does not count: at a later time, the model would expect a smaller state than it gets.
        """
        weights = self.conversion(DATA, t)
        if weights is None:
            return True
        _, sigma = self.schedule.scales(t)
        return abs(weights[1]) > _MAX_ERROR_GAIN * max(sigma, 1) ** 2

    def data_weights(self, t: float) -> tuple[float, float] | None:
        """Return the (c, d) of the predicted data, or None if this kind of ODE predicts no data."""
        return None

    # What a solver asks while it runs

    def predicted_data(self, backend: Backend, x: State, t: Time, output: State) -> State:
        """Return the data that an output predicts, or None if this kind of ODE predicts none.

        t is a float, or a NumPy array with a time for each sample or token.
        """
        return None

    def check_state(self, backend: Backend, t: float) -> None:
        """Raise if the ODE cannot act on the backend's state."""

    def resolve_times(self, backend: Backend, nodes: Sequence[float]) -> None:
        """Make the backend pass times in a dtype that is precise enough for these nodes."""
        backend.resolve_times(nodes)

    def model_on(self, backend: Backend) -> Model:
        """Return the function to call at each query time."""
        return self.model

    def linear_term(self, backend: Backend) -> VectorField | None:
        """Return the part A x of the velocity that the model leaves out, if there is one."""
        return None

    def projector(self, backend: Backend) -> Projector | None:
        """Return the function that corrects each output before it is used, if there is one."""
        return None

    def vector_field(
        self,
        backend: Backend,
        kwargs: Mapping[str, Any],
        step: float,
        on_data: Callable[[State], None] | None = None,
    ) -> VectorField:
        """Return the whole velocity as a function of (x, t).

        `step` is as in `query`, and `on_data` as in `BoundODE`.
        """
        output = BoundODE(self, backend, kwargs, on_data).output
        linear_term = self.linear_term(backend)
        if linear_term is None:
            return output
        return lambda x, t: linear_term(x, t) + output(x, t)

    def parts(self) -> list[object]:
        """Return the callables and arrays that the velocity is made of."""
        return [self.model]


class BoundODE:
    """An ODE together with a state's backend and the keyword arguments for its model.

    A model call has three stages: `call_model`, `project` and `convert`. `output` does the first
    two. States go in and come out in the working dtype.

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

    def call_model(self, x: State, t: Time) -> State:
        """Return the model's output at (x, t), unchecked and in the model's own dtype."""
        if isinstance(t, np.ndarray):
            times: Array = t.copy()  # one for each sample, which the model may scale in place
            time = times if self._takes_float_time else self.backend.time_vector(times)
        else:
            time = t if self._takes_float_time else self.backend.time(t)
        return self.backend.call(self.model, x, time, self.kwargs)

    def project(self, x: State, t: float, raw_output: State) -> State:
        """Check an output, and apply the flow's `project`. This may return the model's buffer."""
        output = self.backend.accept(raw_output)
        if self._projector:
            output = self._projector(x, t, output)
        if self.on_data:
            self.on_data(self.ode.predicted_data(self.backend, x, t, output))
        return output

    def output(self, x: State, t: float) -> State:
        """Return the model's checked and projected output at (x, t)."""
        return self.project(x, t, self.call_model(x, t))

    def convert(self, x: State, t: float, output: State, form: Parameterisation) -> State | None:
        """Return a projected output in the parameterisation `form`, or None if t is singular."""
        weights = self.ode.conversion(form, t)
        if weights is None:
            return None
        if weights != NO_CONVERSION:
            return self.combine(*weights, x, output)
        if form == "velocity" and self._linear_term:
            return self._linear_term(x, t) + output
        return output

    def combine(self, c: float, d: float, x: State, output: State) -> State:
        """Return c x + d output, in new memory."""
        return self.backend.combine(((0, c), (1, d)), (x, output))

    @cached_property
    def _linear_term(self) -> VectorField | None:
        # A is moved to the device on first use, because exponential solvers never need it there.
        return self.ode.linear_term(self.backend)


def as_ode(ode: ODE | Model) -> ODE:
    """Return an ODE as it is, and a bare callable as the ODE whose velocity it gives."""
    return ode if isinstance(ode, ODE) else ODE(ode)


def takes_float_time(model: Model) -> bool:
    """Return whether the model asks for t as a Python float, even with a torch state."""
    return getattr(model, "takes_float_time", False)
