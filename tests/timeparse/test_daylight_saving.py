from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from opsagent.errors import UsageError
from opsagent.timeparse.parse import TimeFlags, asked_time, read_now
from opsagent.util.units import Span

BERLIN, NEW_YORK = ZoneInfo("Europe/Berlin"), ZoneInfo("America/New_York")
BERLIN_SPRING = (BERLIN, "03-31 12:00+02")
BERLIN_AUTUMN = (BERLIN, "10-27 12:00+01")
NEW_YORK_SPRING = (NEW_YORK, "03-10 12:00-04")
NEW_YORK_AUTUMN = (NEW_YORK, "11-03 12:00-05")


def at(time):
    return datetime.fromisoformat(f"2024-{time}").timestamp()


def ask(question, where):
    zone, now = where
    return asked_time(question, TimeFlags(), at(now), zone)


@pytest.mark.parametrize(
    ("where", "question", "start", "end"),
    [
        (BERLIN_SPRING, "past 12 hours", "03-30 23:00+01", "03-31 12:00+02"),
        (BERLIN_SPRING, "last night", "03-30 18:00+01", "03-31 06:00+02"),
        (BERLIN_SPRING, "at 03:05", "03-31 01:50+01", "03-31 03:35+02"),
        (BERLIN_SPRING, "from 1am to 4am", "03-31 01:00+01", "03-31 04:00+02"),
        ((BERLIN, "03-31 01:00+01"), "at 02:30", "03-30 02:15+01", "03-30 03:00+01"),
        ((BERLIN, "04-01 00:30+02"), "yesterday", "03-31 00:00+01", "04-01 00:00+02"),
        ((BERLIN, "04-01 12:00+02"), "at 02:30", "04-01 02:15+02", "04-01 03:00+02"),
        (BERLIN_AUTUMN, "past 1d", "10-26 13:00+02", "10-27 12:00+01"),
        (BERLIN_AUTUMN, "at 02:30", "10-27 02:15+02", "10-27 03:00+01"),
        (BERLIN_AUTUMN, "at 02:30 CEST", "10-27 02:15+02", "10-27 02:00+01"),
        (BERLIN_AUTUMN, "02:10-02:20", "10-27 02:10+02", "10-27 02:20+01"),
        ((BERLIN, "10-27 02:20+01"), "at 02:30", "10-27 02:15+02", "10-27 02:00+01"),
        ((BERLIN, "10-28 09:00+01"), "yesterday", "10-27 00:00+02", "10-28 00:00+01"),
        (NEW_YORK_SPRING, "since 11pm", "03-09 23:00-05", "03-10 12:00-04"),
        (NEW_YORK_SPRING, "24 hours ago", "03-09 10:45-05", "03-09 11:30-05"),
        (NEW_YORK_SPRING, "this time yesterday", "03-09 11:45-05", "03-09 12:30-05"),
        (NEW_YORK_AUTUMN, "at 1:30am", "11-03 01:15-04", "11-03 02:00-05"),
        (NEW_YORK_AUTUMN, "at 1:30am EST", "11-03 01:15-05", "11-03 02:00-05"),
        (NEW_YORK_AUTUMN, "today", "11-03 00:00-04", "11-03 12:00-05"),
    ],
)
def test_windows_across_a_change(where, question, start, end):
    assert ask(question, where).window == Span(at(start), at(end))


@pytest.mark.parametrize("where", [BERLIN_SPRING, NEW_YORK_SPRING])
@pytest.mark.parametrize("question", ["at 02:30", "last night at 2:30am", "01:00 to 02:30"])
def test_a_skipped_wall_time_is_refused(where, question):
    with pytest.raises(UsageError, match="skipped 02:30"):
        ask(question, where)


def test_a_day_whose_midnight_is_skipped_starts_at_the_change():
    window = ask("yesterday", (ZoneInfo("America/Santiago"), "09-09 12:00-03")).window
    assert window == Span(at("09-08 01:00-03"), at("09-09 00:00-03"))


@pytest.mark.parametrize(
    ("zone", "text"), [(BERLIN, "2024-10-27 02:30"), (NEW_YORK, "2024-11-03T01:30")]
)
def test_a_now_that_happens_twice_needs_an_offset(zone, text):
    with pytest.raises(UsageError, match="add its offset"):
        read_now(text, zone)
