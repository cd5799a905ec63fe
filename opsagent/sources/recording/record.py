"""`--record`: keeps each request to a source with its outcome."""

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
from opsagent.sources.recording.location import RecordedRun, covered
from opsagent.sources.recording.storage import Archive, fault_in, write_recording
from opsagent.util.units import Span

Found = TypeVar("Found")
Fields = dict[str, Any]


@dataclass
class RecordedCall:
    ask: StoredRequest
    # Put off until the run is over, so that recording takes none of a task's time.
    outcome: Callable[[], Fields]
    gaps: tuple[StoredGap, ...] = ()


class CallRecorder:
    side: str

    def __init__(self, source: Source, exchanges: list[RecordedCall]) -> None:
        self.name, self._services, self._exchanges = source.name, source.services, exchanges

    def services(self, span: Span, context: Context) -> set[str]:
        ask = StoredRequest(source=self.side, what="services", span=ends(span))
        return self.one(ask, lambda: self._services(span, context), sorted_names, context)

    def one(
        self,
        ask: StoredRequest,
        work: Callable[[], Found],
        keep: Callable[[Found], Fields],
        context: Context,
    ) -> Found:
        return self.batch([ask], lambda: [work()], keep, context)[0]

    def batch(
        self,
        asks: list[StoredRequest],
        work: Callable[[], list[Found]],
        keep: Callable[[Found], Fields],
        context: Context,
    ) -> list[Found]:
        # A request that is still out when the run ends has timed out.
        exchanges = [RecordedCall(ask, lambda: self._timeout(context)) for ask in asks]
        self._exchanges += exchanges
        earlier = len(context.gaps)
        try:
            found = work()
            context.deadline.check()  # nobody heard an answer that came too late
        except Exception as error:
            if context.deadline.remaining and not isinstance(error, OutOfTimeError):
                failure = _failure(error, context)
                for exchange in exchanges:
                    exchange.outcome = lambda: {"failure": failure}
            raise
        finally:
            for exchange in exchanges:
                exchange.gaps = stored_gaps(context.gaps[earlier:])
        for exchange, one in zip(exchanges, found, strict=True):
            exchange.outcome = partial(keep, copy(one))
        return found

    def _timeout(self, context: Context) -> Fields:
        awaited, seconds = context.mask(context.last_source), context.deadline.seconds
        return {
            "failure": StoredFailure(kind="timeout", text=awaited or self.name, seconds=seconds)
        }


def _failure(error: Exception, context: Context) -> StoredFailure:
    if isinstance(error, SourceError):
        return StoredFailure(kind="source", text=context.mask(str(error)))
    if isinstance(error, ToolRefusedError):
        return StoredFailure(kind="refused", text=context.mask(str(error)))
    text = str(error) if isinstance(error, OpsagentError) else f"{type(error).__name__}: {error}"
    return StoredFailure(kind="other", text=context.mask(text))


def sorted_names(names: set[str]) -> Fields:
    return {"names": sorted(names)}


def _alerts_request(span: Span, window: Span) -> StoredRequest:
    return StoredRequest(source="metrics", what="alerts", span=ends(span), window=ends(window))


def _stored_alerts(found: list[Alert]) -> Fields:
    return {"alerts": list(map(stored_alert, found))}


@dataclass(frozen=True)
class RecordingAlerts:
    source: AlertSource
    listener: CallRecorder

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        work = partial(self.source.fired, span, window, context)
        return self.listener.one(_alerts_request(span, window), work, _stored_alerts, context)


@dataclass(frozen=True)
class RecordedAlerts:
    archive: Archive

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        if exact := self.archive.exact(_alerts_request(span, window), context):
            return list(map(alert_of, exact.alerts))
        found = []
        for answer in self.archive.answered("alerts")[:1]:
            if answer.alerts and not covered(window, Span(*answer.ask.window)):
                how = "has only the alerts that fired in its own window"
                self.archive.fall_short(how, context, partial=False)
            found += list(map(alert_of, answer.alerts))
        return [
            one if (one.ended or 0) <= window.end else one.model_copy(update={"ended": None})
            for one in found
            if window.overlaps(Span(one.started, one.ended or window.end))
        ]


def side_of(agent: str, position: int) -> str:
    return f"{agent}/{position}"


def _ask(side: str, wanted: Wanted, mask: Callable[[str], str]) -> StoredRequest:
    return StoredRequest(
        source=side,
        what="records",
        span=ends(wanted.span),
        services=tuple(sorted(map(mask, wanted.services))),
        sample=wanted.limit,
        options=tuple(sorted((key, mask(value)) for key, value in wanted.options.items())),
    )


def _kept(records: Sequence[Record]) -> Fields:
    return {"records": [record.model_dump(mode="json", warnings=False) for record in records]}


class RecordingFeed(CallRecorder, Feed[Record]):
    def __init__(self, feed: Feed[Record], side: str, exchanges: list[RecordedCall]) -> None:
        super().__init__(feed, exchanges)
        self.side, self.extent, self._feed = side, feed.extent, feed

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        work = partial(self._feed.read, wanted, context)
        return self.one(_ask(self.side, wanted, context.mask), work, _kept, context)


