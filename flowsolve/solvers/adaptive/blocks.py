"""A state as the loop holds it: a list of blocks, each a number or an array.

A method only adds blocks and scales them, so one step serves every kind. `blocks_for` chooses the
kind on which that arithmetic is cheapest.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from flowsolve.arrays.backend import Backend
from flowsolve.arrays.host import to_host
from flowsolve.arrays.numpy_backend import NumberBackend
from flowsolve.arrays.types import Array, DType, State
from flowsolve.solvers.adaptive.control import Value

Blocks: TypeAlias = list[Any]

_MAX_NUMBERS = 8
"""Up to this many values, Python's arithmetic on each is quicker than NumPy's on all."""
MAX_HOST_VALUES = 2**16
"""Up to this many values, NumPy's operations are quicker than torch's on the CPU."""


class ArrayBlocks:
    """One block for each array of the state.

    Args:
        backend: The state's backend.
        on_host: Whether the blocks are NumPy arrays, or else arrays of the state's library.

    Attributes:
        xp: The library of the blocks.
    """

    def __init__(self, backend: Backend, on_host: bool) -> None:
        self.backend = backend
        self.on_host = on_host
        self.xp = np if on_host else backend.xp
        self._largest = np.maximum.reduce if on_host else backend.xp.amax
        self._leaves = backend.leaves
        self._are_complex = [leaf.is_complex for leaf in self._leaves]
        self._dtypes = [_numpy_dtype(leaf) for leaf in self._leaves]

    def pack(self, x: State) -> Blocks:
        """Return a state's blocks, in new memory, because a model may reuse its output buffer."""
        return self.from_arrays([self._read(array) for array in self.backend.split(x)])

    def unpack(self, blocks: Blocks) -> State:
        """Return the state in the working dtype. It may share memory with the blocks."""
        arrays = self.to_arrays(blocks)
        return self.backend.join(list(map(self._write, self._leaves, self._dtypes, arrays)))

    def from_arrays(self, arrays: Sequence[Array]) -> Blocks:
        """Return the blocks of arrays that have the state's shapes and the library `xp`."""
        return list(arrays)

    def to_arrays(self, blocks: Blocks) -> Sequence[Array]:
        """Undo `from_arrays`."""
        return blocks

    def magnitudes(self, states: Sequence[Blocks]) -> list[Array]:
        """Return the absolute values of each array on the host, with the states on a first axis."""
        columns = zip(*map(self.to_arrays, states), strict=True)
        if self.on_host:
            return [abs(np.array(column)) for column in columns]
        return [abs(np.array([to_host(array) for array in column])) for column in columns]

    def from_host(self, arrays: Sequence[Array]) -> Blocks:
        """Return the blocks of real NumPy arrays that have the state's shapes."""
        cast = []
        for leaf, array in zip(self._leaves, arrays, strict=True):
            dtype = self.xp.float64 if leaf.is_double else self.xp.float32
            cast.append(np.asarray(array, dtype) if self.on_host else leaf.cast(array, dtype))
        return self.from_arrays(cast)

    def norms(self, errors: Sequence[Blocks], x: Blocks, floors: Blocks) -> list[Value]:
        """Return the size of each error relative to |x| + floors.

        That size is the RMS of a sample, and the worst sample of the worst block counts.
        """
        xp = self.xp
        worst = None
        for i, leaf in enumerate(self._leaves):
            if 0 in leaf.shape:
                continue
            rows = (
                np.array([e[i] for e in errors]) if xp is np else xp.stack([e[i] for e in errors])
            )
            ratios = rows / (abs(x[i]) + floors[i])
            squares = self._mean_squares(
                abs(ratios) if self._are_complex[i] else ratios, leaf.shape
            )
            worst = squares if worst is None else xp.maximum(worst, squares)
        return self._control_values(worst if xp is np else self.backend.detach(worst))

    def _mean_squares(self, ratios: Array, shape: tuple[int, ...]) -> Array:
        """Return the worst sample's mean square, for each row of `ratios`."""
        values = math.prod(shape[1:])
        ratios = ratios.reshape(len(ratios), -1, values)
        return self._largest(self._sum_squares(ratios, "esv,esv->es"), 1) / values

    def _sum_squares(self, ratios: Array, subscripts: str) -> Array:
        if self.xp is np:  # NumPy's `sum` is slow along a short axis
            return np.einsum(subscripts, ratios, ratios)
        return (ratios * ratios).sum(subscripts.index("v"))

    def _control_values(self, mean_squares: Array) -> list[Value]:
        return list(map(math.sqrt, mean_squares.tolist()))

    def _read(self, array: Array) -> Array:
        if not self.on_host:
            return 1.0 * array
        return np.array(array.numpy(force=True) if self.backend.library == "torch" else array)

    def _write(self, leaf: Backend, dtype: DType, array: Array) -> Array:
        if not self.on_host:
            return leaf.cast(array, leaf.working_dtype)
        if type(leaf) is NumberBackend:
            return leaf.downcast(array)

        array = np.asarray(array, dtype, order="C")
        if leaf.library == "numpy":
            return array
        return leaf.xp.from_numpy(array) if leaf.library == "torch" else leaf.xp.asarray(array)


