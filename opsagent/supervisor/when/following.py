"""Reads a follow-up's time from the window before it: "what about 23:00?", "the night before"."""

import re
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from opsagent.supervisor.when.grammar import Point, parse
from opsagent.supervisor.when.phrases import find_phrases
from opsagent.supervisor.when.refusal import BadTimeError
from opsagent.supervisor.when.text import Folded
from opsagent.supervisor.when.tokens import Clock, Epoch
from opsagent.supervisor.when.wallclock import WallClock
from opsagent.supervisor.when.windows import window_of
from opsagent.util.units import DAY, HOUR, Span, rfc3339

_BEFORE = re.compile(
    r"\bthe (?:(day|night|week) before\b(?! \w)|previous (day|night|week)\b)|前一(天|晚|夜|周)",
    re.I,
)
_ROUGHLY = re.compile(r"around|roughly|左右|前后", re.IGNORECASE)
_NEARBY = 6 * HOUR  # 01:00 is still the evening that was talked about
_MAX_DAY_SECONDS = DAY + HOUR


def with_its_day(question: str, earlier: Span, now: float, zone: ZoneInfo) -> str:
    """The question, with dates in place of a time that leans on the earlier window."""
    if found := _BEFORE.search(question):
        back = timedelta(7 if found[found.lastindex or 0].lower() in ("week", "周") else 1)
        start, end = (
            (datetime.fromtimestamp(one, zone) - back).timestamp()
            for one in (earlier.start, earlier.end)
        )
        return _with(question, slice(*found.span()), _range(Span(start, end), zone))
    folded, clock = Folded(question), WallClock(now, zone)
    if len(phrases := find_phrases(folded)) != 1 or earlier.seconds > _MAX_DAY_SECONDS:
        return question
    try:
        meaning = parse(phrases[0].values)
        if (point := meaning.point).day is not None or not isinstance(point.clock, Clock):
            return question
        moment = _beside(point, earlier, clock, zone)
        if moment == clock.latest(point).start:
            return question
        asked = window_of(meaning._replace(point=Point(Epoch(moment))), clock)
    except BadTimeError:  # whoever reads the question next says what is wrong with it
        return question
    place = folded.origin(phrases[0].start, phrases[0].end)
    if asked.focus is None:
        return _with(question, place, _range(asked.window, zone))
    lead = "around" if _ROUGHLY.search(question[place]) else "at"
    return _with(question, place, f"{lead} {rfc3339(asked.focus, zone)}")


def _beside(point: Point, earlier: Span, clock: WallClock, zone: ZoneInfo) -> float:
    """Inside the window, or else close to it, or else on its day."""

    def latest(limit: float) -> float:
        return clock.latest(point, min(limit, clock.now)).start

    for reach in (0, _NEARBY):
        if (moment := latest(earlier.end + reach - 1)) >= earlier.start - reach:
            return moment
    day = datetime.fromtimestamp(earlier.start, zone)
    return latest(day.replace(hour=23, minute=59, second=59).timestamp())


def _range(window: Span, zone: ZoneInfo) -> str:
    return f"from {rfc3339(window.start, zone)} to {rfc3339(window.end, zone)}"


def _with(question: str, place: slice, time: str) -> str:
    return f"{question[: place.start]} {time} {question[place.stop :]}"
