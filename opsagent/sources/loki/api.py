"""The read-only calls of Loki's HTTP API. A query that hits a limit is asked again in parts."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from opsagent.domain.events import Context
from opsagent.errors import QueryRefusedError, SourceError
from opsagent.http.client import HttpClient, TaskSession
from opsagent.sources.loki.budget import Budget
from opsagent.util.units import Span

_Item = TypeVar("_Item")
_TOO_LONG = re.compile(r"time range exceeds|maximum resolution|too many bytes|query too large")
_TOO_MANY_LINES = re.compile(r"max entries limit.*> (\d+)\)")
_MAX_HALVINGS = 5
_LAST_PARTS = (120, 1800)  # seconds


class Counted(NamedTuple):
    labels: dict[str, str]
    steps: dict[int, int]  # by the start of the step


class LokiEntry(NamedTuple):
    nanoseconds: int
    text: str
    labels: dict[str, str]


@dataclass(slots=True)
class Limits:
    """Loki's defaults, until a refusal names the server's own."""

    series: int = 500
    lines: int = 5000


@dataclass(frozen=True)
class LokiApi:
    server: HttpClient
    context: Context
    limits: Limits
    budget: Budget

    def labels(self, span: Span) -> set[str]:
        return set(self._names("labels", span))

    def values(self, label: str, span: Span) -> set[str]:
        return set(self._names(f"label/{label}/values", span))

    def streams(self, selector: str, span: Span) -> list[dict[str, str]]:
        def ask(part: Span) -> list[dict[str, str]]:
            data = self._get("series", part, **{"match[]": selector})
            return [_strings(labels) for labels in data or ()]

        return self._in_halves(ask, span)

    def indexed_bytes(self, selector: str, label: str, span: Span) -> int:
        """Zero where the server does not say, as Loki 2 does not."""
        try:
            data = self._get(
                "index/volume", span, query=selector, aggregateBy="labels", targetLabels=label
            )
            with self.server.faults.reading():
                return sum(int(row["value"][1]) for row in data["result"] or ())
        except SourceError:
            return 0

    def counts(self, query: str, span: Span, step: int) -> list[Counted]:
        def ask(part: Span) -> list[Counted]:
            # Each point counts the step that ends at it.
            data = self._scan(Span(part.start + step, part.end), query=query, step=step)
            return [
                Counted(
                    _strings(result["metric"]),
                    {round(float(time)) - step: round(float(n)) for time, n in result["values"]},
                )
                for result in data or ()
            ]

        return self._in_halves(ask, span, step)

    def earliest(self, query: str, span: Span, limit: int) -> list[LokiEntry]:
        found: list[LokiEntry] = []

        def ask(part: Span) -> list[LokiEntry]:
            start = part.start
            while len(found) < limit and start < part.end:
                page = self._page(query, Span(start, part.end), limit - len(found))
                wanted = min(limit - len(found), self.limits.lines)
                found.extend(page)
                if len(page) < wanted:
                    break
                start = (page[-1].nanoseconds // 1000 + 1) / 1e6
            return []

        self._in_halves(ask, span)
        return found

    def latest(self, query: str, span: Span, limit: int) -> list[LokiEntry]:
        """Of the span's last part alone, which no limit on a query's length refuses."""
        for seconds in _LAST_PARTS:
            part = Span(max(span.start, span.end - seconds), span.end)
            with self.server.faults.reading():
                if entries := self._page(query, part, limit, "backward"):
                    return entries
        return []

    def _page(
        self, query: str, span: Span, wanted: int, direction: str = "forward"
    ) -> list[LokiEntry]:
        limit = min(wanted, self.limits.lines)
        try:
            data = self._scan(span, query=query, limit=limit, direction=direction)
        except QueryRefusedError as error:
            if not (said := _TOO_MANY_LINES.search(error.said)) or not 0 < int(said[1]) < limit:
                raise
            self.limits.lines = int(said[1])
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
        self, ask: Callable[[Span], list[_Item]], span: Span, step: int = 1, depth: int = 0
    ) -> list[_Item]:
        try:
            with self.server.faults.reading():
                return ask(span)
        except QueryRefusedError as error:
            middle = span.start + span.seconds // step // 2 * step
            if depth == _MAX_HALVINGS or middle == span.start or not _TOO_LONG.search(error.said):
                raise
        halves = Span(span.start, middle), Span(middle, span.end)
        return [one for half in halves for one in self._in_halves(ask, half, step, depth + 1)]

    def _scan(self, span: Span, **params: object) -> Any:
        self.budget.check(self.server.name)
        data = self._get("query_range", span, **params) or {}
        summary = (data.get("stats") or {}).get("summary") or {}
        self.budget.spend(int(summary.get("totalBytesProcessed", 0)))
        return data.get("result")

    def _get(self, path: str, span: Span, **params: object) -> Any:
        params |= {"start": _nanoseconds(span.start), "end": _nanoseconds(span.end)}
        url = f"{self.server.address}/loki/api/v1/{path}"
        session = TaskSession(self.server, self.context)
        return session.request("GET", url, params=params).json()["data"]


def _strings(labels: dict[Any, Any]) -> dict[str, str]:
    return {str(name): str(value) for name, value in labels.items()}


def _nanoseconds(instant: float) -> int:
    return round(instant * 1e6) * 1000
