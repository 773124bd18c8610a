"""A folder serves only the run that made it, whole, and one run at a time."""

import copy
import runpy
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset

import flowsolve_torch as ft
from flowsolve_torch.training import starts
from tests.flowsolve_torch.training.toys import (
    Interrupt,
    interrupt_at,
    points,
    same_weights,
    small_mlp,
)

VERSION_1 = Path(__file__).with_name("version_1")
ROWS = points(1000)
EDITED = torch.cat([ROWS[:997], ROWS[997:998] + 1, ROWS[998:]])


class Net(nn.Module):
    """Built with no seed, down to a random buffer."""

    def __init__(self, activation=torch.tanh, dropout=0.0):
        super().__init__()
        self.register_buffer("features", torch.randn(2, 8))
        self.layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        self.run = lambda x: self.layers(functional.dropout(activation(x), dropout, self.training))

    def forward(self, x, t):
        return self.run(x @ self.features)


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Jittered(TensorDataset):
    generator = torch.Generator()

    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(2, generator=self.generator)


def power_loss(power):
    return lambda velocity, target: (velocity - target).abs() ** power


def labelled(**options):
    return {"net": small_mlp(classes=2, **options), "conditions": {"label": [0, 1] * 500}}


def sampled(rows):
    return {"data": DataLoader(ROWS, 4, sampler=SubsetRandomSampler(rows))}


CHANGES = {
    "source": ({"source": ROWS}, {"source": EDITED}),
    "source dataset": ({"source": TensorDataset(ROWS)}, {"source": TensorDataset(EDITED)}),
    "source function": tuple(
        {"source": lambda n, rows=rows: rows[torch.randint(1000, (n,))]} for rows in (ROWS, EDITED)
    ),
    "data set": ({"data": TensorDataset(ROWS)}, {"data": TensorDataset(EDITED)}),
    "data augmented": ({"data": Jittered(ROWS)}, {"data": Jittered(EDITED)}),
    "data stream": ({"data": Stream(ROWS)}, {"data": Stream(EDITED)}),
    "data sampler": (sampled(range(9)), sampled(range(1, 10))),
    "network activation": ({"net": Net()}, {"net": Net(torch.relu)}),
    "network dropout": ({"net": Net()}, {"net": Net(dropout=0.2)}),
    "network label dropout": (labelled(), labelled(label_dropout=0.101)),
    "loss closure": ({"loss": power_loss(2)}, {"loss": power_loss(1)}),
    "loss module": ({"loss": nn.HuberLoss()}, {"loss": nn.HuberLoss(delta=0.5)}),
    "loss partial": tuple({"loss": partial(functional.huber_loss, delta=d)} for d in (1, 2)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_call_is_refused_and_the_same_one_is_not(name, tmp_path, capsys):
    options = {"net": small_mlp(), "data": ROWS, "steps": 4, "out": tmp_path}
    first, second = CHANGES[name]
    ft.train(**options | first)
    with pytest.raises(ValueError, match=f"differs in its {name.split()[0]}"):
        ft.train(**options | second)
    ft.train(**options | first)
    assert "loaded the finished run" in capsys.readouterr().err


def test_a_changed_source_or_student_of_a_teacher_is_refused(tmp_path):
    options = {"student": small_mlp(), "source": ROWS, "pairs": 9, "steps": 1, "out": tmp_path}
    ft.distill(lambda x, t: x, **options)
    with pytest.raises(ValueError, match="differs in its source"):
        ft.distill(lambda x, t: x, **options | {"source": EDITED})
    (student := small_mlp()).norm.eps = 1.0
    with pytest.raises(ValueError, match="differs in its network"):
        ft.distill(lambda x, t: x, **options | {"student": student})


def test_a_network_built_afresh_with_no_seed_resumes(tmp_path):
    options, steps = {"steps": 4, "checkpoint_every": 2, "out": tmp_path}, []
    with pytest.raises(Interrupt):
        ft.train(Net(dropout=0.2), ROWS, callback=interrupt_at(3), **options)
    ft.train(Net(dropout=0.2), ROWS, callback=lambda step, _: steps.append(step), **options)
    assert steps == [3, 4]


def pretrained(seed):
    torch.manual_seed(seed)
    ft.train(net := ft.MLP(2, 32, 1), ROWS, steps=60, batch_size=16, seed=seed)
    return net


def test_other_pretrained_weights_are_refused(tmp_path):
    start = pretrained(0)
    ft.train(copy.deepcopy(start), ROWS, steps=1, out=tmp_path)
    ft.train(tuned := copy.deepcopy(start), ROWS, steps=2, learning_rate=1e-4)
    for other in (tuned, pretrained(1), ft.MLP(2, 32, 1)):
        with pytest.raises(ValueError, match="differs in its starting weights"):
            ft.train(other, ROWS, steps=1, out=tmp_path)
    assert ft.train(start, ROWS, steps=2, out=tmp_path).steps == 2


def test_a_student_of_ready_pairs_is_refused_another_start(tmp_path):
    options = {"pairs": ft.Pairs(ROWS, ROWS), "steps": 1, "out": tmp_path}
    ft.distill(ft.MLP(2, 4, 1), **options)
    with pytest.raises(ValueError, match="differs in its starting weights"):
        ft.distill(ft.MLP(2, 4, 1), **options)


def test_the_weights_that_a_run_left_go_on_with_it(tmp_path):
    net, first, second = small_mlp(), tmp_path / "first", tmp_path / "second"
    with pytest.raises(Interrupt):
        ft.train(net, ROWS, steps=4, checkpoint_every=2, out=first, callback=interrupt_at(3))
    for _ in range(2):  # a notebook's cell
        ft.train(net, ROWS, steps=4, out=first)
        ft.train(net, -ROWS, steps=2, out=second)
    starts._folders.clear()  # as in a new process
    assert ft.train(ft.load(first), ROWS, steps=5, out=first).steps == 5


def test_a_stream_that_can_be_read_once_loses_no_row_to_its_fingerprint(tmp_path):
    ft.train(stored := small_mlp(), Stream(iter(ROWS)), steps=4, out=tmp_path)
    ft.train(plain := small_mlp(), Stream(iter(ROWS)), steps=4)
    assert same_weights(stored, plain)


def zero_tail(path):
    path.write_bytes(path.read_bytes()[:-16] + bytes(16))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-16])


