"""The model that `wrap` builds."""

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from flowsolve.records import Record, find_buffer, record_of
from flowsolve_torch.models.clock import TimeMap
from flowsolve_torch.models.dialects import takes_time_by_name, unwrapped
from flowsolve_torch.models.guidance import Conditions, Guidance
from flowsolve_torch.models.modes import NoGradient, evaluate_in_backward, evaluating
from flowsolve_torch.models.outputs import OutputFormat
from flowsolve_torch.models.placement import Locator


class WrappedNetwork:
    """Places the state, reads the clock, calls the network, and guides what it predicts."""

    takes_float_time = True  # so that the guidance interval needs nothing back from the device

    def __init__(
        self, net: nn.Module, clock: TimeMap, output: OutputFormat, guidance: Guidance, grad: bool
    ) -> None:
        self.net, self.clock, self.output = net, clock, output
        self.guidance, self.grad = guidance, grad
        self._stored, self._record = find_buffer(net), record_of(net)
        self.__name__ = str(
            getattr(getattr(net, "config", None), "_name_or_path", type(net).__name__)
        )
        self._locate = Locator(net)
        self._names_time = takes_time_by_name(unwrapped(net))

    @property
    def device(self) -> torch.device:
        return self._locate(torch.empty(0, device="cpu")).device

    @property
    def flowsolve_record(self) -> Record:
        """Read from the device only when it has changed, so that a solve compiles to one graph."""
        if (stored := find_buffer(self.net)) is not self._stored:
            self._stored, self._record = stored, record_of(self.net)
        return self._record

    def parameters(self) -> Iterator[nn.Parameter]:
        if not self.grad:
            raise ValueError("the wrapped network records no gradients; pass wrap(net, grad=True)")
        return self.net.parameters()

    def __call__(self, x: Tensor, t: float | Tensor, **conditions: Any) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim == 0:
            raise TypeError("a wrapped network needs a torch state with samples on its first axis")
        placement = self._locate(x)
        state, times = placement.state(x), self.clock(placement.times(t, len(x)))
        records = self.grad and torch.is_grad_enabled()
        with torch.set_grad_enabled(records), placement.autocast(), evaluating(self.net):
            if self.guidance.applies(t):
                prediction = self.guidance(self._predict, state, times, conditions)
            else:
                prediction = self._predict(state, times, conditions)
        prediction = prediction.to(x.device)
        if records:
            prediction = prediction.view_as(prediction)  # the network may return a tensor it keeps
            evaluate_in_backward(self.net, prediction)
        elif x.requires_grad and torch.is_grad_enabled():
            return cast(Tensor, NoGradient.apply(x, prediction))  # type: ignore[no-untyped-call]
        return prediction

    def _predict(self, state: Tensor, times: Tensor, conditions: Conditions) -> Tensor:
        if self._names_time:
            output = self.net(state, timestep=times, **conditions)
        else:
            output = self.net(state, times, **conditions)
        output = getattr(output, "sample", output)  # diffusers' models return a record
        if not isinstance(output, Tensor):
            raise TypeError(
                f"the network returned a {type(output).__name__}, not a tensor; return the one "
                "tensor that it predicts, such as output[0]"
            )
        widened = output.to(torch.promote_types(output.dtype, torch.float32))
        return self.output.read(widened, state.shape)
