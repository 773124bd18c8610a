"""A solve on a device stays there, and gives the CPU's result."""

import numpy as np
import pytest
import torch
from scipy import sparse

import flowsolve as fs
from tests.device.helpers import assert_matches_cpu, normal
from tests.support.gaussian import SCHEDULES, flow, velocity
from tests.support.simulated_device import count_transfers

MATRIX = np.array([[-3.0, 1.0], [0.5, -2.0]])
GRID_SOLVERS = [name for name in fs.solver_names() if not fs.get_solver(name).is_adaptive]
# Adaptive solvers may treat a small state on the CPU differently, and so take other steps.
ADAPTIVE_TOLERANCES = {"rtol": 1e-3, "atol": 1e-4}


@pytest.mark.parametrize("solver", GRID_SOLVERS)
def test_a_grid(solver, device):
    def run(where):
        x = normal(4, 2, device=where)
        solution = fs.solve(fs.FlowODE(velocity), x, solver=solver, steps=6, save_at=[0.5, 1.0])
        return solution.x, solution.trajectory

    assert_matches_cpu(run, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("prediction", ["noise", "v"])
def test_a_diffusion_model_in_other_dtypes(prediction, dtype, device):
    ode = flow(SCHEDULES["table"], prediction)
    assert_matches_cpu(
        lambda where: fs.solve(ode, normal(4, 2, device=where).to(dtype), steps=6).x, device
    )


@pytest.mark.parametrize("options", [{}, {"solver": "unipc"}, {"solver": "rk4"}, {"eta": 1.0}])
def test_nothing_crosses_to_the_host_or_back_inside_the_loop(options, device):
    x = normal(4, 2, device=device)

    def transfers(steps):
        with count_transfers() as counted:
            fs.solve(fs.FlowODE(velocity), x, steps=steps, **options)
        return counted

    assert transfers(steps=5) == transfers(steps=11)


def test_one_plan_serves_several_devices(device):
    ode = fs.FlowODE(velocity)
    plan = fs.make_plan(ode, steps=5)
    for where in (device, torch.device("sim:0"), device):
        assert_matches_cpu(lambda at: fs.solve(ode, normal(4, 2, device=at), solver=plan).x, where)


def test_a_stepper_with_a_projection(device):
    def run(where):
        ode = fs.FlowODE(velocity, project=lambda data, t: data.clamp(-0.3, 0.3))
        stepper = fs.Stepper(ode, normal(4, 2, device=where), steps=5, eta=1.0)
        while not stepper.done:
            stepper.advance(velocity(stepper.x, stepper.t), normal(4, 2, device=where, seed=1))
        return stepper.solution.x

    assert_matches_cpu(run, device)


@pytest.mark.parametrize(
    "make_rng",
    [
        pytest.param(lambda where: 7, id="seed"),
        pytest.param(lambda where: [7, 8, 9, 10], id="a seed for each sample"),
        pytest.param(lambda where: torch.Generator(where).manual_seed(7), id="generator"),
        pytest.param(lambda where: torch.Generator().manual_seed(7), id="CPU generator"),
        pytest.param(lambda where: None, id="global generator"),
    ],
)
def test_noise_in_the_steps(make_rng, device):
    def run(where):
        torch.manual_seed(0)
        x = normal(4, 2, device=where)
        return fs.solve(fs.FlowODE(velocity), x, steps=6, eta=1.0, rng=make_rng(where)).x

    assert_matches_cpu(run, device)


def test_a_failure_is_located(device):
    def model(x, t):
        return x * torch.where(t > 0.5, torch.nan, 1.0)

    with pytest.raises(fs.SolveError):
        fs.solve(model, normal(4, 2, device=device), steps=6)


@pytest.mark.parametrize(
    "options", [{"steps": 6}, {"steps": 6, "eta": 1.0, "rng": 0}, {"rtol": 1e-5}]
)
def test_a_nested_state(options, device):
    def model(state, t):
        return {"image": velocity(state["image"], t), "rest": (velocity(state["rest"][0], t),)}

    def run(where):
        state = {"image": normal(4, 3, 2, device=where), "rest": (normal(4, device=where),)}
        return fs.solve(fs.FlowODE(model), state, **options).x

    assert_matches_cpu(run, device, **ADAPTIVE_TOLERANCES)


def test_it_leaves_the_cpu_alone_under_a_default_device(device):
    def run(where):
        x = normal(4, 2, device=where)
        with torch.device("sim:0"):
            return [
                fs.solve(fs.FlowODE(velocity), x, steps=5, eta=1.0, rng=0).x,
                fs.solve(fs.LinearODE(MATRIX, np.ones(2)), x, steps=3).x,
                fs.solve(velocity, x, rtol=1e-5).x,
            ]

    assert all(end.is_cpu for end in run(torch.device("cpu")))
    assert_matches_cpu(run, device, **ADAPTIVE_TOLERANCES)


# Solving to a tolerance


@pytest.mark.parametrize("solver", ["adams", "dopri5", "bosh3"])
def test_a_tolerance(solver, device):
    def run(where):
        x = normal(4, 2, device=where)
        solution = fs.solve(velocity, x, solver=solver, rtol=1e-5, save_at=[0.3, 1.0], dense=True)
        return solution.x, solution.trajectory, solution.at(0.6)

    assert_matches_cpu(run, device, **ADAPTIVE_TOLERANCES)


def test_a_step_size_for_each_sample(device):
    def run(where):
        rate = torch.tensor([[1.0], [3.0], [9.0]], device=where)
        options = {"rtol": 1e-5, "per_sample": True, "kwargs": {"rate": rate}}
        return fs.solve(lambda x, t, rate: -rate * x, normal(3, 2, device=where), **options).x

    assert_matches_cpu(run, device, **ADAPTIVE_TOLERANCES)


def test_an_event(device):
    x = torch.ones(1, device=device)
    solution = fs.solve(lambda x, t: -x, x, rtol=1e-5, event=lambda x, t: x[0] - 0.5)
    assert solution.x.device == device
    assert float(solution.t) == pytest.approx(np.log(2), abs=1e-4)


@pytest.mark.parametrize("solver", ["adams", "dopri5"])
@pytest.mark.parametrize("adjoint", [False, True])
def test_gradients(solver, adjoint, device):
    def run(where):
        x = normal(4, 2, device=where).requires_grad_()
        rate = torch.tensor([1.0, 2.0], device=where, requires_grad=True)
        options = {"adjoint": [rate]} if adjoint else {}
        end = fs.solve(lambda x, t: -rate * x, x, solver=solver, rtol=1e-5, **options).x
        return torch.autograd.grad(end.square().sum(), [x, rate])

    assert_matches_cpu(run, device, **ADAPTIVE_TOLERANCES)


# Linear ODEs

LINEAR_PARTS = {
    "number": lambda where: -2.0,
    "diagonal": lambda where: np.array([-2.0, -50.0]),
    "matrix": lambda where: MATRIX,
    "sparse": lambda where: sparse.csr_array(MATRIX),
    "CPU tensor": lambda where: torch.tensor(MATRIX).float(),
    "device tensor": lambda where: torch.tensor(MATRIX).float().to(where),
    "entry by entry": lambda where: fs.Diagonal(-normal(4, 2, device=where).abs()),
    "function": lambda where: lambda t: (1 + t) * MATRIX,
}


@pytest.mark.parametrize("options", [{"steps": 4}, {"solver": "rk4", "steps": 20}, {"rtol": 1e-5}])
@pytest.mark.parametrize("kind", LINEAR_PARTS)
def test_a_linear_ode(kind, options, device):
    def run(where):
        ode = fs.LinearODE(LINEAR_PARTS[kind](where), lambda x, t: x.sin())
        return fs.solve(ode, normal(4, 2, device=where), **options).x

    assert_matches_cpu(run, device, **ADAPTIVE_TOLERANCES)


@pytest.mark.parametrize("kind", LINEAR_PARTS)
def test_propagating(kind, device):
    def run(where):
        return fs.LinearODE(LINEAR_PARTS[kind](where)).propagate(normal(4, 2, device=where), 1, 0)

    assert_matches_cpu(run, device)


@pytest.mark.parametrize("solver", ["default", "rk4"])
def test_the_constants_of_a_linear_ode_are_uploaded_once_to_each_device(solver, device):
    ode = fs.LinearODE(MATRIX, np.ones(2))
    for where in (torch.device("sim:0"), device):
        x = normal(4, 2, device=where)
        fs.solve(ode, x, solver=solver, steps=4)
        with count_transfers() as transfers:
            assert fs.solve(ode, x, solver=solver, steps=4).x.device == where
        assert transfers.uploads == 0
