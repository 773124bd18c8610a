"""The kinds of ODE: a bare velocity, a model with a schedule, and x' = A(t) x + b(x, t)."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from flowsolve.backends import Backend, backend_for, to_host, untraced, wants_gradient
from flowsolve.checks import one_of, refuse_gradient
from flowsolve.constants import DeviceCopy
from flowsolve.operators import (
    Diagonal,
    Sparse,
    Weight,
    apply,
    as_operator,
    check_fits,
    dense,
    entries,
    like,
)
from flowsolve.propagators import ConstantGreen, Green, VaryingGreen
from flowsolve.schedules import RF, SCHEDULES, Schedule

Model = Callable[..., Any]
Field = Callable[[Any, float], Any]
Form = Literal["velocity", "forcing"] | tuple[float, float]
"""What a solver wants from a call: x', a LinearODE's b, or (p, q) for p data + q noise."""

DATA, NOISE = (1.0, 0.0), (0.0, 1.0)
PREDICTIONS = ("velocity", "data", "noise", "v", "score")
_MAX_VARYING_ROWS = 700  # the propagator of an A(t) solves dense systems of seven times as many


class ODE:
    """A bare callable: x' = model(x, t). Where a schedule is needed, it counts as RF."""

    schedule: Schedule = RF()
    prediction = "velocity"
    default_span: tuple[float, float] | None = (0.0, 1.0)

    def __init__(self, model: Model) -> None:
        if not callable(model):
            raise TypeError(
                f"the model must be a callable of (x, t), a FlowODE or a LinearODE, not {model!r}"
            )
        self.model = model

    def identity(self) -> Hashable:
        """What programs for this ODE are cached under."""
        return "bare"

    def green(self) -> Green:
        return ConstantGreen(0.0)

    def parts(self) -> list[Any]:
        """The callables and arrays that the velocity is made of."""
        return [self.model]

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
        if determinant == 0 or not math.isfinite(determinant + p + q):
            return None
        return (p * b - q * a) / determinant, (alpha * q - sigma * p) / determinant

    def query(self, form: Form, t: float, step: float) -> tuple[float, float, float]:
        """(time to tell the model, c, d). At a singular end, a tenth of the step further in."""
        for time in (t, t + math.copysign(step / 10, 0.5 - t)):
            if conversion := self.conversion(form, time):
                return time, *conversion
        raise ValueError(f"{self.schedule} is singular at t = {t} for {self.prediction} prediction")

    def field(self, backend: Backend, kwargs: Mapping[str, Any], step: float) -> Field:
        """The whole velocity, as a function of a state in the working dtype and a float."""
        return lambda x, t: _call(self.model, backend, x, t, kwargs)

    def resolve_times(self, backend: Backend, nodes: Sequence[float]) -> None:
        backend.resolve_times(nodes)

    def velocity(self, x: Any, t: float, **kwargs: Any) -> Any:
        """x' at (x, t)."""
        refuse_gradient("t", t)
        backend = backend_for(x)
        self.resolve_times(backend, (t, t + 1))
        return backend.narrow(self.field(backend, kwargs, 1e-3)(backend.start, float(t)))


