"""This process's place among the others, as Accelerate sees it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch import nn
from tqdm import tqdm

from flowsolve_torch.training.randomness import CPU
from flowsolve_torch.training.storage import claim


def processes() -> PartialState:
    # Under torchrun without GPUs, Accelerate joins the processes only when told to use the CPU.
    return PartialState(cpu="LOCAL_RANK" in os.environ and not torch.cuda.is_available())


def claim_together(folder: Path, kind: str, settings: Mapping[str, Any]) -> bool:
    """Whether this process has started a new run in the folder."""
    is_new = bool(processes().is_main_process) and claim(folder, kind, settings)
    processes().wait_for_everyone()
    return is_new


@contextmanager
def on_device(net: nn.Module | None) -> Iterator[None]:
    """Lend a network to this process's device."""
    net = nn.Identity() if net is None else net
    home = next((parameter.device for parameter in net.parameters()), CPU)
    net.to(processes().device)
    try:
        yield
    finally:
        net.to(home)


def progress_bar(name: str, total: int, wanted: bool, done: int = 0) -> "tqdm[Any]":
    """Shown by the main process, and only on a terminal or in a notebook."""
    hidden = None if wanted and processes().is_main_process else True
    return tqdm(desc=name, total=total, initial=done, disable=hidden, leave=False)
