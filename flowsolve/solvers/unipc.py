"""UniPC, and the other multistep methods that users ask for by name."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowsolve.arrays.operators import Weight
from flowsolve.checks import one_of, whole_number
from flowsolve.equations.base import ODE
from flowsolve.plans.grids import Grid, Karras, uniform
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import Eta, Solver
from flowsolve.solvers.multistep import Multistep, Window, exact_weights, polynomial_weights


def _lawson(window: Window) -> list[Weight]:
    """Adams weights on G N. It needs a moderate h A, which a flow lacks near a singular end, so
    there the newest output takes up the defect, and a constant prediction stays exact."""
    adams = polynomial_weights(window.nodes, [window.h / (k + 1) for k in range(len(window.nodes))])
    weights = [weight * window.kernel(j) for j, weight in enumerate(adams)]
    if window.in_log_snr:
        weights[0] += window.moments[0] - sum(weights)
    return weights


def _with_half(window: Window, B: Weight) -> list[Weight]:
    """The paper's update: exact, except that the slope between two outputs has the weight B / 2."""
    if len(window.nodes) != 2:
        return exact_weights(window)
    return polynomial_weights(window.nodes, [window.moments[0], B / 2])


def _bh1(window: Window) -> list[Weight]:
    return _with_half(window, window.h * window.kernel(None))


def _bh2(window: Window) -> list[Weight]:
    return _with_half(window, window.moments[0])


_VARIANTS = {"exact": exact_weights, "lawson": _lawson, "bh1": _bh1, "bh2": _bh2}


@dataclass(frozen=True)
class UniPC(PlannedSolver):
    """The unified predictor-corrector of Zhao et al. (2023), at one model call a step.

    The predictor integrates a polynomial through the last `order` outputs. The corrector redoes
    the step with the output at its end, which raises the order by one. `lower_order_final` drops
    to first order over the last steps; it defaults to on for "bh1" and "bh2", as in diffusers.
    """

    order: int = 2
    variant: str = "exact"
    form: str = "data"
    corrector: bool = True
    start: str = "ramp"
    lower_order_final: bool | None = None

    def __post_init__(self) -> None:
        whole_number("order", self.order, 1, 5)
        one_of("variant", self.variant, _VARIANTS)
        self.__dict__["convergence_order"] = self._method().order

    def _method(self) -> Multistep:
        lowered = self.lower_order_final
        lowered = self.variant.startswith("bh") if lowered is None else lowered
        order = self.order + bool(self.corrector)
        if self.start != "full":
            order = min(order, 3 if self.corrector else 2)
        weights = _VARIANTS[self.variant]
        return Multistep(
            weights,
            history=self.order,
            order=min(order, 2) if lowered else order,
            corrector=weights if self.corrector else None,
            form=self.form,
            start=self.start,
            lower_order_final=lowered,
        )

    def with_noise(self, eta: Eta) -> Solver:
        return self._method().with_noise(eta)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        return self._method().plan(ode, times)


DDIM = Multistep(exact_weights, history=1, order=1, form="data")
DPMPP = Multistep(_bh2, history=2, order=2, form="data")  # DPM-Solver++(2M) is bh2's predictor


def _adams_bashforth(window: Window) -> list[Weight]:
    """The weights for equal steps, whatever the grid: hence only first order on a rough one."""
    count = len(window.nodes)
    weights = polynomial_weights(range(0, -count, -1), [1 / (k + 1) for k in range(count)])
    return [weight * window.moments[0] for weight in weights]


class _IPNDM(Multistep):
    def default_grid(self, ode: ODE) -> Grid:
        return Karras() if ode.kind == "flow" else uniform


IPNDM = _IPNDM(_adams_bashforth, history=4, order=1, form="noise")
