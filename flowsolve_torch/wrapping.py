"""Any `nn.Module` as a model for `flowsolve.solve`."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn

from flowsolve.checks import finite_numbers, one_of
from flowsolve.ode import FlowODE
from flowsolve.schedules import Schedule
from flowsolve_torch.configs import Clock, has_variance, read_config
from flowsolve_torch.modes import NoGradient, evaluating

_CLOCKS = {"forward": None, "reversed": Clock(1000, 0)}


def wrap(
    net: nn.Module,
    *,
    schedule: str | Schedule = "rf",
    prediction: str = "velocity",
    clock: str | tuple[float, float] | Callable[[Tensor], Tensor] = "forward",
    guidance: float = 1.0,
    uncond: Mapping[str, Any] | None = None,
    interval: tuple[float, float] | None = None,
    grad: bool = False,
) -> FlowODE:
    """A `FlowODE` that calls `net(x, t, **kwargs)` in eval mode, with one t a sample.

    Args:
        clock: the network's time. "forward" is t. "reversed" is 1000 at noise and 0 at data. A
            pair gives its values at noise and at data. Where it falls, a predicted velocity is
            reversed too. A function of t is applied as it is.
        guidance: the classifier-free scale w, in uncond + w (cond - uncond). 1 is no guidance.
        uncond: the keyword arguments to replace in the unconditional half of the batch.
        interval: the times t between which to guide. Elsewhere the batch is not doubled.
        grad: whether autograd may record the calls. If the network checkpoints its activations,
            call `net.eval()` yourself, as they are computed again outside these calls.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"wrap takes an nn.Module, not {net!r}; give a function to fs.FlowODE")
    (guidance,) = finite_numbers("guidance", [guidance])
    if guidance != 1 and not (isinstance(uncond, Mapping) and uncond):
        raise ValueError('guidance needs the unconditional inputs, as in uncond={"label": 10}')
    if interval is not None:
        ends = finite_numbers("interval", interval)
        if len(ends) != 2 or not 0 <= ends[0] < ends[1] <= 1:
            raise ValueError(f"interval must be (low, high) inside [0, 1], not {interval}")
    timer = _read_clock(clock)
    flips = prediction == "velocity" and isinstance(timer, Clock) and timer.is_reversed
    model = WrappedNetwork(net, timer, flips, guidance, uncond or {}, interval, grad)
    return FlowODE(model, schedule, prediction)


def from_diffusers(net: nn.Module, scheduler: Any, **options: Any) -> FlowODE:
    """`wrap`, with the schedule, prediction and clock of a diffusers scheduler or its config."""
    config = scheduler if isinstance(scheduler, Mapping) else scheduler.config
    schedule, prediction, clock = read_config(config)
    ode = wrap(net, schedule=schedule, prediction=prediction, clock=clock, **options)
    cast(WrappedNetwork, ode.model).has_variance = has_variance(config)
    return ode


def _read_clock(clock: Any) -> Callable[[Tensor], Tensor] | None:
    if isinstance(clock, str):
        return _CLOCKS[one_of("clock", clock, _CLOCKS)]
    if callable(clock):
        return clock  # type: ignore[no-any-return]
    ends = finite_numbers("clock", clock)
    if len(ends) != 2 or ends[0] == ends[1]:
        raise ValueError(f"clock must be the network's time at (noise, data), not {clock}")
    return Clock(*ends)


