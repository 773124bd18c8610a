"""The checked arguments of one adaptive solve."""

import math
from typing import Any, NamedTuple

import numpy as np

from flowsolve.arrays import trees
from flowsolve.arrays.backend import Backend
from flowsolve.arrays.conditions import shape_of
from flowsolve.arrays.host import wants_gradient
from flowsolve.arrays.types import Array
from flowsolve.checks import finite_numbers
from flowsolve.equations.breaks import Breaks
from flowsolve.plans.ivp import IVP
from flowsolve.solvers.adaptive.control import Value
from flowsolve.solvers.adaptive.method import Method
from flowsolve.solvers.adaptive.settings import Settings
from flowsolve.solvers.adaptive.tolerance import Defaults, given_atols

_INFINITE_SPAN = [100.0**k for k in range(16)]
"""An infinite span is solved in segments that end this far from its start, up to 1e30. First steps
and the default atol are scaled by a length, which one huge segment would make meaningless."""


class Times(NamedTuple):
    """One or more times that the user gave.

    Attributes:
        values: A float or a NumPy array. Under a JAX transform it may be traced, but has no
            gradient.
        source: The same as an array of the state's library, if it needs a gradient. Else None.
    """

    values: Value
    source: Array = None


class Problem:
    """What an adaptive solve is asked for.

    Attributes:
        samples: The number of samples under `per_sample`, and else None.
        start: The first time. Under `per_sample` it has an entry for each sample.
        end: The last time, likewise.
        save_times: The times in `save_at`, if it lists any. Under `per_sample` their shape is
            (count, samples).
        saves_nodes: Whether `save_at` is "nodes".
        atols: The user's atol for each array of the state, or None.
        longest_drift: The default atol follows the first velocity over the span, but at most for
            this long.
    """

    def __init__(self, method: Method, ivp: IVP) -> None:
        self.method = method
        self.ivp = ivp
        self.ode = ivp.ode
        self.backend = ivp.backend
        self.breaks = ivp.grid_spec.breaks
        self.settings = Settings.read(ivp)
        self.atols = given_atols(self.settings.atol, self.backend)

        save_at = self.settings.save_at
        self.saves_nodes = isinstance(save_at, str)
        if self.saves_nodes and save_at != "nodes":
            raise ValueError(f'save_at must be "nodes" or a list of times, not {save_at!r}')

        self.samples = self._count_samples() if self.settings.per_sample is not False else None
        self.longest_drift = math.inf
        self.start, self.end = self._read_span(self._with_finite_end(ivp.grid_spec.span))
        self.save_times: Times | None = None
        if save_at is not None and not self.saves_nodes:
            self.save_times = self._read_save_times(save_at)

    @property
    def has_callback(self) -> bool:
        """Whether the user watches each step."""
        return bool(self.ivp.recorder and self.ivp.recorder.wants_data)

    def default_tolerances(self, model_roundoff: float | None) -> Defaults:
        """Return what fills in the tolerances that the user left out."""
        return Defaults(
            self.method,
            self.backend,
            self.settings.rtol,
            model_roundoff or 0.0,
            is_flow=self.ode.kind == "flow",
        )

    def watches_dips(self, model_roundoff: float | None) -> bool:
        """Return whether to look for `Dips`. A flow's samples and a noisy model have none."""
        return self.settings.atol is None and self.ode.kind != "flow" and not model_roundoff

    def _count_samples(self) -> int:
        first_axes = {leaf.shape[:1] for leaf in self.backend.leaves}
        if len(first_axes) > 1 or first_axes & {(), (0,)}:
            raise ValueError(
                "per_sample needs one or more samples on the first axis of every array"
            )
        if self.settings.asks_for_adjoint or self.has_callback or self.saves_nodes:
            raise ValueError(
                "with per_sample no nodes are shared; leave out adjoint=, callback= and "
                'save_at="nodes"'
            )
        return self.backend.shape[0]

    def _with_finite_end(self, span: Any) -> Any:
        """Return a span, with a far time for an infinite end. Breaks are added on the way to it."""
        end = span[1] if shape_of(span)[:1] == (2,) else None
        if end is None or shape_of(end) or wants_gradient(end) or end not in (math.inf, -math.inf):
            return span
        if not any(event.terminal for event in self.settings.event):
            raise ValueError("span must be finite, unless a terminal event= ends the solve")

        # Any origin gives the right solution, so a traced start needs none of its own.
        start = _read_times("span", span[0], self.backend).values
        origin = 0.0 if _is_traced(start) else float(np.mean(start))
        *breaks, last = (origin + math.copysign(length, end) for length in _INFINITE_SPAN)
        self.breaks = Breaks.read([*self.breaks.times, *breaks], self.backend.is_double)
        self.longest_drift = _INFINITE_SPAN[0]
        self.ode.resolve_times(self.backend, (origin, breaks[0]))
        return span[0], last

    def _read_span(self, span: Any) -> tuple[Times, Times]:
        if self.samples is None and not _needs_gradient(span, self.backend):
            first, last = self.ode.choose_span(span)
            return Times(first), Times(last)

        if span is None:
            span = self.ode.choose_span(None)
        if shape_of(span)[:1] != (2,):
            raise ValueError("span must be a pair (start, end); pass other times as save_at=")
        start, end = (self._read_end(span[i]) for i in range(2))
        if not (_is_traced(start.values) or _is_traced(end.values)):
            both = np.append(start.values, end.values)
            self.ode.choose_span((both.min(), both.max()))  # raises if the ODE is not defined there
        return start, end

    def _read_end(self, end: Any) -> Times:
        values, source = _read_times("span", end, self.backend)
        if self.samples is None:
            if values.size != 1:
                raise ValueError("an end of span has several times; that needs per_sample=True")
            values = values.reshape(()) if _is_traced(values) else values.item()
            return Times(values, None if source is None else source.reshape(()))

        if values.shape not in ((), (self.samples,)):
            raise ValueError(
                f"an end of span has shape {values.shape}; give one time, or {self.samples}"
            )
        return self._for_each_sample(Times(values, source), (self.samples,))

    def _read_save_times(self, save_at: Any) -> Times:
        values, source = _read_times("save_at", save_at, self.backend)
        if values.ndim == 0:
            raise TypeError(f"save_at must be a flat sequence of numbers, not {save_at!r}")
        if values.shape[1:] not in ((), (self.samples,)):
            raise ValueError(
                f"save_at has shape {values.shape}; give a flat list of times, or with "
                "per_sample=True the shape (count, samples)"
            )
        if self.samples is None:
            return Times(values, source)

        if values.ndim == 1:
            values = values[:, None]
            source = None if source is None else source[:, None]
        return self._for_each_sample(Times(values, source), (len(values), self.samples))

    def _for_each_sample(self, times: Times, shape: tuple[int, ...]) -> Times:
        values, source = times
        if source is not None:
            source = self.backend.xp.broadcast_to(source, shape)
        return Times(values + np.zeros(shape), source)


