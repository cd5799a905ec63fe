"""The traces in the files given to --from."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from opsagent.plugin import Context, Feed, Span, Wanted, listed
from opsagent_traces import formats
from opsagent_traces.feeds import COLUMNS, SpanFormat, format_of
from opsagent_traces.formats import (
    LISTS,
    MAX_SPANS,
    RawSpan,
    SpanBatch,
    assemble,
    bounded,
    canonical,
    length,
    lot,
    read_spans,
    read_trace,
    trimmed,
)
from opsagent_traces.model import SpanKind, Trace

if TYPE_CHECKING:
    from opsagent.plugin import DataFile

_NO_PARENT = frozenset(("", "-", "-1", "root", "null", "none", "nan", "na", "n/a", "\\n"))
_NO_ERROR = frozenset(("", "-", "0", "0.0", "false", "f", "no", "n", "ok", "null", "none", "nan"))

MAX_HELD = 200_000  # spans, which take about 90 MB
_KEPT_WHEN_FULL = 0.75
_TIME = itemgetter(0)


def spans_in(file: "DataFile") -> Iterator[RawSpan]:
    match format_of(file):
        case SpanFormat.JAEGER:
            return _from_json(file, file.json_items("data", large=True), _jaeger_item)
        case SpanFormat.OTLP:
            items = file.json_items(*LISTS, large=True)
            return _from_json(file, items, read_spans)
        case _:
            return _from_table(file)


def _jaeger_item(item: Any) -> SpanBatch:
    found_none = item.get("data", ()) is None
    return SpanBatch([], []) if found_none else read_trace(item)


def _from_json(
    file: "DataFile", items: Iterable[Any], read: Callable[[Any], SpanBatch]
) -> Iterator[RawSpan]:
    for item in items:
        try:
            spans, problems = read(item)
        except formats.MISSHAPEN:
            spans, problems = [], ["this holds no spans"]
        file.holds(len(spans) + len(problems))
        for problem in problems:
            file.skip(problem)
        yield from spans


def _from_table(file: "DataFile") -> Iterator[RawSpan]:
    for row in file.rows(*COLUMNS):
        try:
            yield _row(row, file)
        except ValueError as error:
            file.skip(error)


def _row(row: dict[str, str], file: "DataFile") -> RawSpan:
    seconds = file.number(row["duration_seconds"], "duration_seconds")
    if math.isnan(seconds):
        raise ValueError("a span has no duration_seconds")
    parent = row["parent_id"].lower()
    return RawSpan(
        formats.required(row["trace_id"], "trace_id"),
        formats.required(row["span_id"], "span_id").lower(),
        "" if parent in _NO_PARENT or (len(parent) == 16 and not parent.strip("0")) else parent,
        formats.name_of(formats.required(row["service"], "service")),
        formats.name_of(row["operation"]),
        file.time(row["start"]),
        seconds,
        *_outcome(row.get("error"), row.get("status", row.get("status_code")), row.get("kind")),
        formats.name_of(row["peer"]) if "peer" in row else "",
        formats.name_of(row["namespace"]) if "namespace" in row else "",
    )


@lru_cache(maxsize=256)
def _outcome(
    error: str | None, status: str | None, written_kind: str | None
) -> tuple[bool | None, SpanKind]:
    """A status is HTTP's or OpenTelemetry's."""
    kind = formats.kind_of(written_kind)
    if error is None and status is None:
        return None, kind
    tags: dict[str, object] = {"error": (error or "").lower() not in _NO_ERROR}
    if status and len(code := status.removesuffix(".0")) == 3 and code.isdigit():
        tags["http.status_code"] = code
    return formats.has_failed(tags, kind, status), kind


class FileFeed(Feed[Trace]):
    """Holds the traces whose lot is below a share, so each is whole, whatever the order."""

    def __init__(self, files: Sequence["DataFile"]) -> None:
        self.name = listed(list(dict.fromkeys(file.name for file in files)))
        self._spans: dict[str, list[RawSpan]] = {}
        self._origins: dict[str, str] = {}
        self._services: set[str] = set()
        self._share, self._held = 1.0, 0
        first, last = math.inf, -math.inf
        for file in files:
            for span in spans_in(file):
                if not first <= span.start <= last:
                    first, last = min(first, span.start), max(last, span.start)
                self._hold(span, file.name)
        self.extent = Span(first, last) if first <= last else None
        self._by_time = sorted(
            (min(span.start for span in spans), trace_id) for trace_id, spans in self._spans.items()
        )

    def services(self, span: Span, context: Context) -> set[str]:
        return set(self._services)

    def read(self, wanted: Wanted, context: Context) -> list[Trace]:
        if self._share < 1:
            context.note_gap(
                f"There are over {MAX_HELD:,} spans in {self.name}, so an even sample of "
                f"{100 * self._share:.2g}% of the traces was kept."
            )
        first = bisect_left(self._by_time, wanted.span.start, key=_TIME)
        last = bisect_right(self._by_time, wanted.span.end, key=_TIME)
        found = [trace_id for _, trace_id in self._by_time[first:last]]
        if "id" in wanted.options:
            asked = canonical(wanted.options["id"])
            found = [trace_id for trace_id in found if canonical(trace_id) == asked]
        found = [trace_id for trace_id in found if _suits(self._spans[trace_id], wanted)]
        chosen = _spread(found, wanted.limit)
        traces = [assemble(self._spans[one], self._origins[one]) for one in chosen]
        return bounded(traces, self.name, context)

    def _hold(self, span: RawSpan, origin: str) -> None:
        if len(self._services) < MAX_HELD:
            self._services.add(span.service)
        if (spans := self._spans.get(span.trace)) is None:
            if lot(span.trace) >= self._share:
                return
            spans = self._spans[span.trace] = []
            self._origins[span.trace] = origin
        spans.append(span)
        self._held += 1
        if len(spans) > 2 * MAX_SPANS:
            self._held -= len(spans)
            spans[:] = trimmed(spans)
            self._held += len(spans)
        while self._held > MAX_HELD:
            self._share *= _KEPT_WHEN_FULL
            for trace_id in [one for one in self._spans if lot(one) >= self._share]:
                self._held -= len(self._spans.pop(trace_id))
                del self._origins[trace_id]


def _suits(spans: Sequence[RawSpan], wanted: Wanted) -> bool:
    """As `Trace.fits` and `Trace.involves`, without the cost of building each trace."""
    options = wanted.options
    return (
        (not wanted.services or any(span.service in wanted.services for span in spans))
        and ("failed" not in options or any(span.failed for span in spans))
        and (
            "slower_than" not in options or max(map(length, spans)) >= float(options["slower_than"])
        )
    )


def _spread(ids: list[str], limit: int | None) -> list[str]:
    """One by lot from each stretch. Every nth would miss requests that come in turns."""
    if limit is None or len(ids) <= limit:
        return ids
    edges = [n * len(ids) // max(limit, 1) for n in range(limit + 1)]
    return [min(ids[start:end], key=lot) for start, end in pairwise(edges)]
