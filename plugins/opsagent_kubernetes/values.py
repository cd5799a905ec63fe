"""Reads and writes Kubernetes' quantities, ages and times."""

import math
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from opsagent.plugin import Unit, quantity

_QUANTITY = re.compile(r"([-+]?[\d.]{1,30}(?:[eE][-+]?\d{1,2})?)([KMGTPE]i|[numkMGTPE]|)")
_FACTORS = {"": 1.0, "n": 1e-9, "u": 1e-6, "m": 1e-3, "k": 1e3}
_FACTORS |= {letter: 1000.0**power for power, letter in enumerate("MGTPE", 2)}
_FACTORS |= {f"{letter}i": 1024.0**power for power, letter in enumerate("KMGTPE", 1)}
_AGE = re.compile(r"(\d{1,6})([smhdy])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "y": 365 * 86_400}


def amount(text: object) -> float | None:
    """Read a quantity such as 500m or 1Gi, or return None."""
    match = _QUANTITY.fullmatch(str(text).strip())
    try:
        value = float(match[1]) * _FACTORS[match[2]] if match else None
    except ValueError:
        return None
    return value if value is not None and math.isfinite(value) else None


def amounts(table: object) -> dict[str, float]:
    pairs = table.items() if isinstance(table, dict) else ()
    return {str(key): value for key, text in pairs if (value := amount(text)) is not None}


def shown(resource: str, value: float) -> str:
    """Write an amount of a resource, as in '4 CPUs' or '2 GiB of memory'."""
    name = resource.rpartition(".")[2]
    if name == "cpu":
        return f"{value:g} CPU{'s' * (value != 1)}"
    is_bytes = name in ("memory", "storage", "ephemeral-storage")
    return f"{quantity(value, Unit.BYTES)} of {name}" if is_bytes else f"{value:g} {resource}"


def before(now: float, age: str) -> float | None:
    """Return the time that an age such as 5m26s counts back to, or None if it is no age."""
    parts = _AGE.findall(age) if _AGE.match(age) else ()
    return now - sum(int(count) * _SECONDS[unit] for count, unit in parts) if parts else None


def instant(value: object) -> float | None:
    """Read a time as the API, YAML or `describe` gives it, or return None."""
    if isinstance(value, int | float):
        return float(value)
    try:
        if isinstance(value, str):
            is_iso = value[:1].isdigit()
            value = datetime.fromisoformat(value) if is_iso else parsedate_to_datetime(value)
        if isinstance(value, datetime) and value.year > 2000:  # an unset time is the year 1
            return value.replace(tzinfo=value.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        pass
    return None
