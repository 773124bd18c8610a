"""Random numbers that depend only on a seed and a position, so that a run can resume anywhere."""

import random
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive(seed: int, purpose: str, position: int = 0) -> int:
    """A seed for one place in one stream. Positions never collide in torch's 32 bits of seed."""
    return (zlib.crc32(f"{seed} {purpose}".encode()) + position) % 2**32


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators, which dropout and users' code draw on, then restore them."""
    saved = torch.get_rng_state(), np.random.get_state(legacy=False), random.getstate()
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    try:
        if device.type == "cpu":
            yield
        else:
            with torch.random.fork_rng([device], device_type=device.type):
                torch.get_device_module(device).manual_seed(seed)
                yield
    finally:
        torch.set_rng_state(saved[0])
        np.random.set_state(saved[1])
        random.setstate(saved[2])


def if_repeatable(fingerprint: Callable[[], Any]) -> Any:
    """Its value under a fixed seed; None if that varies, as with a generator of the user's own."""
    first, *others = (seeded(0)(fingerprint)() for _ in range(5))
    return first if all(other == first for other in others) else None
