"""Records each request to a source with its outcome (`--record`), and replays alerts and feeds."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.domain.signals import Series
from opsagent.errors import (
    OpsagentError,
    OutOfTimeError,
    OutputError,
    SourceError,
    ToolRefusedError,
)
from opsagent.sources.protocols import (
    AlertSource,
    Feed,
    ListFeed,
    LogSource,
    MetricSource,
    PromqlSource,
    Record,
    RuleReading,
    Screened,
    Source,
    Sources,
    Wanted,
)
from opsagent.sources.recording import format
from opsagent.sources.recording.format import (
    StoredAnswer,
    StoredFailure,
    StoredGap,
    StoredRequest,
    alert_of,
    ends,
    span_of,
    stored_alert,
    stored_gaps,
)
from opsagent.sources.recording.location import RecordedRun, is_within
from opsagent.sources.recording.storage import Archive, describe_fault, write_recording
from opsagent.util.units import Span

_Result = TypeVar("_Result")
_Fields = dict[str, Any]


class Recorder:
    """Collects the requests of one run, and writes them as a recording."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._calls: list[_RecordedCall] = []
        self._queries: dict[StoredRequest, str] = {}
        self._sources = Sources()
        self._run: RecordedRun | None = None

    def wrap(self, masked: Sources) -> Sources:
        """Wrap sources that are already masked, so that their requests are recorded."""
        self._sources = masked
        metrics, logs, promql = masked.metrics, masked.logs, masked.promql
        recorder = _RecordingMetrics(metrics, self._calls) if metrics else None
        return replace(
            masked,
            metrics=recorder,
            logs=logs and _RecordingLogs(logs, self._calls, self._queries),
            promql=_RecordingPromql(promql, recorder) if promql and recorder else None,
            alerts=_RecordingAlerts(masked.alerts, recorder)
            if masked.alerts and recorder
            else None,
            feeds={
                id_: [
                    _RecordingFeed(f, feed_source_id(id_, n), self._calls)
                    for n, f in enumerate(feeds)
                ]
                for id_, feeds in masked.feeds.items()
            },
        )

    def set_run(self, run: RecordedRun) -> None:
        self._run = run

    def save(self) -> None:
        """Write the recording, unless the question was rejected before the run began."""
        if not self._run:
            return
        try:
            answers = [
                StoredAnswer(ask=call.request, gaps=call.gaps, **call.outcome())
                for call in self._calls[:]
            ]
        except ValidationError as error:
            raise OutputError(
                f"Cannot write the recording to {self._folder}: {describe_fault(error)}.",
                "A source gave an answer that a recording cannot hold. Please report it.",
            ) from error
        queries = self._queries.copy()
        answers += [StoredAnswer(ask=request, query=query) for request, query in queries.items()]
        manifest = format.manifest_of(self._run, self._sources, len(answers))
        write_recording(self._folder, manifest, answers)


@dataclass
class _RecordedCall:
    request: StoredRequest
    # Evaluated after the run, so that recording takes none of a task's time.
    outcome: Callable[[], _Fields]
    gaps: tuple[StoredGap, ...] = ()


class _CallRecorder:
    """Wraps a source, and notes how each request ends: in an answer, a failure or a timeout."""

    source_id: str

    def __init__(self, source: Source, calls: list[_RecordedCall]) -> None:
        self.name, self._services, self._calls = source.name, source.services, calls

    def services(self, span: Span, context: Context) -> set[str]:
        request = StoredRequest(source=self.source_id, what="services", span=ends(span))
        return self.record(request, lambda: self._services(span, context), _stored_names, context)

    def record(
        self,
        request: StoredRequest,
        fetch: Callable[[], _Result],
        serialize: Callable[[_Result], _Fields],
        context: Context,
    ) -> _Result:
        return self.record_batch([request], lambda: [fetch()], serialize, context)[0]

    def record_batch(
        self,
        requests: list[StoredRequest],
        fetch: Callable[[], list[_Result]],
        serialize: Callable[[_Result], _Fields],
        context: Context,
    ) -> list[_Result]:
        # A request that is still running when the run ends has timed out.
        calls = [_RecordedCall(request, lambda: self._timeout(context)) for request in requests]
        self._calls += calls
        earlier = len(context.gaps)
        try:
            results = fetch()
            context.deadline.check()  # the run did not use an answer that came too late
        except Exception as error:
            if context.deadline.remaining and not isinstance(error, OutOfTimeError):
                failure = _stored_failure(error, context)
                for call in calls:
                    call.outcome = lambda: {"failure": failure}
            raise
        finally:
            for call in calls:
                call.gaps = stored_gaps(context.gaps[earlier:])
        for call, result in zip(calls, results, strict=True):
            call.outcome = partial(serialize, copy(result))
        return results

    def _timeout(self, context: Context) -> _Fields:
        awaited, seconds = context.mask(context.last_source), context.deadline.seconds
        failure = StoredFailure(kind="timeout", text=awaited or self.name, seconds=seconds)
        return {"failure": failure}


