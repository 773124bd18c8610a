"""The initial value problem: all that a solver receives for one solve."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.noise import Rng
from flowsolve.arrays.types import Model, State, VectorField
from flowsolve.equations.ode import ODE, as_ode
from flowsolve.plans.grids import GridSpec
from flowsolve.plans.recording import Recorder
from flowsolve.solution import Solution


@dataclass(slots=True)
class IVP:
    """The arguments of one solve, and what the solver notes while it runs.

    Attributes:
        ode: The equation.
        backend: The array operations for the state. It holds the initial state, as `start`.
        grid_spec: Where the caller wants the nodes.
        kwargs: The keyword arguments for the model.
        recorder: What serves `save_at`, the callback and the progress bar, if any is asked for.
        options: The keyword arguments of `solve` that are listed in `Solver.options`.
        rng: The source of noise, for a stochastic solver.
        calls: The number of model calls so far.
        data: The data that the latest model call predicted, if a callback wants it.
        details: Further fields for the `Solution`, which a solver may set.
    """

    ode: ODE
    backend: Backend
    grid_spec: GridSpec
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    recorder: Recorder | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    rng: Rng = None
    calls: int = 0
    data: State = None
    details: Mapping[str, Any] | None = None

    def begin(self, nodes: Sequence[float], order: int | None) -> list[int]:
        """Check the initial state, and start recording. See `Recorder.begin` for the rest."""
        self.ode.resolve_times(self.backend, nodes)
        self.ode.check_state(self.backend, (nodes[0] + nodes[-1]) / 2)
        if self.recorder is None:
            return []
        if self.recorder.save_times and self.grid_spec.is_per_sample:
            raise ValueError(
                'with times for each sample, use save_at="nodes"; add other times to the grids'
            )
        return self.recorder.begin(self.ode, nodes, order, self.grid_spec.breaks)

    def velocity(self, step: float) -> VectorField:
        """Return the ODE's whole velocity f(x, t), with its model calls counted.

        At a singular end, the model is called a tenth of `step` further inside the span.
        """
        uncounted = self.ode.vector_field(self.backend, self.kwargs, step, self.on_data)

        def counted(x: State, t: float) -> State:
            self.calls += 1
            return uncounted(x, t)

        return counted

    @property
    def on_data(self) -> Callable[[State], None] | None:
        """What receives the data that each call predicts, if a callback is to be shown it."""
        return self._note_data if self.recorder and self.recorder.wants_data else None

    def _note_data(self, data: State) -> None:
        self.data = data

    def reach(self, t: float, x: State) -> None:
        """Report that a step has reached the state x at the time t."""
        if self.recorder:
            self.recorder.reach(t, x, self.data)

    def solution(self, x: State, nodes: Sequence[float]) -> Solution:
        """Return the `Solution` for this final state, which is cast to the user's dtype."""
        trajectory = self.recorder.trajectory() if self.recorder else None
        details = self.details or {}
        return Solution(
            self.backend.downcast(x), self.calls, np.array(nodes), trajectory, **details
        )


def ode_for_state(ode: ODE | Model, backend: Backend) -> ODE:
    """Return the ODE to plan for, given the shape of the state or of its largest array."""
    shape = backend.leaves[0].shape
    for leaf in backend.leaves[1:]:
        if math.prod(leaf.shape[1:]) > math.prod(shape[1:]):
            shape = leaf.shape
    return as_ode(ode).for_shape(shape)
