"""Solvers without a plan: they integrate the velocity themselves, so no pipeline can drive them."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from flowsolve.checks import whole_number
from flowsolve.solvers.base import Solver


@dataclass(frozen=True)
class StepSolver(Solver):
    """Any method, from `step(f, x, t, h)`, which returns the state at t + h. It calls f(x, t)."""

    step: Callable[[Callable[[Any, float], Any], Any, float, float], Any]
    order: int

    def __post_init__(self) -> None:
        if not callable(self.step):
            raise TypeError(f"step must be a function of (f, x, t, h), not {self.step!r}")
        self.__dict__["convergence_order"] = whole_number("order", self.order)


@dataclass(frozen=True)
class Adaptive(Solver):
    """One of torchdiffeq's embedded Runge-Kutta pairs."""

    method: str
    convergence_order: int

    def load(self) -> Callable[..., Any]:
        try:
            return resolve_name("flowsolve_torch.adaptive:integrate")  # type: ignore[no-any-return]
        except ImportError as error:
            raise ImportError(
                f"{self.method} needs torch and torchdiffeq: pip install torch torchdiffeq, "
                "or install flowsolve with its [torch] extra"
            ) from error
