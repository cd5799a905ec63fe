"""Reads the numbers in a table, with either decimal mark and with units."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import NamedTuple
from unicodedata import normalize

from opsagent.sources.files.input import AmbiguousError
from opsagent.util.text import one_line
from opsagent.util.units import DAY, HOUR, MINUTE, Unit

NO_VALUE = frozenset(
    ("", "-", "null", "none", "nan", "na", "n/a", "#n/a", "\\n", "undefined", "no data")
)
BOOLEANS = {"true": 1.0, "yes": 1.0, "up": 1.0, "false": 0.0, "no": 0.0, "down": 0.0}
_MAX_SURVEYED_MARKS = 1000
_PLAIN_DECIMAL = re.compile(r"-?(?:0[.,]\d+|\d+[.,](?:\d\d?|\d{4,}))")
_COMMA_DECIMAL = re.compile(r"-?\d+,\d+")
_FORMATTED = re.compile(r"([-+]?[.,]?\d(?>(?:[\d.,'’]|\s(?=\d{3}))*))([eE][-+]?\d++)?\s*+(\D*)")
_AMBIGUOUS_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# By decimal mark. No group of thousands starts with a zero, so 0,120 is a fraction.
_GROUPED = {
    ".": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:,\d\d)*(?:,\d{3})+)(?:\.\d*)?"),
    ",": re.compile(r"[-+]?(?:\d*|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?"),
}
_SPACERS = re.compile(r"[\s'’]")
_SIZES = {
    "B": 1.0,
    "KB": 1e3,
    **{f"{prefix}B": 1e3**power for power, prefix in enumerate("kMGTP", 1)},
    **{f"{prefix}iB": 1024.0**power for power, prefix in enumerate("KMGTP", 1)},
    **{f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGTP", 1)},
}
_DURATIONS = {
    "ns": 1e-9,
    "µs": 1e-6,
    "μs": 1e-6,
    "us": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "min": MINUTE,
    "mins": MINUTE,
    "hour": HOUR,
    "hours": HOUR,
    "h": HOUR,
    "day": DAY,
    "days": DAY,
}
_MULTIPLES = {"": 1.0, "K": 1e3, "k": 1e3, "M": 1e6, "Mil": 1e6, "Bil": 1e9}
_RATES = {
    **dict.fromkeys(("req/s", "reqps", "rps", "ops/s", "ops", "c/s", "msg/s", "io/s", "/s"), 1.0),
    **dict.fromkeys(("req/m", "req/min", "rpm", "ops/m", "ops/min", "c/m"), 1 / MINUTE),
}
_UNITS: dict[str, tuple[Unit | None, float]] = {
    "%": (Unit.RATIO, 0.01),
    "‰": (Unit.RATIO, 1e-3),
    "ppm": (Unit.RATIO, 1e-6),
    "cores": (Unit.CORES, 1),
    **{word: (None, factor) for word, factor in _MULTIPLES.items()},
    **{word: (Unit.SECONDS, factor) for word, factor in _DURATIONS.items()},
    **{word: (Unit.BYTES, factor) for word, factor in _SIZES.items()},
    **{f"{word}/s": (Unit.BYTES_PER_SECOND, factor) for word, factor in _SIZES.items()},
    **{
        multiple + word: (Unit.PER_SECOND, times * factor)
        for multiple, times in _MULTIPLES.items()
        for word, factor in _RATES.items()
    },
}
# Spelled-out units, in the singular, as CloudWatch, Datadog and people write them.
_SPELLINGS = {
    "ns": "nanosecond",
    "us": "microsecond",
    "ms": "millisecond milli msec",
    "s": "second sec",
    "min": "minute",
    "%": "percent percentage pct",
    "B": "byte by",
    "kB": "kilobyte kb",
    "MB": "megabyte mb",
    "GB": "gigabyte gb",
    "KiB": "kibibyte kib",
    "MiB": "mebibyte mib",
    "GiB": "gibibyte gib",
    "cores": "core",
    "rps": "qp tp",
}
_UNIT_WORDS = {word: symbol for symbol, words in _SPELLINGS.items() for word in words.split()}
_COUNT_WORDS = re.compile(r"(?:count|req|request|call|op|operation|error|event|hit|message|)s?")
_OTHER_UNITS: dict[str, tuple[Unit | None, float]] = {
    **dict.fromkeys(("ratio", "fraction", "percentunit"), (Unit.RATIO, 1.0)),
    **dict.fromkeys(("millicore", "mcore", "mcpu"), (Unit.CORES, 1e-3)),
    "nanocore": (Unit.CORES, 1e-9),
}
_GO_DURATION = re.compile(r"(?:(\d+)h ?)?(\d+)m ?(\d+(?:\.\d+)?)s")
_PER = re.compile(r"/|(?:^|[ _])per[ _]")


class Scale(NamedTuple):
    """A base unit, and the factor that converts to it."""

    unit: Unit | None = None
    factor: float = 1.0


def scale_of(text: str) -> Scale | None:
    """Parse a unit such as `ms`, `Percent` or `Count/Second`. Return None if it is unknown."""
    if known := _UNITS.get(text := text.strip()):
        return Scale(*known)
    if (word := text.lower()) in NO_VALUE or word in ("1", "short", "bool", "boolean"):
        return Scale()
    if len(parts := _PER.split(word)) == 2:
        amount = Scale(Unit.COUNT) if _COUNT_WORDS.fullmatch(parts[0]) else scale_of(parts[0])
        period = scale_of("min" if parts[1] == "m" else parts[1])
        rates = {Unit.COUNT: Unit.PER_SECOND, Unit.BYTES: Unit.BYTES_PER_SECOND}
        if amount and period and amount.unit in rates and period.unit is Unit.SECONDS:
            return Scale(rates[amount.unit], amount.factor / period.factor)
        return None
    if _COUNT_WORDS.fullmatch(word):
        return Scale(Unit.COUNT)
    singular = word.removesuffix("s")
    known = _OTHER_UNITS.get(singular) or _UNITS.get(_UNIT_WORDS.get(singular, word))
    return Scale(*known) if known and known[0] else None


class _Survey(NamedTuple):
    """What a table's other values say about one such as 1,234."""

    marks: dict[Hashable, set[str]]  # the decimal marks that are certain, by series
    all_marks: set[str]
    whole: set[tuple[Hashable, str]]  # the series, with a unit, that have whole numbers from 10


