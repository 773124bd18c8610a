"""The solver of a `FlowMap`."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from flowsolve.arrays.types import State, Time
from flowsolve.equations.ode import ODE, takes_float_time
from flowsolve.plans.ivp import IVP
from flowsolve.plans.solver import SOLVERS, Eta, Solver
from flowsolve.plans.stepper import Stepper


class Jumps(Solver):
    """Takes first-order steps, and tells the model where each of them ends."""

    convergence_order = 1

    def __init__(self, ode: ODE, solver: str | Solver | None, eta: Eta) -> None:
        name = "euler" if ode.prediction == "velocity" else "ddim"
        self._method = SOLVERS.resolve(name)
        if eta or solver not in (None, "default", name, self._method):
            raise ValueError(
                "a FlowMap takes each step in one jump, and the other solvers are for models of "
                "one time; leave out solver=, eta= and rtol=, and give steps= or times="
            )

    def run(self, ivp: IVP) -> tuple[State, Sequence[float]]:
        """Call the model once for each step, and return the final state and the nodes."""
        backend = ivp.backend
        with backend.planning():
            stepper = Stepper.over(ivp, self._method.compile(ivp.ode, ivp.grid_spec))
        model = ivp.ode.model
        ends = iter(stepper.nodes[1:])

        def jump(x: State, t: Time, /, *_: Any, **kwargs: Any) -> State:
            end = next(ends)
            return ready(x, t, end if takes_float_time(model) else backend.time(end), **kwargs)

        with model.prepared() if hasattr(model, "prepared") else nullcontext(model) as ready:
            while not stepper.done:
                stepper.advance(backend.call(jump, stepper.state, stepper.t, ivp.kwargs))
        return stepper.state, stepper.nodes