class WrappedNetwork:
    takes_float_time = True  # so that the guidance interval needs nothing back from the device

    def __init__(
        self,
        net: nn.Module,
        clock: Callable[[Tensor], Tensor] | None,
        flips: bool,
        guidance: float,
        uncond: Mapping[str, Any],
        interval: tuple[float, float] | None,
        grad: bool,
    ) -> None:
        self.net, self.clock, self.flips, self.grad = net, clock, flips, grad
        self.guidance, self.uncond, self.interval = guidance, uncond, interval
        self.flowsolve_plan = getattr(net, "flowsolve_plan", None)
        self.__name__ = str(
            getattr(getattr(net, "config", None), "_name_or_path", type(net).__name__)
        )
        # diffusers' transformers take the time by name, after their conditions.
        names = list(inspect.signature(net.forward).parameters) if hasattr(net, "config") else []
        self._names_time = "timestep" in names[2:]
        self.has_variance = False
        """Whether a learned variance follows the prediction's channels."""

    def _weight(self) -> Tensor | None:
        """The first floating tensor, looked up anew as `net.to` may replace it."""
        for tensor in chain(self.net.parameters(), self.net.buffers()):
            if tensor.is_floating_point():
                return tensor
        return None

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if (weight := self._weight()) is None else weight.device

    def parameters(self) -> Iterator[nn.Parameter]:
        if not self.grad:
            raise ValueError("the wrapped network records no gradients; pass wrap(net, grad=True)")
        return self.net.parameters()

    def __call__(self, x: Tensor, t: Any, **kwargs: Any) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim == 0:
            raise TypeError("a wrapped network needs a torch state with samples on its first axis")
        guided = self.guidance != 1
        if guided and self.interval:
            guided = self.interval[0] <= t <= self.interval[1]
        weight = x if (weight := self._weight()) is None else weight
        # A copy, as a first layer may work in place.
        inputs = x.to(weight.device, x.dtype if x.is_complex() else weight.dtype, copy=True)
        if guided:
            inputs, kwargs = torch.cat([inputs, inputs]), self._doubled(kwargs, len(x))
        time_dtype = torch.promote_types(weight.real.dtype, torch.float32)
        if isinstance(t, Tensor):
            times = t.to(inputs.device, time_dtype).expand(len(x)).repeat(1 + guided)
        else:
            times = torch.full((len(inputs),), t, dtype=time_dtype, device=inputs.device)

        times = self.clock(times) if self.clock else times
        # Under autocast, t keeps its precision up to the first layer that needs the weights' dtype.
        is_half = weight.dtype in (torch.float16, torch.bfloat16) and not inputs.is_meta
        with (
            torch.set_grad_enabled(self.grad and torch.is_grad_enabled()),
            torch.autocast(inputs.device.type, weight.dtype) if is_half else nullcontext(),
            evaluating(self.net),
        ):
            if self._names_time:
                output = self.net(inputs, timestep=times, **kwargs)
            else:
                output = self.net(inputs, times, **kwargs)
        output = getattr(output, "sample", output)  # diffusers' models return a record
        if not isinstance(output, Tensor):
            return output  # type: ignore[no-any-return]  # solve names the type
        output = output.to(x.device, torch.promote_types(output.dtype, torch.float32))
        if self.has_variance:
            output = output[:, : x.shape[1]]
        if x.requires_grad and torch.is_grad_enabled() and not self.grad:
            output = cast(Tensor, NoGradient.apply(x, output))  # type: ignore[no-untyped-call]
        if guided:
            conditional, unconditional = output.chunk(2)
            output = unconditional.lerp(conditional, self.guidance)
        return -output if self.flips else output

    def _doubled(self, kwargs: Mapping[str, Any], samples: int) -> dict[str, Any]:
        if missing := [name for name in self.uncond if name not in kwargs]:
            raise ValueError(f"guidance needs the condition {missing[0]!r}; pass it in kwargs=")
        return {
            name: _join(name, value, self.uncond.get(name, value), samples)
            for name, value in kwargs.items()
        }


def _join(name: str, given: Any, blank: Any, samples: int) -> Any:
    """One argument for the conditional half of the batch followed by the unconditional half."""
    if isinstance(given, Mapping):
        return {key: _join(key, each, blank.get(key, each), samples) for key, each in given.items()}
    if given is blank and not (isinstance(given, Tensor) and given.shape[:1] == (samples,)):
        return given  # shared by all samples
    if isinstance(given, list) and isinstance(blank, list):
        return given + blank
    try:
        given = torch.as_tensor(given)
        given = given.expand(samples, *given.shape[1:])
        if isinstance(blank, int | float):
            if blank % 1 and not given.is_floating_point():
                raise TypeError(f"{blank} is not an integer")
            return torch.cat([given, torch.full_like(given, blank)])
        return torch.cat([given, torch.as_tensor(blank).to(given).expand_as(given)])
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"the condition {name!r} needs one entry a sample, and uncond[{name!r}] a number or a "
            f"tensor that broadcasts to it ({error})"
        ) from None
