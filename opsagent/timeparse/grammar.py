"""Turns one time phrase into a window.

`parse` works out what the phrase's tokens mean together. `window_of` places that meaning in time,
using a `WallClock` for the calendar and the zone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta, tzinfo
from enum import Enum, auto
from typing import Any, NamedTuple

from opsagent.timeparse.tokens import (
    FUTURE,
    MIDNIGHT,
    NO_SUCH_CLOCK,
    RELATIVE,
    Ago,
    BadTimeError,
    Clock,
    Connective,
    Date,
    Day,
    DayPart,
    DaysBack,
    Epoch,
    Half,
    Keyword,
    Lasting,
    Offset,
    Unreadable,
    Value,
    Weekday,
    Zone,
)
from opsagent.timeparse.zones import mentioned_zone
from opsagent.util.units import DAY, HOUR, MINUTE, Span

SEVERAL_TIMES = "that is more than one time"
_JOINS = (Connective.UNTIL, Connective.TO, Connective.DASH, Connective.AND)

_MAX_DURATION_SECONDS = 366 * DAY
_YEARS = range(1971, 2200)
_DAWN_HOUR = 6
_NIGHTS = (DayPart.EVENING, DayPart.NIGHT)

# "Slow for 20 minutes" is how long the trouble lasted; "hangs for 30s" is one request.
MIN_TROUBLE_SECONDS = 5 * MINUTE
_SECONDS_BEFORE_MOMENT = 15 * MINUTE
_SECONDS_AFTER_MOMENT = 30 * MINUTE
# "18:00 to 09:00" crosses midnight, but "15:00 to 14:00" is a mistake.
_MAX_OVERNIGHT_SECONDS = 18 * HOUR
_BACKWARDS = "the end is not after the start"


@dataclass(frozen=True)
class Point:
    """A time as it was written: an instant, a time of day, a day, or a part of a day."""

    instant: Epoch | Ago | None = None
    day: Day | None = None
    part: DayPart | None = None
    clock: Clock | Keyword | None = None
    zone: Zone | None = None

    @property
    def is_period(self) -> bool:
        return self.instant is None and self.clock is None

    def in_either_half(self) -> "Point":
        """Leave am or pm open, for a range's other end to decide: "10:30 to 11:30 last night"."""
        if isinstance(self.clock, Clock) and self.clock.is_open:
            return replace(self, clock=self.clock._replace(half=Half.EITHER))
        return self


_NOW = Point(instant=Ago(0))


class PhraseKind(Enum):
    AT = auto()
    SINCE = auto()
    UNTIL = auto()
    RANGE = auto()
    RECENT = auto()


class PhraseMeaning(NamedTuple):
    kind: PhraseKind
    point: Point = _NOW
    last: Point = _NOW  # where a range ends
    seconds: float = 0  # how long it lasted, if the phrase says


@dataclass(frozen=True)
class AskedTime:
    window: Span
    focus: float | None  # the moment that was named; only set for times like "at 22:00"


