"""Turns a meaning into the window to look at."""

from dataclasses import dataclass, replace

from opsagent.supervisor.when.grammar import PhraseKind, PhraseMeaning, Point
from opsagent.supervisor.when.refusal import BadTimeError
from opsagent.supervisor.when.tokens import FUTURE, MIDNIGHT, Ago, Clock, DaysBack
from opsagent.supervisor.when.wallclock import WallClock, check_length
from opsagent.util.units import HOUR, MINUTE, Span

_BEFORE_MOMENT = 15 * MINUTE
_AFTER_MOMENT = 30 * MINUTE
# "18:00 to 09:00" crosses midnight; "15:00 to 14:00" is a slip.
_MAX_OVERNIGHT_SECONDS = 18 * HOUR
_BACKWARDS = "the end is not after the start"


@dataclass(frozen=True)
class AskedTime:
    window: Span
    focus: float | None  # the moment named, for "at"-style times only


def window_of(meaning: PhraseMeaning, clock: WallClock) -> AskedTime:
    point = meaning.point
    match meaning.shape:
        case PhraseKind.RECENT:
            check_length(meaning.seconds)
            return _cut(clock.now - meaning.seconds, clock.now, clock)
        case PhraseKind.RANGE:
            return _range_window(point, meaning.last, clock)
        case PhraseKind.SINCE:
            return _cut(_past(point, clock).start, clock.now, clock)
        case PhraseKind.UNTIL if not point.is_stretch:
            return ending_at(point, HOUR, clock)
    return _around(point, meaning.seconds, clock)


def ending_at(point: Point, seconds: float, clock: WallClock) -> AskedTime:
    check_length(seconds)
    end = _past(point, clock)
    return _cut((end.end if point.is_stretch else end.start) - seconds, end.end, clock)


def with_whole_days(meaning: PhraseMeaning) -> PhraseMeaning:
    """In a question, "3 days ago" is that day, and not this minute of it."""
    ago = meaning.point.instant
    if meaning.shape is PhraseKind.AT and isinstance(ago, Ago) and ago.days is not None:
        return meaning._replace(point=Point(day=DaysBack(ago.days), zone=meaning.point.zone))
    return meaning


def _past(point: Point, clock: WallClock) -> Span:
    found = clock.latest(point)
    if found.start > clock.now:
        raise BadTimeError(FUTURE.reason)
    if found.end <= clock.now:
        return found
    # A day is under way, or a repeated wall time has come only once so far.
    return Span(found.start, clock.now if point.is_stretch else found.start)


def _around(point: Point, lasted: float, clock: WallClock) -> AskedTime:
    found = _past(point, clock)
    if point.is_stretch:
        return _cut(found.start, found.end, clock)
    end = found.end + max(_AFTER_MOMENT, lasted)
    return replace(_cut(found.start - _BEFORE_MOMENT, end, clock), focus=found.start)


def _range_window(first: Point, last: Point, clock: WallClock) -> AskedTime:
    if first.part is None and first.clock == MIDNIGHT:
        first = replace(first, clock=Clock(0))  # a range starts at the midnight that opens its day
    first_recurs = first.instant is None and first.day is None
    last_recurs = last.instant is None and last.day is None
    if first_recurs and last.day is not None and not last.is_stretch:
        end = clock.latest(last)
        start = clock.latest(first.in_either_half(), end.end - 1)
    else:
        start = _past(first, clock)
        end = clock.first_after(last, start.start)
    overnight = (first_recurs or last_recurs) and _runs_back(first, last)
    if overnight and end.start - start.start > _MAX_OVERNIGHT_SECONDS:
        raise BadTimeError(_BACKWARDS)
    if end.end <= start.start:
        raise BadTimeError(_BACKWARDS)
    return _cut(start.start, end.end, clock)


def _runs_back(first: Point, last: Point) -> bool:
    one, other = first.clock, last.clock
    if not isinstance(one, Clock) or not isinstance(other, Clock):
        return False
    return (other.hour_of_day, other.minute) <= (one.hour_of_day, one.minute)


def _cut(start: float, end: float, clock: WallClock) -> AskedTime:
    if start > clock.now:
        raise BadTimeError(FUTURE.reason)
    if start >= min(end, clock.now):
        raise BadTimeError("no time has passed since then")
    return AskedTime(Span(start, min(end, clock.now)), None)