class RecordedFeed(Feed[Record]):
    def __init__(self, archive: Archive, side: str, record: type[Record]) -> None:
        self.name, self._archive, self._side, self._record = archive.name, archive, side, record

    def services(self, span: Span, context: Context) -> set[str]:
        return self._archive.services(span, context)

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        ask = _ask(self._side, wanted, context.mask)
        if answer := self._archive.exact(ask, context):
            return self._records([answer])
        # What a narrower request got is a skewed sample, but for that same request.
        answers = [
            one
            for one in self._archive.answered(ask.what, wanted.span)
            if one.ask.options in ((), ask.options) and one.ask.services in ((), ask.services)
        ]
        if not answers:
            raise self._archive.lacking("such records for that time")
        self._archive.repeat_gaps(answers, context)
        held = list(map(span_of, answers))
        cut_short = max(span.end for span in held) < wanted.span.end
        if cut_short or min(span.start for span in held) > wanted.span.start:
            self._archive.fall_short("covers only part of that time", context, partial=cut_short)
        once = {
            record.model_dump_json(exclude={"query"}): record for record in self._records(answers)
        }
        return ListFeed(self.name, once.values()).read(wanted, context)

    def _records(self, answers: list[StoredAnswer]) -> list[Record]:
        try:
            return [
                self._record.model_validate(one) for answer in answers for one in answer.records
            ]
        except ValidationError as error:
            raise SourceError(
                f"The recording of {self.name} cannot be read: {fault_in(error)}.",
                "Replay it with the version of the plugin that made it.",
            ) from error


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._exchanges: list[RecordedCall] = []
        self._queries: dict[StoredRequest, str] = {}
        self._sources = Sources()
        self._run: RecordedRun | None = None

    def listening_to(self, masked: Sources) -> Sources:
        self._sources = masked
        metrics, logs, promql = masked.metrics, masked.logs, masked.promql
        listening = _Metrics(metrics, self._exchanges) if metrics else None
        return replace(
            masked,
            metrics=listening,
            logs=logs and _Logs(logs, self._exchanges, self._queries),
            promql=_Promql(promql, listening) if promql and listening else None,
            alerts=RecordingAlerts(masked.alerts, listening)
            if masked.alerts and listening
            else None,
            feeds={
                id_: [RecordingFeed(f, side_of(id_, n), self._exchanges) for n, f in enumerate(own)]
                for id_, own in masked.feeds.items()
            },
        )

    def keep(self, run: RecordedRun) -> None:
        self._run = run

    def save(self) -> None:
        """Writes nothing where the question was turned away."""
        if not self._run:
            return
        try:
            answers = [
                StoredAnswer(ask=e.ask, gaps=e.gaps, **e.outcome()) for e in self._exchanges[:]
            ]
        except ValidationError as error:
            raise OutputError(
                f"Cannot write the recording to {self._folder}: {fault_in(error)}.",
                "A source gave an answer that a recording cannot hold. Please report it.",
            ) from error
        answers += [
            StoredAnswer(ask=ask, query=query) for ask, query in self._queries.copy().items()
        ]
        manifest = format.manifest_of(self._run, self._sources, len(answers))
        write_recording(self._folder, manifest, answers)


def _series(found: list[Series]) -> Fields:
    return {"series": [format.stored_series(one) for one in found]}


def _counts(found: LineCounts) -> Fields:
    return {"counts": {name: list(steps.items()) for name, steps in found.by_service.items()}}


class _Metrics(CallRecorder):
    side = "metrics"

    def __init__(self, source: MetricSource, exchanges: list[RecordedCall]) -> None:
        super().__init__(source, exchanges)
        self._source = source

    def overview(
        self, span: Span, context: Context, like: Sequence[Series] | None = None
    ) -> list[Series]:
        ask = format.overview_ask(span, like)
        return self.one(ask, lambda: self._source.overview(span, context, like), _series, context)

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        work = partial(self._source.outliers, span, window, moved, context)
        return self.one(format.outliers_ask(span, window), work, _series, context)

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        work = partial(self._source.remainder, span, services, context)
        return self.one(format.remainder_ask(span, services), work, _series, context)

    def metric_names(self, span: Span, context: Context) -> set[str]:
        ask = StoredRequest(source="metrics", what="metric-names", span=ends(span))
        work = partial(self._source.metric_names, span, context)
        return self.one(ask, work, sorted_names, context)


@dataclass(frozen=True)
class _Promql:
    source: PromqlSource
    listener: CallRecorder

    def evaluate(self, promql: str, span: Span, context: Context) -> list[Series]:
        ask = StoredRequest(
            source="metrics", what="promql", span=ends(span), promql=context.mask(promql)
        )
        work = partial(self.source.evaluate, promql, span, context)
        return self.listener.one(ask, work, _series, context)


class _Logs(CallRecorder):
    side = "logs"

    def __init__(
        self, source: LogSource, exchanges: list[RecordedCall], queries: dict[StoredRequest, str]
    ) -> None:
        super().__init__(source, exchanges)
        self._source, self._queries = source, queries

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        ask = StoredRequest(source="logs", what="skipped", span=ends(span))
        work = partial(self._source.fit_budget, span, wanted, context)
        return self.one(ask, work, lambda names: {"names": names}, context)

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        asks = [format.count_ask(span, step, one) for one in filters]
        work = partial(self._source.count, span, step, filters, context)
        return self.batch(asks, work, _counts, context)

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        asks = [format.lines_ask(request, context.mask) for request in requests]
        work = partial(self._source.read, requests, context)
        return self.batch(asks, work, lambda lines: {"lines": lines}, context)

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        query = self._source.count_query(line_filter, step)
        self._queries[format.query_ask(line_filter, step)] = query
        return query
