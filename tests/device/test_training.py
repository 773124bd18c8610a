"""Training leaves each network where the user put it, and gives the CPU's result."""

import accelerate
import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.device.helpers import CPU, NULL_LABEL, Network, normal
from tests.support.gaussian import velocity

ROWS = 16
LABELS = torch.arange(ROWS) % NULL_LABEL
SHORT = {"steps": 3, "batch_size": 8}
REQUEST = {"shape": (2,), "pairs": ROWS, "solver_steps": 3}


def even_times(count):
    return torch.linspace(0.1, 0.9, count)


def given_pairs():
    return ft.Pairs(normal(ROWS, 2), 0.5 * normal(ROWS, 2, seed=1))


def devices_of(net):
    return {tensor.device for tensor in (*net.parameters(), *net.buffers())}


def weights_of(net):
    return [weight.detach().cpu() for weight in net.parameters()]


def columns_of(pairs):
    """Return the noise and the data of all pairs, on the CPU."""
    return pairs.noise.cpu(), pairs.data.cpu()


def assert_pairs_follow(teacher, pairs):
    noise, data = columns_of(pairs)
    torch.testing.assert_close(data, fs.solve(teacher, noise, steps=REQUEST["solver_steps"]).x)


@pytest.fixture
def on_cpu(monkeypatch):
    """A function that calls its argument as if the machine had no accelerator."""

    def call(function):
        with monkeypatch.context() as patch:
            patch.setenv("ACCELERATE_USE_CPU", "true")
            return function()

    return call


def trained(net):
    ft.train(net, given_pairs(), times=even_times, **SHORT)
    return net


def reflowed(net):
    return ft.reflow(net, pairs=given_pairs(), times=even_times, **SHORT)


def distilled(net):
    return ft.distill(net, pairs=given_pairs(), **SHORT)


@pytest.mark.parametrize("stage", [trained, reflowed, distilled])
def test_a_stage_runs_where_its_network_is(stage, device, layer_devices, on_cpu):
    """With given pairs and times nothing is drawn on the device, so the weights must agree."""
    result = stage(Network().to(device))
    assert layer_devices == devices_of(result) == {device}

    expected = on_cpu(lambda: stage(Network()))
    torch.testing.assert_close(weights_of(result), weights_of(expected))
    assert not torch.equal(expected.linear.weight, Network().linear.weight)


TRAINING_OPTIONS = {
    "plain": {},
    "null label": {"uncond": {"label": NULL_LABEL}, "uncond_share": 0.5},
    "optimal transport": {"coupling": "ot"},
    "diffusion": {"schedule": "vp-cosine", "prediction": "v", "times": "logit-normal"},
    "mask": {"mask": torch.arange(2) <= LABELS[:, None], "loss": "keep-spread"},
    "validation": {"validation": (normal(ROWS, 2, seed=3), {"label": LABELS})},
    "source": {"source": torch.distributions.Uniform(-torch.ones(2), torch.ones(2))},
    "accumulation": {"accumulate": 2},
}


@pytest.mark.parametrize("kind", TRAINING_OPTIONS)
def test_the_result_depends_on_neither_the_devices_index_nor_where_the_data_is(kind, device):
    def run(net_device, data_device):
        net = Network().to(net_device)
        data = normal(ROWS, 2, device=data_device)
        conditions = {"label": LABELS.to(data_device)}
        ft.train(net, data, conditions=conditions, **SHORT, **TRAINING_OPTIONS[kind])
        assert devices_of(net) == {net_device}
        return weights_of(net)

    first_device = torch.device("sim:0")
    torch.testing.assert_close(run(device, device), run(first_device, CPU))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision, device, monkeypatch):
    expected = weights_of(trained(Network().to(device)))

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", precision)
    net = Network().to(device)
    dtypes = set()
    net.linear.register_forward_hook(lambda module, inputs, output: dtypes.add(output.dtype))
    torch.testing.assert_close(weights_of(trained(net)), expected, rtol=0, atol=5e-3)
    assert dtypes == {torch.bfloat16 if precision == "bf16" else torch.float16}


def test_the_devices_generator_is_left_as_it_was(device):
    before = [torch.sim.get_rng_state(index) for index in (0, 1)]
    ft.train(Network().to(device), normal(ROWS, 2), **SHORT)
    torch.testing.assert_close([torch.sim.get_rng_state(index) for index in (0, 1)], before)


def test_an_interrupted_run_resumes_and_loads(device, tmp_path):
    def run(out, **options):
        torch.manual_seed(0)
        net = ft.MLP(2, 8, 2, classes=NULL_LABEL).to(device)
        data = {"x": normal(ROWS, 2), "label": LABELS}
        ft.train(net, data, out=out, checkpoint_every=1, **SHORT, **options)
        assert devices_of(net) == {device}
        return weights_of(net)

    def interrupt(step, loss):
        if step == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, callback=interrupt)
    expected = run(out=None)
    torch.testing.assert_close(run(tmp_path), expected)
    torch.testing.assert_close(weights_of(ft.load(tmp_path)), expected)

    filled = ft.load(tmp_path, ft.MLP(2, 8, 2, classes=NULL_LABEL).to(device))
    assert devices_of(filled) == {device}


