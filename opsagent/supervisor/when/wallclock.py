"""Places a point on the time line, by the calendar and the wall clock of its zone.

A placed point is a `Span`: a day or a part of one from start to end; a wall time that happens
twice from its first occurrence to its second; and any other time with no length.
"""

from dataclasses import replace
from datetime import date, datetime, timedelta, tzinfo

from opsagent.supervisor.when.grammar import Point
from opsagent.supervisor.when.refusal import BadTimeError
from opsagent.supervisor.when.tokens import (
    MIDNIGHT,
    NO_SUCH_CLOCK,
    Ago,
    Clock,
    Date,
    Day,
    DayPart,
    DaysBack,
    Epoch,
    Half,
    Keyword,
    Weekday,
)
from opsagent.supervisor.when.zones import mentioned_zone
from opsagent.util.units import DAY, Span

MAX_LENGTH = 366 * DAY
_YEARS = range(1971, 2200)
_DAWN = 6
_NIGHTS = (DayPart.EVENING, DayPart.NIGHT)


class WallClock:
    def __init__(self, now: float, zone: tzinfo) -> None:
        self.now = now
        self._zone = zone

    def latest(self, point: Point, limit: float | None = None) -> Span:
        """Its last occurrence by `limit`, or now. A point that names its day may lie after."""
        if point.instant:
            return self._instant(point.instant)
        limit = self.now if limit is None else limit
        zone = self._zone_of(point)
        point = self._settled(point, zone)
        days = self._days(point, _wall(limit, zone).date(), zone)
        walls = sorted(wall for day in days for wall in _walls(point, day, zone))
        past = [wall for wall in walls if _has_come(wall, limit)]
        if len(past) < 2 or point.day is None or point.day == DaysBack(0):
            return _placed(point, past[-1] if past else walls[0])
        # On another day, nearness to now does not tell the morning from the afternoon.
        wall = min(wall for wall in past if wall.date() == past[-1].date())
        unsaid = isinstance(point.clock, Clock) and point.clock.half is Half.UNSAID
        if unsaid and not point.part and 0 < wall.hour <= _DAWN:
            raise BadTimeError(f"it could be {wall.hour}am or {wall.hour}pm")
        return _placed(point, wall)

    def first_after(self, point: Point, start: float) -> Span:
        """Where a range from `start` ends. That may be in the future, or wrongly before it."""
        if point.instant:
            return self._instant(point.instant)
        zone = self._zone_of(point)
        point = self._settled(point, zone)
        if point.day is None:
            point = point.in_either_half()
        days = self._days(point, _wall(start, zone).date() + _reach(point.day), zone)
        walls = sorted(wall for day in days for wall in _walls(point, day, zone))
        later = (wall for wall in walls if _placed(point, wall, strict=False).end > start)
        return _placed(point, next(later, walls[-1]))

    def _zone_of(self, point: Point) -> tzinfo:
        return mentioned_zone(point.zone.name, self._zone, self.now) if point.zone else self._zone

    def _instant(self, instant: Epoch | Ago) -> Span:
        if isinstance(instant, Ago):
            check_length(instant.seconds, may_be_zero=True)
            return Span(self.now - instant.seconds, self.now - instant.seconds)
        if not 0 < instant.seconds < (_YEARS.stop - 1970) * 365 * DAY:
            raise BadTimeError("that is not a plausible date")
        return Span(instant.seconds, instant.seconds)

    def _settled(self, point: Point, zone: tzinfo) -> Point:
        """With the words replaced whose meaning hangs on the time of asking."""
        local = _wall(self.now, zone)
        if point.clock is Keyword.SAME_TIME:
            return replace(point, clock=Clock(local.hour, local.minute, local.second))
        if point.day != DaysBack(0):
            return point
        if point.part in _NIGHTS and local.hour < _DAWN:
            return replace(point, day=DaysBack(1))  # "tonight" is the night that is under way
        if point.part is None and point.clock == MIDNIGHT:
            return replace(point, clock=Clock(0))
        return point

    def _days(self, point: Point, limit: date, zone: tzinfo) -> list[date]:
        """The days that the point may fall on. Those that recur are the last by `limit`."""
        today = _wall(self.now, zone).date()
        match point.day:
            case DaysBack(days):
                check_length(days * DAY, may_be_zero=True)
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


def check_length(seconds: float, *, may_be_zero: bool = False) -> None:
    if seconds < 1 and not may_be_zero:
        raise BadTimeError("a duration must be at least one second")
    if seconds > MAX_LENGTH:
        raise BadTimeError("that is more than a year")


def _reach(day: Day | None) -> timedelta:
    """How far after a range's start to look for an end that recurs."""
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
    """The hours from the day's start that the clock may mean. Above 23, it is the next day."""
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
    candidates = [each + shift for each in hours for shift in (-24, 0, 24)]
    # People are loose about where a part ends: "this afternoon at 7", "last night at 7am".
    for slack in (0, 3):
        if fitting := [each for each in candidates if max(0, start - slack) <= each < end + slack]:
            return fitting[:1]
    raise BadTimeError("that hour is not in that part of the day")


def _wall(instant: float, zone: tzinfo) -> datetime:
    return datetime.fromtimestamp(instant, zone)


def _walls(point: Point, day: date, zone: tzinfo) -> list[datetime]:
    """Where the point may start on that day. Adding to these moves the hands of the wall clock."""
    midnight = datetime(day.year, day.month, day.day, tzinfo=zone)
    if not isinstance(clock := point.clock, Clock):
        return [midnight + timedelta(hours=(point.part or DayPart.WHOLE_DAY).value[0])]
    return [
        midnight + timedelta(hours=hour, minutes=clock.minute, seconds=clock.second)
        for hour in _hours(clock, point.part)
    ]


def _occurrences(wall: datetime) -> Span:
    """Runs backwards for a wall time that was skipped."""
    return Span(wall.timestamp(), wall.replace(fold=1).timestamp())


def _has_come(wall: datetime, limit: float) -> bool:
    found = _occurrences(wall)
    if found.seconds < 0:
        return wall <= datetime.fromtimestamp(limit, wall.tzinfo)
    return found.start <= limit


def _placed(point: Point, wall: datetime, *, strict: bool = True) -> Span:
    if point.is_stretch:
        start, end = (point.part or DayPart.WHOLE_DAY).value
        return Span(wall.timestamp(), (wall + timedelta(hours=end - start)).timestamp())
    found = _occurrences(wall)
    if found.seconds >= 0:
        return found
    if strict:
        raise BadTimeError(f"the clocks in {wall.tzinfo} skipped {wall:%H:%M} on {wall:%Y-%m-%d}")
    return Span(found.start, found.start)
