"""A level that a record keeps beside the line that it wraps, where no level rule sees it."""

from functools import lru_cache

from opsagent.analysis.logs.levels import Level, find_marker

LEVEL_KEYS = ("level", "severity", "priority")
_SYSLOG_PRIORITIES = {**dict.fromkeys("0123", Level.ERROR), "4": Level.WARNING}


def with_level(text: str, stated: object) -> str:
    """Only trouble is put in front, and a level in the line itself wins."""
    level = _level(str(stated)[:20])
    if level < Level.WARNING or find_marker(text).level is not Level.UNKNOWN:
        return text
    return f"{level.name} {text}"


@lru_cache(maxsize=64)
def _level(stated: str) -> Level:
    return _SYSLOG_PRIORITIES.get(stated) or find_marker(f"level={stated}").level
