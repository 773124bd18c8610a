import subprocess
import sys

import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.flowsolve_torch.training.toys import Interrupt, interrupt_at, same_weights


def random_mlp(*arguments, **options):
    torch.manual_seed(0)
    net = ft.MLP(*arguments, width=16, depth=1, **options).eval()
    torch.nn.init.normal_(net.head.weight)
    return net


@pytest.mark.parametrize("shape", [(5, 12), (5, 3, 2, 2), (0, 12)])
def test_every_form_of_time_gives_the_same_velocity(shape):
    net, x = random_mlp(12), torch.randn(shape)
    expected = net(x, torch.full(shape[:1], 0.25))
    assert expected.shape == shape
    assert torch.equal(net(x, 0.25), expected)
    assert torch.equal(net(x, torch.tensor(0.25, dtype=torch.float64)), expected)


def test_each_sample_has_its_own_time_and_label():
    net, x = random_mlp(2, classes=3), torch.ones(3, 2)
    t, label = torch.tensor([0.0, 1.0, 1.0]), torch.tensor([0, 0, 2], dtype=torch.uint8)
    together = net(x, t, label)
    alone = torch.cat([net(x[:1], float(t[i]), int(label[i])) for i in range(3)])
    torch.testing.assert_close(together, alone)
    assert len(together.unique(dim=0)) == 3


@pytest.mark.filterwarnings("ignore:this network has classes")
def test_labels_are_dropped_only_in_training():
    net, x = random_mlp(2, classes=3, label_dropout=0.3), torch.ones(2000, 2)

    def fraction_unconditional():
        return (net(x, 0.5, label=1) == net(x, 0.5)).all(dim=1).float().mean()

    assert fraction_unconditional() == 0
    net.train()
    assert fraction_unconditional() == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize(
    ("classes", "x", "label", "message"),
    [
        (0, torch.ones(4, 3), None, r"2 values each.*\(4, 3\)"),
        (0, torch.ones(4, 2), 1, "classes="),
        (3, torch.ones(4, 2), 7, "from 0 to 2"),
        (3, torch.ones(3, 2), torch.tensor([1, 2, 3]), "from 0 to 2, not 1 to 3"),
        (3, torch.ones(4, 2), torch.ones(4), "one integer a sample"),
    ],
)
def test_bad_input_is_named(classes, x, label, message):
    with pytest.raises(ValueError, match=message):
        random_mlp(2, classes=classes).train()(x, 0.5, label)


def test_the_unconditional_label_may_be_given_where_the_network_drops_none():
    net, x = random_mlp(2, classes=3, label_dropout=0), torch.ones(4, 2)
    assert torch.equal(net(x, 0.5), net.train()(x, 0.5, label=3))
    with pytest.raises(ValueError, match="from 0 to 2, or 3 for no class"):
        net.eval()(x, 0.5, label=4)


def test_forgotten_labels_raise():
    with pytest.raises(ValueError, match=r"without labels.*conditions="):
        ft.train(random_mlp(2, classes=3), torch.ones(4, 2), steps=1)
    with pytest.raises(ValueError, match=r"without labels.*conditions="):
        ft.train(torch.nn.DataParallel(random_mlp(2, classes=3)), torch.ones(4, 2), steps=1)
    with pytest.raises(ValueError, match=r"without labels.*conditions="):
        ft.flow_loss(random_mlp(2, classes=3).train(), torch.ones(4, 2))


def test_a_network_needs_neither_accelerate_nor_diffusers():
    code = (
        "import sys, flowsolve_torch as ft; ft.wrap(ft.MLP(2)); ft.load; ft.straightness;"
        "assert not {'accelerate', 'diffusers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def gaussian(mean, deviation, shape=(2,)):
    values = torch.randn(2000, *shape, generator=torch.Generator().manual_seed(1))
    return torch.tensor(mean) + torch.tensor(deviation) * values


def new_mlp(dim=2):
    torch.manual_seed(0)
    return ft.MLP(dim, width=32, depth=2)


def assert_samples_match(net, data, noise=None, **options):
    """Check each coordinate's mean and deviation, after ten steps unless the options differ."""
    noise = gaussian(0.0, 1.0, data.shape[1:]) if noise is None else noise
    samples = fs.solve(ft.wrap(net), noise, **{"steps": 10} | options).x
    deviation = data.std(dim=0)
    assert ((samples.mean(dim=0) - data.mean(dim=0)).abs() < 0.25 * deviation).all()
    torch.testing.assert_close(samples.std(dim=0), deviation, rtol=0.12, atol=0)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (gaussian(0.0, 8.0), {}),
        (gaussian(0.0, 14.0), {}),
        (gaussian(0.0, 1.6, (16,)), {}),
        (gaussian(12.0, 0.5), {}),
        (gaussian(2.0, 10.0), {"schedule": "vp-cosine", "prediction": "v"}),
        (gaussian(120.0, 60.0), {"check_scale": False}),
    ],
)
def test_an_mlp_reaches_data_of_any_scale(data, options):
    net = new_mlp(data.shape[1])
    ft.train(net, data, steps=150, **options)
    assert_samples_match(net, data)


