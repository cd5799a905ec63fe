"""The calls to Loki's HTTP API, and the scan budget."""

import math
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from opsagent.domain.events import Context
from opsagent.errors import QueryRefusedError, SourceError
from opsagent.http.client import HttpClient, query_api
from opsagent.util.units import Span, Unit, quantity

# A sweep scans the logs about this often: three kinds of line, then samples and recounts.
_SCANS_PER_SWEEP = 5
# A query lists either the services that it reads or those that it skips, up to this many.
MAX_LISTED_SERVICES = 60

_OVER_MAX_LENGTH = "time range exceeds"
_RANGE_TOO_LONG = re.compile(
    f"{_OVER_MAX_LENGTH}|maximum resolution|too many bytes|query too large"
)
_TOO_MANY_LINES = re.compile(r"max entries limit.*> (\d+)\)")
_MAX_HALVINGS = 5
_TAIL_SECONDS, _SHORT_TAIL_SECONDS = 1800, 120

_Item = TypeVar("_Item")


class Budget:
    """Limits the bytes that one run makes Loki scan, so that it cannot worsen an outage."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._spent, self._reserved = max_bytes, 0, 0.0
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return quantity(self._max_bytes, Unit.BYTES)

    def spend(self, scanned: int) -> None:
        with self._lock:
            self._spent += scanned

    def check(self, source: str) -> None:
        if self._spent >= self._max_bytes:
            raise SourceError(
                f"{source} has scanned this run's budget of {self}.",
                "Raise OPSAGENT_LOKI_SCAN_BUDGET, or ask about a shorter window.",
            )

    def has_room_for(self, size: float) -> bool:
        return size <= self._max_bytes / _SCANS_PER_SWEEP - self._reserved

    def reserve(self, sizes: Mapping[str, float], wanted: Sequence[str]) -> list[str]:
        """Reserve budget for as many services as fit, and return them.

        If not all fit, choose among `wanted`, or if that is empty, start with the quietest.
        """
        with self._lock:
            room = self._max_bytes / _SCANS_PER_SWEEP - self._reserved
            chosen = list(sizes)
            if sum(sizes.values()) > room:
                chosen = []
                quietest = sorted(sizes, key=lambda name: (sizes[name], name))
                for service in (name for name in wanted or quietest if name in sizes):
                    if sizes[service] <= room:
                        chosen.append(service)
                        room -= sizes[service]
            if len(sizes) - len(chosen) > MAX_LISTED_SERVICES:
                del chosen[MAX_LISTED_SERVICES:]
            self._reserved += sum(sizes[service] for service in chosen)
            return chosen


class SeriesCounts(NamedTuple):
    labels: dict[str, str]
    steps: dict[int, float]  # by the start of the step


class LokiEntry(NamedTuple):
    nanoseconds: int
    text: str
    labels: dict[str, str]


@dataclass(slots=True)
class Limits:
    """Loki's query limits: the defaults, until an error message reveals the server's own."""

    series: int = 500
    lines: int = 5000
    refused_seconds: float = math.inf  # the shortest span that was over the limit on length


@dataclass(frozen=True)
class LokiApi:
    """Loki's read-only API. A query that hits a limit is repeated in smaller parts."""

    server: HttpClient
    context: Context
    limits: Limits
    budget: Budget

    def labels(self, span: Span) -> set[str]:
        return set(self._names("labels", span))

    def values(self, label: str, span: Span) -> set[str]:
        return set(self._names(f"label/{label}/values", span))

    def streams(self, selector: str, span: Span) -> list[dict[str, str]]:
        def fetch(part: Span) -> list[dict[str, str]]:
            data = self._get("series", part, **{"match[]": selector})
            return [_strings(labels) for labels in data or ()]

        return self._in_halves(fetch, span)

    def indexed_bytes(self, selector: str, label: str, span: Span) -> int:
        """Return the size of the logs according to the index, or zero if unknown (Loki 2)."""
        try:
            data = self._get(
                "index/volume", span, query=selector, aggregateBy="labels", targetLabels=label
            )
            with self.server.errors.reading():
                return sum(int(row["value"][1]) for row in data["result"] or ())
        except SourceError:
            return 0

    def counts(self, query: str, span: Span, step: int) -> list[SeriesCounts]:
        def fetch(part: Span) -> list[SeriesCounts]:
            # Each point counts the step that ends at it.
            data = self._scan(Span(part.start + step, part.end), query=query, step=step)
            return [
                SeriesCounts(
                    _strings(result["metric"]),
                    {round(float(time)) - step: float(n) for time, n in result["values"]},
                )
                for result in data or ()
            ]

        return self._in_halves(fetch, span, step)

    def earliest(self, query: str, span: Span, limit: int) -> list[LokiEntry]:
        """Return the first `limit` entries of the span, in as many pages as it takes."""
        entries: list[LokiEntry] = []

        def fetch(part: Span) -> list[LokiEntry]:
            start = part.start
            while len(entries) < limit and start < part.end:
                page = self._page(query, Span(start, part.end), limit - len(entries))
                wanted = min(limit - len(entries), self.limits.lines)
                entries.extend(page)
                if len(page) < wanted:
                    break
                start = (page[-1].nanoseconds // 1000 + 1) / 1e6
            return []

        self._in_halves(fetch, span)
        return entries

    def latest(self, query: str, span: Span, limit: int) -> list[LokiEntry]:
        """Return the newest entries. Only the span's end is read, to avoid length limits."""

        def fetch(seconds: float) -> list[LokiEntry]:
            part = Span(max(span.start, span.end - seconds), span.end)
            with self.server.errors.reading():
                return self._page(query, part, limit, "backward")

        try:
            return fetch(_TAIL_SECONDS)
        except QueryRefusedError as error:
            if not _RANGE_TOO_LONG.search(error.server_message):
                raise
        return fetch(_SHORT_TAIL_SECONDS)

    def newest(self, query: str, span: Span, limit: int) -> list[LokiEntry]:
        """Return the last entries of the whole span, oldest first."""
        with self.server.errors.reading():
            return self._page(query, span, limit, "backward")

    def _page(
        self, query: str, span: Span, wanted: int, direction: str = "forward"
    ) -> list[LokiEntry]:
        limit = min(wanted, self.limits.lines)
        try:
            data = self._scan(span, query=query, limit=limit, direction=direction)
        except QueryRefusedError as error:
            if (
                not (match := _TOO_MANY_LINES.search(error.server_message))
                or not 0 < int(match[1]) < limit
            ):
                raise
            self.limits.lines = int(match[1])
            return self._page(query, span, wanted, direction)
        entries = [
            LokiEntry(int(entry[0]), str(entry[1]), labels)
            for result in data or ()
            for labels in [_strings(result["stream"])]
            for entry in result["values"]
        ]
        return sorted(entries, key=lambda entry: entry.nanoseconds)

    def _names(self, path: str, span: Span) -> list[str]:
        return self._in_halves(lambda part: list(map(str, self._get(path, part) or ())), span)

    def _in_halves(
        self, fetch: Callable[[Span], list[_Item]], span: Span, step: int = 1, depth: int = 0
    ) -> list[_Item]:
        """Call `fetch` for the span, and for each half in turn if Loki finds it too long."""
        middle = span.start + span.seconds // step // 2 * step
        may_halve = depth < _MAX_HALVINGS and middle > span.start
        try:
            if not may_halve or span.seconds < self.limits.refused_seconds:
                with self.server.errors.reading():
                    return fetch(span)
        except QueryRefusedError as error:
            if not (may_halve and _RANGE_TOO_LONG.search(error.server_message)):
                raise
            if _OVER_MAX_LENGTH in error.server_message:
                self.limits.refused_seconds = min(self.limits.refused_seconds, span.seconds)
        halves = Span(span.start, middle), Span(middle, span.end)
        return [item for half in halves for item in self._in_halves(fetch, half, step, depth + 1)]

    def _scan(self, span: Span, **params: object) -> Any:
        self.budget.check(self.server.name)
        data = self._get("query_range", span, **params) or {}
        summary = (data.get("stats") or {}).get("summary") or {}
        self.budget.spend(int(summary.get("totalBytesProcessed", 0)))
        return data.get("result")

    def _get(self, path: str, span: Span, **params: object) -> Any:
        params |= {"start": _nanoseconds(span.start), "end": _nanoseconds(span.end)}
        _, payload = query_api(self.server, f"/loki/api/v1/{path}", params, self.context)
        return payload["data"]


def _strings(labels: dict[Any, Any]) -> dict[str, str]:
    return {str(name): str(value) for name, value in labels.items()}


def _nanoseconds(instant: float) -> int:
    return round(instant * 1e6) * 1000
