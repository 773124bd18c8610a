import numpy as np
import pytest

import flowsolve as fs
from tests.support.gaussian import SCHEDULES, flow, velocity


def nodes(ode=velocity, **arguments):
    return np.array(fs.make_plan(ode, **arguments).times)


@pytest.mark.parametrize("grid", [None, "uniform", "shifted", "logsnr", "karras"])
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("span", [(0, 1), (0.2, 0.7), (0.9995, 1), (0, 1e-3)])
def test_every_grid_covers_the_span_in_both_directions(grid, name, span):
    for steps in (1, 2, 20, 300):
        times = nodes(flow(SCHEDULES[name]), steps=steps, grid=grid, span=span)
        assert (len(times), times[0], times[-1]) == (steps + 1, *span)
        assert (np.diff(times) > 0).all()
    backward = nodes(flow(SCHEDULES[name]), steps=300, grid=grid, span=span[::-1])
    assert backward[::-1].tolist() == times.tolist()


def test_the_shift_is_applied_once():
    grid = fs.Shifted(3)
    for _ in range(3):
        np.testing.assert_allclose(1 - nodes(steps=4, grid=grid), [1, 0.9, 0.75, 0.5, 0])


def test_karras_follows_the_paper():
    times = nodes(flow(), steps=6, grid="karras")[1:-1]
    expected = np.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), 6)[1:] ** 7
    np.testing.assert_allclose((1 - times) / times, expected)


def test_logsnr_is_uniform_down_to_a_tables_first_index():
    schedule = SCHEDULES["table"]
    times = nodes(flow(schedule), steps=9, grid="logsnr")
    steps = np.diff([schedule.log_snr(t) for t in times[:-1]])
    np.testing.assert_allclose(steps, steps[0])
    assert times[-2] == pytest.approx(0.999)


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (lambda steps, span, schedule: np.linspace(*span, steps), "must give 4 times"),
        (lambda steps, span, schedule: np.linspace(0, 0.9, steps + 1), "to 1.0"),
        (lambda steps, span, schedule: [0, 0.6, 0.4, 1], "index 2"),
    ],
)
def test_a_broken_grid_raises(grid, message):
    with pytest.raises(ValueError, match=message):
        nodes(steps=3, grid=grid)
