"""`k_sampler` against k-diffusion's samplers and wrappers.

k-diffusion is installed without its dependencies, which only its training code needs.
"""

import importlib
import importlib.util
import sys
from unittest import mock

import pytest
import torch

import flowsolve_torch as ft

X = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
SIGMAS = torch.cat([torch.linspace(14 ** (1 / 7), 0.03 ** (1 / 7), 12) ** 7, torch.zeros(1)])
ALPHAS = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)


@pytest.fixture(scope="module")
def k():
    spec = importlib.util.find_spec("k_diffusion")
    if spec is None:
        pytest.skip("pip install --no-deps k-diffusion")
    importlib.import_module("torchdiffeq")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "k_diffusion", importlib.util.module_from_spec(spec))  # not run
        for name in ("torchsde", "torchvision", "torchvision.transforms"):
            patch.setitem(sys.modules, name, mock.MagicMock())
        importlib.import_module("k_diffusion.external")
        return sys.modules["k_diffusion"]


class Network(torch.nn.Module):
    alphas_cumprod = ALPHAS

    def forward(self, x, t, cond=0.0):
        return torch.sin(x + cond + t[:, None, None] / 400) / 4 + x / 2

    apply_model = forward


def drawing():
    generator = torch.Generator().manual_seed(1)
    return lambda sigma, following: torch.randn(X.shape, generator=generator)


@pytest.mark.parametrize("wrapper", ["CompVisDenoiser", "CompVisVDenoiser", "VDenoiser"])
@pytest.mark.parametrize(
    ("theirs", "solver", "eta", "sigmas"),
    [
        ("euler", "euler", 0, SIGMAS),
        ("heun", "heun", 0, SIGMAS[:-1]),
        ("dpmpp_2m", "dpmpp", 0, SIGMAS),
        ("euler_ancestral", "euler", 0.6, SIGMAS),
        ("euler_ancestral", "ddim", 1.5, SIGMAS),
        ("dpmpp_2m_sde", "dpmpp", 1, SIGMAS),
    ],
)
def test_it_is_k_diffusions_sampler(k, wrapper, theirs, solver, eta, sigmas):
    denoiser, results, seen = getattr(k.external, wrapper)(Network()), [], ([], [])
    samplers = getattr(k.sampling, f"sample_{theirs}"), ft.k_sampler(solver, eta=eta)
    for sample, steps, options in zip(samplers, seen, ({"eta": eta}, {}), strict=True):
        options = {**options, "noise_sampler": drawing()} if eta else {}
        arguments = {"cond": 0.3}, steps.append, True
        results.append(sample(denoiser, X * sigmas[0], sigmas, *arguments, **options))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)


def ideal(flow):
    """The denoiser of data ~ N(0, 0.5^2)."""

    def denoiser(x, sigma, **extra_args):
        assert sigma.shape == (len(x),)
        assert (sigma > 0).all()
        alpha = 1 - sigma[0] if flow else 1
        return alpha * 0.25 / (alpha**2 * 0.25 + sigma[0] ** 2) * x

    return denoiser


@pytest.mark.parametrize("solver", ["default", "heun", "unipc"])
def test_it_reaches_the_closed_form_and_comes_back(solver):
    sample, sigmas = ft.k_sampler(solver, flow=True), torch.linspace(1, 0, 41)
    data = sample(ideal(True), X, sigmas)
    torch.testing.assert_close(data, X / 2, atol=0, rtol=0.01)
    torch.testing.assert_close(sample(ideal(True), data, sigmas.flip(0)), X, atol=0, rtol=0.02)


def test_repeated_and_missing_sigmas_are_no_steps():
    sample = ft.k_sampler()
    assert sample(ideal(False), X, SIGMAS[:0]) is X
    repeated = sample(ideal(False), X, SIGMAS.repeat_interleave(2))
    assert torch.equal(repeated, sample(ideal(False), X, SIGMAS))
    with pytest.raises(ValueError, match="flow=False"):
        ft.k_sampler(flow=True)(ideal(True), X, SIGMAS)


@pytest.mark.parametrize("solver", ["heun", "midpoint", "rk4"])
@pytest.mark.parametrize("flow", [False, True])
def test_context_windows_find_the_sigma_of_every_call(solver, flow):
    sigmas, steps = torch.linspace(1, 0, 6) if flow else SIGMAS, []

    def windowed(x, sigma, model_options):
        listed = model_options["transformer_options"]["sample_sigmas"]
        steps.append(torch.isclose(listed, sigma[0], rtol=1e-4).nonzero()[0].item())
        return ideal(flow)(x, sigma)

    extra_args = {"model_options": {"transformer_options": {"sample_sigmas": sigmas.clone()}}}
    sample = ft.k_sampler(solver, flow=flow)
    assert torch.equal(sample(windowed, X, sigmas, extra_args), sample(ideal(flow), X, sigmas))
    assert steps == sorted(steps)
    assert set(steps) == set(range(len(sigmas) - 1))
    assert torch.equal(extra_args["model_options"]["transformer_options"]["sample_sigmas"], sigmas)


def test_fresh_noise_has_the_models_noise_scale():
    def denoiser(x, sigma, seed):  # for data of deviation 0.5, under noise of deviation 2
        alpha = 1 - sigma[0]
        return alpha * 0.25 / (alpha**2 * 0.25 + 4 * sigma[0] ** 2) * x

    noise = 2 * torch.randn(2, 4000, generator=torch.Generator().manual_seed(7))
    sample = ft.k_sampler("dpmpp", flow=True, eta=1.0, noise_scale=2.0)
    data = sample(denoiser, noise, torch.linspace(1, 0, 61) ** 2, {"seed": 0})
    assert data.std() == pytest.approx(0.5, rel=0.04)
