"""The base class of the built-in networks, `MLP` and `UNet`."""

import inspect
import json
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from flowsolve.checks import whole_number
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.metadata import BUFFER, Metadata, decode_buffer, layers_of, schedule_of
from flowsolve.equations.targets import target_weights, trained_span

_Model = TypeVar("_Model")

_FREQUENCIES = 8
TIME_FEATURES = 2 * _FREQUENCIES + 1
"""The size of the time embedding: a sine and a cosine for each frequency, and one logarithm."""

# The output is divided by (_POLE - t). A pole just past t = 1 keeps the output bounded there.
_POLE = 1.02


class Network(nn.Module, ABC):
    """A network `v(x, t, label=None)` whose `state_dict` includes its training metadata.

    The layers predict a destination and a gate for each coordinate of x. The rectified flow's
    velocity is then

        v = 2 sigmoid(gate) (destination - x) / (1.02 - t).

    In this form the noise in x need not pass through the hidden layers, and the steep field near
    thin data is easy to learn. A network that was trained for another schedule or prediction type
    still computes this velocity, and converts it exactly.

    A subclass keeps its constructor's arguments as attributes of the same names. It has a last
    layer `head`, which starts at zero, and an embedding `labels`, which is None without classes.
    """

    frequencies: Tensor
    flowsolve_record: Tensor | None
    labels: nn.Embedding | None
    _target: str | None = None
    """The trained schedule and prediction type, as JSON so that the network can be pickled."""

    def __init__(self, classes: int, label_dropout: float) -> None:
        super().__init__()
        self.classes = whole_number("classes", classes, 0)
        if not 0 <= label_dropout < 1:
            raise ValueError(f"label_dropout must be in [0, 1), not {label_dropout}")
        self.label_dropout = float(label_dropout)
        self.flowsolve_metadata: Metadata = {}
        self.needs_label = False

        self.register_buffer("frequencies", torch.arange(1, _FREQUENCIES + 1) * math.pi / 2)
        self.register_buffer(BUFFER, None)
        self.register_load_state_dict_pre_hook(_load_metadata)  # type: ignore[no-untyped-call]

    @abstractmethod
    def _check_and_reshape(self, x: Tensor) -> Tensor:
        """Return x in the shape that the layers take, with the features on axis 1."""

    @abstractmethod
    def _layers(self, x: Tensor, time_embedding: Tensor, labels: Tensor | None) -> Tensor:
        """Return the destination and the gate, concatenated on axis 1."""

    def forward(self, x: Tensor, t: Tensor | float, label: Tensor | int | None = None) -> Tensor:
        """Return the network's prediction at the state x and the time t.

        Args:
            x: A batch of samples.
            t: The time, from 0 (noise) to 1 (data). One number, or one for each sample.
            label: The class of all samples, or of each. None is unconditional.

        Returns:
            A tensor of x's shape. It is a rectified flow's velocity, unless `train` was given
            another schedule or prediction type.

        Raises:
            ValueError: If x has the wrong shape, or a label is out of range.

        Example:
            >>> import torch
            >>> import flowsolve_torch as ft
            >>> ft.MLP(2, width=8, depth=1)(torch.ones(5, 2), 0.5).shape
            torch.Size([5, 2])
        """
        if self._target is None:
            return self._velocity(x, t, label)

        get_factors = _conversion_factors
        if torch.compiler.is_compiling():
            # Schedules are Python functions of a float, so they cannot be compiled.
            get_factors = torch.compiler.disable(_conversion_factors)
        scale, time, state_weight, velocity_weight = get_factors(self._target, x, t).unbind(1)
        state = scale * x
        return state_weight * state + velocity_weight * self._velocity(state, time, label)

    def arguments(self) -> dict[str, float]:
        """Return the constructor's arguments, from which `load` builds this network again."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_metadata(self, metadata: Metadata) -> None:
        """Store the training metadata, both as an attribute and in the `state_dict`."""
        self.flowsolve_metadata = metadata
        self.flowsolve_record = None
        if metadata:
            text = json.dumps(metadata, sort_keys=True).encode()
            self.flowsolve_record = self.frequencies.new_tensor(list(text), dtype=torch.uint8)

        self.needs_label = metadata.get("needs_label", False)
        self._target = None
        if "prediction" in metadata:
            self._target = json.dumps([metadata["schedule"], metadata["prediction"]])

    def keep_record(self, stored: Tensor | None) -> None:  # RENAMED: set_metadata
        self.set_metadata({} if stored is None else decode_buffer(stored))

    def _velocity(self, x: Tensor, t: Tensor | float, label: Tensor | int | None) -> Tensor:
        """Return the rectified flow's velocity, by the formula in the class's docstring."""
        state = self._check_and_reshape(x)
        labels = self._checked_labels(label, state)
        t = torch.as_tensor(t).to(self.frequencies).clamp(0, 1)
        t = t.reshape(-1, 1).expand(state.shape[0], 1)

        gain = 1 / (_POLE - t)
        angles = t * self.frequencies
        time_embedding = torch.cat([angles.sin(), angles.cos(), gain.log()], dim=1)

        destination, gate = self._layers(state, time_embedding, labels).chunk(2, dim=1)
        velocity = (destination - state) * gate.sigmoid() * (2 * _aligned(gain, state))
        return velocity.reshape(x.shape)

    def _add_label_embedding(self, hidden: Tensor, labels: Tensor | None) -> Tensor:
        """Return `hidden` plus the embedding of each sample's label, if there are classes."""
        if self.labels is None:
            return hidden
        try:
            embedding: Tensor = self.labels(labels)
        except IndexError:
            raise ValueError(
                f"labels must be from 0 to {self.classes - 1}, or {self.classes} for no class"
            ) from None
        return hidden + embedding

    def _checked_labels(self, label: Tensor | int | None, x: Tensor) -> Tensor | None:
        """Return one label for each sample, after any dropout. Return None without classes."""
        if not self.classes:
            if label is not None:
                raise ValueError(
                    f"this {type(self).__name__} takes no labels; build it with classes=, or leave "
                    "them out"
                )
            return None

        batch_size = x.shape[0]
        labels = torch.as_tensor(self.classes if label is None else label, device=x.device)
        if labels.is_floating_point() or (labels.numel() != 1 and labels.numel() != batch_size):
            raise ValueError(
                f"label must hold one integer a sample, not {labels.dtype} of the shape "
                f"{tuple(labels.shape)}"
            )
        labels = labels.long().reshape(-1).expand(batch_size)

        if not self.training:
            if self.needs_label and (labels == self.classes).any():
                raise ValueError(
                    "this network needs a label, because its teacher had no unconditional "
                    "prediction; pass one, or train it again from wrap(teacher, uncond=...)"
                )
            return labels
        if label is None:
            warnings.warn(
                "this network has classes but is trained without labels, so it learns no class; "
                'pass conditions={"label": labels}',
                stacklevel=1,
            )
            return labels
        return self._drop_labels(labels)

    def _drop_labels(self, labels: Tensor) -> Tensor:
        """Replace a random fraction of the labels by the unconditional label."""
        # With dropout, the data may not hold the unconditional label. Labels that are counted from
        # 1 would otherwise lose their last class to it.
        highest = self.classes - 1 if self.label_dropout > 0 else self.classes
        if ((labels < 0) | (labels > highest)).any():
            raise ValueError(
                f"labels must be from 0 to {highest}, not {labels.min()} to {labels.max()}; count "
                "them from 0, or build the network with more classes="
            )

        is_dropped = torch.rand(labels.shape[0], device=labels.device) < self.label_dropout
        return labels.masked_fill(is_dropped, self.classes)


