"""The default on a bare callable, which may be any ODE."""

import numpy as np
import pytest
import torch

import flowsolve as fs
from flowsolve.solvers.default.plain import FORMULAS, LONGEST_STEP
from flowsolve.testing.problems import GaussianMixture
from tests.support import detest, peers, stability
from tests.support.gaussian import velocity


@pytest.mark.parametrize(("end", "steps", "bound"), [(100, 200, 1e-9), (10, 10, 0.03)])
def test_decay(end, steps, bound):
    assert abs(fs.solve(lambda x, t: -x, 1.0, steps=steps, span=(0, end)).x) < bound


def test_relaxation_on_the_unit_span():
    assert fs.solve(lambda x, t: -50 * (x - 1), 0.0, steps=100).x == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("grid", [None, "uniform"])
@pytest.mark.parametrize("span", [(0, 1), (1, 0), (-3, 40)])
def test_it_is_stable_while_the_mean_step_times_the_rate_is_above_minus_one(span, grid):
    for steps in [*range(1, 26), 50, 99, 100, 120, 150, 200, 500]:
        exponents = -np.linspace(0, steps, 50)
        solution = fs.solve(
            lambda x, t, rates=exponents / (span[1] - span[0]): rates * x,
            np.ones(50),
            steps=steps,
            span=span,
            grid=grid,
            save_at="nodes",
        )
        assert abs(solution.trajectory).max() <= 1
        assert abs(solution.x - np.exp(exponents)).max() < (0.5 if steps < 15 else 0.1)


@pytest.mark.parametrize("formula", FORMULAS)
def test_each_formula_damps_on_the_longest_step(formula):
    weights = stability.difference_weights(formula.predictor, formula.corrector_differences)
    assert stability.spectral_radii(weights, -np.linspace(0.3, LONGEST_STEP, 99)).max() < 0.96


@pytest.mark.parametrize("calls", [400, 1600])
def test_it_beats_rk4_on_detest_at_equal_calls(calls):
    ratios = [*detest.gains_over_rk4(calls).values()]
    assert np.exp(np.log(ratios).mean()) > 4
    assert np.mean(np.array(ratios) >= 0.99) > 0.85


def test_crowded_nodes_do_not_magnify_round_off():
    times = np.concatenate([np.linspace(0, 1e-4, 60), np.linspace(0.02, 1, 50)])
    end = fs.solve(lambda x, t: -x, np.ones(1, np.float32), times=times).x
    assert end == pytest.approx(np.exp(-1), abs=1e-5)


@pytest.mark.parametrize(("calls", "ratio"), [(4, 1), (10, 1.2), (20, 1.5), (50, 5)])
def test_a_bare_rectified_flow_still_beats_diffusers_unipc(calls, ratio):
    ode = GaussianMixture.random(seed=5).ode()
    noise = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
    truth = fs.solve(ode, noise.double(), solver="dopri5", rtol=1e-7).x
    ours = fs.solve(ode.model, noise, steps=calls).x
    theirs = peers.setups(ode)[peers.DEFAULT](noise, calls, {})
    assert peers.distance(theirs, truth) > ratio * peers.distance(ours, truth)


@pytest.mark.parametrize("steps", range(2, 6))
def test_few_backward_steps_are_never_far_worse_than_euler(steps):
    ours, euler = (
        abs(fs.solve(velocity, 0.5, solver=solver, steps=steps, span=(1, 0)).x - 1)
        for solver in ("default", "euler")
    )
    assert ours < 10 * euler
