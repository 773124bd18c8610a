"""A student's samples with a label and without, against its teacher's closed form."""

import pytest
import torch
from torch import nn

import flowsolve as fs
import flowsolve_torch as ft
from tests.flowsolve_torch.training.toys import (
    Interrupt,
    interrupt_at,
    points,
    same_weights,
    shift_by_label,
    small_mlp,
)

CENTERS = torch.tensor([[-2.0, 0.0], [0.0, 0.0], [2.0, 0.0]])
NOISE, LABELS = points(3000, seed=1), {"label": [0, 1, 2]}
SHORT = {"pairs": 3000, "steps": 200, "solver_steps": 10}


@pytest.fixture(scope="module")
def teacher():
    net, labels = small_mlp(width=32, depth=2, classes=3), torch.arange(3000) % 3
    ft.train(net, CENTERS[labels] + 0.15 * points(3000), conditions={"label": labels}, steps=400)
    return net


def class_fractions(net, steps=None, **conditions):
    x = fs.solve(ft.wrap(net), NOISE, steps=steps, kwargs=conditions).x
    return (torch.cdist(x, CENTERS).argmin(dim=1).bincount(minlength=3) / len(x)).tolist()


@pytest.mark.parametrize(
    ("teach", "steps"),
    [
        (lambda net: ft.distill(net, shape=(2,), conditions=LABELS, **SHORT), None),
        (lambda net: ft.reflow(net, shape=(2,), conditions=LABELS, **SHORT), 10),
        (lambda net: ft.distill(net, shape=(2,), **SHORT), None),
        (
            lambda net: ft.distill(
                net, pairs=ft.make_pairs(net, shape=(2,), pairs=3000, conditions=LABELS), steps=200
            ),
            None,
        ),
    ],
    ids=["distill", "reflow", "no labels given", "ready pairs"],
)
def test_a_student_has_its_teachers_samples_with_and_without_a_label(teacher, teach, steps):
    student = teach(teacher)
    assert class_fractions(student, steps) == pytest.approx(class_fractions(teacher, 20), abs=0.03)
    assert class_fractions(student, steps, label=2)[2] > 0.99


class Shifts(nn.Module):
    """Shifts by -1 or 1, or by 5 without a label, and drops labels in training."""

    def __init__(self):
        super().__init__()
        self.shifts = nn.Embedding.from_pretrained(torch.tensor([[-1.0], [1.0], [5.0]]), False)

    def forward(self, x, t, label):
        if self.training:
            label = label.masked_fill(torch.rand(len(x)) < 0.7, 2)
        return self.shifts(label)


class Optional(Shifts):
    def forward(self, x, t, label=None):
        return super().forward(x, t, torch.full((len(x),), 2) if label is None else label)


@pytest.mark.parametrize("teacher", [ft.wrap(Shifts(), uncond={"label": 2}), Optional()])
def test_a_users_class_learns_its_unconditional_model_from_the_teachers(teacher):
    student = type(getattr(getattr(teacher, "model", None), "net", teacher))()
    nn.init.zeros_(student.shifts.weight)
    options = {"pairs": 40, "steps": 200, "batch_size": 8, "learning_rate": 0.3, "weight_decay": 0}
    student = ft.distill(
        teacher, student=student, shape=(1,), conditions={"label": [0, 1]}, loss="mse", **options
    )
    assert student.shifts.weight[:, 0].tolist() == pytest.approx([-1, 1, 5], abs=0.1)


def test_a_model_that_no_teacher_could_teach_raises(tmp_path):
    options = {"student": small_mlp(classes=3), "shape": (2,), "pairs": 9, "steps": 1}
    with pytest.raises(ValueError, match="would learn none"):
        ft.distill(lambda x, t: x, **options)
    ft.distill(shift_by_label, conditions=LABELS, out=tmp_path, **options)
    flow = ft.wrap(ft.load(tmp_path))
    assert fs.solve(flow, NOISE, kwargs={"label": 1}).calls == 1
    with pytest.raises(ValueError, match="needs a label"):
        fs.solve(flow, NOISE)


def test_a_teachers_conditions_cannot_be_left_out_unnoticed():
    with pytest.raises(ValueError, match=r"\['label'\].*conditions="):
        ft.distill(ft.wrap(Optional(), uncond={"label": 2}), shape=(1,))


