"""Compute the log-density that a flow's ODE gives to data.

Along a solution of x' = f(x, t), the log-density changes at the rate -div f [1]. The divergence
is the trace of the Jacobian J. Hutchinson's estimator replaces it by the mean of d^T J d over
vectors d of random signs [2].

The velocity is singular at an end for most predictions. So we solve in straight coordinates, in
which y = x / scale moves by dy/du = N(x, u), and N is regular at both ends:

    d log p(y) / du = -scale div N

The solve runs from the data to the noise, where x is Gaussian.

References:
    [1] Chen, Rubanova, Bettencourt and Duvenaud, "Neural Ordinary Differential Equations",
        arXiv:1806.07366.
    [2] Grathwohl, Chen, Bettencourt, Sutskever and Duvenaud, "FFJORD: Free-form Continuous
        Dynamics for Scalable Reversible Generative Models", arXiv:1810.01367.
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
from flowsolve.arrays.dispatch import backend_for
from flowsolve.arrays.types import State
from flowsolve.checks import one_of, whole_number
from flowsolve.equations.coordinates import StraightCoordinates
from flowsolve.equations.ode import ODE, BoundODE
from flowsolve.equations.settings import HALF_ROUNDOFFS
from flowsolve.errors import SolveError
from flowsolve.plans.solver import Solver, choose_solver
from flowsolve.solvers.adaptive.adams import Adams
from flowsolve.solvers.adaptive.field import endpoint_epsilon
from flowsolve.solvers.adaptive.roundoff import model_roundoff
from flowsolve.solving import solve
from flowsolve_torch.models.wrap import WrappedNetwork
from flowsolve_torch.training.teachers import Teacher, as_flow

Function = Callable[[Tensor], Tensor]
Differentiator = Callable[[Function, Tensor], tuple[Tensor, Function]]
"""Returns a function's value at x, and the map from a direction d to each sample's d^T J d."""

_MAX_EXACT_SIZE = 16
"""The most values in a sample for which the divergence is exact by default."""
_TRIAL_POSITION = 1 / math.e
"""The u at which differentiation is tried out: inside the path, and not a special point."""
_CHORD_RADIUS = 1 / 4
"""Half the length of a trial chord, relative to x. It is far above half precision's round-off."""
_CHORD_POINTS = 8
_CHORD_ROUNDOFF = 4 * HALF_ROUNDOFFS["bfloat16"]
"""The relative noise allowed in an output, from several layers that round to half precision."""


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
    grad: bool = False,
) -> Tensor:
    """Return the log-density of each sample under a flow, in nats.

    This integrates the divergence of the velocity along each sample's path to noise, as in FFJORD
    (arXiv:1810.01367). A model that autograd cannot follow gets finite differences instead.

    Args:
        model: A network, a velocity function or a `FlowODE`. Its output for one sample must not
            depend on the others.
        data: A float tensor, or a tuple or dict of them, with the samples on the first axis.
        divergence: "exact" takes one backward pass for each value in a sample. "hutchinson" takes
            one for each probe, and is right on average. The default is exact up to 16 values.
        probes: The number of random vectors for "hutchinson".
        rng: A seed or a generator for those vectors. The default is torch's global generator.
        kwargs: The conditions that the model receives.
        solver: An adaptive solver, or its name.
        rtol: The tolerance of the path, and of the result in nats for each value. The default is
            1e-5, or more if the dtypes show half precision.
        max_calls: The most evaluations of the velocity and its divergence.
        grad: Whether the result has gradients, to the data and to all that the model depends on.
            That is how a continuous normalising flow is trained.

    Returns:
        A tensor with one entry for each sample. It has a gradient only with `grad=True`.

    Raises:
        TypeError: If the data are not float tensors, or the model is a `LinearODE`.
        ValueError: If the solver is not adaptive, or the model hides from autograd and is too
            coarse for finite differences, or needs them although `grad` is set.
        SolveError: If the solve fails.

    Example:
        >>> import torch
        >>> import flowsolve_torch as ft
        >>> def velocity(x, t):  # the rectified flow of N(0, 0.5^2)
        ...     return (1.25 * t - 1) * x / ((1 - t) ** 2 + (t / 2) ** 2)
        >>> data = torch.tensor([[0.0], [1.0]])
        >>> ft.log_likelihood(velocity, data).round(decimals=2)
        tensor([-0.2300, -2.2300])
    """
    ode = _with_gradients(as_flow(model))
    grad = grad and torch.is_grad_enabled()
    if not choose_solver(ode, solver).is_adaptive:
        raise ValueError('log_likelihood needs an adaptive solver, such as "adams" or "dopri5"')

    with torch.inference_mode(False), torch.set_grad_enabled(grad):
        flow = _StraightFlow(ode, data, kwargs or {})
        x = flow.data
        size = x.shape[1]

        if divergence is None:
            divergence = "exact" if size <= _MAX_EXACT_SIZE else "hutchinson"
        one_of("divergence", divergence, ("exact", "hutchinson"))
        signs = None
        if divergence == "hutchinson":
            signs = _random_signs(whole_number("probes", probes), x, rng)

        with torch.no_grad():
            differentiate = _choose_differentiator(flow)
        if grad and differentiate is _by_differences:
            raise ValueError(
                "a part of this model records no gradient, so grad=True cannot train it; take out "
                "its no_grad or detach"
            )
        if rtol is None:
            rtol = Adams().default_rtol(flow.roundoff)

        def rates(state: tuple[Tensor, Tensor], u: float) -> tuple[Tensor, Tensor]:
            return flow.rates(state[0], u, differentiate, signs)

        rates.takes_float_time = True  # type: ignore[attr-defined]
        data_scale = flow.coordinates.scale(1.0)
        try:
            y, change = solve(
                rates,
                (x / data_scale, x.new_zeros(len(x))),
                solver=solver,
                span=flow.span,
                rtol=rtol,
                atol=(None, rtol),
                max_calls=max_calls,
            ).x
        except SolveError as error:
            t = flow.time_at(error.t)
            raise SolveError(error.args[0], t, error.step, error.calls) from None

        log_density: Tensor = size * (flow.log_prior(y) + change - math.log(data_scale))
        return log_density


