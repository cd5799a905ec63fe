"""Reads the time that the user means, from flags or from a question in English or Chinese."""

import re
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

from opsagent.errors import UsageError
from opsagent.timeparse.english import parse_epoch
from opsagent.timeparse.grammar import (
    SEVERAL_TIMES,
    AskedTime,
    PhraseKind,
    PhraseMeaning,
    Point,
    WallClock,
    ending_at,
    parse,
    window_of,
    with_whole_days,
)
from opsagent.timeparse.scanner import Phrase, find_phrases
from opsagent.timeparse.tokens import (
    CHINESE_DURATION,
    ENGLISH_DURATION,
    BadTimeError,
    Clock,
    Connective,
    Epoch,
    Folded,
    Half,
    Keyword,
    Lasting,
    Value,
    Zone,
    as_usage_error,
    chinese_seconds,
    english_seconds,
    quote,
)
from opsagent.util.units import DAY, HOUR, MINUTE, Span, rfc3339

_TIME_FIX = (
    'Give a past time such as 22:00, "yesterday 22:00", 2024-12-24T22:00:00+01:00 or epoch seconds.'
)
_SINCE_FIX = "Give --since a duration such as 10m, 2h, 1h30m or 1d, or a past time such as 22:00."
_RANGE_FIX = "Give a --start that is past and an --end after it, with dates if they are days apart."
_NOW_FIX = "Give --now a date and time such as 2024-12-25T11:19:00+01:00, or epoch seconds."
_EPOCH = r"(?:\d{9,10}|\d{12,13}|\d{16}|\d{19})(?:\.\d{1,9})?"

_QUESTION_FIX = (
    "Reword it, or give the time with --at, --since or --start/--end, "
    'as in --at "yesterday 22:00" or --since 2h.'
)
_MAX_TIME_PHRASES = 3
# "Slow for 2 hours" reaches to now; "hangs for 30s" and "the job ran for 2 hours" do not.
_MIN_TROUBLE_SECONDS = 5 * MINUTE
_NOT_ONGOING = r"\b(?:was|were|did|ran|runs?|waits?|hangs?|takes?|took|cached?|valid|lasted)\b"
_HEALTHY = r"\b(?:fine|ok|okay|healthy|normal|good|worked|working)\b|正常|还好|没问题|好好的"
_HEALTHY_UNTIL = rf"(?<!not )(?<!n't )(?:{_HEALTHY})(?: up)?,? ?$"
_SINCE_EVENT = r"\bsince (?:the|that|this|our|my|we|they|i|a)(?: [\w.'-]+){1,3} $"
# After one of these words, a time of day no longer belongs to a day that was named earlier.
_NEW_CLAUSE = rf"\b(?:but|and|caus\w+|because|after|before|then)\b|但|导致|然后|{_HEALTHY}"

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


def asked_time(question: str, flags: TimeFlags, now: float, zone: ZoneInfo) -> AskedTime | None:
    """Return the window from the flags, or else from the question, or None if neither has one."""
    clock = WallClock(now, zone)
    if flags != TimeFlags():
        return _time_from_flags(flags, clock)
    folded = Folded(question)
    phrases = [phrase for phrase in find_phrases(folded) if Connective.THAN not in phrase.values]
    times = list({phrase.values: phrase for phrase in phrases if _is_time(phrase)}.values())
    lengths = [phrase for phrase in phrases if _is_length(phrase)]
    if not times:
        times = [phrase for phrase in lengths if _is_ongoing(phrase, folded)]
    if not times:
        return None
    places = (folded.origin(phrase.start, phrase.end) for phrase in times[:_MAX_TIME_PHRASES])
    quoted = (quote(question[place]) for place in places)
    with as_usage_error(f"the time {' and '.join(quoted)}", _QUESTION_FIX):
        values = _join_phrases(times, folded)
        _check_contrast(times, phrases, folded)
        if len(times) == 1:
            values = _apply_context(values, times[0], folded)
        for phrase in phrases:
            if phrase not in times:
                values += [value for value in phrase.values if _qualifies(value, values)]
        return window_of(with_whole_days(parse(values)), clock)


