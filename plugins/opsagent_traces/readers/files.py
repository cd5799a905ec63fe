"""The traces in the files given to --from, in bounded memory."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter
from typing import TYPE_CHECKING

from opsagent.plugin import Context, Feed, Span, Wanted, listed
from opsagent_traces.readers.assembly import MAX_SPANS, assemble, bounded, length, trimmed
from opsagent_traces.readers.file_spans import spans_in
from opsagent_traces.readers.ids import canonical, lot
from opsagent_traces.readers.raw import RawSpan
from opsagent_traces.trace import Trace

if TYPE_CHECKING:
    from opsagent.plugin import DataFile

MAX_HELD = 200_000  # spans, which take about 90 MB
_KEPT_WHEN_FULL = 0.75
_TIME = itemgetter(0)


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
