"""Judges the requests in access logs as metric-agent judges a service's own request metrics."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opsagent.agents.base import Assignment
from opsagent.agents.logs.sampling import Timeline, on_steps
from opsagent.agents.metrics.agent import MetricSweep
from opsagent.analysis.logs.access import learn_access_layout, route_of, upstream_of
from opsagent.analysis.logs.templates import without_variables
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence
from opsagent.domain.logs import LineCounts, LogLine
from opsagent.domain.signals import SYMPTOMS, Series, Signal
from opsagent.errors import SourceError
from opsagent.sources.protocols import LogSource, Screened
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, MINUTE, Span, round_step

_MAX_STEPS = 360
# Fine steps tell episodes apart, but only if each has several requests.
_BUSY_STEP, _BUSY_LINES_PER_SECOND = 15, 1
# Every line of a span is parsed, so a search through days of logs would strain the server.
_MAX_EXTRA_SECONDS = 7 * HOUR
_STATUS_OF = {Signal.ERRORS: 5, Signal.REJECTIONS: 4}
_MIN_SAMPLED_REQUESTS, _MAIN_SHARE = 5, 0.8
_LINES_TO_LEARN = 60


def request_facts(
    source: LogSource,
    assignment: Assignment,
    services: Sequence[str],
    timeline: Timeline,
    all_lines: LineCounts,
) -> list[Evidence]:
    """Return facts on the traffic, errors and latency in the logs of these services, or all."""
    span = assignment.scope.with_baseline
    busiest = max(sum(steps.values()) for steps in all_lines.by_service.values())
    is_busy = busiest >= _BUSY_LINES_PER_SECOND * timeline.span.seconds
    step = min(_BUSY_STEP if is_busy else MINUTE, timeline.step)
    metrics = _AccessLogMetrics(source, tuple(services), step, span.seconds)
    overview = [
        _until_last_line(series, all_lines.by_service.get(series.service, {}), metrics.step(span))
        for series in metrics.overview(span, assignment.context)
    ]
    return MetricSweep(metrics, assignment, overview).evidence() if overview else []


def with_route(fact: Evidence, sampled: Sequence[LogLine]) -> Evidence:
    """Add the route and the upstream that most of a fact's failed or slow requests share."""
    if not (fact.abnormal and fact.onset and fact.signal in SYMPTOMS):
        return fact
    harmed = _harmed_requests(fact, [line for line in sampled if line.service == fact.service])
    routes = (one_line(without_variables(route_of(text)), 100) for text in harmed)
    shared = {"route": _shared(routes, len(harmed))}
    shared["upstream"] = one_line(_shared(map(upstream_of, harmed), len(harmed)), 100)
    if not (labels := {name: value for name, value in shared.items() if value}):
        return fact
    wording = {"route": "for {}", "upstream": "passed to {}"}
    where = " and ".join(wording[name].format(value) for name, value in labels.items())
    statement = f"{fact.statement}; in a sample, most of these were {where}"
    return fact.model_copy(update={"statement": statement, "labels": {**fact.labels, **labels}})


@dataclass(frozen=True)
class _AccessLogMetrics:
    """Offers a log source's requests as a metric source."""

    source: LogSource
    wanted: tuple[str, ...]
    min_step: int
    usual_seconds: float

    @property
    def name(self) -> str:
        return self.source.name

    def step(self, span: Span) -> int:
        return round_step(max(self.min_step, span.seconds / _MAX_STEPS))

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        if like is not None and not like:
            return []
        if span.seconds > self.usual_seconds + _MAX_EXTRA_SECONDS:
            raise SourceError("access logs are searched only six hours back.")
        step, services = self.step(span), sorted({s.service for s in like or ()}) or self.wanted
        return self.source.requests(on_steps(span, step), step, services, context)

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        return []

    def screen(self, span: Span, context: Context, near: Sequence[str] = ()) -> Screened:
        return Screened(self.overview(span, context))

    def resources(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return []

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return []

    def services(self, span: Span, context: Context) -> set[str]:
        return self.source.services(span, context)

    def metric_names(self, span: Span, context: Context) -> set[str]:
        return set()

    def named(self, names: Sequence[str], span: Span, context: Context) -> list[Series]:
        return []

    def parts(self, service: str, what: str, span: Span, context: Context) -> list[Series]:
        return []


def _until_last_line(series: Series, lines: Mapping[int, int], step: int) -> Series:
    """Continue the traffic at zero for as long as the service logged anything else."""
    if series.signal is not Signal.TRAFFIC:
        return series
    # The step after the last sample holds the last requests.
    idle = np.arange(series.times[-1] + 2 * step, max(lines, default=0) - step, step)
    times, values = np.append(series.times, idle), np.pad(series.values, (0, len(idle)))
    return replace(series, times=times, values=values)


def _harmed_requests(fact: Evidence, lines: Sequence[LogLine]) -> list[str]:
    onset, end = fact.onset or 0, fact.ended or np.inf
    texts = [line.text for line in dict.fromkeys(lines) if onset <= line.time <= end]
    if not (layout := learn_access_layout(texts[:: 1 + len(texts) // _LINES_TO_LEARN])):
        return []
    requests = zip(texts, layout.statuses(texts), layout.durations(texts), strict=True)
    if fact.signal in _STATUS_OF:
        return [text for text, status, _ in requests if status == _STATUS_OF[fact.signal]]
    slow = ((fact.before or 0) + (fact.during or 0)) / 2
    return [text for text, status, seconds in requests if status and seconds >= slow]


def _shared(values: Iterator[str], total: int) -> str:
    [(value, count)] = Counter(values).most_common(1) or [("", 0)]
    return value if count >= max(_MIN_SAMPLED_REQUESTS, _MAIN_SHARE * total) else ""
