from types import SimpleNamespace

import pytest

from hf_ladder.utils import progress
from hf_ladder.utils.progress import Meter, Step


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def planned():
    return Meter([Step("Writing", 10), *(Step("Pruning", 100, rung) for rung in range(3))])


def test_a_slow_start_says_nothing_of_the_other_phases(clock):
    meter = planned()
    assert meter.seconds_left == 310
    meter.begin("Writing")
    clock.now += 50
    meter.advance(0.5)
    assert meter.seconds_left == pytest.approx(350, abs=10)


@pytest.mark.parametrize("pace", [0.5, 3])
def test_a_phase_goes_on_at_the_pace_that_it_has_kept(pace, clock):
    meter = planned()
    meter.begin("Pruning", 0)
    clock.now += 100 * pace
    meter.begin("Pruning", 1)
    assert meter.seconds_left == pytest.approx(200 * pace, rel=0.1)


def test_steps_that_a_resumed_run_skips_are_done_and_set_no_pace(clock):
    meter = planned()
    meter.begin("Pruning", 2)
    assert (meter.done, meter.seconds_left) == (pytest.approx(210 / 310), 100)


def test_a_step_that_outlasts_its_plan_is_not_over(clock):
    meter = planned()
    meter.begin("Pruning", 2)
    clock.now += 10_000
    assert meter.done < 1
    assert meter.seconds_left > 100
