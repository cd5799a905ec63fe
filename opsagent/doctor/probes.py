"""One source, or one tenant of it, and what it answered."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from opsagent.domain.checks import LOGS, Subject
from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.domain.logs import LineFilter
from opsagent.domain.signals import Signal
from opsagent.errors import OpsagentError, OutOfTimeError, SourceError
from opsagent.sources.protocols import LogSource, MetricSource, Source, Sources
from opsagent.util.concurrency import Deadline, within
from opsagent.util.units import Span, duration, round_step

_LOG_STEPS = 60


@dataclass
class ProbeResult:
    listed: set[str] = field(default_factory=set)  # an index may also list what has no data now
    labels: dict[str, list[str]] = field(default_factory=dict)  # by family
    signals: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    with_percentiles: set[str] = field(default_factory=set)
    over_budget: list[str] = field(default_factory=list)
    lines: int = 0
    newest: float | None = None


@dataclass
class SourceProbe:
    sources: Sources  # holding either metrics or logs
    mask: Callable[[str], str]
    tenant: str = ""
    labels_used: Callable[[Span, Context], dict[str, list[str]]] | None = None
    answers: ProbeResult = field(default_factory=ProbeResult)
    gaps: list[Gap] = field(default_factory=list)
    error: OpsagentError | None = None
    seconds: float = 0.0

    @property
    def subject(self) -> Subject:
        return Subject.METRICS if self.sources.metrics else Subject.LOGS

    @property
    def source(self) -> Source:
        return self.sources.all[0]

    @property
    def is_server(self) -> bool:
        return self.labels_used is not None

    @property
    def has_data(self) -> bool:
        return bool(self.answers.signals)

    def list_services(self, span: Span, seconds: float) -> None:
        def ask(context: Context) -> ProbeResult:
            listed = self.source.services(span, context)
            labels = self.labels_used(span, context) if self.labels_used and listed else {}
            return ProbeResult(listed, labels)

        self._attempt("list its services", ask, seconds)

    def measure(self, span: Span, seconds: float) -> None:
        def ask(context: Context) -> ProbeResult:
            answers = ProbeResult(self.answers.listed, self.answers.labels)
            if self.sources.metrics:
                _read_metrics(self.sources.metrics, span, context, answers)
            if self.sources.logs and answers.listed:
                _count_logs(self.sources.logs, span, context, answers)
            return answers

        if not self.error:
            self._attempt(f"read its {self.subject}", ask, seconds)

    def _attempt(self, what: str, ask: Callable[[Context], ProbeResult], seconds: float) -> None:
        """Work that runs out of time may go on for a moment, so it fills in answers of its own."""
        context = Context("doctor", Deadline(seconds), mask=self.mask)
        try:
            self.answers = within(context.deadline, lambda: ask(context))
        except OutOfTimeError:
            self.error = SourceError(
                f"{self.source.name} took over {duration(seconds)} to {what}.",
                "Check that it is well, shorten the window with --since, or raise --timeout.",
            )
        except SourceError as error:
            self.error = error
        self.gaps = list(dict.fromkeys([*self.gaps, *context.gaps]))
        self.seconds += context.deadline.elapsed


def _read_metrics(source: MetricSource, span: Span, context: Context, answers: ProbeResult) -> None:
    found = [one for one in source.overview(span, context) if len(one.times)]
    for series in found:
        answers.signals[series.service].add(series.signal)
        if series.signal is Signal.LATENCY and series.quantile:
            answers.with_percentiles.add(series.service)
    answers.newest = max((float(series.times[-1]) for series in found), default=None)


def _count_logs(source: LogSource, span: Span, context: Context, answers: ProbeResult) -> None:
    answers.over_budget = source.fit_budget(span, (), context)
    step = round_step(span.seconds / _LOG_STEPS)
    steps = Span(span.start // step * step, (span.end // step + 1) * step)
    [counts] = source.count(steps, step, [LineFilter()], context)
    for service in (*counts.by_service, *answers.over_budget):
        answers.signals[service].add(LOGS)
    answers.lines = sum(sum(own.values()) for own in counts.by_service.values())
    if not answers.over_budget:  # or else the newest line may be among those left out
        answers.newest = max((max(own) + step for own in counts.by_service.values()), default=None)
