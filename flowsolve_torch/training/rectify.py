"""The whole pipeline from samples to a one-step sampler, as the command line runs it."""

import math
from importlib import import_module
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import Tensor, nn

from flowsolve.checks import whole_number
from flowsolve.files import write_atomically
from flowsolve.solving import solve
from flowsolve_torch.models.wrapping import wrap
from flowsolve_torch.networks import MLP
from flowsolve_torch.training import models, storage
from flowsolve_torch.training.datasets import Units, read_samples
from flowsolve_torch.training.fingerprints import digest
from flowsolve_torch.training.loop import MAX_STEPS
from flowsolve_torch.training.measures import sliced_wasserstein, straightness
from flowsolve_torch.training.pairs import MAX_PAIRS, PairMaker
from flowsolve_torch.training.plots import plot_panels, plot_paths
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.randomness import derive, seeded
from flowsolve_torch.training.runs import SETTINGS, Identity, claimed, read_settings
from flowsolve_torch.training.stages import MAX_ROUNDS, distill, reflow, train

_UNITS, _STUDENT = "units.safetensors", "distilled"
_MEASURED, _DRAWN_PATHS, _MANY_STEPS, _BATCH = 4000, 80, 50, 1024
_ROW = "{:<10} {:>18} {:>15} {:>14} {:>11}"
_HEADER = _ROW.format(
    "", "straightness", "transport cost", f"SW, {_MANY_STEPS} steps", "SW, 1 step"
)


def rectify(
    data: str,
    out: Path,
    *,
    rounds: int = 1,
    steps: int | None = None,
    pairs: int | None = None,
    seed: int = 0,
) -> None:
    """Train for `steps`, reflow for 2/3 as many in each round, and distil for 1/3 as many.

    The networks, a table and pictures go to `out`. Repeating the call resumes.
    """
    rounds, seed = whole_number("rounds", rounds, 0, MAX_ROUNDS), whole_number("seed", seed, 0)
    steps = whole_number("steps", 6000 if steps is None else steps, 1, MAX_STEPS)
    pairs = whole_number("pairs", 50_000 if pairs is None else pairs, 1, MAX_PAIRS)
    import_module("matplotlib")  # if it is missing, say so before the work
    raw = read_samples(data)
    units, shape = Units.of(raw), raw.shape[1:]
    if not is_rectified(out):
        units.check_resolved(raw, data)
        PairMaker(lambda x, t: x, pairs=pairs, shape=shape).check_room(out)
    samples = torch.from_numpy(units.standardise(raw))
    frame = {"center": torch.from_numpy(units.center), "scale": torch.from_numpy(units.scale)}
    settings = {"rounds": rounds, "steps": steps, "pairs": pairs, "seed": seed}
    with claimed(out, "rectify", Identity(settings | {"data": digest([frame, {"x": samples}])})):
        if processes().is_main:
            storage.save_tensors(out / _UNITS, "units", frame)
        _run_stages(samples, units, out, **settings)


def _run_stages(
    samples: Tensor, units: Units, out: Path, rounds: int, steps: int, pairs: int, seed: int
) -> None:
    shape = tuple(samples.shape[1:])
    dim = math.prod(shape)
    with seeded(derive(seed, "weights")):
        net: nn.Module = MLP(dim, width=128, depth=3) if dim <= 8 else MLP(dim)
    report = _Report(samples, units, out)
    train(net, samples, check_scale=False, steps=steps, seed=seed, out=out / _flow_name(0))
    report.add(_flow_name(0), net)
    for number in range(1, rounds + 1):
        name, length = _flow_name(number), math.ceil(steps * 2 / 3)
        net = reflow(
            net, shape=shape, pairs=pairs, steps=length, seed=seed + number, out=out / name
        )
        report.add(name, net)
    length = math.ceil(steps / 3)
    net = distill(net, shape=shape, pairs=pairs, steps=length, seed=seed, out=out / _STUDENT)
    report.add(_STUDENT, net)


