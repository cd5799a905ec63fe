"""Splits a label's values into groups under Loki's series limit, each with a short pattern."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from opsagent.sources.quoting import alternatives


def shards(series_by_value: Mapping[str, int], limit: int) -> list[str]:
    """Regular expressions. Each value matches exactly one."""
    groups: list[list[str]] = []
    room = 0
    for pattern, series in _branches(series_by_value, "", limit):
        if series > room:
            groups.append([])
            room = limit
        groups[-1].append(pattern)
        room -= series
    return ["|".join(group) for group in groups]


def _branches(values: Mapping[str, int], prefix: str, limit: int) -> Iterator[tuple[str, int]]:
    # Loki refuses a pattern that matches the empty string.
    if prefix and sum(values.values()) <= limit:
        yield f"{alternatives([prefix])}(?s:.*)", sum(values.values())
        return
    longer: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for value, series in values.items():
        longer[value[: len(prefix) + 1]][value] = series
    for start, some in sorted(longer.items()):
        if start == prefix:
            yield alternatives([prefix]), some[prefix]
        else:
            yield from _branches(some, start, limit)
