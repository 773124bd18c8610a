"""Random numbers that depend only on a seed and a position, so that a run can resume anywhere."""

import os
import random
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

import numpy as np
import torch

CPU = torch.device("cpu")
_Value = TypeVar("_Value")
# By process, as a forked worker would inherit a lock that another thread holds.
_locks: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)
_locks[os.getpid()] = threading.RLock()


def derive(seed: int, purpose: str, position: int = 0) -> int:
    """A seed for one place in one stream. Positions never collide in torch's 32 bits of seed."""
    return (zlib.crc32(f"{seed} {purpose}".encode()) + position) % 2**32


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators, which dropout and users' code draw on, then restore them.

    Threads take turns, since they share those generators.
    """
    with _locks[os.getpid()], nullcontext() if device.type == "cpu" else _seeded_on(device, seed):
        saved = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(saved[0])
            np.random.set_state(saved[1])
            random.setstate(saved[2])


@contextmanager
def _seeded_on(device: torch.device, seed: int) -> Iterator[None]:
    backend = torch.get_device_module(device)
    with torch.random.fork_rng([device], device_type=device.type):
        # manual_seed reaches only the current device. MPS has one, and no way to select it.
        with nullcontext() if device.type == "mps" else backend.device(device):
            backend.manual_seed(seed)
        yield


def if_repeatable(fingerprint: Callable[[], _Value], device: torch.device = CPU) -> _Value | None:
    """Its value under a fixed seed; None if that varies, as with a generator of the user's own."""
    values = (seeded(0, device)(fingerprint)() for _ in range(5))
    first = next(values)
    return first if all(other == first for other in values) else None
