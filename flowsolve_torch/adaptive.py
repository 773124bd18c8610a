"""torchdiffeq's adaptive solvers, held inside the span, to a budget, and to each sample's error."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torchdiffeq import odeint, odeint_adjoint

from flowsolve.arrays.aliases import Field, State
from flowsolve.arrays.backends import Backend
from flowsolve.checks import positive_number, whole_number
from flowsolve.failures import bad_start
from flowsolve.results import SolveError
from flowsolve_torch.packing import Packing

_CAUTION = {"fehlberg2": 100.0}
"""By how much a method underestimates its error. Its default tolerances are that much tighter."""


def integrate(
    method: str,
    field: Field,
    first_state: Callable[[], State],
    stops: Sequence[float],
    on_node: Callable[[float, State], None],
    backend: Backend,
    learnables: Sequence[object],
    reserved_calls: int,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    max_calls: int = 100_000,
    adjoint: bool | Iterable[Tensor] = False,
) -> list[State]:
    """The states at `stops`. `first_state` may call the model, so waits for the checks."""
    if backend.library == "jax":
        raise TypeError(f"{method} takes torch and NumPy states; for JAX use a fixed-grid solver")
    caution = _CAUTION.get(method, 1.0)
    settings: dict[str, Any] = {
        "method": method,
        "rtol": 1e-5 / caution if rtol is None else rtol and positive_number("rtol", rtol),
    }
    atol = None if atol is None else positive_number("atol", atol)
    budget = whole_number("max_calls", max_calls)
    solver, uses_adjoint = odeint, adjoint is not False and adjoint is not None
    if uses_adjoint:
        if backend.library != "torch":
            raise TypeError("adjoint= gives torch gradients, so it needs a torch state")
        solver = odeint_adjoint
        settings["adjoint_params"] = _adjoint_parameters(adjoint, learnables)

    packing = Packing(backend)
    function = _Function(field, packing, stops, on_node, budget, reserved_calls)
    start = packing.pack(first_state())
    if start.numel() == 0:
        return [packing.unpack(start)] * len(stops)
    if not start.isfinite().all():
        raise bad_start(stops[0])
    dtype = backend.widest_float if backend.library == "torch" else torch.float64
    times = torch.tensor([t - function.origin for t in stops], dtype=dtype, device=start.device)
    settings["atol"] = atol or _default_atol(function, start, times) / caution
    if uses_adjoint:
        # The backward pass runs in torchdiffeq's own time, which is negated for a falling span.
        first = times[:1] if stops[0] < stops[-1] else -times[:1]
        settings["adjoint_options"] = {"max_num_steps": budget, "step_t": first, "dtype": dtype}
        settings["adjoint_atol"] = atol or settings["atol"].max()
    # torchdiffeq interpolates by a quartic, which cannot follow the long steps of dopri8.
    landings = times[1:] if method == "dopri8" else times[-1:]
    norm = partial(_worst_array, packing) if packing.is_flat else _worst_sample
    options = {"norm": norm, "step_t": landings, "dtype": dtype}
    try:
        states = solver(function, start, times, options=options, **settings)
    except AssertionError as error:
        if function.in_model:
            raise
        raise function.stalled() from error
    function.is_backward = True
    return [packing.unpack(state) for state in states]


class _Function:
    """The velocity as torchdiffeq calls it.

    torchdiffeq rounds its time to the state's dtype, so that time counts from `origin`, the point
    of the span that is nearest to zero.
    """

    def __init__(
        self,
        field: Field,
        packing: Packing,
        stops: Sequence[float],
        on_node: Callable[[float, State], None],
        budget: int,
        reserved_calls: int,
    ) -> None:
        self.field, self.packing, self.on_node, self.budget = field, packing, on_node, budget
        self.low, self.high = sorted((stops[0], stops[-1]))
        self.origin = min(max(0.0, self.low), self.high)
        self.node, self.steps, self.calls = stops[0], 0, 0
        self.allowed = budget - reserved_calls
        self.in_model = self.is_backward = False
        self.latest: tuple[float, Tensor] | None = None

    def __call__(self, time: Tensor, y: Tensor) -> Tensor:
        t = self.origin + time.item()
        if not self.low <= t <= self.high:  # the first-step probe can overshoot
            t = min(max(t, self.low), self.high)
        if self.calls >= self.allowed and not self.is_backward:  # which is bounded by its steps
            raise self._failure(
                f"the budget of max_calls={self.budget} ran out; raise it, loosen rtol or atol, "
                "or for a stiff problem use a LinearODE",
                t,
            )
        self.calls += 1
        self.in_model = True
        output = self.field(self.packing.unpack(y), t)
        self.in_model = False
        velocity = self.packing.pack(output)
        if self.latest is None or self.is_backward:
            velocity = velocity.clone()  # torchdiffeq holds the first output, and copies the rest
        self.latest = t, velocity
        return velocity

    def probe(self, time: Tensor, y: Tensor) -> Tensor:
        """A call before torchdiffeq's first."""
        velocity, self.latest = self(time, y).detach(), None
        return velocity

    def callback_accept_step(self, time: Tensor, y: Tensor, dt: Tensor) -> None:
        self.in_model = True
        self.node = self.origin + time.item() if self.steps else self.node
        self.on_node(self.node, self.packing.unpack(y))
        self.in_model = False
        self.steps += 1

    def stalled(self) -> SolveError:
        assert self.latest is not None
        t, velocity = self.latest
        if not velocity.isfinite().all():
            return self._failure(
                "the solution is not finite: the model returned NaN or infinity. "
                f"The last good step began at t = {self.node:.12g}",
                t,
            )
        return self._failure(
            "the step size fell to zero: the model returned NaN, the solution blows up, "
            "or rtol or atol is too tight for this dtype",
            t,
        )

    def _failure(self, cause: str, t: float) -> SolveError:
        return SolveError(cause, t, self.steps + 1, self.calls)


