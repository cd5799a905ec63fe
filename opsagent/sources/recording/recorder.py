"""Listens to sources that are already masked, and keeps each request with its outcome."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.domain.signals import Series
from opsagent.errors import OutputError
from opsagent.sources.protocols import LogSource, MetricSource, PromqlSource, Sources
from opsagent.sources.recording import translation
from opsagent.sources.recording.alerts import RecordingAlerts
from opsagent.sources.recording.feeds import RecordingFeed, side_of
from opsagent.sources.recording.folder import fault_in, write_recording
from opsagent.sources.recording.format import StoredAnswer, StoredRequest
from opsagent.sources.recording.listener import CallRecorder, Fields, RecordedCall, sorted_names
from opsagent.sources.recording.run import RecordedRun
from opsagent.sources.recording.translation import ends
from opsagent.util.units import Span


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
        manifest = translation.manifest_of(self._run, self._sources, len(answers))
        write_recording(self._folder, manifest, answers)


def _series(found: list[Series]) -> Fields:
    return {"series": [translation.stored_series(one) for one in found]}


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
        ask = translation.overview_ask(span, like)
        return self.one(ask, lambda: self._source.overview(span, context, like), _series, context)

    def outliers(
        self, span: Span, window: Span, moved: Sequence[Series], context: Context
    ) -> list[Series]:
        work = partial(self._source.outliers, span, window, moved, context)
        return self.one(translation.outliers_ask(span, window), work, _series, context)

    def remainder(self, span: Span, services: Sequence[str], context: Context) -> list[Series]:
        work = partial(self._source.remainder, span, services, context)
        return self.one(translation.remainder_ask(span, services), work, _series, context)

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
        asks = [translation.count_ask(span, step, one) for one in filters]
        work = partial(self._source.count, span, step, filters, context)
        return self.batch(asks, work, _counts, context)

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        asks = [translation.lines_ask(request, context.mask) for request in requests]
        work = partial(self._source.read, requests, context)
        return self.batch(asks, work, lambda lines: {"lines": lines}, context)

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        query = self._source.count_query(line_filter, step)
        self._queries[translation.query_ask(line_filter, step)] = query
        return query
