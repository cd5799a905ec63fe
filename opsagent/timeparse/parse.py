"""Reads the time that the user means, from flags or from a question in English or Chinese."""

import re
import time
from collections.abc import Collection
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from opsagent.errors import UsageError
from opsagent.timeparse.english import parse_epoch
from opsagent.timeparse.grammar import (
    AskedTime,
    PhraseKind,
    PhraseMeaning,
    Point,
    WallClock,
    ending_at,
    parse,
    window_of,
)
from opsagent.timeparse.links import Link, describe_range, find_links, linked_range, without_links
from opsagent.timeparse.question import QUESTION_FIX, Reading, read_question
from opsagent.timeparse.scanner import find_phrases
from opsagent.timeparse.spelling import read_phrases
from opsagent.timeparse.tokens import (
    CHINESE_DURATION,
    ENGLISH_DURATION,
    BadTimeError,
    Clock,
    Epoch,
    Folded,
    Half,
    as_usage_error,
    chinese_seconds,
    english_seconds,
    quote,
)
from opsagent.util.units import DAY, HOUR, Span, rfc3339

_OTHER_TIME = "The time in the question was not looked at, as another window was given."
_TIME_FIX = (
    'Give a past time such as 22:00, "yesterday 22:00", 2024-12-24T22:00:00+01:00 or epoch seconds.'
)
_SINCE_FIX = "Give --since a duration such as 10m, 2h, 1h30m or 1d, or a past time such as 22:00."
_RANGE_FIX = "Give a --start that is past and an --end after it, with dates if they are days apart."
_NOW_FIX = "Give --now a date and time such as 2024-12-25T11:19:00+01:00, or epoch seconds."
_EPOCH = r"(?:\d{9,10}|\d{12,13}|\d{16}|\d{19})(?:\.\d{1,9})?"

_PREVIOUS_PERIOD = re.compile(
    r"\bthe (?:(day|night|week) before\b(?! \w)|previous (day|night|week)\b)|前一(天|晚|夜|周)",
    re.I,
)
_ROUGHLY = re.compile(r"around|roughly|左右|前后", re.IGNORECASE)
_NEARBY_SECONDS = 6 * HOUR  # 01:00 is still the evening that was talked about
_MAX_DAY_SECONDS = DAY + HOUR


@dataclass(frozen=True)
class TimeFlags:
    at: str | None = None
    since: str | None = None
    start: str | None = None
    end: str | None = None


def read_now(text: str | None, zone: ZoneInfo) -> float:
    """Return the instant that --now names, or the current time. It may be in the future."""
    if text is None:
        return time.time()
    with as_usage_error(f"--now {quote(text)}", _NOW_FIX):
        point = _parse_point(text)
        span = WallClock(time.time(), zone).latest(point)
        if span.seconds and not point.is_period:
            both = f"{rfc3339(span.start, zone)} or {rfc3339(span.end, zone)}"
            raise BadTimeError(f"that time happens twice, so add its offset: {both}")
        return span.start


def read_time(
    question: str, flags: TimeFlags, now: float, zone: ZoneInfo, names: Collection[str] = ()
) -> Reading:
    """Read the time from the flags, or else from the question. `names` are not misspelt times."""
    clock = WallClock(now, zone)
    if flags != TimeFlags():
        given, asked = _time_from_flags(flags, clock, zone), None
        with suppress(UsageError):
            asked = read_time(question, TimeFlags(), now, zone, names).asked
        is_missed = given and asked and not given.window.overlaps(asked.window)
        return Reading(given, (_OTHER_TIME,) if is_missed else ())
    links = find_links(question)
    words = without_links(question, links)
    if not links:
        return read_question(words, clock, names)
    with as_usage_error(f"the range {describe_range(links)}", QUESTION_FIX):
        linked = _linked_time(links, clock, zone)
    try:
        asked, notes = read_question(words, clock, names)
    except UsageError:  # the link says exactly what "last week" does not
        return Reading(linked)
    if not asked:
        return Reading(linked)
    if not asked.window.overlaps(linked.window):
        unused = f"The range {describe_range(links)} was not used: the question names another time."
        return Reading(asked, (*notes, unused))
    # The question and the link overlap, so the more exact of the two is used.
    is_closer = asked.focus or asked.window.seconds < linked.window.seconds
    return Reading(asked, notes) if is_closer else Reading(linked)


