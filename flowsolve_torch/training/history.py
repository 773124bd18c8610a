"""The losses of a run, kept with it and sent to Accelerate's trackers."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TypeAlias

import torch
from accelerate import PartialState
from accelerate.tracking import LOGGER_TYPE_TO_CLASS, GeneralTracker, get_available_trackers
from torch import Tensor

from flowsolve.checks import one_of
from flowsolve_torch.training.processes import processes
from flowsolve_torch.training.storage import load_tensors

HISTORY = "history.safetensors"
Trackers: TypeAlias = str | GeneralTracker | Sequence[str | GeneralTracker] | None
_LOG_EVERY = 10


@dataclass
class History:
    loss: list[float] = field(default_factory=list, repr=False)
    """Of each step from the first, resumed or not. NaN for the steps that version 1 took."""
    validation: dict[int, float] = field(default_factory=dict)
    """By the number of steps taken."""

    @property
    def steps(self) -> int:
        return len(self.loss)

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "History":
        """That of the finished run in an `out` folder."""
        tensors, _ = load_tensors(Path(folder) / HISTORY, "history")
        return cls.from_tensors(tensors, len(tensors["history/loss"]))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], steps: int) -> "History":
        if "history/loss" not in tensors:
            return cls([math.nan] * steps)
        scores = {
            int(at): score for at, score in tensors["history/validation"].tolist() if at <= steps
        }
        return cls(tensors["history/loss"][:steps].tolist(), scores)

    def tensors(self) -> dict[str, Tensor]:
        columns = {"loss": self.loss, "validation": list(self.validation.items())}
        return {
            f"history/{name}": torch.tensor(values, dtype=torch.float64)
            for name, values in columns.items()
        }


def check_trackers(trackers: Trackers) -> list[str | GeneralTracker]:
    listed = list(trackers) if isinstance(trackers, list | tuple) else [trackers] * bool(trackers)
    installed = [str(each) for each in get_available_trackers()]
    for each in listed:
        if isinstance(each, GeneralTracker):
            continue
        if one_of("log_with", each, LOGGER_TYPE_TO_CLASS) not in installed:
            raise ImportError(f"log_with={each!r} needs that package; pip install {each}")
    return listed


class Log:
    """Sends losses to the trackers, which start with the first: a failed call leaves no log."""

    def __init__(self, trackers: Trackers, stage: str, folder: Path | None) -> None:
        self._waiting = check_trackers(trackers) if processes().is_main else []
        self._stage, self._folder = stage, folder / "logs" if folder else Path("runs")
        self._trackers: list[GeneralTracker] = []

    def __enter__(self) -> "Log":
        return self

    def __exit__(self, *_: object) -> None:
        for tracker in self._trackers:
            tracker.finish()

    def update(self, history: History, is_last: bool) -> None:
        step, values = history.steps, {}
        if is_last or step % _LOG_EVERY == 0:
            values["loss"] = fmean(history.loss[(step - 1) // _LOG_EVERY * _LOG_EVERY :])
        if step in history.validation:
            values["validation"] = history.validation[step]
        if values:
            while self._waiting:
                self._trackers.append(self._started(self._waiting.pop()))
            for tracker in self._trackers:
                tracker.log(
                    {f"{self._stage}/{name}": each for name, each in values.items()}, step=step
                )

    def _started(self, tracker: str | GeneralTracker) -> GeneralTracker:
        PartialState(cpu=processes().device.type == "cpu")  # trackers ask it for their rank
        if isinstance(tracker, str):
            kind = LOGGER_TYPE_TO_CLASS[tracker]
            tracker = kind("flowsolve", *[str(self._folder)] * kind.requires_logging_directory)
        tracker.start()
        return tracker