def uncompiled(net: _Model) -> _Model:
    """Return the module that `torch.compile` wrapped, or `net` itself if it is not compiled."""
    children = list(net.children()) if isinstance(net, nn.Module) else []
    if len(children) != 1:  # the wrapper has the original as its only child
        return net

    from accelerate.utils import is_compiled_module  # slow to import, and `load` rarely needs it

    return cast(_Model, children[0]) if is_compiled_module(net) else net


def built_in(net: object) -> Network | None:
    """Return the built-in network that `net` is, or that it wraps without adding weights."""
    inner = uncompiled(layers_of(net)[-1])
    return inner if isinstance(inner, Network) else None


def _aligned(values: Tensor, x: Tensor) -> Tensor:
    """Append axes of size 1 to `values`, so that its axes line up with the first axes of x."""
    return values.reshape(values.shape + (1,) * (x.ndim - values.ndim))


def _load_metadata(net: Network, weights: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """Take the metadata from a `state_dict` that is being loaded, or clear it if there is none."""
    if prefix + "head.weight" not in weights:  # a partial load leaves the metadata as it is
        return
    stored = weights.get(prefix + BUFFER)
    net.set_metadata({} if stored is None else decode_buffer(stored))


def _conversion_factors(target: str, x: Tensor, t: Tensor | float) -> Tensor:
    """Return the four results of `_conversion_at` on axis 1, ready to broadcast against x."""
    times = t.reshape(-1).tolist() if isinstance(t, Tensor) else [float(t)]
    flow = _flow_of(target)
    factors = {time: _conversion_at(flow, time) for time in set(times)}
    rows = x.new_tensor([factors[time] for time in times])
    return rows.reshape((-1, 4) + (1,) * (x.ndim - 1))


@lru_cache(maxsize=16)
def _flow_of(target: str) -> FlowODE:
    """Return a flow with the schedule and prediction type in `target`. Its model is not used."""
    schedule, prediction = json.loads(target)
    return FlowODE(lambda x, t: x, schedule_of({"schedule": schedule}), prediction)


def _conversion_at(flow: FlowODE, t: float) -> tuple[float, float, float, float]:
    """Return the factors that express the prediction of `flow` through a rectified flow.

    The state x = alpha data + sigma noise is a multiple of the rectified flow's state
    y = x / (alpha + sigma) at the time s = alpha / (alpha + sigma). With the velocity v there,
    the data is y + (1 - s) v and the noise is y - s v. The prediction is a sum of those two.

    Returns:
        The factor from x to y, the time s, and the weights of y and of v in the prediction.
    """
    first, last = trained_span(flow)
    alpha, sigma, data_weight, noise_weight = target_weights(flow, min(max(t, first), last))

    s = alpha / (alpha + sigma)
    state_weight = data_weight + noise_weight
    velocity_weight = data_weight * (1 - s) - noise_weight * s
    return 1 / (alpha + sigma), s, state_weight, velocity_weight
