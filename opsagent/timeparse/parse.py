"""Reads the time that someone means, from flags or from a question in English or Chinese."""

import re
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

from opsagent.errors import UsageError
from opsagent.timeparse.english import epoch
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
    CHINESE,
    ENGLISH,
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
    chinese_seconds,
    english_seconds,
    quote,
    refusing,
)
from opsagent.util.units import DAY, HOUR, MINUTE, Span, rfc3339

_TIME_FIX = (
    'Give a past time such as 22:00, "yesterday 22:00", 2024-12-24T22:00:00+01:00 or epoch seconds.'
)
_SINCE_FIX = "Give --since a duration such as 10m, 2h, 1h30m or 1d, or a past time such as 22:00."
_RANGE_FIX = "Give a --start that is past and an --end after it, with dates if they are days apart."
_NOW_FIX = "Give --now a date and time such as 2024-12-25T11:19:00+01:00, or epoch seconds."
_EPOCH = r"(?:\d{9,10}|\d{12,13}|\d{16}|\d{19})(?:\.\d{1,9})?"

_FIX = (
    "Reword it, or give the time with --at, --since or --start/--end, "
    'as in --at "yesterday 22:00" or --since 2h.'
)
_MAX_QUOTED = 3
# "Slow for 2 hours" reaches to now; "hangs for 30s" and "the job ran for 2 hours" do not.
_MIN_TROUBLE_SECONDS = 5 * MINUTE
_NOT_ONGOING = r"\b(?:was|were|did|ran|runs?|waits?|hangs?|takes?|took|cached?|valid|lasted)\b"
_WELL = r"\b(?:fine|ok|okay|healthy|normal|good|worked|working)\b|正常|还好|没问题|好好的"
_WELL_UNTIL = rf"(?<!not )(?<!n't )(?:{_WELL})(?: up)?,? ?$"
_SINCE_EVENT = r"\bsince (?:the|that|this|our|my|we|they|i|a)(?: [\w.'-]+){1,3} $"
# Words that part a day from a clock time later in the question.
_NEW_CLAUSE = rf"\b(?:but|and|caus\w+|because|after|before|then)\b|但|导致|然后|{_WELL}"

_BEFORE = re.compile(
    r"\bthe (?:(day|night|week) before\b(?! \w)|previous (day|night|week)\b)|前一(天|晚|夜|周)",
    re.I,
)
_ROUGHLY = re.compile(r"around|roughly|左右|前后", re.IGNORECASE)
_NEARBY = 6 * HOUR  # 01:00 is still the evening that was talked about
_MAX_DAY_SECONDS = DAY + HOUR


@dataclass(frozen=True)
class TimeFlags:
    at: str | None = None
    since: str | None = None
    start: str | None = None
    end: str | None = None


def read_now(text: str | None, zone: ZoneInfo) -> float:
    """The instant that --now names, or the clock's. Unlike other times, it may be in the future."""
    if text is None:
        return time.time()
    with refusing(f"--now {quote(text)}", _NOW_FIX):
        point = _point(text)
        found = WallClock(time.time(), zone).latest(point)
        if found.seconds and not point.is_stretch:
            both = f"{rfc3339(found.start, zone)} or {rfc3339(found.end, zone)}"
            raise BadTimeError(f"that time happens twice, so add its offset: {both}")
        return found.start


def flagged_time(flags: TimeFlags, clock: WallClock) -> AskedTime | None:
    _check_together(flags)
    if flags.at is not None:
        with _reading("--at", flags.at):
            return window_of(_meaning(flags.at), clock)
    if flags.end is not None:
        return _with_end(flags, flags.end, clock)
    if flags.since is not None:
        with _reading("--since", flags.since):
            return window_of(_since(flags.since), clock)
    if flags.start is not None:
        with _reading("--start", flags.start):
            return window_of(PhraseMeaning(PhraseKind.SINCE, _point(flags.start)), clock)
    return None


