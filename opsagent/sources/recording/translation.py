"""Between the program's own types and the stored form."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from opsagent.domain.evidence import Alert, Call, Gap
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest
from opsagent.domain.scope import Scope, is_live
from opsagent.domain.signals import Series
from opsagent.sources.protocols import Sources
from opsagent.sources.recording.format import (
    FORMAT,
    VERSION,
    Ends,
    Manifest,
    SeriesName,
    StoredAlert,
    StoredAnswer,
    StoredFilter,
    StoredGap,
    StoredPlace,
    StoredRequest,
    StoredSeries,
)
from opsagent.sources.recording.run import RecordedRun
from opsagent.util.units import Span
from opsagent.version import __version__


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
