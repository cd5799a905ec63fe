"""The stored form of a recording, and its conversion to and from the program's types.

Users keep recordings indefinitely. To rename or remove a field, a signal, a unit or a kind of
line, raise `VERSION` and convert the older form on reading, as `from_version_1` does. The same
goes for changing a default, because an answer leaves out the fields that have their default.

Times are Unix seconds, a span is `[start, end]`, and a reader ignores fields that it does not know.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from opsagent.domain.diagnosis import Tolerances
from opsagent.domain.evidence import Alert, Call, Gap
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest
from opsagent.domain.scope import Scope, is_live
from opsagent.domain.signals import MAX_VALUE, Series, Signal, Subtype
from opsagent.sources.metric_names import quantile_in, subtype_in
from opsagent.sources.protocols import RuleReading, Samples, Sources
from opsagent.sources.recording.location import RecordedRun
from opsagent.util.units import Span, Unit
from opsagent.version import __version__

FORMAT = "opsagent-recording"
VERSION = 2
_MAX_TIME = 2.2e11  # about the year 9000


def _in_order(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[1] < ends[0]:
        raise ValueError("it ends before it starts")
    return ends


_Time = Annotated[float, Field(ge=-1e10, le=_MAX_TIME)]
_Ends = Annotated[tuple[_Time, _Time], AfterValidator(_in_order)]
_Value = Annotated[float, Field(ge=-(MAX_VALUE**2), le=MAX_VALUE**2)]
_Positive = Annotated[int, Field(gt=0, lt=2**53)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class StoredGap(Stored):
    text: str
    partial: bool = False
    blind: bool = False
    signal: Signal | None = None
    services: tuple[str, ...] = ()


class StoredPlace(Stored):
    name: str
    labels: dict[str, str]
    product: str = ""
    addresses: tuple[str, ...] = ()


class StoredAlert(Stored):
    name: str
    labels: dict[str, str] = {}
    summary: str = ""
    started: _Time
    ended: _Time | None = None
    query: str | None = None
    expression: str | None = None
    runbook_url: str | None = None


class StoredRule(Stored):
    """An alert's rule, as it was evaluated."""

    alert: str
    alert_labels: dict[str, str]
    query: str = ""
    values: tuple[tuple[_Time, _Value], ...] = ()
    unit: Unit = Unit.UNKNOWN
    comparison: Literal[">", ">=", "<", "<=", "==", "!="] | None = None
    limits: tuple[tuple[_Time, _Value], ...] = ()
    held: tuple[_Time, ...] = ()
    step: float = Field(default=0, ge=0, le=1e9)
    labels: dict[str, str] = {}
    runbook_url: str | None = None
    problem: str = ""


class Manifest(Stored):
    """The description of the run, in opsagent-recording.json."""

    format: str
    version: int
    written_by: str  # opsagent's release
    question: str
    now: _Time
    timezone: str
    time_flags: dict[str, str]  # which of at, since, start and end were given
    window: _Ends
    baseline_start: _Time
    focus: _Time | None  # the moment that was asked about
    services: tuple[str, ...]
    confined: bool  # whether --service named the services
    namespaces: tuple[str, ...]  # --namespace
    labels: tuple[str, ...]  # --label
    aliases: dict[str, str]
    calls: tuple[tuple[str, str], ...]  # [caller, callee]
    places: dict[str, StoredPlace] | None  # each service's plain name and labels, for servers
    metrics: str | None  # the source's name
    logs: str | None  # the source's name
    promql: bool  # whether PromQL was available
    simulated: bool  # whether this was the demo
    extent: _Ends | None  # for files: the span that they cover
    notes: tuple[StoredGap, ...]  # for files: the gaps from reading them
    degraded_by: tuple[str, ...]  # the gaps that degraded the run
    answers: int  # the number of lines in the file of answers
    feeds: dict[str, tuple[str, ...]] = {}  # feed names, by agent
    alerts: tuple[StoredAlert, ...] = ()  # the alerts that the run was started with
    service_labels: tuple[str, ...] = ()  # the service_label settings used to read alerts
    thresholds: Tolerances = Tolerances()

    @model_validator(mode="after")
    def _baseline_comes_first(self) -> Self:
        if self.baseline_start > self.window[0]:
            raise ValueError("baseline_start is after the window's start")
        return self


