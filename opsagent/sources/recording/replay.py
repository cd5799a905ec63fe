"""Opens a recording as sources, and replays its metrics."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.domain.scope import Place
from opsagent.domain.signals import Series
from opsagent.sources.masked import masked_alert
from opsagent.sources.protocols import KnownPlaces, Record, Sources
from opsagent.sources.recording.format import (
    StoredAnswer,
    StoredRequest,
    StoredSeries,
    ends,
    outliers_ask,
    overview_ask,
    remainder_ask,
    run_of,
    series_of,
    span_of,
)
from opsagent.sources.recording.location import RecordedRun, covered
from opsagent.sources.recording.record import RecordedAlerts, RecordedFeed, side_of
from opsagent.sources.recording.replay_logs import RecordedLogs
from opsagent.sources.recording.storage import Archive, read_recording
from opsagent.util.text import one_line
from opsagent.util.units import Span, listed


class RecordedMetrics:
    def __init__(self, archive: Archive, has_parts: bool) -> None:
        self.name, self._archive, self._has_parts = archive.name, archive, has_parts

    def services(self, span: Span, context: Context) -> set[str]:
        return self._archive.services(span, context)

    def metric_names(self, span: Span, context: Context) -> set[str]:
        ask = StoredRequest(source="metrics", what="metric-names", span=ends(span))
        if not (answer := self._archive.exact(ask, context)):
            answer = self._widest(
                self._archive.answered(ask.what, span), span, "metric names", context
            )
        return set(answer.names)

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        if answer := self._archive.exact(overview_ask(span, like), context):
            return list(map(series_of, answer.series))
        answers = self._archive.answered("overview", span)
        if like is not None:
            return self._like(
                like,
                answers
                + [
                    a
                    for what in ("outliers", "remainder")
                    for a in self._archive.answered(what, span)
                ],
                span,
                context,
            )
        full = [answer for answer in answers if answer.ask.like is None]
        return _cut(self._widest(full, span, "metrics", context).series, span)

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        if answer := self._archive.exact(outliers_ask(span, window), context):
            return list(map(series_of, answer.series))
        if not self._has_parts:
            return []
        answers = self._archive.answered("outliers", span)
        answer = self._widest(answers, span, "replicas and endpoints", context)
        if (searched := Span(*answer.ask.window)) != window:
            how = "has only the replicas and endpoints that stood out in its own window"
            self._archive.fall_short(how, context, partial=not covered(window, searched))
        return _cut(answer.series, span)

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        if answer := self._archive.exact(remainder_ask(span, services), context):
            return list(map(series_of, answer.series))
        answers = [
            one
            for one in self._archive.answered("remainder", span)
            if not one.ask.services or (services and set(services) <= set(one.ask.services))
        ]
        if not answers:
            how = "does not hold the last checks, such as of metrics whose meaning is unknown"
            self._archive.fall_short(how, context, partial=False)
            return []
        found = _cut(self._widest(answers, span, "metrics", context).series, span)
        return [one for one in found if one.service in services or not services]

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        ask = StoredRequest(
            source="metrics", what="promql", span=ends(span), promql=context.mask(promql)
        )
        if answer := self._archive.exact(ask, context):
            return list(map(series_of, answer.series))
        same = [
            one for one in self._archive.answered("promql", span) if one.ask.promql == ask.promql
        ]
        return _cut(self._widest(same, span, "answers to that PromQL query", context).series, span)

    def _widest(
        self, answers: list[StoredAnswer], span: Span, what: str, context: Context
    ) -> StoredAnswer:
        if not answers:
            raise self._archive.lacking(f"{what} for that time")
        answer = max(answers, key=lambda one: (span.within(span_of(one)).seconds, one.whole))
        self._archive.repeat_gaps([answer], context)
        if not covered(span, span_of(answer)):
            self._archive.fall_short(
                f"has {what} for only part of that time", context, partial=True
            )
        return answer

    def _like(
        self, like: Sequence[Series], answers: list[StoredAnswer], span: Span, context: Context
    ) -> list[Series]:
        """Each series from the answer that has most of the span, in the finest steps."""
        if like and not answers:
            raise self._archive.lacking("metrics for that time")
        wanted, settled = {series.identity for series in like}, set()
        offers: list[tuple[float, Series]] = []
        for answer in answers:
            own = [one for one in answer.series if one.identity in wanted]
            # A series that was asked for and not given did not exist.
            spoken_for = wanted & {one.identity for one in (*own, *(answer.ask.like or ()))}
            if spoken_for:
                self._archive.repeat_gaps([answer], context)
            if covered(span, span_of(answer)):
                settled |= spoken_for
            offers += [(span.within(span_of(answer)).seconds, one) for one in _cut(own, span)]
        if unsettled := sorted({one.service for one in like if one.identity not in settled}):
            how = f"lacks some metrics of {listed(unsettled)} to compare with"
            self._archive.fall_short(how, context, partial=True)
        offers.sort(key=lambda offer: (offer[0], len(offer[1].times)))
        return list({series.identity: series for _, series in offers}.values())


def _cut(stored: Iterable[StoredSeries], span: Span) -> list[Series]:
    found = []
    for series in map(series_of, stored):
        inside = (series.times >= span.start) & (series.times <= span.end)
        if inside.any():
            found.append(series.at(inside))
    return found


def open_recording(
    folder: Path, mask: Callable[[str], str], records: Mapping[str, type[Record]]
) -> tuple[Sources, RecordedRun]:
    """`records` are what the feeds of each agent at hand give."""
    manifest, answers = read_recording(folder)
    run = _masked_again(run_of(manifest), mask)
    metrics = alerts = logs = atlas = None
    if manifest.metrics is not None:
        archive = Archive(manifest.metrics, "metrics", answers, run.shortfalls)
        metrics = RecordedMetrics(archive, has_parts=manifest.promql)
        alerts = RecordedAlerts(archive)
    if manifest.logs is not None:
        logs = RecordedLogs(Archive(manifest.logs, "logs", answers, run.shortfalls))
    if manifest.places is not None:
        atlas = KnownPlaces({key: Place(p.name, p.labels) for key, p in manifest.places.items()})
    notes = [Gap(**dict(note)) for note in manifest.notes]
    feeds: dict[str, list[RecordedFeed]] = {}
    for agent, names in manifest.feeds.items():
        if agent not in records:
            text = f"The recording holds {listed(list(names))} for {agent}, which is not in use."
            notes.append(Gap(text=text))
            continue
        for position, name in enumerate(names):
            side = side_of(agent, position)
            archive = Archive(name, side, answers, run.shortfalls)
            feeds.setdefault(agent, []).append(RecordedFeed(archive, side, records[agent]))
    sources = Sources(
        metrics=metrics,
        logs=logs,
        promql=metrics if manifest.promql else None,
        alerts=alerts,
        calls=run.calls,
        atlas=atlas,
        extent=Span(*manifest.extent) if manifest.extent else None,
        notes=tuple(notes),
        feeds=feeds,
        simulated=manifest.simulated,
    )
    return sources, run


def _masked_again(run: RecordedRun, mask: Callable[[str], str]) -> RecordedRun:
    """The file is input like any other, and these parts of it pass through no source."""
    services = tuple(one_line(mask(name)) for name in run.scope.services)
    return replace(
        run,
        question=mask(run.question),
        alerts=tuple(masked_alert(one, mask) for one in run.alerts),
        scope=run.scope.model_copy(update={"services": services}),
    )
