"""Decides which traces to read: an even sample, and more where it could miss trouble."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from opsagent.plugin import Context, Feed, Scope, SourceError, Span, Wanted, attempt, duration
from opsagent_traces.model import Trace, TraceSpan

_MAX_BASELINE_TRACES, _MAX_WINDOW_TRACES, _MAX_FOCUS_TRACES = 100, 250, 150
_FOCUS_SECONDS = 300

_MAX_NAMED_TRACES = 150  # in the window, besides those in the general sample
_MAX_FOUND_TRACES = 100  # of a search for failed or for slow ones
_SLOW_QUANTILE, _SLOW_FACTOR = 0.95, 2  # a slow trace takes twice the p95 of the baseline
# A burst is so many failed or slow requests to one service, within so long.
_BURST_TRACES, _BURST_SECONDS = 5, 300
_MAX_BURSTS, _MAX_BURST_TRACES, _BURST_MARGIN_SECONDS = 3, 80, 90
# The usual time between sampled traces above which brief trouble could go unseen. It may be longer
# if the searches returned every failed and slow trace.
_MAX_HOLE_SECONDS, _MAX_SEARCHED_HOLE_SECONDS = 300, 1200


class _Burst(NamedTuple):
    service: str
    span: Span


@dataclass(frozen=True, slots=True)
class Sampler:
    """Reads a bounded number of traces, chosen by time and service so that rates stay unbiased."""

    feeds: Sequence[Feed[Trace]]
    scope: Scope
    context: Context

    @property
    def source(self) -> str:
        return " and ".join(feed.name for feed in self.feeds)

    def sample(
        self, services: tuple[str, ...] = (), limit: int = _MAX_WINDOW_TRACES
    ) -> list[Trace]:
        """Sample the window, the baseline and the focus. Return nothing if the window is empty."""
        scope = self.scope
        if not (traces := self.read(Wanted(scope.window, services, limit))):
            return []
        extra_reads = {}
        if scope.baseline_start < scope.start:
            baseline = Span(scope.baseline_start, scope.start)
            extra_reads["before the window"] = Wanted(baseline, services, _MAX_BASELINE_TRACES)
        if scope.focus and _may_be_cut(traces, limit):
            near = Span(scope.focus - _FOCUS_SECONDS, scope.focus + _FOCUS_SECONDS)
            if 0 < (near := near.within(scope.window)).seconds < scope.window.seconds:
                extra_reads["near the time asked about"] = Wanted(near, services, _MAX_FOCUS_TRACES)
        for when, wanted in extra_reads.items():
            traces += self._read_optional(f"the traces {when}", wanted)
        return _deduplicate(traces)

    def thorough_sample(self) -> list[Trace]:
        """Take a sample that can show health, as it must where there are no metrics.

        An even sample has little of a minor service or of a few bad minutes. So the source searches
        for failed and slow traces, and their bursts are sampled too. What the searches return is
        left out, as it would bias the rates.
        """
        scope, traces = self.scope, self.sample()
        named = tuple(scope.services)
        if any(2 * len(_involving((name,), traces)) < len(traces) for name in named):
            own = attempt("read the named services' traces", self._sample_named, self.context)
            traces = _deduplicate(traces + (own or []))
        deciding = named if scope.confined else ()
        if not (relevant := _involving(deciding, traces)):
            return traces
        limit = _slow_limit(relevant, scope)
        failed = self._search("failed", deciding, {"failed": "1"})
        slow = self._search("slow", deciding, {"slower_than": str(limit)})
        bursts = [
            *_bursts(failed, lambda span: bool(span.failed)),
            *_bursts(slow, lambda span: span.seconds >= limit),
        ]
        for burst in _distinct(bursts):
            traces += self._sample_around(burst, traces)
        is_cut = any(_may_be_cut(found, _MAX_FOUND_TRACES) for found in (failed, slow))
        self._note_holes(relevant, _MAX_HOLE_SECONDS if is_cut else _MAX_SEARCHED_HOLE_SECONDS)
        return _deduplicate(traces)

    def read(self, wanted: Wanted, context: Context | None = None) -> list[Trace]:
        """Read from every feed. Raise only if all of them fail."""
        context, errors = context or self.context, []
        traces: list[Trace] = []
        for feed in self.feeds:
            try:
                traces += feed.read(wanted, context)
            except SourceError as error:
                errors.append(error)
        if errors and len(errors) == len(self.feeds):
            raise errors[0]
        for failure in errors:
            context.note_gap(f"Could not read some of the traces: {failure}", partial=True)
        return _deduplicate(traces)

    def _read_optional(self, what: str, wanted: Wanted) -> list[Trace]:
        return attempt(f"read {what}", partial(self.read, wanted), self.context) or []

    def _sample_named(self, context: Context) -> list[Trace]:
        return replace(self, context=context).sample(tuple(self.scope.services), _MAX_NAMED_TRACES)

    def _search(self, kind: str, services: tuple[str, ...], options: dict[str, str]) -> list[Trace]:
        wanted = Wanted(self.scope.window, services, _MAX_FOUND_TRACES, options)
        return self._read_optional(f"the {kind} traces", wanted)

    def _sample_around(self, burst: _Burst, held: Sequence[Trace]) -> list[Trace]:
        """Sample the service at the time of the burst and before it, where little is held yet."""
        scope, margin, service = self.scope, _BURST_MARGIN_SECONDS, (burst.service,)
        near = Span(burst.span.start - margin, burst.span.end + margin).within(scope.with_baseline)
        times, more = [trace.time for trace in _involving(service, held)], []
        for span in (near, Span(scope.baseline_start, near.start)):
            if sum(span.start <= time <= span.end for time in times) < _MAX_BURST_TRACES / 2:
                wanted = Wanted(span, service, _MAX_BURST_TRACES)
                more += self._read_optional(f"more traces of {burst.service}", wanted)
        return more

    def _note_holes(self, traces: Sequence[Trace], tolerated: float) -> None:
        scope = self.scope
        times = [trace.time for trace in _since(scope.start, traces)]
        edges = pairwise([scope.start, *times, scope.end])
        holes = [end - start for start, end in edges if end - start > tolerated]
        if is_partial(traces, scope) and sum(holes) > scope.window.seconds / 2:
            self.context.note_gap(
                f"The sampled traces are up to {duration(max(holes))} apart, so they can miss "
                "brief trouble. Ask about a shorter window, or add metrics.",
                blind=True,
            )


def is_partial(sample: Iterable[Trace], scope: Scope) -> bool:
    """Return whether the window may have more traces than the sample."""
    return _may_be_cut(_since(scope.start, sample), _MAX_WINDOW_TRACES)


def _may_be_cut(found: Sized, limit: int) -> bool:
    """Return whether there may be more. A result that is far from full holds all that there is."""
    return len(found) > limit / 2


def _since(start: float, traces: Iterable[Trace]) -> list[Trace]:
    return [trace for trace in traces if trace.time >= start]


def _involving(services: Sequence[str], traces: Iterable[Trace]) -> list[Trace]:
    return [trace for trace in traces if not services or any(map(trace.involves, services))]


def _slow_limit(traces: Sequence[Trace], scope: Scope) -> float:
    usual = [trace for trace in traces if trace.time < scope.start] or traces
    durations = sorted(max(span.seconds for span in trace.spans) for trace in usual)
    return round(_SLOW_FACTOR * durations[int(_SLOW_QUANTILE * (len(durations) - 1))], 6)


def _bursts(found: Iterable[Trace], is_bad: Callable[[TraceSpan], bool]) -> Iterator[_Burst]:
    """Yield each service's densest run of bad traces. The shortest bad span is the innermost."""
    times = defaultdict(list)
    for trace in found:
        if bad := min(filter(is_bad, trace.spans), key=attrgetter("seconds"), default=None):
            times[bad.service].append(trace.time)
    for service, moments in times.items():
        runs = map(Span, moments, moments[_BURST_TRACES - 1 :])
        densest = min(runs, key=attrgetter("seconds"), default=None)
        if densest and densest.seconds <= _BURST_SECONDS:
            yield _Burst(service, densest)


def _distinct(bursts: Iterable[_Burst]) -> list[_Burst]:
    """Return the densest bursts, without one that the sample around another will hold."""
    kept: list[_Burst] = []
    for burst in sorted(bursts, key=lambda burst: burst.span.seconds):
        near = (k for k in kept if abs(k.span.start - burst.span.start) < _BURST_MARGIN_SECONDS)
        if all(other.service != burst.service for other in near):
            kept.append(burst)
    return kept[:_MAX_BURSTS]


def _deduplicate(traces: list[Trace]) -> list[Trace]:
    """Keep the copy of each trace that has the most spans, and sort by time."""
    fullest = {trace.id: trace for trace in sorted(traces, key=lambda trace: len(trace.spans))}
    return sorted((trace for trace in fullest.values() if trace.spans), key=attrgetter("time"))
