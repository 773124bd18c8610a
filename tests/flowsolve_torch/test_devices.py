"""The GPU path. Compiling is checked on the CPU; the rest needs a card."""

import numpy as np
import pytest
import torch
from scipy import sparse
from torch.utils._python_dispatch import TorchDispatchMode

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.arrays.torch_backend import TorchBackend
from tests.support.gaussian import SCHEDULES, exact, velocity

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, x, t, label=None):
        return self.scale * velocity(x, t[:, None])


@pytest.mark.parametrize(
    ("ode", "solver"),
    [
        (velocity, "heun"),
        (ft.wrap(Net()), "default"),
        (fs.FlowODE(lambda x, t: torch.sin(x + t), SCHEDULES["table"], "v"), fs.UniPC(3)),
    ],
)
def test_a_planned_solve_compiles_to_one_graph(ode, solver):
    plan, x = fs.make_plan(ode, solver=solver, steps=5), torch.ones(2, 3)
    torch.compiler.reset()
    solve = torch.compile(
        lambda x: fs.solve(ode, x, solver=plan).x, fullgraph=True, backend="aot_eager"
    )
    torch.testing.assert_close(solve(x), fs.solve(ode, x, solver=solver, steps=5).x)


def test_a_solve_that_has_run_once_compiles_too():
    def solve(x):
        return fs.solve(fs.FlowODE(velocity), x, solver="unipc", steps=4).x

    eager = solve(torch.ones(2))
    torch.testing.assert_close(
        torch.compile(solve, fullgraph=True, backend="eager")(torch.ones(2)), eager
    )


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("solver", ["default", "heun", "unipc"])
def test_a_whole_solve_is_captured_in_a_cuda_graph(solver, dtype):
    """Capture fails on any host sync or copy from pageable memory."""
    x, label = torch.ones(4, 3, device="cuda", dtype=dtype), torch.zeros(4, device="cuda")
    guided = ft.wrap(Net().cuda(), guidance=2, uncond={"label": 0}, interval=(0.2, 0.8))
    for ode, kwargs in ((velocity, {}), (guided, {"label": label})):
        fs.solve(ode, x.fill_(1), solver=solver, steps=30, kwargs=kwargs)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            end = fs.solve(ode, x, solver=solver, steps=30, kwargs=kwargs).x
        x.fill_(2)
        graph.replay()
        torch.testing.assert_close(end, torch.full_like(x, 2 * exact()), atol=0.02, rtol=0)


@needs_cuda
def test_the_other_interfaces_run_on_cuda():
    x = torch.ones(8, 3, device="cuda")
    plan = fs.calibrate(velocity, torch.randn_like(x), calls=4, progress=False)
    linear = fs.LinearODE(-0.6931472 * torch.eye(3))
    for ode, options in (
        (velocity, {"solver": plan}),
        (velocity, {"solver": "dopri5"}),
        (linear, {"steps": 2}),
    ):
        torch.testing.assert_close(fs.solve(ode, x, **options).x, x / 2, atol=1e-3, rtol=0)


class Operations(TorchDispatchMode):
    """Notes the dtypes that operations make, and the tensors that come from the host."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.uploads = set(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.dtypes.add(getattr(result, "dtype", None))
        if function is torch.ops.aten._to_copy.default:
            self.uploads += args[0].is_cpu and result.is_meta
        return result


@pytest.mark.parametrize("solver", ["default", "rk4"])
@pytest.mark.parametrize("b", [1.0, np.ones(3), torch.ones(3)])
@pytest.mark.parametrize("A", [-np.eye(3), -torch.ones(3)])
def test_constants_go_to_the_device_once(A, b, solver):
    ode, x, uploads = fs.LinearODE(A, b), torch.ones(3, device="meta"), []
    for _ in range(2):
        with Operations() as seen:
            fs.solve(ode, x, solver=solver, steps=3)
        uploads.append(seen.uploads)
    assert uploads[0] > uploads[1] == 0


@pytest.mark.parametrize("A", [-np.eye(2), -sparse.eye(2, format="csr")])
def test_constants_changed_in_place_go_again(A):
    A, b, x = A.copy(), np.zeros(2), torch.ones(3, 1, 2, requires_grad=True)
    ode = fs.LinearODE(A, b)
    fs.solve(ode, x, solver="rk4", steps=20)
    A *= 2
    b += 2
    end = fs.solve(ode, x, solver="rk4", steps=20).x
    end.sum().backward()
    torch.testing.assert_close(end, torch.ones_like(x))
    torch.testing.assert_close(x.grad, torch.full_like(x, 0.135336))


def test_a_device_without_float64(monkeypatch):
    monkeypatch.setattr(TorchBackend, "widest_float", torch.float32)
    x = torch.ones(2, requires_grad=True)
    with Operations() as seen:
        fs.solve(lambda x, t: -x, x, solver="dopri5", adjoint=[]).x.sum().backward()
    assert torch.float64 not in seen.dtypes
    assert x.grad.tolist() == pytest.approx([0.36788] * 2, abs=1e-4)
    with pytest.raises(ValueError, match="no float64"):
        fs.solve(velocity, x, steps=5, span=(1.7e9, 1.7e9 + 10))


def through_numpy(x, t):
    x.numpy()[:] *= -1
    return x


@pytest.mark.parametrize("options", [{"solver": "heun", "steps": 50}, {"solver": "dopri5"}])
@pytest.mark.parametrize(
    "model", [lambda x, t: x.mul_(-1), lambda x, t: x.data.mul_(-1), through_numpy]
)
def test_a_model_that_writes_to_its_input_does_no_harm(model, options):
    def run(dtype):
        return fs.solve(model, torch.ones(1, dtype=dtype), **options).x.item()

    assert run(torch.float32) == pytest.approx(0.3679, abs=1e-4)
    assert run(torch.float16) == pytest.approx(0.3679, abs=1e-3)
    with torch.inference_mode():
        assert run(torch.float32) == pytest.approx(0.3679, abs=1e-4)
