import pytest
import torch

import flowsolve as fs
from flowsolve.testing.problems import GaussianMixture
from tests.benchmarks import peers
from tests.gaussian import SCHEDULES, flow, velocity


@pytest.mark.parametrize("flow_type", [(), (SCHEDULES["table"], "noise")], ids=["rf", "table"])
@pytest.mark.parametrize(("calls", "lead"), [(4, 0.9), (5, 1), (8, 1.4), (10, 2), (20, 2)])
def test_its_lead_over_diffusers_unipc(flow_type, calls, lead):
    ode = GaussianMixture.random(seed=5).ode(*flow_type)
    noise = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
    truth = fs.solve(ode, noise.double(), solver="dopri5", rtol=1e-6).x
    ours = fs.solve(ode, noise, steps=calls).x
    theirs = peers.setups(ode)[peers.DEFAULT](noise, calls, {})
    assert (theirs - truth).norm(dim=1).mean() > lead * (ours - truth).norm(dim=1).mean()


@pytest.mark.parametrize("steps", [3, 5, 30])
def test_a_bare_callable_is_served_like_a_rectified_flow(steps):
    bare, declared = (fs.solve(ode, 1.0, steps=steps).x for ode in (velocity, flow()))
    assert bare == pytest.approx(declared, rel=1e-12)
