"""What the values of one phrase mean together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from opsagent.supervisor.when.refusal import BadTimeError
from opsagent.supervisor.when.tokens import (
    Ago,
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
    Unreadable,
    Value,
    Weekday,
    Zone,
)

SEVERAL_TIMES = "that is more than one time"
_JOINS = (Connective.UNTIL, Connective.TO, Connective.DASH, Connective.AND)


@dataclass(frozen=True)
class Point:
    """An instant, a time on a wall clock, or a day or a part of one."""

    instant: Epoch | Ago | None = None
    day: Day | None = None
    part: DayPart | None = None
    clock: Clock | Keyword | None = None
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


class PhraseKind(Enum):
    AT = auto()
    SINCE = auto()
    UNTIL = auto()
    RANGE = auto()
    RECENT = auto()


class PhraseMeaning(NamedTuple):
    shape: PhraseKind
    point: Point = NOW
    last: Point = NOW  # where a range ends
    seconds: float = 0  # how long it lasted, where that is said


def parse(values: Sequence[Value]) -> PhraseMeaning:
    for value in values:
        if isinstance(value, Unreadable):
            raise BadTimeError(value.reason)
    lengths = {value for value in values if isinstance(value, Lasting)}
    rest: list[Value] = [value for value in values if not isinstance(value, Lasting)]
    seconds = max((length.seconds for length in lengths), default=0)
    said = {value for value in rest if not isinstance(value, Connective | Zone)}
    if any(length.until_now for length in lengths) or (lengths and said <= {Keyword.NOW}):
        if len(lengths) > 1 or not said <= {Keyword.NOW, DaysBack(0)}:
            raise BadTimeError(SEVERAL_TIMES)
        return PhraseMeaning(PhraseKind.RECENT, seconds=seconds)
    if sides := _sides(rest):
        return _range(*sides)
    point = _point(rest)
    return PhraseMeaning(_shape(rest, point), point, seconds=seconds)


def _shape(values: list[Value], point: Point) -> PhraseKind:
    if Connective.SINCE in values or Connective.ONWARDS in values:
        return PhraseKind.SINCE
    if Connective.UNTIL in values or Connective.BEFOREHAND in values:
        return PhraseKind.UNTIL
    if point.is_stretch:
        return PhraseKind.AT  # "errors from yesterday"
    if Connective.BETWEEN in values:
        raise BadTimeError("the range has only one end that can be read")
    return PhraseKind.SINCE if Connective.FROM in values else PhraseKind.AT


def _says_when(values: list[Value]) -> bool:
    return any(not isinstance(value, Connective | Zone) for value in values)


def _sides(values: list[Value]) -> tuple[list[Value], list[Value]] | None:
    """The two ends, if this is a range."""
    times = [at for at, value in enumerate(values) if _says_when([value])]
    inner = range(times[0], times[-1]) if times else range(0)
    between = Connective.BETWEEN in values or Connective.IN_BETWEEN in values
    for join in _JOINS:
        at = next((at for at in inner if values[at] is join), None)
        if at is None or (join is Connective.AND and not between):
            continue
        left, right = values[:at], values[at + 1 :]
        if join is not Connective.DASH or _point(left).is_stretch == _point(right).is_stretch:
            return left, right
        if Keyword.NOW in right:  # otherwise "yesterday - 3pm", or "yesterday ~3pm"
            return left, right
    return None


def _point(values: list[Value]) -> Point:
    if not _says_when(values):
        raise BadTimeError("it names no time")
    slots: dict[str, Any] = {}
    for value in values:
        if not isinstance(value, Connective) and value is not Keyword.NOW:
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
    if isinstance(value, Clock | Keyword):
        return "clock"
    if isinstance(value, DayPart):
        return "part"
    return "zone" if isinstance(value, Zone) else "day"


def _agreed(one: Value, other: Value) -> Value:
    if one == other:
        return one
    if {type(one), type(other)} == {Weekday, Date}:  # "Tue, 24 Dec"
        return one if isinstance(one, Date) else other
    if one is DayPart.NIGHT and other in (DayPart.SMALL_HOURS, DayPart.MORNING):  # "昨晚凌晨2点"
        return one
    if other is DayPart.NIGHT and one is DayPart.MORNING:  # "2 in the morning last night"
        return other
    if isinstance(one, Zone) and isinstance(other, Zone) and one.name[0] in "+-":
        return one  # Go prints "+0100 CET"
    raise BadTimeError(SEVERAL_TIMES)


def _range(left: list[Value], right: list[Value]) -> PhraseMeaning:
    first, last = _point(left), _point(right)
    if isinstance(first.instant, Ago) and isinstance(last.instant, Ago):
        if last != NOW and first.instant.seconds < last.instant.seconds:  # "20-30 minutes ago"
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
    """The 2 of "2-3pm" is pm, and the 11 of "11-1pm" is am."""
    if not first.is_open or last.half not in (Half.AM, Half.PM, Half.MIDNIGHT):
        return first
    same_half = (first.hour % 12, first.minute) < (last.hour % 12, last.minute)
    return first._replace(half=Half.PM if same_half == (last.half is Half.PM) else Half.AM)
