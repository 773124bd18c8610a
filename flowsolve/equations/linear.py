"""x' = A(t) x + b(x, t), with the Green's function of A."""

import copy
import math
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import mul

import numpy as np

from flowsolve.arrays.aliases import Field, Model, State, Times
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.constants import DeviceCopy
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.host import to_host, untraced, wants_gradient
from flowsolve.arrays.operators import (
    Diagonal,
    Sparse,
    Weight,
    as_operator,
    dense,
    entries,
    is_operator,
    like,
    same_entries,
)
from flowsolve.checks import refuse_gradient
from flowsolve.equations.actions import ActionGreen
from flowsolve.equations.base import ODE
from flowsolve.equations.breaks import Breaks
from flowsolve.equations.frames import DeferredFrame, Form, Frame
from flowsolve.equations.propagators import ConstantGreen, Green, VaryingGreen
from flowsolve.equations.records import Record

_MAX_VARYING_ROWS = 700  # the propagator of an A(t) solves dense systems of seven times as many
_MAX_TINY_ROWS = 32  # a dense product costs less than a call to a sparse one, at any stiffness
_MAX_SYMMETRIC_ROWS = 512  # diagonalising costs about as much as ten stiff steps by products


class LinearODE(ODE):
    """x' = A(t) x + b(x, t).

    A: a number, a 1-D diagonal, a matrix on the state's last axis (dense, sparse or a
    `LinearOperator`), `Diagonal(array)`, or a function of a float t that gives one.
    b: a function of (x, t), a constant, or None.
    `propagator(t, s)` is an optional closed form of G for an A that varies.
    """

    kind = "linear"
    has_large_plans = True
    _stretches = 1

    def __init__(
        self,
        A: Weight,
        b: Model | State = None,
        *,
        propagator: Callable[[float, float], Weight] | None = None,
    ) -> None:
        self.A, self.b, self._closed_form = A, b, propagator
        self._green: ConstantGreen | None = None
        self._seen: Weight = None
        self._changes = 0
        """How often A has been seen to change."""
        self._device_A, self._device_b = DeviceCopy(), DeviceCopy()
        if not self._varies:
            as_operator(A)

    @property
    def model(self) -> Model | State:  # type: ignore[override]
        return self.b

    @property
    def _varies(self) -> bool:
        return callable(self.A) and not is_operator(self.A)

    @property
    def _is_constant(self) -> bool:
        return not (self._varies or self._closed_form)

    def for_stretches(self, count: int) -> "LinearODE":
        self.green()  # so that the copy shares the factorisation
        twin = copy.copy(self)
        twin._stretches = count
        return twin

    def cache_key(self) -> Hashable | None:
        if not self._is_constant or wants_gradient(entries(as_operator(self.A))):
            return None
        self.green()
        return self._changes

    def frame(self, form: str, times: Sequence[float]) -> Frame:
        frame = Frame(self.green(), "forcing")
        is_large = frame.outgrows_memory(times, self._stretches)
        return DeferredFrame(self.green(), "forcing") if is_large else frame

    def adaptive_frame(self, t: float) -> Frame:
        """An A that has no Green's function here is left in the velocity."""
        A = as_operator(self._A_at(t))
        is_too_large = isinstance(A, Sparse) and A.values.shape[0] > _MAX_VARYING_ROWS
        if wants_gradient(entries(A)) or (is_too_large and not self._is_constant):
            return self.straight_frame()
        return Frame(self.green(), "forcing", shares_steps=False)

    def check_record(self, record: Record) -> None:
        """b may be any network."""

    def check_form(self, form: Form) -> None:
        if isinstance(form, tuple):
            raise ValueError("this plan was made for a flow; make a plan for this LinearODE")

    def green(self) -> Green:
        if not self._is_constant:
            closed_form = self._host_G if self._closed_form else None
            return VaryingGreen(self._host_A, closed_form, self._noise)
        # A is compared each time, as it may be trained in place. On the host that needs no copy.
        is_on_host = type(self.A) is np.ndarray or hasattr(self.A, "toarray")
        if self._green and is_on_host and same_entries(self._seen, as_operator(self.A)):
            return self._green
        A = _on_host(self.A)
        present = ActionGreen(A) if _stays_sparse(A) else ConstantGreen(dense(A))
        if self._green is None or self._green != present:
            self._green, self._changes = present, self._changes + 1
        self._seen = A if is_on_host else None
        return self._green

    def _host_A(self, t: float) -> Weight:
        with untraced():
            return dense(_on_host(self._A_at(t)), _MAX_VARYING_ROWS)

    def _host_G(self, t: float, s: float) -> Weight:
        with untraced():
            return dense(_on_host(self._closed_form and self._closed_form(t, s)))

    def _noise(self, t: float) -> float:
        """The relative round-off in A(t)."""
        backend = _backend_of(self._A_at(t))
        return float(backend.xp.finfo(backend.dtype).eps)

    def propagator(self, t: float, s: float, *, breaks: Times | None = None) -> Weight:
        """G(t, s): a number, diagonal or matrix as A is, and on A's backend.

        `breaks` are the times at which A jumps, without which a short pulse may go unseen.
        """
        G, A = entries(self._composed(t, s, breaks)), self._A_at((t + s) / 2)
        if not self.green().has_array_weights:
            G = ConstantGreen(dense(_on_host(A))).propagator(t, s).values  # G is dense in any case
        own = _backend_of(A)
        if own.xp is not np:
            G = own.cast(G, own.working)
        elif np.ndim(G) == 0:
            G = np.asarray(G).item()
        return Diagonal(G) if isinstance(A, Diagonal) else G

    def propagate(self, x: State, t: float, s: float, *, breaks: Times | None = None) -> State:
        """G(t, s) applied to x."""
        backend, G = backend_for(x), self._composed(t, s, breaks)
        self.check_state(backend, (t + s) / 2)
        if self.green().has_array_weights:
            return backend.narrow(backend.combine(((0, backend.constant(G)),), [backend.start]))
        return backend.narrow(self.green().sums(backend).combine(((0, G),), [backend.start]))

    def _composed(self, t: float, s: float, breaks: Times | None) -> Weight:
        refuse_gradient("a propagator's time", t, s)
        stretches, green = Breaks.read(breaks).stretches((float(s), float(t))), self.green()
        return reduce(mul, [green.propagator(end, start) for start, end in reversed(stretches)])

    def parts(self) -> list[object]:
        return [self.A.values if isinstance(self.A, Diagonal) else self.A, self.b]

    def check_state(self, backend: Backend, t: float) -> None:
        A = as_operator(self._A_at(t))
        backend.check_fits(A)

    def model_on(self, backend: Backend) -> Model:
        """b, as a function."""
        if callable(self.b):
            return self.b
        value = backend.broadcast(0.0 if self.b is None else self.b, self._device_b.on)
        return lambda x, t, *_, **kwargs: value

    def linear_term(self, backend: Backend) -> Field:
        if self._varies:
            return lambda x, t: backend.apply(backend.constant(as_operator(self.A(t))), x)
        A = self._device_A.on(backend, as_operator(self.A))
        return lambda x, t: backend.apply(A, x)

    def _A_at(self, t: float) -> Weight:
        return self.A(t) if self._varies else self.A


