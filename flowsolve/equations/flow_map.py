"""Flow maps: networks of two times, which jump along a flow from the one time to the other."""

from typing import Any

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.types import Model, State, Time
from flowsolve.checks import one_of
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.ode import takes_float_time
from flowsolve.equations.schedules import Schedule


class FlowMap(FlowODE):
    """A network of two times, such as a MeanFlow, shortcut or consistency-trajectory model.

    `model(x, t, t_next)` is the flow's mean velocity between the two times. So one model call
    takes a step of any length, and a solve may have any number of steps:

        x <- x + (t_next - t) model(x, t, t_next)

    See Geng, Deng, Bai, Kolter and He, "Mean Flows for One-step Generative Modeling"
    (arXiv:2505.13447).

    Args:
        model: a function `model(x, t, t_next, **kwargs)` whose output has the shape of x. It gets
            both times in the same type. As everywhere here, 0 is the noise and 1 is the data.
        schedule: the flow's noise schedule, as in `FlowODE`.
        prediction: "velocity" for the step above. "data" for a model that returns the data with
            which DDIM's step lands on the path, as a consistency-trajectory model does.

    Raises:
        TypeError: if `model` is not callable.
        ValueError: if the schedule or the prediction is unknown.

    Example:
        The flow x' = x, at any number of steps:

        >>> import math
        >>> import flowsolve as fs
        >>> def mean_velocity(x, t, t_next):
        ...     return x * math.expm1(t_next - t) / (t_next - t)
        >>> [round(fs.solve(fs.FlowMap(mean_velocity), 1.0, steps=n).x, 6) for n in (1, 2, 7)]
        [2.718282, 2.718282, 2.718282]
    """

    takes_next_time = True

    def __init__(
        self, model: Model, schedule: str | Schedule | None = None, prediction: str = "velocity"
    ) -> None:
        super().__init__(model, schedule, one_of("prediction", prediction, ("velocity", "data")))

    def model_on(self, backend: Backend) -> Model:
        """Return the model with both times equal, where it gives the flow's own prediction."""
        return _AtOneTime(self.model)


class WithNextTime:
    """A model of two times, as the model of one time that it is in a step that ends at t_next."""

    def __init__(self, model: Model, t_next: Time) -> None:
        self._model = model
        self._t_next = t_next
        self.copies_state = getattr(model, "copies_state", False)

    def __call__(self, x: State, t: Time, /, *_: Any, **kwargs: Any) -> State:
        return self._model(x, t, self._t_next, **kwargs)


class _AtOneTime:
    """A model of two times, as the model of one time that it is over a step of length zero."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.takes_float_time = takes_float_time(model)

    def __call__(self, x: State, t: Time, /, *_: Any, **kwargs: Any) -> State:
        return self._model(x, t, 1 * t, **kwargs)  # a copy, as a model may scale a time in place