def asked_time(question: str, flags: TimeFlags, now: float, zone: ZoneInfo) -> AskedTime | None:
    """Return the window from the flags, or else from the question, or None if neither has one."""
    return read_time(question, flags, now, zone).asked


def without_times(question: str, names: Collection[str] = ()) -> str:
    """Return the question with spaces in place of its time phrases and dashboard links."""
    links = find_links(question)
    folded, phrases, _ = read_phrases(without_links(question, links), names)
    characters = list(without_links(question, links, keep_names=True))
    # With no time to count from, "5 minutes after startup" is ordinary words.
    for phrase in phrases if not all(phrase.offset for phrase in phrases) else ():
        place = folded.origin(phrase.start, phrase.end)
        characters[place] = " " * (place.stop - place.start)
    return "".join(characters)


def misspelt_times(question: str) -> list[str]:
    """Return the words that would be read as misspelt times."""
    return [question[fix.start : fix.end] for fix in read_phrases(question)[2]]


def resolve_follow_up_time(question: str, earlier: Span, now: float, zone: ZoneInfo) -> str:
    """Rewrite a follow-up's time, such as "what about 23:00?" or "the night before", with dates.

    `earlier` is the previous question's window. Any other question is returned unchanged.
    """
    if match := _PREVIOUS_PERIOD.search(question):
        back = timedelta(7 if match[match.lastindex or 0].lower() in ("week", "周") else 1)
        start, end = (
            (datetime.fromtimestamp(instant, zone) - back).timestamp()
            for instant in (earlier.start, earlier.end)
        )
        return _splice(question, slice(*match.span()), _format_range(Span(start, end), zone))
    folded, clock = Folded(question), WallClock(now, zone)
    if len(phrases := find_phrases(folded)) != 1 or earlier.seconds > _MAX_DAY_SECONDS:
        return question
    try:
        meaning = parse(phrases[0].values)
        if (point := meaning.point).day is not None or not isinstance(point.clock, Clock):
            return question
        moment = _moment_near(point, earlier, clock, zone)
        if moment == clock.latest(point).start:
            return question
        asked = window_of(meaning._replace(point=Point(Epoch(moment))), clock)
    except BadTimeError:  # the error is reported when the question itself is parsed
        return question
    place = folded.origin(phrases[0].start, phrases[0].end)
    if asked.focus is None:
        return _splice(question, place, _format_range(asked.window, zone))
    lead = "around" if _ROUGHLY.search(question[place]) else "at"
    return _splice(question, place, f"{lead} {rfc3339(asked.focus, zone)}")


def _linked_time(links: list[Link], clock: WallClock, zone: ZoneInfo) -> AskedTime:
    span = linked_range(links, clock.now, zone)
    ends = Point(Epoch(span.start)), Point(Epoch(span.end))
    return window_of(PhraseMeaning(PhraseKind.RANGE, *ends), clock)


def _time_from_flags(flags: TimeFlags, clock: WallClock, zone: ZoneInfo) -> AskedTime | None:
    _check_flag_conflicts(flags)
    if flags.at is not None:
        with _flag_errors("--at", flags.at):
            if links := find_links(flags.at):
                return _linked_time(links, clock, zone)
            return window_of(_parse_flag(flags.at), clock)
    if flags.end is not None:
        return _window_with_end(flags, flags.end, clock)
    if flags.since is not None:
        with _flag_errors("--since", flags.since):
            return window_of(_parse_since(flags.since), clock)
    if flags.start is not None:
        with _flag_errors("--start", flags.start):
            return window_of(_parse_start(flags.start), clock)
    return None


def _check_flag_conflicts(flags: TimeFlags) -> None:
    for flag, other in (("at", "since"), ("at", "start"), ("at", "end"), ("since", "start")):
        if getattr(flags, flag) is not None and getattr(flags, other) is not None:
            raise UsageError(
                f"--{flag} and --{other} cannot be used together.",
                "Give --at alone, or one of --since and --start, with or without --end.",
            )