def _flow_name(rounds: int) -> str:
    return f"reflow-{rounds}" if rounds else "trained"


class _Report:
    """The table and the pictures, written anew after each stage."""

    def __init__(self, samples: Tensor, units: Units, out: Path) -> None:
        with seeded(derive(0, "report")):
            self.noise = torch.randn(_MEASURED, *samples.shape[1:])
            self.data = samples[torch.randperm(len(samples))[: 5 * _MEASURED]]
        self.units, self.out, self.lines = units, out, [_HEADER]
        self.panels = {"data": units.restore(self.data[:_MEASURED])}
        self.paths: dict[str, np.ndarray] = {}
        processes().print(f"{len(samples):,} samples of the shape {tuple(samples.shape[1:])}")
        processes().print(_HEADER)

    def add(self, name: str, net: nn.Module) -> None:
        if not processes().is_main:
            return
        single, cells = _follow(net, self.noise, 1), ["-"] * 3
        if name != _STUDENT:
            many = _follow(net, self.noise, _MANY_STEPS)
            measured = straightness(net, self.noise, steps=_MANY_STEPS)
            cells = [
                f"{measured.value:.3g} +- {measured.stderr:.1g}",
                f"{measured.transport_cost:.4g}",
                f"{sliced_wasserstein(many, self.data):.3f}",
            ]
            self.panels[f"{name}, {_MANY_STEPS} steps"] = self.units.restore(many)
            start, nodes = self.noise[:_DRAWN_PATHS], np.linspace(0, 1, _MANY_STEPS + 1)
            paths = solve(wrap(net), start, times=nodes, save_at="nodes").trajectory
            self.paths[name] = paths.reshape(len(nodes), len(start), -1)[..., :2].numpy().copy()
        self.panels[f"{name}, 1 step"] = self.units.restore(single)
        self.lines.append(_ROW.format(name, *cells, f"{sliced_wasserstein(single, self.data):.3f}"))
        print(self.lines[-1], flush=True)
        for file, content in {
            "table.txt": "\n".join([*self.lines, ""]).encode(),
            "samples.png": plot_panels(self.panels),
            "paths.png": plot_paths(self.paths),
        }.items():
            write_atomically(self.out / file, content, overwrite=True)


def _follow(net: nn.Module, noise: Tensor, steps: int) -> Tensor:
    flow, solver = wrap(net), "euler" if steps == 1 else None
    return torch.cat([solve(flow, x, solver=solver, steps=steps).x for x in noise.split(_BATCH)])


def is_rectified(folder: Path) -> bool:
    """Whether `rectify` or one of its stages has worked in this folder, to the end or not."""
    return (folder / SETTINGS).is_file() and not (folder / "model_index.json").exists()


def sample_rectified(folder: Path, count: int, *, steps: int | None, seed: int) -> np.ndarray:
    """Samples in the data's units: from the student, or for several steps from the last flow."""
    steps = whole_number("steps", 1 if steps is None else steps)
    if not (folder / _UNITS).is_file():
        raise ValueError(
            f"{folder} does not hold the data's units; name the folder that rectify was given "
            "with -o, or read a single network in Python with flowsolve_torch.load"
        )
    rounds = read_settings(folder, "rectify")["rounds"]
    frame, _ = storage.load_tensors(folder / _UNITS, "units")
    units = Units(frame["center"].numpy(), frame["scale"].numpy())
    # A value is held as noise and as a sample, and twice more in float64.
    count = whole_number(
        "count", count, 1, psutil.virtual_memory().total // 24 // units.center.size
    )
    net = models.load(folder / (_STUDENT if steps == 1 else _flow_name(rounds)))
    with seeded(derive(whole_number("seed", seed, 0), "samples")):
        noise = torch.randn(count, *units.center.shape)
    return units.restore(_follow(net, noise, steps))
