"""The Gaussian noise that a stochastic solver adds at each step."""

import copy
import hashlib
from collections import defaultdict
from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import numpy as np

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.brownian import Brownian, increment
from flowsolve.arrays.types import Array, State, Time

Rng = Any
"""A seed, a `Brownian` path, a library's generator or key, or a list with one for each sample."""

Scales = Callable[[float], tuple[float, float]]

# Users often draw the initial state from the seed that they pass as `rng`, and the first step must
# not add that same noise again. Any nonzero salt would do, but changing it changes all samples.
_SALT_AT_TIME_ZERO = 0x5BD1E995


class Noise:
    """A source of standard normal draws in the shape of a state.

    A seed or a JAX key has no state, so it would repeat its draws in each solve of a chain over
    consecutive spans. It is therefore combined with the time at which the solve starts.
    A generator advances by itself, and is drawn from as it is.

    Any time below may be a NumPy array, with an entry for each sample or token.

    Args:
        backend: the backend of the state.
        rng: where the draws come from.
        start_time: the first node of the solve.
        scales: gives the schedule's (alpha, sigma) at a time, which a `Brownian` path needs.
    """

    def __init__(
        self, backend: Backend, rng: Rng, start_time: Time = 0.0, scales: Scales | None = None
    ) -> None:
        if backend.is_complex:
            raise TypeError(
                "a stochastic solve needs a real state; stack its real and imaginary parts"
            )
        self._backend = backend
        self._scales = scales
        self._is_per_sample = isinstance(rng, list | tuple)
        if self._is_per_sample and backend.shape[:1] != (len(rng),):
            raise ValueError(
                f"a list of {len(rng)} generators needs as many samples on the state's first "
                f"axis, but its shape is {backend.shape}"
            )

        leaf = backend.leaves[0]
        if self._is_per_sample:
            self._generators = [
                _make_generator(leaf, source, _of_sample(start_time, sample))
                for sample, source in enumerate(rng)
            ]
        else:
            self._generators = [_make_generator(leaf, rng, start_time)]

    def draw(self, start: Time = 0.0, end: Time = 1.0) -> State:
        """Return the draw for the step between these times, in the working dtype."""
        leaves = self._backend.leaves
        if not self._is_per_sample:
            arrays = self._draw_arrays(self._generators[0], start, end, first_axis=0)
            pairs = zip(leaves, arrays, strict=True)
            return self._backend.join([leaf.accept(array) for leaf, array in pairs])

        samples = [
            self._draw_arrays(generator, _of_sample(start, i), _of_sample(end, i), first_axis=1)
            for i, generator in enumerate(self._generators)
        ]
        stack = self._backend.xp.stack
        return self._backend.join([stack(arrays) for arrays in zip(*samples, strict=True)])

    @property
    def can_skip(self) -> bool:
        """Whether the draws come from JAX's keys, each of which is a function of its index."""
        has_path = any(isinstance(generator, Brownian) for generator in self._generators)
        return self._backend.library == "jax" and not has_path

    def skip(self, draws: Array) -> None:
        """Pass over this many draws, if `can_skip`. The number may be traced."""
        for keys in self._generators:
            keys.count += draws * len(self._backend.leaves)

    def __deepcopy__(self, memo: object) -> Self:
        """Return a copy that will make the same draws. It shares the backend."""
        clone = copy.copy(self)
        clone._generators = copy.deepcopy(self._generators)
        return clone

    def _draw_arrays(self, generator: Any, start: Time, end: Time, first_axis: int) -> list[Array]:
        """Return a draw for each array of the state, or with `first_axis=1` of one sample."""
        leaves = self._backend.leaves
        is_idle = (start == end).all() if isinstance(start, np.ndarray) else start == end
        if is_idle:
            # Solved alone, this sample would not have advanced its generator.
            return [
                leaf.cast(np.zeros(leaf.shape[first_axis:]), leaf.working_dtype) for leaf in leaves
            ]
        if not isinstance(generator, Brownian):
            return [leaf.normal(generator, leaf.shape[first_axis:]) for leaf in leaves]

        totals: list[Array] = [0.0] * len(leaves)
        for seed, weight in self._brownian_weights(generator, start, end).items():
            source = leaves[0].generator(seed)
            for position, leaf in enumerate(leaves):
                draw = leaf.normal(source, leaf.shape[first_axis:])
                draw *= _against(draw, weight, leaf)
                totals[position] += draw
        return totals

    def _brownian_weights(self, path: Brownian, start: Time, end: Time) -> dict[int, Array]:
        """Return the seeds of the draws that make up a step's, with the weight of each."""
        if self._scales is None:
            raise TypeError("a Brownian path is for the steps of a solve; pass a seed here")
        scales = self._scales

        def terms(start: float, end: float) -> list[tuple[int, float]]:
            ratios = [alpha / sigma for alpha, sigma in (scales(start), scales(end))]
            return increment(path, *ratios)

        if not isinstance(start, np.ndarray):
            return dict(terms(start, end))

        weights: dict[int, Array] = defaultdict(lambda: np.zeros(start.shape))
        is_moving = start != end
        for step in sorted(set(zip(start[is_moving], end[is_moving], strict=True))):
            takes_step = (start == step[0]) & (end == step[1])
            for seed, weight in terms(*step):
                weights[seed][takes_step] = weight
        return weights


def repeatable(rng: Rng, backend: Backend) -> Rng:
    """Return the rng if it gives the same noise in every solve, and else a seed in its place."""
    if isinstance(rng, list | tuple):
        return [repeatable(source, backend) for source in rng]
    has_no_state = isinstance(rng, Integral | Brownian) or backend.library == "jax"
    return rng if has_no_state else 0


def _of_sample(t: Time, sample: int) -> Time:
    """Return one sample's time, or the times of its tokens."""
    if not isinstance(t, np.ndarray):
        return t
    return t[sample] if t.ndim > 1 else float(t[sample])


def _against(draw: Array, weight: Array, leaf: Backend) -> Array:
    """Return a number as it is, and an array so that it broadcasts over the draw's first axes."""
    if not isinstance(weight, np.ndarray):
        return weight
    padding = (1,) * (draw.ndim - weight.ndim)
    return leaf.cast(weight.reshape(weight.shape + padding), leaf.working_dtype)


def _make_generator(backend: Backend, rng: Rng, start_time: Time) -> Any:
    """Return the generator that a solve from `start_time` draws from."""
    if isinstance(rng, Brownian):
        return rng

    salt = _salt(start_time)
    if isinstance(rng, Integral):
        # XOR is one-to-one, so the different seeds of a batch stay different.
        return backend.generator(int(rng) ^ salt)
    if rng is not None and salt != _SALT_AT_TIME_ZERO:
        rng = backend.fold_in(rng, salt)
    return backend.generator(rng)


def _salt(start_time: Time) -> int:
    """Return a hash of the start time that fits an int32, as JAX's seeds must."""
    times = start_time.ravel().tolist() if isinstance(start_time, np.ndarray) else [start_time]
    if min(times) == max(times):
        times = times[:1]
    if times == [0]:
        return _SALT_AT_TIME_ZERO
    text = "".join([float(t).hex() for t in times])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()) % 2**31
