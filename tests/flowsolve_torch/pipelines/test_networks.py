"""`from_diffusers` on EDM's configs, against their original schedulers and a closed form."""

import diffusers as d
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.flowsolve_torch.pipelines.test_model_types import SVD, X


class Network(torch.nn.Module):
    def forward(self, x, t, cond=0.0):
        return torch.sin(x + cond + t.reshape(-1, 1, 1, 1)) / 2


@pytest.mark.parametrize(
    "original",
    [
        d.EDMEulerScheduler(),
        d.EDMDPMSolverMultistepScheduler(prediction_type="v_prediction", solver_order=1),
        d.EulerDiscreteScheduler(**SVD, timestep_spacing="leading"),
    ],
    ids=lambda original: type(original).__name__,
)
def test_ddim_on_the_original_nodes_is_the_original_loop_with_guidance(original):
    net = Network()
    original.set_timesteps(10)
    x = X * original.init_noise_sigma
    for t in original.timesteps:
        cond, uncond = (net(original.scale_model_input(x, t), t, each) for each in (1.0, 0.0))
        x = original.step(uncond + 3 * (cond - uncond), t, x).prev_sample
    ode = ft.from_diffusers(net, original.config, guidance=3, uncond={"cond": 0.0})
    times = [ode.schedule.time_at(-float(sigma.log())) for sigma in original.sigmas]
    kwargs = {"cond": torch.ones(2, 1, 1, 1)}
    ours = fs.solve(ode, X, solver="ddim", times=times, kwargs=kwargs).x
    torch.testing.assert_close(ours, x, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [{"steps": 20}, {"rtol": 1e-4}, {"solver": "heun", "steps": 40}]
)
def test_it_reaches_the_closed_form(options):
    """For data ~ N(0, sigma_data^2), the ideal network returns 0."""
    net = torch.nn.Module()
    net.forward = lambda x, t: 0 * x * t[:, None, None, None]
    ode = ft.from_diffusers(net, d.EDMEulerScheduler(sigma_data=0.5))
    torch.testing.assert_close(fs.solve(ode, X, **options).x, X / 2, atol=0, rtol=0.01)


def test_a_projection_sees_the_data():
    ode = ft.from_diffusers(Network(), d.EDMEulerScheduler(), project=lambda x, t: 0 * x + 0.25)
    torch.testing.assert_close(fs.solve(ode, X, steps=5).x, 0 * X + 0.25)
