"""Reads the dates and times in a file, however they are written."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from functools import cached_property, lru_cache
from itertools import repeat
from operator import contains
from typing import Any
from zoneinfo import ZoneInfo

from opsagent.sources.files.input import AmbiguousError
from opsagent.util.text import one_line
from opsagent.util.units import DAY

# Anything else is more likely a counter, an offset or a typing error than a time.
_MIN_TIME, _MAX_TIME = 1e8, 1e10
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# Hours east of UTC. An abbreviation with several is read only if --tz has one of them.
ZONE_HOURS: dict[str, tuple[float, ...]] = {
    name: hours
    for names, hours in {
        "Z UTC GMT WET": (0,),
        "CET MET WEST WAT": (1,),
        "CEST MEST EET SAST CAT": (2,),
        "EEST MSK EAT IDT TRT": (3,),
        "IRST": (3.5,),
        "AZT SAMT MUT": (4,),
        "AFT": (4.5,),
        "PKT YEKT UZT": (5,),
        "NPT": (5.75,),
        "OMST BDT": (6,),
        "MMT": (6.5,),
        "WIB ICT KRAT NOVT": (7,),
        "HKT SGT AWST WITA MYT PHT IRKT": (8,),
        "JST KST WIT YAKT": (9,),
        "ACST": (9.5,),
        "AEST VLAT": (10,),
        "ACDT": (10.5,),
        "AEDT": (11,),
        "NZST": (12,),
        "NZDT": (13,),
        "NDT": (-2.5,),
        "ADT BRT ART CLST UYT": (-3,),
        "NST": (-3.5,),
        "EDT CLT VET": (-4,),
        "EST CDT COT PET": (-5,),
        "MDT": (-6,),
        "MST PDT": (-7,),
        "PST AKDT": (-8,),
        "AKST": (-9,),
        "HST": (-10,),
        "AST": (-4, 3),
        "BST": (1, 6),
        "CST": (-6, -5, 8),
        "GST": (4, -2),
        "IST": (1, 2, 5.5),
        "SST": (-11, 8),
    }.items()
    for name in names.split()
}
ZONE_NAME = (
    r"(?:Africa|America|Asia|Atlantic|Australia|Europe|Indian|Pacific|Etc|US)/[A-Z][\w/+-]++"
)
_ZONE_NAME = re.compile(rf" ?\[?({ZONE_NAME})\]?")
_CLOCK = re.compile(
    r"(?:[T_:@-]|,? +(?:at |- |@ )?)(\d\d?):(\d\d?)(?::(\d\d?)(?:([.,:])(\d+))?)?\s?([AP]M)?"
    r" ?([A-Z]{1,5})? ?(?:([-+])(\d\d?):?(\d\d)?)?(?: [A-Z]{3,5})?( \d{4})?$"
)
_SECONDS = re.compile(r"(?<=\d:\d\d:)[0-5]\d(?:[.,]\d++|(?![:\d]))")
_COMPACT = re.compile(r"(\d\d)(\d\d)(\d\d) (\d\d)(\d\d)(\d\d)")
_WEEKDAY = re.compile(r"^(?:MON|TUE|WED|THU|FRI|SAT|SUN)[A-Z]*,? +")
_DATE_PART = re.compile(r"(\d+)(?:ST|ND|RD|TH)?|([A-Z]+)")
_YEAR_LAST = re.compile(r"(?<![\d/-])(\d\d?)[/-](\d\d?)[/-](?:\d\d){1,2},?[ T]+\d\d?:\d\d")


class Dates:
    """Parses the times in one file."""

    def __init__(
        self, zone: tzinfo, modified: float, lines: Callable[[], Iterable[str]] = tuple
    ) -> None:
        """`modified` gives the year where a time has none. `lines` may show the day/month order."""
        self.assumed_years: set[int] = set()
        self._zone, self._modified, self._lines = zone, modified, lines
        self._day = lru_cache(maxsize=256)(self._read_day)
        self._read_text = lru_cache(maxsize=256)(self.read)  # many lines share a second
        self._minute = lru_cache(maxsize=256)(self._written_time)
        # Loggers write 26/03/17 with the year first or last, but spreadsheets only last.
        self.year_may_come_first = False
        self.year_comes_first: bool | None = None

    @cached_property
    def in_utc(self) -> "Dates":
        """The parser for a field whose name says that it is in UTC."""
        return Dates(UTC, self._modified, self._lines)

    def read(self, value: object) -> float:
        """Return the value in Unix seconds, or raise ValueError."""
        try:
            if isinstance(value, str) and (
                ":" in value or "T" in value or "-" in value or _COMPACT.fullmatch(value)
            ):
                instant = self._calendar_time(value)
            else:
                instant = _unix_time(value)
        except AmbiguousError:
            raise
        except (TypeError, ValueError, OverflowError):
            instant = math.nan
        if not _MIN_TIME <= instant < _MAX_TIME:
            raise ValueError(f"{one_line(str(value), 40)!r} is not a date and time")
        return instant

    def read_all(self, values: Sequence[Any]) -> list[float]:
        """Parse many values. It is fastest if all are Unix times, or all are ISO 8601."""
        try:
            first = values[0]
            is_unix = not isinstance(first, str) or (first.isdigit() and "".join(values).isdigit())
            times = _unix_times(values) if is_unix else self._iso_times(values)
            if min(times) >= _MIN_TIME and max(times) < _MAX_TIME and math.isfinite(sum(times)):
                return times
        except (TypeError, ValueError, OverflowError, IndexError):
            pass
        return list(map(self._read_text if set(map(type, values)) == {str} else self.read, values))

    def _iso_times(self, values: Sequence[str]) -> list[float]:
        if not all(map(contains, values, repeat(":"))):  # bare digits can pass for an ISO date
            raise ValueError("no clock time")
        combine, zone = datetime.combine, self._zone
        return [
            (moment if moment.tzinfo else combine(moment, moment.time(), zone)).timestamp()
            for moment in map(datetime.fromisoformat, values)
        ]

    def _calendar_time(self, text: str) -> float:
        if compact := _COMPACT.fullmatch(text):
            text = compact.expand(r"20\1-\2-\3 \4:\5:\6")
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            if not (seconds := _SECONDS.search(text)):
                return self._written_time(text)
            minute = self._minute(f"{text[: seconds.start()]}00{text[seconds.end() :]}")
            return minute + float(seconds[0].replace(",", "."))
        return datetime.combine(moment, moment.time(), moment.tzinfo or self._zone).timestamp()

    def _written_time(self, text: str) -> float:
        zone = self._zone
        if named := _ZONE_NAME.search(text):
            zone, text = _zone_named(named[1]), text.replace(named[0], "")
        text = " ".join(text.replace("(", " ").replace(")", " ").split()).upper()
        if len(text) > 80 or not (clock := _CLOCK.search(text)):
            raise ValueError(text)
        hours, minutes, seconds, mark, fraction, ampm, name, sign, *offset, year = clock.groups()
        day = self._day(text[: clock.start()] + (year or ""))
        hour = int(hours) % 12 + 12 * (ampm == "PM") if ampm else int(hours)
        # After a colon come milliseconds, which need not be padded.
        digits = (fraction or "").rjust(3 if mark == ":" else 0, "0")
        moment = datetime(*day, hour, int(minutes), int(seconds or 0), tzinfo=zone)
        if sign:
            east = int(sign + "1") * (int(offset[0]) + int(offset[1] or 0) / 60)
            moment = moment.replace(tzinfo=_fixed_zone(east))
        elif name:
            moment = _in_named_zone(moment, name)
        return moment.timestamp() + float(f"0.{digits}")

    def _read_day(self, text: str) -> tuple[int, int, int]:
        parts = _DATE_PART.findall(_WEEKDAY.sub("", text))
        digits = [number for number, _ in parts if number]
        numbers = list(map(int, digits))
        match [MONTHS.index(word[:3].lower()) + 1 for _, word in parts if word], numbers:
            case [month], [day]:
                return self._in_latest_year(month, day)
            case [], [month_and_day] if len(digits[0]) == 4:  # klog's MMDD
                return self._in_latest_year(*divmod(month_and_day, 100))
            case [], [date] if len(digits[0]) == 8:
                return date // 10_000, date // 100 % 100, date % 100
            case [], [month, day] if "-" in text:
                return self._in_latest_year(month, day)
            case ([month], [year, day]) | ([], [year, month, day]) if len(digits[0]) == 4:
                return year, month, day
            case [month], [day, year]:
                return _year(year), month, day
            case [], [year, month, day] if self._is_year_first(year, month, day, text):
                return _year(year), month, day
            case [], [first, second, year]:
                day_first = "." in text or self._is_day_first(first, second, text)
                return (_year(year), second, first) if day_first else (_year(year), first, second)
        raise ValueError(text)

    def _in_latest_year(self, month: int, day: int) -> tuple[int, int, int]:
        # Allow one more day, as the writer's time zone may be ahead.
        latest = datetime.fromtimestamp(self._modified + DAY, self._zone)
        year = latest.year - ((month, day) > (latest.month, latest.day))
        self.assumed_years.add(year)
        return year, month, day

    def _is_year_first(self, first: int, middle: int, last: int, text: str) -> bool:
        """Decide once for a file, by which end of a date such as 26/03/17 is the later year."""
        if self.year_comes_first is None:
            this_year = datetime.fromtimestamp(self._modified + DAY, self._zone).year % 100
            possible = self.year_may_come_first and "." not in text and middle <= 12 and last <= 31
            is_later = last <= first <= this_year or first <= this_year < last
            self.year_comes_first = possible and is_later
        return self.year_comes_first

    def _is_day_first(self, first: int, second: int, text: str) -> bool:
        if first == second or min(first, second) > 12:
            return True
        if self._day_comes_first is None and max(first, second) <= 12:
            raise AmbiguousError(
                f"{text} may have the day or the month first, and no other line settles it",
                "Write the dates year first, as in 2026-04-03.",
            )
        return first > 12 if self._day_comes_first is None else self._day_comes_first

    @cached_property
    def _day_comes_first(self) -> bool | None:
        for line in self._lines():
            if date := _YEAR_LAST.search(line):
                first, second = int(date[1]), int(date[2])
                if (first > 12) != (second > 12):
                    return first > 12
        return None


def _unix_times(values: Sequence[Any]) -> list[float]:
    """Parse numbers, or strings of digits, that all have the unit of the first."""
    numbers = list(map(int, values)) if isinstance(values[0], str) else values
    per_second = round(numbers[0] / (_unix_time(numbers[0]) or 1))
    return [number / (per_second or 1) for number in numbers]


def _unix_time(value: object) -> float:
    if isinstance(value, str) and "," in value:  # a spreadsheet's grouping or decimal comma
        value = value.replace(",", "" if value.count(",") > 1 else ".")
        if "E" in value.upper():
            raise ValueError("rounded away by a spreadsheet")
    instant = float(value)  # type: ignore[arg-type]
    if not _MAX_TIME * 10 <= instant < 1e19:
        return instant
    # Nanoseconds have more digits than a float.
    exact = int(value) if isinstance(value, int | str) and str(value).isdigit() else instant
    return exact / (10**3 if instant < 1e14 else 10**6 if instant < 1e17 else 10**9)


@lru_cache(maxsize=64)
def _fixed_zone(hours: float) -> tzinfo:
    return timezone(timedelta(hours=hours))


def _zone_named(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        fix = "Write an offset such as +01:00 instead."
        raise AmbiguousError(f"{name} is not a known time zone", fix) from None


def _in_named_zone(moment: datetime, name: str) -> datetime:
    """Apply a zone's abbreviation. `moment` is in the run's zone, which may settle its meaning."""
    for local in (moment, moment.replace(fold=1)):
        if local.tzname() == name:
            return local
    hours = ZONE_HOURS.get(name, ())
    if len(hours) == 1:
        return moment.replace(tzinfo=_fixed_zone(hours[0]))
    if moment.utcoffset() in [timedelta(hours=east) for east in hours]:
        return moment
    problem = "may be one of several time zones" if hours else "is not a known time zone"
    raise AmbiguousError(f"{name} {problem}", "Give the one meant with --tz.")


def _year(year: int) -> int:
    return year + 2000 if year < 100 else year
