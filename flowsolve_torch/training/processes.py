"""This process's device and its place among the others.

Accelerate is used only to join the processes that a launcher started. We never make an
`Accelerator`. All of them share one state, so ours would inherit a user's gradient accumulation,
and reset it.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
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
    """The group of processes that train together, as one of them sees it."""

    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is the process that prints, and writes the run's files."""
        return self.rank == 0

    def print(self, text: str, file: TextIO | None = None) -> None:
        """Print once for the whole group."""
        if self.is_main:
            print(text, file=file, flush=True)

    def wait_for_all(self) -> None:
        """Return when every process has got here."""
        if self.count > 1:
            distributed.barrier()

    def average(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by its mean over the processes, and return it."""
        if self.count > 1:
            distributed.all_reduce(tensor)
            tensor /= self.count
        return tensor

    def mean(self, value: Tensor) -> float:
        """Return the mean of a scalar over the processes."""
        total = value.detach().clone()
        if self.count > 1:
            distributed.all_reduce(total)
        return float(total) / self.count

    def any(self, flag: bool) -> bool:
        """Return whether the flag is true in any process."""
        if self.count == 1:
            return flag
        return self.mean(torch.tensor(float(flag), device=self.device)) > 0

    def gather(self, items: list[_Item]) -> list[_Item]:
        """Return the items of all processes, in the order of their ranks."""
        parts = [items] * self.count
        if self.count > 1:
            distributed.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def copy_from_main(self, tensor: Tensor) -> None:
        """Overwrite a tensor with that of the main process."""
        if self.count > 1:
            distributed.broadcast(tensor, 0)


def processes() -> Processes:
    """Return the group that a launcher started, or else this process alone."""
    on_cpu = parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available()
    has_launcher = int(os.environ.get("LOCAL_RANK", -1)) >= 0
    if not has_launcher:
        accelerator = None if on_cpu else torch.accelerator.current_accelerator()
        return Processes(accelerator or CPU)

    state = PartialState(cpu=on_cpu or torch.mps.is_available())  # MPS serves only one process
    return Processes(state.device, state.process_index, state.num_processes)


def mixed_precision() -> torch.dtype | None:
    """Return the half precision that the environment asks for, if any."""
    name = "ACCELERATE_MIXED_PRECISION"
    return _PRECISIONS[one_of(name, os.environ.get(name, "no").lower(), _PRECISIONS)]


def device_of(net: nn.Module) -> torch.device:
    """Return the device of a network's first weight."""
    first = next(chain(net.parameters(), net.buffers()), None)
    if first is None or first.is_meta:  # offloaded weights wait on the CPU or the disk
        return CPU
    return first.device


@contextmanager
def on_device(net: nn.Module | None) -> Iterator[None]:
    """Put a network where it is to compute for a while, and turn off the caller's autocast.

    A network on the CPU moves to this process's device, as does any network if there are several
    processes. One that the user put on an accelerator, or offloaded, stays where it is.
    """
    group = processes()
    with ExitStack() as stack:
        device = group.device
        if net is not None:
            if (device_of(net) == CPU or group.count > 1) and not _is_offloaded(net):
                stack.callback(net.to, device_of(net))
                net.to(group.device)
            device = device_of(net)

        stack.enter_context(torch.autocast(CPU.type, enabled=False))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def _is_offloaded(net: nn.Module) -> bool:
    """Return whether hooks may move the weights. Accelerate's replace `forward` by a `partial`."""
    has_hooks = any(isinstance(vars(module).get("forward"), partial) for module in net.modules())
    return has_hooks or any(weight.is_meta for weight in net.parameters())


def progress_bar(name: str, total: int, wanted: bool, done: int = 0) -> "tqdm[Never]":
    """Return a bar that the main process shows. With `disable=None`, tqdm needs a terminal."""
    disable = None if wanted and processes().is_main else True
    return tqdm(desc=name, total=total, initial=done, disable=disable, leave=False)
