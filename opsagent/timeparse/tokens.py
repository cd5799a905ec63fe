"""The tokens that a time is written in, the rules that match them, and parsers for numbers."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from opsagent.errors import UsageError
from opsagent.util.units import DAY, HOUR, MINUTE

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# Each character maps to exactly one, so that positions do not move.
_FOLDED_CHARACTERS = _FULL_WIDTH | str.maketrans(
    "–—−‐‑〜’。∶點時鐘個週號後過現這從來兩間幾剛禮鍾",
    "-----~'.:点时钟个周号后过现这从来两间几刚礼钟",
)
_LOWER_CASE = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}

_MAX_QUOTE_LENGTH = 80

_WEEK = 7 * DAY
_ONES = "one|two|three|four|five|six|seven|eight|nine"
HOUR_WORDS = f"{_ONES}|ten|eleven|twelve"
_TEENS = "thirteen|fourteen|fifteen|sixteen|seventeen|eighteen|nineteen"
_TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_NUMBER_WORDS = {
    **{word: value for value, word in enumerate(f"{HOUR_WORDS}|{_TEENS}".split("|"), start=1)},
    **{word: 10 * value for value, word in enumerate(_TENS.split("|"), start=2)},
    "a": 1,
    "an": 1,
}
_UNIT_SECONDS = {"s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": _WEEK}
UNIT = r"(?:sec(?:ond)?s?|min(?:ute)?s?|h(?:ou)?rs?|days?|w(?:ee)?ks?)"
_FRACTION = r"(?:[ -](?:and|&)[ -]a[ -](?:half|quarter)| 1/2| ?½)"
_ENGLISH_AMOUNT = (
    rf"(?:\d{{1,30}}(?:\.\d{{1,9}})?{_FRACTION}?[ -]?(?:{UNIT}|[smhdw])"
    rf"|(?:(?:{_TENS})(?:[ -](?:{_ONES}))?|{_TEENS}|{HOUR_WORDS}|an?){_FRACTION}? {UNIT}"
    r"|(?:a )?(?:half|1/2|(?:three quarters|quarter)(?: of)?)"
    r"(?: an?)?[ -](?:hour|day|minute))(?![a-z])"
)
ENGLISH_DURATION = rf"(?:(?:,? and |,? )?{_ENGLISH_AMOUNT}){{1,4}}{_FRACTION}?"
# After "the last", one of a unit needs no number: "hour and a half", "hour and 10 minutes".
ENGLISH_UNCOUNTED = rf"(?:hour|hr|minute|min|day)(?: (?:and )?{_ENGLISH_AMOUNT}|{_FRACTION})?"
_CHINESE_DIGITS = {digit: value for value, digit in enumerate("零一二三四五六七八九")} | {
    "两": 2,
    "〇": 0,
}
NUMERAL = "[零〇一二两三四五六七八九十百]"
_CHINESE_UNITS = {
    "秒": 1,
    "分": MINUTE,
    "刻": 15 * MINUTE,
    "小时": HOUR,
    "钟头": HOUR,
    "天": DAY,
    "日": DAY,
    "周": _WEEK,
    "星期": _WEEK,
    "礼拜": _WEEK,
    "min": MINUTE,
    **_UNIT_SECONDS,
}
_CHINESE_AMOUNT = (
    rf"(\d{{1,30}}(?:\.\d{{1,9}})?|{NUMERAL}{{1,5}}|半)个?(半)?个?"
    rf"({'|'.join(_CHINESE_UNITS)})(?![a-z])钟?(半)?"
)
CHINESE_DURATION = rf"(?:{_CHINESE_AMOUNT}零?){{1,4}}"


class Connective(Enum):
    """A small word, such as "at" or "since", that only has meaning next to a time."""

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
    """What a time of day says about whether it is am or pm."""

    AM = auto()
    PM = auto()
    MIDNIGHT = auto()
    EXACT = auto()  # "03:00", "15:00"
    LIKELY = auto()  # "10:30": the 24-hour clock, unless other words say otherwise
    EITHER = auto()  # "3:30", "3点"
    UNSAID = auto()  # "at 3"


# Named tuples are much faster to define than dataclasses, but equal any tuple of the same values.
# A type below is therefore a dataclass only if it could compare equal to another type.


class Clock(NamedTuple):
    hour: int
    minute: int = 0
    second: float = 0
    half: Half = Half.EXACT

    @property
    def is_open(self) -> bool:
        """Whether other words may still make it either am or pm."""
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
    weeks_back: int | None = None  # None means the most recent one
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
    days: int | None = None  # set if it was given in whole days, so it may mean a calendar day


@dataclass(frozen=True)
class Lasting:
    seconds: float
    until_now: bool  # "the past 2 hours", as against "for 2 hours"


@dataclass(frozen=True)
class Offset:
    """A distance from another time. "Two hours after" has equal ends; "the hour before" has not."""

    start: float
    end: float
    looks_back: bool = False  # the other time was named before it: "20 minutes later"


class Zone(NamedTuple):
    name: str


class Unreadable(NamedTuple):
    """Words that are meant as a time, but cannot be used as one."""

    reason: str


VAGUE = Unreadable("it does not say exactly when")
FUTURE = Unreadable("it is in the future")
NO_SUCH_CLOCK = Unreadable("that is not a time of day")
RELATIVE = Unreadable("it is relative to another time")

MIDNIGHT = Clock(0, half=Half.MIDNIGHT)

Day = DaysBack | Weekday | Date
_Length = Ago | Lasting | Offset
Value = Connective | Keyword | DayPart | Clock | Day | Epoch | _Length | Zone | Unreadable


class Trust(Enum):
    """How much context a token needs before it counts as a time."""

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
    def connective(self) -> Connective | None:
        first = self.values[0]
        return first if isinstance(first, Connective) and len(self.values) == 1 else None


def written_clock(hour: str, minute: int = 0, second: float = 0, *, unpadded: Half) -> Clock:
    """Build a `Clock`. A leading zero or an hour above 12 means the 24-hour clock."""
    exact = hour.startswith("0") or int(hour) > 12
    return Clock(int(hour), minute, second, Half.EXACT if exact else unpadded)


Match = re.Match[str]
_MatchReader = Callable[[Match], list[Value]]


class TokenRule(NamedTuple):
    pattern: str
    read: _MatchReader
    trust: Trust
    # Compiling patterns is the main cost, so a rule is skipped unless the text has one of these.
    needs: list[str]
    cased: bool = False


class TokenRules(list[TokenRule]):
    """Token rules. The leftmost match wins, then the longest, then a sure one, then the first."""

    def reads(
        self, pattern: str, trust: Trust = Trust.SURE, *, needs: str = "", cased: bool = False
    ) -> Callable[[_MatchReader], _MatchReader]:
        """Return a decorator that adds a rule. The decorated function turns a match into values."""

        def add(read: _MatchReader) -> _MatchReader:
            self.append(TokenRule(pattern, read, trust, needs.split(), cased))
            return read

        return add

    def means(
        self, pattern: str, *values: Value, trust: Trust = Trust.SURE, needs: str = ""
    ) -> None:
        """Add a rule whose pattern always gives the same values."""
        self.reads(pattern, trust, needs=needs)(lambda _: list(values))

    def words(self, words: str, *values: Value, trust: Trust = Trust.SURE) -> None:
        """Add a rule for fixed wordings, which are separated by "|"."""
        wordings = sorted(words.split("|"), key=len, reverse=True)
        pattern = "|".join(wordings)
        bounded = rf"\b(?:{pattern})\b" if words.isascii() else pattern
        self.append(TokenRule(bounded, lambda _: list(values), trust, wordings))


class Folded:
    """Text in one spelling, so that patterns need not allow for the others.

    `text` is lower case and half width, with single spaces, and none next to Chinese characters.
    `cased` is the same with its capitals. Each correction replaces a range of the original.
    """

    def __init__(self, original: str, corrections: Iterable[tuple[int, int, str]] = ()) -> None:
        self.original = original
        spelled = list(original.translate(_FOLDED_CHARACTERS))
        ends = {}
        for start, end, meant in corrections:
            spelled[start:end] = [meant, *[""] * (end - start - 1)]
            ends[start] = end
        pieces: list[str] = []
        self._origins: list[tuple[int, int]] = []
        after_space = False
        for at, piece in enumerate(spelled):
            if piece.isspace():
                after_space = True
            elif piece:
                if after_space and pieces and not any(map(_is_chinese, (pieces[-1][-1], piece[0]))):
                    pieces.append(" ")
                    self._origins.append((at - 1, at))
                pieces.append(piece)
                self._origins += [(at, ends.get(at, at + 1))] * len(piece)
                after_space = False
        self.cased = "".join(pieces)
        self.text = self.cased.translate(_LOWER_CASE)

    def origin(self, start: int, end: int) -> slice:
        """Map a range of the folded text back to the original."""
        return slice(self._origins[start][0], self._origins[end - 1][1])

    def quote(self, start: int, end: int) -> str:
        """Quote a range as the user typed it."""
        return quote(self.original[self.origin(start, end)])

    def before(self, position: int) -> str:
        """Return the text just before a position. It is cut short to keep parsing time linear."""
        return self.text[max(0, position - 60) : position]

    def after(self, position: int) -> str:
        return self.text[position : position + 40]


class BadTimeError(Exception):
    """The reason why a time cannot be used. `as_usage_error` adds the user's words and a fix."""


