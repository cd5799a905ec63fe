"""Units, and numbers written the way that an engineer would say them."""

from enum import StrEnum


class Unit(StrEnum):
    SECONDS = "seconds"
    RATIO = "ratio"
    CORES = "cores"
    BYTES = "bytes"
    BYTES_PER_SECOND = "bytes_per_second"
    PER_SECOND = "per_second"
    PER_MINUTE = "per_minute"
    COUNT = "count"
    UNKNOWN = "unknown"


_SUFFIXES = {Unit.CORES: " cores", Unit.PER_SECOND: "/s", Unit.PER_MINUTE: "/min"}


def number(value: float) -> str:
    """Two significant digits, but never fewer than the whole part."""
    if abs(value) >= 9.95:
        return f"{value:,.0f}" if abs(value) < 1e12 else f"{value:.2g}"
    return f"{value:.2g}" if abs(value) >= 0.0001 else "0"


def quantity(value: float, unit: Unit) -> str:
    match unit:
        case Unit.SECONDS:
            return f"{number(value * 1000)} ms" if abs(value) < 0.9995 else f"{number(value)} s"
        case Unit.RATIO:
            return f"{number(value * 100)}%"
        case Unit.BYTES:
            return _bytes(value)
        case Unit.BYTES_PER_SECOND:
            return f"{_bytes(value)}/s"
        case _:
            return number(value) + _SUFFIXES.get(unit, "")


def _bytes(value: float) -> str:
    for prefix in ("", "Ki", "Mi", "Gi"):
        if abs(value) < 1024:
            return f"{number(value)} {prefix}B"
        value /= 1024
    return f"{number(value)} TiB"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{number(seconds)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if not hours:
        return f"{minutes} min"
    return f"{hours} h {minutes} min" if minutes else f"{hours} h"


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(words: list[str], most: int = 4) -> str:
    """'a, b and c', or 'a, b, c, d and 3 more'."""
    if len(words) > most + 1:
        words = [*words[:most], f"{len(words) - most} more"]
    return " and ".join([", ".join(words[:-1]), words[-1]]) if len(words) > 1 else "".join(words)