def without_times(question: str) -> str:
    """Return the question with spaces in place of its time phrases."""
    folded = Folded(question)
    characters = list(question)
    for phrase in find_phrases(folded):
        place = folded.origin(phrase.start, phrase.end)
        characters[place] = " " * (place.stop - place.start)
    return "".join(characters)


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


def _time_from_flags(flags: TimeFlags, clock: WallClock) -> AskedTime | None:
    _check_flag_conflicts(flags)
    if flags.at is not None:
        with _flag_errors("--at", flags.at):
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


def _is_unanchored_length(value: Value) -> bool:
    """Return whether the value is a length such as "for 2 hours", which need not end now."""
    return isinstance(value, Lasting) and not value.until_now


def _is_length(phrase: Phrase) -> bool:
    return any(map(_is_unanchored_length, phrase.values))


def _is_time(phrase: Phrase) -> bool:
    values = (value for value in phrase.values if not isinstance(value, Connective | Zone))
    return any(value is not Keyword.NOW and not _is_unanchored_length(value) for value in values)


def _is_ongoing(phrase: Phrase, folded: Folded) -> bool:
    seconds = max(value.seconds for value in phrase.values if isinstance(value, Lasting))
    sentence = folded.before(phrase.end)
    return seconds >= _MIN_TROUBLE_SECONDS and not re.search(_NOT_ONGOING, sentence)


def _qualifies(value: Value, values: list[Value]) -> bool:
    """Return whether a separate zone or length applies: "at 22:00 it was down for 2 hours"."""
    if isinstance(value, Zone):
        return not any(isinstance(other, Zone) for other in values)
    return _is_unanchored_length(value) and not any(isinstance(other, Lasting) for other in values)


def _join_phrases(times: list[Phrase], folded: Folded) -> list[Value]:
    """Join the pieces of one time, as in "yesterday checkout was slow at 2pm"."""
    if len(times) > _MAX_TIME_PHRASES:
        raise BadTimeError(SEVERAL_TIMES)
    times = sorted(times, key=lambda phrase: phrase.start)
    values = _without_stray_join(times[0].values)
    for previous, phrase in pairwise(times):
        if phrase.values[0] in (Connective.UNTIL, Connective.TO):
            values += phrase.values
        elif re.search(_NEW_CLAUSE, folded.text[previous.end : phrase.start], re.ASCII):
            raise BadTimeError(SEVERAL_TIMES)
        else:
            values += _without_stray_join(phrase.values)
    return values


def _without_stray_join(values: tuple[Value, ...]) -> list[Value]:
    return list(values[1:] if values[0] in (Connective.TO, Connective.DASH) else values)


def _check_contrast(times: list[Phrase], phrases: list[Phrase], folded: Folded) -> None:
    """Reject "fine yesterday, slow now", which does not ask about yesterday."""
    first = times[0]
    mentions_now = any(Keyword.NOW in p.values and p.start >= first.start for p in phrases)
    boundaries = {Connective.UNTIL, Connective.TO, Connective.SINCE, Connective.BEFOREHAND}
    if not mentions_now or boundaries & set(first.values):
        return
    healthy_after = rf"(?: ?(?:it |all |everything )?was |还是?|都|一切)?(?:{_HEALTHY})"
    before, after = folded.before(first.start), folded.after(first.end)
    if re.search(_HEALTHY_UNTIL, before) or re.match(healthy_after, after):
        raise BadTimeError("that is when things were fine, not when they went wrong")


def _apply_context(values: list[Value], phrase: Phrase, folded: Folded) -> list[Value]:
    """Read "fine until 14:00" and "since the deploy at 14:00" as "since 14:00"."""
    before, after = folded.before(phrase.start), folded.after(phrase.end)
    asks_if_fine = re.match(r"(?:was|were|is|are)\b(?! (?:all )?(?:fine|ok|working))", before)
    if values[0] is Connective.UNTIL and re.search(_HEALTHY_UNTIL, before) and not asks_if_fine:
        return [Connective.SINCE, *values[1:]]
    if Connective.BEFOREHAND in values and re.match(rf"[都还是一切]*(?:{_HEALTHY})", after):
        return [Connective.SINCE, *values]
    return [Connective.SINCE, *values] if re.search(_SINCE_EVENT, before) else values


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
