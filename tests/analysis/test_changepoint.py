import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.changepoint import find_shift
from opsagent.domain.signals import Series, Signal
from opsagent.util.units import Span, Unit


def shift_in(values, opens=60, signal=Signal.LATENCY, unit=Unit.SECONDS, smear=1):
    """A sample a minute; the window opens at sample `opens`."""
    times = 60.0 * np.arange(len(values))
    series = Series("a", signal, "m", unit, times, np.array(values, dtype=float), "q", smear=smear)
    return find_shift(series, Span(60.0 * opens, 60.0 * len(values)))


def test_a_step_gives_its_levels_onset_and_end():
    shift = shift_in([0.2] * 70 + [1.8] * 10 + [0.2] * 10)

    assert (shift.abnormal, shift.before, shift.during) == (True, 0.2, 1.8)
    assert (shift.span.start, shift.ended) == (70 * 60, 80 * 60)


def test_a_lull_like_the_earlier_ones_is_no_recovery():
    flapping = [0.2] * 70 + ([1.8] * 4 + [0.2] * 3) * 4

    assert shift_in(flapping).abnormal
    assert shift_in(flapping).ended is None
    assert shift_in([*flapping, 0.2, 0.2]).ended == 95 * 60


def test_an_onset_inside_the_baseline_is_found():
    shift = shift_in([0.2] * 35 + [1.8] * 55)

    assert (shift.before, shift.span.start, shift.ended) == (0.2, 35 * 60, None)


def test_without_a_baseline_the_samples_before_the_onset_are_used():
    assert shift_in([0.2] * 6 + [1.8] * 14, opens=0).span.start == 6 * 60


@pytest.mark.parametrize(
    "values",
    [
        [0.2] * 70 + [30] + [0.2] * 19,
        [0.0001] * 70 + [0.001] * 20,
        [0.2] * 40 + [1.8] * 10 + [0.2] * 40,
        [1.8] * 70 + [0.2] * 20,
        [0.1, 0.9, 0.3] * 25 + [0.9] * 15,
    ],
    ids=["one spike", "tiny", "over before the window", "improvement", "within its usual range"],
)
def test_these_series_are_normal(values):
    assert not shift_in(values).abnormal


def test_a_spike_smeared_by_a_rate_window_is_still_one_spike():
    values = [0.2] * 70 + [3] * 3 + [0.2] * 17

    assert shift_in(values).abnormal
    assert not shift_in(values, smear=3).abnormal


def test_blips_in_the_baseline_excuse_a_blip_but_not_an_outage():
    baseline = ([0.2] * 8 + [2] * 2) * 6

    assert not shift_in(baseline + [0.2] * 9 + [2] * 2 + [0.2] * 9).abnormal
    assert shift_in(baseline + [0.2] * 9 + [2] * 11).abnormal


def test_traffic_can_be_abnormal_by_falling():
    shift = shift_in([50] * 70 + [2] * 20, signal=Signal.TRAFFIC, unit=Unit.PER_SECOND)

    assert (shift.abnormal, shift.during) == (True, 2)


def test_too_few_samples_give_no_answer():
    assert shift_in([0.2, 0.2, 9], opens=0) is None


def test_noise_alone_is_normal():
    noise = np.random.default_rng(1).lognormal(np.log(0.2), 0.3, (200, 90))

    assert not any(shift_in(values).abnormal for values in noise)


@given(st.lists(st.floats(-1e12, 1e12), max_size=40), st.integers(0, 40), st.sampled_from(Signal))
def test_any_series_gives_finite_figures_that_reach_the_window(values, opens, signal):
    if shift := shift_in(values, opens, signal):
        assert np.isfinite([shift.before, shift.during, shift.strength]).all()
        assert not shift.span or shift.span.end >= opens * 60
