"""What the theory promises, against closed forms."""

import numpy as np
import pytest
import torch
from scipy import stats

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.testing.problems import GaussianMixture
from tests.flowsolve_torch.training.toys import points, shift_by_label, small_mlp
from tests.support import gaussian

MIXTURE = GaussianMixture([[-1.5, 0.5], [1.0, -0.5]], [0.3, 0.5], [1, 2])
NOISE = points(4000, seed=1)


def distance_from_law(x, t=1.0):
    """The largest Kolmogorov distance, over a few directions, from the interpolation's law."""
    stds = np.hypot(t * MIXTURE.stds, 1 - t)
    distances = []
    for axis in np.array([[1, 0], [0, 1], [0.6, 0.8]]):
        means = t * MIXTURE.means @ axis
        result = stats.kstest(
            x.numpy() @ axis,
            lambda y, m=means: stats.norm.cdf(y[:, None], m, stds) @ MIXTURE.weights,
        )
        distances.append(result.statistic)
    return max(distances)


def field_error(net):
    """The RMS error of the velocity along the interpolation, relative to the exact one's size."""
    data, errors, sizes = MIXTURE.sample(len(NOISE), np.random.default_rng(1)), 0, 0
    for t in np.linspace(0.05, 0.95, 7):
        x = t * data + (1 - t) * NOISE.numpy()
        exact = MIXTURE.model()(x, t)
        errors += ((ft.wrap(net).velocity(torch.tensor(x), t).numpy() - exact) ** 2).mean()
        sizes += (exact**2).mean()
    return np.sqrt(errors / sizes)


def trained_for(steps):
    net = small_mlp(width=48, depth=2)
    ft.train(net, MIXTURE.sample(50_000, np.random.default_rng(0)), steps=steps)
    return net


@pytest.fixture(scope="module")
def trained():
    return trained_for(1200)


@pytest.fixture(scope="module")
def reflowed(trained):
    return ft.reflow(trained, shape=(2,), pairs=6000, steps=500)


def test_the_field_approaches_the_exact_velocity(trained):
    assert field_error(trained) < min(0.08, field_error(trained_for(60)) / 2)


def test_the_flow_has_the_interpolations_law_at_every_time(trained):
    times = [0.3, 0.6, 1.0]
    states = fs.solve(ft.wrap(trained), NOISE, steps=20, save_at=times).trajectory
    for t, x in zip(times, states, strict=True):
        assert distance_from_law(x, t) < 0.04
    assert distance_from_law(NOISE, 0.3) > 0.06  # the measure can tell


def test_reflow_keeps_the_law_and_straightens_at_no_cost(trained, reflowed):
    assert distance_from_law(fs.solve(ft.wrap(reflowed), NOISE, steps=20).x) < 0.04
    before, after = (ft.straightness(net, NOISE, steps=30) for net in (trained, reflowed))
    assert after.value < before.value / 25
    independent = 2 + MIXTURE.weights @ ((MIXTURE.means**2).sum(1) + 2 * MIXTURE.stds**2)
    assert before.transport_cost < independent
    assert after.transport_cost < before.transport_cost + before.transport_stderr


@pytest.mark.parametrize("sample_steps", [1, 3])
def test_a_student_samples_the_law_in_its_own_steps(reflowed, sample_steps):
    student = ft.distill(reflowed, shape=(2,), pairs=4000, steps=150, sample_steps=sample_steps)
    solution = fs.solve(ft.wrap(student), NOISE)
    assert solution.calls == sample_steps
    assert distance_from_law(solution.x) < 0.05


def test_a_vp_teacher_is_distilled_into_its_own_map():
    teacher = gaussian.flow(fs.VP("cosine"), "noise")
    student = ft.distill(teacher, student=small_mlp(), shape=(2,), pairs=2000, steps=200)
    assert (fs.solve(student, NOISE).x - 0.5 * NOISE).square().mean().sqrt() < 0.03


def test_a_second_distribution_is_carried_to_the_data():
    source = torch.distributions.Uniform(torch.tensor([0.0]), torch.tensor([3.0]))
    net = small_mlp(1, width=32)
    ft.train(net, 0.5 * points(5000, 1), source=source, steps=600)
    student = ft.distill(net, source=source, pairs=2000, steps=300)
    levels = torch.linspace(0.1, 0.9, 9)[:, None]
    # In one dimension the flow is the monotone map: quantile to quantile.
    expected = 0.5 * stats.norm.ppf(levels)
    np.testing.assert_allclose(fs.solve(ft.wrap(student), 3 * levels).x, expected, atol=0.055)


def test_straightness_of_the_gaussian_flow():
    measured = ft.straightness(gaussian.velocity, torch.ones(2, 3, dtype=torch.float64))
    assert measured.value == pytest.approx(3 * 0.2146018, rel=5e-4)
    assert measured.transport_cost == pytest.approx(3 * 0.25, rel=1e-4)


def test_standard_error_and_profile_over_uneven_batches():
    noise = points(1000, 1)
    measured = ft.straightness(gaussian.flow(), noise, batch_size=300, profile=True)
    squares, t = noise.square().numpy(), measured.times
    assert measured.value == pytest.approx(0.2146018 * squares.mean(), rel=1e-3)
    assert measured.stderr == pytest.approx(0.2146018 * squares.std(ddof=1) / 1000**0.5, rel=1e-3)
    speed = gaussian.velocity(np.hypot(1 - t, 0.5 * t), t)
    np.testing.assert_allclose(measured.profile, (speed + 0.5) ** 2 * squares.mean(), atol=2e-3)


def test_a_straight_flow_measures_zero():
    assert ft.straightness(lambda x, t: 9 * x / (1 + 9 * t), NOISE, solver="euler").value < 1e-6
    labels = torch.arange(len(NOISE)) % 3
    measured = ft.straightness(shift_by_label, NOISE, conditions={"label": labels})
    assert measured.value < 1e-6
    assert measured.transport_cost == pytest.approx(2 * (labels.numpy() ** 2).mean(), rel=1e-4)
