"""Answers the log protocol. Loki does the counting; only samples of lines are fetched."""

import re
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from opsagent.domain.context import Context
from opsagent.domain.errors import SourceError
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.domain.threads import side_by_side
from opsagent.domain.time import Span
from opsagent.domain.units import listed
from opsagent.sources.http.server import PARALLEL_QUERIES, Server, TaskSession
from opsagent.sources.loki import logql

# Loki 3 fills service_name from most of the others, in about this order.
_SERVICE_LABELS = (
    *("service_name", "service", "app", "application", "app_name", "app_kubernetes_io_name"),
    *("container", "container_name", "k8s_container_name", "component", "workload", "name", "job"),
)
_SOUNDS_LIKE_A_SERVICE = re.compile(r"(?i)\w*(service|svc|app|deployment|program|unit)\w*", re.A)
_UNNAMED = "unknown_service"


class Loki:
    def __init__(self, server: Server, service_label: str | None = None) -> None:
        self.name = server.name
        self._server = server
        self._label = service_label

    def services(self, span: Span, context: Context) -> set[str]:
        label = self._service_label(span, context)
        return self._values(label, span, context) if label else set()

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        if not (label := self._service_label(span, context)):
            return [LineCounts({}) for _ in filters]

        def count_one(line_filter: LineFilter) -> LineCounts:
            # Each point counts the step that ends at it.
            points = Span(span.start + step, span.end)
            query = logql.counts(label, line_filter, step)
            data = self._get("query_range", points, context, query=query, step=step)
            with self._server.faults.reading():
                return LineCounts(
                    {
                        str(result["metric"][label]): {
                            round(float(time)) - step: round(float(lines))
                            for time, lines in result["values"]
                        }
                        for result in data["result"] or ()
                    }
                )

        return side_by_side(count_one, filters, PARALLEL_QUERIES)

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        if not requests or not (label := self._service_label(requests[0].span, context)):
            return [[] for _ in requests]

        def read_one(request: LineRequest) -> list[LogLine]:
            query = logql.lines(label, request.filter)
            options = {"query": query, "limit": request.limit, "direction": "forward"}
            data = self._get("query_range", request.span, context, **options)
            with self._server.faults.reading():
                lines = [line for result in data["result"] or () for line in _lines(result, label)]
            return sorted(lines, key=attrgetter("time"))

        return side_by_side(read_one, requests, PARALLEL_QUERIES)

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        return logql.counts(self._label or _SERVICE_LABELS[0], line_filter, step)

    def _service_label(self, span: Span, context: Context) -> str | None:
        """The first likely label that tells services apart. None where there are no logs."""
        if self._label:
            return self._label
        with self._server.faults.reading():
            present = sorted(map(str, self._get("labels", span, context) or ()))
        likely = [label for label in _SERVICE_LABELS if label in present]
        likely += [n for n in present if _SOUNDS_LIKE_A_SERVICE.fullmatch(n) and n not in likely]
        single = None
        for label in likely:
            values = self._values(label, span, context) - {_UNNAMED}
            if len(values) > 1:
                self._label = label
                return label
            single = single or (label if values else None)
        if present and not single:
            raise SourceError(
                f"{self.name} has no label that seems to name a service; it has {listed(present)}.",
                "Set OPSAGENT_LOKI_SERVICE_LABEL to the right one.",
            )
        self._label = single
        return single

    def _values(self, label: str, span: Span, context: Context) -> set[str]:
        with self._server.faults.reading():
            return set(map(str, self._get(f"label/{label}/values", span, context) or ()))

    def _get(self, path: str, span: Span, context: Context, **params: object) -> Any:
        params |= {"start": _nanoseconds(span.start), "end": _nanoseconds(span.end)}
        url = f"{self._server.address}/loki/api/v1/{path}"
        return TaskSession(self._server, context).request("GET", url, params=params).json()["data"]


def _lines(result: dict[str, Any], label: str) -> list[LogLine]:
    labels = result["stream"]
    # Loki files a trace's lines under different guessed levels; they are still one stream.
    stream = str(sorted(item for item in labels.items() if not item[0].endswith("level")))
    service = str(labels[label])
    return [LogLine(int(e[0]) / 1e9, service, str(e[1]), stream) for e in result["values"]]


def _nanoseconds(instant: float) -> int:
    return round(instant * 1e6) * 1000
