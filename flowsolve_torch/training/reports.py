"""What `rectify` tells its user: the cost beforehand, and a table and pictures as it goes."""

import copy
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from flowsolve.equations.records import record_of
from flowsolve.files import write_atomically
from flowsolve.solving import solve
from flowsolve_torch.models.wrapping import wrap
from flowsolve_torch.training.datasets import Units
from flowsolve_torch.training.measures import sliced_wasserstein, straightness
from flowsolve_torch.training.plots import plot_panels, plot_paths
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.randomness import derive, seeded
from flowsolve_torch.training.stages import train

_DRAWN_PATHS, _BATCH_VALUES, _TIMED_STEPS = 80, 2**17, 7
_ROW = "{:<10} {:>18} {:>15} {:>14} {:>11}"
_LEGEND = "Lower is better. SW is the sliced Wasserstein distance from the data."


def estimate_seconds(net: nn.Module, batch: Tensor, steps: int, calls: int) -> float:
    """For `steps` of training on such batches, and `calls` of the network on one sample each."""
    net, marks = copy.deepcopy(net), list[float]()
    train(
        net,
        batch,
        steps=_TIMED_STEPS,
        batch_size=len(batch),
        check_scale=False,
        progress=False,
        callback=lambda *_: marks.append(time.perf_counter()),
    )
    # A call without gradients costs about a third of a training step.
    return float(np.median(np.diff(marks))) * (steps + calls / len(batch) / 3)


def describe_cost(seconds: float, steps: int, pair_bytes: int) -> str:
    minutes = seconds / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{max(1, minutes):.0f} min"
    return (
        f"{steps:,} steps and their pairs will take about {duration}, and "
        f"{math.ceil(pair_bytes / 1e6):,} MB of disk meanwhile.\n"
        "Lower --steps and --pairs to save time. If interrupted, repeat the command to resume."
    )


class Report:
    """The table and the pictures, written anew after each stage."""

    def __init__(self, samples: Tensor, units: Units, out: Path, count: int, steps: int) -> None:
        with seeded(derive(0, "report")):
            self.noise = torch.randn(count, *samples.shape[1:])
            self.data = samples[torch.randperm(len(samples))[: 5 * count]]
        self.units, self.out, self.steps = units, out, steps
        titles = "straightness", "transport cost", f"SW, {steps} steps", "SW, 1 step"
        self.lines = [_ROW.format("", *titles)]
        self.panels = {"data": units.restore(self.data[:count])}
        self.paths: dict[str, np.ndarray] = {}
        processes().print(f"The networks, this table and pictures go to {out}.\n{_LEGEND}\n")
        processes().print(self.lines[0])

    def add(self, name: str, net: nn.Module) -> None:
        if not processes().is_main:
            return
        single, cells = follow(net, self.noise, 1), ["-"] * 3
        if "sample_steps" not in record_of(net):
            many = follow(net, self.noise, self.steps)
            measured = straightness(net, self.noise, steps=self.steps)
            cells = [
                f"{measured.value:.3g} +- {measured.stderr:.1g}",
                f"{measured.transport_cost:.4g}",
                f"{sliced_wasserstein(many, self.data):.3f}",
            ]
            self.panels[f"{name}, {self.steps} steps"] = self.units.restore(many)
            start, nodes = self.noise[:_DRAWN_PATHS], np.linspace(0, 1, self.steps + 1)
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


def follow(net: nn.Module, noise: Tensor, steps: int) -> Tensor:
    flow, solver = wrap(net), "euler" if steps == 1 else None
    batches = noise.split(max(1, _BATCH_VALUES // noise[0].numel()))
    return torch.cat([solve(flow, x, solver=solver, steps=steps).x for x in batches])