def _rows(x: Tensor) -> Tensor:
    return x.detach().reshape(x.shape[0] if x.ndim else 1, -1)


def _default_atol(function: _Function, start: Tensor, times: Tensor) -> Tensor:
    """An absolute tolerance for each array and sample, from its size."""
    packing, length = function.packing, times[-1] - times[0]

    @cache
    def probes() -> list[Sequence[Tensor]]:
        shares = 0.03, 0.41, 0.83
        return [packing.parts(function.probe(times[0] + s * length, start)) for s in shares]

    def sample_sizes(index: int, x: Tensor) -> Tensor:
        """Each sample's largest entry or, if all start from nothing, how far it drifts."""
        sizes = _rows(x).abs().amax(1)
        if sizes.max() > 1e-6:
            return sizes
        speeds = torch.stack([_rows(each[index]).abs().amax(1) for each in probes()]).amax(0)
        drifts = (speeds * length.abs()).nan_to_num(1.0)
        return sizes if sizes.max() > 1e-9 * drifts.max() else drifts

    parts = packing.parts(start)
    each = [_atol_for(sample_sizes(index, x), x) for index, x in enumerate(parts)]
    if not packing.is_flat:
        return each[0]
    return torch.cat([atol.expand(x.shape).flatten() for atol, x in zip(each, parts, strict=True)])


def _atol_for(sizes: Tensor, start: Tensor) -> Tensor:
    """1e-7 of each sample's size, up to a size of 1, but above the largest sample's round-off."""
    largest = min(sizes.max().item(), 1.0) or 1.0
    sizes = sizes.where(sizes > 1e-14 * largest, largest).clamp(1e-7 * largest, largest)
    atol = (1e-7 * sizes).clamp(min=100 * torch.finfo(sizes.dtype).tiny)
    if atol.min() == atol.max():
        return atol[0]  # a scalar leaves the error estimate in the state's dtype
    return atol.reshape(-1, *[1] * (start.ndim - 1))


def _worst_sample(error: Tensor) -> Tensor:
    """The largest RMS along the first axis, so that easy samples cannot hide a hard one."""
    rows = _rows(error)
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1)
    return norms.max().mul_(rows.shape[1] ** -0.5)


def _worst_array(packing: Packing, error: Tensor) -> Tensor:
    return reduce(torch.maximum, map(_worst_sample, packing.parts(error)))


def _adjoint_parameters(
    adjoint: bool | Iterable[Tensor], learnables: Sequence[object]
) -> list[Tensor]:
    """The listed tensors, with those of every module and tensor that the ODE is seen to use."""
    found: list[Tensor] = []

    def search(each: object) -> None:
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
