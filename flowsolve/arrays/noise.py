"""Standard normal draws in a state's shape."""

import copy
from numbers import Integral
from typing import Any, Self

from flowsolve.arrays.aliases import Array, State
from flowsolve.arrays.backends import Backend

Rng = Any
"""A seed, the array library's generator or key, or a list of these with one for each sample."""

# The start is often drawn from the same seed, and the first step must not add that noise again.
_OTHER_STREAM = 0x5BD1E995


class Noise:
    def __init__(self, backend: Backend, rng: Rng) -> None:
        if backend.is_complex:
            raise TypeError("noise in the steps needs a real state; stack its two parts")
        self._backend, self._is_per_sample = backend, isinstance(rng, list | tuple)
        if self._is_per_sample and backend.shape[:1] != (len(rng),):
            raise ValueError(
                f"a list of {len(rng)} generators needs as many samples on the state's first "
                f"axis, but its shape is {backend.shape}"
            )
        self._generators = [
            backend.leaves[0].generator(
                int(each) ^ _OTHER_STREAM if isinstance(each, Integral) else each
            )
            for each in (rng if self._is_per_sample else [rng])
        ]

    def draw(self) -> State:
        return self._backend.join([self._draw(leaf) for leaf in self._backend.leaves])

    def __deepcopy__(self, memo: object) -> Self:
        twin = copy.copy(self)
        twin._generators = copy.deepcopy(self._generators)
        return twin

    def _draw(self, leaf: Backend) -> Array:
        if not self._is_per_sample:
            return leaf.accept(leaf.normal(self._generators[0], leaf.shape))
        return leaf.xp.stack([leaf.normal(each, leaf.shape[1:]) for each in self._generators])
