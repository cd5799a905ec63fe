from contextlib import suppress
from datetime import datetime
from urllib.parse import quote
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.errors import UsageError
from opsagent.timeparse.parse import TimeFlags, asked_time, read_now, read_time, without_times
from opsagent.util.units import DAY, Span

UTC = ZoneInfo("UTC")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

PIECES = """
    at since from to between and until - ~ ago last past for than now yesterday today
    tonight night morning noon midnight monday sat Dec Feb 29 24th 0 2 10 24 99 2200
    02:30 9:05 23:59:60 3pm 12am 2h 0m 1.5 half an hour days UTC UTC+14 EST IST +02:00
    Asia/Tokyo 2024-03-31 0000-00-00 9999-12-31 2024-10-27T02:30 1735074000
    9999999999999999999 quarter o'clock fine checkout broke deployed recovered after before later
    the but , still not nigth huors from=now-1d/d to=now 正常 发布 后 的 作天
    昨晚 今天 凌晨 下午 十 两 半 点 分 到 前 以来 最近 小时
    周三 12月 24日 北京时间 ２２ ：
""".split()  # noqa: SIM905
words = st.lists(st.sampled_from(PIECES), min_size=1, max_size=7)
texts = st.one_of(words.map(" ".join), words.map("".join), st.text(max_size=30))
zones = st.sampled_from(
    ["UTC", "Europe/Berlin", "America/New_York", "America/Santiago", "Australia/Lord_Howe"]
).map(ZoneInfo)
instants = st.integers(1_000_000_000, 2_500_000_000)


def check(question, flags, now, zone):
    with suppress(UsageError):
        if asked := asked_time(question, flags, now, zone):
            assert asked.window.start < asked.window.end <= now
            assert asked.focus is None or asked.window.start <= asked.focus <= asked.window.end


@seeded
@given(texts, instants, zones)
def test_a_question_gives_a_past_window_or_a_usage_error(question, now, zone):
    check(question, TimeFlags(), now, zone)
    assert len(without_times(question)) == len(question)


@seeded
@given(texts, texts, instants, zones)
def test_flags_give_a_past_window_or_a_usage_error(first, second, now, zone):
    for flags in ({"at": first}, {"since": first}, {"end": first}, {"start": first, "end": second}):
        check("", TimeFlags(**flags), now, zone)
    with suppress(UsageError):
        read_now(first, zone)


@seeded
@given(instants, zones, zones)
def test_a_formatted_instant_is_read_back(instant, written_in, zone):
    iso = datetime.fromtimestamp(instant, written_in).isoformat()
    for text in (iso, iso.replace("T", " "), str(instant), f"{instant}000"):
        assert read_now(text, zone) == instant
        assert asked_time(f"slow at {text}?", TimeFlags(), instant + 60, zone).focus == instant


@seeded
@given(instants, zones)
def test_a_wall_time_of_the_last_hours_is_in_its_window(instant, zone):
    question = f"at {datetime.fromtimestamp(instant, zone):%H:%M:%S}"
    window = asked_time(question, TimeFlags(), instant + 7200, zone).window
    assert window.start < instant < window.end


@pytest.mark.parametrize(
    "piece",
    [
        "9",
        "1:",
        "a.",
        " ",
        "at ",
        "1h",
        "at 3pm ",
        "十",
        "1点",
        "2-",
        "ok at 9, ",
        "from=",
        "nigth ",
    ],
)
def test_very_long_text(piece):
    text = piece * 2000
    for question in (text, f"last {text} hours ago"):
        check(question, TimeFlags(), 1735121940, ZoneInfo("UTC"))
        check("", TimeFlags(since=question), 1735121940, ZoneInfo("UTC"))


@seeded
@given(instants, st.integers(1, 10**6), zones, st.sampled_from(["ms", "iso"]), st.booleans())
def test_a_linked_range_is_read_back(start, seconds, zone, form, swapped):
    def written(instant):
        iso = datetime.fromtimestamp(instant, zone).isoformat()
        return quote(iso) if form == "iso" else f"{instant}000"

    ends = [f"from={written(start)}", "var-x=1", f"to={written(start + seconds)}"]
    link = "https://grafana.example.com/d/a/b?" + "&".join(ends[:: -1 if swapped else 1])
    asked = asked_time(f"why {link} ?", TimeFlags(), start + 10**7, zone)
    assert asked.window == Span(start, start + seconds)


@seeded
@given(
    st.lists(
        st.from_regex(r"now([+-]\d{0,7}[smhdwMy]|/[smhdwMy]){0,3}", fullmatch=True), min_size=2
    ),
    instants,
    zones,
)
def test_any_date_math_gives_a_past_window_or_a_usage_error(ends, now, zone):
    check(f"from={ends[0]}&to={ends[1]}", TimeFlags(), now, zone)


@seeded
@given(
    st.permutations(
        [
            ("it was fine at 09:00", "09:00 all good", "9点还正常"),
            ("we deployed at 09:30", "release went out 09:30", "9点半发布"),
            ("it broke at 10:05", "at 10:05 errors everywhere", "10点05分挂了"),
        ]
    ),
    st.integers(0, 2),
    st.sampled_from([", ", ". ", " but ", " and ", "; "]),
)
def test_the_time_of_the_trouble_is_found_in_any_order(clauses, wording, joint):
    question = joint.join(clause[wording] for clause in clauses)
    assert asked_time(question, TimeFlags(), 16 * 3600 + DAY * 20000, UTC).focus % DAY == 36300


@seeded
@given(st.sampled_from(["yesterday", "last night", "this morning", "2 hours ago"]), st.data())
def test_a_swapped_dropped_or_doubled_letter_never_gives_the_default_silently(time, data):
    at = data.draw(st.sampled_from([at for at, char in enumerate(time[:-1]) if char.isalpha()][1:]))
    head, letter, tail = time[:at], time[at], time[at + 1 :]
    slips = [head + tail[0] + letter + tail[1:], head + letter * 2 + tail]
    slips += [head + tail] if head[-1] != " " else []
    with suppress(UsageError):
        question = f"slow {data.draw(st.sampled_from(slips))}"
        assert any(read_time(question, TimeFlags(), 1735121940, UTC))