def _check_together(flags: TimeFlags) -> None:
    for one, other in (("at", "since"), ("at", "start"), ("at", "end"), ("since", "start")):
        if getattr(flags, one) is not None and getattr(flags, other) is not None:
            raise UsageError(
                f"--{one} and --{other} cannot be used together.",
                "Give --at alone, or one of --since and --start, with or without --end.",
            )


def _with_end(flags: TimeFlags, end: str, clock: WallClock) -> AskedTime:
    with _reading("--end", end):
        last = _point(end)
        if flags.since is None and flags.start is None:
            return ending_at(last, HOUR, clock)
    flag, text = ("--start", flags.start or "") if flags.since is None else ("--since", flags.since)
    with _reading(flag, text):
        first = _since(text) if flag == "--since" else PhraseMeaning(PhraseKind.SINCE, _point(text))
    with refusing(f"{flag} {quote(text)} with --end {quote(end)}", _RANGE_FIX):
        if first.shape is PhraseKind.RECENT:
            return ending_at(last, first.seconds, clock)
        return window_of(PhraseMeaning(PhraseKind.RANGE, first.point, last), clock)


def _reading(flag: str, text: str) -> AbstractContextManager[None]:
    return refusing(f"{flag} {quote(text)}", _SINCE_FIX if flag == "--since" else _TIME_FIX)


def _since(text: str) -> PhraseMeaning:
    words = Folded(text).text
    if words.startswith("-"):
        raise BadTimeError("a duration cannot be negative")
    if re.fullmatch(r"[\d.]+", words) and not re.fullmatch(_EPOCH, words):
        raise BadTimeError("the number has no unit")
    if re.fullmatch(ENGLISH, words, re.ASCII):
        return PhraseMeaning(PhraseKind.RECENT, seconds=english_seconds(words))
    if re.fullmatch(r"\d+h\d+", words):
        raise BadTimeError("the last number has no unit")
    if not words.isascii() and re.fullmatch(CHINESE, words, re.ASCII):
        return PhraseMeaning(PhraseKind.RECENT, seconds=chinese_seconds(words))
    meaning = _meaning(text)
    return (
        meaning
        if meaning.shape is PhraseKind.RECENT
        else PhraseMeaning(PhraseKind.SINCE, _only_point(meaning))
    )


def _point(text: str) -> Point:
    return _only_point(_meaning(text))


def _only_point(meaning: PhraseMeaning) -> Point:
    if meaning.shape not in (PhraseKind.AT, PhraseKind.SINCE) or meaning.seconds:
        raise BadTimeError("it must be one time, not a range")
    return meaning.point


def _meaning(text: str) -> PhraseMeaning:
    words = Folded(text).text
    if re.fullmatch(_EPOCH, words, re.ASCII):
        return PhraseMeaning(PhraseKind.AT, Point(instant=epoch(words)))
    if re.fullmatch(r"[-+]?\d+[smhdw]?|[-+].*", words) and not re.fullmatch(r"\d\d?", words):
        raise BadTimeError("it is not a time")
    # The flag vouches for a time, as "at" does in a question.
    folded = Folded(f"at {text}")
    phrases = find_phrases(folded)
    rest = folded.text[phrases[0].end :] if phrases else ""
    if len(phrases) != 1 or phrases[0].start > 0 or rest not in ("", ")"):
        raise BadTimeError("it is not a time, or not only a time")
    meaning = parse(phrases[0].values)
    if meaning.shape is PhraseKind.RANGE:
        return meaning
    return meaning._replace(point=_on_24_hour_clock(meaning.point))


def _on_24_hour_clock(point: Point) -> Point:
    """A runbook's `--at 9:30` must not turn into 21:30 in the evening."""
    clock = point.clock
    if isinstance(clock, Clock) and not point.part and clock.is_open:
        return replace(point, clock=clock._replace(half=Half.EXACT))
    return point


