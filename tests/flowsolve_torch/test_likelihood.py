import numpy as np
import pytest
import torch
from scipy.special import logsumexp
from scipy.stats import multivariate_normal, norm

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.testing.problems import GaussianMixture
from tests.support.gaussian import PREDICTIONS, SCHEDULES, STD, flow

MIXTURE = GaussianMixture([[-1, 0.5], [0.5, -0.25]], [0.3, 0.6], [1, 2])
DATA = MIXTURE.sample(5, np.random.default_rng(0))


def log_density(x):
    parts = [
        multivariate_normal(mean, std**2).logpdf(x)
        for mean, std in zip(MIXTURE.means, MIXTURE.stds, strict=True)
    ]
    return logsumexp(np.transpose(parts), 1, MIXTURE.weights)


class Ideal(torch.nn.Module):
    """The mixture's rectified flow, in torch."""

    def forward(self, x, t):
        means, stds, weights = (torch.tensor(a).to(x) for a in vars(MIXTURE).values())
        t = t[:, None, None]
        variances, offsets = (t * stds[:, None]) ** 2 + (1 - t) ** 2, x[:, None] - t * means
        logits = weights[:, None].log() - variances.log()
        shares = (logits - offsets.square().sum(-1, True) / (2 * variances)).softmax(1)
        return (shares * (means + (t * stds[:, None] ** 2 - 1 + t) * offsets / variances)).sum(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_network_gives_the_mixtures_density(dtype):
    with torch.inference_mode():
        ours = ft.log_likelihood(ft.wrap(Ideal()), torch.tensor(DATA, dtype=dtype))
    np.testing.assert_allclose(ours, log_density(DATA), atol=2e-4)


@pytest.mark.parametrize("kind", [("rf", "velocity"), ("rf", "data"), ("vp-cosine", "noise")])
def test_a_model_without_gradients_is_differenced(kind):
    ours = ft.log_likelihood(MIXTURE.ode(*kind), torch.tensor(DATA))
    np.testing.assert_allclose(ours, log_density(DATA), atol=2e-4)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_and_prediction(name, prediction):
    x = torch.tensor([[0.2, -0.9], [0.0, 0.4]])
    ours = ft.log_likelihood(flow(SCHEDULES[name], prediction), x, rtol=1e-4)
    np.testing.assert_allclose(ours, norm(0, STD).logpdf(x).sum(1), atol=3e-3)


def test_hutchinson_is_right_on_average():
    x = torch.tensor(DATA[:1]).repeat(400, 1)
    ours = ft.log_likelihood(Ideal(), x, divergence="hutchinson", probes=2, rng=0, rtol=1e-3)
    assert ours.std() > 0.01
    assert ours.mean().item() == pytest.approx(log_density(DATA)[0], abs=4 * ours.std().item() / 20)


def test_nested_data_with_conditions_and_a_scale():
    def velocity(x, t, std):
        return {k: (std**2 * t - 1 + t) * x[k] / ((1 - t) ** 2 + (std * t) ** 2) for k in x}

    x = {"a": torch.full((2, 3, 7), 0.5), "b": torch.zeros(2)}
    ours = ft.log_likelihood(fs.FlowODE(velocity, shift=3), x, kwargs={"std": 2.0}, solver="dopri5")
    np.testing.assert_allclose(ours, norm(0, 2).logpdf([0.5] * 21 + [0]).sum(), rtol=1e-4)


def test_bad_input():
    with pytest.raises(TypeError, match="uniform noise"):
        ft.log_likelihood(Ideal(), torch.ones(2, 2, dtype=torch.uint8))
    with pytest.raises(ValueError, match="hutchinson"):
        ft.log_likelihood(Ideal(), torch.ones(2, 2), divergence="trace")
    with pytest.raises(ValueError, match="adaptive"):
        ft.log_likelihood(Ideal(), torch.ones(2, 2), solver="rk4")


def gaussian_velocity(x, t):
    return (1.25 * t - 1) * x / ((1 - t) ** 2 + (t / 2) ** 2)


def test_a_model_that_hides_a_part_from_autograd():
    x = torch.tensor([[0.2, -0.9]])
    ours = ft.log_likelihood(lambda x, t: (gaussian_velocity(x, t) + x).detach() - x, x)
    np.testing.assert_allclose(ours, norm(0, 0.5).logpdf(x).sum(1), atol=1e-3)


def test_a_function_in_half_precision():
    x = torch.tensor([[0.2, -0.9]])
    ours = ft.log_likelihood(lambda x, t: gaussian_velocity(x, t).bfloat16(), x, max_calls=40)
    np.testing.assert_allclose(ours, norm(0, 0.5).logpdf(x).sum(1), atol=0.02)
    with pytest.raises(ValueError, match="float32"):
        ft.log_likelihood(lambda x, t: gaussian_velocity(x, t).bfloat16().detach(), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("skip", [0, 1])
def test_hidden_half_precision_is_differentiated_by_autograd(dtype, skip):
    def model(x, t):
        return (gaussian_velocity(x, t) + skip * x).half().to(dtype) - skip * x

    x = torch.tensor([[0.2, -0.9]], dtype=dtype)
    ours = ft.log_likelihood(model, x, max_calls=500)
    np.testing.assert_allclose(ours, norm(0, 0.5).logpdf(x).sum(1), atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("skip", [0, 0.25, 1])
def test_hidden_half_precision_without_gradients_fails_and_names_rtol(dtype, skip):
    def model(x, t):
        return (gaussian_velocity(x, t) + skip * x).bfloat16().to(dtype).detach() - skip * x

    x = torch.linspace(-1, 1, 32, dtype=dtype).reshape(16, 2)
    with pytest.raises((ValueError, fs.SolveError), match="rtol="):
        ft.log_likelihood(model, x, max_calls=200)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("skip", [0, 1])
def test_a_loose_rtol_does_not_let_rounding_pass_for_a_slope(dtype, skip):
    def model(x, t):
        return (gaussian_velocity(x, t) + skip * x).bfloat16().to(dtype).detach() - skip * x

    x = torch.linspace(-1, 1, 256, dtype=dtype).reshape(4, 64)
    with pytest.raises(ValueError, match="too coarse"):
        ft.log_likelihood(model, x, rtol=2e-3)


def test_each_call_draws_its_own_probes_unless_seeded():
    def run(**options):
        x = torch.tensor(DATA[:1]).repeat(30, 1)
        return ft.log_likelihood(Ideal(), x, divergence="hutchinson", rtol=1e-2, **options)

    torch.manual_seed(0)
    assert not torch.equal(run(), run())
    assert torch.equal(run(rng=3), run(rng=np.int64(3)))


@pytest.mark.parametrize("divergence", ["exact", "hutchinson"])
def test_the_gradient_trains_a_normalising_flow(divergence):
    std = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    x = torch.tensor([[0.2, -0.9], [1.0, 0.4]], dtype=torch.float64, requires_grad=True)

    def velocity(x, t):
        return (std**2 * t - 1 + t) * x / ((1 - t) ** 2 + (std * t) ** 2)

    ours = ft.log_likelihood(velocity, x, divergence=divergence, grad=True)
    truth = torch.distributions.Normal(0, std).log_prob(x)
    gradients = [torch.autograd.grad(y.sum(), (std, x)) for y in (ours, truth)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert not ft.log_likelihood(velocity, x).requires_grad
    with pytest.raises(ValueError, match="grad=True"):
        ft.log_likelihood(lambda x, t: velocity(x, t).detach(), x, grad=True)
