"""UniPC, as a `Multistep` with its own weight functions. The notation is that of multistep.py."""

from collections.abc import Sequence
from dataclasses import dataclass

from flowsolve.arrays.operators import Weight
from flowsolve.checks import one_of, whole_number
from flowsolve.equations.ode import ODE
from flowsolve.plans.cache import pure
from flowsolve.plans.plan import Plan, PlannedSolver
from flowsolve.plans.solver import Eta, Solver
from flowsolve.solvers.multistep import Multistep, Window, exact_weights, polynomial_weights

_MAX_ORDER = 5


@pure
@dataclass(frozen=True)
class UniPC(PlannedSolver):
    """The unified predictor-corrector method. It makes one model call a step.

    For a flow in the default form, let D_n be the data that the model predicts at node n, and
    lambda the log-SNR. The exact step from node n is

        x_(n+1) = (sigma_(n+1) / sigma_n) x_n + sigma_(n+1) integral of exp(lambda) D dlambda

    1. Predict: replace D by the polynomial through the last `order` values D_n, D_(n-1), ...
    2. Call the model at the predicted state, which gives D_(n+1).
    3. Correct: redo the step with the polynomial that passes through D_(n+1) as well.

    The next step starts from the corrected state, and reuses D_(n+1). So the corrector raises the
    order by one, and costs no call. The last step is not corrected.

    It is from Zhao, Bai, Rao, Zhou and Lu (2023), "UniPC: A Unified Predictor-Corrector Framework
    for Fast Sampling of Diffusion Models", arXiv:2302.04867.

    Args:
        order: The number of past outputs in the predictor, from 1 to 5.
        variant: How the polynomial is integrated. "exact" does it exactly. "bh1" and "bh2" are the
            paper's two approximations, and "bh2" is diffusers' default. "lawson" applies Adams
            weights to the whole integrand.
        form: What is interpolated, for a flow: "data", "noise", or "straight" for the velocity of
            the equivalent rectified flow.
        corrector: Whether to correct each step.
        start: "ramp" begins with one output, which limits the convergence order to 3, or to 2
            without the corrector. "full" spends extra calls to begin at full order.
        lower_order_final: Whether to drop to first order over the last steps, which limits the
            convergence order to 2. By default it is on for "bh1" and "bh2", as in diffusers.

    Raises:
        ValueError: If `order` is out of range, or `variant`, `form` or `start` is unknown.

    Example:
        >>> import flowsolve as fs
        >>> def velocity(x, t):  # from standard normal noise to data of standard deviation 0.5
        ...     return (1.25 * t - 1) * x / ((1 - t) ** 2 + (t / 2) ** 2)
        >>> solution = fs.solve(fs.FlowODE(velocity), 1.0, solver=fs.UniPC(order=3), steps=50)
        >>> round(solution.x, 2), solution.calls
        (0.5, 50)
    """

    order: int = 2
    variant: str = "exact"
    form: str = "data"
    corrector: bool = True
    start: str = "ramp"
    lower_order_final: bool | None = None

    def __post_init__(self) -> None:
        whole_number("order", self.order, 1, _MAX_ORDER)
        one_of("variant", self.variant, _VARIANTS)
        object.__setattr__(self, "convergence_order", self._as_multistep().order)

    def plan(self, ode: ODE, times: Sequence[float]) -> Plan:
        """Return the plan for these nodes."""
        return self._as_multistep().plan(ode, times)

    def with_noise(self, eta: Eta) -> Solver:
        """Return the same method with DDIM's noise in its steps."""
        return self._as_multistep().with_noise(eta)

    def _as_multistep(self) -> Multistep:
        """Return the `Multistep` that these settings describe."""
        lower_order_final = self.lower_order_final
        if lower_order_final is None:
            lower_order_final = self.variant in ("bh1", "bh2")

        # UniPC's `order` counts past outputs, and `Multistep`'s is the order of convergence.
        past_outputs = self.order
        convergence_order = past_outputs + 1 if self.corrector else past_outputs
        if self.start != "full":
            convergence_order = min(convergence_order, 3 if self.corrector else 2)
        if lower_order_final:
            convergence_order = min(convergence_order, 2)

        # The corrector has the predictor's weight function. Its window holds one more node.
        weights = _VARIANTS[self.variant]
        return Multistep(
            predictor=weights,
            history=past_outputs,
            order=convergence_order,
            corrector=weights if self.corrector else None,
            form=self.form,
            start=self.start,
            lower_order_final=lower_order_final,
        )


@pure
def _bh1_weights(window: Window) -> list[Weight]:
    """Return the paper's weights for B(h) = h."""
    return _bh_weights(window, B=window.h * window.kernel(None))


@pure
def bh2_weights(window: Window) -> list[Weight]:
    """Return the paper's weights for B(h) = 1 - exp(-h)."""
    return _bh_weights(window, B=window.moments[0])


def _bh_weights(window: Window, B: Weight) -> list[Weight]:
    """Return the exact weights, except that the slope between just two outputs gets B / 2.

    With more outputs the paper solves for its coefficients, and B cancels. With two it fixes the
    one coefficient at 1/2. For a flow, this B includes the factor alpha at the step's end.
    """
    if len(window.nodes) != 2:
        return exact_weights(window)
    return polynomial_weights(window.nodes, [window.moments[0], B / 2])


@pure
def _lawson_weights(window: Window) -> list[Weight]:
    """Return the weights of Adams' method, applied to the whole integrand K N.

    They are accurate only while K changes little over a step, which fails near a flow's singular
    ends. So for a flow, the newest weight is adjusted to keep a constant prediction exact.
    """
    plain_moments = [window.h / (k + 1) for k in range(len(window.nodes))]
    adams_weights = polynomial_weights(window.nodes, plain_moments)
    weights = [weight * window.kernel(j) for j, weight in enumerate(adams_weights)]
    if window.in_log_snr:
        weights[0] += window.moments[0] - sum(weights)
    return weights


_VARIANTS = {
    "exact": exact_weights,
    "lawson": _lawson_weights,
    "bh1": _bh1_weights,
    "bh2": bh2_weights,
}
