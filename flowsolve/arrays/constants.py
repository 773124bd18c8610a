"""A `LinearODE`'s constant A and b on a device."""

import copy
from collections.abc import Hashable
from typing import Any

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.backends import Backend
from flowsolve.arrays.host import wants_gradient
from flowsolve.arrays.operators import Weight, entries, is_operator, same_entries


class DeviceCopy:
    """Copies a constant from the host once, and again only when it has changed.

    A copy in every solve would keep it from being captured in a CUDA graph.
    """

    def __init__(self) -> None:
        self._latest: tuple[Hashable, Weight, Weight] | None = None

    def on(self, backend: Backend, weight: Weight) -> Weight:
        if not _leaves_the_host(entries(weight), backend):
            return backend.constant(weight)
        latest = self._latest
        if latest is None or latest[0] != backend.key or not same_entries(latest[1], weight):
            latest = self._latest = backend.key, copy.deepcopy(weight), backend.constant(weight)
        return latest[2]

    def __getstate__(self) -> dict[str, Any]:
        return {"_latest": None}


def _leaves_the_host(values: Array, backend: Backend) -> bool:
    if is_operator(values):
        return False
    if backend.library != "torch" or backend.key is None or wants_gradient(values):
        return False
    if isinstance(values, backend.xp.Tensor):
        return bool(values.is_cpu and not values.requires_grad and backend.device.type != "cpu")
    return True
