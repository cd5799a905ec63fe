"""Reads the numbers, times and dates in a sentence, in English or Chinese."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass

from opsagent.util.units import Unit

FACTOR = "factor"
# Each row has a unit's spellings (longest first), what it may measure, and its size in base units.
_UNITS: tuple[tuple[str, tuple[str | None, ...], float], ...] = (
    (r"(?:/|per |a |each |every )min(?:ute)?|[次条个行]?[/每]分钟?", (Unit.PER_SECOND,), 1 / 60),
    (r"(?:/|per |a |each |every )s(?:ec(?:ond)?)?|[rq]ps|[次条个]?[/每]秒", (Unit.PER_SECOND,), 1),
    (r"ms|milliseconds?|毫秒", (Unit.SECONDS,), 0.001),
    (r"seconds?|secs?|s|秒钟?", (Unit.SECONDS,), 1),
    (r"minutes?|mins?|分钟", (Unit.SECONDS,), 60),
    (r"hours?|hrs?|h|个?小时", (Unit.SECONDS,), 3600),
    (r"%|percent(?:age points?)?|个百分点", (Unit.RATIO,), 0.01),
    (r"×|x|fold|倍", (FACTOR,), 1),
    (r"times", (FACTOR, None), 1),
    (r"cores?|核", (Unit.CORES,), 1),
    *((f"{prefix}ib", (Unit.BYTES,), 1024**n) for n, prefix in enumerate("kmgt", 1)),
    *((f"{prefix}b", (Unit.BYTES,), 1000**n) for n, prefix in enumerate("kmgt", 1)),
    (r"bytes|b", (Unit.BYTES,), 1),
    (r"k|thousand|千", (None,), 1e3),
    (r"万", (None,), 1e4),
    (r"million", (None,), 1e6),
)
_UNIT = "|".join(f"({spelling})" for spelling, _, _ in _UNITS)
_DIGITS = r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d*\.?\d+"
_OVER = r"(?:over|above|more than|at least|upwards of|exceed(?:s|ed|ing)?) |超过了? ?|逾"
_UNDER = r"(?:under|below|less than|fewer than|within) |不[到足] ?|低于 ?"
_FIGURE = re.compile(
    rf"(?P<rate>每[分秒]钟?[^\d,，。]{{0,6}}?)?(?:(?P<over>{_OVER})|(?P<under>{_UNDER}))?"
    rf"(?<![a-z0-9_.])(?P<number>{_DIGITS})(?P<plus> ?[多余+])?"
    # A rate may name what it counts: "180 error lines a minute".
    rf"(?:[ -]?(?:(?:[a-z]+ ){{0,2}}?[a-z]+ ?(?=/|(?:per|a|each|every) [ms]))??"
    rf"(?:{_UNIT})(?![a-z]))?"
)
_TIMES_A_WHILE = re.compile(r"(?<=\d) times(?= ?/| (?:per|a|each|every) [ms])")
_RANGE = re.compile(
    rf"(\d)(?= ?(?:to|and|–|-|→|到|[升降增]?至) ?(?:{_DIGITS})( ?(?:{_UNIT})(?![a-z])))"
)
# The relative error allowed in a figure. Even ratios of rounded figures are off by the minimum.
_MIN_SLACK, _MAX_SLACK = 0.03, 0.15
_BOUND_SLACK = 0.3  # "over 4,000" is fair for 4,886, and misleading for 48,860

_CLOCK = re.compile(
    r"(?<!\d)(?<!\d[:.])(\d{1,2})(?::(\d\d)(?::\d\d)?(?!\d)(?: ?([ap])\.?m\b)?| ?([ap])m\b"
    r"| ?[点时] ?(?:(\d{1,2}) ?分|(半))?)"
)
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"({'|'.join(_MONTHS)})(?:[a-z]*(?:uary|ch|il|ust|ber)|e|y)?\b"
_DATE = re.compile(
    r"\d{4}-(\d\d)-(\d\d)t?|(?:\d{4} ?年 ?)?(\d{1,2}) ?月 ?(\d{1,2}) ?[日号]"
    rf"|(?:\b{_MONTH} (\d\d?)(?:st|nd|rd|th)?(?![\d:])|(?<=on )(\d\d?)(?:st|nd|rd|th)? {_MONTH})"
    r"(?:,? 20\d\d)?"
)
_IDENTIFIER = re.compile(r"(?<![a-z0-9_])(?:[a-z_][a-z_-]*\d[a-z0-9_]*|[1-5]xx)")

_ONE_TO_NINETEEN = [
    "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven",
    "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
]  # fmt: skip
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_DIGITS_FOR_WORD = {
    **{word: str(value) for value, word in enumerate(_ONE_TO_NINETEEN, 1)},
    **{word: str(10 * value) for value, word in enumerate(_TENS, 2)},
    "doubled": "2x",
    "halved": "2x",
    "tripled": "3x",
    "quadrupled": "4x",
    "twice": "2 times",
    "dozen": "12",
    "hundred": "100",
}
_NUMBER_WORD = re.compile(
    rf"\b(?!one\b)({'|'.join(_DIGITS_FOR_WORD)})(?:-({'|'.join(_ONE_TO_NINETEEN[:9])}))?(?=\b|fold)"
)
# "One" and "a" are figures only before a unit, or in a share.
_ONE = re.compile(
    r"\bone(?=[ -](?:second|minute|hour|percent|(?:\w+ )?(?:in|out of) \d))"
    r"|\ban?(?= (?:second|minute|hour) (?:later|earlier|before|after))"
    r"|(?:(?<=for )|(?<=took )|(?<=lasted ))an?(?= (?:minute|hour))"
)
_IDIOMS = {
    r"\b(?:a|one) (thousand|million)\b": r"1 \1",
    r"half an hour|half-hour|半个?小时": "30 min",
    r"(a )?quarter of an hour|一刻钟": "15 min",
    r"\b(\d\d)(?:th[ -]percentile| ?分位)": r"p\1",
}
_CHINESE_DIGITS = "一二三四五六七八九"
_NUMERAL = f"[{_CHINESE_DIGITS}两十百千]+"
_CHINESE_NUMBER = re.compile(
    rf"(?<![\d数几])(?!(?<=上)[百千]|一[个次点条台]|十分(?!钟))"
    rf"{_NUMERAL}(?=多?[倍秒毫分次条点万名个台]|小时)"
    rf"|(?<=分之){_NUMERAL}|{_NUMERAL}(?=分之|成(?![功为]))"
)
_PARTS = {"half": 2, "third": 3, "quarter": 4, "fifth": 5, "tenth": 10}
_SHARE = re.compile(
    rf"(?:\b(?:a|one|(\d))[ -])?\b({'|'.join(_PARTS)})s?(?= of| the (?!window))"
    r"|(?<![\d.,])(\d\d?) (?:[a-z]+ )?(?:in|out of) (?:every )?(\d\d?)"
    r"(?![\d:%]|[.,]\d| ?(?:min|s\b|sec))"
    r"|(\d+)分之(\d+(?:\.\d+)?)|(\d)成(?![功为])|一半"
)
_MAGNITUDES = {
    "tens of thousands|[数几上]万": (1e4, 1e5),
    "hundreds of thousands|[数几]十万": (1e5, 1e6),
    "dozens|[数几]十": (20, 100),
    "hundreds|[数几上]百": (100, 1e3),
    "thousands|[数几上]千": (1e3, 1e5),
    "millions": (1e6, 1e8),
}


@dataclass(frozen=True, slots=True)
class Figure:
    """A number in a text, and the values that it would be a fair way to write."""

    text: str
    value: float  # in the base unit
    measures: tuple[str | None, ...]  # None is a bare number
    low: float
    high: float

    def fits(self, value: float, measures: str | None) -> bool:
        return measures in self.measures and self.low <= value <= self.high


def normalise(text: str) -> str:
    """Return the text in lower case, with spelt-out numbers as digits."""
    # Chinese punctuation must not become part of a number or a time, except in "22：03".
    text = re.sub(r"(?<![a-z\d:])(\d\d?)：(?=\d\d(?![\d:：]))", r"\1:", text.lower())
    text = unicodedata.normalize("NFKC", re.sub("([，：])", r"\1 ", text))
    for idiom, plain in _IDIOMS.items():
        text = re.sub(f"(?a){idiom}", f"{plain} ", text)
    text = _ONE.sub("1", _NUMBER_WORD.sub(_from_english, text))
    return _CHINESE_NUMBER.sub(_from_chinese, text)


def _from_english(match: re.Match[str]) -> str:
    first = _DIGITS_FOR_WORD[match[1]]
    return first[:-1] + _DIGITS_FOR_WORD[match[2]] if match[2] else first


def _from_chinese(match: re.Match[str]) -> str:
    total = digit = 0
    for character in match[0].replace("两", "二"):
        if character in "十百千":
            total, digit = total + (digit or 1) * 10 ** ("十百千".index(character) + 1), 0
        else:
            digit = _CHINESE_DIGITS.index(character) + 1
    return str(total + digit)


def identifiers(text: str) -> list[str]:
    """Return the words that contain digits, such as p99. They are names, not figures."""
    return _IDENTIFIER.findall(_DATE.sub(" ", text))


def clock_times(text: str) -> Iterator[tuple[str, set[int]]]:
    """Yield each time of day in a text, with the minutes since midnight that it may mean."""
    for match in _CLOCK.finditer(_DATE.sub(" ", text)):
        hour, half = int(match[1]), match[3] or match[4]
        minute = 30 if match[6] else int(match[2] or match[5] or 0)
        if half:
            hours = {hour % 12 + 12 * (half == "p")}
        else:
            hours = {hour, hour + 12} if re.search("[点时]", match[0]) else {hour}
        yield match[0], {60 * meant + minute for meant in hours}


def dates(text: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Yield each date in a text, with its month and day."""
    for match in _DATE.finditer(text):
        month = int(match[1] or match[3] or _MONTHS.index(match[5] or match[8]) + 1)
        yield match[0], (month, int(match[2] or match[4] or match[6] or match[7]))