class FlowODE(ODE):
    """The probability-flow ODE of a model that predicts velocity, data, noise, v or score."""

    def __init__(
        self, model: Model, schedule: str | Schedule = "rf", prediction: str = "velocity"
    ) -> None:
        super().__init__(model)
        self.schedule = SCHEDULES.resolve(schedule)
        self.prediction = one_of("prediction", prediction, PREDICTIONS)

    def identity(self) -> Hashable:
        return self.schedule.cache_key(), self.prediction

    def field(
        self,
        backend: Backend,
        kwargs: Mapping[str, Any],
        step: float,
        on_data: Callable[[Any], None] | None = None,
    ) -> Field:
        def velocity(x: Any, t: float) -> Any:
            t, c, d = self.query("velocity", min(max(t, 0.0), 1.0), step)
            values = x, _call(self.model, backend, x, t, kwargs)
            if on_data:
                on_data(backend.combine(tuple(enumerate(self.data_weights(t))), values))
            return backend.combine(((0, c), (1, d)), values) if (c, d) != (0, 1) else values[1]

        return velocity

    def resolve_times(self, backend: Backend, nodes: Sequence[float]) -> None:
        """A flow's times lie in [0, 1], where float32 is what its network was trained on."""

    def data_weights(self, t: float) -> tuple[float, float]:
        """(c, d) for the predicted data. Where the output cannot tell, the state stands in."""
        return self.conversion(DATA, t) or (1.0, 0.0)

    def linear(self, form: str = "data") -> "LinearODE":
        """The same flow as a `LinearODE` whose time is the log-SNR.

        data:   dx/dlambda = (dlog sigma / dlambda) x + alpha data,   G = sigma / sigma_s
        noise:  dx/dlambda = (dlog alpha / dlambda) x - sigma noise,  G = alpha / alpha_s
        """
        schedule = self.schedule
        kept = 1 if one_of("form", form, ("data", "noise")) == "data" else 0
        low, high = schedule.log_snr(0.0), schedule.log_snr(1.0)

        def time(log_snr: Any) -> float:
            if not low - 1e-5 <= float(log_snr) <= high + 1e-5:
                raise ValueError(f"log-SNR {log_snr} is outside this schedule's [{low}, {high}]")
            if 0 in schedule.scales(t := schedule.time_at(float(log_snr))):
                raise ValueError(f"at log-SNR {log_snr} the time rounds to an end; stay within 30")
            return t

        def A(log_snr: float) -> float:
            t = time(log_snr)
            logs = [r / s for r, s in zip(schedule.rates(t), schedule.scales(t), strict=True)]
            return logs[kept] / (logs[0] - logs[1])

        def b(x: Any, log_snr: Any, **kwargs: Any) -> Any:
            t, backend = time(log_snr), backend_for(x)
            alpha, sigma = schedule.scales(t)
            t, c, d = self.query((alpha, 0.0) if kept else (0.0, -sigma), t, 1e-3)
            return c * backend.start + d * _call(self.model, backend, backend.start, t, kwargs)

        def G(end: float, start: float) -> float:
            return schedule.scales(time(end))[kept] / schedule.scales(time(start))[kept]

        linear = LinearODE(A, b, propagator=G)
        linear.default_span = None
        return linear


