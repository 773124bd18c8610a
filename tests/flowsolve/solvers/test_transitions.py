"""A transition is the distribution of the step that `solve` takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from scipy.stats import norm

import flowsolve as fs

X, Z, OUTPUT = torch.randn(3, 4, 3, 2, generator=torch.Generator().manual_seed(0)).double()


def model(x, t):
    return torch.sin(2 * x) + t.to(x.dtype).reshape(-1, 1, 1)


def never_called(*arguments):
    raise AssertionError("the model was called")


FLOW = fs.FlowODE(never_called)


@pytest.mark.parametrize("prediction", ["velocity", "data", "noise", "v", "score"])
@pytest.mark.parametrize("schedule", ["rf", "vp", "vp-cosine"])
@pytest.mark.parametrize("times", [(0, 0.2), (0.4, 0.7)])
def test_it_is_the_step_of_a_solve(schedule, prediction, times):
    ode = fs.FlowODE(never_called, schedule, prediction, project=lambda data, t: data.clip(-2, 2))
    step = fs.transition(ode, X, OUTPUT, *times, eta=0.7)

    def taken(noise):
        stepper = fs.Stepper(ode, X, solver="ddim", times=times, eta=0.7)
        stepper.advance(OUTPUT, noise)
        return stepper.solution.x

    assert torch.equal(step.mean, taken(0 * Z))
    torch.testing.assert_close(step.mean + step.std * Z, taken(Z), rtol=0, atol=1e-13)
    expected = norm.logpdf(taken(Z), step.mean, step.std).sum(axis=(1, 2))
    np.testing.assert_allclose(step.log_prob(taken(Z)), expected)


def test_it_is_the_step_of_diffusers_ddim():
    scheduler = DDIMScheduler(clip_sample=False)
    scheduler.set_timesteps(10)
    theirs = scheduler.step(OUTPUT, 500, X, eta=0.7, variance_noise=Z).prev_sample
    ode = fs.FlowODE(never_called, fs.VP(betas=scheduler.betas), "noise")
    step = fs.transition(ode, X, OUTPUT, 0.499, 0.599, eta=0.7)
    torch.testing.assert_close(step.mean + step.std * Z, theirs, rtol=0, atol=1e-5)


def test_flow_grpos_noise_level_is_eta_times_the_root_of_two():
    """Its Euler-Maruyama step, in our direction of time, agrees to first order."""
    t, dt, level = 0.3, 1e-5, 0.7
    variance = level**2 * (1 - t) / t
    drift = OUTPUT - variance / (2 * (1 - t)) * (X - t * OUTPUT)
    step = fs.transition(FLOW, X, OUTPUT, t, t + dt, eta=level / 2**0.5)
    torch.testing.assert_close((step.mean - X) / dt, drift, rtol=1e-3, atol=1e-3)
    assert float(step.std) ** 2 / dt == pytest.approx(variance, rel=1e-3)


def test_each_sample_has_its_own_times():
    t = torch.tensor([0, 0.25, 0.25, 0.5])
    step = fs.transition(FLOW, X, OUTPUT, t, 0.75, eta=0.5)
    assert step.std.shape == (4, 1, 1)
    for i in range(4):
        alone = fs.transition(FLOW, X, OUTPUT, t[i], 0.75, eta=0.5)
        torch.testing.assert_close(step.mean[i], alone.mean[i])
        torch.testing.assert_close(step.log_prob(Z)[i], alone.log_prob(Z)[i])


def test_tokens_without_noise_are_left_out():
    t = np.tile([1.0, 0.2, 0.5], (4, 1))
    t_next = np.tile([1.0, 0.4, 1.0], (4, 1))
    expected = fs.transition(FLOW, X[:, 1], OUTPUT[:, 1], 0.2, 0.4).log_prob(Z[:, 1])
    torch.testing.assert_close(fs.transition(FLOW, X, OUTPUT, t, t_next).log_prob(Z), expected)


def test_a_nested_state_sums_over_its_arrays():
    def log_prob(x, output, x_next):
        return fs.transition(FLOW, x, output, [0, 0.1, 0.2, 0.3], 0.5).log_prob(x_next)

    parts = [{"a": each[:, 0, 0], "b": each.flatten(1)[:, 1:]} for each in (X, OUTPUT, Z)]
    torch.testing.assert_close(log_prob(*parts), log_prob(X, OUTPUT, Z))


@pytest.mark.parametrize("t", [0.2, [0, 0.1, 0.2, 0.3]])
def test_it_is_differentiable_in_the_output(t):
    def log_prob(output, x=X, x_next=Z):
        return fs.transition(FLOW, x, output, t, 0.5).log_prob(x_next).sum()

    output = OUTPUT.clone().requires_grad_()
    assert torch.autograd.gradcheck(log_prob, output)
    in_jax = jax.jit(jax.grad(log_prob))(*(jnp.asarray(each) for each in (OUTPUT, X, Z)))
    np.testing.assert_allclose(in_jax, torch.autograd.grad(log_prob(output), output)[0], atol=1e-4)


def test_half_precision_is_scored_in_float32():
    x, output, x_next = (each.bfloat16() for each in (X, OUTPUT, Z))
    log_prob = fs.transition(FLOW, x, output, 0.2, 0.3).log_prob(x_next)
    exact = fs.transition(FLOW, x.double(), output.double(), 0.2, 0.3).log_prob(x_next.double())
    torch.testing.assert_close(log_prob, exact.float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "ode", [fs.FlowODE(model), fs.FlowODE(model, "vp-cosine", "noise")], ids=["flow", "singular"]
)
def test_a_rollout_is_scored_again_to_the_bit(ode, dtype):
    options = {"solver": "ddim", "steps": 5, "eta": 0.7, "rng": 0}
    rollout = fs.solve(ode, X.to(dtype), log_probs=True, **options)
    assert torch.equal(rollout.x, fs.solve(ode, X.to(dtype), **options).x)
    assert rollout.log_probs.shape == (5, 4)
    assert not rollout.log_probs[-1].any()

    states, times = rollout.trajectory, rollout.times
    for i in range(4):
        output = model(states[i], torch.tensor(rollout.query_times[i]).float())
        step = fs.transition(ode, states[i], output, times[i], times[i + 1], eta=0.7)
        assert torch.equal(step.log_prob(states[i + 1]), rollout.log_probs[i])


def test_a_rollout_with_a_grid_for_each_sample():
    times = np.array([[0, 0, 0.1, 0.5], [0.3, 0.4, 0.2, 1], [0.6, 0.9, 0.3, 1]])
    rollout = fs.solve(model, X, solver="ddim", times=times, eta=1, rng=0, log_probs=True)
    x, x_next = rollout.trajectory[1:, :3]
    t, t_next = torch.tensor(times[1:, :3])
    step = fs.transition(model, x, model(x, t), t, t_next)
    torch.testing.assert_close(rollout.log_probs[1, :3], step.log_prob(x_next))
    assert not rollout.log_probs[:, 3].any()


@pytest.mark.parametrize(
    ("t", "t_next", "eta", "message"),
    [
        (0.2, 0.4, 0, "draws no noise"),
        (0.5, 1, 1, "draws no noise"),
        (0.5, [0.6, 0.7, 0.8, 1], 1, "draws no noise"),
        (0.5, 0.5, 1, "must come after"),
        (0.5, 0.4, 1, "from noise towards data"),
        ([0.1, 0.2], 0.4, 1, r"t has the shape \(2,\)"),
        (np.zeros(4), np.ones((4, 3)), 1, "but t_next has"),
        (900, 800, 1, r"\[0, 1\]"),
    ],
)
def test_misuse_is_named(t, t_next, eta, message):
    with pytest.raises(ValueError, match=message):
        fs.transition(FLOW, X, OUTPUT, t, t_next, eta=eta).log_prob(Z)


@pytest.mark.parametrize("options", [{"eta": 1}, {"solver": "ddim"}, {"solver": "dpmpp", "eta": 1}])
def test_a_rollout_needs_steps_that_can_be_scored_again(options):
    with pytest.raises(ValueError, match='solver="ddim" and an eta'):
        fs.solve(FLOW, X, steps=3, log_probs=True, **options)


@pytest.mark.parametrize("t", [0.9, np.full(len(X), 0.9)])
def test_sigmas_in_place_of_times_get_the_conversion(t):
    with pytest.raises(ValueError, match="pass 1 - sigma"):
        fs.transition(FLOW, X, OUTPUT, t, 0.8)


def test_a_density_needs_the_samples_on_the_first_axis_of_each_array():
    def never_called(x, t):
        raise AssertionError("the model was called")

    x = {"samples": np.ones((4, 2)), "shared": np.ones((1, 2))}
    with pytest.raises(ValueError, match="samples on its first axis"):
        fs.transition(never_called, x, x, 0.1, 0.2).log_prob(x)
    with pytest.raises(ValueError, match="samples on its first axis"):
        fs.solve(never_called, x, solver="ddim", steps=3, eta=1.0, log_probs=True)
