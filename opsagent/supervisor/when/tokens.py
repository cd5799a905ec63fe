"""The pieces that a time is told in, whatever the language."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Connective(Enum):
    """A small word that means something only beside a time."""

    AT = auto()
    ON = auto()
    FILLER = auto()
    SINCE = auto()
    FROM = auto()
    BETWEEN = auto()
    UNTIL = auto()
    THAN = auto()  # what follows is a comparison, not the time asked about
    TO = auto()
    DASH = auto()
    AND = auto()
    # These follow their time.
    ONWARDS = auto()
    BEFOREHAND = auto()
    IN_BETWEEN = auto()
    OR_SO = auto()


class Keyword(Enum):
    NOW = auto()
    SAME_TIME = auto()  # "this time yesterday"


class DayPart(Enum):
    """A part of a day, as hours from that day's start. A night belongs to the day it starts on."""

    WHOLE_DAY = (0, 24)
    SMALL_HOURS = (0, 6)
    MORNING = (0, 12)
    MIDDAY = (11, 14)
    AFTERNOON = (12, 18)
    EVENING = (18, 24)
    NIGHT = (18, 30)


class Half(Enum):
    """What a clock time says about its half of the day."""

    AM = auto()
    PM = auto()
    MIDNIGHT = auto()
    EXACT = auto()  # "03:00", "15:00"
    LIKELY = auto()  # "10:30": the 24-hour clock, unless other words say otherwise
    EITHER = auto()  # "3:30", "3点"
    UNSAID = auto()  # "at 3"


# Named tuples are far quicker to define than dataclasses, but equal any tuple of the same values.
# So a type is a dataclass only where it has the shape of another.


class Clock(NamedTuple):
    hour: int
    minute: int = 0
    second: float = 0
    half: Half = Half.EXACT

    @property
    def is_open(self) -> bool:
        """Whether other words may still put it in either half of the day."""
        return self.half in (Half.LIKELY, Half.EITHER, Half.UNSAID)

    @property
    def hour_of_day(self) -> int:
        halves = {Half.AM: self.hour % 12, Half.PM: self.hour % 12 + 12, Half.MIDNIGHT: 24}
        return halves.get(self.half, self.hour)


class DaysBack(NamedTuple):
    days: int


@dataclass(frozen=True)
class Weekday:
    index: int  # Monday is 0
    weeks_back: int | None = None  # None: the latest
    before_today: bool = False


class Date(NamedTuple):
    year: int | None
    month: int | None
    day: int


@dataclass(frozen=True)
class Epoch:
    seconds: float


class Ago(NamedTuple):
    seconds: float
    days: int | None = None  # set where it was told in whole days, and so may name a day


@dataclass(frozen=True)
class Lasting:
    seconds: float
    until_now: bool  # "the past 2 hours", as against "for 2 hours"


class Zone(NamedTuple):
    name: str


class Unreadable(NamedTuple):
    reason: str


VAGUE = Unreadable("it does not say exactly when")
FUTURE = Unreadable("it is in the future")
NO_SUCH_CLOCK = Unreadable("that is not a time of day")
RELATIVE = Unreadable("it counts from another time")

MIDNIGHT = Clock(0, half=Half.MIDNIGHT)

Day = DaysBack | Weekday | Date
Value = Connective | Keyword | DayPart | Clock | Day | Epoch | Ago | Lasting | Zone | Unreadable


class Trust(Enum):
    """How much company some words need before they count as a time."""

    SURE = auto()
    CUED = auto()  # "sat", "1735077600": after a word such as "on", or beside a sure time
    BESIDE = auto()  # "EST", "night": only beside a sure time
    NUMBER = auto()  # "10": an hour only where it cannot be a quantity


class Token(NamedTuple):
    start: int
    end: int
    values: tuple[Value, ...]
    trust: Trust

    @property
    def link(self) -> Connective | None:
        first = self.values[0]
        return first if isinstance(first, Connective) and len(self.values) == 1 else None


def written_clock(hour: str, minute: int = 0, second: float = 0, *, unpadded: Half) -> Clock:
    """A leading zero, or an hour above 12, shows that the writer uses the 24-hour clock."""
    exact = hour.startswith("0") or int(hour) > 12
    return Clock(int(hour), minute, second, Half.EXACT if exact else unpadded)
