"""A network as training calls it: in flowsolve's time, whatever its own convention is.

A bare network is called as `net(x, t, **conditions)`. One that comes from `wrap` or
`from_diffusers` is called as in sampling, with its own timestep and sign. It keeps those, and its
schedule and prediction type, so the trained weights fit the pipeline that they came from.
"""

import copy
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from torch import Tensor, nn

from flowsolve.equations.flow import FlowODE
from flowsolve.equations.metadata import Metadata, StoredConvention, metadata_of
from flowsolve.equations.schedules import RF
from flowsolve_torch.models.built_in import built_in, uncompiled
from flowsolve_torch.models.conventions import FORWARD, Clock
from flowsolve_torch.models.guidance import Guidance
from flowsolve_torch.models.wrap import NEXT_TIME, WrappedNetwork, wrap
from flowsolve_torch.training.checkpoints import base_weights, set_metadata
from flowsolve_torch.training.inputs import Conditions, checked_kwargs, parameters_of
from flowsolve_torch.training.optimizers import check_trainable
from flowsolve_torch.training.targets import Target
from flowsolve_torch.training.teachers import network_kwargs, network_of


@dataclass(frozen=True)
class Trainable:
    """A network, with all that training must know to call it."""

    net: nn.Module
    """The user's module, which holds the weights and the metadata."""
    wrapped: WrappedNetwork | None = None
    """What calls it, unless it is called bare."""
    pretrained: FlowODE | None = None
    """The flow whose convention, schedule and prediction type it keeps, if it has its own."""
    kwargs: Conditions = field(default_factory=dict)
    """The keyword arguments of every call."""

    @staticmethod
    def of(given: object, kwargs: Conditions | None = None) -> "Trainable":
        """Return the network in a module, or in what `wrap` or `from_diffusers` returned."""
        kwargs = checked_kwargs(kwargs)
        if isinstance(given, nn.Module):
            if metadata_of(given).keys() & {"convention", "flow_map"}:
                return Trainable.of(wrap(given), kwargs)
            wrapped = _wrapped_network(wrap(given, uncond={})) if kwargs else None
            return Trainable(given, wrapped, kwargs=kwargs)

        net = network_of(given) if isinstance(given, FlowODE) else None
        if net is None:
            raise TypeError(
                "training needs an nn.Module, or what ft.wrap or ft.from_diffusers returns for "
                f"one, not {given!r}"
            )
        flow = cast(FlowODE, given)
        pretrained = flow if _has_own_convention(flow) else None
        return Trainable(net, _wrapped_network(flow), pretrained, kwargs)

    @cached_property
    def model(self) -> nn.Module:
        """The module that the loss calls, as `model(x, t, **conditions)`."""
        return self.net if self.wrapped is None else _InForwardTime(self.wrapped, self.kwargs)

    @property
    def is_flow_map(self) -> bool:
        """Whether it is called with a second time."""
        return bool(self.wrapped and self.wrapped.flow_map)

    @property
    def uncond(self) -> Conditions | None:
        """The null conditions that it was wrapped with, but for those of `kwargs`, which stay."""
        uncond = self.wrapped.guidance.uncond if self.wrapped else {}
        return {name: null for name, null in uncond.items() if name not in self.kwargs} or None

    @property
    def shift(self) -> float | None:
        """The shift of a pretrained rectified flow's grid, if it has one."""
        if self.pretrained and isinstance(self.pretrained.schedule, RF):
            return self.pretrained.shift
        return None

    def metadata(self, target: Target) -> Metadata:
        """Return what `wrap` must know of the network once it is trained for this target."""
        metadata = target.metadata()
        if self.wrapped and self.wrapped.flow_map:
            metadata["flow_map"] = self.wrapped.flow_map
        if self.wrapped and self.pretrained:
            clock = self.wrapped.clock
            metadata["convention"] = StoredConvention(
                clock=asdict(clock) if isinstance(clock, Clock) else None,
                is_reversed=self.wrapped.output.is_reversed,
                has_variance=self.wrapped.output.has_variance,
                shift=self.pretrained.shift,
            )
        return metadata

    def copy(self) -> "Trainable":
        """Return a copy without guidance, which shares the frozen weights with this network.

        If all weights are frozen, as a teacher's often are, all are copied and made trainable.
        """
        weights = list(self.net.parameters())
        is_all_frozen = not any(weight.requires_grad for weight in weights)
        copies: dict[int, Any] = {}  # deepcopy takes what stands here in place of a new copy
        if not is_all_frozen:
            frozen = [weight for weight in weights if not weight.requires_grad]
            copies = {id(each): each for each in [*frozen, *base_weights(self.net).values()]}

        net = copy.deepcopy(self.net, copies)
        if is_all_frozen:
            net.requires_grad_(True)
        check_trainable(net)
        if self.wrapped is None:
            return replace(self, net=net)

        wrapped = WrappedNetwork(
            copy.deepcopy(self.wrapped.net, copies),
            clock=self.wrapped.clock,
            output=self.wrapped.output,
            guidance=Guidance(uncond=self.wrapped.guidance.uncond),
            grad=False,
            flow_map=self.wrapped.flow_map,
        )
        wrapped.owner = net
        pretrained = copy.copy(self.pretrained)
        if pretrained:
            pretrained.model = wrapped
        return replace(self, net=net, wrapped=wrapped, pretrained=pretrained)

    def as_student(self, is_flow_map: bool) -> "Trainable":
        """Return a copy with no metadata, which takes a second time if it is to be a flow map."""
        if self.is_flow_map and not is_flow_map:
            raise ValueError(
                "this network takes two times; pass a network of one time as student=, or use "
                'distill(sample_steps="any")'
            )

        student = self.copy()
        set_metadata(student.net, {})
        if not is_flow_map:
            return student

        network = built_in(student.net)
        if network is not None:
            network.set_flow_map(True)
        wrapped = student.wrapped or _wrapped_network(wrap(student.net))
        wrapped.flow_map = wrapped.flow_map or _second_time_of(student.net)
        if student.pretrained and not Target(student.pretrained).is_rectified_velocity:
            raise ValueError("a flow map predicts a velocity; wrap the student without a schedule")
        return replace(student, wrapped=wrapped)

    def as_teacher(self) -> nn.Module | FlowODE:
        """Return a copy of the trained network, to make the pairs of the next round."""
        teacher = self.copy()
        return teacher.pretrained or teacher.net


