"""Reads --at, --since, --start, --end and --now."""

import re
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from zoneinfo import ZoneInfo

from opsagent.errors import UsageError
from opsagent.supervisor.when import durations
from opsagent.supervisor.when.digits import epoch
from opsagent.supervisor.when.grammar import PhraseKind, PhraseMeaning, Point, parse
from opsagent.supervisor.when.phrases import find_phrases
from opsagent.supervisor.when.refusal import BadTimeError, quote, refusing
from opsagent.supervisor.when.text import Folded
from opsagent.supervisor.when.tokens import Clock, Half
from opsagent.supervisor.when.wallclock import WallClock
from opsagent.supervisor.when.windows import AskedTime, ending_at, window_of
from opsagent.util.units import HOUR, rfc3339

_TIME_FIX = (
    'Give a past time such as 22:00, "yesterday 22:00", 2024-12-24T22:00:00+01:00 or epoch seconds.'
)
_SINCE_FIX = "Give --since a duration such as 10m, 2h, 1h30m or 1d, or a past time such as 22:00."
_RANGE_FIX = "Give a --start that is past and an --end after it, with dates if they are days apart."
_NOW_FIX = "Give --now a date and time such as 2024-12-25T11:19:00+01:00, or epoch seconds."
_EPOCH = r"(?:\d{9,10}|\d{12,13}|\d{16}|\d{19})(?:\.\d{1,9})?"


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
    if re.fullmatch(durations.ENGLISH, words, re.ASCII):
        return PhraseMeaning(PhraseKind.RECENT, seconds=durations.english_seconds(words))
    if re.fullmatch(r"\d+h\d+", words):
        raise BadTimeError("the last number has no unit")
    if not words.isascii() and re.fullmatch(durations.CHINESE, words, re.ASCII):
        return PhraseMeaning(PhraseKind.RECENT, seconds=durations.chinese_seconds(words))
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
