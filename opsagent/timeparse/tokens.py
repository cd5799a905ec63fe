"""The tokens that a time is written in, and the rules that match them."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from opsagent.errors import UsageError
from opsagent.util.units import DAY, HOUR, MINUTE

_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
# One character for one, so that positions hold.
_SPELLING = _FULL_WIDTH | str.maketrans(
    "–—−‐‑〜’。∶點時鐘個週號後過現這從來兩間幾剛禮鍾",
    "-----~'.:点时钟个周号后过现这从来两间几刚礼钟",
)
_LOWER_CASE = {code: code + 32 for code in range(ord("A"), ord("Z") + 1)}

_MAX_QUOTE_LENGTH = 80

WEEK = 7 * DAY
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
_UNITS = {"s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": WEEK}
UNIT = r"(?:sec(?:ond)?s?|min(?:ute)?s?|h(?:ou)?rs?|days?|w(?:ee)?ks?)"
_FRACTION = r"(?:[ -](?:and|&)[ -]a[ -](?:half|quarter)| 1/2| ?½)"
_AMOUNT = (
    rf"(?:\d{{1,30}}(?:\.\d{{1,9}})?{_FRACTION}?[ -]?(?:{UNIT}|[smhdw])"
    rf"|(?:(?:{_TENS})(?:[ -](?:{_ONES}))?|{_TEENS}|{HOUR_WORDS}|an?){_FRACTION}? {UNIT}"
    r"|(?:a )?(?:half|1/2|quarter(?: of)?)(?: an?)?[ -](?:hour|day|minute))(?![a-z])"
)
ENGLISH = rf"(?:(?:,? and |,? )?{_AMOUNT}){{1,4}}{_FRACTION}?"
# After "the last", one of a unit needs no number: "hour and a half", "hour and 10 minutes".
ENGLISH_UNCOUNTED = rf"(?:hour|hr|minute|min|day)(?: (?:and )?{_AMOUNT}|{_FRACTION})?"
_DIGITS = {digit: value for value, digit in enumerate("零一二三四五六七八九")} | {"两": 2, "〇": 0}
NUMERAL = "[零〇一二两三四五六七八九十百]"
_CHINESE_UNITS = {
    "秒": 1,
    "分": MINUTE,
    "刻": 15 * MINUTE,
    "小时": HOUR,
    "钟头": HOUR,
    "天": DAY,
    "日": DAY,
    "周": WEEK,
    "星期": WEEK,
    "礼拜": WEEK,
    "min": MINUTE,
    **_UNITS,
}
_CHINESE_AMOUNT = (
    rf"(\d{{1,30}}(?:\.\d{{1,9}})?|{NUMERAL}{{1,5}}|半)个?(半)?个?"
    rf"({'|'.join(_CHINESE_UNITS)})(?![a-z])钟?(半)?"
)
CHINESE = rf"(?:{_CHINESE_AMOUNT}零?){{1,4}}"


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


Match = re.Match[str]
Reader = Callable[[Match], list[Value]]


class TokenRule(NamedTuple):
    pattern: str
    read: Reader
    trust: Trust
    # Compiling is most of the cost of a run, so a rule is skipped unless the text has one of these.
    needs: list[str]
    cased: bool = False


class TokenRules(list[TokenRule]):
    """The leftmost match wins, then the longest, then the rule that was added first."""

    def reads(
        self, pattern: str, trust: Trust = Trust.SURE, *, needs: str = "", cased: bool = False
    ) -> Callable[[Reader], Reader]:
        def add(read: Reader) -> Reader:
            self.append(TokenRule(pattern, read, trust, needs.split(), cased))
            return read

        return add

    def means(
        self, pattern: str, *values: Value, trust: Trust = Trust.SURE, needs: str = ""
    ) -> None:
        self.reads(pattern, trust, needs=needs)(lambda _: list(values))

    def words(self, words: str, *values: Value, trust: Trust = Trust.SURE) -> None:
        """Fixed wordings, separated by "|"."""
        wordings = sorted(words.split("|"), key=len, reverse=True)
        pattern = "|".join(wordings)
        bounded = rf"\b(?:{pattern})\b" if words.isascii() else pattern
        self.append(TokenRule(bounded, lambda _: list(values), trust, wordings))


def is_chinese(char: str) -> bool:
    return "\u3007" <= char <= "\u9fff"


class Folded:
    """`text` is lower case and half width, with single spaces, and none beside Chinese."""

    def __init__(self, original: str) -> None:
        self.original = original
        spelled = original.translate(_SPELLING)
        pieces: list[str] = []
        self._origins: list[int] = []
        for word in re.finditer(r"\S+", spelled):
            if pieces and not is_chinese(pieces[-1][-1]) and not is_chinese(word[0][0]):
                pieces.append(" ")
                self._origins.append(word.start() - 1)
            pieces.append(word[0])
            self._origins.extend(range(*word.span()))
        self.cased = "".join(pieces)
        self.text = self.cased.translate(_LOWER_CASE)

    def origin(self, start: int, end: int) -> slice:
        return slice(self._origins[start], self._origins[end - 1] + 1)

    def before(self, position: int) -> str:
        """The last few words. Bounded, so that work stays linear in the length of the text."""
        return self.text[max(0, position - 60) : position]

    def after(self, position: int) -> str:
        return self.text[position : position + 40]


class BadTimeError(Exception):
    """Why a time cannot be used. Whoever holds the user's words adds them, with `refusing`."""


def quote(words: str) -> str:
    shown = "".join(char if char.isprintable() else " " for char in words[:_MAX_QUOTE_LENGTH])
    return f'"{shown}…"' if len(words) > _MAX_QUOTE_LENGTH else f'"{shown}"'


@contextmanager
def refusing(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except BadTimeError as reason:
        raise UsageError(f"Cannot use {what}: {reason}.", fix) from None


def english_number(words: str) -> float:
    if words[0].isdigit():
        return float(words)
    return sum(_NUMBER_WORDS[word] for word in re.split("[ -]", words))


def english_seconds(words: str) -> float:
    """The length of a match of `ENGLISH` or `ENGLISH_UNCOUNTED`, or of a `UNIT` alone."""
    total, count, unit = 0.0, 0.0, 0
    spelled = words.replace("-", " ").replace("1/2", "half").replace("½", " half")
    spelled = re.sub(r"(?:\ba )?half(?: an?\b)?", "0.5", spelled)
    spelled = re.sub(r"(?:\ba )?quarter(?: of)?(?: an?\b)?", "0.25", spelled)
    counted = False
    for piece in re.findall(r"[\d.]+|[a-z]+", spelled):
        if piece[0].isdigit() or piece in _NUMBER_WORDS:
            count, counted = count + english_number(piece), True
        elif piece != "and":
            unit = _UNITS[piece[0]]
            total += unit * (count if counted else 1)
            count, counted = 0, False
    return total + count * unit  # what is left over is the half of "an hour and a half"


def chinese_number(numeral: str) -> float:
    if numeral[0].isdigit():
        return float(numeral)
    total = pending = 0
    for char in numeral:
        if char in _DIGITS:
            pending = 10 * pending + _DIGITS[char]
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
    in_days = seconds % DAY == 0 and re.search(r"day|\d ?[dw]|week|wk|天|日|周|星期|礼拜", words)
    return Ago(seconds, int(seconds // DAY) if in_days else None)
