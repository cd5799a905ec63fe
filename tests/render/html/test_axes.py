from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.render.charts import value_ticks
from opsagent.render.time_axis import time_ticks
from opsagent.util.units import DAY, HOUR, Span, Unit

ZONES = ["UTC", "Europe/Berlin", "Asia/Kathmandu", "Australia/Lord_Howe", "America/Santiago"]


@pytest.mark.parametrize(
    ("top", "unit", "labels"),
    [
        (1.8, Unit.SECONDS, ["0.5 s", "1 s", "1.5 s", "2 s"]),
        (0.3, Unit.SECONDS, ["100 ms", "200 ms", "300 ms"]),
        (1, Unit.RATIO, ["25%", "50%", "75%", "100%"]),
        (1.5 * 2**30, Unit.BYTES, ["0.5 GiB", "1 GiB", "1.5 GiB"]),
        (2, Unit.COUNT, ["1", "2"]),
        (12_000, Unit.PER_MINUTE, ["5k/min", "10k/min", "15k/min"]),
    ],
)
def test_values_are_round_and_in_one_unit(top, unit, labels):
    assert [label for _, label in value_ticks([top], unit)] == ["0", *labels]


@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=4), st.sampled_from(Unit))
def test_any_values_lie_on_an_axis_of_a_few_distinct_labels(values, unit):
    ticks = value_ticks(values, unit)

    low, high = ticks[0][0], ticks[-1][0]
    slack = (high - low) * 1e-5
    assert 2 <= len({label for _, label in ticks}) == len(ticks) <= 6
    assert low - slack <= min(values) <= max(values) <= high + slack


@pytest.mark.parametrize(
    ("start", "seconds", "labels"),
    [
        ("2026-03-10T22:50", 1.5 * HOUR, ["23:00", "23:30", "11 Mar"]),
        ("2026-03-29T00:40", 3 * HOUR, ["01:00", "03:00", "04:00"]),
        ("2026-10-25T00:40", 4 * HOUR, ["01:00", "02:00", "02:00", "03:00"]),
        ("2026-03-27T12:00", 4 * DAY, ["28 Mar", "29 Mar", "30 Mar", "31 Mar"]),
        ("2026-03-10T10:00:10", 60, ["10:00:15", "10:00:30", "10:00:45", "10:01:00"]),
    ],
)
def test_times_follow_the_zones_clock(start, seconds, labels):
    zone = ZoneInfo("Europe/Berlin")
    instant = datetime.fromisoformat(start).replace(tzinfo=zone).timestamp()

    assert [label for _, label in time_ticks(Span(instant, instant + seconds), zone)] == labels


@given(st.floats(1.7e9, 1.8e9), st.floats(10, 400 * DAY), st.sampled_from(ZONES))
def test_any_span_gets_a_few_times(start, seconds, zone):
    instants = [at for at, _ in time_ticks(Span(start, start + seconds), ZoneInfo(zone))]

    assert 1 <= len(instants) <= 6
    assert instants == sorted(instants)
