"""torchdiffeq's adaptive solvers, held inside the span, to a budget, and to each sample's error."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchdiffeq import odeint, odeint_adjoint

from flowsolve.backends import Backend, JaxBackend, TorchBackend
from flowsolve.checks import positive_number, whole_number
from flowsolve.ode import Field
from flowsolve.results import SolveError


def integrate(
    method: str,
    field: Field,
    first_state: Callable[[], Any],
    stops: Sequence[float],
    on_node: Callable[[float, Any], None],
    backend: Backend,
    learnables: Sequence[Any],
    reserved_calls: int,
    *,
    rtol: float = 1e-5,
    atol: float = 1e-7,
    max_calls: int = 100_000,
    adjoint: bool | Iterable[Tensor] = False,
) -> list[Any]:
    """The states at `stops`. `first_state` may call the model, so waits for the checks."""
    if isinstance(backend, JaxBackend):
        raise TypeError(f"{method} takes torch and NumPy states; for JAX use a fixed-grid solver")
    settings: dict[str, Any] = {
        "method": method,
        "rtol": rtol and positive_number("rtol", rtol),
        "atol": positive_number("atol", atol),
    }
    budget = whole_number("max_calls", max_calls)
    solver, uses_adjoint = odeint, adjoint is not False and adjoint is not None
    if uses_adjoint:
        if not isinstance(backend, TorchBackend):
            raise TypeError("adjoint= gives torch gradients, so it needs a torch state")
        solver = odeint_adjoint
        settings["adjoint_params"] = _adjoint_parameters(adjoint, learnables)
        settings["adjoint_options"] = {"max_num_steps": budget}

    function = _Function(field, backend, stops, on_node, budget, reserved_calls)
    start = torch.as_tensor(backend.cast(first_state(), backend.working))
    if start.numel() == 0:
        return [function.outward(start)] * len(stops)
    times = torch.tensor(stops, dtype=torch.float64, device=start.device)
    if uses_adjoint:
        settings["adjoint_options"]["step_t"] = times[:1]
    try:
        states = solver(
            function,
            start,
            times,
            options={"norm": _worst_sample, "step_t": times[-1:]},
            **settings,
        )
    except AssertionError as error:
        if function.in_model:
            raise
        raise SolveError(function.why_stalled()) from error
    function.calls_left = math.inf  # the adjoint pass is bounded by its steps
    return [function.outward(state) for state in states]


class _Function:
    """The velocity as torchdiffeq calls it."""

    def __init__(
        self,
        field: Field,
        backend: Backend,
        stops: Sequence[float],
        on_node: Callable[[float, Any], None],
        budget: int,
        reserved_calls: int,
    ) -> None:
        self.field, self.backend, self.on_node, self.budget = field, backend, on_node, budget
        self.low, self.high = sorted((stops[0], stops[-1]))
        self.calls_left: float = budget - reserved_calls
        self.is_torch = isinstance(backend, TorchBackend)
        self.in_model = False
        self.latest: tuple[float, Tensor] | None = None

    def outward(self, y: Tensor) -> Any:
        return y if self.is_torch else self.backend.accept(y.numpy())

    def __call__(self, time: Tensor, y: Tensor) -> Tensor:
        t = time.item()
        if not self.low <= t <= self.high:  # the first-step probe can overshoot
            t = min(max(t, self.low), self.high)
        if self.calls_left <= 0:
            raise SolveError(
                f"the budget of max_calls={self.budget} ran out at t = {t:.6g}; raise it, loosen "
                "rtol, or for a stiff problem use a LinearODE"
            )
        self.calls_left -= 1
        self.in_model = True
        velocity = self.field(self.outward(y), t)
        self.in_model = False
        if not self.is_torch:
            velocity = torch.from_numpy(
                self.backend.cast(velocity, self.backend.working, copy=True)
            )
        elif self.latest is None or self.calls_left == math.inf:
            velocity = velocity.clone()  # torchdiffeq holds the first output, and copies the rest
        self.latest = t, velocity
        return velocity  # type: ignore[no-any-return]

    def callback_accept_step(self, time: Tensor, y: Tensor, dt: Tensor) -> None:
        self.in_model = True
        self.on_node(time.item(), self.outward(y))
        self.in_model = False

    def why_stalled(self) -> str:
        assert self.latest is not None
        t, velocity = self.latest
        if not velocity.isfinite().all():
            return (
                f"the velocity is not finite near t = {t:.6g}: the model returned NaN or infinity"
            )
        return (
            f"the step size fell to zero near t = {t:.6g}: the model returned NaN, the solution "
            "blows up, or rtol is too tight for this dtype"
        )


def _worst_sample(error: Tensor) -> Tensor:
    """The largest RMS along the first axis, so that easy samples cannot hide a hard one."""
    rows = error.detach().reshape(error.shape[0] if error.ndim else 1, -1)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.max().mul_(rows.shape[1] ** -0.5)


def _adjoint_parameters(
    adjoint: bool | Iterable[Tensor], learnables: Sequence[Any]
) -> list[Tensor]:
    """The listed tensors, with those of every module and tensor that the ODE is seen to use."""
    found: list[Tensor] = []

    def search(each: Any) -> None:
        if isinstance(each, Tensor):
            found.append(each)
        elif hasattr(each, "parameters"):
            found.extend(each.parameters())
        elif isinstance(each, Mapping | list | tuple | Iterator):
            for part in each.values() if isinstance(each, Mapping) else each:
                search(part)
        elif callable(each) and adjoint is True:
            raise TypeError(
                "adjoint=True cannot see the parameters inside a plain function; list them, as in "
                "adjoint=net.parameters(), or pass adjoint=[] for the state's gradient alone"
            )

    search([adjoint, *learnables])
    return [tensor for tensor in dict.fromkeys(found) if tensor.requires_grad]
