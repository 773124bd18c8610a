"""Backpropagate through an adaptive solve in constant memory, by the adjoint method.

Let a = dL/dx be the adjoint state, and g the gradient of the parameters p. The backward pass
solves these from the end to the start [1]:

    x' = f(x, t),    a' = -a df/dx,    g' = -a df/dp

At each saved time, x is reset to its saved value, and that state's own gradient is added to a.

A damped ODE forgets its past, so its x cannot be solved backwards. If x does not arrive at the
state that it came from, x is solved forwards again, and read from that solve's dense output.

References:
    [1] Chen, Rubanova, Bettencourt and Duvenaud, "Neural Ordinary Differential Equations",
        arXiv:1806.07366.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Model, Span, State
from flowsolve.errors import SolveError
from flowsolve.solution import Solution
from flowsolve.solvers.adaptive.course import Course
from flowsolve.solving import solve

Tensors = tuple[Tensor, ...]
"""The tensors of one state."""

# Solving x backwards is given up as unstable after 4 times the forward calls plus 500.
_REVERSE_CALLS_FACTOR = 4
_REVERSE_CALLS_EXTRA = 500
_MAX_DRIFT = 100
"""By how many tolerances x may miss the state that it came from."""


class Adjoint:
    """Gives gradients to the results of one adaptive solve, which recorded no graph."""

    def __init__(self, loop: Course) -> None:
        self._loop = loop
        self._backend = loop.backend
        sources = list(loop.ivp.ode.parts()) + list(loop.ivp.kwargs.values())
        self._parameters = _find_parameters(loop.settings.adjoint, sources)

    def attach(self, start: float, x: State, states: Mapping[float, State]) -> dict[float, State]:
        """Return the states that were solved from x, as functions of x and of the parameters."""
        backend = self._backend
        times = sorted(states, key=lambda t: abs(t - start))

        if self._loop.settings.adjoint is True and torch.is_grad_enabled():
            # One call with a graph shows the tensors that the model uses but does not list.
            velocity = self._loop.caller.velocity(states[times[-1]], times[-1])
            self._parameters += _other_leaves(backend.split(velocity), known=self._parameters)

        solved = [tensor for t in times for tensor in backend.split(states[t])]
        inputs = list(backend.split(x)) + self._parameters
        outputs = _AdjointFunction.apply(self, [start, *times], solved, *inputs)  # type: ignore[no-untyped-call]
        grouped = self._group_by_state(outputs)
        return {t: backend.join(tensors) for t, tensors in zip(times, grouped, strict=True)}

    def backward(self, times: Sequence[float], saved: Tensors, gradients: Tensors) -> list[Tensor]:
        """Return the gradients of the first state's tensors, followed by the parameters'.

        Args:
            times: The start, and the times of the results.
            saved: The tensors of the state at each time.
            gradients: The gradients of those tensors, at each time after the start.
        """
        ivp = self._loop.ivp
        with torch.enable_grad():  # a LinearODE's constant A and b are converted here
            self._field = ivp.ode.vector_field(self._backend, ivp.kwargs, 0.0)

        states = self._group_by_state(saved)
        state_gradients = self._group_by_state(gradients)
        a = tuple(torch.zeros_like(tensor) for tensor in states[0])
        g = _as_row([torch.zeros_like(parameter) for parameter in self._parameters], like=saved[0])

        is_reversible = True
        with _stop_gradients_at(self._parameters):
            for i in reversed(range(len(times) - 1)):
                span = (times[i], times[i + 1])
                a = tuple(map(torch.add, a, state_gradients[i]))
                result = None
                if is_reversible:
                    result = self._solve_with_reversed_state(span, states[i], states[i + 1], a, g)
                if result is None:
                    is_reversible = False
                    result = self._solve_with_dense_state(span, states[i], a, g)
                a, g = result

        return list(a) + _from_row(g, self._parameters)

    def _group_by_state(self, tensors: Tensors) -> list[Tensors]:
        """Split the tensors of several states, which stand in one sequence."""
        size = len(self._backend.leaves)
        return [tensors[i : i + size] for i in range(0, len(tensors), size)]

    def _solve_with_reversed_state(
        self, span: Span, x_start: Tensors, x_end: Tensors, a: Tensors, g: Tensor
    ) -> tuple[Tensors, Tensor] | None:
        """Return a and g at the span's start, or None if x cannot be solved back to there."""
        tolerance = self._loop.tolerance
        max_calls = _REVERSE_CALLS_FACTOR * self._loop.ivp.calls + _REVERSE_CALLS_EXTRA
        atol = (tuple(tolerance.atols), (None,) * len(a), None)  # a and g take the default
        try:
            x, a, g = self._solve(self._rates, (x_end, a, g), span[::-1], max_calls, atol=atol).x
        except SolveError:
            return None

        join = self._backend.join
        size = join([start.abs() + end.abs() for start, end in zip(x_start, x_end, strict=True)])
        miss = join(list(map(torch.sub, x, x_start)))
        drift = tolerance.norms([miss], size)[0]
        # At a loose rtol, the relative miss is held to sqrt(rtol) instead.
        if drift <= min(_MAX_DRIFT, tolerance.rtol**-0.5):
            return a, g
        return None

    def _solve_with_dense_state(
        self, span: Span, x_start: Tensors, a: Tensors, g: Tensor
    ) -> tuple[Tensors, Tensor]:
        """Return a and g at the span's start, with x from a new forward solve."""
        max_calls = self._loop.settings.max_calls
        atol = tuple(self._loop.tolerance.atols)
        forward = self._solve(self._velocity, x_start, span, max_calls, atol=atol, dense=True)

        def rates(state: tuple[Tensors, Tensor], t: float) -> tuple[Tensors, Tensor]:
            a, g = state
            _, a_rate, g_rate = self._rates((forward.at(t), a, g), t)
            return a_rate, g_rate

        try:
            a, g = self._solve(rates, (a, g), span[::-1], max_calls).x
        except SolveError as error:
            error.add_note("This happened in the backward pass of adjoint=.")
            raise
        return a, g

    def _solve(self, f: Model, x: State, span: Span, max_calls: int, **options: Any) -> Solution:
        """Solve another ODE with the solver and the settings of the forward solve."""
        loop = self._loop
        f = partial(f)  # a bound method cannot take an attribute
        f.takes_float_time = True  # type: ignore[attr-defined]
        return solve(
            f,
            x,
            solver=loop.solver,
            span=span,
            rtol=loop.tolerance.rtol,
            max_calls=min(max_calls, loop.settings.max_calls),
            max_step=loop.settings.max_step,
            breaks=loop.ivp.grid_spec.breaks.times,
            **options,
        )

    def _velocity(self, x: Sequence[Tensor], t: float) -> Tensors:
        """Return a copy of f(x, t), since a model may return its own buffer or its input."""
        velocity = self._field(self._backend.join(x), t)
        return tuple(1.0 * tensor for tensor in self._backend.split(velocity))

    def _rates(self, state: Any, t: float) -> tuple[Tensors, Tensors, Tensor]:
        """Return (x', a', g') for the state (x, a, g)."""
        x, a, _ = state
        with torch.enable_grad():
            x = [tensor.detach().requires_grad_() for tensor in x]
            velocity = self._velocity(x, t)

            inputs = x + self._parameters
            recorded = [i for i, tensor in enumerate(velocity) if tensor.requires_grad]
            if recorded:
                gradients = torch.autograd.grad(
                    [velocity[i] for i in recorded],
                    inputs,
                    grad_outputs=[-a[i] for i in recorded],
                    retain_graph=True,
                    materialize_grads=True,
                )
            else:
                gradients = tuple(torch.zeros_like(tensor) for tensor in inputs)

        x_rate = tuple(tensor.detach() for tensor in velocity)
        a_rate = gradients[: len(x)]
        g_rate = _as_row(gradients[len(x) :], like=x[0])
        return x_rate, a_rate, g_rate