def figures(text: str) -> Iterator[Figure]:
    """Yield each number in a text that is no time, date or part of a name."""
    text = _IDENTIFIER.sub(" ", _CLOCK.sub(" ", _DATE.sub(" ", text)))
    for words, (low, high) in _MAGNITUDES.items():
        yield from (Figure(word, low, (None,), low, high) for word in re.findall(words, text))
        text = re.sub(words, " ", text)
    text = _TIMES_A_WHILE.sub("", _SHARE.sub(_as_percentage, text))
    # "From 0.2 to 1.8 s" has one unit for both.
    yield from map(_figure, _FIGURE.finditer(_RANGE.sub(r"\1\2", text)))


def _as_percentage(share: re.Match[str]) -> str:
    part = float(share[1] or share[3] or share[7] or share[6] or 1)
    whole = _PARTS.get(share[2]) or float(share[4] or share[5] or (10 if share[7] else 2))
    return f"{100 * part / whole:.2g}%" if part < whole else share[0]


def _figure(match: re.Match[str]) -> Figure:
    digits = match["number"].replace(",", "")
    units = zip(_UNITS, match.groups()[-len(_UNITS) :], strict=True)
    _, measures, factor = next((unit for unit, spelt in units if spelt), ("", (None,), 1))
    if match["rate"] and measures == (None,):
        measures, factor = (Unit.PER_SECOND,), factor / 60 if "分" in match["rate"] else factor
    whole, _, decimals = digits.partition(".")
    last_digit = 10.0 ** (-len(decimals) or min(len(whole) - len(whole.rstrip("0")), 20))
    value = float(digits)
    slack = max(_MIN_SLACK * value, min(last_digit / 2, _MAX_SLACK * value)) + 1e-9 * value
    low = value - (_BOUND_SLACK * value if match["under"] else slack)
    high = value + (_BOUND_SLACK * value if match["over"] or match["plus"] else slack)
    text = match.string[match.start("number") : match.end()].strip()
    return Figure(text, value * factor, measures, low * factor, high * factor)
