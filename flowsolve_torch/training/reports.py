"""What `rectify` tells its user: the cost beforehand, and a table and plots after each stage."""

import copy
import math
import time
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from flowsolve.equations.metadata import metadata_of
from flowsolve.files import write_atomically
from flowsolve.solving import solve
from flowsolve_torch.models.wrap import wrap
from flowsolve_torch.training.datasets import Units
from flowsolve_torch.training.metrics import sliced_wasserstein, straightness
from flowsolve_torch.training.plots import plot_panels, plot_paths
from flowsolve_torch.training.processes import device_of, processes
from flowsolve_torch.training.randomness import derive_seed, seeded
from flowsolve_torch.training.train import train

_TIMED_STEPS = 7
_CALLS_PER_TRAINING_STEP = 3  # a training step costs about three calls without gradients
_BATCH_VALUES = 2**17  # the size of a batch in sampling, over all of its samples
_DATA_PER_SAMPLE = 5  # the table compares the samples with five times as much data
_PLOTTED_PATHS = 80
_TABLE_ROW = "{:<10} {:>18} {:>15} {:>14} {:>11}"


def estimate_seconds(net: nn.Module, batch: Tensor, steps: int, calls: int) -> float:
    """Estimate the time of a run, by training a copy of the network for a few steps.

    Args:
        net: The network.
        batch: One batch of training data.
        steps: The run's training steps.
        calls: The run's other calls of the network, counted once for each sample.
    """
    step_ends: list[float] = []
    train(
        copy.deepcopy(net),
        batch,
        steps=_TIMED_STEPS,
        batch_size=len(batch),
        check_scale=False,
        progress=False,
        callback=lambda *_: step_ends.append(time.perf_counter()),
    )
    seconds_per_step = float(np.median(np.diff(step_ends)))
    return seconds_per_step * (steps + calls / len(batch) / _CALLS_PER_TRAINING_STEP)


def describe_cost(seconds: float, steps: int, pair_bytes: int) -> str:
    """Return the message that announces the time and the disk space of a run."""
    minutes = seconds / 60
    duration = f"{minutes / 60:.1f} hours" if minutes > 120 else f"{max(1, minutes):.0f} min"
    return (
        f"{steps:,} steps and their pairs will take about {duration}, and "
        f"{math.ceil(pair_bytes / 1e6):,} MB of disk meanwhile.\n"
        "Lower --steps and --pairs to save time. If interrupted, repeat the command to resume."
    )


def generate(net: nn.Module, noise: Tensor, steps: int) -> Tensor:
    """Return the network's samples for this noise. They are solved on its device, in batches."""
    flow = wrap(net)
    solver = "euler" if steps == 1 else None
    batch_size = max(1, _BATCH_VALUES // noise[0].numel())

    samples = []
    for batch in noise.split(batch_size):
        solution = solve(flow, batch.to(device_of(net)), solver=solver, steps=steps)
        samples.append(solution.x.to(noise.device))
    return torch.cat(samples)


class Report:
    """The table and the plots of a run. They are written again after each stage.

    Args:
        data: The standardised training data.
        units: The units in which to plot samples.
        out: The folder to write to.
        count: The number of samples to measure each network on.
        steps: The solver steps for the networks that are not distilled.
    """

    def __init__(self, data: Tensor, units: Units, out: Path, count: int, steps: int) -> None:
        with seeded(derive_seed(0, "report")):
            self.noise = torch.randn(count, *data.shape[1:])
            self.data = data[torch.randperm(len(data))[: _DATA_PER_SAMPLE * count]]
        self.units = units
        self.out = out
        self.steps = steps

        header = _TABLE_ROW.format(
            "", "straightness", "transport cost", f"SW, {steps} steps", "SW, 1 step"
        )
        self.lines = [header]
        self.samples = {"data": units.restore(self.data[:count])}
        self.paths: dict[str, np.ndarray] = {}
        processes().print(
            f"The networks, this table and plots go to {out}.\n"
            f"Lower is better. SW is the sliced Wasserstein distance from the data.\n\n{header}"
        )

    def add(self, name: str, net: nn.Module) -> None:
        """Measure a stage's network, print its row of the table, and write the files."""
        if not processes().is_main:
            return

        if "sample_steps" in metadata_of(net):  # a distilled network takes one step only
            cells = ["-", "-", "-"]
        else:
            measured = straightness(net, self.noise, steps=self.steps)
            cells = [
                f"{measured.value:.3g} +- {measured.stderr:.1g}",
                f"{measured.transport_cost:.4g}",
                self._add_samples(f"{name}, {self.steps} steps", net, self.steps),
            ]
            self.paths[name] = self._paths(net)
        cells.append(self._add_samples(f"{name}, 1 step", net, steps=1))

        self.lines.append(_TABLE_ROW.format(name, *cells))
        print(self.lines[-1], flush=True)
        self._write_files()

    def _add_samples(self, title: str, net: nn.Module, steps: int) -> str:
        """Add a panel of samples to the plot, and return their distance from the data as text."""
        samples = generate(net, self.noise, steps)
        self.samples[title] = self.units.restore(samples)
        return f"{sliced_wasserstein(samples, self.data):.3f}"

    def _paths(self, net: nn.Module) -> np.ndarray:
        """Return the first two coordinates of a few paths, as `plot_paths` takes them."""
        noise = self.noise[:_PLOTTED_PATHS].to(device_of(net))
        times = np.linspace(0, 1, self.steps + 1)
        trajectory = solve(wrap(net), noise, times=times, save_at="nodes").trajectory
        paths: Tensor = trajectory.reshape(len(times), len(noise), -1)[..., :2]
        return paths.cpu().numpy().copy()

    def _write_files(self) -> None:
        contents = {
            "table.txt": "".join(f"{line}\n" for line in self.lines).encode(),
            "samples.png": plot_panels(self.samples),
            "paths.png": plot_paths(self.paths),
        }
        for name, content in contents.items():
            write_atomically(self.out / name, content, overwrite=True)
