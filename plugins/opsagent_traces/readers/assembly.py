"""Makes a tree of one trace's spans, however they were damaged on the way."""

from collections.abc import Sequence
from heapq import nlargest
from operator import attrgetter

from opsagent.plugin import Context, counted
from opsagent_traces.readers.ids import lot
from opsagent_traces.readers.raw import RawSpan
from opsagent_traces.trace import MISSING, ROOT, SpanKind, Trace, TraceSpan

MAX_SPANS = 2_000  # of one trace
MAX_SPANS_A_READ = 100_000
# No request takes a day. Such a duration is an end before the start, read as unsigned.
_MAX_LENGTH = 86_400
_CALLING = (SpanKind.CLIENT, SpanKind.PRODUCER)


def assemble(spans: Sequence[RawSpan], query: str) -> Trace:
    kept = sorted(trimmed(spans), key=attrgetter("start"))
    parents = _parents(kept)
    _break_circles(parents)
    time = kept[0].start
    built = tuple(
        TraceSpan(
            span.service, span.operation, parent, round(span.start - time, 6), round(seconds, 6),
            span.failed, span.kind, span.peer,
        )
        for span, parent, seconds in zip(kept, parents, _durations(kept, parents), strict=True)
    )  # fmt: skip
    namespaces = {span.service: span.namespace for span in kept if span.namespace}
    return Trace.model_construct(
        time=time, query=query, id=kept[0].trace, spans=built, namespaces=namespaces
    )


def trimmed(spans: Sequence[RawSpan]) -> list[RawSpan]:
    """Without repeats. Of too many, the failed and the longest, among which are the parents."""
    distinct = {(span.id, span.service, span.kind): span for span in spans}.values()
    if len(distinct) <= MAX_SPANS:
        return list(distinct)
    failed = nlargest(MAX_SPANS // 2, (span for span in distinct if span.failed), key=length)
    chosen = set(failed)
    others = (span for span in distinct if span not in chosen)
    return failed + nlargest(MAX_SPANS - len(failed), others, key=length)


def length(span: RawSpan) -> float:
    return span.seconds if 0 <= span.seconds < _MAX_LENGTH else 0.0


def bounded(traces: Sequence[Trace], source: str, context: Context) -> list[Trace]:
    """Oldest first, and no more than can be analysed and recorded."""
    kept, room = [], MAX_SPANS_A_READ
    for trace in sorted(traces, key=lambda trace: lot(trace.id[::-1])):  # a fresh draw
        if (room := room - len(trace.spans)) < 0:
            context.note_gap(f"The traces of {source} are large, so fewer were sampled.")
            break
        kept.append(trace)
    if cut := sum(len(trace.spans) == MAX_SPANS for trace in kept):
        context.note_gap(
            f"In {counted(cut, 'trace')} of {source}, only the {MAX_SPANS:,} longest or failed "
            "spans were read."
        )
    return sorted(kept, key=attrgetter("time", "id"))


def _parents(spans: Sequence[RawSpan]) -> list[int]:
    """In Zipkin's model, both sides of a call have the same id and the same parent."""
    holders: dict[str, list[int]] = {}
    for position, span in enumerate(spans):
        holders.setdefault(span.id, []).append(position)
    for sharing in holders.values():
        if len(sharing) > 1:  # the caller first
            sharing.sort(key=lambda n: (spans[n].kind not in _CALLING, -length(spans[n])))
    parents = []
    for position, span in enumerate(spans):
        if (caller := holders[span.id][0]) != position:
            parents.append(caller)
        elif not span.parent or span.parent == span.id:
            parents.append(ROOT)
        elif len(sharing := holders.get(span.parent, [MISSING])) == 1:
            parents.append(sharing[0])
        else:
            local = [n for n in sharing if spans[n].service == span.service]
            parents.append((local or sharing)[-1])
    return parents


def _break_circles(parents: list[int]) -> None:
    reached_from = [-1] * len(parents)
    for first in range(len(parents)):
        path, at = [], first
        while at >= 0 and reached_from[at] < 0:
            reached_from[at] = first
            path.append(at)
            at = parents[at]
        if at in path:
            parents[min(path[path.index(at) :])] = MISSING  # the earliest


def _durations(spans: Sequence[RawSpan], parents: Sequence[int]) -> list[float]:
    """A span with an impossible duration lasts until its last child ends."""
    seconds = list(map(length, spans))
    for position in reversed(range(len(spans))):
        parent = parents[position]
        if parent >= 0 and not 0 <= spans[parent].seconds < _MAX_LENGTH:
            until = spans[position].start + seconds[position] - spans[parent].start
            seconds[parent] = max(seconds[parent], min(until, _MAX_LENGTH))
    return seconds
