import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from opsagent.errors import UsageError
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, asked_time, read_now
from opsagent.util.units import Span

BERLIN = ZoneInfo("Europe/Berlin")


def at(wall):
    return datetime.fromisoformat(f"2024-12-{wall}+01:00").timestamp()


def ask(flags):
    # The question would be refused if it were read.
    return asked_time("a few days ago", TimeFlags(**flags), at("25 11:19"), BERLIN)


@pytest.mark.parametrize(
    "text",
    [
        "22:00",
        "22",
        " yesterday 22:00 ",
        "last night at 10",
        "2024-12-24T22:00",
        "2024-12-24 22:00:00",
        "2024-12-24T21:00:00.000000000Z",
        "2024-12-24T16:00-05:00",
        "1735074000",
        "1735074000.0",
        "1735074000000",
        "1735074000000000000",
        "now-13h19m",
        "昨晚22点",
    ],
)
def test_at(text):
    assert ask({"at": text}) == AskedTime(Span(at("24 21:45"), at("24 22:30")), at("24 22:00"))


def test_flags_use_the_24_hour_clock():
    assert asked_time("", TimeFlags(at="9:30"), at("25 23:00"), BERLIN).focus == at("25 09:30")


@pytest.mark.parametrize(
    ("flags", "start", "end"),
    [
        ({"since": "10m"}, "25 11:09", "25 11:19"),
        ({"since": "1h30m"}, "25 09:49", "25 11:19"),
        ({"since": "90s"}, "25 11:17:30", "25 11:19"),
        ({"since": "500s"}, "25 11:10:40", "25 11:19"),
        ({"since": "1d"}, "24 11:19", "25 11:19"),
        ({"since": "2 hours"}, "25 09:19", "25 11:19"),
        ({"since": "半小时"}, "25 10:49", "25 11:19"),
        ({"since": "3pm"}, "24 15:00", "25 11:19"),
        ({"since": "yesterday"}, "24 00:00", "25 11:19"),
        ({"since": "1735074000"}, "24 22:00", "25 11:19"),
        ({"since": "2h", "end": "10:00"}, "25 08:00", "25 10:00"),
        ({"since": "09:00", "end": "10:00"}, "25 09:00", "25 10:00"),
        ({"start": "09:00"}, "25 09:00", "25 11:19"),
        ({"end": "10:00"}, "25 09:00", "25 10:00"),
        ({"end": "now"}, "25 10:19", "25 11:19"),
        ({"start": "23:30", "end": "00:30"}, "24 23:30", "25 00:30"),
        ({"start": "11:00", "end": "12:00"}, "25 11:00", "25 11:19"),
        ({"start": "2h ago", "end": "now"}, "25 09:19", "25 11:19"),
        ({"start": "monday 14:00", "end": "15:00"}, "23 14:00", "23 15:00"),
        ({"start": "14:00", "end": "monday 15:00"}, "23 14:00", "23 15:00"),
        ({"start": "2024-12-23", "end": "2024-12-24"}, "23 00:00", "25 00:00"),
        ({"start": "2024-12-25T10:00", "end": "2030-01-01T00:00"}, "25 10:00", "25 11:19"),
        ({"at": "yesterday"}, "24 00:00", "25 00:00"),
    ],
)
def test_ranges(flags, start, end):
    assert ask(flags) == AskedTime(Span(at(start), at(end)), None)


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ({"at": "22:00", "since": "1h"}, "--at and --since"),
        ({"at": "22:00", "end": "23:00"}, "--at and --end"),
        ({"since": "1h", "start": "22:00"}, "--since and --start"),
        ({"start": "15:00", "end": "14:00"}, "not after the start"),
        ({"start": "10:00", "end": "09:00"}, "not after the start"),
        ({"start": "15:00", "end": "15:00"}, "not after the start"),
        ({"start": "2024-12-24T15:00", "end": "2024-12-23T16:00"}, "not after the start"),
        ({"start": "1h ago", "end": "2h ago"}, "not after the start"),
        ({"since": "0m"}, "at least one second"),
        ({"since": "-5m"}, "negative"),
        ({"since": "10"}, "no unit"),
        ({"since": "9999999d"}, "more than a year"),
        ({"since": "10 bananas"}, "not a time"),
        ({"since": "now"}, "no time has passed"),
        ({"at": ""}, "not a time"),
        ({"at": "10m"}, "not a time"),
        ({"at": "22:00 or thereabouts"}, "not only a time"),
        ({"at": "checkout 22:00"}, "not only a time"),
        ({"at": "25:99"}, "not a time of day"),
        ({"at": "2030-01-01T00:00Z"}, "future"),
        ({"start": "tomorrow"}, "future"),
        ({"end": "2030-01-01T00:00Z"}, "future"),
        ({"start": "2-3pm"}, "not a range"),
    ],
)
def test_refusals(flags, problem):
    with pytest.raises(UsageError, match=problem) as refusal:
        ask(flags)
    assert f"--{next(iter(flags))}" in refusal.value.problem
    assert refusal.value.fix


@pytest.mark.parametrize(
    ("text", "instant"),
    [
        ("2024-12-25 11:19", 1735121940),
        ("2024-12-25T10:19:00.5Z", 1735121940.5),
        ("1735121940000", 1735121940),
        ("2024-12-25", 1735081200),
        ("2100-01-01T00:00Z", 4102444800),
    ],
)
def test_now(text, instant):
    assert read_now(text, BERLIN) == instant


def test_now_is_the_clock_by_default(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1735121940.0)
    assert read_now(None, BERLIN) == 1735121940


@pytest.mark.parametrize("text", ["", "soon", "0001-01-01", "9999-12-31T23:59:59", "9" * 19])
def test_an_unreadable_now(text):
    with pytest.raises(UsageError, match="--now"):
        read_now(text, BERLIN)
