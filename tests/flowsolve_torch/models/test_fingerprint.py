"""A fitted solver recognises its network however the weights are held, and no other network."""

import json
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard

import flowsolve as fs
import flowsolve_torch as ft
from flowsolve.equations.settings import UNREADABLE
from flowsolve_torch.models.fingerprint import fingerprint_of

STORED = Path(__file__).with_name("release_0_2")  # written by flowsolve 0.2.0
SAMPLES = json.loads((STORED / "samples.json").read_text())
NOISE = torch.tensor(SAMPLES["noise"])
PLAN = fs.Plan.load(STORED / "plan.json")
PROFILE = fs.Profile.load(STORED / "profile.json")


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        hidden = [layer for _ in range(9) for layer in (nn.Linear(8, 8), nn.Tanh())]
        self.layers = nn.Sequential(nn.Linear(3, 8), *hidden, nn.Linear(8, 2))

    def forward(self, x, t):
        return self.layers(torch.cat([x, t[:, None]], 1)) - 2 * t[:, None] * x.tanh()


@pytest.fixture
def net():
    """The network that the stored plan and profile were fitted to."""
    net = Net()
    net.load_state_dict(load_file(STORED / "net.safetensors"))
    return net


class Int8Weight(torch.Tensor):
    """Like torchao's packed weights, it can serve a linear layer and do nothing else."""

    def __new__(cls, integers, scale):
        return cls._make_wrapper_subclass(cls, integers.shape, dtype=torch.float32)

    def __init__(self, integers, scale):
        self.integers, self.scale = integers, scale

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is nn.functional.linear:
            x, weight, *bias = args
            return function(x, weight.integers * weight.scale, *bias)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:
            return cls(args[0].integers, args[0].scale)
        raise NotImplementedError(function)


def quantised(net):
    for layer in net.modules():
        if isinstance(layer, nn.Linear):
            scale = layer.weight.abs().max().item() / 127
            integers = (layer.weight.detach() / scale).round().to(torch.int8)
            layer.weight = nn.Parameter(Int8Weight(integers, scale), requires_grad=False)
    return net


def fine_tuned(net):
    with torch.no_grad():
        for weight in net.parameters():
            weight += 0.02 * weight.std() * torch.randn_like(weight)
    return net


def is_recognised(net):
    return any(map(fingerprint_of(net).matches, PLAN.report.scope.networks))


def assert_not_used_on(net, cause):
    ode = ft.wrap(net)
    with pytest.raises(ValueError, match=cause):
        fs.make_plan(ode, solver=PLAN)
    with pytest.warns(UserWarning, match=cause):
        assert fs.make_plan(ode, solver=PROFILE, steps=4) == fs.make_plan(ode, steps=4)


@pytest.mark.parametrize(("name", "solver"), [("plan", PLAN), ("profile", PROFILE)])
def test_stored_fits_give_the_samples_and_the_file_that_they_gave(net, name, solver):
    end = fs.solve(ft.wrap(net), NOISE, solver=solver, steps=4).x
    # A profile fits its plan anew, from the default solver's grid, and that has changed since.
    tolerance = {"atol": 5e-5, "rtol": 0} if name == "profile" else {}
    torch.testing.assert_close(end, torch.tensor(SAMPLES[name]), **tolerance)
    assert solver.to_dict() == json.loads((STORED / f"{name}.json").read_text())


HOLDERS = {
    "bfloat16": lambda net: net.bfloat16(),
    "float16, then bfloat16": lambda net: net.half().bfloat16(),
    "float64": lambda net: net.double(),
    "float8": lambda net: net.to(torch.float8_e4m3fn),
    "int8": quantised,
    "TorchScript": lambda net: torch.jit.trace(net, (NOISE, torch.zeros(4))),
    "offloaded": lambda net: accelerate.cpu_offload(net, torch.device("cpu")),
}


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_the_network_is_told_from_another_however_its_weights_are_held(net, hold):
    assert is_recognised(hold(net))
    assert not is_recognised(hold(Net(seed=1)))


def test_offloaded_weights_are_put_back(net):
    fingerprint_of(accelerate.cpu_offload(net, torch.device("cpu")))
    assert all(weight.is_meta for weight in net.parameters())


def test_sharded_weights_are_gathered(net):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert is_recognised(fully_shard(net))
        assert not is_recognised(fully_shard(Net(seed=1)))
    finally:
        dist.destroy_process_group()


def test_a_quantised_network_can_be_calibrated(net):
    ode = ft.wrap(quantised(net))
    plan = fs.calibrate(ode, NOISE, calls=2, progress=False)
    assert plan.report.fitted
    assert fs.solve(ode, NOISE, solver=plan).calls == 2


def test_another_network_gets_an_error_or_the_default(net):
    assert_not_used_on(Net(seed=1), "another network")
    assert_not_used_on(fine_tuned(net), "another network")
    assert_not_used_on(nn.Identity(), "another network")


def test_weights_that_cannot_be_read_match_nothing(net):
    assert_not_used_on(net.to("meta"), "cannot read")
    assert fingerprint_of(nn.LazyLinear(2)) == UNREADABLE
    assert not UNREADABLE.matches(UNREADABLE.weights)


def test_weights_that_are_replaced_after_wrapping_are_noticed(net):
    ode = ft.wrap(net)
    fs.make_plan(ode, solver=PLAN)
    net.load_state_dict(Net(seed=1).state_dict(), assign=True)
    with pytest.raises(ValueError, match="another network"):
        fs.make_plan(ode, solver=PLAN)


def test_a_fit_to_several_networks_holds_for_those_alone():
    odes = [ft.wrap(Net(seed)) for seed in range(3)]
    plan = fs.calibrate(odes[:2], torch.randn(8, 2), calls=2, progress=False)
    plan = fs.Plan.from_dict(plan.to_dict())
    assert all(fs.make_plan(ode, solver=plan) is plan for ode in odes[:2])
    with pytest.raises(ValueError, match="another network"):
        fs.make_plan(odes[2], solver=plan)


def test_a_compiled_graph_sees_the_real_weights(net):
    def scaled(x, net):
        return 2 * x if is_recognised(net) else x

    torch.compiler.reset()
    graph = torch.compile(scaled, fullgraph=True, backend="eager")
    assert torch.equal(graph(NOISE, net), 2 * NOISE)
    assert torch.equal(graph(NOISE, Net(seed=1)), NOISE)


def test_a_solve_with_a_fitted_plan_compiles_to_one_graph(net):
    ode = ft.wrap(net)
    torch.compiler.reset()
    graph = torch.compile(
        lambda x: fs.solve(ode, x, solver=PLAN).x, fullgraph=True, backend="eager"
    )
    torch.testing.assert_close(graph(NOISE), torch.tensor(SAMPLES["plan"]))
