"""Masks all text from the sources. No code above this boundary sees the original."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from itertools import islice

from opsagent.domain.answer import Figure, FigureRequest
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Call
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine, labels_in
from opsagent.domain.scope import Place
from opsagent.domain.signals import Series
from opsagent.errors import SourceError
from opsagent.masking import map_strings
from opsagent.sources.in_memory import figure_source
from opsagent.sources.matchers import STRING_LITERAL, quoted
from opsagent.sources.protocols import (
    AlertSource,
    Feed,
    LogSource,
    MetricSource,
    PromqlSource,
    Record,
    RuleReading,
    Screened,
    ServiceMap,
    Source,
    Sources,
    Wanted,
)
from opsagent.util.text import MASK, one_line, printable
from opsagent.util.units import Span

_MAX_LABELS, _MAX_NAME_LENGTH, _MAX_TEXT_LENGTH = 64, 100, 300
_MAX_URL_LENGTH = 500
MAX_EXPRESSION_LENGTH = 8000

Mask = Callable[[str], str]


def mask_sources(sources: Sources, mask: Mask) -> Sources:
    """Wrap each source so that everything it returns is masked."""
    names = _ServiceNameMap(mask)
    return replace(
        sources,
        metrics=sources.metrics and _MaskedMetrics(sources.metrics, mask, names),
        logs=sources.logs and _MaskedLogs(sources.logs, mask, names),
        promql=sources.promql and _MaskedPromql(sources.promql, mask, names),
        figures=_MaskedFigures(sources, mask, names) if sources.metrics else None,
        alerts=sources.alerts and _MaskedAlerts(sources.alerts, mask),
        feeds={
            id_: [_MaskedFeed(feed, mask) for feed in feeds] for id_, feeds in sources.feeds.items()
        },
        calls=frozenset(Call(*map(names.shown, call)) for call in sources.calls),
        service_map=sources.service_map and _MaskedServiceMap(sources.service_map, mask, names),
        notes=tuple(note.model_copy(update={"text": mask(note.text)}) for note in sources.notes),
    )


def mask_alert(alert: Alert, mask: Mask) -> Alert:
    """Mask an alert, then shorten it. Masking would not recognise half of a secret."""
    labels = _masked_labels(dict(islice(alert.labels.items(), _MAX_LABELS)), mask)
    return Alert(
        name=one_line(mask(alert.name), _MAX_NAME_LENGTH) or "unnamed",
        labels={
            one_line(k, _MAX_NAME_LENGTH): one_line(v, _MAX_TEXT_LENGTH) for k, v in labels.items()
        },
        summary=one_line(mask(alert.summary), _MAX_TEXT_LENGTH),
        started=alert.started,
        ended=alert.ended,
        query=alert.query and _masked_query(alert.query, alert.labels, labels, mask),
        expression=_masked_expression(alert.expression, mask),
        runbook_url=_masked_url(alert.runbook_url, mask),
    )


def _masked_expression(text: str | None, mask: Mask) -> str | None:
    """Mask PromQL string by string, as a pattern such as ^acme- would miss inside it."""
    if not text or len(text) > MAX_EXPRESSION_LENGTH:  # part of an expression is of no use
        return None
    masked = STRING_LITERAL.sub(lambda m: f"{m[0][0]}{mask(m[0][1:-1])}{m[0][-1]}", text)
    return printable(mask(masked))


def _masked_url(url: str | None, mask: Mask) -> str | None:
    return one_line(mask(url), _MAX_URL_LENGTH) or None if url else None


def _masked_labels(original: Mapping[str, str], mask: Mask) -> dict[str, str]:
    masked = map_strings(dict(original), mask)
    return {one_line(key): one_line(value) for key, value in masked.items()}


class _MaskedFeed(Feed[Record]):
    def __init__(self, feed: Feed[Record], mask: Callable[[str], str]) -> None:
        self.name, self.extent, self._feed = one_line(mask(feed.name)), feed.extent, feed
        self._shown = lru_cache(None)(mask)
        self._original: dict[str, str] = {}

    def services(self, span: Span, context: Context) -> set[str]:
        names = {self._shown(str(name)): name for name in self._feed.services(span, context)}
        self._original |= names
        return set(filter(None, map(one_line, names)))

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        services = tuple(self._original.get(name, name) for name in wanted.services)
        context.last_source = self.name
        return list(map(self._masked, self._feed.read(replace(wanted, services=services), context)))

    def _masked(self, record: object) -> Record:
        if not isinstance(record, Record):
            raise SourceError(f"{self.name} gave {type(record).__name__}, not a Record.")
        fields = record.model_dump(warnings=False)
        masked_fields = map_strings(fields, self._shown)
        return record if masked_fields == fields else record.model_validate(masked_fields)


def _masked_query(
    query: str, original: Mapping[str, str], shown: Mapping[str, str], mask: Mask
) -> str:
    """Mask an alert's query value by value: a pattern such as ^acme- would miss inside it."""
    for name, value in original.items():
        query = query.replace(quoted(value), quoted(shown.get(name, MASK)))
    return mask(query)


