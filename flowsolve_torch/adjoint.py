"""Gradients in constant memory, for every adaptive solver.

With a = dL/dx, the backward pass solves x' = f, a' = -a df/dx and g' = -a df/dparameters from the
end to the start, where g is the parameters' gradient. At each saved time x is set right again.

A damped ODE forgets its past, so its x cannot be solved backwards. Where x does not arrive at the
state that it came from, it is solved forwards again, and read from that solve's interpolant.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from flowsolve.arrays.aliases import Model, Span, State
from flowsolve.results import Solution, SolveError
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solving import solve

Arrays = tuple[Tensor, ...]


class Adjoint:
    def __init__(self, course: Course) -> None:
        ivp = course.ivp
        self._course, self._backend = course, course.backend
        learnables = [*ivp.ode.parts(), *ivp.kwargs.values()]
        self._parameters = _parameters(course.settings.adjoint, learnables)

    def attach(self, start: float, x: State, stops: Mapping[float, State]) -> dict[float, State]:
        """`stops`, which were solved from x without a record, as functions of x and parameters."""
        backend, size = self._backend, len(self._backend.leaves)
        times = [start, *sorted(stops, key=lambda t: abs(t - start))]
        known = [array for t in times[1:] for array in backend.split(stops[t])]
        if self._course.settings.adjoint is True and torch.is_grad_enabled():
            velocity = self._course.caller.velocity(stops[times[-1]], times[-1])
            self._parameters += _leaves_beyond(self._parameters, backend.split(velocity))
        inputs = [*backend.split(x), *self._parameters]
        arrays = _Solved.apply(self, times, known, *inputs)  # type: ignore[no-untyped-call]
        return {t: backend.join(arrays[i * size :][:size]) for i, t in enumerate(times[1:])}

    def backward(self, times: Sequence[float], saved: Arrays, gradients: Arrays) -> list[Tensor]:
        """`saved` holds the state at each time, and `gradients` one for each but the first."""
        ivp, size = self._course.ivp, len(self._backend.leaves)
        with torch.enable_grad():  # a constant A or b is placed here
            self._field = ivp.ode.field(self._backend, ivp.kwargs, 0.0)
        a = tuple(torch.zeros_like(array) for array in saved[:size])
        g = _flat([torch.zeros_like(each) for each in self._parameters], saved[0])
        is_reversible = True
        with _cut_behind(self._parameters):
            for index, span in reversed(list(enumerate(pairwise(times)))):
                first, last = (saved[i * size :][:size] for i in (index, index + 1))
                a = tuple(map(torch.add, a, gradients[index * size :]))
                found = self._reversed(span, first, last, a, g) if is_reversible else None
                is_reversible = found is not None
                a, g = found or self._replayed(span, first, a, g)
        parts = zip(
            g[0].split([p.numel() for p in self._parameters]), self._parameters, strict=True
        )
        return [*a, *[(z if p.is_complex() else z.real).view(p.shape).to(p) for z, p in parts]]

    def _reversed(
        self, span: Span, first: Arrays, last: Arrays, a: Arrays, g: Tensor
    ) -> tuple[Arrays, Tensor] | None:
        """a and g at the span's start, or None if x does not find its way back there."""
        course, join = self._course, self._backend.join
        tolerance, budget = course.tolerance, 4 * course.ivp.calls + 500  # an unstable x takes more
        atol = tuple(tolerance.atols), (None,) * len(a), None
        try:
            x, a, g = self._solve(self._rates, (last, a, g), span[::-1], budget, atol=atol).x
        except SolveError:
            return None
        size = join([p.abs() + q.abs() for p, q in zip(first, last, strict=True)])
        (drift,) = tolerance.norms([join(list(map(torch.sub, x, first)))], size)
        return (a, g) if drift <= min(100, tolerance.rtol**-0.5) else None

    def _replayed(self, span: Span, first: Arrays, a: Arrays, g: Tensor) -> tuple[Arrays, Tensor]:
        course, budget = self._course, self._course.settings.max_calls
        atol = tuple(course.tolerance.atols)
        path = self._solve(self._velocity, first, span, budget, atol=atol, dense=True)
        try:
            a, g = self._solve(
                lambda state, t: self._rates((path.at(t), *state), t)[1:],
                (a, g),
                span[::-1],
                budget,
            ).x
        except SolveError as error:
            error.add_note("This happened in the backward pass of adjoint=.")
            raise
        return a, g

    def _solve(self, f: Model, x: State, span: Span, budget: int, **options: Any) -> Solution:
        course, f = self._course, partial(f)
        f.takes_float_time = True  # type: ignore[attr-defined]
        return solve(
            f,
            x,
            solver=course.solver,
            span=span,
            rtol=course.tolerance.rtol,
            max_calls=min(budget, course.settings.max_calls),
            max_step=course.settings.max_step,
            breaks=course.ivp.layout.breaks.times,
            **options,
        )

    def _velocity(self, x: Sequence[Tensor], t: float) -> Arrays:
        """Copies, as a model may hand back its buffer, or its input."""
        backend = self._backend
        return tuple(1.0 * each for each in backend.split(self._field(backend.join(x), t)))

    def _rates(self, state: Any, t: float) -> tuple[Arrays, Arrays, Tensor]:
        with torch.enable_grad():
            x = [array.detach().requires_grad_() for array in state[0]]
            f, inputs = self._velocity(x, t), [*x, *self._parameters]
            pairs = [(each, -a) for each, a in zip(f, state[1], strict=True) if each.requires_grad]
            if pairs:
                outputs, weights = zip(*pairs, strict=True)
                pulled = torch.autograd.grad(
                    outputs, inputs, weights, retain_graph=True, materialize_grads=True
                )
            else:
                pulled = tuple(torch.zeros_like(each) for each in inputs)
        return tuple(each.detach() for each in f), pulled[: len(x)], _flat(pulled[len(x) :], x[0])


