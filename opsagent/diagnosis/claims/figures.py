"""The numbers and times in a sentence, and those that a fact bears out."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, tzinfo

from opsagent.domain.evidence import Evidence
from opsagent.util.units import Unit

_FACTOR = "factor"
# Spellings, longest first; what they measure; and the factor to its base unit.
_UNITS = (
    (r"(?:/|per |a |each )min(?:ute)?|[次条个行]?/分钟?", Unit.PER_SECOND, 1 / 60),
    (r"(?:/|per |a |each )s(?:ec(?:ond)?)?|[rq]ps|[次条个]?/秒", Unit.PER_SECOND, 1),
    (r"ms|milliseconds?|毫秒", Unit.SECONDS, 0.001),
    (r"seconds?|secs?|s|秒钟?", Unit.SECONDS, 1),
    (r"minutes?|mins?|分钟", Unit.SECONDS, 60),
    (r"hours?|hrs?|h|个?小时", Unit.SECONDS, 3600),
    (r"%|percent(?:age points?)?", Unit.RATIO, 0.01),
    (r"×|x|-?fold|倍", _FACTOR, 1),
    (r"cores?|核", Unit.CORES, 1),
    *((f"{prefix}ib", Unit.BYTES, 1024**n) for n, prefix in enumerate("kmgt", 1)),
    *((f"{prefix}b", Unit.BYTES, 1000**n) for n, prefix in enumerate("kmgt", 1)),
    (r"bytes|b", Unit.BYTES, 1),
    (r"k|thousand|千", None, 1e3),
    (r"万", None, 1e4),
    (r"million", None, 1e6),
)
_COUNTED_THINGS = r"(?:(?:times|lines|errors|requests|req|timeouts|exceptions|messages) ?)?"
_UNIT = "|".join(f"({spelling})" for spelling, _, _ in _UNITS)
_DIGITS = r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d*\.?\d+"
_FIGURE = re.compile(
    rf"(?<![a-z0-9_.])(?P<rate>每[分秒]钟?\D{{0,6}})?(?P<number>{_DIGITS})"
    rf"(?: ?{_COUNTED_THINGS}(?:{_UNIT})(?![a-z]))?"
)
_CLOCK = re.compile(
    r"(?<![\d:.])(\d{1,2})(?::(\d\d)(?::\d\d)?(?: ?([ap])\.?m\b)?| ?([ap])m\b"
    r"| ?[点时] ?(?:(\d{1,2}) ?分)?)"
)
_DATE = re.compile(r"(\d{4})-(\d\d)-(\d\d)t?|(?:\d{4} ?年 ?)?(\d{1,2}) ?月 ?(\d{1,2}) ?[日号]")
_IDENTIFIER = re.compile(r"(?<![a-z0-9_])(?:[a-z_][a-z_-]*\d[a-z0-9_]*|[1-5]xx)")
_SMALL = [
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
    "thirteen",
    "fourteen",
    "fifteen",
    "sixteen",
    "seventeen",
    "eighteen",
    "nineteen",
]
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_IN_WORDS = {
    **{word: str(value) for value, word in enumerate(_SMALL, 1)},
    **{word: str(10 * value) for value, word in enumerate(_TENS, 2)},
    "doubled": "2x",
    "twice": "2x",
    "tripled": "3x",
    "quadrupled": "4x",
    "halved": "2x",
    "dozens": "40",
    "hundred": "100",
    "hundreds": "300",
    "thousands": "3000",
    "millions": "3000000",
}
# "One" is mostly no figure, and nor is a count of the report's own parts.
_NUMBER_WORD = re.compile(
    rf"\b(?!one\b)({'|'.join(_IN_WORDS)})(?:-({'|'.join(_SMALL[:9])}))?(?=\b|fold)"
    r"(?! (?:sources|signals|agents|workers|findings|actions|steps))"
)
_CHINESE_NUMBER = re.compile(
    r"(?!一[个次点条])[一二两三四五六七八九十百千]+(?=[倍秒毫分次条点万名]|个(?!来源|信号))"
)
_CHINESE_PERCENT = re.compile(r"百分之([一二三四五六七八九十百\d.]+)")
_RANGE = re.compile(
    rf"(\d)(?= ?(?:to|and|–|-|→|到|[升降增]?至) ?(?:{_DIGITS})( ?(?:{_UNIT})(?![a-z])))"
)
# Ratios of rounded figures are this far off; and no rounding excuses more than the second.
_MIN_SLACK, _MAX_SLACK = 0.03, 0.15


@dataclass(frozen=True, slots=True)
class QuotedNumber:
    text: str
    value: float  # in the base unit
    measures: str | None  # None for a bare number
    slack: float = 0.0

    def matches(self, fact: "QuotedNumber") -> bool:
        alike = self.measures == fact.measures
        return alike and abs(self.value - fact.value) <= self.slack + 1e-9 * abs(self.value)


def plain(text: str) -> str:
    """In lower case, with spelt-out numbers as digits."""
    text = unicodedata.normalize("NFKC", text).lower()
    text = _CHINESE_PERCENT.sub(lambda found: f"{_from_chinese(found[1])}%", text)
    return _CHINESE_NUMBER.sub(
        lambda found: _from_chinese(found[0]), _NUMBER_WORD.sub(_from_english, text)
    )


def _from_english(found: re.Match[str]) -> str:
    first = _IN_WORDS[found[1]]
    return first[:-1] + _IN_WORDS[found[2]] if found[2] else first


def identifiers(text: str) -> list[str]:
    """Words with digits in them, such as p99. They name things and are no figures."""
    return _IDENTIFIER.findall(text)


def clock_times(text: str) -> Iterator[tuple[str, set[int]]]:
    """Each with the minutes of the day that it may mean."""
    for found in _CLOCK.finditer(_DATE.sub(" ", text)):
        hour, minute, half = int(found[1]), int(found[2] or found[5] or 0), found[3] or found[4]
        if half:
            hours = {hour % 12 + 12 * (half == "p")}
        else:
            hours = {hour, hour + 12} if re.search("[点时]", found[0]) else {hour}
        yield found[0], {60 * one + minute for one in hours}


def dates(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    for found in _DATE.finditer(text):
        yield found[0], (int(found[2] or found[4]), int(found[3] or found[5]))


def figures(text: str) -> Iterator[QuotedNumber]:
    text = _IDENTIFIER.sub(" ", _CLOCK.sub(" ", _DATE.sub(" ", text)))
    text = _RANGE.sub(r"\1\2", text)  # "from 0.2 to 1.8 s" has one unit for both
    for found in _FIGURE.finditer(text):
        digits = found["number"].replace(",", "")
        spelt = (unit for unit, group in zip(_UNITS, found.groups()[2:], strict=True) if group)
        _, measures, factor = next(spelt, ("", None, 1))
        if found["rate"]:
            measures, factor = Unit.PER_SECOND, 1 / 60 if "分" in found["rate"] else 1
        whole, _, decimals = digits.partition(".")
        last_digit = 10.0 ** (-len(decimals) or min(len(whole) - len(whole.rstrip("0")), 20))
        value = float(digits)
        slack = max(_MIN_SLACK * value, min(last_digit / 2, _MAX_SLACK * value))
        yield QuotedNumber(found[0].strip(), value * factor, measures, slack * factor)


def _from_chinese(numeral: str) -> str:
    if re.search(r"[\d.]", numeral):
        return numeral
    total = digit = 0
    for character in numeral.replace("两", "二"):
        if character in "十百千":
            total, digit = total + (digit or 1) * 10 ** ("十百千".index(character) + 1), 0
        else:
            digit = "一二三四五六七八九".index(character) + 1
    return str(total + digit)


def borne_out(fact: Evidence) -> Iterator[QuotedNumber]:
    """What its statement says, and what follows from its levels and times."""
    for said in figures(plain(fact.statement)):
        yield said
        if said.measures == Unit.PER_SECOND:  # "180 timeouts in each minute"
            yield from figures(re.sub(r"[^\d.,].*", "", said.text))
    measures, factor = {
        Unit.PER_MINUTE: (Unit.PER_SECOND, 1 / 60),
        Unit.BYTES_PER_SECOND: (Unit.BYTES, 1),
        Unit.COUNT: (None, 1),
        Unit.UNKNOWN: (None, 1),
    }.get(fact.unit, (fact.unit, 1))
    levels = [level for level in (fact.before, fact.during) if level is not None]
    for level in [*levels, max(levels, default=0) - min(levels, default=0)]:
        yield QuotedNumber("", level * factor, measures)
    with suppress(ZeroDivisionError, ValueError):
        low, high = sorted(levels)
        for ratio in (high / low, high / low - 1):
            yield QuotedNumber("", ratio, _FACTOR)
        yield QuotedNumber("", high / low, None)  # "8.6 times"
        yield QuotedNumber("", (high - low) / (fact.before or 0), Unit.RATIO)
    if fact.onset and fact.ended:
        yield QuotedNumber("", fact.ended - fact.onset, Unit.SECONDS)


def since_changes(cited: list[Evidence]) -> Iterator[QuotedNumber]:
    """How long after a change each other fact began: exactly, and by the clock's minutes."""
    for changed in (fact.onset for fact in cited if fact.change and fact.onset):
        for began in (fact.onset for fact in cited if fact.onset and not fact.change):
            yield QuotedNumber("", began - changed, Unit.SECONDS)
            yield QuotedNumber("", 60 * (began // 60 - changed // 60), Unit.SECONDS)


def moments_in(cited: list[Evidence], also: list[float], zone: tzinfo) -> list[datetime]:
    instants: list[float | None] = [*also]
    for fact in cited:
        instants += [fact.onset, fact.ended, fact.pattern.first_seen if fact.pattern else None]
    # Half a minute on, for a time that was rounded and not cut.
    return [datetime.fromtimestamp(t + on, zone) for t in instants if t for on in (0, 30)]
