"""The Gaussian noise that a stochastic solver adds at each step."""

import copy
import hashlib
from numbers import Integral
from typing import Any, Self

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.types import Array, State

Rng = Any
"""A seed, the array library's generator or key, or a list of these with one for each sample."""

# Users often draw the initial state from the seed that they pass as `rng`, and the first step must
# not add that same noise again. Any nonzero salt would do, but changing it changes all samples.
_SALT_AT_TIME_ZERO = 0x5BD1E995


class Noise:
    """A source of standard normal draws in the shape of a state.

    A seed or a JAX key has no state, so it would repeat its draws in each solve of a chain over
    consecutive spans. It is therefore combined with the time at which the solve starts.
    A generator advances by itself, and is drawn from as it is.

    Args:
        backend: the backend of the state.
        rng: where the draws come from.
        start_time: the first node of the solve.
    """

    def __init__(self, backend: Backend, rng: Rng, start_time: float = 0.0) -> None:
        if backend.is_complex:
            raise TypeError(
                "a stochastic solve needs a real state; stack its real and imaginary parts"
            )
        self._backend = backend
        self._is_per_sample = isinstance(rng, list | tuple)
        if self._is_per_sample and backend.shape[:1] != (len(rng),):
            raise ValueError(
                f"a list of {len(rng)} generators needs as many samples on the state's first "
                f"axis, but its shape is {backend.shape}"
            )

        sources = rng if self._is_per_sample else [rng]
        self._generators = [
            _make_generator(backend.leaves[0], source, start_time) for source in sources
        ]

    def draw(self) -> State:
        """Return the next draw, in the working dtype."""
        return self._backend.join([self._draw_array(leaf) for leaf in self._backend.leaves])

    def __deepcopy__(self, memo: object) -> Self:
        """Return a copy that will make the same draws. It shares the backend."""
        clone = copy.copy(self)
        clone._generators = copy.deepcopy(self._generators)
        return clone

    def _draw_array(self, leaf: Backend) -> Array:
        if self._is_per_sample:
            samples = [leaf.normal(generator, leaf.shape[1:]) for generator in self._generators]
            return leaf.xp.stack(samples)
        return leaf.accept(leaf.normal(self._generators[0], leaf.shape))


def _make_generator(backend: Backend, rng: Rng, start_time: float) -> Any:
    """Return the generator that a solve from `start_time` draws from."""
    if isinstance(rng, Integral):
        # XOR is one-to-one, so the different seeds of a batch stay different.
        return backend.generator(int(rng) ^ _salt(start_time))
    if rng is not None and start_time != 0:
        rng = backend.fold_in(rng, _salt(start_time))
    return backend.generator(rng)


def _salt(start_time: float) -> int:
    """Return a hash of the start time that fits an int32, as JAX's seeds must."""
    if start_time == 0:
        return _SALT_AT_TIME_ZERO
    digest = hashlib.sha256(float(start_time).hex().encode()).digest()
    return int.from_bytes(digest) % 2**31
