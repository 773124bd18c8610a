"""The GPU path. Compiling is checked on the CPU; the rest needs a card."""

import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.gaussian import SCHEDULES, exact, velocity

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
        return fs.solve(velocity, x, steps=7).x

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
