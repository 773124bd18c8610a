"""Tests on the simulated accelerator. Run them on their own: `pytest tests/device`."""

import pytest
import torch

from tests.support import simulated_device

simulated_device.register()


@pytest.fixture
def device():
    """The second device. It is not the current one, so code that drops the index fails."""
    return torch.device(simulated_device.NAME, 1)


@pytest.fixture
def layer_devices():
    """The set of devices on which linear and convolutional layers have run during the test."""
    devices = set()

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Linear | torch.nn.Conv2d):
            devices.add(output.device)

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield devices


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