def _window_with_end(flags: TimeFlags, end: str, clock: WallClock) -> AskedTime:
    with _flag_errors("--end", end):
        last = _parse_point(end)
        if flags.since is None and flags.start is None:
            return ending_at(last, HOUR, clock)
    flag, text = ("--start", flags.start or "") if flags.since is None else ("--since", flags.since)
    with _flag_errors(flag, text):
        first = _parse_since(text) if flag == "--since" else _parse_start(text)
    with as_usage_error(f"{flag} {quote(text)} with --end {quote(end)}", _RANGE_FIX):
        if first.kind is PhraseKind.RECENT:
            return ending_at(last, first.seconds, clock)
        return window_of(PhraseMeaning(PhraseKind.RANGE, first.point, last), clock)


def _flag_errors(flag: str, text: str) -> AbstractContextManager[None]:
    return as_usage_error(f"{flag} {quote(text)}", _SINCE_FIX if flag == "--since" else _TIME_FIX)


def _parse_since(text: str) -> PhraseMeaning:
    words = Folded(text).text
    if words.startswith("-"):
        raise BadTimeError("a duration cannot be negative")
    if re.fullmatch(r"[\d.]+", words) and not re.fullmatch(_EPOCH, words):
        raise BadTimeError("the number has no unit")
    if re.fullmatch(ENGLISH_DURATION, words, re.ASCII):
        return PhraseMeaning(PhraseKind.RECENT, seconds=english_seconds(words))
    if re.fullmatch(r"\d+h\d+", words):
        raise BadTimeError("the last number has no unit")
    if not words.isascii() and re.fullmatch(CHINESE_DURATION, words, re.ASCII):
        return PhraseMeaning(PhraseKind.RECENT, seconds=chinese_seconds(words))
    meaning = _parse_flag(text)
    if meaning.kind is PhraseKind.RECENT:
        return meaning
    return PhraseMeaning(PhraseKind.SINCE, _only_point(meaning))


def _parse_start(text: str) -> PhraseMeaning:
    return PhraseMeaning(PhraseKind.SINCE, _parse_point(text))


def _parse_point(text: str) -> Point:
    return _only_point(_parse_flag(text))


def _only_point(meaning: PhraseMeaning) -> Point:
    if meaning.kind not in (PhraseKind.AT, PhraseKind.SINCE) or meaning.seconds:
        raise BadTimeError("it must be one time, not a range")
    return meaning.point


def _parse_flag(text: str) -> PhraseMeaning:
    words = Folded(text).text
    if re.fullmatch(_EPOCH, words, re.ASCII):
        return PhraseMeaning(PhraseKind.AT, Point(instant=parse_epoch(words)))
    if re.fullmatch(r"[-+]?\d+[smhdw]?|[-+].*", words) and not re.fullmatch(r"\d\d?", words):
        raise BadTimeError("it is not a time")
    # A flag's value must be a time, so read it as if it followed "at".
    folded = Folded(f"at {text}")
    phrases = find_phrases(folded)
    rest = folded.text[phrases[0].end :] if phrases else ""
    if len(phrases) != 1 or phrases[0].start > 0 or rest not in ("", ")"):
        raise BadTimeError("it is not a time, or not only a time")
    meaning = parse(phrases[0].values)
    if meaning.kind is PhraseKind.RANGE:
        return meaning
    return meaning._replace(point=_on_24_hour_clock(meaning.point))


def _on_24_hour_clock(point: Point) -> Point:
    """Read a flag's time on the 24-hour clock, so that `--at 9:30` never means 21:30."""
    clock = point.clock
    if isinstance(clock, Clock) and not point.part and clock.is_open:
        return replace(point, clock=clock._replace(half=Half.EXACT))
    return point


def _moment_near(point: Point, earlier: Span, clock: WallClock, zone: ZoneInfo) -> float:
    """Place a time of day inside the earlier window, or else near it, or else on the same day."""

    def latest(limit: float) -> float:
        return clock.latest(point, min(limit, clock.now)).start

    for reach in (0, _NEARBY_SECONDS):
        if (moment := latest(earlier.end + reach - 1)) >= earlier.start - reach:
            return moment
    day = datetime.fromtimestamp(earlier.start, zone)
    return latest(day.replace(hour=23, minute=59, second=59).timestamp())


def _format_range(window: Span, zone: ZoneInfo) -> str:
    return f"from {rfc3339(window.start, zone)} to {rfc3339(window.end, zone)}"


def _splice(question: str, place: slice, time: str) -> str:
    return f"{question[: place.start]} {time} {question[place.stop :]}"
