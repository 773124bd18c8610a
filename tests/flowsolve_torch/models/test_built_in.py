import subprocess
import sys

import pytest
import torch

import flowsolve_torch as ft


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
