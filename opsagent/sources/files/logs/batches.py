"""Reads the commonest layouts many lines at a time, twice as fast as `Layouts` reads each.

It must agree with `Layouts` on every line that it takes, and leaves all others to it.
"""

import json
import re
from collections.abc import Sequence

from opsagent.sources.files.dates import ZONE_HOURS, Dates
from opsagent.sources.files.logs import logfmt
from opsagent.sources.files.logs.layouts import Layouts
from opsagent.sources.files.logs.records import Records
from opsagent.sources.files.logs.spool import Entry

_STAMPED = re.compile(
    r"(?:(\[pod/[^/\] \n]++/[^\] \n]++\] )?+"
    r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d++)?+(?:Z|[-+]\d\d:\d\d)?+) "
    r"(?:std(?:out|err) F |(?!std|\{[\w}]|[-+]\d| {3,}+[A-Z]"
    rf"|(?:[AP]M|{'|'.join(ZONE_HOURS)})\b)))?+(.*+)\n",
    re.ASCII,
)


class Batches:
    def __init__(self, layouts: Layouts, dates: Dates, records: Records) -> None:
        self._layouts, self._dates, self._records = layouts, dates, records

    def read(self, lines: list[str]) -> Sequence[Entry | None]:
        """For each line its entry, or None."""
        text = "\n".join(lines)
        try:
            if not lines or not self._layouts.is_ordinary or "Common labels: " in text:
                return [None] * len(lines)
            if lines[0].startswith("{"):
                return self._json(lines)
            if logfmt.OPENING.match(text):
                return self._logfmt(lines, text)
            return self._stamped(text)
        except (ValueError, RecursionError):
            return [None] * len(lines)

    def _stamped(self, text: str) -> list[Entry | None]:
        prefixes, stamps, texts = zip(*_STAMPED.findall(text + "\n"), strict=True)
        origins = {one: self._layouts.origin_of_prefix(one) for one in dict.fromkeys(prefixes)}
        return self._timed(stamps, [origins[prefix] for prefix in prefixes], texts)

    def _logfmt(self, lines: list[str], text: str) -> list[Entry | None]:
        stamps, services = logfmt.TIME.of_each(text), logfmt.SERVICE.of_each(text)
        names = list(zip(services, logfmt.NAMESPACE.of_each(text), strict=True))
        origins = {pair: self._layouts.origin_of_fields(*pair) for pair in dict.fromkeys(names)}
        return self._timed(stamps, [origins[pair] for pair in names], lines)

    def _json(self, lines: list[str]) -> Sequence[Entry | None]:
        # The newline keeps a string that was cut off from running into the next line.
        records = json.loads("[" + ",\n".join(lines) + "]")
        if len(records) != len(lines):
            raise ValueError("not one record a line")
        return self._records.read_alike(records, lines)

    def _timed(
        self, stamps: Sequence[str], origins: Sequence[int], texts: Sequence[str]
    ) -> list[Entry | None]:
        times = iter(self._dates.read_all([stamp for stamp in stamps if stamp]))
        return [
            (next(times), origin, text) if stamp else None
            for stamp, origin, text in zip(stamps, origins, texts, strict=True)
        ]