class SeriesName(Stored):
    service: str
    signal: Signal
    measure: str
    labels: dict[str, str]

    @property
    def identity(self) -> tuple[object, ...]:
        return (self.service, self.signal, self.measure, *sorted(self.labels.items()))


class StoredSeries(SeriesName):
    unit: Unit
    query: str
    smear: _Positive  # how many samples one brief event can affect
    above: float  # the level below which a rise is harmless
    times: list[_Time] = Field(min_length=1)
    values: list[_Value]
    subtype: Subtype | None = None
    quantile: Annotated[float, Field(ge=0, le=1)] | None = None
    requests: list[_Value] | None = None  # for a ratio: the requests a second that it is based on

    @model_validator(mode="after")
    def _samples_line_up(self) -> Self:
        lengths = {len(self.times), len(self.values), len(self.requests or self.times)}
        if len(lengths) > 1 or any(a > b for a, b in pairwise(self.times)):
            raise ValueError("its times must ascend, with one value each")
        return self


class StoredFilter(Stored):
    kind: LineKind
    services: tuple[str, ...]  # empty means all
    contains: tuple[str, ...]
    excludes: tuple[str, ...] = ()
    labels: tuple[tuple[str, str], ...] = ()


class StoredRequest(Stored):
    """A request to a source. Each kind sets only the fields that it needs."""

    source: str  # metrics, logs, or an agent and its feed's position: trace-agent/0
    # Most are methods of a source, which `sources/protocols.py` describes. `skipped` is answered
    # with the services left out for the scan budget. `large` has no answer: it is present if the
    # logs were too large to search in full.
    what: Literal[
        "services", "overview", "outliers", "remainder", "metric-names", "promql", "alerts",
        "skipped", "count", "lines", "count-query", "requests", "records", "rules", "named",
        "parts", "large", "screen", "resources",
    ]  # fmt: skip
    span: tuple[_Time, _Time] = (0, 0)
    window: tuple[_Time, _Time] = (0, 0)
    like: tuple[SeriesName, ...] | None = None  # set if only these series were wanted
    promql: str = ""
    filter: StoredFilter = StoredFilter(kind=LineKind.ALL, services=(), contains=())
    step: _Positive = 1
    limit: _Positive = 1
    services: tuple[str, ...] = ()
    metrics: tuple[str, ...] = ()
    sample: int | None = None  # the maximum number of a feed's records
    options: tuple[tuple[str, str], ...] = ()


class StoredFailure(Stored):
    kind: Literal["source", "refused", "timeout", "other"]
    text: str  # for a timeout, the name of the source that was awaited
    seconds: float = Field(default=0, ge=0, le=1e9)  # the limit that a timeout ran into


class StoredAnswer(Stored):
    """One line of opsagent-answers.jsonl.gz: a request, and its answer or failure."""

    ask: StoredRequest
    gaps: tuple[StoredGap, ...] = ()
    failure: StoredFailure | None = None
    names: tuple[str, ...] = ()  # for `screen`, the services whose resources were deferred
    series: tuple[StoredSeries, ...] = ()
    # For each service, [step's start, lines] pairs.
    counts: dict[str, list[tuple[_Time, Annotated[int, Field(ge=0, lt=2**53)]]]] = {}
    lines: tuple[tuple[_Time, str, str, str], ...] = ()  # [time, service, text, stream]
    query: str = ""
    records: tuple[dict[str, Any], ...] = ()  # in the plugin's own form
    alerts: tuple[StoredAlert, ...] = ()
    rules: tuple[StoredRule, ...] = ()

    @property
    def is_complete(self) -> bool:
        return not (self.failure or any(gap.partial for gap in self.gaps))


def ends(span: Span) -> _Ends:
    return span.start, span.end


def stored_gaps(gaps: Iterable[Gap]) -> tuple[StoredGap, ...]:
    return tuple(StoredGap(**gap.model_dump(include={*StoredGap.model_fields})) for gap in gaps)


def overview_request(span: Span, like: Sequence[Series] | None) -> StoredRequest:
    names = None if like is None else tuple(map(_name_of, sorted(like, key=lambda s: s.identity)))
    return StoredRequest(source="metrics", what="overview", span=ends(span), like=names)


def screen_request(span: Span, near: Sequence[str]) -> StoredRequest:
    names = tuple(sorted(near))
    return StoredRequest(source="metrics", what="screen", span=ends(span), services=names)