class WallClock:
    """Places a `Point` in time, given the present and the user's zone.

    The result is a `Span`. It covers a day or a part of one from start to end, and a time that
    daylight saving repeats from its first occurrence to its second. Any other time has no length.
    """

    def __init__(self, now: float, zone: tzinfo) -> None:
        self.now = now
        self._zone = zone

    def latest(self, point: Point, limit: float | None = None) -> Span:
        """Return the last occurrence up to `limit` or now. If it names a day, it may be later."""
        if point.instant:
            return self._instant(point.instant)
        limit = self.now if limit is None else limit
        zone = self._zone_of(point)
        point = self._resolve_relative(point, zone)
        days = self._days(point, _local_time(limit, zone).date(), zone)
        walls = sorted(wall for day in days for wall in _local_starts(point, day, zone))
        past = [wall for wall in walls if _has_come(wall, limit)]
        if len(past) < 2 or point.day is None or point.day == DaysBack(0):
            return _span_at(point, past[-1] if past else walls[0])
        # On an earlier day, being closer to now is no reason to prefer pm to am.
        wall = min(wall for wall in past if wall.date() == past[-1].date())
        unsaid = isinstance(point.clock, Clock) and point.clock.half is Half.UNSAID
        if unsaid and not point.part and 0 < wall.hour <= _DAWN_HOUR:
            raise BadTimeError(f"it could be {wall.hour}am or {wall.hour}pm")
        return _span_at(point, wall)

    def first_after(self, point: Point, start: float) -> Span:
        """Place the end of a range from `start`. It may be in the future, or before `start`."""
        if point.instant:
            return self._instant(point.instant)
        zone = self._zone_of(point)
        point = self._resolve_relative(point, zone)
        if point.day is None:
            point = point.in_either_half()
        days = self._days(point, _local_time(start, zone).date() + _lookahead(point.day), zone)
        walls = sorted(wall for day in days for wall in _local_starts(point, day, zone))
        later = (wall for wall in walls if _span_at(point, wall, strict=False).end > start)
        return _span_at(point, next(later, walls[-1]))

    def pinned(self, point: Point, start: float) -> Point:
        """Return a point that has no day as its occurrence at `start`."""
        if not point.is_period:
            return Point(Epoch(start))
        day = _local_time(start, self._zone_of(point))
        return replace(point, day=Date(day.year, day.month, day.day))

    def _zone_of(self, point: Point) -> tzinfo:
        return mentioned_zone(point.zone.name, self._zone, self.now) if point.zone else self._zone

    def _instant(self, instant: Epoch | Ago) -> Span:
        if isinstance(instant, Ago):
            _check_duration(instant.seconds, may_be_zero=True)
            return Span(self.now - instant.seconds, self.now - instant.seconds)
        if not 0 < instant.seconds < (_YEARS.stop - 1970) * 365 * DAY:
            raise BadTimeError("that is not a plausible date")
        return Span(instant.seconds, instant.seconds)

    def _resolve_relative(self, point: Point, zone: tzinfo) -> Point:
        """Resolve the words that depend on the time of asking, such as "tonight"."""
        local = _local_time(self.now, zone)
        if point.clock is Keyword.SAME_TIME:
            return replace(point, clock=Clock(local.hour, local.minute, local.second))
        if point.day != DaysBack(0):
            return point
        if point.part in _NIGHTS and local.hour < _DAWN_HOUR:
            return replace(point, day=DaysBack(1))  # "tonight" is the night that is under way
        if point.part is None and point.clock == MIDNIGHT:
            return replace(point, clock=Clock(0))
        return point

    def _days(self, point: Point, limit: date, zone: tzinfo) -> list[date]:
        """Return the days that the point may fall on. Recurring days are the last up to `limit`."""
        today = _local_time(self.now, zone).date()
        match point.day:
            case DaysBack(days):
                _check_duration(days * DAY, may_be_zero=True)
                return [today - timedelta(days)]
            case Weekday(index, weeks_back) if weeks_back is not None:
                return [today + timedelta(index - today.weekday() - 7 * weeks_back)]
            case Weekday(index, _, True):
                return [today - timedelta((today.weekday() - index - 1) % 7 + 1)]
            case Weekday(index):
                day = limit - timedelta((limit.weekday() - index) % 7)
                return [day - timedelta(7), day]
            case Date() as written:
                return [_latest_date(written, limit)]
        return [limit - timedelta(back) for back in range(3)]


def parse(values: Sequence[Value]) -> PhraseMeaning:
    """Return what the values of one phrase mean together, or raise `BadTimeError`."""
    for value in values:
        if isinstance(value, Unreadable | Offset):
            raise BadTimeError((RELATIVE if isinstance(value, Offset) else value).reason)
    lengths = {value for value in values if isinstance(value, Lasting)}
    rest: list[Value] = [value for value in values if not isinstance(value, Lasting)]
    seconds = max((length.seconds for length in lengths), default=0)
    times = {value for value in rest if not isinstance(value, Connective | Zone)}
    if any(length.until_now for length in lengths) or (lengths and times <= {Keyword.NOW}):
        if len(lengths) > 1 or not times <= {Keyword.NOW, DaysBack(0)}:
            raise BadTimeError(SEVERAL_TIMES)
        return PhraseMeaning(PhraseKind.RECENT, seconds=seconds)
    if sides := _range_ends(rest):
        return _range_meaning(*sides)
    point = _point(rest)
    return PhraseMeaning(_phrase_kind(rest, point), point, seconds=seconds)


