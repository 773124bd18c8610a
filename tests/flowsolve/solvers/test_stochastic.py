"""Noise in the steps: the law on exact models, and where the draws come from."""

import copy
import json
import math
from itertools import pairwise

import numpy as np
import pytest
import torch

import flowsolve as fs
from flowsolve.testing.problems import GaussianMixture
from tests.support import gaussian

SOLVERS = ["default", "euler", "ddim", "dpmpp", "unipc", fs.UniPC(2, "bh1"), fs.UniPC(3, "lawson")]
FLOW = gaussian.flow()


def exact_std(ode, steps, **options):
    """The model is linear, so each entry of the state follows one draw, and the last the start."""
    draws = np.eye(steps + 1)
    start = draws[-1] * math.sqrt(gaussian.variance(ode.schedule, 0.0))
    stepper = fs.Stepper(ode, start, steps=steps, **options)
    for draw in draws[:-1]:
        stepper.advance(ode.model(stepper.x, stepper.t), draw)
    return np.linalg.norm(stepper.solution.x)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("eta", [0.3, 1.0, 1.5, lambda t: float(0.3 < t < 0.8)])
@pytest.mark.parametrize(("name", "prediction"), [("rf", "velocity"), ("table", "noise")])
def test_the_variance_of_a_gaussian_is_right(name, prediction, eta, solver):
    ode = gaussian.flow(gaussian.SCHEDULES[name], prediction)
    tolerance = (0.05 if solver in ("euler", "ddim") else 0.012) + 0.07 * (eta == 1.5)
    assert exact_std(ode, 160, solver=solver, eta=eta) == pytest.approx(0.5, rel=tolerance)


@pytest.mark.parametrize("name", gaussian.SCHEDULES)
def test_the_default_has_the_variance_in_ten_calls(name):
    ode = gaussian.flow(gaussian.SCHEDULES[name], "v")
    assert exact_std(ode, 10, eta=1.0) == pytest.approx(0.5, rel=0.03)


def test_the_default_keeps_detail_as_fine_as_its_last_call_sees():
    ode = fs.FlowODE(
        lambda x, t: t * 0.03**2 * x / ((0.03 * t) ** 2 + (1 - t) ** 2), "rf", "data", shift=3
    )
    assert exact_std(ode, 10, eta=1.0) == pytest.approx(0.03, rel=0.1)


def test_a_noise_models_error_at_the_start_is_not_magnified():
    exact = gaussian.flow(gaussian.SCHEDULES["table"], "noise")
    biased = fs.FlowODE(lambda x, t: exact.model(x, t) + 0.01, exact.schedule, "noise", shift=3)
    x = fs.solve(biased, np.zeros(1), steps=5, eta=1.0, rng=0).x
    exact.shift = 3
    assert x == pytest.approx(fs.solve(exact, np.zeros(1), steps=5, eta=1.0, rng=0).x, abs=0.06)


@pytest.mark.parametrize("solver", ["default", "dpmpp", "unipc"])
def test_the_shares_of_a_mixture_are_right_even_from_one_start(solver):
    mixture = GaussianMixture([[-1.0], [0.0], [1.0]], 0.08, [0.2, 0.5, 0.3])
    x = fs.solve(mixture.ode(), np.ones((6000, 1)), solver=solver, steps=30, eta=1.0, rng=0).x
    shares = np.histogram(x, [-2, -0.5, 0.5, 2])[0] / len(x)
    assert shares == pytest.approx(mixture.weights, abs=0.02)


@pytest.mark.parametrize("solver", ["ddim", "dpmpp", "unipc", fs.UniPC(2, "bh1")])
def test_without_noise_it_is_the_ode(solver):
    noisy = fs.solve(FLOW, 1.0, solver=solver, steps=9, eta=lambda t: 0).x
    assert noisy == pytest.approx(fs.solve(FLOW, 1.0, solver=solver, steps=9).x, rel=1e-12)


@pytest.mark.parametrize("steps", [1, 2, 3, 7])
@pytest.mark.parametrize("eta", [1e-9, 1.0, math.inf])
@pytest.mark.parametrize("span", [(0, 1), (0.99, 1), (0, 0.01)])
def test_the_default_stays_sane_at_the_extremes(steps, eta, span):
    x = fs.solve(FLOW, np.ones(100), steps=steps, eta=eta, span=span, rng=0).x
    assert np.abs(x).max() < 5


def library(name):
    """A start, and a maker of generators."""
    module = pytest.importorskip(name)
    if name == "torch":
        return module.zeros(3, 4), lambda seed: module.Generator().manual_seed(seed)
    if name == "jax":
        return module.numpy.zeros((3, 4)), module.random.key
    return np.zeros((3, 4)), np.random.default_rng


