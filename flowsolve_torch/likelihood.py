"""The density that a flow's ODE gives to data.

In the straight frame y = x / scale moves by dy/du = N, which is regular at both ends. Along it
d log p(y) / du = -scale div N, and at the noise end x is Gaussian.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import State
from flowsolve.arrays.dispatch import backend_for
from flowsolve.checks import one_of, whole_number
from flowsolve.equations.base import ODE, evaluate
from flowsolve.equations.frames import StraightFrame
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve.results import SolveError
from flowsolve.solvers.adaptive.tolerance import model_roundoff
from flowsolve.solving import solve
from flowsolve_torch.models.network import WrappedNetwork
from flowsolve_torch.training.teachers import Teacher, as_flow

_EXACT_UP_TO = 16


def log_likelihood(
    model: Teacher,
    data: State,
    *,
    divergence: str | None = None,
    probes: int = 1,
    rng: int | torch.Generator | None = 0,
    kwargs: Mapping[str, Any] | None = None,
    solver: str | Solver = "adams",
    rtol: float | None = None,
    max_calls: int = 100_000,
) -> Tensor:
    """The log-density of each sample, in nats. It records no gradient.

    Args:
        model: a network, a velocity or a `FlowODE`. It must treat the samples independently.
        data: a tensor, or a tuple or dict of them, with the samples on the first axis.
        divergence: "exact" takes a backward pass for each value of a sample. "hutchinson" takes one
            for each of `probes`, and is right on average. The default is exact up to 16 values.
        rng: a seed or generator for the probes; None for torch's own.
        rtol: the tolerance of the path, and of the result in nats a value. It is 1e-5, or more in
            half precision.
    """
    ode = _differentiable(as_flow(model))
    if not choose_solver(ode, solver).is_adaptive:
        raise ValueError('log_likelihood needs an adaptive solver, such as "adams" or "dopri5"')
    with torch.inference_mode(False), torch.no_grad():
        flow = _StraightFlow(ode, data, kwargs or {})
        x, frame, size = flow.x, flow.frame, flow.x.shape[1]
        if divergence is None:
            divergence = "exact" if size <= _EXACT_UP_TO else "hutchinson"
        is_exact = one_of("divergence", divergence, ("exact", "hutchinson")) == "exact"
        signs = None if is_exact else _signs(whole_number("probes", probes), x, rng)
        if rtol is None:
            rtol = max(1e-5, model_roundoff(ode.model, flow.backend, data) / 2)

        def rates(state: tuple[Tensor, Tensor], u: float) -> tuple[Tensor, Tensor]:
            t = flow.time_at(u)
            scale, (_, c, d) = frame.scale(t), ode.query(frame.form, t, 0.0)
            x = scale * state[0]
            output, trace = _with_trace(lambda x: flow.output(x, t), x, signs)
            return c * x + d * output, scale * (c + d * trace / size)

        rates.takes_float_time = True  # type: ignore[attr-defined]
        start = x / frame.scale(1.0), x.new_zeros(len(x))
        options: dict[str, Any] = {"rtol": rtol, "atol": (None, rtol), "max_calls": max_calls}
        try:
            y, change = solve(rates, start, solver=solver, span=flow.span, **options).x
        except SolveError as error:
            raise SolveError(
                error.args[0], flow.time_at(error.t), error.step, error.calls
            ) from None
        # What is left of the data at the noise end is taken to have unit variance.
        deviation = math.hypot(*ode.schedule.scales(0.0)) / frame.scale(0.0)
        prior = -(y / deviation).square().mean(1) / 2 - math.log(deviation * math.sqrt(math.tau))
        result: Tensor = size * (prior + change - math.log(frame.scale(1.0)))
        return result


class _StraightFlow:
    """A model in the straight frame, for samples that are flat rows."""

    def __init__(self, ode: ODE, data: State, kwargs: Mapping[str, Any]) -> None:
        arrays = trees.leaves(data)
        if not all(isinstance(a, Tensor) and a.is_floating_point() and a.ndim for a in arrays):
            raise TypeError(
                "data must be float tensors with the samples on the first axis; whole numbers "
                "such as pixels have no density until you add uniform noise to them"
            )
        if len({len(array) for array in arrays}) != 1 or not len(arrays[0]):
            raise ValueError("data needs one or more samples, and as many in each of its tensors")
        self.backend = backend = backend_for(trees.map_leaves(Tensor.detach, data))
        self._ode, self._kwargs = ode.for_shape(backend.shape), kwargs
        self.x = self._flat(backend.start)
        self.frame = frame = StraightFrame(ode.schedule, getattr(self._ode, "scale", 1.0))
        self.span = frame.coordinate(1.0), frame.coordinate(0.0)
        sliver = 1e-7 if backend.is_double else 1e-4  # at an end where the output cannot tell N
        self._first, self._last = (ode.query(frame.form, t, 10 * sliver)[0] for t in (0.0, 1.0))

    def time_at(self, u: float) -> float:
        t = self.frame.time_at(u) if 0 < u < 1 else float(u >= 1)
        return min(max(t, self._first), self._last)

    def output(self, rows: Tensor, t: float) -> Tensor:
        backend, ode = self.backend, self._ode
        sizes = [math.prod(leaf.shape[1:]) for leaf in backend.leaves]
        parts = zip(backend.leaves, rows.split(sizes, 1), strict=True)
        x = backend.join([part.reshape(leaf.shape).to(leaf.working) for leaf, part in parts])
        output, project = evaluate(ode.model, backend, x, t, self._kwargs), ode.projector(backend)
        return self._flat(project(x, t, output) if project else output)

    def _flat(self, x: State) -> Tensor:
        return torch.cat([array.reshape(len(array), -1) for array in self.backend.split(x)], 1)


def _with_trace(
    function: Callable[[Tensor], Tensor], x: Tensor, signs: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The function's value, and its Jacobian's trace for each sample."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = function(x)
    trace = x.new_zeros(len(x))
    for direction in _directions(x, signs):
        pulled = None
        if value.requires_grad:
            pulled = torch.autograd.grad(value, x, direction, True, allow_unused=True)[0]
        if pulled is None:  # autograd cannot see into the model
            step = torch.finfo(x.dtype).eps ** (1 / 3)
            pulled = (function(x + step * direction) - function(x - step * direction)) / (2 * step)
        trace += (pulled * direction).sum(1)
    return value.detach(), trace if signs is None else trace / len(signs)


def _directions(x: Tensor, signs: Tensor | None) -> Iterator[Tensor]:
    if signs is not None:
        yield from signs
        return
    for index in range(x.shape[1]):
        unit = x.new_zeros(x.shape[1])
        unit[index] = 1
        yield unit.expand_as(x)


def _signs(count: int, x: Tensor, rng: int | torch.Generator | None) -> Tensor:
    """They stay the same along the path, which keeps the ODE smooth."""
    generator = torch.Generator().manual_seed(rng) if isinstance(rng, int) else rng
    device = x.device if generator is None else generator.device
    return 2 * torch.randint(2, (count, *x.shape), generator=generator, device=device).to(x) - 1


def _differentiable(ode: ODE) -> ODE:
    if ode.kind == "linear":
        raise TypeError("log_likelihood takes a flow from noise to data, not a LinearODE")
    if isinstance(ode.model, WrappedNetwork):
        model = copy.copy(ode.model)
        ode = copy.copy(ode)
        model.grad, ode.model = True, model
    return ode