def _with_gradients(ode: ODE) -> ODE:
    """Return the flow with autograd on for its wrapped network. The original is not changed."""
    if ode.kind == "linear":
        raise TypeError("log_likelihood takes a flow from noise to data, not a LinearODE")
    if not isinstance(ode.model, WrappedNetwork):
        return ode

    model = copy.copy(ode.model)
    model.grad = True
    ode = copy.copy(ode)
    ode.model = model
    return ode


class _StraightFlow:
    """Evaluates a flow in straight coordinates, on samples that are flattened to rows.

    Attributes:
        data: The samples, as rows.
        span: The values of u at the data and at the noise.
        roundoff: The model's relative round-off if its dtypes show half precision, and else 0. It
            is known after the first model call.
    """

    def __init__(self, ode: ODE, data: State, kwargs: Mapping[str, Any]) -> None:
        _check_data(data)
        self._backend = backend_for(data)
        self._ode = ode.for_shape(self._backend.shape)
        self._bound = BoundODE(self._ode, self._backend, kwargs)
        self._has_called = False
        self.roundoff = 0.0
        self.data: Tensor = self._backend.flatten(self._backend.start, batch_ndim=1)

        self.coordinates = StraightCoordinates(ode.schedule, getattr(self._ode, "scale", 1.0))
        self.span = (self.coordinates.coordinate(1.0), self.coordinates.coordinate(0.0))

        # `query` moves a tenth of a step away from a singular end.
        step = 10 * endpoint_epsilon(self._backend)
        self._earliest = ode.query(self.coordinates.form, 0.0, step)[0]
        self._latest = ode.query(self.coordinates.form, 1.0, step)[0]

    def time_at(self, u: float) -> float:
        """Return the t at which to call the model for u, which avoids a singular end."""
        if u <= 0:
            return self._earliest
        if u >= 1:
            return self._latest
        return min(max(self.coordinates.time_at(u), self._earliest), self._latest)

    def output(self, rows: Tensor, t: float) -> Tensor:
        """Return the model's output, as rows."""
        x = self._backend.unflatten(rows)
        raw_output = self._bound.call_model(x, t)
        output = self._bound.project(x, t, raw_output)
        if not self._has_called:
            self._has_called = True
            self.roundoff = model_roundoff(self._ode.model, self._backend, raw_output)

        output_rows: Tensor = self._backend.flatten(output, batch_ndim=1)
        return output_rows

    def rates(
        self, y: Tensor, u: float, differentiate: Differentiator, signs: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return N, and scale div N divided by the number of values in a sample."""
        t = self.time_at(u)
        scale = self.coordinates.scale(t)
        x = scale * y
        output, quadratic_form = differentiate(partial(self.output, t=t), x)
        mean_diagonal = _trace(quadratic_form, x, signs) / x.shape[1]

        # N is a weighted sum of x and the model's output.
        _, x_weight, output_weight = self._ode.query(self.coordinates.form, t, 0.0)
        velocity = x_weight * x + output_weight * output
        return velocity, scale * (x_weight + output_weight * mean_diagonal)

    def log_prior(self, y: Tensor) -> Tensor:
        """Return the log-density of y at the noise end, divided by the number of its values."""
        # Any data that is left at t = 0 is taken to have unit variance.
        std = math.hypot(*self._ode.schedule.scales(0.0)) / self.coordinates.scale(0.0)
        return -(y / std).square().mean(1) / 2 - math.log(std * math.sqrt(math.tau))


def _check_data(data: State) -> None:
    """Raise unless the data are float tensors that share a batch axis."""
    arrays = trees.leaves(data)
    for array in arrays:
        if not (isinstance(array, Tensor) and array.is_floating_point() and array.ndim > 0):
            raise TypeError(
                "data must be float tensors with the samples on the first axis; whole numbers "
                "such as pixels have no density until you add uniform noise to them"
            )
    if len({len(array) for array in arrays}) != 1 or len(arrays[0]) == 0:
        raise ValueError("data needs one or more samples, and as many in each of its tensors")


def _trace(quadratic_form: Function, x: Tensor, signs: Tensor | None) -> Tensor:
    """Return the trace of each sample's Jacobian. With `signs`, it is Hutchinson's estimate."""
    zero = x.new_zeros(len(x))
    if signs is None:
        return sum(map(quadratic_form, _unit_vectors(x)), zero)
    return sum(map(quadratic_form, signs), zero) / len(signs)


def _unit_vectors(x: Tensor) -> Iterator[Tensor]:
    """Yield each unit vector, repeated for all rows of x."""
    for index in range(x.shape[1]):
        unit = x.new_zeros(x.shape[1])
        unit[index] = 1
        yield unit.expand_as(x)


def _random_signs(count: int, x: Tensor, rng: int | torch.Generator | None) -> Tensor:
    """Return `count` arrays of -1 and 1 like x. The whole path uses them, so it stays smooth."""
    generator = torch.Generator().manual_seed(int(rng)) if isinstance(rng, int | Integral) else rng
    device = x.device if generator is None else generator.device
    bits = torch.randint(2, (count, *x.shape), generator=generator, device=device)
    return 2 * bits.to(x) - 1


def _by_autograd(function: Function, x: Tensor) -> tuple[Tensor, Function]:
    """Differentiate with one backward pass for each direction, which autograd may record too."""
    is_recorded = torch.is_grad_enabled()
    with torch.enable_grad():
        if not (is_recorded and x.requires_grad):
            x = x.detach().requires_grad_()
        value = function(x)

    def quadratic_form(direction: Tensor) -> Tensor:
        if not value.requires_grad:
            return x.new_zeros(len(x))
        (gradient,) = torch.autograd.grad(
            value, x, direction, retain_graph=True, create_graph=is_recorded, materialize_grads=True
        )
        return torch.sum(gradient * direction, 1)

    return value if is_recorded else value.detach(), quadratic_form


def _by_differences(function: Function, x: Tensor) -> tuple[Tensor, Function]:
    """Differentiate with two more model calls for each direction."""
    return function(x), partial(_central_difference, function, x, _fine_step(x))


def _central_difference(function: Function, x: Tensor, step: Tensor, direction: Tensor) -> Tensor:
    """Return each sample's d^T J d, from the function's values one step either way along d."""
    change = function(x + step * direction) - function(x - step * direction)
    return torch.sum(change * direction / (2 * step), 1)


def _typical_size(x: Tensor) -> Tensor:
    """Return the size of x's entries, but more than 0 and at most that of the noise."""
    return x.abs().mean().clamp(1e-4, 1)


def _fine_step(x: Tensor) -> Tensor:
    """Return the step that balances a central difference's own error against x's round-off."""
    relative_step: float = torch.finfo(x.dtype).eps ** (1 / 3)
    return relative_step * _typical_size(x)


def _choose_differentiator(flow: _StraightFlow) -> Differentiator:
    """Return autograd if it sees the whole model, and else finite differences.

    Autograd misses any part that runs under `no_grad`, such as a frozen denoiser. Finite
    differences miss any part that rounds to half precision. A long chord misses neither.
    """
    x = flow.data
    function = partial(flow.output, t=flow.time_at(_TRIAL_POSITION))
    direction = _random_signs(1, x, rng=0)[0]
    output, quadratic_form = _by_autograd(function, x)
    slope = quadratic_form(direction)

    if flow.roundoff:  # too coarse for differences
        if slope.any():
            return _by_autograd
        raise ValueError(
            "this model records no gradient, and half precision is too coarse for finite "
            "differences; take out its no_grad or detach, or run it in float32"
        )

    chord = _Chord(function, x, direction, output)
    autograd_gap = chord.autograd_gap() if slope.any() else math.inf
    if autograd_gap < math.inf and _matches_differences(slope, function, x, direction):
        return _by_autograd

    if chord.differences_gap() < autograd_gap:
        return _by_differences
    if autograd_gap < math.inf:
        return _by_autograd
    raise ValueError(
        "this model hides from autograd, and its output is too coarse for finite differences, as "
        "in half precision; run it in float32, or take out its no_grad or detach and pass a "
        "tolerance that suits it, such as rtol=2e-3 for bfloat16"
    )


def _matches_differences(slope: Tensor, function: Function, x: Tensor, direction: Tensor) -> bool:
    """Return whether a d^T J d agrees with finite differences, to a generous bound on theirs."""
    step = _fine_step(x)
    fine = _central_difference(function, x, step, direction)
    coarse = _central_difference(function, x, 2 * step, direction)
    error = 10 * (fine - coarse).abs().sum() + 1e-3 * fine.abs().sum()
    return bool((slope - fine).abs().sum() <= error)


class _Chord:
    """Tests derivatives by the fact that their mean along a segment is the slope of its chord."""

    def __init__(self, function: Function, x: Tensor, direction: Tensor, output: Tensor) -> None:
        radius = _CHORD_RADIUS * _typical_size(x)
        midpoints = [(2 * i + 1) / _CHORD_POINTS - 1 for i in range(_CHORD_POINTS)]
        self._function = function
        self._direction = direction
        self._step = _fine_step(x)
        self._points = [x + midpoint * radius * direction for midpoint in midpoints]
        self._slope = _central_difference(function, x, radius, direction)
        self._noise = _CHORD_ROUNDOFF * output.norm(dim=1).sum() / radius

    def autograd_gap(self) -> float:
        """Return the gap for autograd's derivatives."""
        forms = (_by_autograd(self._function, x)[1] for x in self._points)
        return self._gap(torch.stack([form(self._direction) for form in forms]))

    def differences_gap(self) -> float:
        """Return the gap for finite differences, or infinity if they depend on their step."""
        fine = self._differences(self._step)
        coarse = self._differences(2 * self._step)
        if (fine - coarse).abs().mean(0).sum() > self._noise:
            return math.inf
        return self._gap(fine)

    def _differences(self, step: Tensor) -> Tensor:
        return torch.stack(
            [_central_difference(self._function, x, step, self._direction) for x in self._points]
        )

    def _gap(self, derivatives: Tensor) -> float:
        """Return how far the mean derivative is from the slope, or infinity if that is too far."""
        gap = (derivatives.mean(0) - self._slope).abs().sum()

        # The midpoint rule errs by at most the derivative's variation over the number of points.
        variation = derivatives.diff(dim=0).abs().sum()
        return float(gap) if gap <= variation / _CHORD_POINTS + self._noise else math.inf