def window_of(meaning: PhraseMeaning, clock: WallClock) -> AskedTime:
    """Return the window for a phrase's meaning. It never extends past the present."""
    point = meaning.point
    lasted = meaning.seconds if meaning.seconds >= MIN_TROUBLE_SECONDS else 0
    match meaning.kind:
        case PhraseKind.RECENT:
            _check_duration(meaning.seconds)
            return _clip_to_now(clock.now - meaning.seconds, clock.now, clock)
        case PhraseKind.RANGE:
            return _range_window(point, meaning.last, clock)
        case PhraseKind.SINCE:
            span = past_span(point, clock)
            end = span.end + lasted if lasted and not point.is_period else clock.now
            return _clip_to_now(span.start, end, clock)
        case PhraseKind.UNTIL if not point.is_period:
            return ending_at(point, lasted or HOUR, clock)
    return _window_around(point, lasted, clock)


def ending_at(point: Point, seconds: float, clock: WallClock) -> AskedTime:
    """Return a window of `seconds` that ends at `point`."""
    _check_duration(seconds)
    end = past_span(point, clock)
    return _clip_to_now((end.end if point.is_period else end.start) - seconds, end.end, clock)


def with_whole_days(meaning: PhraseMeaning) -> PhraseMeaning:
    """Make "3 days ago" mean that whole day, as it does in a question, and not one minute of it."""
    ago = meaning.point.instant
    if meaning.kind is PhraseKind.AT and isinstance(ago, Ago) and ago.days is not None:
        return meaning._replace(point=Point(day=DaysBack(ago.days), zone=meaning.point.zone))
    return meaning


def _phrase_kind(values: list[Value], point: Point) -> PhraseKind:
    if Connective.SINCE in values or Connective.ONWARDS in values:
        return PhraseKind.SINCE
    if Connective.UNTIL in values or Connective.BEFOREHAND in values:
        return PhraseKind.UNTIL
    if point.is_period:
        return PhraseKind.AT  # "errors from yesterday"
    if Connective.BETWEEN in values:
        raise BadTimeError("the range has only one end that can be read")
    return PhraseKind.SINCE if Connective.FROM in values else PhraseKind.AT


def _has_time(values: list[Value]) -> bool:
    return any(not isinstance(value, Connective | Zone) for value in values)


def _range_ends(values: list[Value]) -> tuple[list[Value], list[Value]] | None:
    """Split the values into the two ends of a range, or return None if they are not a range."""
    times = [at for at, value in enumerate(values) if _has_time([value])]
    inner = range(times[0], times[-1]) if times else range(0)
    between = Connective.BETWEEN in values or Connective.IN_BETWEEN in values
    for join in _JOINS:
        at = next((at for at in inner if values[at] is join), None)
        if at is None or (join is Connective.AND and not between):
            continue
        left, right = values[:at], values[at + 1 :]
        if join is not Connective.DASH or _point(left).is_period == _point(right).is_period:
            return left, right
        if Keyword.NOW in right:  # otherwise "yesterday - 3pm", or "yesterday ~3pm"
            return left, right
    return None


def _point(values: list[Value]) -> Point:
    if not _has_time(values):
        raise BadTimeError("it names no time")
    slots: dict[str, Any] = {}
    for value in values:
        if not isinstance(value, Connective) and value is not Keyword.NOW:
            slot = _slot(value)
            slots[slot] = _merge_values(slots.get(slot, value), value)
    point = Point(**slots)
    if slots.keys() <= {"zone"}:
        return _NOW
    if point.instant is None or slots.keys() <= {"instant", "zone"}:
        return point
    if isinstance(point.instant, Ago):
        if point.instant.days is not None and point.day is None:  # "2 days ago at 22:00"
            return replace(point, instant=None, day=DaysBack(point.instant.days))
        if point.day == DaysBack(0) and point.clock is None:  # "today, 20 minutes ago"
            return Point(instant=point.instant)
    raise BadTimeError(SEVERAL_TIMES)


def _slot(value: Value) -> str:
    if isinstance(value, Epoch | Ago):
        return "instant"
    if isinstance(value, Clock | Keyword):
        return "clock"
    if isinstance(value, DayPart):
        return "part"
    return "zone" if isinstance(value, Zone) else "day"


