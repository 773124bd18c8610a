"""States of several arrays, against each array solved alone and against closed forms."""

import math
from collections import namedtuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.arrays import trees
from flowsolve.arrays.dispatch import backend_for
from tests.support.gaussian import SCHEDULES, exact, flow, velocity

Pair = namedtuple("Pair", "q p")
MIDPOINT = fs.StepSolver(lambda f, x, t, h: x + h * f(x + h / 2 * f(x, t), t + h / 2), order=2)


def leafwise(model):
    return lambda x, t: trees.map_leaves(lambda leaf: model(leaf, t), x)


def spring(x, t):
    return Pair(x.p, -x.q)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize("solver", ["default", "rk4", "etdrk4", "unipc", MIDPOINT])
@pytest.mark.parametrize(
    "kind",
    [lambda f: f, lambda f: fs.FlowODE(f, "vp", "data"), lambda f: fs.LinearODE(-np.eye(2), f)],
)
def test_each_array_is_solved_as_if_alone(array, solver, kind):
    x = {"a": array([1.0, 2.0]), "b": (array([[3.0, 4.0]] * 3),)}
    seen, options = [], {"solver": solver, "steps": 6, "save_at": [0.3, 1.0]}
    solution = fs.solve(kind(leafwise(velocity)), x, callback=seen.append, **options)
    for pick in (lambda x: x["a"], lambda x: x["b"][0]):
        alone = fs.solve(kind(velocity), pick(x), **options)
        assert type(pick(solution.x)) is type(alone.x)
        assert solution.calls == alone.calls
        np.testing.assert_array_equal(pick(solution.x), alone.x)
        np.testing.assert_array_equal(pick(solution.trajectory), alone.trajectory)
        np.testing.assert_array_equal(pick(seen[-1].x), alone.x)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor])
@pytest.mark.parametrize("options", [{"solver": "dopri5"}, {"solver": "rk4", "steps": 20}])
def test_coupled_arrays_keep_their_dtypes(array, options):
    x = Pair(array(np.ones(3, "float32")), array(np.zeros(3)))
    solution = fs.solve(spring, x, save_at=[0.5], **options)
    assert [each.dtype for each in solution.x] == [each.dtype for each in x]
    np.testing.assert_allclose(solution.x.q, math.cos(1), atol=1e-4)
    np.testing.assert_allclose(solution.trajectory.p, -math.sin(0.5), atol=1e-4)


def test_a_large_easy_array_does_not_hide_a_hard_one():
    def f(x, t):
        return 0 * x[0], 40 * math.cos(40 * t)

    end = fs.solve(f, (np.ones((1, 100_000)), 0.0), solver="dopri5").x
    assert end[1] == pytest.approx(math.sin(40), abs=1e-4)


def test_an_adaptive_flow_crosses_its_singular_end():
    alone = flow(SCHEDULES["rf"], "data")
    ode = fs.FlowODE(leafwise(alone.model), "rf", "data")
    assert fs.solve(ode, {"a": 1.0}, solver="dopri5").x["a"] == pytest.approx(exact(), rel=1e-3)


@pytest.mark.parametrize(
    "options",
    [{"solver": "rk4", "steps": 20}, {"solver": "dopri5"}, {"solver": "dopri5", "adjoint": []}],
)
def test_torch_gradients(options):
    q = torch.ones(2, requires_grad=True)
    fs.solve(spring, Pair(q, [0.0, 0.0]), **options).x.p.sum().backward()
    np.testing.assert_allclose(q.grad, -math.sin(1), atol=1e-4)


def test_the_span_gets_a_gradient():
    end = torch.tensor(1.0, requires_grad=True)
    fs.solve(spring, Pair(torch.ones(()), 0.0), solver="dopri5", span=(0, end)).x.q.backward()
    assert end.grad == pytest.approx(-math.sin(1), abs=1e-4)


def test_jit_grad_and_compile():
    plan = fs.make_plan(spring, solver="rk4", steps=3)

    def end(q):
        return fs.solve(spring, Pair(q, 0 * q), solver=plan).x.q

    assert jax.jit(jax.grad(end))(jnp.ones(())) == pytest.approx(math.cos(1), abs=1e-3)
    compiled = torch.compile(end, fullgraph=True, backend="eager")
    assert compiled(torch.ones(())) == pytest.approx(math.cos(1), abs=1e-3)