class SampleBlocks(ArrayBlocks):
    """One block of shape (values, samples) for each array, where each sample has its own steps."""

    def from_arrays(self, arrays: Sequence[Array]) -> Blocks:
        blocks = [array.reshape(len(array), -1).T for array in arrays]
        return list(map(np.ascontiguousarray, blocks)) if self.on_host else blocks

    def to_arrays(self, blocks: Blocks) -> Sequence[Array]:
        pairs = zip(blocks, self._leaves, strict=True)
        return [block.T.reshape(block.shape[1], *leaf.shape[1:]) for block, leaf in pairs]

    def _mean_squares(self, ratios: Array, shape: tuple[int, ...]) -> Array:
        return self._sum_squares(ratios, "evs,evs->es") / math.prod(shape[1:])

    def _control_values(self, mean_squares: Array) -> list[Value]:
        on_host = mean_squares if self.xp is np else mean_squares.numpy(force=True)
        return list(np.sqrt(on_host, dtype=float))


class NumberBlocks(ArrayBlocks):
    """One Python number for each entry of a short vector."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend, on_host=True)
        self._is_numpy_vector = backend.library == "numpy" and len(backend.shape) == 1

    def pack(self, x: State) -> Blocks:
        return x.tolist() if self._is_numpy_vector else super().pack(x)

    def unpack(self, blocks: Blocks) -> State:
        if self._is_numpy_vector:
            return np.array(blocks, self._dtypes[0])
        return super().unpack(blocks)

    def from_arrays(self, arrays: Sequence[Array]) -> Blocks:
        return list(np.ravel(arrays[0]).tolist())

    def to_arrays(self, blocks: Blocks) -> Sequence[Array]:
        return [np.array(blocks).reshape(self.backend.shape)]

    def magnitudes(self, states: Sequence[Blocks]) -> list[Array]:
        return [abs(np.array(states)).reshape(-1, *self.backend.shape)]

    def norms(self, errors: Sequence[Blocks], x: Blocks, floors: Blocks) -> list[Value]:
        worst = [0.0] * len(errors)
        for i, entry in enumerate(x):
            scale = abs(entry) + floors[i]
            for j, error in enumerate(errors):
                ratio = abs(error[i]) / scale
                if ratio > worst[j] or ratio != ratio:  # a NaN stays
                    worst[j] = ratio
        return worst


def blocks_for(backend: Backend, *, per_sample: bool, keep_library: bool) -> ArrayBlocks:
    """Return the kind of blocks for a solve that is not traced by JAX.

    `keep_library` asks for arrays of the state's own library, as autograd needs them.
    """
    size = math.prod(backend.shape)
    on_host = backend.library == "numpy" or not keep_library
    if backend.library == "torch":
        is_plain_tensor = backend.key is not None and not backend.xp.jit.is_tracing()
        on_host = on_host and is_plain_tensor and backend.device.type == "cpu"
        on_host = on_host and size <= MAX_HOST_VALUES

    if per_sample:
        return SampleBlocks(backend, on_host)
    is_vector = not backend.is_nested and math.prod(backend.shape[1:]) == 1
    if on_host and not keep_library and is_vector and 0 < size <= _MAX_NUMBERS:
        return NumberBlocks(backend)
    return ArrayBlocks(backend, on_host)


def _numpy_dtype(leaf: Backend) -> DType:
    if leaf.library == "numpy":
        return leaf.working_dtype
    if leaf.is_complex:
        return np.complex128 if leaf.is_double else np.complex64
    return np.float64 if leaf.is_double else np.float32
