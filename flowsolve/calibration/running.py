"""Running plans on the model, and keeping a bounded part of what they saw on the host."""

import hashlib
import io
import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from flowsolve.arrays.aliases import Array
from flowsolve.arrays.host import to_host
from flowsolve.calibration.evidence import Trace, distances
from flowsolve.equations.base import ODE
from flowsolve.equations.frames import Form
from flowsolve.equations.settings import Setting
from flowsolve.files import write_atomically
from flowsolve.plans.plan import Plan
from flowsolve.plans.program import Program
from flowsolve.results import SolveError

Show = Callable[[Array, Array], None]
Folder = str | os.PathLike[str]
_KEPT = 16_384  # values of each call, over all samples
_FAILED = 1e300  # the error of a run that is not finite; JSON has no infinity


class Batch(NamedTuple):
    samples: int
    run: Callable[[Plan, Show], tuple[Array, Setting]]
    """Runs a plan from its own noise, shows (state, output) of each call, and gives the end."""
    variant: Hashable
    """Tells which batches have the same model and guidance."""


class Runner:
    """Runs some batches. `spend` hears of each call's samples. Outputs are turned into `form`.

    A fixed random part of each sample gives the same inner products, so no more leaves the device.
    """

    def __init__(
        self, ode: ODE, form: Form, batches: Sequence[Batch], spend: Callable[[int], None]
    ) -> None:
        self.ode, self.form, self.batches, self._spend = ode, form, batches, spend
        self.samples = sum(batch.samples for batch in batches)
        self.coordinates: dict[tuple[int, ...], Array] = {}
        """Those that are kept, for each shape of a sample that was met."""
        self.settings: set[Setting] = set()
        self._count = 0

    def trace(self, plan: Plan) -> Trace:
        records = [self._record(index, plan) for index in range(len(self.batches))]
        record = np.concatenate(records, axis=1)
        del records
        states, outputs = record[:-1:2], record[1::2]
        times = Program(plan, self.ode).query_times
        for call, t in enumerate(times):
            _, c, d = self.ode.query(self.form, t, 1e-3)
            outputs[call] = c * states[call] + d * outputs[call]
        return Trace(np.array(times), states, outputs, record[-1].copy())

    def errors(self, plan: Plan, truth: Array) -> dict[Hashable, list[float]]:
        """Those of each variant's samples."""
        found: dict[Hashable, list[float]] = defaultdict(list)
        start = 0
        for index, batch in enumerate(self.batches):
            try:
                end = self._record(index, plan)[-1]
            except SolveError:
                return {batch.variant: [_FAILED] for batch in self.batches}
            found[batch.variant] += distances(end, truth[start : start + len(end)]).tolist()
            start += len(end)
        return found

    def _record(self, index: int, plan: Plan) -> Array:
        """The state and the output of each call in turn, and then the end."""
        seen: list[Array] = []

        def show(x: Array, output: Array) -> None:
            self._spend(len(x))
            seen.extend(map(self._picked, (x, output)))

        end, setting = self.batches[index].run(plan, show)
        self.settings.add(setting)
        return np.array([*seen, self._picked(end)])

    def _picked(self, x: Array) -> Array:
        shape = tuple(x.shape[1:])
        if shape not in self.coordinates:
            size = math.prod(shape)
            count = self._count = self._count or min(size, max(_KEPT // self.samples, 1))
            chosen = np.random.default_rng(0).choice(size, min(count, size), replace=False)
            self.coordinates[shape] = np.resize(np.sort(chosen), count)
        return to_host(x.reshape(len(x), -1)[:, self.coordinates[shape]])


class ResumingRunner(Runner):
    """Keeps each run of each batch in a folder, and reads it back in place of running it again."""

    def keep_in(self, folder: Path, probe: Plan) -> None:
        """A model cannot be compared with last time's, but a short run of each batch can."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        for index in range(len(self.batches)):
            now = super()._record(index, probe)
            before, slack = _stored(folder / f"{index}.npz", now.copy), 0.01 * np.linalg.norm(now)
            if before.shape != now.shape or np.linalg.norm(before - now) > slack:
                raise ValueError(
                    f"{folder.parent} holds the runs of another model, or of other noise, "
                    "conditions or batches; name another folder in resume="
                )

    def _record(self, index: int, plan: Plan) -> Array:
        key = hashlib.sha256(repr((plan.query_times, plan.rows)).encode()).hexdigest()[:16]
        path, record = self._folder / f"{index}-{key}.npz", super()._record
        if path.exists():
            self._spend(self.batches[index].samples * plan.calls)
        return _stored(path, lambda: record(index, plan))


def _stored(path: Path, make: Callable[[], Array]) -> Array:
    """An archive, as that has a checksum."""
    if not path.exists():
        np.savez(content := io.BytesIO(), make())
        write_atomically(path, content.getvalue())
    try:
        return np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)["arr_0"]
    except (ValueError, EOFError, KeyError, BadZipFile):
        raise ValueError(f"{path} is damaged; delete it, and that run is made again") from None
