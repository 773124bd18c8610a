"""What watches a solve go by: `save_at`, the callback and the progress bar."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from flowsolve.arrays.aliases import State, Times
from flowsolve.arrays.backends import Backend
from flowsolve.checks import finite_numbers
from flowsolve.equations.base import ODE
from flowsolve.equations.breaks import NO_BREAKS, Breaks
from flowsolve.plans.grids import time_within
from flowsolve.results import Step

SaveAt = Times | str | None
Callback = Callable[[Step], object]


class Recorder:
    """Receives each node as it is reached. A saved state between nodes is built up as they pass."""

    def __init__(
        self, backend: Backend, save_at: SaveAt, callback: Callback | None, progress: bool
    ) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of one fs.Step, not {callback!r}")
        if isinstance(save_at, str) and save_at != "nodes":
            raise ValueError(f'save_at must be "nodes" or a list of times, not {save_at!r}')
        self.saves = save_at is not None
        self.saves_nodes = isinstance(save_at, str)
        listed = self.saves and not self.saves_nodes
        self.save_times = finite_numbers("save_at", save_at) if listed else ()
        self.states: list[State] = [None] * len(self.save_times)
        self.wants_data = callback is not None
        self._backend, self._callback, self._progress = backend, callback, progress
        self._shares: dict[int, list[tuple[int, float]]] = defaultdict(list)
        self.index = 0
        self._bar: Any = None

    def snap_to(self, nodes: Sequence[float], roundoff: float) -> None:
        """A save time that is a node but for this relative round-off becomes that node."""
        if not self.save_times:
            return
        rising, slack = sorted(nodes), roundoff * max(abs(nodes[0]), abs(nodes[-1]))

        def snapped(t: float) -> float:
            after = bisect(rising, t)
            node = min(rising[max(after - 1, 0) : after + 1], key=lambda node: abs(node - t))
            return node if abs(node - t) <= slack else t

        self.save_times = tuple(map(snapped, self.save_times))

    def begin(
        self, ode: ODE, nodes: Sequence[float], order: int | None, breaks: Breaks = NO_BREAKS
    ) -> list[int]:
        """Start a run, and return the node before each save time.

        With order 0 that node's state is saved. With None the solver saves its own.
        """
        span, inside = (nodes[0], nodes[-1]), []
        for t in self.save_times:
            if (time := time_within(span, t)) is None:
                raise ValueError(f"save_at holds {t}, which is outside the span {span}")
            inside.append(time)
        self.save_times = tuple(inside)
        before = [] if order is None else self._interpolate(ode, nodes, order, breaks)
        if self._progress:
            from tqdm.auto import tqdm

            self._bar = tqdm(total=None if order is None else len(nodes) - 1, unit="step")
        self._save(self._backend.start)
        return before

    def _interpolate(
        self, ode: ODE, nodes: Sequence[float], order: int, breaks: Breaks
    ) -> list[int]:
        """Serve each save time from the polynomial through the order + 1 nodes nearest to it.

        A flow is interpolated in coordinates where straight paths are exact. No polynomial
        reaches across a break.
        """
        frame = ode.straight_frame()
        u, scale = frame.coordinate, frame.scale
        sign, kinks = math.copysign(1, nodes[-1] - nodes[0]), set(breaks.times)
        edges = [0, *(i for i, t in enumerate(nodes[1:-1], 1) if t in kinks), len(nodes) - 1]
        before = [
            max(bisect(nodes, sign * t, key=lambda s: sign * s) - 1, 0) for t in self.save_times
        ]
        for slot, (t, node) in enumerate(zip(self.save_times, before, strict=True)):
            stretch = bisect(edges, node, hi=len(edges) - 1)
            low, high = edges[stretch - 1], edges[stretch] + 1
            count = min(order + 1, high - low)
            first = min(max(node - (count - 1) // 2, low), high - count)
            near = [node] if nodes[node] == t else range(first, first + count)
            for j in near:
                others = [u(nodes[i]) for i in near if i != j]
                weight = math.prod((u(t) - other) / (u(nodes[j]) - other) for other in others)
                self._shares[j].append(
                    (slot, weight * scale(t) / scale(nodes[j]) if order else 1.0)
                )
        return before

    def reach(self, t: float, x: State, data: State = None) -> None:
        self.index += 1
        self._save(x)
        if self._bar is not None:
            self._bar.update()
        if self._callback:
            lend = self._backend.lend
            self._callback(Step(self.index, t, lend(x), None if data is None else lend(data)))

    def _save(self, x: State) -> None:
        if self.saves_nodes:
            self.states.append(self._backend.lend(x))
        for slot, weight in self._shares.get(self.index, ()):
            so_far = self.states[slot]
            terms = ((0, weight),) if so_far is None else ((1, 1.0), (0, weight))
            self.states[slot] = self._backend.combine(terms, (x, so_far))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def trajectory(self) -> State:
        backend = self._backend
        return backend.stack([backend.narrow(x) for x in self.states]) if self.saves else None


def recorder_for(
    backend: Backend, save_at: SaveAt, callback: Callback | None, progress: bool
) -> Recorder | None:
    """None if nothing watches."""
    is_watched = save_at is not None or callback is not None or progress
    return Recorder(backend, save_at, callback, progress) if is_watched else None