def _flat(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """One row, which counts as one sample."""
    rows = [tensor.flatten().to(like.device) for tensor in tensors]
    return torch.cat([like.real.new_empty(0), *rows])[None]


class _Solved(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, adjoint: Adjoint, times: list[float], known: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        context.adjoint, context.times = adjoint, times
        size = len(known) // (len(times) - 1)
        # The parameters are saved so that autograd refuses one that is changed in between.
        context.save_for_backward(*inputs[:size], *known, *inputs[size:])
        return tuple(array.clone() for array in known)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        found = context.adjoint.backward(context.times, context.saved_tensors, gradients)
        return None, None, None, *found


def _parameters(
    adjoint: bool | Iterable[Tensor] | None, learnables: Sequence[object]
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


def _leaves_beyond(known: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    """What else the outputs depend on, such as the encoder behind a module's plain attribute."""
    seen: set[Any] = {None, *[get_gradient_edge(tensor).node for tensor in known]}
    ahead = [get_gradient_edge(output).node for output in outputs if output.requires_grad]
    leaves = []
    while ahead:
        if (node := ahead.pop()) not in seen:
            seen.add(node)
            ahead += [following for following, _ in node.next_functions]  # type: ignore[misc]
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves


def _cut_behind(parameters: Sequence[Tensor]) -> ExitStack:
    """Inside, no gradient passes from a parameter to those that it was computed from.

    Autograd carries it there afterwards, and it would count twice.
    """

    def without(index: int, gradients: Arrays) -> tuple[Tensor | None, ...]:
        return tuple(None if i == index else each for i, each in enumerate(gradients))

    stack = ExitStack()
    for tensor in parameters:
        if tensor.grad_fn:
            stack.enter_context(tensor.grad_fn.register_prehook(partial(without, tensor.output_nr)))
    return stack
