"""Running plans on the model, and keeping what they saw on the host."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.host import to_host
from flowsolve.calibration.fitting import distances
from flowsolve.calibration.surrogate import Trace
from flowsolve.equations.base import ODE
from flowsolve.equations.frames import Form
from flowsolve.plans.plan import Plan
from flowsolve.plans.program import Program
from flowsolve.results import SolveError

Show = Callable[[Array, Array], None]
Batch = Callable[[Plan, Show], Array]
"""Runs a plan from its own fixed noise, shows (state, output) of each call, and returns the end."""


class Runner:
    """Counts single-sample calls in `cost`. Traces hold the outputs in `form`."""

    def __init__(self, ode: ODE, form: Form, on_call: Callable[[], Array]) -> None:
        self.ode, self.form, self._on_call = ode, form, on_call
        self.cost = 0
        self.shape: tuple[int, ...] = ()

    def ends(self, batches: Sequence[Batch], plan: Plan) -> Array:
        ends = [to_host(batch(plan, self._count)) for batch in batches]
        return np.concatenate([end.reshape(len(end), -1) for end in ends])

    def error(self, batches: Sequence[Batch], plan: Plan, truth: Array) -> float:
        try:
            return float(distances(self.ends(batches, plan), truth).mean())
        except SolveError:
            return math.inf

    def trace(self, batches: Sequence[Batch], plan: Plan, coordinates: Array) -> Trace:
        """Only `coordinates` of each sample leave the device."""

        def picked(x: Array) -> Array:
            return to_host(x.reshape(len(x), -1)[:, coordinates])

        def record(batch: Batch) -> tuple[Array, Array, Array]:
            seen = []

            def show(x: Array, output: Array) -> None:
                self._count(x, output)
                seen.append((picked(x), picked(output)))

            end = picked(batch(plan, show))
            states, outputs = map(np.array, zip(*seen, strict=True))
            return states, outputs, end

        states, outputs, end = (
            np.concatenate(part, -2) for part in zip(*map(record, batches), strict=True)
        )
        times = Program(plan, self.ode).query_times
        for call, t in enumerate(times):
            _, c, d = self.ode.query(self.form, t, 1e-3)
            outputs[call] = c * states[call] + d * outputs[call]
        return Trace(np.array(times), states, outputs, end)

    def _count(self, x: Array, output: Array) -> None:
        if self.shape and self.shape != tuple(x.shape[1:]):
            raise ValueError(
                f"the samples must be of one shape, not {self.shape} and {tuple(x.shape[1:])}; "
                "calibrate each size on its own"
            )
        self.cost, self.shape = self.cost + len(x), tuple(x.shape[1:])
        self._on_call()