def test_an_mlp_whose_null_label_is_one_of_its_classes_passes_that_on(tmp_path):
    net, options = small_mlp(classes=3), {"conditions": {"label": [0, 1]}, "steps": 1}
    ft.train(net, points(2), uncond={"label": 2}, **options)
    student = ft.distill(net, shape=(2,), pairs=8, solver_steps=1, out=tmp_path, **options)
    assert ft.Pairs.open(tmp_path / "round-1" / "branch").conditions["label"].tolist() == [2, 2]
    assert ft.wrap(student).model.guidance.uncond == {"label": 2}


def test_a_run_with_extra_pairs_resumes_to_the_same_weights(teacher, tmp_path):
    options = {"shape": (2,), "conditions": LABELS, "pairs": 50, "steps": 12, "batch_size": 8}
    options |= {"solver_steps": 1, "checkpoint_every": 7}
    with pytest.raises(Interrupt):
        ft.distill(teacher, out=tmp_path, callback=interrupt_at(8), **options)
    assert same_weights(
        ft.distill(teacher, out=tmp_path, **options), ft.distill(teacher, **options)
    )


def test_a_teacher_knows_the_shape_that_it_was_trained_on(tmp_path):
    images = points(6, 12).reshape(6, 1, 3, 4)
    ft.train(ft.UNet(1, 4), torch.utils.data.TensorDataset(images), steps=1, out=tmp_path)
    student = ft.reflow(ft.load(tmp_path), pairs=2, steps=1, solver_steps=2, batch_size=2)
    assert ft.make_pairs(student, pairs=2, solver_steps=2).data.shape == (2, 1, 3, 4)


def test_a_teacher_of_several_shapes_asks_for_one():
    batches = [torch.ones(2, 1, 4, 4), torch.ones(2, 1, 2, 2)]
    ft.train(net := ft.UNet(1, 4), torch.utils.data.DataLoader(batches, batch_size=None), steps=2)
    with pytest.raises(ValueError, match="shape="):
        ft.reflow(net)


def test_a_vector_condition_is_learned_and_passed_on_to_a_student():
    observed = points(1000)
    net = small_mlp(width=32, condition_dim=2)
    data = {"x": 0.5 * observed + 0.1 * points(1000, seed=1), "condition": observed}
    ft.train(net, data, steps=200, learning_rate=0.02)
    student = ft.distill(
        net, conditions={"condition": observed}, pairs=1000, steps=150, learning_rate=0.02
    )

    for model, steps in ((net, 10), (student, 1)):
        kwargs = {"condition": torch.tensor([1.0, -1.0])}
        samples = fs.solve(ft.wrap(model), points(500), steps=steps, kwargs=kwargs).x
        assert samples.mean(0).tolist() == pytest.approx([0.5, -0.5], abs=0.08)
        assert samples.std(0).max() < 0.2
    with pytest.raises(ValueError, match="needs a condition of 2 values"):
        net(points(3), 0.5)
    with pytest.raises(ValueError, match="must hold 2 values"):
        net(points(4), 0.5, condition=torch.ones(2, 4))


def test_a_student_with_labels_and_a_vector_keeps_the_vector_in_its_unconditional_pairs():
    conditions = {"label": [0, 1], "condition": points(2, 3)}
    teacher = small_mlp(classes=2, condition_dim=3)
    student = ft.distill(teacher, conditions=conditions, pairs=8, steps=5)
    assert fs.solve(ft.wrap(student), points(2), kwargs={"condition": points(2, 3)}).calls == 1


def test_a_clipped_student_reaches_saturated_values_exactly():
    noise = points(1000)
    pairs = ft.Pairs(noise, (2 * noise).clamp(-1, 1))
    student = ft.distill(small_mlp(), pairs=pairs, clip=(-1, 1), steps=150, learning_rate=0.03)
    samples = fs.solve(ft.wrap(student), noise).x
    assert (samples - pairs.data).abs().mean() < 0.03
    assert (samples[noise.abs() > 1].abs() - 1).abs().max() < 1e-6
    with pytest.raises(ValueError, match="student of one step"):
        ft.distill(small_mlp(), pairs=pairs, clip=(-1, 1), sample_steps=2)