class _InForwardTime(nn.Module):
    """Calls a wrapped network with a graph and without guidance, in whichever mode it is in."""

    def __init__(self, wrapped: WrappedNetwork, kwargs: Conditions) -> None:
        super().__init__()
        self.net = wrapped.net
        self._wrapped = wrapped
        self._kwargs = kwargs
        self._all_modules = list(wrapped.net.modules())

    def forward(self, x: Tensor, t: Tensor, /, **conditions: Any) -> Any:
        placement = self._wrapped.find_placement(x, self._all_modules)
        t_next = conditions.pop(NEXT_TIME, t) if self._wrapped.flow_map else None
        arguments = network_kwargs(conditions, self._kwargs, placement, samples=len(x))
        if t_next is not None:
            arguments[NEXT_TIME] = t_next

        output = self._wrapped.run_network(placement.copy(x), self._wrapped.clock(t), arguments)
        return output.to(x)


def _wrapped_network(flow: FlowODE) -> WrappedNetwork:
    return cast(WrappedNetwork, flow.model)


def _has_own_convention(flow: FlowODE) -> bool:
    """Return whether a wrapped network is other than those that `train` makes of a bare one."""
    wrapped = _wrapped_network(flow)
    metadata = metadata_of(wrapped)
    output = wrapped.output
    if (
        "convention" in metadata
        or wrapped.clock != FORWARD
        or output.is_reversed
        or output.has_variance
    ):
        return True

    target = Target(flow)
    if "prediction" in metadata:
        return not target.matches(Target.of(wrapped))
    return not target.is_rectified_velocity


def _second_time_of(net: nn.Module) -> str:
    """Return the name under which a bare network takes a second time, or raise if it has none."""
    if NEXT_TIME not in parameters_of(built_in(net) or uncompiled(net)):
        raise ValueError(
            f'sample_steps="any" needs a second time, but {type(net).__name__}.forward '
            "has no argument t_next. Pass a network with forward(x, t, t_next, **conditions) as "
            "student=, or for another name student=ft.wrap(net, flow_map=name)"
        )
    return NEXT_TIME
