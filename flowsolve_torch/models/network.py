"""The model that `wrap` builds."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import Model, State, Time
from flowsolve.equations.records import Record, first_buffer, layers_of, record_of
from flowsolve.equations.settings import Setting
from flowsolve_torch.models.clock import TimeMap
from flowsolve_torch.models.dialects import takes_time_by_name, unwrapped
from flowsolve_torch.models.guidance import Conditions, Guidance
from flowsolve_torch.models.identity import can_read, landmarks_of, read_landmarks
from flowsolve_torch.models.modes import NoGradient, evaluate_in_backward, evaluating
from flowsolve_torch.models.outputs import OutputFormat
from flowsolve_torch.models.placement import Locator, Placement, map_tensors


class WrappedNetwork:
    """Places the state, reads the clock, calls the network, and guides what it predicts."""

    takes_float_time = True  # so that the guidance interval needs nothing back from the device

    def __init__(
        self, net: nn.Module, clock: TimeMap, output: OutputFormat, guidance: Guidance, grad: bool
    ) -> None:
        self.net, self.clock, self.output = net, clock, output
        self.guidance, self.grad = guidance, grad
        self._layers = layers_of(net)
        self._stored, self._record = first_buffer(self._layers), record_of(net)
        self.__name__ = str(
            getattr(getattr(net, "config", None), "_name_or_path", type(net).__name__)
        )
        self.locate = Locator(net)
        self._names_time = takes_time_by_name(unwrapped(net))

    @property
    def device(self) -> torch.device:
        return self.locate(torch.empty(0, device="cpu")).device

    @property
    def compute_dtype(self) -> torch.dtype:
        """Outputs are widened to float32, but are only as precise as this."""
        placement = self.locate(torch.empty(0, device="cpu"))
        if torch.is_autocast_enabled(placement.device.type):
            return torch.get_autocast_dtype(placement.device.type)
        return placement.dtype

    @property
    def flowsolve_record(self) -> Record:
        """Read from the device only when it has changed, so that a solve compiles to one graph."""
        if (stored := first_buffer(self._layers)) is not self._stored:
            self._stored, self._record = stored, record_of(self.net)
        return self._record

    @property
    def flowsolve_setting(self) -> Setting:
        """Only fitted solvers ask, once a solve."""
        if not can_read():
            return Setting()
        return Setting(self.guidance.mixing.extremes(), read_landmarks(self._landmarks))

    @cached_property
    def _landmarks(self) -> list[Tensor]:
        return landmarks_of(self.net)

    def for_samples(self, index: slice, samples: int) -> "WrappedNetwork":
        """The model for a part of a batch, which matters if each sample has its own guidance."""
        twin = copy.copy(self)
        twin.guidance = copy.copy(self.guidance)
        twin.guidance.mixing = self.guidance.mixing.for_samples(index, samples)
        return twin

    def parameters(self) -> Iterator[nn.Parameter]:
        if not self.grad:
            raise ValueError("the wrapped network records no gradients; pass wrap(net, grad=True)")
        return self.net.parameters()

    def __call__(self, x: State, t: Time, /, **conditions: Any) -> State:
        with evaluating(self.net):
            return _Calls(self)(x, t, **conditions)

    @contextmanager
    def prepared(self) -> Iterator[Model]:
        """The model for a run of calls, which share eval mode and the network's placement."""
        with evaluating(self.net):
            yield _Calls(self)

    def predict(self, state: State, times: Tensor, conditions: Conditions) -> State:
        """One call of the network, on a state that is placed and a time that is its own."""
        if self._names_time:
            output = self.net(state, timestep=times, **conditions)
        else:
            output = self.net(state, times, **conditions)
        if isinstance(state, Tensor):
            return self._read(state, getattr(output, "sample", output))  # as diffusers returns it
        return trees.map_leaves(self._read, state, output)

    def _read(self, state: Tensor, output: object) -> Tensor:
        if not isinstance(output, Tensor):
            raise TypeError(
                f"the network returned a {type(output).__name__}, not a tensor; return the one "
                "tensor that it predicts, such as output[0]"
            )
        if output.dtype is not torch.float32:
            output = output.to(torch.promote_types(output.dtype, torch.float32))
        return self.output.read(output, state.shape)


class _Calls:
    """The calls of one run. The first finds the placement."""

    def __init__(self, model: WrappedNetwork) -> None:
        self._model = model
        self._placement: Placement | None = None

    def __call__(self, x: State, t: Time, /, *_: Any, **conditions: Any) -> State:
        first = x if isinstance(x, Tensor) and x.ndim else _first_tensor(x)
        model, placement = self._model, self._placement
        if placement is None:
            placement = self._placement = model.locate(first)
        state = map_tensors(placement.state, x)
        times = model.clock(placement.times(t, first.shape[0]))
        has_grad = torch.is_grad_enabled()
        if placement.is_half or (has_grad and not model.grad):
            with torch.set_grad_enabled(has_grad and model.grad), placement.autocast():
                prediction = model.guidance(model.predict, state, t, times, conditions)
        else:
            prediction = model.guidance(model.predict, state, t, times, conditions)
        prediction = map_tensors(_beside, prediction, x)
        if not has_grad:
            return prediction
        if model.grad:
            return map_tensors(self._recorded, prediction)
        origin = first if first is x else next(filter(_needs_grad, trees.leaves(x)), first)
        if origin.requires_grad:
            return map_tensors(partial(NoGradient.apply, origin), prediction)
        return prediction

    def _recorded(self, prediction: Tensor) -> Tensor:
        prediction = prediction.view_as(prediction)  # the network may return a tensor it keeps
        evaluate_in_backward(self._model.net, prediction)
        return prediction


def _first_tensor(x: State) -> Tensor:
    tensors = trees.leaves(x)
    is_batched = all(isinstance(each, Tensor) and each.ndim for each in tensors)
    if not is_batched or len({each.shape[0] for each in tensors}) != 1:
        raise TypeError("a wrapped network needs a torch state with samples on its first axis")
    return cast(Tensor, tensors[0])


def _beside(prediction: Tensor, x: Tensor) -> Tensor:
    return prediction if prediction.device == x.device else prediction.to(x.device)


def _needs_grad(x: Tensor) -> bool:
    return x.requires_grad
