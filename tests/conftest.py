"""Settings and fixtures for all tests."""

import os
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the states are small, and tests run side by side
os.environ.setdefault("MPLBACKEND", "agg")

import pytest
from hypothesis import settings

from flowsolve.equations.schedules import SCHEDULES
from flowsolve.plans.grids import GRIDS
from flowsolve.solvers import SOLVERS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")

DEVICE_TESTS = Path(__file__).parent / "device"


@pytest.fixture
def sandbox(tmp_path, monkeypatch):
    """Work in a temporary folder, and forget any solver, schedule or grid that is registered."""
    monkeypatch.chdir(tmp_path)
    for registry in (SOLVERS, SCHEDULES, GRIDS):
        monkeypatch.setattr(registry, "entries", dict(registry.entries))


def pytest_ignore_collect(collection_path, config):
    """Leave out tests/device, which gives the process an accelerator, unless it is named."""
    if collection_path == DEVICE_TESTS and not any(_names_device_tests(config)):
        return True
    return None


def pytest_configure(config):
    named = _names_device_tests(config)
    if any(named) and not all(named):
        raise pytest.UsageError("tests/device changes torch for the whole process; run it alone")


def _names_device_tests(config):
    """Return, for each path on the command line, whether it lies in tests/device."""
    paths = [config.invocation_params.dir / argument for argument in config.args]
    return [path.resolve().is_relative_to(DEVICE_TESTS.resolve()) for path in paths]