def resources_request(span: Span, services: Sequence[str]) -> StoredRequest:
    names = tuple(sorted(services))
    return StoredRequest(source="metrics", what="resources", span=ends(span), services=names)


def outliers_request(span: Span, window: Span) -> StoredRequest:
    return StoredRequest(source="metrics", what="outliers", span=ends(span), window=ends(window))


def remainder_request(span: Span, services: Sequence[str]) -> StoredRequest:
    return StoredRequest(
        source="metrics", what="remainder", span=ends(span), services=tuple(services)
    )


def named_request(names: Sequence[str], span: Span) -> StoredRequest:
    return StoredRequest(source="metrics", what="named", span=ends(span), metrics=tuple(names))


def parts_request(service: str, what: str, span: Span) -> StoredRequest:
    return StoredRequest(
        source="metrics", what="parts", span=ends(span), services=(service,), metrics=(what,)
    )


def count_request(span: Span, step: int, line_filter: LineFilter) -> StoredRequest:
    steps, wanted = ends(span.widened_to(step)), _stored_filter(line_filter)
    return StoredRequest(source="logs", what="count", span=steps, step=step, filter=wanted)


def lines_request(request: LineRequest, mask: Callable[[str], str]) -> StoredRequest:
    """Return the stored request with its search text masked, as a model may search for a secret."""
    masked = replace(request.filter, contains=tuple(map(mask, request.filter.contains)))
    span, wanted = ends(request.span), _stored_filter(masked)
    return StoredRequest(source="logs", what="lines", span=span, filter=wanted, limit=request.limit)


def access_log_request(span: Span, step: int, services: Sequence[str]) -> StoredRequest:
    steps, wanted = ends(span.widened_to(step)), tuple(sorted(services))
    return StoredRequest(source="logs", what="requests", span=steps, step=step, services=wanted)


def count_query_request(line_filter: LineFilter, step: int) -> StoredRequest:
    stored = _stored_filter(line_filter)
    return StoredRequest(source="logs", what="count-query", filter=stored, step=step)


def _stored_filter(line_filter: LineFilter) -> StoredFilter:
    return StoredFilter(
        kind=line_filter.kind,
        services=tuple(sorted(line_filter.services)),
        contains=line_filter.contains,
        excludes=line_filter.excludes,
        labels=line_filter.labels,
    )


def filter_of(answer: StoredAnswer) -> LineFilter:
    stored = answer.ask.filter
    return LineFilter(stored.kind, stored.services, stored.contains, stored.excludes, stored.labels)


def span_of(answer: StoredAnswer) -> Span:
    return Span(*answer.ask.span)


def counts_of(answer: StoredAnswer) -> LineCounts:
    tallies = {
        service: {int(start): lines for start, lines in steps if lines}
        for service, steps in answer.counts.items()
    }
    return LineCounts({service: steps for service, steps in tallies.items() if steps})


def _name_of(series: Series) -> SeriesName:
    return SeriesName(
        service=series.service,
        signal=series.signal,
        measure=series.measure,
        labels=dict(series.labels),
    )


def stored_series(series: Series) -> StoredSeries:
    return StoredSeries(
        **dict(_name_of(series)),
        unit=series.unit,
        query=series.query,
        smear=series.smear,
        above=series.above,
        times=series.times.tolist(),
        values=series.values.tolist(),
        subtype=series.subtype,
        quantile=series.quantile,
        requests=None if series.requests is None else series.requests.tolist(),
    )


def series_of(stored: StoredSeries) -> Series:
    return Series(
        service=stored.service,
        signal=stored.signal,
        measure=stored.measure,
        unit=stored.unit,
        times=np.array(stored.times, dtype=float),
        values=np.array(stored.values, dtype=float),
        query=stored.query,
        labels=stored.labels,
        smear=stored.smear,
        above=stored.above,
        subtype=stored.subtype,
        quantile=stored.quantile,
        requests=np.array(stored.requests, dtype=float) if stored.requests else None,
    )


def series_within(stored: Iterable[StoredSeries], span: Span) -> list[Series]:
    clipped = []
    for series in map(series_of, stored):
        inside = (series.times >= span.start) & (series.times <= span.end)
        if inside.any():
            clipped.append(series.at(inside))
    return clipped


def stored_alert(alert: Alert) -> StoredAlert:
    return StoredAlert(**dict(alert))


def alert_of(stored: StoredAlert) -> Alert:
    return Alert(**dict(stored))