class LinearODE(ODE):
    """x' = A(t) x + b(x, t).

    A: a number, a 1-D diagonal, a 2-D matrix on the state's last axis, `Diagonal(array)`, or a
    function of a float t that gives one. b: a function of (x, t), a constant, or None.
    `propagator(t, s)` is an optional closed form of G for an A that varies.
    """

    def __init__(
        self, A: Any, b: Any = None, *, propagator: Callable[[float, float], Any] | None = None
    ) -> None:
        self.A, self.b, self._closed_form = A, b, propagator
        self._varying = VaryingGreen(
            self._host_A, self._host_G if propagator else None, self._noise
        )
        self._green: ConstantGreen | None = None
        self._programs: dict[Hashable, Any] = {}
        self._device_A, self._device_b = DeviceCopy(), DeviceCopy()
        if not callable(A):
            as_operator(A)

    @property
    def model(self) -> Any:  # type: ignore[override]
        return self.b

    @property
    def _is_constant(self) -> bool:
        return not (callable(self.A) or self._closed_form)

    def programs(self) -> dict[Hashable, Any] | None:
        """Where to cache plans for the present A. A function may change unseen, so has none."""
        if not self._is_constant or wants_gradient(entries(as_operator(self.A))):
            return None
        self.green()
        return self._programs

    def green(self) -> Green:
        if not self._is_constant:
            return self._varying
        present = ConstantGreen(_on_host(self.A))  # compared each time: A may be trained in place
        if self._green is None or self._green != present:
            self._green, self._programs = present, {}
        return self._green

    def _host_A(self, t: float) -> Weight:
        with untraced():
            return dense(_on_host(self._A_at(t)), _MAX_VARYING_ROWS)

    def _host_G(self, t: float, s: float) -> Weight:
        with untraced():
            return dense(_on_host(self._closed_form and self._closed_form(t, s)))

    def _noise(self, t: float) -> float:
        """The relative round-off in A(t)."""
        backend = _backend_of(self._A_at(t))
        return float(backend.xp.finfo(backend.dtype).eps)

    def propagator(self, t: float, s: float) -> Any:
        """G(t, s): a number, diagonal or matrix as A is, and on A's backend."""
        refuse_gradient("a propagator's time", t, s)
        A = self._A_at((t + s) / 2)
        G = entries(self.green().propagator(float(t), float(s)))
        own = _backend_of(A)
        if own.xp is not np:
            G = own.cast(G, own.working)
        elif np.ndim(G) == 0:
            G = np.asarray(G).item()
        return Diagonal(G) if isinstance(A, Diagonal) else G

    def propagate(self, x: Any, t: float, s: float) -> Any:
        """G(t, s) applied to x."""
        refuse_gradient("a propagator's time", t, s)
        backend, G = backend_for(x), self.green().propagator(float(t), float(s))
        check_fits(G, backend.shape)
        return backend.narrow(backend.combine(((0, backend.constant(G)),), [backend.start]))

    def parts(self) -> list[Any]:
        return [self.A.values if isinstance(self.A, Diagonal) else self.A, self.b]

    def check_state(self, backend: Backend, t: float) -> None:
        A = as_operator(self._A_at(t))
        check_fits(A, backend.shape)
        backend.refuse_complex(entries(A))

    def forcing(self, backend: Backend) -> Model:
        """b as a model."""
        if callable(self.b):
            return self.b  # type: ignore[no-any-return]
        b = 0.0 if self.b is None else self.b
        b = self._device_b.on(backend, b if hasattr(b, "shape") else np.asarray(b))
        try:
            value = backend.xp.broadcast_to(backend.cast(b, backend.working), backend.shape)
        except (ValueError, RuntimeError):
            raise ValueError(
                f"b has shape {tuple(np.shape(b))}, which does not broadcast to the state's "
                f"{backend.shape}"
            ) from None
        return lambda x, t, **kwargs: value

    def field(self, backend: Backend, kwargs: Mapping[str, Any], step: float) -> Field:
        b = self.forcing(backend)
        fixed = None if callable(self.A) else self._device_A.on(backend, as_operator(self.A))

        def velocity(x: Any, t: float) -> Any:
            A = backend.constant(as_operator(self.A(t))) if fixed is None else fixed
            return apply(A, x) + _call(b, backend, x, t, kwargs)

        return velocity

    def _A_at(self, t: float) -> Any:
        return self.A(t) if callable(self.A) else self.A


def as_ode(ode: ODE | Model) -> ODE:
    return ode if isinstance(ode, ODE) else ODE(ode)


def takes_float_time(model: Any) -> bool:
    """Whether a model asks for t as a Python float on every backend."""
    return getattr(model, "takes_float_time", False)


def _call(model: Model, backend: Backend, x: Any, t: float, kwargs: Mapping[str, Any]) -> Any:
    time = t if takes_float_time(model) else backend.time(t)
    return backend.accept(backend.call(model, x, time, kwargs))


def _backend_of(A: Any) -> Backend:
    A = as_operator(A)
    return backend_for(A.values.data if isinstance(A, Sparse) else entries(A))


def _on_host(A: Any) -> Weight:
    if type(A) is float and math.isfinite(A):
        return A
    A = as_operator(A)
    if wants_gradient(entries(A)):
        raise ValueError(
            "A is traced or needs a gradient, which propagators and exponential solvers cannot "
            'give it. Use solver="rk4" or "dopri5", move the learned part of A into b, '
            "or pass A as a NumPy array"
        )
    is_sparse = isinstance(A, Sparse)
    values = to_host(A.values.data if is_sparse else entries(A))
    if not np.isfinite(values).all():
        raise ValueError("A must be finite, but holds NaN or infinity")
    if is_sparse:
        return Sparse(A.values.astype(values.dtype))
    return like(A, values) if values.ndim else values.item()
