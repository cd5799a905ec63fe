"""Reads the numbers in a table, with either decimal mark and with units."""

import math
import re
from collections.abc import Callable, Iterable
from functools import cached_property
from unicodedata import normalize

from opsagent.sources.files.input import AmbiguousError
from opsagent.util.text import one_line
from opsagent.util.units import DAY, HOUR, MINUTE, Unit

_NO_SAMPLE = {"", "-", "null", "none", "na", "n/a", "undefined", "no data", "∞", "-∞"}
_FORMATTED = re.compile(r"([-+]?[.,]?\d(?:[\d.,'’]|\s(?=\d{3}))*+)([eE][-+]?\d++)?\s*+(\D*)")
_AMBIGUOUS_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    ".": re.compile(r"[-+]?(?:\d*|\d{1,3}(?:,\d\d)*(?:,\d{3})+)(?:\.\d*)?"),
    ",": re.compile(r"[-+]?(?:\d*|\d{1,3}(?:\.\d{3})+)(?:,\d*)?"),
}
_SPACERS = re.compile(r"[\s'’]")
_SIZES = {
    "B": 1.0,
    "KB": 1e3,
    **{f"{prefix}B": 1e3**power for power, prefix in enumerate("kMGTP", 1)},
    **{f"{prefix}iB": 1024.0**power for power, prefix in enumerate("KMGTP", 1)},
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


class Numbers:
    """Parses a table's numbers: with either decimal mark, grouped, or with Grafana's units."""

    def __init__(self, delimiter: str, cells: Callable[[], Iterable[str]] = tuple) -> None:
        """`cells` are searched for the decimal mark when a value such as 1,234 is ambiguous."""
        self._delimiter, self._cells = delimiter, cells

    def read(self, text: str) -> tuple[float, Unit | None]:
        """Return the value in its base unit (NaN if empty) and the unit, or raise ValueError."""
        if self._delimiter == "," or text[-4:-3] != ".":
            try:
                return float(text), None
            except ValueError:
                pass
        if text.lower() in _NO_SAMPLE:
            return math.nan, None
        parts = _FORMATTED.fullmatch(normalize("NFKC", text).replace("−", "-").removeprefix("'"))
        if parts and (scale := _UNITS.get("".join(parts[3].split()))):
            digits = _SPACERS.sub("", parts[1])
            if mark := self._decimal_mark(digits):
                plain = digits.replace("," if mark == "." else ".", "").replace(",", ".")
                return float(plain + (parts[2] or "")) * scale[1], scale[0]
        raise ValueError(f"{one_line(text, 40)!r} is not a number")

    def _decimal_mark(self, digits: str) -> str | None:
        if not _AMBIGUOUS_MARK.fullmatch(digits):
            return _unambiguous_mark(digits)
        if "." in digits and self._delimiter == ",":
            return "."
        # Semicolons are chosen because commas are decimal; other tables have decimal points.
        usual = "," if self._delimiter == ";" else "."
        if mark := self._column_mark or (usual if usual in digits else None):
            return mark
        raise AmbiguousError(
            f"{digits} may have a decimal or a thousands mark, and no other value settles it",
            "Export the numbers without thousands marks, separated by commas.",
        )

    @cached_property
    def _column_mark(self) -> str | None:
        for cell in self._cells():
            if ("." in cell or "," in cell) and (parts := _FORMATTED.fullmatch(cell)):
                digits = _SPACERS.sub("", parts[1])
                if not _AMBIGUOUS_MARK.fullmatch(digits) and (mark := _unambiguous_mark(digits)):
                    return mark
        return None


def _unambiguous_mark(digits: str) -> str | None:
    return next((mark for mark, form in _GROUPED.items() if form.fullmatch(digits)), None)
