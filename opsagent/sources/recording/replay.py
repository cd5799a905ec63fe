"""Opens a recording as sources, and replays its metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.domain.scope import Place
from opsagent.domain.signals import Series
from opsagent.sources.masked import mask_alert
from opsagent.sources.protocols import KnownPlaces, Record, Screened, Sources
from opsagent.sources.recording.format import (
    StoredAnswer,
    StoredRequest,
    ends,
    named_request,
    outliers_request,
    overview_request,
    parts_request,
    remainder_request,
    resources_request,
    run_of,
    screen_request,
    series_of,
    series_within,
    span_of,
)
from opsagent.sources.recording.location import RecordedRun, is_within
from opsagent.sources.recording.record import RecordedAlerts, RecordedFeed, feed_source_id
from opsagent.sources.recording.replay_logs import RecordedLogs
from opsagent.sources.recording.storage import Archive, read_recording
from opsagent.util.text import one_line
from opsagent.util.units import Span, listed


def open_recording(
    folder: Path, mask: Callable[[str], str], records: Mapping[str, type[Record]]
) -> tuple[Sources, RecordedRun]:
    """Return a recording's sources and its run. `records` has each agent's record type."""
    manifest, answers = read_recording(folder)
    run = _masked_again(run_of(manifest), mask)
    metrics = alerts = logs = service_map = None
    if manifest.metrics is not None:
        archive = Archive(manifest.metrics, "metrics", answers, run.shortfalls)
        metrics = _RecordedMetrics(archive, has_breakdowns=manifest.promql)
        alerts = RecordedAlerts(archive)
    if manifest.logs is not None:
        logs = RecordedLogs(Archive(manifest.logs, "logs", answers, run.shortfalls))
    if manifest.places is not None:
        places = {key: Place(**dict(place)) for key, place in manifest.places.items()}
        service_map = KnownPlaces(places)
    notes = [Gap(**dict(note)) for note in manifest.notes]
    feeds: dict[str, list[RecordedFeed]] = {}
    for agent, names in manifest.feeds.items():
        if agent not in records:
            text = f"The recording holds {listed(list(names))} for {agent}, which is not in use."
            notes.append(Gap(text=text))
            continue
        for position, name in enumerate(names):
            source_id = feed_source_id(agent, position)
            archive = Archive(name, source_id, answers, run.shortfalls)
            feeds.setdefault(agent, []).append(RecordedFeed(archive, source_id, records[agent]))
    sources = Sources(
        metrics=metrics,
        logs=logs,
        promql=metrics if manifest.promql else None,
        alerts=alerts,
        calls=run.calls,
        service_map=service_map,
        extent=Span(*manifest.extent) if manifest.extent else None,
        notes=tuple(notes),
        feeds=feeds,
        simulated=manifest.simulated,
    )
    return sources, run


class _RecordedMetrics:
    def __init__(self, archive: Archive, has_breakdowns: bool) -> None:
        self.name, self._archive, self._has_breakdowns = archive.name, archive, has_breakdowns

    def services(self, span: Span, context: Context) -> set[str]:
        return self._archive.services(span, context)

    def metric_names(self, span: Span, context: Context) -> set[str]:
        request = StoredRequest(source="metrics", what="metric-names", span=ends(span))
        if not (answer := self._archive.replay(request, context)):
            answers = self._archive.successful(request.what, span)
            answer = self._best_answer(answers, span, "metric names", context)
        return set(answer.names)

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        if answer := self._archive.replay(overview_request(span, like), context):
            return list(map(series_of, answer.series))
        answers = self._archive.successful("overview", span)
        if like is not None:
            for what in ("screen", "resources", "outliers", "remainder"):
                answers += self._archive.successful(what, span)
            return self._matching_series(like, answers, span, context)
        full = [answer for answer in answers if answer.ask.like is None]
        if not full and self._archive.successful("screen", span):
            series, deferred = self.screen(span, context)
            return series + self.resources(span, sorted(deferred), context)
        return series_within(self._best_answer(full, span, "metrics", context).series, span)

    def screen(self, span: Span, context: Context, near: Sequence[str] = ()) -> Screened:
        if answer := self._archive.replay(screen_request(span, near), context):
            return Screened(list(map(series_of, answer.series)), frozenset(answer.names))
        if not (answers := self._archive.successful("screen", span)):
            return Screened(self.overview(span, context))
        whole = [answer for answer in answers if not answer.ask.services]
        answer = self._best_answer(whole or answers, span, "metrics", context)
        if answer.ask.services and (unread := {*(near or answer.names)} - {*answer.ask.services}):
            shortfall = f"lacks the metrics of {listed(sorted(unread))}"
            self._archive.note_shortfall(shortfall, context, partial=True)
        return Screened(series_within(answer.series, span), frozenset(answer.names))

    def resources(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        if answer := self._archive.replay(resources_request(span, services), context):
            return list(map(series_of, answer.series))
        answers = self._archive.successful("resources", span)
        self._archive.replay_gaps(answers, context)
        if missing := sorted({*services}.difference(*(a.ask.services for a in answers))):
            shortfall = f"lacks the CPU, memory and pools of {listed(missing)}"
            self._archive.note_shortfall(shortfall, context, partial=True)
        recorded = (series for a in answers for series in series_within(a.series, span))
        return [series for series in recorded if series.service in services]

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        if answer := self._archive.replay(outliers_request(span, window), context):
            return list(map(series_of, answer.series))
        if not self._has_breakdowns:
            return []
        answers = self._archive.successful("outliers", span)
        answer = self._best_answer(answers, span, "replicas and endpoints", context)
        if (searched := Span(*answer.ask.window)) != window:
            shortfall = "has only the replicas and endpoints that stood out in its own window"
            partial = not is_within(window, searched)
            self._archive.note_shortfall(shortfall, context, partial=partial)
        return series_within(answer.series, span)

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        if answer := self._archive.replay(remainder_request(span, services), context):
            return list(map(series_of, answer.series))
        answers = [
            answer
            for answer in self._archive.successful("remainder", span)
            if not answer.ask.services or (services and set(services) <= set(answer.ask.services))
        ]
        if not answers:
            shortfall = "does not hold the last checks, such as of metrics whose meaning is unknown"
            self._archive.note_shortfall(shortfall, context, partial=False)
            return []
        clipped = series_within(self._best_answer(answers, span, "metrics", context).series, span)
        return [series for series in clipped if series.service in services or not services]

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        request = StoredRequest(
            source="metrics", what="promql", span=ends(span), promql=context.mask(promql)
        )
        if answer := self._archive.replay(request, context):
            return list(map(series_of, answer.series))
        answers = self._archive.successful("promql", span)
        same = [answer for answer in answers if answer.ask.promql == request.promql]
        answer = self._best_answer(same, span, "answers to that PromQL query", context)
        return series_within(answer.series, span)

    def named(self, names: Sequence[str], span: Span, context: Context) -> list[Series]:
        request = named_request(list(map(context.mask, names)), span)
        return self._same_metrics(request, "series of that metric", context)

    def parts(self, service: str, what: str, span: Span, context: Context) -> list[Series]:
        request = parts_request(service, context.mask(what), span)
        return self._same_metrics(request, "breakdown of that metric", context)

    def _same_metrics(self, request: StoredRequest, what: str, context: Context) -> list[Series]:
        if answer := self._archive.replay(request, context):
            return list(map(series_of, answer.series))
        span, wanted = Span(*request.span), (request.services, request.metrics)
        answers = self._archive.successful(request.what, span)
        same = [answer for answer in answers if (answer.ask.services, answer.ask.metrics) == wanted]
        return series_within(self._best_answer(same, span, what, context).series, span)

    def _best_answer(
        self, answers: list[StoredAnswer], span: Span, what: str, context: Context
    ) -> StoredAnswer:
        if not answers:
            raise self._archive.missing_error(f"{what} for that time")
        answer = max(answers, key=lambda a: (span.within(span_of(a)).seconds, a.is_complete))
        self._archive.replay_gaps([answer], context)
        if not is_within(span, span_of(answer)):
            shortfall = f"has {what} for only part of that time"
            self._archive.note_shortfall(shortfall, context, partial=True)
        return answer

    def _matching_series(
        self, like: Sequence[Series], answers: list[StoredAnswer], span: Span, context: Context
    ) -> list[Series]:
        """Take each series from the answer that covers most of the span, in the finest steps."""
        if like and not answers:
            raise self._archive.missing_error("metrics for that time")
        wanted, settled = {series.identity for series in like}, set()
        candidates: list[tuple[float, Series]] = []
        for answer in answers:
            matching = [series for series in answer.series if series.identity in wanted]
            # A series that was requested but not returned did not exist.
            named = (*matching, *(answer.ask.like or ()))
            answered = wanted & {series.identity for series in named}
            if answered:
                self._archive.replay_gaps([answer], context)
            if is_within(span, span_of(answer)):
                settled |= answered
            overlap = span.within(span_of(answer)).seconds
            candidates += [(overlap, series) for series in series_within(matching, span)]
        if missing := sorted({series.service for series in like if series.identity not in settled}):
            shortfall = f"lacks some metrics of {listed(missing)} to compare with"
            self._archive.note_shortfall(shortfall, context, partial=True)
        candidates.sort(key=lambda candidate: (candidate[0], len(candidate[1].times)))
        return list({series.identity: series for _, series in candidates}.values())


def _masked_again(run: RecordedRun, mask: Callable[[str], str]) -> RecordedRun:
    """Mask the parts of the run that pass through no source. A recording is untrusted input."""
    services = tuple(one_line(mask(name)) for name in run.scope.services)
    return replace(
        run,
        question=mask(run.question),
        alerts=tuple(mask_alert(alert, mask) for alert in run.alerts),
        scope=run.scope.model_copy(update={"services": services}),
    )
