"""What the tests on the simulated device share."""

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tests.support.gaussian import velocity

CPU = torch.device("cpu")
NULL_LABEL = 3


def normal(*shape, device=CPU, seed=0):
    """Return the same standard normal values on any device."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, device=CPU).to(device)


def assert_matches_cpu(run, device, **tolerances):
    """Check that `run(device)` gives tensors on that device, with the values of `run(CPU)`."""
    expected = run(CPU)
    actual = run(device)
    assert {tensor.device for tensor in tree_leaves(actual)} == {device}
    torch.testing.assert_close(actual, expected, check_device=False, **tolerances)


class Network(nn.Module):
    """A Gaussian flow in two dimensions with a small learned term. Every instance is the same."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2, bias=False)
        self.labels = nn.Embedding(NULL_LABEL + 1, 2)
        with torch.no_grad():
            self.linear.weight.copy_(normal(2, 2, seed=1))
            self.labels.weight.copy_(normal(NULL_LABEL + 1, 2, seed=2))

    def forward(self, x, t, label=None):
        hidden = self.linear(x)
        if label is not None:
            hidden = hidden + self.labels(label)
        return velocity(x, t[:, None]) + 0.2 * hidden.tanh()