@dataclass(frozen=True)
class _MaskedAlerts:
    source: AlertSource
    mask: Mask

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        return [mask_alert(alert, self.mask) for alert in self.source.fired(span, window, context)]

    def rules(
        self, alerts: Sequence[Alert], span: Span, window: Span, context: Context
    ) -> list[RuleReading]:
        return [
            replace(
                reading,
                query=_masked_expression(reading.query, self.mask) or MASK,
                labels=_masked_labels(reading.labels, self.mask),
                runbook_url=_masked_url(reading.runbook_url, self.mask),
                problem=one_line(self.mask(reading.problem), _MAX_TEXT_LENGTH),
            )
            for reading in self.source.rules(alerts, span, window, context)
        ]


class _ServiceNameMap:
    """Keeps masked service names distinct, and maps them back to the originals for queries."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._shown: dict[str, str] = {}
        self._original: dict[str, str] = {}

    def shown(self, service: str) -> str:
        if service not in self._shown:
            name = base = one_line(self._mask(service)) or "unnamed"
            number = 1
            while self._original.setdefault(name, service) != service:
                number += 1
                name = f"{base} ({number})"
            self._shown[service] = name
        return self._shown[service]

    def originals(self, shown: Sequence[str]) -> tuple[str, ...]:
        return tuple(self._original.get(name, name) for name in shown)

    def restore(self, line_filter: LineFilter) -> LineFilter:
        return replace(line_filter, services=self.originals(line_filter.services))


@dataclass
class _MaskedServiceMap:
    source: ServiceMap
    mask: Mask
    names: _ServiceNameMap
    # Each diagnosis asks again, and the places rarely change.
    _known: dict[str, tuple[Place, Place]] = field(default_factory=dict)

    def places(self) -> dict[str, Place]:
        places = self.source.places().items()
        return {self.names.shown(key): self._masked(key, place) for key, place in places}

    def _masked(self, key: str, place: Place) -> Place:
        if key not in self._known or self._known[key][0] != place:
            masked = Place(
                self.names.shown(key) if key == place.name else one_line(self.mask(place.name)),
                _masked_labels(place.labels, self.mask),
                place.product,
                tuple(one_line(self.mask(address)) for address in place.addresses),
            )
            self._known[key] = place, masked
        return self._known[key][1]

    def calls(self) -> frozenset[Call]:
        return frozenset(Call(*map(self.names.shown, call)) for call in self.source.calls())

    def namespaces_seen(self) -> set[str]:
        return {one_line(self.mask(name)) for name in self.source.namespaces_seen()}


class _MaskedSource:
    def __init__(self, source: Source, mask: Mask, names: _ServiceNameMap) -> None:
        self.name = mask(source.name)
        self._services, self._mask, self._names = source.services, mask, names

    def services(self, span: Span, context: Context) -> set[str]:
        return set(map(self._names.shown, sorted(self._services(span, context))))


class _MaskedMetrics(_MaskedSource):
    def __init__(self, source: MetricSource, mask: Mask, names: _ServiceNameMap) -> None:
        super().__init__(source, mask, names)
        self._original: dict[object, Series] = {}
        self._source = source

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        originals = None if like is None else self._originals(like)
        return self._masked(self._source.overview(span, context, originals))

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        return self._masked(self._source.outliers(span, window, self._originals(moved), context))

    def screen(self, span: Span, context: Context, near: Sequence[str] = ()) -> Screened:
        series, deferred = self._source.screen(span, context, self._names.originals(near))
        return Screened(self._masked(series), frozenset(map(self._names.shown, sorted(deferred))))

    def resources(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return self._masked(self._source.resources(span, self._names.originals(services), context))

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        return self._masked(self._source.remainder(span, self._names.originals(services), context))

    def named(self, names: Sequence[str], span: Span, context: Context) -> list[Series]:
        return self._masked(self._source.named(names, span, context))

    def parts(self, service: str, what: str, span: Span, context: Context) -> list[Series]:
        [original] = self._names.originals([service])
        return self._masked(self._source.parts(original, what, span, context))

    def _masked(self, originals: list[Series]) -> list[Series]:
        shown = [_masked_series(series, self._mask, self._names) for series in originals]
        for masked_series, original in zip(shown, originals, strict=True):
            self._original.setdefault(masked_series.identity, original)
        return shown

    def _originals(self, shown: Sequence[Series]) -> list[Series]:
        return [self._original.get(series.identity, series) for series in shown]

    def metric_names(self, span: Span, context: Context) -> set[str]:
        return {one_line(self._mask(name)) for name in self._source.metric_names(span, context)}


@dataclass(frozen=True)
class _MaskedPromql:
    source: PromqlSource
    mask: Mask
    names: _ServiceNameMap

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        originals = self.source.evaluate(promql, span, context)
        return [_masked_series(series, self.mask, self.names) for series in originals]


@dataclass(frozen=True)
class _MaskedFigures:
    sources: Sources
    mask: Mask
    names: _ServiceNameMap

    def figures(
        self, wanted: FigureRequest, services: Sequence[str], window: Span, context: Context
    ) -> list[Figure]:
        source = figure_source(self.sources)
        return [
            figure.model_copy(
                update={
                    "service": self.names.shown(figure.service),
                    "measure": one_line(self.mask(figure.measure)),
                    "definition": one_line(self.mask(figure.definition)),
                    "query": self.mask(figure.query),
                }
            )
            for figure in source.figures(wanted, self.names.originals(services), window, context)
        ]


def _masked_series(series: Series, mask: Mask, names: _ServiceNameMap) -> Series:
    return replace(
        series,
        service=names.shown(series.service),
        measure=one_line(mask(series.measure)),
        query=mask(series.query),
        labels=_masked_labels(series.labels, mask),
    )


class _MaskedLogs(_MaskedSource):
    def __init__(self, source: LogSource, mask: Mask, names: _ServiceNameMap) -> None:
        super().__init__(source, mask, names)
        self._source = source

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        skipped = self._source.fit_budget(span, self._names.originals(wanted), context)
        return list(map(self._names.shown, skipped))

    def is_large(self, span: Span, context: Context) -> bool:
        return self._source.is_large(span, context)

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        originals = self._source.count(span, step, list(map(self._names.restore, filters)), context)
        return [
            LineCounts(
                {self._names.shown(name): steps for name, steps in counts.by_service.items()}
            )
            for counts in originals
        ]

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        restored = [replace(r, filter=self._names.restore(r.filter)) for r in requests]
        shown_stream = cache(self._shown_stream)
        return [
            [
                LogLine(time, self._names.shown(service), self._mask(text), shown_stream(id_, keep))
                for time, service, text, id_ in lines
            ]
            for request, lines in zip(requests, self._source.read(restored, context), strict=True)
            for keep in [request.with_labels]
        ]

    def _shown_stream(self, stream: str, with_labels: bool) -> str:
        labels = labels_in(stream) if with_labels else {}
        return json.dumps(_masked_labels(labels, self._mask)) if labels else str(hash(stream))

    def requests(
        self, span: Span, step: int, services: Sequence[str], context: Context
    ) -> list[Series]:
        originals = self._source.requests(span, step, self._names.originals(services), context)
        return [_masked_series(series, self._mask, self._names) for series in originals]

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        return self._mask(self._source.count_query(self._names.restore(line_filter), step))
