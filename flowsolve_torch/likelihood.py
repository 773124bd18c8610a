"""The density that a flow's ODE gives to data.

In the straight frame y = x / scale moves by dy/du = N, which is regular at both ends. Along it
d log p(y) / du = -scale div N, and at the noise end x is Gaussian.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import State
from flowsolve.arrays.dispatch import backend_for
from flowsolve.checks import one_of, whole_number
from flowsolve.equations.base import ODE, evaluate, takes_float_time
from flowsolve.equations.frames import StraightFrame
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve.results import SolveError
from flowsolve.solvers.adaptive.adams import Adams
from flowsolve.solvers.adaptive.course import sliver_for
from flowsolve.solvers.adaptive.roundoff import leading_values, model_roundoff, visible_roundoff
from flowsolve.solving import solve
from flowsolve_torch.models.network import WrappedNetwork
from flowsolve_torch.training.teachers import Teacher, as_flow

_EXACT_UP_TO = 16
Function = Callable[[Tensor], Tensor]
Linearisation = Callable[[Function, Tensor], tuple[Tensor, Function]]
"""Gives a function's value at x, and the map from d to each sample's d J d, for its Jacobian J."""


def log_likelihood(
    model: Teacher,
    data: State,
    *,
    divergence: str | None = None,
    probes: int = 1,
    rng: int | torch.Generator | None = None,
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
        rng: a seed or generator for the probes; by default torch's own.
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
        inside = flow.time_at(1 / math.e)
        roundoff = flow.roundoff(inside)
        linearise = _linearisation(partial(flow.output, t=inside), x, roundoff)
        rtol = Adams().default_rtol(roundoff) if rtol is None else rtol

        def rates(state: tuple[Tensor, Tensor], u: float) -> tuple[Tensor, Tensor]:
            t = flow.time_at(u)
            scale, (_, c, d) = frame.scale(t), ode.query(frame.form, t, 0.0)
            x = scale * state[0]
            output, trace = _with_trace(linearise, partial(flow.output, t=t), x, signs)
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
        step = 10 * sliver_for(backend)  # `query` moves a tenth of a step off a singular end
        self._first, self._last = (ode.query(frame.form, t, step)[0] for t in (0.0, 1.0))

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

    def roundoff(self, t: float) -> float:
        """That of a model in half precision, and else 0."""
        backend, model = self.backend, self._ode.model
        time = t if takes_float_time(model) else backend.time(t)
        output = backend.call(model, t * backend.start, time, self._kwargs)
        visible = visible_roundoff(leading_values(backend, output))
        return model_roundoff(model, backend, output) or visible

    def _flat(self, x: State) -> Tensor:
        return torch.cat([array.reshape(len(array), -1) for array in self.backend.split(x)], 1)


def _with_trace(
    linearise: Linearisation, function: Function, x: Tensor, signs: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The function's value, and its Jacobian's trace for each sample."""
    value, along = linearise(function, x)
    trace = sum(map(along, _directions(x, signs)), x.new_zeros(len(x)))
    return value, trace if signs is None else trace / len(signs)


def _by_autograd(function: Function, x: Tensor) -> tuple[Tensor, Function]:
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        value = function(x)

    def along(direction: Tensor) -> Tensor:
        if not value.requires_grad:
            return x.new_zeros(len(x))
        (pulled,) = torch.autograd.grad(value, x, direction, True, materialize_grads=True)
        return torch.sum(pulled * direction, 1)

    return value.detach(), along


def _by_differences(function: Function, x: Tensor) -> tuple[Tensor, Function]:
    step = torch.finfo(x.dtype).eps ** (1 / 3) * x.abs().mean().clamp(1e-4, 1)

    def along(direction: Tensor) -> Tensor:
        change = function(x + step * direction) - function(x - step * direction)
        return torch.sum(change * direction / (2 * step), 1)

    return function(x), along


def _linearisation(function: Function, x: Tensor, roundoff: float) -> Linearisation:
    """Autograd, unless the model hides from it: wholly, or a part such as a frozen denoiser."""
    direction = _signs(1, x, 0)[0]
    seen = _by_autograd(function, x)[1](direction)
    if roundoff and not seen.any():
        raise ValueError(
            "this model records no gradient, and half precision is too coarse for differences; "
            "take out its no_grad or detach, or run it in float32"
        )
    if roundoff:
        return _by_autograd
    along = _by_differences(function, x)[1]
    fine, coarse = along(direction), along(2 * direction) / 4
    doubt = 10 * (fine - coarse).abs().sum() + 1e-3 * fine.abs().sum()
    is_hidden = not seen.any() or (seen - fine).abs().sum() > doubt
    return _by_differences if is_hidden else _by_autograd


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
    generator = torch.Generator().manual_seed(int(rng)) if isinstance(rng, int | Integral) else rng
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
