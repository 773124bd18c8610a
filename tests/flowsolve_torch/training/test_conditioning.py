"""Couplings, dropped conditions, masks, and batches that are dicts."""

from itertools import permutations

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import flowsolve as fs
import flowsolve_torch as ft
from tests.flowsolve_torch.training.toys import Watcher, points, same_weights, small_mlp

LABELS = torch.arange(12)
ROWS = LABELS[:, None].expand(12, 2).float()


def test_optimal_transport_is_the_cheapest_pairing_within_each_condition():
    data, noise, labels, watcher = points(10), points(10, seed=1), LABELS[:10] % 2, Watcher()
    conditions = {"label": labels, "same": torch.ones(10, 3)}
    ft.flow_loss(watcher, data, noise, coupling="ot", conditions=conditions, loss=watcher.loss)
    torch.testing.assert_close(watcher["data"], data)
    for label in (0, 1):
        ends, starts = data[labels == label], noise[labels == label]
        orders = map(list, permutations(range(5)))
        best = min(orders, key=lambda order: torch.dist(starts[order], ends))
        torch.testing.assert_close(watcher["noise"][labels == label], starts[best])


def test_optimal_transport_straightens_a_flow():
    data, measured = points(1000).sign() + 0.1 * points(1000, seed=1), {}
    for coupling in ("independent", "ot"):
        ft.train(net := small_mlp(width=32), data, steps=150, batch_size=64, coupling=coupling)
        measured[coupling] = ft.straightness(net, points(300, seed=2), steps=20).value
    assert measured["ot"] < measured["independent"] / 5


@pytest.mark.parametrize(
    "data",
    [
        TensorDataset(-ROWS, ROWS, LABELS),
        [{"noise": -row, "x": row, "label": int(row[0])} for row in ROWS],
        {"noise": -ROWS, "data": ROWS, "label": LABELS},
    ],
)
def test_a_datasets_own_pairs_stay_together(data):
    watcher = Watcher()
    ft.train(watcher, data, coupling="given", steps=3, batch_size=5, loss=watcher.loss)
    torch.testing.assert_close(watcher["data"], ROWS[watcher["label"]], atol=1e-5, rtol=0)
    torch.testing.assert_close(watcher["noise"], -watcher["data"], atol=1e-5, rtol=0)
    with pytest.raises(ValueError, match="same as source="):
        ft.make_pairs(watcher, shape=(2,))


class Reads(Watcher):
    def forward(self, x, t, text=None, speed=None):
        self.seen.setdefault("calls", []).append((text, speed))
        return self.gain * x


def test_uncond_replaces_all_of_a_samples_conditions_in_the_given_fraction():
    conditions = {"text": {"ids": 1 + ROWS.long(), "scale": 1 + ROWS}, "speed": LABELS}
    uncond = {"text": {"ids": 0, "scale": torch.tensor([-1.0, -2.0])}}
    ft.train(net := Reads(), ROWS, conditions=conditions, uncond=uncond, uncond_share=0.25, steps=9)
    ids, scale = (
        torch.cat([text[name] for text, _ in net.seen["calls"]]) for name in uncond["text"]
    )
    speed, is_null = torch.cat([speed for _, speed in net.seen["calls"]]), ids[:, 0] == 0
    assert is_null.float().mean() == pytest.approx(0.25, abs=0.03)
    assert (scale[is_null] == torch.tensor([-1, -2])).all()
    assert torch.equal(scale[~is_null], 1 + ROWS[speed[~is_null]])
    assert len(speed[is_null].unique()) == 12


@pytest.mark.parametrize("null", [None, torch.zeros(1, 5)])
def test_a_null_condition_that_cannot_be_stacked_replaces_whole_batches(null):
    options = {"uncond": {"text": null}, "uncond_share": 0.3, "batch_size": 4, "steps": 100}
    ft.train(net := Reads(), ROWS, conditions={"text": ROWS}, **options)
    dropped = [text is None or text.shape == (4, 5) for text, _ in net.seen["calls"]]
    assert 18 < sum(dropped) < 42