def clip_to_span(times: Array, start: Value, end: Value, xp: Any = np) -> tuple[Array, Array]:
    """Return the times clipped to a span, and whether each lay in it but for float32's rounding.

    Far from zero that rounding may exceed the span, so it counts for at most 1e-3 of it.
    """
    low, high = xp.minimum(start, end), xp.maximum(start, end)
    slack = xp.minimum(1e-7 * xp.maximum(abs(low), abs(high)), 1e-3 * (high - low))
    clipped = xp.minimum(xp.maximum(times, low), high)
    return clipped, abs(clipped - times) <= slack


def _needs_gradient(times: Any, backend: Backend) -> bool:
    """A NumPy state cannot carry a gradient, so there the usual checks raise the error."""
    return backend.library != "numpy" and any(map(wants_gradient, trees.leaves(times)))


def _is_traced(values: Value) -> bool:
    return not isinstance(values, (float, np.ndarray))


def _read_times(name: str, times: Any, backend: Backend) -> Times:
    """Return a number, an array or nested lists of times as arrays."""
    if not _needs_gradient(times, backend):
        if not hasattr(times, "shape") and hasattr(times, "__iter__"):
            times = list(times)
        return Times(np.array(_finite_times(name, times)))

    source = _stack(times, backend.leaves[0])
    if backend.library == "jax":
        return Times(backend.detach(source), source)
    # Read from the user's own times, as the stack may have rounded them to float32.
    values = np.array(
        trees.map_leaves(lambda t: t.tolist() if hasattr(t, "tolist") else t, times), float
    )
    finite_numbers(name, values.ravel())
    return Times(values, source)


def _finite_times(name: str, times: Any) -> Any:
    if not shape_of(times):
        return finite_numbers(name, [times])[0]
    if len(times) and shape_of(times[0]):
        return [finite_numbers(name, row) for row in times]
    return finite_numbers(name, times)


def _stack(times: Any, backend: Backend) -> Array:
    if isinstance(times, (list, tuple)):
        return backend.xp.stack([_stack(entry, backend) for entry in times])
    return backend.cast(times, backend.xp.float64 if backend.is_double else backend.xp.float32)