@pytest.mark.parametrize(
    ("mean", "deviation"), [(0.0, 2.5), (0.0, 10.0), ([[[11.0]], [[-4.0]]], 1.0)]
)
def test_a_unet_reaches_data_of_any_scale(mean, deviation):
    torch.manual_seed(0)
    net = ft.UNet(2, width=4)
    data = gaussian(mean, deviation, (2, 2, 2))
    ft.train(net, data, steps=40, batch_size=128)
    assert_samples_match(net, data)


def test_each_coordinate_has_its_own_scale():
    data = gaussian([3.0, -9.0], [12.0, 0.6])
    net = new_mlp()
    ft.train(net, data, steps=150)
    assert_samples_match(net, data, steps=30)  # the solver has two scales to resolve


def test_wide_data_keeps_its_clusters():
    data = gaussian(0.0, 0.7) + 10 * (-1) ** torch.arange(2000)[:, None]
    net = new_mlp()
    ft.train(net, data, steps=400)
    samples = fs.solve(ft.wrap(net), gaussian(0.0, 1.0), steps=30).x
    assert ((samples.abs() - 10).abs() < 2.5).float().mean() > 0.95
    assert (samples > 0).float().mean() == pytest.approx(0.5, abs=0.1)


def test_paths_may_start_from_a_wide_source():
    source = gaussian(5.0, 9.0).flip(0)
    data = gaussian(0.0, 1.0)
    net = new_mlp()
    ft.train(net, data, source=source, steps=100)
    assert_samples_match(net, data, noise=source)


def test_padding_does_not_count_in_the_moments():
    data = gaussian(10.0, 2.0, (2, 1))
    is_real = torch.arange(2) <= torch.arange(2000)[:, None] % 2
    net = new_mlp()
    ft.train(net, data.where(is_real[..., None], torch.nan), mask=is_real, steps=1)
    assert net.moments[:2].flatten().tolist() == pytest.approx([10, 10, 2, 2], abs=0.5)


def test_a_trained_network_is_rescaled_only_for_data_that_it_misses():
    net = new_mlp()
    ft.train(net, gaussian(0.0, 0.9), steps=50)
    assert net.moments is None

    wide = gaussian(0.0, 10.0)
    ft.train(net, wide, steps=150)
    assert_samples_match(net, wide)
    moments = net.moments.clone()
    ft.train(net, wide, steps=2, seed=1)
    assert torch.equal(net.moments, moments)


def test_a_network_that_reached_its_data_without_moments_keeps_its_function():
    """Such networks come from flowsolve 0.2, or from a user's loop around `flow_loss`."""
    data = gaussian(2.0, 0.2)
    net = new_mlp()
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(150):
        optimizer.zero_grad()
        ft.flow_loss(net, data[:128]).backward()
        optimizer.step()
    ft.train(net, data, steps=1)
    assert net.moments is None


def test_students_reach_wide_data_too():
    data = gaussian(3.0, 10.0)
    teacher = new_mlp()
    ft.train(teacher, data, steps=100)
    pairs = ft.make_pairs(teacher, shape=(2,), pairs=1000)
    for student in (None, new_mlp()):
        distilled = ft.distill(teacher, pairs=pairs, student=student, steps=100)
        assert_samples_match(distilled, data, steps=None)


def test_the_moments_are_stored_resumed_and_loaded(tmp_path):
    data = gaussian(5.0, 10.0)
    options = {"steps": 4, "checkpoint_every": 2}
    whole = new_mlp()
    ft.train(whole, data, **options)

    with pytest.raises(Interrupt):
        ft.train(new_mlp(), data, out=tmp_path, callback=interrupt_at(3), **options)
    ft.train(new_mlp(), data, out=tmp_path, **options)
    copy = new_mlp()
    copy.load_state_dict(whole.state_dict())
    for net in (ft.load(tmp_path), copy):
        assert same_weights(net, whole)
        assert ft.wrap(net).shift == pytest.approx(10, rel=0.1)

    copy.load_state_dict(new_mlp().state_dict())
    assert copy.moments is copy.shift is None
