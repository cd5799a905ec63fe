"""Reads the slow log of MySQL or MariaDB, in which an entry's time follows its first lines."""

import re
from collections.abc import Iterable, Iterator, Sequence

from opsagent.analysis.logs.mysql import QUERY_TIME, SLOW_BANNER, SLOW_HEADER, STATEMENT_TIME
from opsagent.sources.files.log_spool import Entry

_DATED = re.compile(r"\d{4}-\d\d-\d\d[T ]")
_MAX_ENTRY_LINES = 200  # the rest of a longer statement says no more


def is_slow_log(head: Sequence[str]) -> bool:
    """Return whether a file's first lines are those of a slow log, and of no other log."""
    has_entries = SLOW_BANNER.match(head[0]) or any(map(QUERY_TIME.match, head))
    return bool(has_entries) and not any(map(_DATED.match, head))


def slow_log_entries(lines: Iterable[str], origin: int) -> Iterator[Entry]:
    """Yield the entries at their `SET timestamp`, as `# Time` may be missing and has no zone."""
    time = 0.0
    entry: list[str] = []
    for line in lines:
        if time and (SLOW_HEADER.match(line) or SLOW_BANNER.match(line)):
            yield time, origin, "\n".join(entry)
            time, entry = 0.0, []
        if (entry or SLOW_HEADER.match(line)) and len(entry) < _MAX_ENTRY_LINES:
            entry.append(line)
            if not time and (stated := STATEMENT_TIME.match(line)):
                time = float(stated[1])
    if time:
        yield time, origin, "\n".join(entry)