def _as_row(tensors: Sequence[Tensor], like: Tensor) -> Tensor:
    """Join tensors into one row on the device of `like`. Its error counts as one sample's."""
    # The empty tensor covers an empty list, and raises half precision to the state's.
    parts = [like.real.new_empty(0)] + [tensor.to(like.device) for tensor in tensors]
    row: Tensor = trees.flatten_arrays(parts, torch)[None]
    return row


def _from_row(row: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Split a result of `_as_row` into tensors with each parameter's shape, dtype and device."""
    parts = trees.unflatten_array(row[0], [parameter.shape for parameter in parameters])
    return [
        (part if parameter.is_complex() else part.real).to(parameter)
        for part, parameter in zip(parts, parameters, strict=True)
    ]


class _AdjointFunction(torch.autograd.Function):
    """Returns states that are already solved, and runs `Adjoint.backward` for their gradient."""

    @staticmethod
    def forward(
        ctx: Any, adjoint: Adjoint, times: list[float], solved: list[Tensor], *inputs: Tensor
    ) -> Tensors:
        """Return copies of `solved`. `inputs` are the first state's tensors and the parameters."""
        state_size = len(solved) // (len(times) - 1)
        states = list(inputs[:state_size]) + solved
        parameters = inputs[state_size:]

        ctx.adjoint = adjoint
        ctx.times = times
        ctx.state_tensor_count = len(states)
        # The parameters are saved so that autograd raises if one changes before the backward pass.
        ctx.save_for_backward(*states, *parameters)
        return tuple(tensor.clone() for tensor in solved)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        states = ctx.saved_tensors[: ctx.state_tensor_count]
        input_gradients = ctx.adjoint.backward(ctx.times, states, gradients)
        return None, None, None, *input_gradients


def _find_parameters(
    adjoint: bool | Iterable[Tensor] | None, sources: Sequence[object]
) -> list[Tensor]:
    """Return the tensors that need a gradient, among those in `adjoint=` and in `sources`."""
    found: list[Tensor] = []

    def search(source: object) -> None:
        if isinstance(source, Tensor):
            found.append(source)
        elif hasattr(source, "parameters"):
            found.extend(source.parameters())
        elif isinstance(source, Mapping):
            search(list(source.values()))
        elif isinstance(source, list | tuple | Iterator):
            for part in source:
                search(part)
        elif callable(source) and adjoint is True:
            raise TypeError(
                "adjoint=True cannot see the parameters inside a plain function; list them, as in "
                "adjoint=net.parameters(), or pass adjoint=[] for the state's gradient alone"
            )

    search(adjoint)
    search(sources)
    return [tensor for tensor in dict.fromkeys(found) if tensor.requires_grad]


def _other_leaves(outputs: Sequence[Tensor], known: Sequence[Tensor]) -> list[Tensor]:
    """Return the leaf tensors that the outputs depend on, other than through those known.

    An example is the encoder behind a tensor that a module keeps as a plain attribute.
    """
    visited: set[Any] = {get_gradient_edge(tensor).node for tensor in known}
    pending: list[Any] = [
        get_gradient_edge(output).node for output in outputs if output.requires_grad
    ]
    leaves = []
    while pending:
        node = pending.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        pending.extend(parent for parent, _ in node.next_functions)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
    return leaves


def _stop_gradients_at(parameters: Sequence[Tensor]) -> ExitStack:
    """Return a context in which no gradient passes from a parameter to those it was computed from.

    Autograd passes it on after the adjoint solve, so it would otherwise count twice.
    """

    def drop_gradient(index: int, gradients: Tensors) -> tuple[Tensor | None, ...]:
        return tuple(None if i == index else gradient for i, gradient in enumerate(gradients))

    hooks = ExitStack()
    for parameter in parameters:
        if parameter.grad_fn is not None:
            hook = partial(drop_gradient, parameter.output_nr)
            hooks.enter_context(parameter.grad_fn.register_prehook(hook))
    return hooks