@pytest.mark.parametrize("name", ["numpy", "torch", "jax"])
def test_a_seed_fixes_the_sample_and_a_list_gives_each_its_own(name):
    x, generator = library(name)

    def sample(rng, x=x):
        return np.asarray(fs.solve(gaussian.velocity, x, steps=4, eta=1.0, rng=rng).x)

    for make in (int, generator):
        assert (sample(make(0)) == sample(make(0))).all()
        assert (sample(make(0)) != sample(make(1))).all()
        alone = sample([make(5)], x[:1])
        np.testing.assert_allclose(sample([make(4), make(5), make(6)])[1:2], alone, rtol=1e-6)


def test_the_seed_of_the_start_may_be_used_again():
    x = np.random.default_rng(0).standard_normal(20_000)
    assert fs.solve(FLOW, x, steps=10, eta=0.5, rng=0).x.std() == pytest.approx(0.5, rel=0.04)


def test_each_array_of_a_nested_state_has_its_own_noise():
    def velocity(x, t):
        return {key: gaussian.velocity(each, t) for key, each in x.items()}

    start = {"a": np.zeros(2000), "b": np.zeros(2000)}
    x = fs.solve(velocity, start, steps=10, eta=1.0, rng=0).x
    assert abs(np.corrcoef(x["a"], x["b"])[0, 1]) < 0.1


def test_a_fork_draws_what_its_origin_does():
    stepper = fs.Stepper(FLOW, np.ones(2), steps=3, eta=1.0, rng=0)
    twin = copy.deepcopy(stepper)
    for each in (stepper, twin):
        each.advance(np.ones(2))
    assert (stepper.x == twin.x).all()


@pytest.mark.parametrize(("solver", "version"), [("ddim", 2), ("default", 3)])
def test_a_noisy_plan_is_stored_whole(tmp_path, solver, version):
    plan = fs.make_plan(FLOW, solver=solver, steps=5, eta=1.0)
    plan.save(tmp_path / "plan.json")
    loaded, document = fs.Plan.load(tmp_path / "plan.json"), plan.to_dict()
    assert (loaded, document["version"]) == (plan, version)
    direct = fs.solve(FLOW, 1.0, solver=solver, steps=5, eta=1, rng=3).x
    assert fs.solve(FLOW, 1.0, solver=loaded, rng=3).x == direct
    for damage in ({"noise": [0.5] * 5}, {"noise": []}, {"version": 1}):
        with pytest.raises(ValueError, match="damaged"):
            fs.Plan.from_dict(json.loads(json.dumps({**document, **damage})))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "heun"}, "cannot add noise"),
        ({"solver": fs.make_plan(FLOW, steps=4)}, "cannot add noise"),
        ({"solver": "ipndm"}, 'form="data"'),
        ({"span": (1, 0)}, "from noise towards data"),
        ({"eta": -1}, "from 0 up"),
        ({"eta": lambda t: math.nan}, "from 0 up"),
        ({"rng": [0, 1, 2]}, "3 generators"),
        ({"rng": "a"}, "rng must be"),
        ({"save_at": [0.123]}, "between its nodes"),
    ],
)
def test_misuse_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fs.solve(FLOW, np.ones(2), **{"steps": 4, "eta": 1.0, **options})


def test_a_break_restarts_the_method_and_keeps_the_noise():
    x = fs.solve(FLOW, np.ones(20_000), steps=30, eta=1.0, breaks=[0.5], rng=0).x
    assert x.std() == pytest.approx(0.5, rel=0.04)


def test_a_noisy_solve_compiles_under_jax():
    jax = pytest.importorskip("jax")

    def sample(key):
        return fs.solve(gaussian.velocity, jax.numpy.ones(3), steps=4, eta=1.0, rng=key).x

    key = jax.random.key(0)
    np.testing.assert_allclose(jax.jit(sample)(key), sample(key), atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_nodes_may_be_named_with_round_off(dtype):
    options = {"steps": 10, "grid": "uniform", "eta": 1, "rng": 0}
    saved = fs.solve(FLOW, 1.0, save_at=np.array([0.3, 0.7], dtype), **options).trajectory
    assert list(saved) == list(fs.solve(FLOW, 1.0, save_at="nodes", **options).trajectory[[3, 7]])


@pytest.mark.parametrize("steps", [5, 10, 20])
def test_a_last_node_beside_the_data_does_not_spoil_the_variance(steps):
    """As on the stock grid of a flow pipeline."""
    times = [*np.linspace(0, 0.999, steps), 1.0]
    x = np.random.default_rng(0).normal(size=20_000)
    samples = fs.solve(fs.FlowODE(gaussian.velocity), x, times=times, eta=1.0, rng=0).x
    assert samples.std() == pytest.approx(0.5, abs=0.025)


@pytest.mark.parametrize("solver", ["default", "ddim"])
@pytest.mark.parametrize("as_array", [np.asarray, torch.as_tensor])
def test_one_seed_serves_a_chain_of_solves(solver, as_array):
    x = as_array(np.random.default_rng(0).normal(size=20_000))
    for span in pairwise(np.linspace(0, 1, 11)):
        x = fs.solve(gaussian.flow(), x, solver=solver, steps=20, span=span, eta=1.0, rng=7).x
    assert float(x.std()) == pytest.approx(0.5, abs=0.02)