def quote(words: str) -> str:
    """Quote the user's words for an error message, shortened and without control characters."""
    shown = "".join(char if char.isprintable() else " " for char in words[:_MAX_QUOTE_LENGTH])
    return f'"{shown}…"' if len(words) > _MAX_QUOTE_LENGTH else f'"{shown}"'


@contextmanager
def as_usage_error(what: str, fix: str) -> Iterator[None]:
    """Turn a `BadTimeError` in the block into a `UsageError` about `what`."""
    try:
        yield
    except BadTimeError as reason:
        raise UsageError(f"Cannot use {what}: {reason}.", fix) from None


def english_number(words: str) -> float:
    if words[0].isdigit():
        return float(words)
    return sum(_NUMBER_WORDS[word] for word in re.split("[ -]", words))


def english_seconds(words: str) -> float:
    """Return the seconds in a match of `ENGLISH_DURATION`, `ENGLISH_UNCOUNTED` or a bare `UNIT`."""
    total, count, unit = 0.0, 0.0, 0
    spelled = words.replace("-", " ").replace("1/2", "half").replace("½", " half")
    spelled = re.sub(r"(?:\ba )?half(?: an?\b)?", "0.5", spelled)
    spelled = re.sub(r"three quarters(?: of)?(?: an?\b)?", "0.75", spelled)
    spelled = re.sub(r"(?:\ba )?quarter(?: of)?(?: an?\b)?", "0.25", spelled)
    counted = False
    for piece in re.findall(r"[\d.]+|[a-z]+", spelled):
        if piece[0].isdigit() or piece in _NUMBER_WORDS:
            count, counted = count + english_number(piece), True
        elif piece != "and":
            unit = _UNIT_SECONDS[piece[0]]
            total += unit * (count if counted else 1)
            count, counted = 0, False
    return total + count * unit  # any count left over is the half in "an hour and a half"


def chinese_number(numeral: str) -> float:
    if numeral[0].isdigit():
        return float(numeral)
    total = pending = 0
    for char in numeral:
        if char in _CHINESE_DIGITS:
            pending = 10 * pending + _CHINESE_DIGITS[char]
        else:
            total, pending = total + (pending or 1) * (10 if char == "十" else 100), 0
    return total + pending


def chinese_seconds(words: str) -> float:
    total = 0.0
    for number, half_before, unit, half_after in re.findall(_CHINESE_AMOUNT, words):
        count = 0.5 if number == "半" else chinese_number(number)
        total += (count + (0.5 if half_before or half_after else 0)) * _CHINESE_UNITS[unit]
    return total


def ago(seconds: float, words: str) -> Ago:
    """Build an `Ago`, with its number of days if the words counted whole days or weeks."""
    in_days = seconds % DAY == 0 and re.search(r"day|\d ?[dw]|week|wk|天|日|周|星期|礼拜", words)
    return Ago(seconds, int(seconds // DAY) if in_days else None)


def _is_chinese(char: str) -> bool:
    return "\u3007" <= char <= "\u9fff"