def asked_time(question: str, flags: TimeFlags, now: float, zone: ZoneInfo) -> AskedTime | None:
    """The window that the flags give, or else the question. None where neither gives a time."""
    clock = WallClock(now, zone)
    if flags != TimeFlags():
        return flagged_time(flags, clock)
    folded = Folded(question)
    phrases = [phrase for phrase in find_phrases(folded) if Connective.THAN not in phrase.values]
    times = list({phrase.values: phrase for phrase in phrases if _is_time(phrase)}.values())
    lengths = [phrase for phrase in phrases if _is_length(phrase)]
    if not times:
        times = [phrase for phrase in lengths if _is_ongoing(phrase, folded)]
    if not times:
        return None
    quoted = (quote(question[folded.origin(p.start, p.end)]) for p in times[:_MAX_QUOTED])
    with refusing(f"the time {' and '.join(quoted)}", _FIX):
        values = _joined(times, folded)
        _check_contrast(times, phrases, folded)
        if len(times) == 1:
            values = _in_its_sentence(values, times[0], folded)
        for phrase in phrases:
            if phrase not in times:
                values += [value for value in phrase.values if _qualifies(value, values)]
        return window_of(with_whole_days(parse(values)), clock)


def without_times(question: str) -> str:
    """The question with spaces in place of its time phrases."""
    folded = Folded(question)
    characters = list(question)
    for phrase in find_phrases(folded):
        place = folded.origin(phrase.start, phrase.end)
        characters[place] = " " * (place.stop - place.start)
    return "".join(characters)


def _is_loose_length(value: Value) -> bool:
    return isinstance(value, Lasting) and not value.until_now


def _is_length(phrase: Phrase) -> bool:
    return any(map(_is_loose_length, phrase.values))


def _is_time(phrase: Phrase) -> bool:
    return any(
        not (
            isinstance(value, Connective | Zone) or value is Keyword.NOW or _is_loose_length(value)
        )
        for value in phrase.values
    )


def _is_ongoing(phrase: Phrase, folded: Folded) -> bool:
    seconds = max(value.seconds for value in phrase.values if isinstance(value, Lasting))
    sentence = folded.before(phrase.end)
    return seconds >= _MIN_TROUBLE_SECONDS and not re.search(_NOT_ONGOING, sentence)


def _qualifies(value: Value, values: list[Value]) -> bool:
    """A zone or a length may stand apart from its time: "at 22:00 it was down for 2 hours"."""
    if isinstance(value, Zone):
        return not any(isinstance(other, Zone) for other in values)
    return _is_loose_length(value) and not any(isinstance(other, Lasting) for other in values)


def _joined(times: list[Phrase], folded: Folded) -> list[Value]:
    """One time may be told in pieces: "yesterday checkout was slow at 2pm"."""
    if len(times) > _MAX_QUOTED:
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
    """Refuses "fine yesterday, slow now", which does not ask about yesterday."""
    first = times[0]
    now = next((p for p in phrases if Keyword.NOW in p.values and p.start >= first.start), None)
    if now is None or {
        Connective.UNTIL,
        Connective.TO,
        Connective.SINCE,
        Connective.BEFOREHAND,
    } & set(first.values):
        return
    told_well = re.search(_WELL_UNTIL, folded.before(first.start)) or re.match(
        rf"(?: ?(?:it |all |everything )?was |还是?|都|一切)?(?:{_WELL})", folded.after(first.end)
    )
    if told_well:
        raise BadTimeError("that is when things were well, not when they went wrong")


def _in_its_sentence(values: list[Value], phrase: Phrase, folded: Folded) -> list[Value]:
    """Both "fine until 14:00" and "since the deploy at 14:00" mean since 14:00."""
    before = folded.before(phrase.start)
    asks_if_well = re.match(r"(?:was|were|is|are)\b(?! (?:all )?(?:fine|ok|working))", before)
    if values[0] is Connective.UNTIL and re.search(_WELL_UNTIL, before) and not asks_if_well:
        return [Connective.SINCE, *values[1:]]
    if Connective.BEFOREHAND in values and re.match(
        rf"[都还是一切]*(?:{_WELL})", folded.after(phrase.end)
    ):
        return [Connective.SINCE, *values]
    return [Connective.SINCE, *values] if re.search(_SINCE_EVENT, before) else values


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
