"""The model that `wrap` builds."""

import copy
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import State, Time
from flowsolve.equations.records import Record, first_buffer, layers_of, record_of
from flowsolve.equations.settings import Setting
from flowsolve_torch.models.clock import TimeMap
from flowsolve_torch.models.dialects import takes_time_by_name, unwrapped
from flowsolve_torch.models.guidance import Conditions, Guidance
from flowsolve_torch.models.identity import can_read, landmarks_of, read_landmarks
from flowsolve_torch.models.modes import EvalMode, NoGradient, evaluate_in_backward, modules_of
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
    def _placement(self) -> Placement:
        return self.locate(torch.empty(0, device="cpu"), modules_of(self.net))

    @property
    def device(self) -> torch.device:
        return self._placement.device

    @property
    def compute_dtype(self) -> torch.dtype:
        """Outputs are widened to float32, but are only as precise as this."""
        placement = self._placement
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
        setting = Setting(self.guidance.mixing.extremes(), read_landmarks(self._landmarks))
        return setting.in_dtypes(self.compute_dtype)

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
        with _Calls(self) as call:
            return call(x, t, **conditions)

    def prepared(self) -> "_Calls":
        return _Calls(self)

    def predict(self, state: State, times: Tensor, conditions: Conditions) -> State:
        """One call of the network, on a state that is placed and a time that is its own."""
        if self._names_time:
            output = self.net(state, timestep=times, **conditions)
        else:
            output = self.net(state, times, **conditions)
        if isinstance(state, Tensor):
            return self._read(state, getattr(output, "sample", output))  # as diffusers returns it
        outputs = trees.leaves_beside(state, output, "the network's output")
        return trees.with_leaves(state, map(self._read, trees.leaves(state), outputs))

    def _read(self, state: Tensor, output: object) -> Tensor:
        if not isinstance(output, Tensor):
            raise TypeError(
                f"the network returned a {type(output).__name__}, not a tensor; return the one "
                "tensor that it predicts, such as output[0]"
            )
        if output.dtype is not torch.float32:
            output = output.to(torch.promote_types(output.dtype, torch.float32))
        return self.output.read(_beside(output, state), state.shape)


class _Calls:
    """A context for the calls of one run, which share eval mode and the network's placement."""

    copies_state = True

    def __init__(self, model: WrappedNetwork) -> None:
        self._model, self._mode = model, EvalMode(model.net)
        self._placement: Placement | None = None
        self._is_plain = False
        """Whether the state is one tensor, unguided, that the network takes as it is."""

    def __enter__(self) -> Self:
        self._mode.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._mode.__exit__()

    def __call__(self, x: State, t: Time, /, *_: Any, **conditions: Any) -> State:
        if not torch.is_grad_enabled():
            return self._predict(x, t, conditions)
        if self._model.grad:
            return map_tensors(self._recorded, self._predict(x, t, conditions))
        with torch.set_grad_enabled(False):
            prediction = self._predict(x, t, conditions)
        for tensor in (x,) if isinstance(x, Tensor) else trees.leaves(x):
            if tensor.requires_grad:
                return map_tensors(partial(NoGradient.apply, tensor), prediction)
        return prediction

    def _predict(self, x: State, t: Time, conditions: Conditions) -> State:
        model = self._model
        if self._placement is None:
            self._placement = model.locate(_tensors_of(x)[0], self._mode.modules)
            self._is_plain = self._placement.suits(x) and not model.guidance.mixing.can_guide
        if self._is_plain and type(t) is float:  # a small network would feel all that follows
            times = model.clock(x.new_full((x.shape[0],), t))
            return model.predict(x.clone(), times, conditions)
        placement, tensors = self._placement, _tensors_of(x)
        state = trees.with_leaves(x, [placement.state(tensor) for tensor in tensors])
        times = model.clock(placement.times(t, tensors[0].shape[0]))
        with placement.autocast():
            prediction = model.guidance(model.predict, state, t, times, conditions)
        has_moved = any(tensor.device != placement.device for tensor in tensors)
        return map_tensors(_beside, prediction, x) if has_moved else prediction

    def _recorded(self, prediction: Tensor) -> Tensor:
        prediction = prediction.view_as(prediction)  # the network may return a tensor it keeps
        evaluate_in_backward(self._model.net, prediction)
        return prediction


def _tensors_of(x: State) -> list[Tensor]:
    tensors = trees.leaves(x)
    for each in tensors:
        if not (isinstance(each, Tensor) and each.ndim and each.shape[0] == tensors[0].shape[0]):
            raise TypeError("a wrapped network needs a torch state with samples on its first axis")
    return tensors


def _beside(prediction: Tensor, x: Tensor) -> Tensor:
    return prediction if prediction.device == x.device else prediction.to(x.device)