class Texts(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = small_mlp(2, width=32)

    def forward(self, x, t, text):
        return self.net(torch.cat([x, text], dim=1), t)[:, :1]


def test_a_network_remembers_its_uncond_for_guidance_and_for_its_student(tmp_path):
    text, noise = points(2000, 1).sign(), points(500, 1, seed=1)
    options = {
        "conditions": {"text": text},
        "uncond": {"text": torch.zeros(1)},
        "uncond_share": 0.3,
    }
    ft.train(Texts(), text + 0.2 * points(2000, 1, seed=2), steps=400, out=tmp_path, **options)
    net = ft.load(tmp_path, Texts())
    student = ft.distill(net, shape=(1,), conditions={"text": text}, pairs=2000, steps=300)
    for model, steps in [(net, 20), (student, None)]:
        given, free = (
            fs.solve(
                ft.wrap(model, guidance=w), noise, steps=steps, kwargs={"text": 0 * noise + 1}
            ).x
            for w in (1, 0)
        )
        assert (given > 0).float().mean() > 0.98
        assert (free > 0).float().mean() == pytest.approx(0.5, abs=0.12)


def test_uncond_takes_the_place_of_an_mlps_own_dropout():
    net, seen = small_mlp(classes=12, label_dropout=0.5), []
    net.labels.register_forward_hook(lambda _, labels, __: seen.append(labels[0]))
    ft.train(net, ROWS, conditions={"label": LABELS}, uncond={"label": 12}, steps=9)
    assert (torch.cat(seen) == 12).float().mean() == pytest.approx(0.1, abs=0.03)


SEQUENCES, REAL = points(12, 6).reshape(12, 3, 2), torch.arange(3) <= LABELS[:, None] % 3


@pytest.mark.parametrize("loss", ["mse", nn.L1Loss()])
@pytest.mark.parametrize("mask", [REAL, REAL[..., None].long()])
def test_the_loss_is_the_mean_over_real_entries(loss, mask):
    padded = SEQUENCES.where(REAL[..., None], torch.nan)
    value = ft.flow_loss(lambda x, t: 0 * x + 1, padded, 0 * SEQUENCES, mask=mask, loss=loss)
    errors = (SEQUENCES[REAL] - 1).abs()
    assert value == pytest.approx((errors**2 if loss == "mse" else errors).mean())


def test_what_fills_the_padding_changes_no_weight():
    first, second = small_mlp(6), small_mlp(6)
    ft.train(first, SEQUENCES, mask=REAL, steps=3)
    items = {"action": SEQUENCES.where(REAL[..., None], -9999), "is_real": REAL}
    ft.train(second, items, mask="is_real", steps=3)
    assert same_weights(first, second)
    assert not same_weights(first, small_mlp(6))


class Attends(Watcher):
    def forward(self, x, t, mask=None):
        self.note(mask=mask)  # as a teacher too
        return self.gain * x


def test_a_network_that_names_the_mask_gets_it_in_every_stage():
    options = {"mask": REAL, "steps": 2, "batch_size": 12}
    ft.train(net := Attends(), SEQUENCES, **options)
    assert net["mask"].sum(dim=0).tolist() == [24, 16, 8]
    net.seen.clear()
    ft.reflow(net, shape=(3, 2), pairs=12, solver="euler", solver_steps=1, **options)
    assert net["mask"].sum(dim=0).tolist() == [36, 24, 12]


class Arrow:
    """As a Hugging Face dataset: no torch Dataset, with plain lists in its rows."""

    def __len__(self):
        return 12

    def __getitem__(self, row):
        text = {"ids": [row, row, 0], "more": {"scale": [[2.0 * row]]}}
        return {"pixels": ROWS[row].tolist(), "text": text}


class Describes(Watcher):
    def forward(self, x, t, text):
        return super().forward(x, t, ids=text["ids"], scale=text["more"]["scale"])


TEXT = {"ids": LABELS[:, None].expand(12, 3), "more": {"scale": 2.0 * LABELS[:, None, None]}}


@pytest.mark.parametrize(
    "inputs",
    [
        {"data": Arrow()},
        {"data": {"image": ROWS.numpy(), "text": TEXT}, "key": "image"},
        {
            "data": DataLoader(
                [
                    {
                        "x": ROWS[i],
                        "text": {
                            "ids": TEXT["ids"][i],
                            "more": {"scale": TEXT["more"]["scale"][i]},
                        },
                    }
                    for i in range(12)
                ],
                4,
            )
        },
    ],
)
def test_a_dicts_other_entries_are_conditions(inputs, tmp_path):
    watcher = Describes()
    ft.train(watcher, steps=3, loss=watcher.loss, out=tmp_path, **inputs)
    rows = watcher["ids"][:, 0]
    assert watcher["ids"].shape[1:] == (3,)
    assert torch.equal(watcher["scale"], 2.0 * rows[:, None, None])
    torch.testing.assert_close(watcher["data"], ROWS[rows], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"image": ROWS, "depth": ROWS}, {}, "key='image'"),
        ({"image": ROWS}, {"key": "pixels"}, "no 'pixels'"),
        ({"x": ROWS, "labels": LABELS}, {}, "'labels', which the network does not take"),
        (DataLoader([{"x": [0.0, 1.0]}] * 4, 2), {}, "with_format"),
        (ROWS, {"uncond": {"label": 0}}, "uncond names 'label'"),
        (ROWS, {"uncond": 3}, "must name"),
        (ROWS, {"mask": torch.ones(12, 3)}, "first axes"),
        (ROWS, {"mask": LABELS}, "1 or True"),
        (ROWS, {"mask": torch.arange(2) > LABELS[:, None] % 2}, "mark the padding"),
        ([{"x": [0.0]}, {"x": [0.0, 1.0]}], {}, "pad sequences"),
        ({"train": Arrow(), "test": Arrow()}, {}, r"pass one, as in data\['train'\]"),
        (ROWS, {"mask": "pad"}, "mask names 'pad'"),
        (ROWS, {"coupling": "given"}, "needs a dataset of"),
        (ROWS, {"coupling": "sinkhorn"}, "unknown coupling"),
        (ft.Pairs(ROWS, ROWS), {"coupling": "ot"}, "own starting points"),
        (ROWS, {"mask": ROWS > 3, "validation": ROWS}, "its own mask"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ft.train(small_mlp(), data, steps=1, **options)