def stored_rule(alert: Alert, reading: RuleReading) -> StoredRule:
    stored = {field.name: getattr(reading, field.name) for field in fields(reading)}
    stored |= {key: np.transpose(stored[key] or ()).tolist() for key in ("values", "limits")}
    stored["held"] = reading.held.tolist()
    return StoredRule(alert=alert.name, alert_labels=alert.labels, **stored)


def rule_within(stored: StoredRule, span: Span) -> RuleReading:
    def samples(pairs: Iterable[tuple[float, float]]) -> Samples | None:
        table = np.array(sorted(pairs), dtype=float)
        return Samples(table[:, 0], table[:, 1]) if len(table) else None

    return RuleReading(
        **stored.model_dump(exclude={"alert", "alert_labels", "values", "limits", "held"}),
        values=samples(pair for pair in stored.values if span.start <= pair[0] <= span.end),
        limits=samples(stored.limits),
        held=np.array(sorted(t for t in stored.held if span.start <= t <= span.end), dtype=float),
    )


def manifest_of(run: RecordedRun, sources: Sources, answers: int) -> Manifest:
    places = {
        key: StoredPlace(
            name=place.name,
            labels=dict(place.labels),
            product=place.product,
            addresses=tuple(place.addresses),
        )
        for key, place in sources.places().items()
    }
    return Manifest(
        format=FORMAT,
        version=VERSION,
        written_by=f"opsagent {__version__}",
        question=run.question,
        now=run.now,
        timezone=run.scope.timezone,
        time_flags=dict(run.time_flags),
        window=ends(run.scope.window),
        baseline_start=run.scope.baseline_start,
        focus=run.scope.focus,
        services=run.scope.services,
        confined=run.scope.confined,
        namespaces=run.namespaces,
        labels=run.labels,
        aliases=dict(run.aliases),
        calls=tuple(sorted(run.calls)),
        places=places if sources.service_map else None,
        metrics=sources.metrics.name if sources.metrics else None,
        logs=sources.logs.name if sources.logs else None,
        promql=sources.promql is not None,
        simulated=sources.simulated,
        extent=ends(sources.extent) if sources.extent else None,
        notes=stored_gaps(sources.notes),
        degraded_by=run.degraded_by,
        answers=answers,
        alerts=tuple(map(stored_alert, run.alerts)),
        service_labels=run.service_labels,
        thresholds=run.tolerances,
        feeds={id_: tuple(feed.name for feed in feeds) for id_, feeds in sources.feeds.items()},
    )


def run_of(manifest: Manifest) -> RecordedRun:
    return RecordedRun(
        question=manifest.question,
        now=manifest.now,
        time_flags=manifest.time_flags,
        scope=Scope(
            services=manifest.services,
            start=manifest.window[0],
            end=manifest.window[1],
            timezone=manifest.timezone,
            baseline_start=manifest.baseline_start,
            focus=manifest.focus,
            confined=manifest.confined,
            live=is_live(manifest.window[1], manifest.now, manifest.extent and manifest.extent[1]),
        ),
        namespaces=manifest.namespaces,
        labels=manifest.labels,
        aliases=manifest.aliases,
        calls=frozenset(Call(*pair) for pair in manifest.calls),
        degraded_by=manifest.degraded_by,
        alerts=tuple(map(alert_of, manifest.alerts)),
        service_labels=manifest.service_labels,
        tolerances=manifest.thresholds,
    )


def from_version_1(answers: list[StoredAnswer]) -> list[StoredAnswer]:
    """Convert version 1, whose series lack a subtype and whose sweep read `trouble` lines.

    It also has no `remainder` or `requests` answers, which a replay does without.
    """
    typed = [a.model_copy(update={"series": tuple(map(_with_subtype, a.series))}) for a in answers]
    trouble = [answer for answer in typed if answer.ask.filter.kind is LineKind.TROUBLE]
    return typed + [_as_failures(answer) for answer in trouble]


def _with_subtype(series: StoredSeries) -> StoredSeries:
    subtype, quantile = subtype_in(series.measure, series.signal), quantile_in(series.measure)
    return series.model_copy(update={"subtype": subtype, "quantile": quantile})


def _as_failures(answer: StoredAnswer) -> StoredAnswer:
    wider = answer.ask.filter.model_copy(update={"kind": LineKind.FAILURE})
    return answer.model_copy(update={"ask": answer.ask.model_copy(update={"filter": wider})})
