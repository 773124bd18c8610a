"""An initial value problem: all that a solver is handed for one solve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flowsolve.arrays.aliases import Field, State
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.noise import Rng
from flowsolve.equations.base import ODE
from flowsolve.plans.layout import Layout
from flowsolve.plans.recording import Recorder
from flowsolve.results import Solution


@dataclass(slots=True)
class IVP:
    ode: ODE
    backend: Backend
    """It holds the initial state, as `start`."""
    layout: Layout
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """For the model."""
    recorder: Recorder | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """For the solver."""
    rng: Rng = None
    """For a plan with noise."""
    calls: int = 0
    data: State = None
    """What the latest call of `velocity` predicted, if a callback wants it."""
    details: Mapping[str, Any] | None = None
    """Further fields of the `Solution`."""

    def begin(self, nodes: Sequence[float], order: int | None) -> list[int]:
        """Check and record the start. `order` and the result are as in `Recorder.begin`."""
        self.ode.resolve_times(self.backend, nodes)
        self.ode.check_state(self.backend, (nodes[0] + nodes[-1]) / 2)
        recorder = self.recorder
        return recorder.begin(self.ode, nodes, order, self.layout.breaks) if recorder else []

    def velocity(self, step: float) -> Field:
        """The ODE's field, with its calls counted."""
        on_data = self._note_data if self.recorder and self.recorder.wants_data else None
        uncounted = self.ode.field(self.backend, self.kwargs, step, on_data)

        def counted(x: State, t: float) -> State:
            self.calls += 1
            return uncounted(x, t)

        return counted

    def _note_data(self, data: State) -> None:
        self.data = data

    def reach(self, t: float, x: State) -> None:
        """Report a node."""
        if self.recorder:
            self.recorder.reach(t, x, self.data)

    def solution(self, x: State, nodes: Sequence[float]) -> Solution:
        trajectory = self.recorder.trajectory() if self.recorder else None
        x = self.backend.narrow(x)
        return Solution(x, self.calls, np.array(nodes), trajectory, **self.details or {})
