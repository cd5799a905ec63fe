"""Reads traces from the files given to --from, in bounded memory."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from opsagent.plugin import Context, Feed, Span, Wanted, listed
from opsagent_traces import formats
from opsagent_traces.feeds import DURATION_COLUMNS, SpanFormat, format_of, span_columns
from opsagent_traces.formats import (
    MAX_SPANS_PER_TRACE,
    OTLP_LIST_KEYS,
    RawSpan,
    SpanBatch,
    assemble,
    canonical_id,
    limit_traces,
    read_jaeger,
    read_otlp,
    stable_random,
    trim_spans,
    valid_seconds,
)
from opsagent_traces.model import SpanKind, Trace

if TYPE_CHECKING:
    from opsagent.plugin import DataFile

_NO_PARENT = frozenset(("", "-", "-1", "root", "null", "none", "nan", "na", "n/a", "\\n"))
_NO_ERROR = frozenset(("", "-", "0", "0.0", "false", "f", "no", "n", "ok", "null", "none", "nan"))

_MAX_HELD_SPANS = 200_000  # about 90 MB
_SHARE_KEPT_WHEN_FULL = 0.75
_START_TIME = itemgetter(0)


class FileFeed(Feed[Trace]):
    """Holds the files' traces, or an even sample of them if there are too many spans.

    A trace is kept if the hash of its id is below a share, so it stays whole in any file order.
    """

    def __init__(self, files: Sequence["DataFile"]) -> None:
        self.name = listed(list(dict.fromkeys(file.name for file in files)))
        self._spans: dict[str, list[RawSpan]] = {}
        self._origins: dict[str, str] = {}
        self._services: set[str] = set()
        self._share, self._held = 1.0, 0
        first, last = math.inf, -math.inf
        for file in files:
            for span in _read_spans(file):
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
                f"There are over {_MAX_HELD_SPANS:,} spans in {self.name}, so an even sample of "
                f"{100 * self._share:.2g}% of the traces was kept."
            )
        first = bisect_left(self._by_time, wanted.span.start, key=_START_TIME)
        last = bisect_right(self._by_time, wanted.span.end, key=_START_TIME)
        ids = [trace_id for _, trace_id in self._by_time[first:last]]
        if "id" in wanted.options:
            wanted_id = canonical_id(wanted.options["id"])
            ids = [trace_id for trace_id in ids if canonical_id(trace_id) == wanted_id]
        ids = [trace_id for trace_id in ids if _matches(self._spans[trace_id], wanted)]
        chosen = _even_sample(ids, wanted.limit)
        traces = [assemble(self._spans[trace_id], self._origins[trace_id]) for trace_id in chosen]
        return limit_traces(traces, self.name, context)

    def _hold(self, span: RawSpan, origin: str) -> None:
        if len(self._services) < _MAX_HELD_SPANS:
            self._services.add(span.service)
        if (spans := self._spans.get(span.trace)) is None:
            if stable_random(span.trace) >= self._share:
                return
            spans = self._spans[span.trace] = []
            self._origins[span.trace] = origin
        spans.append(span)
        self._held += 1
        if len(spans) > 2 * MAX_SPANS_PER_TRACE:
            self._held -= len(spans)
            spans[:] = trim_spans(spans)
            self._held += len(spans)
        while self._held > _MAX_HELD_SPANS:
            self._share *= _SHARE_KEPT_WHEN_FULL
            for trace_id in [held for held in self._spans if stable_random(held) >= self._share]:
                self._held -= len(self._spans.pop(trace_id))
                del self._origins[trace_id]


def _matches(spans: Sequence[RawSpan], wanted: Wanted) -> bool:
    """Apply `Trace.fits` and `Trace.involves` without the cost of building the trace."""
    options = wanted.options
    return (
        (not wanted.services or any(span.service in wanted.services for span in spans))
        and ("failed" not in options or any(span.failed for span in spans))
        and (
            "slower_than" not in options
            or max(map(valid_seconds, spans)) >= float(options["slower_than"])
        )
    )


def _even_sample(ids: list[str], limit: int | None) -> list[str]:
    """Pick one id at random from each slice. Every nth id would miss requests that alternate."""
    if limit is None or len(ids) <= limit:
        return ids
    edges = [n * len(ids) // max(limit, 1) for n in range(limit + 1)]
    return [min(ids[start:end], key=stable_random) for start, end in pairwise(edges)]


def _read_spans(file: "DataFile") -> Iterator[RawSpan]:
    match format_of(file):
        case SpanFormat.JAEGER:
            return _read_json(file, file.json_items("data", large=True), _read_jaeger_item)
        case SpanFormat.OTLP:
            items = file.json_items(*OTLP_LIST_KEYS, large=True)
            return _read_json(file, items, read_otlp)
        case _:
            return _read_table(file)


def _read_jaeger_item(item: Any) -> SpanBatch:
    is_empty = item.get("data", ()) is None
    return SpanBatch([], []) if is_empty else read_jaeger(item)


def _read_json(
    file: "DataFile", items: Iterable[Any], read: Callable[[Any], SpanBatch]
) -> Iterator[RawSpan]:
    for item in items:
        try:
            spans, problems = read(item)
        except formats.MALFORMED_ERRORS:
            spans, problems = [], ["this holds no spans"]
        file.holds(len(spans) + len(problems))
        for problem in problems:
            file.skip(problem)
        yield from spans


def _read_table(file: "DataFile") -> Iterator[RawSpan]:
    columns = span_columns(file)
    further: list[str] | None = None
    for row in file.rows(*columns):
        if further is None:
            further = [key for key in row if key not in (*columns, "peer", "namespace")]
        try:
            yield _parse_row(row, columns, further, file)
        except ValueError as error:
            file.skip(error)


def _parse_row(
    row: dict[str, str], columns: list[str], further: list[str], file: "DataFile"
) -> RawSpan:
    trace_id, span_id, parent_id, service, operation, start, duration = columns
    seconds = file.number(row[duration], duration)
    if math.isnan(seconds):
        raise ValueError(f"a span has no {duration}")
    if seconds and not row[duration][-1].isalpha():  # a value with a unit is converted already
        if duration not in DURATION_COLUMNS:
            raise ValueError("the duration has no unit; name its column duration_ms, for example")
        seconds *= DURATION_COLUMNS[duration]
    parent, status = row[parent_id].lower(), row.get("status", row.get("status_code"))
    return RawSpan(
        formats.required(row[trace_id], "trace_id"),
        formats.required(row[span_id], "span_id").lower(),
        "" if parent in _NO_PARENT or (len(parent) == 16 and not parent.strip("0")) else parent,
        formats.name_of(formats.required(row[service], "service")),
        formats.name_of(row[operation]),
        file.time(row[start]),
        seconds,
        *_failure_and_kind(row.get("error"), status, row.get("kind")),
        formats.name_of(row["peer"]) if "peer" in row else "",
        formats.name_of(row["namespace"]) if "namespace" in row else "",
        formats.attributes_of(SpanKind.UNKNOWN, {key: row.get(key) for key in further}),
    )


@lru_cache(maxsize=256)
def _failure_and_kind(
    error: str | None, status: str | None, kind_text: str | None
) -> tuple[bool | None, SpanKind]:
    """Parse a row's error, status and kind. The status may be HTTP's or OpenTelemetry's."""
    kind = formats.kind_of(kind_text)
    if error is None and status is None:
        return None, kind
    tags: dict[str, object] = {"error": (error or "").lower() not in _NO_ERROR}
    if status and len(code := status.removesuffix(".0")) == 3 and code.isdigit():
        tags["http.status_code"] = code
    return formats.has_failed(tags, kind, status), kind