@dataclass(frozen=True)
class _RecordingAlerts:
    source: AlertSource
    recorder: _CallRecorder

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        fetch = partial(self.source.fired, span, window, context)
        return self.recorder.record(_alerts_request(span, window), fetch, _stored_alerts, context)

    def rules(
        self, alerts: Sequence[Alert], span: Span, window: Span, context: Context
    ) -> list[RuleReading]:
        def stored(readings: list[RuleReading]) -> _Fields:
            return {"rules": list(map(format.stored_rule, alerts, readings))}

        fetch = partial(self.source.rules, alerts, span, window, context)
        return self.recorder.record(_rules_request(span, window), fetch, stored, context)


@dataclass(frozen=True)
class RecordedAlerts:
    archive: Archive

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        if exact := self.archive.replay(_alerts_request(span, window), context):
            return list(map(alert_of, exact.alerts))
        alerts = []
        for answer in self.archive.successful("alerts")[:1]:
            if answer.alerts and not is_within(window, Span(*answer.ask.window)):
                shortfall = "has only the alerts that fired in its own window"
                self.archive.note_shortfall(shortfall, context, partial=False)
            alerts += list(map(alert_of, answer.alerts))
        return [
            alert if (alert.ended or 0) <= window.end else alert.model_copy(update={"ended": None})
            for alert in alerts
            if window.overlaps(Span(alert.started, alert.ended or window.end))
        ]

    def rules(
        self, alerts: Sequence[Alert], span: Span, window: Span, context: Context
    ) -> list[RuleReading]:
        """Return the recorded rules. Any other is missing, as on a server that lists none."""
        exact = self.archive.replay(_rules_request(span, window), context)
        answers = [exact] if exact else self.archive.successful("rules", span)
        stored = [rule for answer in answers for rule in answer.rules]

        def reading(alert: Alert) -> RuleReading:
            same = (r for r in stored if (r.alert, r.alert_labels) == (alert.name, alert.labels))
            return next((format.rule_within(rule, span) for rule in same), RuleReading())

        return list(map(reading, alerts))


class _RecordingFeed(_CallRecorder, Feed[Record]):
    def __init__(self, feed: Feed[Record], source_id: str, calls: list[_RecordedCall]) -> None:
        super().__init__(feed, calls)
        self.source_id, self.extent, self._feed = source_id, feed.extent, feed

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        fetch = partial(self._feed.read, wanted, context)
        request = _feed_request(self.source_id, wanted, context.mask)
        return self.record(request, fetch, _stored_records, context)


class RecordedFeed(Feed[Record]):
    """Answers for a plugin's feed in a replay."""

    def __init__(self, archive: Archive, source_id: str, record: type[Record]) -> None:
        self.name, self._archive = archive.name, archive
        self._source_id, self._record = source_id, record

    def services(self, span: Span, context: Context) -> set[str]:
        return self._archive.services(span, context)

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        request = _feed_request(self._source_id, wanted, context.mask)
        if answer := self._archive.replay(request, context):
            return self._records([answer])
        # The answer to a narrower request is a skewed sample for any other request.
        answers = [
            answer
            for answer in self._archive.successful(request.what, wanted.span)
            if answer.ask.options in ((), request.options)
            and answer.ask.services in ((), request.services)
        ]
        if not answers:
            raise self._archive.missing_error("such records for that time")
        self._archive.replay_gaps(answers, context)
        recorded = list(map(span_of, answers))
        cut_short = max(span.end for span in recorded) < wanted.span.end
        if cut_short or min(span.start for span in recorded) > wanted.span.start:
            shortfall = "covers only part of that time"
            self._archive.note_shortfall(shortfall, context, partial=cut_short)
        unique = {
            record.model_dump_json(exclude={"query"}): record for record in self._records(answers)
        }
        return ListFeed(self.name, unique.values()).read(wanted, context)

    def _records(self, answers: list[StoredAnswer]) -> list[Record]:
        try:
            stored = (fields for answer in answers for fields in answer.records)
            return [self._record.model_validate(fields) for fields in stored]
        except ValidationError as error:
            raise SourceError(
                f"The recording of {self.name} cannot be read: {describe_fault(error)}.",
                "Replay it with the version of the plugin that made it.",
            ) from error


