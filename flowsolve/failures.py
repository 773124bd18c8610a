"""Where a solve went non-finite. Its loop reads nothing back, so a second, watched run finds it."""

from collections.abc import Callable, Mapping
from typing import Any

from flowsolve.arrays.aliases import Model, State, Time
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.dispatch import backend_for
from flowsolve.plans.recording import Recorder
from flowsolve.results import Solution, SolveError, Step

_TOO_LONG = "the solution blows up, or the steps are too long for this ODE and more are needed"


def locate_failure(
    x: State, failed: Solution, rerun: Callable[[Backend, Recorder], object]
) -> SolveError:
    """The error for the first model output or state, from the start x, that is not finite."""
    backend = backend_for(x)
    if not backend.is_finite(backend.start):
        return bad_start(float(failed.times[0]))
    watch = _Watch(backend)
    try:
        rerun(backend, Recorder(backend, None, watch.on_step, False))
    except SolveError as error:
        return error
    return SolveError(
        "the solution is not finite, though a second run was: the model is random or keeps a "
        "state, and returned NaN or infinity before the end",
        t=float(failed.times[-1]),
        step=len(failed.times) - 1,
        calls=failed.calls,
    )


def bad_start(t: float) -> SolveError:
    return SolveError("the initial state is not finite: it holds NaN or infinity", t, 0, 0)


class _Watch:
    """Checks each model call that a backend makes, and each node."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._call = backend, backend.call
        self._step, self._calls = 1, 0
        backend.call = self.call  # type: ignore[method-assign]

    def call(self, model: Model, x: State, t: Time, kwargs: Mapping[str, Any]) -> State:
        time = float(t)
        self._check_state(self._backend.narrow(x), time)
        output = self._backend.accept(self._call(model, x, t, kwargs))
        self._calls += 1
        if not self._backend.is_finite(output):
            cause = "the solution is not finite: the model returned NaN or infinity. Check it there"
            raise SolveError(f"{cause}; if its input is huge, {_TOO_LONG}", time, *self._progress)
        return output

    def on_step(self, step: Step) -> None:
        self._check_state(step.x, step.t)
        self._step = step.index + 1

    @property
    def _progress(self) -> tuple[int, int]:
        return self._step, self._calls

    def _check_state(self, x: State, t: float) -> None:
        backend = self._backend
        if not backend.is_finite(x):
            cause = "use a wider dtype" if backend.is_narrow else _TOO_LONG
            raise SolveError(
                f"the state is not finite in {backend.dtype}: {cause}", t, *self._progress
            )
