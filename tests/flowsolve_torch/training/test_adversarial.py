import pytest
import torch

import flowsolve as fs
import flowsolve_torch as ft
from tests.flowsolve_torch.training.toys import (
    Interrupt,
    interrupt_at,
    points,
    same_weights,
    small_mlp,
)

NOISE = points(64, 6).reshape(64, 1, 2, 3)
PAIRS = ft.Pairs(NOISE, torch.zeros_like(NOISE))
REAL = torch.full((9, 1, 2, 3), 0.5)


def refined(**options):
    return ft.distill(small_mlp(6), **{"pairs": PAIRS, "real": REAL, "batch_size": 16} | options)


def test_the_critic_pulls_a_student_from_its_pairs_towards_the_real_images():
    # With a squared error, the pairs alone would leave every sample at 0.
    student = refined(loss="mse", steps=120, learning_rate=0.005)
    assert 0.25 < fs.solve(ft.wrap(student), NOISE).x.mean() < 0.55


def test_a_run_resumes_bit_for_bit_with_its_critic_and_only_on_the_same_images(tmp_path):
    options = {"steps": 6, "checkpoint_every": 2, "validation": PAIRS, "clip": (-1, 1)}
    with pytest.raises(Interrupt):
        refined(out=tmp_path, callback=interrupt_at(3), **options)
    with pytest.raises(ValueError, match="differs in its real"):
        refined(out=tmp_path, real=-REAL, **options)
    assert same_weights(refined(out=tmp_path, **options), refined(**options))


def test_images_of_the_wrong_shape_are_refused_before_any_pairs_are_stored(tmp_path):
    options = {"pairs": 9, "shape": (1, 2, 3), "steps": 1, "out": tmp_path}
    with pytest.raises(ValueError, match="student's have"):
        refined(real=REAL.mT, **options)
    assert not list(tmp_path.iterdir())
    refined(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"real": points(9, 6)}, "must hold images"),
        ({"real": 255 * REAL}, "scaled like the samples"),
        ({"real": REAL.mT}, r"student's have \(1, 2, 3\)"),
        ({"sample_steps": 2}, "one step"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        refined(steps=1, **options)
