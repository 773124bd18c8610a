"""What flowsolve's own networks share, and one for data of up to a few thousand dimensions."""

import inspect
import json
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from flowsolve.checks import whole_number
from flowsolve.equations.flow import FlowODE
from flowsolve.equations.records import BUFFER, layers_of, record_of, schedule_of
from flowsolve.equations.targets import target_weights, trained_span

_Model = TypeVar("_Model")
_FREQUENCIES = 8
CLOCK_FEATURES = 2 * _FREQUENCIES + 1
_HORIZON = 1.02  # just past t = 1, which keeps 1 / (1 - t) bounded


class Network(nn.Module, ABC):
    """A network `v(x, t, label=None)` whose `state_dict` holds what training recorded.

    With `classes`, `label` is an integer below it. The label `classes`, or none, is unconditional;
    in training mode it replaces a share `label_dropout` of the labels, as guidance requires.
    Training data may hold that label itself only if `label_dropout` is 0.

    Its layers always compute a rectified flow's velocity, the only output that their form suits.
    Trained for another schedule or prediction, it converts that velocity exactly.

    A subclass keeps its arguments as attributes, and has the modules `labels` and `head`.
    """

    frequencies: Tensor
    flowsolve_record: Tensor | None
    labels: nn.Embedding | None
    _target: str | None = None
    """The record's schedule and prediction, as JSON so that the network can be pickled."""

    def __init__(self, classes: int, label_dropout: float) -> None:
        super().__init__()
        self.classes = whole_number("classes", classes, 0)
        if not 0 <= label_dropout < 1:
            raise ValueError(f"label_dropout must be in [0, 1), not {label_dropout}")
        self.label_dropout = float(label_dropout)
        self.register_buffer("frequencies", torch.arange(1, _FREQUENCIES + 1) * math.pi / 2)
        self.register_buffer(BUFFER, None)
        self.needs_label = False
        self.register_load_state_dict_pre_hook(_receive_record)  # type: ignore[no-untyped-call]

    def arguments(self) -> dict[str, float]:
        """What builds this network again."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def keep_record(self, stored: Tensor | None) -> None:
        """Hold what training recorded. It is read here, so that `forward` need not read it."""
        self.flowsolve_record = stored
        record = record_of(self)
        self.needs_label = record.get("needs_label", False)
        is_converted = "prediction" in record
        self._target = (
            json.dumps([record["schedule"], record["prediction"]]) if is_converted else None
        )

    def forward(self, x: Tensor, t: Tensor | float, label: Tensor | int | None = None) -> Tensor:
        if self._target is None:
            return self._velocity(x, t, label)
        convert = torch.compiler.disable(_factors) if torch.compiler.is_compiling() else _factors
        scale, time, of_state, of_velocity = convert(self._target, x, t).unbind(1)
        state = scale * x
        return of_state * state + of_velocity * self._velocity(state, time, label)

    @abstractmethod
    def _velocity(self, x: Tensor, t: Tensor | float, label: Tensor | int | None) -> Tensor:
        """A rectified flow's."""

    def _clock(self, t: Tensor | float, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """A column of t, one of about 1 / (1 - t), and their features."""
        t = torch.as_tensor(t).to(self.frequencies).clamp(0, 1).reshape(-1, 1).expand(count, 1)
        angles, gain = t * self.frequencies, 1 / (_HORIZON - t)
        return t, gain, torch.cat([angles.sin(), angles.cos(), gain.log()], dim=1)

    def _with_label(self, hidden: Tensor, label: Tensor | int | None) -> Tensor:
        if self.labels is None:
            if label is not None:
                raise ValueError(
                    f"this {type(self).__name__} takes no labels; build it with classes=, or leave "
                    "them out"
                )
            return hidden
        try:
            embedded: Tensor = self.labels(self._labels(label, hidden))
        except IndexError:
            raise ValueError(
                f"labels must be from 0 to {self.classes - 1}, or {self.classes} for no class"
            ) from None
        return hidden + embedded

    def _labels(self, label: Tensor | int | None, x: Tensor) -> Tensor:
        labels = torch.as_tensor(self.classes if label is None else label, device=x.device)
        if labels.is_floating_point() or (labels.numel() != 1 and labels.numel() != x.shape[0]):
            raise ValueError(
                f"label must hold one integer a sample, not {labels.dtype} of the shape "
                f"{tuple(labels.shape)}"
            )
        labels = labels.long().reshape(-1).expand(x.shape[0])
        if not self.training:
            if self.needs_label and (labels == self.classes).any():
                raise ValueError(
                    "this network needs a label, as its teacher had no unconditional branch to "
                    "teach; pass one, or teach it again from wrap(net, uncond=...)"
                )
            return labels
        if label is None:
            warnings.warn(
                "this network has classes but is trained without labels, so it learns no class; "
                'pass conditions={"label": labels}',
                stacklevel=1,
            )
            return labels
        # Labels counted from 1 would otherwise lose their last class to the unconditional label.
        highest = self.classes - (self.label_dropout > 0)
        if ((labels < 0) | (labels > highest)).any():
            raise ValueError(
                f"labels must be from 0 to {highest}, not {labels.min()} to {labels.max()}; count "
                "them from 0, or build the network with more classes="
            )
        dropped = torch.rand(x.shape[0], device=x.device) < self.label_dropout
        return labels.masked_fill(dropped, self.classes)


class MLP(Network):
    """A residual MLP for samples of any shape with `dim` values. See `Network` for the labels.

    Its output is gate (aim - x) / (1 - t), with an aim and a gate for each coordinate. So the noise
    need not pass through the hidden layers, and the steep field near thin data is easy to learn.
    """

    def __init__(
        self,
        dim: int,
        width: int = 256,
        depth: int = 6,
        classes: int = 0,
        label_dropout: float = 0.1,
    ) -> None:
        super().__init__(classes, label_dropout)
        self.dim, self.width = whole_number("dim", dim), whole_number("width", width, 2)
        self.depth = whole_number("depth", depth, 1, 10_000)
        self.stem = nn.Linear(dim + CLOCK_FEATURES, width)
        self.labels = nn.Embedding(classes + 1, width) if classes else None
        self.blocks = nn.Sequential(*(_GatedBlock(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 2 * dim)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def _velocity(self, x: Tensor, t: Tensor | float, label: Tensor | int | None) -> Tensor:
        if x.ndim == 0 or math.prod(x.shape[1:]) != self.dim:
            raise ValueError(
                f"MLP(dim={self.dim}) needs a batch of samples with {self.dim} values each, "
                f"not the shape {tuple(x.shape)}"
            )
        flat = x.reshape(x.shape[0], self.dim)
        _, gain, clock = self._clock(t, x.shape[0])
        hidden = self._with_label(self.stem(torch.cat([flat, clock], dim=1)), label)
        aim, gate = self.head(functional.silu(self.norm(self.blocks(hidden)))).chunk(2, dim=1)
        velocity: Tensor = (aim - flat) * gate.sigmoid() * (2 * gain)
        return velocity.reshape(x.shape)


def uncompiled(net: _Model) -> _Model:
    return getattr(net, "_orig_mod", net)


def built_in(net: object) -> Network | None:
    """The `Network` that `net` is, or wraps without adding weights."""
    inner = uncompiled(layers_of(net)[-1])
    return inner if isinstance(inner, Network) else None


def _factors(target: str, x: Tensor, t: Tensor | float) -> Tensor:
    """`_as_rectified` for each sample. Schedules run on the host, and are not compiled."""
    times = t.reshape(-1).tolist() if isinstance(t, Tensor) else [float(t)]
    rows = {time: _as_rectified(_flow_of(target), time) for time in set(times)}
    return x.new_tensor([rows[time] for time in times]).reshape(-1, 4, *[1] * (x.ndim - 1))


@lru_cache(maxsize=16)
def _flow_of(target: str) -> FlowODE:
    schedule, prediction = json.loads(target)
    return FlowODE(lambda x, t: x, schedule_of({"schedule": schedule}), prediction)


def _as_rectified(flow: FlowODE, t: float) -> tuple[float, float, float, float]:
    """The factor from x to a rectified flow's state y, y's time, and the output's weights of y, v.

    At that time s, the data is y + (1 - s) v and the noise y - s v.
    """
    first, last = trained_span(flow)
    alpha, sigma, a, b = target_weights(flow, min(max(t, first), last))
    s = alpha / (alpha + sigma)
    return 1 / (alpha + sigma), s, a + b, a * (1 - s) - b * s


def _receive_record(net: Network, weights: Mapping[str, Tensor], prefix: str, *_: object) -> None:
    """Weights bring their own record, or the lack of one."""
    if prefix + "head.weight" in weights:
        stored = weights.get(prefix + BUFFER)
        device = net.frequencies.device
        net.keep_record(None if stored is None else stored.to(device, torch.uint8, copy=True))


class _GatedBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, width // 2 * 2), nn.Linear(width // 2, width)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, value = self.up(self.norm(hidden)).chunk(2, dim=1)
        update: Tensor = self.down(functional.silu(gate) * value)
        return hidden + update