def _stays_sparse(A: Weight) -> bool:
    if not isinstance(A, Sparse) or (rows := A.values.shape[0]) <= _MAX_TINY_ROWS:
        return False
    return (
        rows > _MAX_SYMMETRIC_ROWS
        or is_operator(A.values)
        or (A.values != A.values.conj().T).nnz > 0
    )


def _backend_of(A: Weight) -> Backend:
    A = as_operator(A)
    return backend_for(np.zeros(0, A.values.dtype) if isinstance(A, Sparse) else entries(A))


def _on_host(A: Weight) -> Weight:
    if type(A) is float and math.isfinite(A):
        return A
    A = as_operator(A)
    if wants_gradient(entries(A)):
        raise ValueError(
            "A is traced or needs a gradient, which propagators and exponential solvers cannot "
            'give it. Use solver="rk4" or "dopri5", move the learned part of A into b, '
            "or pass A as a NumPy array"
        )
    if is_operator(entries(A)):
        return A
    is_sparse = isinstance(A, Sparse)
    values = to_host(A.values.data if is_sparse else entries(A))
    if not np.isfinite(values).all():
        raise ValueError("A must be finite, but holds NaN or infinity")
    if is_sparse:
        return Sparse(A.values.astype(values.dtype))
    return like(A, values) if values.ndim else values.item()
