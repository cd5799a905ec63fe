"""The calls to Loki's HTTP API, the LogQL that they send, and the scan budget."""

import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from opsagent.analysis.logs.levels import RULES
from opsagent.domain.events import Context
from opsagent.domain.logs import LineFilter, LineKind
from opsagent.errors import QueryRefusedError, SourceError
from opsagent.http.client import HttpClient, TaskSession
from opsagent.sources.matchers import alternatives, quoted
from opsagent.util.units import Span, Unit, quantity

# A sweep counts three kinds of line, and then samples and recounts a few services.
_PASSES = 5
# Each query lists the services that are kept, or else those that are skipped.
MAX_LISTED = 60

_TOO_LONG = re.compile(r"time range exceeds|maximum resolution|too many bytes|query too large")
_TOO_MANY_LINES = re.compile(r"max entries limit.*> (\d+)\)")
_MAX_HALVINGS = 5
_LAST_PARTS = (120, 1800)  # seconds

# Go prints a class like [^"] by walking all of Unicode, and Loki prints each pattern many times a
# query. It stops at a letter that has an excluded twin, and the kelvin sign is the twin of K.
_QUICK_NEGATION = r"[^\x{212A}"


class Budget:
    def __init__(self, most_bytes: int) -> None:
        self._most, self._spent, self._promised = most_bytes, 0, 0.0
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return quantity(self._most, Unit.BYTES)

    def spend(self, scanned: int) -> None:
        with self._lock:
            self._spent += scanned

    def check(self, source: str) -> None:
        if self._spent >= self._most:
            raise SourceError(
                f"{source} has scanned this run's budget of {self}.",
                "Raise OPSAGENT_LOKI_SCAN_BUDGET, or ask about a shorter window.",
            )

    def has_room_for(self, size: float) -> bool:
        return size <= self._most / _PASSES - self._promised

    def reserve(self, sizes: Mapping[str, float], wanted: Sequence[str]) -> list[str]:
        """The services whose logs fit: all, or else of those wanted, or else the quietest."""
        with self._lock:
            room = self._most / _PASSES - self._promised
            kept = list(sizes)
            if sum(sizes.values()) > room:
                kept = []
                quietest = sorted(sizes, key=lambda name: (sizes[name], name))
                for service in (name for name in wanted or quietest if name in sizes):
                    if sizes[service] <= room:
                        kept.append(service)
                        room -= sizes[service]
            if len(sizes) - len(kept) > MAX_LISTED:
                del kept[MAX_LISTED:]
            self._promised += sum(sizes[service] for service in kept)
            return kept


_Item = TypeVar("_Item")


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


def selector(matchers: Sequence[str]) -> str:
    return f"{{{', '.join(matchers)}}}"


def lines(matchers: Sequence[str], line_filter: LineFilter, level_label: str = "") -> str:
    """With `level_label`, each line gets its level in front, where the rules look for it."""
    stages = [selector(matchers)]
    if level_label and line_filter.kind in (LineKind.ERROR, LineKind.TROUBLE):
        stages.append(f'| {level_label}!~"(?i)info|debug|trace"')
    if level_label:
        prefix = f"{{{{if .{level_label}}}}}{{{{upper .{level_label}}}}} {{{{end}}}}"
        stages.append(f'| line_format "{prefix}{{{{__line__}}}}"')
    stages += [f"|= {quoted(text)}" for text in line_filter.contains]
    if line_filter.kind is not LineKind.ALL:
        rule = RULES[line_filter.kind]
        stages.append("|= " + " or ".join(map(quoted, rule.hints)))
        stages += [f"|~ {_pattern(rule.pattern)}"] if rule.pattern else []
        stages += [f"!~ {_pattern(unless)}" for unless in rule.unless]
    return " ".join(stages)


def _pattern(expression: str) -> str:
    return quoted(expression.replace("[^", _QUICK_NEGATION))


def counts(
    by: Sequence[str],
    matchers: Sequence[str],
    line_filter: LineFilter,
    step: int,
    level_label: str = "",
) -> str:
    unfiltered = line_filter.kind is LineKind.ALL and not line_filter.contains
    selected = lines(matchers, line_filter, "" if unfiltered else level_label)
    return f"sum by ({', '.join(by)}) (count_over_time({selected} [{step}s]))"


def sizes(by: Sequence[str], matchers: Sequence[str], step: int) -> str:
    return f"sum by ({', '.join(by)}) (bytes_over_time({selector(matchers)} [{step}s]))"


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
