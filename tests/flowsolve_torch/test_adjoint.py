import math

import pytest
import torch

import flowsolve as fs


def leaf(value):
    return torch.tensor(value, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("solver", ["adams", "dopri5", "lsoda"])
def test_a_damped_ode(solver):
    """Its past cannot be told from its end. x = (k^2 cos t + k sin t) / (k^2 + 1) by then."""
    k = leaf(25.0)
    options = {"span": (0, 2), "solver": solver, "adjoint": [k]}
    end = fs.solve(lambda x, t: k * (torch.cos(t) - x), leaf([3.0]), **options).x
    truth = (k**2 * math.cos(2) + k * math.sin(2)) / (k**2 + 1)
    ours, truth = (torch.autograd.grad(y, k)[0].item() for y in (end, truth))
    assert ours == pytest.approx(truth, rel=2e-3)


def test_a_damped_ode_that_blows_up_backwards():
    k, x = leaf(8.0), leaf([1.0, 0.5])

    def gradient(**options):
        path = fs.solve(
            lambda x, t: k * (1 - t - x) - x**3, x, span=(2, 5), save_at=[4, 5], **options
        )
        return torch.autograd.grad(path.trajectory.sum(), k)[0].item()

    assert gradient(adjoint=[k]) == pytest.approx(gradient(rtol=1e-6), rel=1e-3)


def test_a_condition_that_comes_from_a_parameter_counts_once():
    p = leaf(0.5)
    options = {"kwargs": {"rate": 2 * p}, "adjoint": [p]}
    fs.solve(lambda x, t, rate: (rate + p) * x, leaf([1.0]), **options).x.backward()
    assert p.grad.item() == pytest.approx(3 * math.exp(1.5), rel=1e-4)


class Growth(torch.nn.Module):
    def __init__(self, context):
        super().__init__()
        self.rate, self.context = torch.nn.Parameter(leaf(0.5)), context

    def forward(self, x, t):
        return self.rate * self.context * x


def test_a_modules_plain_attribute_gets_its_gradient():
    p = leaf(1.0)
    net = Growth(2 * p)
    fs.solve(net, leaf([1.0]), adjoint=True).x.backward()
    assert (p.grad, net.rate.grad) == pytest.approx((math.e, 2 * math.e), rel=1e-4)


def test_a_constant_forcing_gets_its_gradient():
    b = leaf([1.0, 2.0])
    fs.solve(fs.LinearODE(-1.0, b), torch.ones(2), adjoint=True).x.sum().backward()
    assert b.grad.tolist() == pytest.approx([1 - 1 / math.e] * 2, rel=1e-4)


def test_a_parameter_that_changed_since_the_solve_raises():
    net = Growth(1.0)
    end = fs.solve(net, leaf([1.0]), adjoint=True).x
    with torch.no_grad():
        net.rate += 1
    with pytest.raises(RuntimeError, match="inplace"):
        end.backward()