@pytest.mark.parametrize(
    "make_source",
    [
        pytest.param(lambda: None, id="Gaussian"),
        pytest.param(lambda: lambda count: torch.rand(count, 2), id="function"),
        pytest.param(lambda: torch.rand(40, 2), id="tensor"),
        pytest.param(lambda: torch.distributions.Normal(torch.zeros(2), 1.0), id="distribution"),
    ],
)
def test_a_source_under_a_default_device(make_source, device, layer_devices):
    def run(seed):
        with torch.device(device):
            torch.manual_seed(0)
            net = Network()
            source = make_source()
            torch.manual_seed(seed)  # only the run's own seed may matter
            ft.train(net, normal(ROWS, 2, device=device), source=source, **SHORT)
            pairs = ft.make_pairs(net, source=source, **REQUEST)
        return weights_of(net), columns_of(pairs)

    torch.testing.assert_close(run(seed=1), run(seed=2))
    assert layer_devices == {device}


@pytest.mark.parametrize("stored", [False, True])
def test_pairs_are_made_where_the_teacher_is(stored, device, layer_devices, tmp_path):
    teacher = Network().to(device)
    pairs = ft.make_pairs(teacher, out=tmp_path if stored else None, **REQUEST)
    assert layer_devices == devices_of(teacher) == {device}
    assert_pairs_follow(ft.wrap(Network()), pairs)


@pytest.mark.parametrize("offload", [accelerate.cpu_offload, accelerate.cpu_offload_with_hook])
def test_an_offloaded_teacher(offload, device, layer_devices, tmp_path):
    teacher = Network()
    offload(teacher, device)
    pairs = ft.make_pairs(teacher, out=tmp_path, **REQUEST)
    student = ft.distill(teacher, student=Network().to(device), **REQUEST, **SHORT)
    assert layer_devices == devices_of(student) == {device}
    assert_pairs_follow(ft.wrap(Network()), pairs)


def test_a_teacher_function_on_the_cpu(device):
    offset = torch.tensor([0.5, -0.5])

    def teacher(x, t):
        return velocity(x, t) + offset

    assert_pairs_follow(teacher, ft.make_pairs(teacher, **REQUEST))
    student = ft.reflow(teacher, student=Network().to(device), **REQUEST, **SHORT)
    assert devices_of(student) == {device}


def test_a_teacher_and_a_student_on_two_devices(device, layer_devices):
    first_device = torch.device("sim:0")
    teacher = Network().to(device)
    student = ft.reflow(teacher, student=Network().to(first_device), rounds=2, **REQUEST, **SHORT)
    assert devices_of(teacher) == {device}
    assert devices_of(student) == {first_device}
    assert layer_devices == {device, first_device}


def test_a_guided_teacher_is_distilled_and_sampled(device, layer_devices, tmp_path):
    teacher = ft.wrap(Network().to(device), guidance=2.0, uncond={"label": NULL_LABEL})
    options = {"conditions": {"label": [0, 1]}, "sample_steps": 2, "steps": 6, "out": tmp_path}
    student = ft.distill(teacher, **REQUEST, **options)

    kwargs = {"label": LABELS.to(device)}
    solution = fs.solve(ft.wrap(student), normal(ROWS, 2, device=device), kwargs=kwargs)
    assert solution.calls == 2
    assert layer_devices == {device}


@pytest.mark.parametrize("noise_device", ["cpu", "sim:1"])
def test_straightness(noise_device, device, layer_devices):
    def measure(net, noise):
        return ft.straightness(net, noise, conditions={"label": LABELS}, steps=4).value

    value = measure(Network().to(device), normal(ROWS, 2, device=noise_device))
    assert layer_devices == {device}
    assert value == pytest.approx(measure(Network(), normal(ROWS, 2)))


def test_the_loss_of_one_batch(device):
    def loss(where):
        data = normal(ROWS, 2, device=where)
        noise = normal(ROWS, 2, device=where, seed=1)
        return ft.flow_loss(Network().to(where), data, noise, times=even_times, coupling="ot")

    assert loss(device).device == device
    torch.testing.assert_close(loss(device).cpu(), loss(CPU))


def test_an_adapter_on_a_wrapped_diffusion_model_trains_and_loads_on_its_device(device, tmp_path):
    def adapted():
        net = Network().to(device)
        net.labels.requires_grad_(False)
        return net

    teacher = ft.wrap(adapted(), schedule="vp", prediction="v", guidance=2, uncond={"label": 3})
    request = {"kwargs": {"label": torch.tensor([1])}, "out": tmp_path}
    student = ft.distill(teacher, sample_steps=2, **request, **REQUEST, **SHORT)
    assert devices_of(student) == {device}
    torch.testing.assert_close(weights_of(ft.load(tmp_path, adapted())), weights_of(student))


def test_a_flow_map_with_a_vector_condition_trains_and_samples_on_its_device(device):
    teacher = ft.MLP(2, width=4, depth=1, condition_dim=3).to(device)
    conditions = {"condition": normal(ROWS, 3)}
    student = ft.distill(teacher, sample_steps="any", conditions=conditions, **REQUEST, **SHORT)
    assert devices_of(student) == {device}

    noise = normal(ROWS, 2, device=device)
    assert fs.solve(ft.wrap(student), noise, steps=2, kwargs=conditions).x.device == device


def test_a_critic_follows_its_student_to_the_device_and_resumes_there(device, tmp_path):
    def stop(step, loss):
        if step == 2:
            raise KeyboardInterrupt

    images = normal(ROWS, 1, 2, 2)
    options = {"pairs": ft.Pairs(images, images), "real": images, "checkpoint_every": 1, **SHORT}
    teacher = ft.MLP(4, width=4, depth=1).to(device)
    with pytest.raises(KeyboardInterrupt):
        ft.distill(teacher, out=tmp_path, callback=stop, **options)
    resumed = ft.distill(teacher, out=tmp_path, **options)
    torch.testing.assert_close(weights_of(resumed), weights_of(ft.distill(teacher, **options)))
