"""What the values of one phrase mean together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from opsagent.supervisor.when.refusal import BadTimeError
from opsagent.supervisor.when.tokens import (
    Ago,
    Clock,
    Date,
    Day,
    DaysBack,
    Epoch,
    Half,
    Lasting,
    Link,
    Part,
    Unreadable,
    Value,
    Weekday,
    Word,
    Zone,
)

SEVERAL_TIMES = "that is more than one time"
_JOINS = (Link.UNTIL, Link.TO, Link.DASH, Link.AND)


@dataclass(frozen=True)
class Point:
    """An instant, a time on a wall clock, or a day or a part of one."""

    instant: Epoch | Ago | None = None
    day: Day | None = None
    part: Part | None = None
    clock: Clock | Word | None = None
    zone: Zone | None = None

    @property
    def is_stretch(self) -> bool:
        return self.instant is None and self.clock is None

    def in_either_half(self) -> "Point":
        """In a range, the other end decides: "10:30 to 11:30 last night"."""
        if isinstance(self.clock, Clock) and self.clock.is_open:
            return replace(self, clock=self.clock._replace(half=Half.EITHER))
        return self


NOW = Point(instant=Ago(0))


class Shape(Enum):
    AT = auto()
    SINCE = auto()
    UNTIL = auto()
    RANGE = auto()
    RECENT = auto()


class Meaning(NamedTuple):
    shape: Shape
    point: Point = NOW
    last: Point = NOW  # where a range ends
    seconds: float = 0  # how long it lasted, where that is said


def parse(values: Sequence[Value]) -> Meaning:
    for value in values:
        if isinstance(value, Unreadable):
            raise BadTimeError(value.reason)
    lengths = {value for value in values if isinstance(value, Lasting)}
    rest: list[Value] = [value for value in values if not isinstance(value, Lasting)]
    seconds = max((length.seconds for length in lengths), default=0)
    said = {value for value in rest if not isinstance(value, Link | Zone)}
    if any(length.until_now for length in lengths) or (lengths and said <= {Word.NOW}):
        if len(lengths) > 1 or not said <= {Word.NOW, DaysBack(0)}:
            raise BadTimeError(SEVERAL_TIMES)
        return Meaning(Shape.RECENT, seconds=seconds)
    if sides := _sides(rest):
        return _range(*sides)
    point = _point(rest)
    return Meaning(_shape(rest, point), point, seconds=seconds)


def _shape(values: list[Value], point: Point) -> Shape:
    if Link.SINCE in values or Link.ONWARDS in values:
        return Shape.SINCE
    if Link.UNTIL in values or Link.BEFOREHAND in values:
        return Shape.UNTIL
    if point.is_stretch:
        return Shape.AT  # "errors from yesterday"
    if Link.BETWEEN in values:
        raise BadTimeError("the range has only one end that can be read")
    return Shape.SINCE if Link.FROM in values else Shape.AT


def _says_when(values: list[Value]) -> bool:
    return any(not isinstance(value, Link | Zone) for value in values)


def _sides(values: list[Value]) -> tuple[list[Value], list[Value]] | None:
    """The two ends, if this is a range."""
    times = [at for at, value in enumerate(values) if _says_when([value])]
    inner = range(times[0], times[-1]) if times else range(0)
    between = Link.BETWEEN in values or Link.IN_BETWEEN in values
    for join in _JOINS:
        at = next((at for at in inner if values[at] is join), None)
        if at is None or (join is Link.AND and not between):
            continue
        left, right = values[:at], values[at + 1 :]
        if join is not Link.DASH or _point(left).is_stretch == _point(right).is_stretch:
            return left, right
        if Word.NOW in right:  # otherwise "yesterday - 3pm", or "yesterday ~3pm"
            return left, right
    return None


def _point(values: list[Value]) -> Point:
    if not _says_when(values):
        raise BadTimeError("it names no time")
    slots: dict[str, Any] = {}
    for value in values:
        if not isinstance(value, Link) and value is not Word.NOW:
            slot = _slot(value)
            slots[slot] = _agreed(slots.get(slot, value), value)
    point = Point(**slots)
    if slots.keys() <= {"zone"}:
        return NOW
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
    if isinstance(value, Clock | Word):
        return "clock"
    if isinstance(value, Part):
        return "part"
    return "zone" if isinstance(value, Zone) else "day"


def _agreed(one: Value, other: Value) -> Value:
    if one == other:
        return one
    if {type(one), type(other)} == {Weekday, Date}:  # "Tue, 24 Dec"
        return one if isinstance(one, Date) else other
    if one is Part.NIGHT and other in (Part.SMALL_HOURS, Part.MORNING):  # "昨晚凌晨2点"
        return one
    if other is Part.NIGHT and one is Part.MORNING:  # "2 in the morning last night"
        return other
    if isinstance(one, Zone) and isinstance(other, Zone) and one.name[0] in "+-":
        return one  # Go prints "+0100 CET"
    raise BadTimeError(SEVERAL_TIMES)


def _range(left: list[Value], right: list[Value]) -> Meaning:
    first, last = _point(left), _point(right)
    if isinstance(first.instant, Ago) and isinstance(last.instant, Ago):
        if last != NOW and first.instant.seconds < last.instant.seconds:  # "20-30 minutes ago"
            first, last = last, first
        return Meaning(Shape.RANGE, first, last)
    first = replace(first, zone=first.zone or last.zone)
    last = replace(last, zone=last.zone or first.zone)
    if isinstance(first.clock, Clock) and isinstance(last.clock, Clock):
        if first.part is None:
            first = replace(first, clock=_with_half_of(first.clock, last.clock))
        # In "11pm to 1am yesterday", the day is that of the whole range, and so of its start.
        day_is_last = last.day is not None and right.index(last.clock) < _index(right, last.day)
        if day_is_last and first.day is None and last.part is None and last.day != DaysBack(0):
            first, last = replace(first, day=last.day), replace(last, day=None)
    return Meaning(Shape.RANGE, first, last)


def _index(values: list[Value], value: Value) -> int:
    return values.index(value) if value in values else len(values)


def _with_half_of(first: Clock, last: Clock) -> Clock:
    """The 2 of "2-3pm" is pm, and the 11 of "11-1pm" is am."""
    if not first.is_open or last.half not in (Half.AM, Half.PM, Half.MIDNIGHT):
        return first
    same_half = (first.hour % 12, first.minute) < (last.hour % 12, last.minute)
    return first._replace(half=Half.PM if same_half == (last.half is Half.PM) else Half.AM)
