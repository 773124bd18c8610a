"""`train`, and what `reflow` and `distill` share with it."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
)

import flowsolve as fs
import flowsolve_torch as ft
from tests.flowsolve_torch.training.toys import (
    Interrupt,
    Noisy,
    Watcher,
    interrupt_at,
    points,
    same_weights,
    shift_by_label,
    small_mlp,
)
from tests.support import gaussian

LABELS = torch.arange(12)
ROWS = LABELS[:, None].expand(12, 2).float()
LABELLED = TensorDataset(ROWS, LABELS)
TINY = {"shape": (2,), "pairs": 40, "steps": 6, "batch_size": 16, "solver_steps": 2}


class Stream(IterableDataset):
    def __iter__(self):
        return ((ROWS[i], {"label": i}) for i in torch.randperm(12))


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.randn(2) + np.random.rand() + random.random()


@pytest.mark.parametrize(
    ("data", "conditions"),
    [
        (ROWS, {"label": LABELS}),
        (np.asfortranarray(ROWS.numpy().astype(">i2")), {"label": LABELS.tolist()}),
        (ROWS, {"label": range(12)}),
        (LABELLED, None),
        (DataLoader(LABELLED, 8, shuffle=True), None),
        (Stream(), None),
    ],
    ids=["tensor", "array", "sequence", "dataset", "loader", "stream"],
)
def test_an_epoch_shows_each_row_once_with_its_label_and_fresh_noise(data, conditions):
    watcher = Watcher()
    ft.train(watcher, data, conditions=conditions, steps=4, batch_size=8, loss=watcher.loss)
    labels = watcher["label"]
    torch.testing.assert_close(watcher["data"], ROWS[labels], atol=1e-5, rtol=0)
    first, second = labels[:12].tolist(), labels[12:24].tolist()
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert torch.pdist(watcher["noise"]).min() > 1e-3


def test_a_dataset_that_is_no_subclass_is_augmented_afresh():
    class Items:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return ROWS[index] + torch.randn(2)

    watcher = Watcher()
    ft.train(watcher, Items(), steps=3, batch_size=4, loss=watcher.loss)
    assert torch.pdist(watcher["data"]).min() > 1e-3


def test_a_loaders_own_sampler_is_obeyed():
    watcher = Watcher()
    ft.train(watcher, DataLoader(LABELLED, 2, sampler=SubsetRandomSampler([3, 5, 7])), steps=4)
    assert sorted(watcher["label"].tolist()) == [3, 3, 5, 5, 7, 7]


def test_given_pairs_stay_together():
    watcher = Watcher()
    ft.train(watcher, ft.Pairs(-ROWS, ROWS), steps=3, batch_size=5, loss=watcher.loss)
    torch.testing.assert_close(watcher["noise"], -watcher["data"])


@pytest.mark.parametrize("stage", [ft.reflow, ft.distill])
@pytest.mark.parametrize("stored", [False, True])
def test_labels_stay_with_their_pairs(stage, stored, tmp_path):
    watcher = Watcher()
    options = {"pairs": 5000, "steps": 30, "batch_size": 300, "loss": watcher.loss}
    stage(
        shift_by_label,
        student=watcher,
        conditions={"label": LABELS},
        out=tmp_path if stored else None,
        **TINY | options,
    )
    moved = watcher["data"] - watcher["noise"]
    torch.testing.assert_close(moved, ROWS[watcher["label"]], atol=1e-4, rtol=0)
    assert len(watcher["label"][:300].unique()) == 12


def test_distillation_pins_time_to_the_grid():
    watcher = Watcher()
    ft.distill(gaussian.velocity, student=watcher, sample_steps=4, loss=watcher.loss, **TINY)
    assert watcher["t"].unique().tolist() == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize("stage", [ft.reflow, ft.distill])
@pytest.mark.parametrize("given_as", [lambda net: net, ft.wrap, fs.FlowODE])
def test_the_teacher_is_not_disturbed(stage, given_as):
    teacher = Noisy()
    teacher.layers[0].eval()
    before = copy.deepcopy(teacher)
    student = stage(given_as(teacher), **TINY)
    assert same_weights(teacher, before)
    assert [m.training for m in teacher.modules()] == [m.training for m in before.modules()]
    assert not same_weights(student, teacher)
    assert not student.training


def test_a_student_carries_its_plan_until_it_is_trained_again():
    student, noise = ft.distill(Noisy().requires_grad_(False), **TINY), points(5)
    assert torch.equal(fs.solve(ft.wrap(student), noise).x, noise + student(noise, torch.zeros(5)))
    with pytest.raises(ValueError, match="takes 1 steps"):
        fs.solve(student, noise, steps=4)
    again = ft.reflow(student, **TINY | {"solver_steps": None})
    assert fs.solve(ft.wrap(again), noise, steps=4).calls == 4


def test_each_round_learns_from_the_round_before(tmp_path):
    ft.reflow(Noisy(), rounds=2, out=tmp_path, **TINY)
    first = ft.load(tmp_path / "round-1", Noisy())
    pairs = ft.Pairs.open(tmp_path / "round-2" / "pairs")
    torch.testing.assert_close(pairs.data, fs.solve(ft.wrap(first), pairs.noise, steps=2).x)


def train_on(data):
    def run(**options):
        net = Noisy()
        torch.manual_seed(random.getrandbits(32))  # the global state must not matter
        state = torch.get_rng_state()
        ft.train(net, data(), steps=12, batch_size=4, **options)
        assert torch.equal(torch.get_rng_state(), state)
        return net

    return run


def teach_by(stage, **fixed):
    def run(**options):
        teacher, state = Noisy(), torch.get_rng_state()
        student = stage(teacher, **TINY | fixed | options)
        assert torch.equal(torch.get_rng_state(), state)
        return student

    return run


def own_generator():
    generator = torch.Generator().manual_seed(3)
    return DataLoader(Augmented(points(10)), 4, shuffle=True, generator=generator, num_workers=1)


RUNS = {
    "tensor": train_on(lambda: points(10)),
    "dataset": train_on(lambda: Augmented(points(10))),
    "numpy source": teach_by(ft.reflow, rounds=2, source=lambda n: np.random.rand(n, 2)),
    "workers": train_on(own_generator),
    "reflow": teach_by(ft.reflow, rounds=2),
    "distill": teach_by(ft.distill, pairs=4200, steps=12, batch_size=700),
}


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_the_seed_alone_decides_and_an_interrupted_run_resumes(run, tmp_path):
    whole, steps = run(seed=1), []
    assert not same_weights(run(seed=2), whole)
    options = {"seed": 1, "out": tmp_path, "checkpoint_every": 2, "resume": True}
    with pytest.raises(Interrupt):
        run(callback=interrupt_at(11), **options)
    assert same_weights(run(callback=lambda step, loss: steps.append(step), **options), whole)
    assert len(steps) == 2
    assert same_weights(run(callback=interrupt_at(1), **options), whole)


def test_the_global_generators_of_numpy_and_python_go_on_undisturbed():
    np.random.seed(5)
    random.seed(5)
    train(Augmented(points(10)), batch_size=4, times=np.random.rand, loss=torch.dist)
    assert np.random.rand() == np.random.RandomState(5).rand()
    assert random.random() == random.Random(5).random()


def test_the_result_is_the_moving_average():
    watcher, gains = Watcher(), []
    options = {"steps": 40, "callback": lambda *_: gains.append(watcher.gain.item())}
    ft.train(watcher, points(10), ema=0.5, **options)
    expected = np.average(gains, weights=0.5 ** np.arange(40)[::-1])
    assert watcher.gain.item() == pytest.approx(expected, rel=1e-5)
    assert watcher.gain.item() != pytest.approx(gains[-1], rel=1e-4)


@pytest.mark.parametrize("spoil", [lambda v: v * torch.nan, lambda v: (0 * v).sqrt()])
def test_a_non_finite_step_leaves_the_last_good_checkpoint(spoil, tmp_path):
    def run(net, bad_call, out):
        calls = iter(range(1, 99))

        def loss(velocity, target):
            error = (velocity - target).square()
            return spoil(error) if next(calls) == bad_call else error

        ft.train(net, points(10), steps=9, loss=loss, out=out, checkpoint_every=2, resume=True)
        return net

    net = small_mlp()
    with pytest.raises(FloatingPointError, match=r"not finite at step 6.*learning_rate"):
        run(net, 6, tmp_path)
    assert all(weight.isfinite().all() for weight in net.parameters())
    assert (tmp_path / "checkpoint.safetensors").exists()
    assert same_weights(run(small_mlp(), None, tmp_path), run(small_mlp(), None, None))


def train(data=ROWS, net=None, **options):
    ft.train(net or small_mlp(), data, **{"steps": 2} | options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: train(ROWS * torch.nan), FloatingPointError, "data holds NaN"),
        (lambda: train(ROWS[:0]), ValueError, "one row a sample"),
        (lambda: train("data.npy"), TypeError, "real numbers"),
        (lambda: train(conditions={"label": [1]}), ValueError, "lengths"),
        (lambda: train(conditions=LABELS), TypeError, "must name"),
        (lambda: train(LABELLED, conditions={}), ValueError, "goes with a tensor"),
        (lambda: train(TensorDataset(ROWS, ROWS, ROWS)), TypeError, "items must be"),
        (lambda: train(DataLoader(ROWS, 99, drop_last=True)), ValueError, "no batch"),
        (lambda: train(DataLoader(ROWS, 4), batch_size=8), ValueError, "own batch size"),
        (
            lambda: train(DataLoader(ROWS, sampler=DistributedSampler(ROWS, 2, 0))),
            ValueError,
            "drop the DistributedSampler",
        ),
        (lambda: train(net=small_mlp().bfloat16()), ValueError, "net.float"),
        (lambda: train(times="ushaped"), ValueError, "u-shaped"),
        (lambda: train(times=lambda n: torch.randint(1000, (n,))), ValueError, "from 0 .noise"),
        (lambda: train((ROWS, LABELS)), ValueError, "differ in shape.*conditions="),
        (lambda: ft.reflow(Noisy(), invert=TensorDataset(ROWS)), TypeError, "be a TensorDataset"),
        (lambda: ft.make_pairs(Noisy(), steps=3), TypeError, "solver_steps"),
        (lambda: train(lr=1), TypeError, "learning_rate"),
        (lambda: train(callback=[print]), TypeError, "one function"),
        (lambda: train(resume="last.ckpt"), TypeError, "True or False.*out="),
        (lambda: train(ema=1), ValueError, "ema"),
        (lambda: train(source=points(5, 3)), ValueError, "noise of that shape"),
        (lambda: ft.Pairs(ROWS, ROWS[:, :1]), ValueError, "one shape"),
        (lambda: ft.reflow(Noisy()), ValueError, "shape="),
        (lambda: ft.reflow(Noisy(), shape=2), TypeError, r"shape=\(64,\)"),
        (lambda: ft.reflow(Noisy(), pairs=ft.Pairs(ROWS, ROWS), rounds=2), ValueError, "one round"),
        (lambda: ft.reflow(gaussian.velocity, **TINY), ValueError, "student="),
        (lambda: ft.reflow(ft.wrap(Noisy(), prediction="noise"), **TINY), ValueError, "student="),
        (lambda: ft.reflow(ft.wrap(gaussian.velocity), **TINY), ValueError, "student="),
        (lambda: ft.distill(Noisy(), times="uniform", **TINY), TypeError, "pins t"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


PIXELS = torch.arange(256, dtype=torch.uint8).reshape(-1, 2)


@pytest.mark.parametrize(
    "data", [PIXELS, PIXELS.float(), TensorDataset(PIXELS), points(9) + 1000, 1e-4 * points(9)]
)
def test_unscaled_data_raises_before_any_step(data):
    with pytest.raises(ValueError, match="not scaled"):
        train(data, net := small_mlp())
    assert same_weights(net, small_mlp())
    train(data, net, check_scale=False)
    assert not same_weights(net, small_mlp())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: ft.make_pairs(Noisy(), shape=(2,), pairs=10**12), "1,000,000,000"),
        (lambda _: ft.make_pairs(Noisy(), shape=(10**6,), pairs=10**9), "GB of memory"),
        (lambda out: ft.reflow(Noisy(), shape=(10**9,), pairs=10**9, out=out), "GB of disk"),
        (lambda _: ft.reflow(Noisy(), rounds=10**12, **TINY), "rounds"),
        (lambda _: ft.distill(Noisy(), sample_steps=10**12, **TINY), "sample_steps"),
        (lambda _: train(batch_size=10**12), "batch_size"),
    ],
)
def test_a_request_past_all_use_raises_at_once(call, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        call(tmp_path / "out")
    assert not (tmp_path / "out").exists()


class Nested(Watcher):
    def forward(self, x, t, text):
        assert isinstance(text["parts"], tuple | list)
        assert text.get("mask") is None
        return super().forward(x, t, label=text["parts"][0], twice=text["parts"][1])


NESTED = {"text": {"parts": (LABELS, 2 * ROWS), "mask": None}}
ITEMS = [(ROWS[i], {"text": {"parts": (LABELS[i], 2 * ROWS[i])}}) for i in range(12)]


def shift_by_text(x, t, text):
    return shift_by_label(x, t, text["parts"][0])


@pytest.mark.parametrize(
    "inputs",
    [
        {"data": ROWS, "conditions": NESTED},
        {"data": ft.Pairs(ROWS, ROWS, NESTED)},
        {"data": DataLoader(ITEMS, 2)},
    ],
)
def test_nested_conditions_stay_with_their_samples(inputs, tmp_path):
    watcher = Nested()
    ft.train(watcher, steps=3, loss=watcher.loss, out=tmp_path, **inputs)
    torch.testing.assert_close(watcher["data"], ROWS[watcher["label"]], atol=1e-5, rtol=0)
    assert torch.equal(watcher["twice"], 2 * ROWS[watcher["label"]])


def test_nested_conditions_come_back_from_stored_pairs(tmp_path):
    ft.make_pairs(shift_by_text, shape=(2,), pairs=30, conditions=NESTED, out=tmp_path)
    pairs = ft.Pairs.open(tmp_path)
    labels, twice = pairs.conditions["text"]["parts"]
    torch.testing.assert_close(pairs.data - pairs.noise, twice / 2, atol=1e-4, rtol=0)
    measured = ft.straightness(shift_by_text, pairs.noise, conditions=pairs.conditions)
    assert measured.transport_cost == pytest.approx(2 * (labels.numpy() ** 2).mean(), rel=1e-4)