def _merge_values(first: Value, second: Value) -> Value:
    """Return the value to keep when two fill the same slot, or raise if they conflict."""
    if first == second:
        return first
    if {type(first), type(second)} == {Weekday, Date}:  # "Tue, 24 Dec"
        return first if isinstance(first, Date) else second
    if first is DayPart.NIGHT and second in (DayPart.SMALL_HOURS, DayPart.MORNING):  # "昨晚凌晨2点"
        return first
    if second is DayPart.NIGHT and first is DayPart.MORNING:  # "2 in the morning last night"
        return second
    if isinstance(first, Zone) and isinstance(second, Zone) and first.name[0] in "+-":
        return first  # Go prints "+0100 CET"
    raise BadTimeError(SEVERAL_TIMES)


def _range_meaning(left: list[Value], right: list[Value]) -> PhraseMeaning:
    first, last = _point(left), _point(right)
    if isinstance(first.instant, Ago) and isinstance(last.instant, Ago):
        if last != _NOW and first.instant.seconds < last.instant.seconds:  # "20-30 minutes ago"
            first, last = last, first
        return PhraseMeaning(PhraseKind.RANGE, first, last)
    first = replace(first, zone=first.zone or last.zone)
    last = replace(last, zone=last.zone or first.zone)
    if isinstance(first.clock, Clock) and isinstance(last.clock, Clock):
        if first.part is None:
            first = replace(first, clock=_with_half_of(first.clock, last.clock))
        # In "11pm to 1am yesterday", the day is that of the whole range, and so of its start.
        day_is_last = last.day is not None and right.index(last.clock) < _index(right, last.day)
        if day_is_last and first.day is None and last.part is None and last.day != DaysBack(0):
            first, last = replace(first, day=last.day), replace(last, day=None)
    return PhraseMeaning(PhraseKind.RANGE, first, last)


def _index(values: list[Value], value: Value) -> int:
    return values.index(value) if value in values else len(values)


def _with_half_of(first: Clock, last: Clock) -> Clock:
    """Take a range's am or pm from its end: the 2 of "2-3pm" is pm, the 11 of "11-1pm" is am."""
    if not first.is_open or last.half not in (Half.AM, Half.PM, Half.MIDNIGHT):
        return first
    same_half = (first.hour % 12, first.minute) < (last.hour % 12, last.minute)
    return first._replace(half=Half.PM if same_half == (last.half is Half.PM) else Half.AM)


def past_span(point: Point, clock: WallClock) -> Span:
    """Place a point, and raise `BadTimeError` if it is in the future."""
    span = clock.latest(point)
    if span.start > clock.now:
        raise BadTimeError(FUTURE.reason)
    if span.end <= clock.now:
        return span
    # A day is under way, or a repeated wall time has come only once so far.
    return Span(span.start, clock.now if point.is_period else span.start)


def _window_around(point: Point, lasted: float, clock: WallClock) -> AskedTime:
    span = past_span(point, clock)
    if point.is_period:
        return _clip_to_now(span.start, span.end, clock)
    end = span.end + (lasted or _SECONDS_AFTER_MOMENT)
    return replace(_clip_to_now(span.start - _SECONDS_BEFORE_MOMENT, end, clock), focus=span.start)


def _range_window(first: Point, last: Point, clock: WallClock) -> AskedTime:
    if first.part is None and first.clock == MIDNIGHT:
        first = replace(first, clock=Clock(0))  # a range starts at the midnight that opens its day
    first_recurs = first.instant is None and first.day is None
    last_recurs = last.instant is None and last.day is None
    if first_recurs and last.day is not None and not last.is_period:
        end = clock.latest(last)
        start = clock.latest(first.in_either_half(), end.end - 1)
    else:
        start = past_span(first, clock)
        end = clock.first_after(last, start.start)
    overnight = (first_recurs or last_recurs) and _crosses_midnight(first, last)
    if overnight and end.start - start.start > _MAX_OVERNIGHT_SECONDS:
        raise BadTimeError(_BACKWARDS)
    if end.end <= start.start:
        raise BadTimeError(_BACKWARDS)
    return _clip_to_now(start.start, end.end, clock)


def _crosses_midnight(first: Point, last: Point) -> bool:
    start, end = first.clock, last.clock
    if not isinstance(start, Clock) or not isinstance(end, Clock):
        return False
    return (end.hour_of_day, end.minute) <= (start.hour_of_day, start.minute)


