"""Random numbers that depend only on a seed and a position, so that a run can resume anywhere."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")


def derive(seed: int, purpose: str, position: int = 0) -> int:
    """A seed for one place in one stream. Positions never collide in torch's 32 bits of seed."""
    return (zlib.crc32(f"{seed} {purpose}".encode()) + position) % 2**32


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed torch's global generators, which dropout and users' code draw on, then restore them."""
    saved = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        if device.type == "cpu":
            yield
        else:
            with torch.random.fork_rng([device], device_type=device.type):
                torch.get_device_module(device).manual_seed(seed)
                yield
    finally:
        torch.set_rng_state(saved)
