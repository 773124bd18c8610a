"""The model calls of an adaptive solve: counted, held inside the span, and read in any form."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property

from flowsolve.arrays.aliases import Field, Model, State
from flowsolve.equations.base import takes_float_time
from flowsolve.equations.frames import Form
from flowsolve.plans.ivp import IVP
from flowsolve.results import SolveError


class Call:
    """A wish for the model's output at (x, t). Whoever drives the solve fills in `output`."""

    __slots__ = ("output", "t", "x")
    output: State

    def __init__(self, x: State, t: float) -> None:
        self.x, self.t = x, t


class Caller:
    def __init__(self, ivp: IVP, budget: int, nodes: list[float]) -> None:
        """`nodes` is the list of accepted nodes, which grows."""
        self._ivp, self._backend, self._budget, self._nodes = ivp, ivp.backend, budget, nodes
        self._model = ivp.ode.model_on(ivp.backend)
        self._takes_float = takes_float_time(self._model)
        self._project = ivp.ode.projector(ivp.backend)
        self._wants_data = bool(ivp.recorder and ivp.recorder.wants_data)
        self.window = (-float("inf"), float("inf"))
        """The times that the model may receive."""

    @cached_property
    def _linear_term(self) -> Field | None:
        return self._ivp.ode.linear_term(self._backend)

    @contextmanager
    def prepared(self) -> Iterator[Callable[[Call], None]]:
        """`answer`, with what the calls share done once. A callback may change the model."""
        bare: Model = self._model
        prepare = None if self._wants_data else getattr(bare, "prepared", None)
        with prepare() if prepare else nullcontext(bare) as self._model:
            try:
                yield self.answer
            finally:
                self._model = bare

    def ask(self, x: State, t: float) -> Call:
        ivp, (low, high) = self._ivp, self.window
        if ivp.calls >= self._budget:
            raise self.failure(
                f"the budget of max_calls={self._budget} ran out. If the problem is stiff, use "
                'solver="bdf" or a LinearODE; else raise it, or loosen rtol= or atol=. A model '
                "that computes in bfloat16 inside needs rtol=2e-3, and in float16 rtol=2.4e-4",
                t,
            )
        ivp.calls += 1
        return Call(x, low if t < low else high if t > high else t)

    def answer(self, call: Call) -> None:
        backend = self._backend
        time = call.t if self._takes_float else backend.time(call.t)
        call.output = backend.call(self._model, call.x, time, self._ivp.kwargs)

    def read(self, call: Call, form: Form) -> State:
        """An output in the working dtype and in `form`. It may be the model's own buffer."""
        ode, backend = self._ivp.ode, self._backend
        output = backend.accept(call.output)
        if self._project:
            output = self._project(call.x, call.t, output)
        if self._wants_data and (weights := ode.data_weights(call.t)):
            self._ivp.data = backend.combine(tuple(enumerate(weights)), (call.x, output))
        conversion = ode.conversion(form, call.t)
        if conversion is None:
            raise self.failure("the model's output does not tell the velocity here", call.t)
        if conversion != (0.0, 1.0):
            return backend.combine(tuple(enumerate(conversion)), (call.x, output))
        if form == "velocity" and self._linear_term:
            return self._linear_term(call.x, call.t) + output
        return output

    def velocity(self, x: State, t: float) -> State:
        call = self.ask(x, t)
        self.answer(call)
        return self.read(call, "velocity")

    def failure(self, cause: str, t: float) -> SolveError:
        return SolveError(cause, t, len(self._nodes), self._ivp.calls)

    def stalled(self, t: float, output: State) -> SolveError:
        """The error for a step that cannot be taken, whose latest call gave `output` at t."""
        if not self._backend.is_finite(output):
            return self.failure(
                "the solution is not finite: the model returned NaN or infinity. If its input is "
                "huge, the solution blows up; if it is just outside the model's domain, lower "
                f"atol. The last good node is t = {self._nodes[-1]:.12g}",
                t,
            )
        return self.failure(
            "the step size fell to zero: the solution blows up, the model returned NaN or jumps "
            "(name the time in breaks=), or rtol= or atol= is too tight for its precision",
            t,
        )
