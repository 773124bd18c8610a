"""Classifier-free guidance, for conditions of any nesting."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flowsolve.arrays import trees
from flowsolve.arrays.aliases import State, Time
from flowsolve.arrays.operators import broadcasts
from flowsolve.checks import finite_numbers
from flowsolve_torch.models.identity import can_read
from flowsolve_torch.models.mixing import Mixing
from flowsolve_torch.models.placement import map_tensors

Conditions = Mapping[str, Any]
Predict = Callable[[State, Tensor, Conditions], State]
"""One call of the network, on a state, its times and its conditions."""

_NUMBER = (int, float, np.number)


class Guidance:
    """Calls the network with and without its conditions, for `mixing` to make one prediction.

    Both halves go through one call where it is plain how to join their conditions. Elsewhere each
    gets its own call, which needs no guess.
    """

    def __init__(
        self,
        mixing: Mixing,
        uncond: Conditions | None = None,
        interval: tuple[float, float] | None = None,
        shared: str | Collection[str] = (),
    ) -> None:
        self.mixing = mixing
        if mixing.can_guide and not (isinstance(uncond, Mapping) and uncond):
            raise ValueError('guidance needs the unconditional inputs, as in uncond={"label": 10}')
        if interval is not None:
            ends = finite_numbers("interval", interval)
            if len(ends) != 2 or not 0 <= ends[0] < ends[1] <= 1:
                raise ValueError(f"interval must be (low, high) inside [0, 1], not {interval}")
        self.uncond, self.interval = uncond or {}, interval
        self.shared = (shared,) if isinstance(shared, str) else tuple(shared)

    @property
    def _reads_time(self) -> bool:
        return bool(self.interval or self.mixing.rule or callable(self.mixing.weight))

    def __call__(
        self, predict: Predict, x: State, t: Time, times: Tensor, given: Conditions
    ) -> State:
        if isinstance(t, Tensor) and t.numel() > 1 and self._reads_time:
            raise ValueError(
                "this guidance depends on the time, so all samples need the same; leave out "
                "per_sample=, or guide by a number without interval= and rule="
            )
        is_inside = self.interval is None or self.interval[0] <= t <= self.interval[1]
        mix = self.mixing.at(t) if is_inside else None
        if mix is None:
            return predict(x, times, given)
        if missing := [name for name in self.uncond if name not in given]:
            raise ValueError(f"guidance needs the condition {missing[0]!r}; pass it in kwargs=")
        shared, samples = self._shared_places(given), times.shape[0]
        # A list as long as the batch may hold one entry a sample, or several batched conditions.
        has_ambiguous_list = any(
            _is_list_of(samples, node)
            for name, value in given.items()
            if name not in self.shared and not isinstance(value, Tensor)
            for node in trees.leaves(value, lambda node: _is_list_of(samples, node))
        )
        given = {name: _as_labels(given[name], self.uncond.get(name), samples) for name in given}
        pairs = {name: self._pairs(name, value) for name, value in given.items()}

        def conditions(leaf: Callable[[str, Any, Any], Any]) -> Conditions:
            return {
                name: trees.with_leaves(given[name], [leaf(*pair) for pair in pairs[name]])
                for name in given
            }

        def join(place: str, value: Any, blank: Any) -> Any:
            return value if place in shared else _join(place, value, blank, samples)

        if not has_ambiguous_list and all(
            value is blank if place in shared else _can_join(place, value, blank, samples)
            for each in pairs.values()
            for place, value, blank in each
        ):
            both = predict(map_tensors(_doubled, x), _doubled(times), conditions(join))
            return map_tensors(lambda pair, x: mix(pair[:samples], pair[samples:], x), both, x)
        # The network may write to its inputs, and reuse its output's buffer.
        conditional = predict(map_tensors(torch.clone, x), times.clone(), given)
        conditional = map_tensors(torch.clone, conditional)
        return map_tensors(mix, conditional, predict(x, times, conditions(_like)), x)

    def _pairs(self, name: str, value: Any) -> list[tuple[str, Any, Any]]:
        """The place of each leaf of a condition, with its value in each half."""
        if isinstance(value, Tensor):
            return [(name, value, self.uncond.get(name, value))]
        blank = trees.overlay(value, self.uncond.get(name, value), f"uncond[{name!r}]")
        named, blanks = trees.named_leaves(value, name), trees.leaves_beside(value, blank, name)
        return list(zip(named, named.values(), blanks, strict=True))

    def _shared_places(self, given: Conditions) -> set[str]:
        if not self.shared:
            return set()
        places = [place for name in given for place in trees.named_leaves(given[name], name)]
        found: set[str] = set()
        for name in self.shared:
            below = [place for place in places if f"{place}[".startswith(f"{name}[")]
            if not below:
                raise ValueError(f"shared names {name!r}, but the conditions are {places}")
            found.update(below)
        return found


def _doubled(x: Tensor) -> Tensor:
    return torch.cat([x, x])


def _is_list_of(count: int, node: Any) -> bool:
    return isinstance(node, list | tuple) and len(node) == count


def _as_labels(value: Any, blank: Any, samples: int) -> Any:
    """A list with a number for each sample is a tensor, unless its blank is a list too."""
    is_numbers = _is_list_of(samples, value) and all(isinstance(each, _NUMBER) for each in value)
    return torch.tensor(value) if is_numbers and isinstance(blank, (*_NUMBER, Tensor)) else value


def _can_join(place: str, value: Any, blank: Any, samples: int) -> bool:
    if value is blank:
        return not (isinstance(value, np.ndarray) and value.shape[:1] == (samples,))
    if isinstance(value, _NUMBER) and re.search(r"\[\d+\]$", place):  # an entry of a list
        return False
    if isinstance(value, Tensor) and isinstance(blank, Tensor) and blank.ndim == value.ndim > 1:
        return broadcasts(blank.shape[1:], value.shape[1:])  # else prompts of two lengths
    arrays = (*_NUMBER, Tensor, np.ndarray)
    return isinstance(value, arrays) and isinstance(blank, (*arrays, list, tuple))


def _join(place: str, value: Any, blank: Any, samples: int) -> Any:
    """One leaf for the conditional half of the batch followed by the unconditional half."""
    if value is blank and not (isinstance(value, Tensor) and value.shape[:1] == (samples,)):
        return value  # shared by all samples
    try:
        if not (isinstance(value, Tensor) and value.ndim and value.shape[0] == samples):
            value = torch.as_tensor(value)
            value = value.expand(samples, *value.shape[1:])
        return torch.cat([value, _like(place, value, blank).expand_as(value)])
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"the condition {place} needs one entry a sample, and its uncond a number or a tensor "
            f"that broadcasts to it; if all samples share it, name it in shared= ({error})"
        ) from None


def _like(place: str, value: Any, blank: Any) -> Any:
    """The blank in a tensor's dtype and on its device, and in its shape if it broadcasts to it."""
    if not isinstance(value, Tensor) or blank is None or blank is value:
        return blank
    is_whole = not (value.is_floating_point() or value.is_complex())
    if isinstance(blank, int | float):
        if is_whole and blank % 1:
            raise ValueError(f"the condition {place} holds integers, and its uncond is {blank}")
        return torch.full_like(value, blank)
    tensor = torch.as_tensor(blank)
    if is_whole and tensor.is_floating_point() and can_read() and tensor.frac().any():
        raise ValueError(f"the condition {place} holds integers, and its uncond has fractions")
    tensor = tensor.to(value)
    return tensor.expand_as(value) if broadcasts(tensor.shape, value.shape) else tensor
