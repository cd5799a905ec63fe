"""The stored form of a recording, and its conversion to and from the program's types."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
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
from opsagent.sources.protocols import Sources
from opsagent.sources.recording.location import RecordedRun
from opsagent.util.units import Span, Unit
from opsagent.version import __version__

FORMAT = "opsagent-recording"
VERSION = 2
_YEAR_9000 = 2.2e11


def _in_order(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[1] < ends[0]:
        raise ValueError("it ends before it starts")
    return ends


Time = Annotated[float, Field(ge=-1e10, le=_YEAR_9000)]
Ends = Annotated[tuple[Time, Time], AfterValidator(_in_order)]
_Value = Annotated[float, Field(ge=-(MAX_VALUE**2), le=MAX_VALUE**2)]
Positive = Annotated[int, Field(gt=0, lt=2**53)]


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class StoredGap(Stored):
    text: str
    partial: bool = False
    blind: bool = False


class StoredPlace(Stored):
    name: str
    labels: dict[str, str]


class StoredAlert(Stored):
    name: str
    labels: dict[str, str] = {}
    summary: str = ""
    started: Time
    ended: Time | None = None
    query: str | None = None


class Manifest(Stored):
    format: str
    version: int
    written_by: str
    question: str
    now: Time
    timezone: str
    time_flags: dict[str, str]
    window: Ends
    baseline_start: Time
    focus: Time | None
    services: tuple[str, ...]
    confined: bool
    namespaces: tuple[str, ...]
    labels: tuple[str, ...]
    aliases: dict[str, str]
    calls: tuple[tuple[str, str], ...]
    places: dict[str, StoredPlace] | None
    metrics: str | None
    logs: str | None
    promql: bool
    simulated: bool
    extent: Ends | None
    notes: tuple[StoredGap, ...]
    degraded_by: tuple[str, ...]
    answers: int
    feeds: dict[str, tuple[str, ...]] = {}  # their names, by agent
    alerts: tuple[StoredAlert, ...] = ()  # those that were handed in
    service_labels: tuple[str, ...] = ()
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
    smear: Positive
    above: float
    times: list[Time] = Field(min_length=1)
    values: list[_Value]
    subtype: Subtype | None = None
    quantile: Annotated[float, Field(ge=0, le=1)] | None = None
    requests: list[_Value] | None = None

    @model_validator(mode="after")
    def _samples_line_up(self) -> Self:
        lengths = {len(self.times), len(self.values), len(self.requests or self.times)}
        if len(lengths) > 1 or any(a > b for a, b in pairwise(self.times)):
            raise ValueError("its times must ascend, with one value each")
        return self


class StoredFilter(Stored):
    kind: LineKind
    services: tuple[str, ...]
    contains: tuple[str, ...]


class StoredRequest(Stored):
    """A request. Each kind sets only the fields that it needs."""

    source: str  # metrics, logs, or an agent and its feed's position: trace-agent/0
    what: Literal[
        "services", "overview", "outliers", "remainder", "metric-names", "promql", "alerts",
        "skipped", "count", "lines", "count-query", "records",
    ]  # fmt: skip
    span: tuple[Time, Time] = (0, 0)
    window: tuple[Time, Time] = (0, 0)
    like: tuple[SeriesName, ...] | None = None
    promql: str = ""
    filter: StoredFilter = StoredFilter(kind=LineKind.ALL, services=(), contains=())
    step: Positive = 1
    limit: Positive = 1
    services: tuple[str, ...] = ()
    sample: int | None = None
    options: tuple[tuple[str, str], ...] = ()


class StoredFailure(Stored):
    kind: Literal["source", "refused", "timeout", "other"]
    text: str  # of a timeout: whom it was waiting for
    seconds: float = Field(default=0, ge=0, le=1e9)  # the limit that a timeout ran into


class StoredAnswer(Stored):
    ask: StoredRequest
    gaps: tuple[StoredGap, ...] = ()
    failure: StoredFailure | None = None
    names: tuple[str, ...] = ()
    series: tuple[StoredSeries, ...] = ()
    counts: dict[str, list[tuple[Time, Annotated[int, Field(ge=0, lt=2**53)]]]] = {}
    lines: tuple[tuple[Time, str, str, str], ...] = ()
    query: str = ""
    records: tuple[dict[str, Any], ...] = ()
    alerts: tuple[StoredAlert, ...] = ()

    @property
    def whole(self) -> bool:
        return not (self.failure or any(gap.partial for gap in self.gaps))


def ends(span: Span) -> Ends:
    return span.start, span.end


def stored_gaps(gaps: Iterable[Gap]) -> tuple[StoredGap, ...]:
    return tuple(StoredGap(text=gap.text, partial=gap.partial, blind=gap.blind) for gap in gaps)


def overview_ask(span: Span, like: Sequence[Series] | None) -> StoredRequest:
    names = None if like is None else tuple(map(_name_of, sorted(like, key=lambda s: s.identity)))
    return StoredRequest(source="metrics", what="overview", span=ends(span), like=names)


def outliers_ask(span: Span, window: Span) -> StoredRequest:
    return StoredRequest(source="metrics", what="outliers", span=ends(span), window=ends(window))


def remainder_ask(span: Span, services: Sequence[str]) -> StoredRequest:
    return StoredRequest(
        source="metrics", what="remainder", span=ends(span), services=tuple(services)
    )


def count_ask(span: Span, step: int, line_filter: LineFilter) -> StoredRequest:
    return StoredRequest(
        source="logs", what="count", span=ends(span), step=step, filter=_stored(line_filter)
    )


def lines_ask(request: LineRequest, mask: Callable[[str], str]) -> StoredRequest:
    """A model may search for any text, a secret too."""
    shown = replace(request.filter, contains=tuple(map(mask, request.filter.contains)))
    span, wanted = ends(request.span), _stored(shown)
    return StoredRequest(source="logs", what="lines", span=span, filter=wanted, limit=request.limit)


def query_ask(line_filter: LineFilter, step: int) -> StoredRequest:
    return StoredRequest(source="logs", what="count-query", filter=_stored(line_filter), step=step)


def _stored(one: LineFilter) -> StoredFilter:
    return StoredFilter(kind=one.kind, services=tuple(sorted(one.services)), contains=one.contains)


def filter_of(answer: StoredAnswer) -> LineFilter:
    stored = answer.ask.filter
    return LineFilter(stored.kind, stored.services, stored.contains)


def span_of(answer: StoredAnswer) -> Span:
    return Span(*answer.ask.span)


def counts_of(answer: StoredAnswer) -> LineCounts:
    tallies = {
        service: {int(start): lines for start, lines in steps if lines}
        for service, steps in answer.counts.items()
    }
    return LineCounts({service: steps for service, steps in tallies.items() if steps})


def _name_of(one: Series) -> SeriesName:
    return SeriesName(
        service=one.service, signal=one.signal, measure=one.measure, labels=dict(one.labels)
    )


def stored_series(one: Series) -> StoredSeries:
    return StoredSeries(
        **dict(_name_of(one)),
        unit=one.unit,
        query=one.query,
        smear=one.smear,
        above=one.above,
        times=one.times.tolist(),
        values=one.values.tolist(),
        subtype=one.subtype,
        quantile=one.quantile,
        requests=None if one.requests is None else one.requests.tolist(),
    )


def series_of(one: StoredSeries) -> Series:
    return Series(
        service=one.service,
        signal=one.signal,
        measure=one.measure,
        unit=one.unit,
        times=np.array(one.times, dtype=float),
        values=np.array(one.values, dtype=float),
        query=one.query,
        labels=one.labels,
        smear=one.smear,
        above=one.above,
        subtype=one.subtype,
        quantile=one.quantile,
        requests=np.array(one.requests, dtype=float) if one.requests else None,
    )


def stored_alert(one: Alert) -> StoredAlert:
    return StoredAlert(**dict(one))


def alert_of(one: StoredAlert) -> Alert:
    return Alert(**dict(one))


def manifest_of(run: RecordedRun, sources: Sources, answers: int) -> Manifest:
    places = {
        key: StoredPlace(name=place.name, labels=dict(place.labels))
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
        places=places if sources.atlas else None,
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
        feeds={id_: tuple(feed.name for feed in own) for id_, own in sources.feeds.items()},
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
    """Its series have only their names, and its sweep read the lines of the kind `trouble`."""
    typed = [one.model_copy(update={"series": tuple(map(_typed, one.series))}) for one in answers]
    return typed + [_as_failures(one) for one in typed if one.ask.filter.kind is LineKind.TROUBLE]


def _typed(series: StoredSeries) -> StoredSeries:
    subtype, quantile = subtype_in(series.measure, series.signal), quantile_in(series.measure)
    return series.model_copy(update={"subtype": subtype, "quantile": quantile})


def _as_failures(answer: StoredAnswer) -> StoredAnswer:
    wider = answer.ask.filter.model_copy(update={"kind": LineKind.FAILURE})
    return answer.model_copy(update={"ask": answer.ask.model_copy(update={"filter": wider})})
