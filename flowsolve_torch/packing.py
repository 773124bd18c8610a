"""A state as the one tensor that torchdiffeq integrates."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flowsolve.arrays.aliases import Array, State
from flowsolve.arrays.backends import Backend


class Packing:
    """One array keeps its shape. Several lie flat, end to end, in the widest of their dtypes."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._leaves = backend, backend.leaves
        self._is_torch = backend.library == "torch"
        self._sizes = [math.prod(leaf.shape) for leaf in self._leaves]
        self.is_flat = backend.is_nested

    def pack(self, x: State) -> Tensor:
        if not self.is_flat:
            return x if self._is_torch else self._inward(self._backend, x)
        pairs = zip(self._leaves, self._backend.split(x), strict=True)
        return torch.cat([self._inward(leaf, array).flatten() for leaf, array in pairs])

    def unpack(self, y: Tensor) -> State:
        if not self.is_flat:
            return y if self._is_torch else self._outward(self._backend, y)
        pieces = zip(self._leaves, y.split(self._sizes), strict=True)
        return self._backend.join(
            [
                leaf.accept(
                    self._outward(leaf, (z if leaf.is_complex else z.real).view(leaf.shape))
                )
                for leaf, z in pieces
            ]
        )

    def parts(self, y: Tensor) -> Sequence[Tensor]:
        """Each array that is not empty, in its own shape."""
        if not self.is_flat:
            return (y,)
        pieces = zip(self._leaves, y.split(self._sizes), strict=True)
        return [piece.view(leaf.shape) for leaf, piece in pieces if piece.numel()]

    def _inward(self, leaf: Backend, array: Array) -> Tensor:
        if self._is_torch:
            return array  # type: ignore[no-any-return]
        return torch.from_numpy(leaf.cast(array, leaf.working, copy=True))

    def _outward(self, leaf: Backend, y: Tensor) -> Array:
        return y if self._is_torch else leaf.accept(y.numpy())