@pytest.mark.parametrize("damage", [zero_tail, cut_short])
def test_a_damaged_model_or_checkpoint_is_refused(damage, tmp_path):
    options = {"steps": 4, "checkpoint_every": 2, "out": tmp_path}
    with pytest.raises(Interrupt):
        ft.train(small_mlp(), ROWS, callback=interrupt_at(3), **options)
    damage(tmp_path / "checkpoint.safetensors")
    with pytest.raises(ValueError, match=r"damaged.*delete it"):
        ft.train(small_mlp(), ROWS, **options)
    (tmp_path / "checkpoint.safetensors").unlink()
    ft.train(small_mlp(), ROWS, **options)
    damage(tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="damaged"):
        ft.load(tmp_path)


@pytest.mark.parametrize("damage", [zero_tail, cut_short])
def test_a_damaged_shard_is_made_again(damage, tmp_path):
    make = partial(ft.make_pairs, lambda x, t: x, shape=(2,), pairs=9, out=tmp_path)
    noise = make().noise
    damage(tmp_path / "shard-000000.safetensors")
    with pytest.raises(ValueError, match="damaged"):
        _ = ft.Pairs.open(tmp_path).data
    assert torch.equal(make().noise, noise)


def test_a_second_run_in_a_folder_is_refused_and_harms_nothing(tmp_path):
    def second_run(*_):
        with pytest.raises(FileExistsError, match="another run is working"):
            ft.train(small_mlp(), ROWS, steps=2, out=tmp_path)
        assert (tmp_path / "run.json").exists()

    ft.train(net := small_mlp(), ROWS, steps=2, out=tmp_path, callback=second_run)
    assert same_weights(ft.load(tmp_path), net)


@pytest.mark.parametrize("name", ["dataset", "reflowing", "distilling"])
def test_unfinished_runs_of_version_1_resume(name, tmp_path):
    shutil.copytree(VERSION_1 / name, tmp_path / name)
    call, steps = runpy.run_path(str(VERSION_1 / "calls.py"))[name], []
    call(out=tmp_path / name, callback=lambda step, _: steps.append(step))
    assert steps[:2] == [3, 4]
    assert isinstance(ft.load(tmp_path / name), ft.MLP)


def test_a_model_of_version_1_is_known_to_have_a_source():
    with pytest.raises(ValueError, match="source="):
        ft.make_pairs(ft.load(VERSION_1 / "sourced"), shape=(1,))
