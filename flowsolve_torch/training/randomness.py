"""Random numbers that depend only on a seed and a position, so that a run can resume anywhere."""

import os
import random
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import numpy as np
import torch

CPU = torch.device("cpu")

# One lock for each process id, as a forked worker would inherit a lock that another thread holds.
_locks: defaultdict[int, threading.RLock] = defaultdict(threading.RLock)
_locks[os.getpid()] = threading.RLock()


def derive_seed(seed: int, purpose: str, position: int = 0) -> int:
    """Return the seed for one position in the random stream of one purpose.

    The position is added after hashing, so two positions never collide in torch's 32 bits of seed.
    """
    return (zlib.crc32(f"{seed} {purpose}".encode()) + position) % 2**32


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators, which dropout and users' code draw on, then restore them.

    They include those of `device` and of torch's default device. Threads take turns, since they
    share the generators.
    """
    with _locks[os.getpid()], ExitStack() as stack:
        for each in {device, torch.get_default_device()}:
            if each.type not in ("cpu", "meta"):
                stack.enter_context(_seeded_on(each, seed))

        torch_state = torch.get_rng_state()
        numpy_state = np.random.get_state(legacy=False)
        python_state = random.getstate()

        torch.default_generator.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(torch_state)
            np.random.set_state(numpy_state)
            random.setstate(python_state)


@contextmanager
def _seeded_on(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generator of one accelerator, then restore it."""
    backend = torch.get_device_module(device)
    with torch.random.fork_rng([device], device_type=device.type):
        # manual_seed reaches only the current device. MPS has one, and no way to select it.
        with nullcontext() if device.type == "mps" else backend.device(device):
            backend.manual_seed(seed)
        yield
