"""Gradients in constant memory, for every adaptive solver.

With a = dL/dx, the backward pass solves x' = f, a' = -a df/dx and g' = -a df/dparameters from the
end to the start, where g is the parameters' gradient. At each saved time x is set right again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from flowsolve.arrays.aliases import State
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solving import solve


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
        inputs = [*backend.split(x), *self._parameters]
        arrays = _Solved.apply(self, times, known, *inputs)  # type: ignore[no-untyped-call]
        return {t: backend.join(arrays[i * size :][:size]) for i, t in enumerate(times[1:])}

    def backward(
        self, times: Sequence[float], states: Sequence[Tensor], gradients: Sequence[Tensor]
    ) -> list[Tensor]:
        course, size = self._course, len(self._backend.leaves)
        settings, ivp = course.settings, course.ivp
        field = ivp.ode.field(self._backend, ivp.kwargs, 0.0)

        def rates(state: Any, t: float) -> Any:
            with torch.enable_grad():
                x = [array.detach().requires_grad_() for array in state[0]]
                # A model may hand back its buffer, or its input.
                f = [1.0 * each for each in self._backend.split(field(self._backend.join(x), t))]
                pairs = [
                    (each, -a) for each, a in zip(f, state[1], strict=True) if each.requires_grad
                ]
                inputs = [*x, *self._parameters]
                pulled = [torch.zeros_like(each) for each in inputs]
                if pairs:
                    outputs, weights = zip(*pairs, strict=True)
                    pulled = list(
                        torch.autograd.grad(
                            outputs, inputs, weights, retain_graph=True, materialize_grads=True
                        )
                    )
            return tuple(f), tuple(pulled[:size]), self._flat(pulled[size:], x[0])

        rates.takes_float_time = True  # type: ignore[attr-defined]
        a = tuple(torch.zeros_like(array) for array in states[:size])
        g = self._flat([torch.zeros_like(each) for each in self._parameters], states[0])
        for index, (start, end) in reversed(list(enumerate(pairwise(times)))):
            here = slice(index * size, (index + 1) * size)
            a = tuple(so_far + new for so_far, new in zip(a, gradients[here], strict=True))
            _, a, g = solve(
                rates,
                (tuple(states[here]), a, g),
                solver=course.solver,
                span=(end, start),
                rtol=course.tolerance.rtol,
                atol=(tuple(course.tolerance.atols), (None,) * size, None),
                max_calls=settings.max_calls,
                max_step=settings.max_step,
                breaks=ivp.layout.breaks.times,
            ).x
        parts = zip(
            g[0].split([p.numel() for p in self._parameters]), self._parameters, strict=True
        )
        return [*a, *[(z if p.is_complex() else z.real).view(p.shape).to(p) for z, p in parts]]

    @staticmethod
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
        context.save_for_backward(*known)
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