def _clip_to_now(start: float, end: float, clock: WallClock) -> AskedTime:
    if start > clock.now:
        raise BadTimeError(FUTURE.reason)
    if start >= min(end, clock.now):
        raise BadTimeError("no time has passed since then")
    return AskedTime(Span(start, min(end, clock.now)), None)


def _check_duration(seconds: float, *, may_be_zero: bool = False) -> None:
    if seconds < 1 and not may_be_zero:
        raise BadTimeError("a duration must be at least one second")
    if seconds > _MAX_DURATION_SECONDS:
        raise BadTimeError("that is more than a year")


def _lookahead(day: Day | None) -> timedelta:
    """Return how far after a range's start to look for an end that recurs, such as a weekday."""
    if isinstance(day, Date):
        return timedelta(180 if day.month else 20)
    return timedelta(7 if isinstance(day, Weekday) else 1)


def _latest_date(written: Date, limit: date) -> date:
    if written.year is not None and written.year not in _YEARS:
        raise BadTimeError("that is not a plausible date")
    for back in range(9):  # 29 February can be eight years away
        year, month = written.year or limit.year - back, written.month
        if month is None:
            year, index = divmod(limit.year * 12 + limit.month - 1 - back, 12)
            month = index + 1
        try:
            day = date(year, month, written.day)
        except ValueError:
            continue
        if written.year or day <= limit:
            return day
    raise BadTimeError("there is no such date")


def _hours(clock: Clock, part: DayPart | None) -> list[int]:
    """Return the hours from the day's start that `clock` may mean. From 24, it is the next day."""
    hour = clock.hour
    if hour > 24 or clock.minute > 59 or clock.second >= 61 or (hour == 24 and clock.minute):
        raise BadTimeError(NO_SUCH_CLOCK.reason)
    if clock.half is Half.AM and hour > 12:
        raise BadTimeError(NO_SUCH_CLOCK.reason)
    if part is None or part is DayPart.WHOLE_DAY:
        if clock.half in (Half.EITHER, Half.UNSAID):
            return [hour, hour + 12]
        return [clock.hour_of_day]
    hours = [hour % 12, hour % 12 + 12] if clock.is_open else [clock.hour_of_day]
    start, end = (17, 30) if part in _NIGHTS else part.value
    if part is DayPart.NIGHT and clock.is_open:
        start = 18  # "last night at 5" is before dawn
    candidates = [candidate + shift for candidate in hours for shift in (-24, 0, 24)]
    # People are loose about where a part ends: "this afternoon at 7", "last night at 7am".
    for slack in (0, 3):
        if fitting := [hour for hour in candidates if max(0, start - slack) <= hour < end + slack]:
            return fitting[:1]
    raise BadTimeError("that hour is not in that part of the day")


def _local_time(instant: float, zone: tzinfo) -> datetime:
    return datetime.fromtimestamp(instant, zone)


def _local_starts(point: Point, day: date, zone: tzinfo) -> list[datetime]:
    """Return where the point may start on `day`. Adding to these moves the local clock time."""
    midnight = datetime(day.year, day.month, day.day, tzinfo=zone)
    if not isinstance(clock := point.clock, Clock):
        return [midnight + timedelta(hours=(point.part or DayPart.WHOLE_DAY).value[0])]
    return [
        midnight + timedelta(hours=hour, minutes=clock.minute, seconds=clock.second)
        for hour in _hours(clock, point.part)
    ]


def _occurrences(wall: datetime) -> Span:
    """Return the first and second occurrence of a local time, reversed if the clocks skipped it."""
    return Span(wall.timestamp(), wall.replace(fold=1).timestamp())


def _has_come(wall: datetime, limit: float) -> bool:
    span = _occurrences(wall)
    if span.seconds < 0:
        return wall <= datetime.fromtimestamp(limit, wall.tzinfo)
    return span.start <= limit


def _span_at(point: Point, wall: datetime, *, strict: bool = True) -> Span:
    if point.is_period:
        start, end = (point.part or DayPart.WHOLE_DAY).value
        return Span(wall.timestamp(), (wall + timedelta(hours=end - start)).timestamp())
    span = _occurrences(wall)
    if span.seconds >= 0:
        return span
    if strict:
        raise BadTimeError(f"the clocks in {wall.tzinfo} skipped {wall:%H:%M} on {wall:%Y-%m-%d}")
    return Span(span.start, span.start)