def test_a_step_function_may_take_the_state_apart():
    def leapfrog(f, x, t, h):
        q, p = x
        p = p + h / 2 * f(x, t)[1]
        q = q + h * p
        return Pair(q, p + h / 2 * f(Pair(q, p), t + h)[1])

    x = fs.solve(
        spring, Pair(np.ones(1), 0 * np.ones(1)), solver=fs.StepSolver(leapfrog, 2), steps=50
    ).x
    assert x.q == pytest.approx(math.cos(1), abs=1e-4)


def test_a_constant_b_nests_too():
    end = fs.solve(fs.LinearODE(0.0, {"a": 1, "b": 2}), {"a": np.zeros(2), "b": 0.0}, steps=1).x
    assert (end["a"].tolist(), end["b"]) == ([1, 1], 2)


@pytest.mark.parametrize("x", [[1.0, 2.0], (1.0, 2.0)])
def test_a_list_or_a_tuple_of_numbers_is_one_array(x):
    assert fs.solve(lambda x, t: -x, x, solver="euler", steps=2).x.tolist() == [0.25, 0.5]


@pytest.mark.parametrize(
    ("x", "output", "error", "message"),
    [
        ({"a": 1.0}, {"b": 1.0}, ValueError, r"output needs the entries \['a'\]"),
        ({"a": np.ones(2)}, {"a": np.ones(3)}, ValueError, r"at \['a'\], returned shape"),
        ({"a": 1.0}, {"a": math.nan}, fs.SolveError, "model returned NaN"),
        ((np.ones(1), torch.ones(1)), None, TypeError, "mixes torch and numpy"),
        ([torch.ones(1)], None, TypeError, "as a tuple"),
        ({}, None, ValueError, "no array"),
    ],
)
def test_errors_name_the_cause(x, output, error, message):
    with pytest.raises(error, match=message):
        fs.solve(lambda x, t: output, x, steps=2)


class Drift(torch.nn.Module):
    def forward(self, x, t, label):
        return {"arm": label[:, None].expand_as(x["arm"]), "grip": 2 * label}


def test_a_wrapped_network_is_guided():
    ode = ft.wrap(Drift(), guidance=3, uncond={"label": 0})
    x = {"arm": torch.zeros(2, 3), "grip": torch.zeros(2)}
    end = fs.solve(ode, x, steps=3, kwargs={"label": torch.tensor([1.0, 2.0])}).x
    np.testing.assert_allclose(end["arm"], [[3] * 3, [6] * 3], rtol=1e-5)
    np.testing.assert_allclose(end["grip"], [6, 12], rtol=1e-5)


def test_calibration():
    rng, model = np.random.default_rng(0), leafwise(velocity)
    noise = {"a": rng.normal(size=(8, 2)), "b": rng.normal(size=8)}
    plan = fs.calibrate(model, noise, 3, progress=False)
    assert plan.report.state_shape == (3,)
    end = fs.solve(model, noise, solver=plan).x
    np.testing.assert_allclose(end["b"], exact() * noise["b"], rtol=1e-2)


@pytest.mark.parametrize("array", [np.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize(
    ("batch_ndim", "expected"), [(0, [1, 2, 3, 4, 5j, 6j]), (1, [[1, 2, 5j], [3, 4, 6j]])]
)
def test_a_state_is_flattened_and_restored(array, batch_ndim, expected):
    x = {"real": array([[1.0, 2.0], [3.0, 4.0]]), "complex": array([5j, 6j])}
    backend = backend_for(x)
    flat = backend.flatten(backend.start, batch_ndim)
    assert flat.tolist() == expected

    restored = backend.to_tree(backend.unflatten(flat))
    for key in x:
        assert restored[key].dtype == x[key].dtype
        assert restored[key].tolist() == x[key].tolist()


def test_a_number_is_flattened_and_restored():
    backend = backend_for(2.0)
    assert backend.flatten(2.0).tolist() == [2.0]
    assert repr(backend.unflatten(np.array([3.0]))) == "3.0"