class Numbers:
    """Parses a table's numbers: with either decimal mark, grouped, or with Grafana's units."""

    def __init__(
        self, delimiter: str, cells: Callable[[], Iterable[tuple[Hashable, str]]] = tuple
    ) -> None:
        """`cells`, each with its series, are searched when a value such as 1,234 is ambiguous."""
        # Semicolons are chosen because commas are decimal; other tables have decimal points.
        self._usual_mark, self._cells = "," if delimiter == ";" else ".", cells
        self._delimiter = delimiter
        self._mark = ""  # set once the table is known to have only this decimal mark

    def read(self, text: str, series: Hashable = None) -> tuple[float, Unit | None]:
        """Return the value in its base unit (NaN if empty) and the unit, or raise ValueError."""
        if "," not in text and (self._mark == "." or text[-4:-3] != "."):
            try:
                return float(text), None
            except ValueError:
                pass
        if (_COMMA_DECIMAL if self._mark == "," else _PLAIN_DECIMAL).fullmatch(text):
            return float(text.replace(",", ".")), None
        if (word := text.lower()) in NO_VALUE or word in BOOLEANS:
            return BOOLEANS.get(word, math.nan), None
        if word.lstrip("+-") == "∞":
            return float(word.replace("∞", "inf")), None
        if long := _GO_DURATION.fullmatch(text):
            return int(long[1] or 0) * HOUR + int(long[2]) * MINUTE + float(long[3]), Unit.SECONDS
        if (parts := _split(text)) and (scale := scale_of(parts[2])):
            digits, exponent, suffix = parts
            if _is_ambiguous(digits, exponent):
                mark: str | None = self._settle(digits, series, suffix)
            else:
                mark = _certain_mark(digits, exponent)
            if mark:
                plain = digits.replace("," if mark == "." else ".", "").replace(",", ".")
                return float(plain + exponent) * scale.factor, scale.unit
        raise ValueError(f"{one_line(text, 40)!r} is not a number")

    def _settle(self, digits: str, series: Hashable, suffix: str) -> str:
        """Return the decimal mark that applies to a value such as 1,234."""
        survey, written = self._survey, digits[-4]
        self._mark = "".join(survey.all_marks) if len(survey.all_marks) == 1 else ""
        if len(marks := survey.marks.get(series) or survey.all_marks) == 1:
            return next(iter(marks))
        # Two weak signs remain, and they must agree: the delimiter, and whether the series has
        # values such as 987, which would hardly stand beside a 1.012.
        is_grouped = (series, suffix) in survey.whole
        # Those who write a point for thousands do not separate their columns with commas.
        is_point = written == "." and self._delimiter == ","
        if not marks and (is_point or is_grouped != (written == self._usual_mark)):
            return self._usual_mark
        raise AmbiguousError(
            f"{digits} may have a decimal or a thousands mark, and no other value settles it",
            "Export the numbers with a decimal point and no thousands marks, separated by commas.",
        )

    @cached_property
    def _survey(self) -> _Survey:
        survey, certain = _Survey(defaultdict(set), set(), set()), 0
        for series, cell in self._cells():
            if cell.isdigit():
                parts: tuple[str, str, str] | None = cell, "", ""
            elif _AMBIGUOUS_MARK.fullmatch(cell):
                continue
            else:
                parts = _split(cell)
            if not parts or _is_ambiguous(*parts[:2]):
                continue
            if parts[0].lstrip("+-").isdigit():
                if len(parts[0].lstrip("+-0")) > 1:
                    survey.whole.add((series, parts[2]))
            elif mark := _certain_mark(*parts[:2]):
                survey.marks[series].add(mark)
                survey.all_marks.add(mark)
                if (certain := certain + 1) == _MAX_SURVEYED_MARKS:
                    break
        return survey


def _split(text: str) -> tuple[str, str, str] | None:
    """Return a number's digits with their marks, its exponent and its unit."""
    parts = _FORMATTED.fullmatch(normalize("NFKC", text).replace("−", "-").removeprefix("'"))
    if not parts:
        return None
    return _SPACERS.sub("", parts[1]), parts[2] or "", "".join(parts[3].split())


def _is_ambiguous(digits: str, exponent: str) -> bool:
    return not exponent and bool(_AMBIGUOUS_MARK.fullmatch(digits))


def _certain_mark(digits: str, exponent: str) -> str | None:
    marks = ",." if exponent and "." not in digits else ".,"  # 1,234E+05 has no thousands
    return next((mark for mark in marks if _GROUPED[mark].fullmatch(digits)), None)