class _RecordingMetrics(_CallRecorder):
    source_id = "metrics"

    def __init__(self, source: MetricSource, calls: list[_RecordedCall]) -> None:
        super().__init__(source, calls)
        self._source = source

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        request = format.overview_request(span, like)
        fetch = partial(self._source.overview, span, context, like)
        return self.record(request, fetch, _stored_series, context)

    def screen(self, span: Span, context: Context, near: Sequence[str] = ()) -> Screened:
        def stored(screened: Screened) -> _Fields:
            return {**_stored_series(screened.series), "names": sorted(screened.deferred)}

        fetch = partial(self._source.screen, span, context, near)
        return self.record(format.screen_request(span, near), fetch, stored, context)

    def resources(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        fetch = partial(self._source.resources, span, services, context)
        return self.record(format.resources_request(span, services), fetch, _stored_series, context)

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        fetch = partial(self._source.outliers, span, window, moved, context)
        return self.record(format.outliers_request(span, window), fetch, _stored_series, context)

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        fetch = partial(self._source.remainder, span, services, context)
        return self.record(format.remainder_request(span, services), fetch, _stored_series, context)

    def metric_names(self, span: Span, context: Context) -> set[str]:
        request = StoredRequest(source="metrics", what="metric-names", span=ends(span))
        fetch = partial(self._source.metric_names, span, context)
        return self.record(request, fetch, _stored_names, context)

    def named(self, names: Sequence[str], span: Span, context: Context) -> list[Series]:
        request = format.named_request(list(map(context.mask, names)), span)
        fetch = partial(self._source.named, names, span, context)
        return self.record(request, fetch, _stored_series, context)

    def parts(self, service: str, what: str, span: Span, context: Context) -> list[Series]:
        request = format.parts_request(service, context.mask(what), span)
        fetch = partial(self._source.parts, service, what, span, context)
        return self.record(request, fetch, _stored_series, context)


@dataclass(frozen=True)
class _RecordingPromql:
    source: PromqlSource
    recorder: _CallRecorder

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        request = StoredRequest(
            source="metrics", what="promql", span=ends(span), promql=context.mask(promql)
        )
        fetch = partial(self.source.evaluate, promql, span, context)
        return self.recorder.record(request, fetch, _stored_series, context)


class _RecordingLogs(_CallRecorder):
    source_id = "logs"

    def __init__(
        self, source: LogSource, calls: list[_RecordedCall], queries: dict[StoredRequest, str]
    ) -> None:
        super().__init__(source, calls)
        self._source, self._queries = source, queries

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        request = StoredRequest(source="logs", what="skipped", span=ends(span))
        fetch = partial(self._source.fit_budget, span, wanted, context)
        return self.record(request, fetch, lambda names: {"names": names}, context)

    def is_large(self, span: Span, context: Context) -> bool:
        request = StoredRequest(source="logs", what="large", span=ends(span))
        return self._source.is_large(span, context) and self.record(
            request, lambda: True, lambda _: {}, context
        )

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        stored = [format.count_request(span, step, line_filter) for line_filter in filters]
        fetch = partial(self._source.count, span, step, filters, context)
        return self.record_batch(stored, fetch, _stored_counts, context)

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        stored = [format.lines_request(request, context.mask) for request in requests]
        fetch = partial(self._source.read, requests, context)
        return self.record_batch(stored, fetch, lambda lines: {"lines": lines}, context)

    def requests(
        self, span: Span, step: int, services: Sequence[str], context: Context
    ) -> list[Series]:
        request = format.access_log_request(span, step, services)
        fetch = partial(self._source.requests, span, step, services, context)
        return self.record(request, fetch, _stored_series, context)

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        query = self._source.count_query(line_filter, step)
        self._queries[format.count_query_request(line_filter, step)] = query
        return query


def feed_source_id(agent: str, position: int) -> str:
    return f"{agent}/{position}"


def _alerts_request(span: Span, window: Span) -> StoredRequest:
    return StoredRequest(source="metrics", what="alerts", span=ends(span), window=ends(window))


def _rules_request(span: Span, window: Span) -> StoredRequest:
    return StoredRequest(source="metrics", what="rules", span=ends(span), window=ends(window))


def _feed_request(source_id: str, wanted: Wanted, mask: Callable[[str], str]) -> StoredRequest:
    return StoredRequest(
        source=source_id,
        what="records",
        span=ends(wanted.span),
        services=tuple(sorted(map(mask, wanted.services))),
        sample=wanted.limit,
        options=tuple(sorted((key, mask(value)) for key, value in wanted.options.items())),
    )


def _stored_failure(error: Exception, context: Context) -> StoredFailure:
    text = context.error_text(error)
    if isinstance(error, SourceError):
        return StoredFailure(kind="source", text=text)
    if isinstance(error, ToolRefusedError):
        return StoredFailure(kind="refused", text=text)
    prefix = "" if isinstance(error, OpsagentError) else f"{type(error).__name__}: "
    return StoredFailure(kind="other", text=prefix + text)


def _stored_names(names: set[str]) -> _Fields:
    return {"names": sorted(names)}


def _stored_alerts(alerts: list[Alert]) -> _Fields:
    return {"alerts": list(map(stored_alert, alerts))}


def _stored_records(records: Sequence[Record]) -> _Fields:
    return {"records": [record.model_dump(mode="json", warnings=False) for record in records]}


def _stored_series(results: list[Series]) -> _Fields:
    return {"series": [format.stored_series(series) for series in results]}


def _stored_counts(counts: LineCounts) -> _Fields:
    return {"counts": {name: list(steps.items()) for name, steps in counts.by_service.items()}}
