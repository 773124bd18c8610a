"""This process's device and its place among the others.

Accelerate only joins processes that a launcher started. An `Accelerator` is never made: all of
them share one state, so it would inherit a user's gradient accumulation, and reset it.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Never, TextIO, TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor, distributed, nn
from tqdm import tqdm

from flowsolve.checks import one_of
from flowsolve_torch.training.randomness import CPU

_Item = TypeVar("_Item")
_PRECISIONS = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Processes:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def print(self, text: str, file: TextIO | None = None) -> None:
        if self.is_main:
            print(text, file=file, flush=True)

    def wait_for_all(self) -> None:
        if self.count > 1:
            distributed.barrier()

    def mean(self, value: Tensor) -> float:
        total = value.detach().clone()
        if self.count > 1:
            distributed.all_reduce(total)
        return float(total) / self.count

    def any(self, flag: bool) -> bool:
        if self.count == 1:
            return flag
        return self.mean(torch.tensor(float(flag), device=self.device)) > 0

    def gather(self, items: list[_Item]) -> list[_Item]:
        parts = [items] * self.count
        if self.count > 1:
            distributed.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def copy_from_main(self, tensor: Tensor) -> None:
        if self.count > 1:
            distributed.broadcast(tensor, 0)


def processes() -> Processes:
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    if int(os.environ.get("LOCAL_RANK", -1)) < 0:
        return Processes(CPU if on_cpu else torch.accelerator.current_accelerator() or CPU)
    state = PartialState(cpu=on_cpu or torch.mps.is_available())  # MPS cannot be shared out
    return Processes(state.device, state.process_index, state.num_processes)


def mixed_precision() -> torch.dtype | None:
    name = "ACCELERATE_MIXED_PRECISION"
    return _PRECISIONS[one_of(name, os.environ.get(name, "no").lower(), _PRECISIONS)]


@contextmanager
def on_device(net: nn.Module | None) -> Iterator[None]:
    """Lend a network to this process's device, outside any autocast of the caller's."""
    net, device = nn.Identity() if net is None else net, processes().device
    home = next((parameter.device for parameter in net.parameters()), CPU)
    net.to(device)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        net.to(home)


def progress_bar(name: str, total: int, wanted: bool, done: int = 0) -> "tqdm[Never]":
    """Shown by the main process, and only on a terminal."""
    is_shown = wanted and processes().is_main and getattr(sys.stderr, "isatty", bool)()
    return tqdm(desc=name, total=total, initial=done, disable=not is_shown, leave=False)
