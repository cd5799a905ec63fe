"""Asks every source what it holds, for `doctor` and `services`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from opsagent.agents.plugin_guard import with_context
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.checks import LOGS, Check, ListedService, Listing, Subject
from opsagent.domain.events import Context
from opsagent.domain.evidence import Call, Gap
from opsagent.domain.logs import LineFilter
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.errors import OpsagentError, OutOfTimeError, SourceError
from opsagent.sources.masked import masked
from opsagent.sources.protocols import LogSource, MetricSource, Source, Sources
from opsagent.timeparse.parse import TimeFlags, asked_time
from opsagent.util.concurrency import Deadline, side_by_side, within
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, Span, duration, round_step

if TYPE_CHECKING:
    from opsagent.sources.live import Live

_LOG_STEPS = 60

SIGNAL_ORDER = (*map(str, Signal), LOGS)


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


@dataclass(frozen=True)
class SourceSurvey:
    scope: Scope
    probes: Sequence[SourceProbe]
    services: tuple[ListedService, ...]
    calls: frozenset[Call]
    namespaces: set[str]  # all that were seen, even those that the run leaves out

    def services_in(self, subject: Subject) -> set[str]:
        own = (probe for probe in self.probes if probe.subject is subject)
        return {service for probe in own for service in probe.answers.signals}


def server_probes(live: "Live", mask: Callable[[str], str]) -> list[SourceProbe]:
    """One a tenant, so that each gets a verdict of its own."""
    metrics = [
        SourceProbe(Sources(metrics=server, atlas=live.directory), mask, tenant, server.labels_used)
        for tenant, server in live.metrics.items()
    ]
    logs = [
        SourceProbe(Sources(logs=server, atlas=live.directory), mask, tenant, server.labels_used)
        for tenant, server in live.logs.items()
    ]
    return metrics + logs


def local_probes(sources: Sources, mask: Callable[[str], str]) -> list[SourceProbe]:
    atlas = sources.atlas
    parts = [Sources(metrics=sources.metrics, atlas=atlas), Sources(logs=sources.logs, atlas=atlas)]
    probes = [SourceProbe(part, mask) for part in parts if part.all]
    for probe in probes[:1]:
        probe.gaps += sources.notes
    return probes


def take_survey(probes: Sequence[SourceProbe], scope: Scope, timeout: float) -> SourceSurvey:
    deadline, span = Deadline(timeout), scope.window
    # All list their services before any is named. One that hangs leaves the others half the time.
    side_by_side(lambda probe: probe.list_services(span, timeout / 2), probes, len(probes))
    left = deadline.remaining
    side_by_side(lambda probe: probe.measure(span, left), probes, len(probes))
    if not probes or not (atlas := probes[0].sources.atlas):
        return SourceSurvey(scope, probes, _services(probes), frozenset(), set())
    return SourceSurvey(scope, probes, _services(probes), atlas.calls(), atlas.namespaces_seen())


def _services(probes: Sequence[SourceProbe]) -> tuple[ListedService, ...]:
    signals: defaultdict[str, set[str]] = defaultdict(set)
    places = probes[0].sources.places() if probes else {}
    for probe in probes:
        # A server's index is vague about time, but what a file lists is really there.
        listed = set() if probe.is_server else probe.answers.listed
        # A recorded list may date from before its namesakes were told apart.
        for service in {*probe.answers.signals, *(listed & places.keys() if places else listed)}:
            signals[service] |= probe.answers.signals.get(service, set())
    return tuple(
        ListedService(
            name,
            tuple(signal for signal in SIGNAL_ORDER if signal in signals[name]),
            places[name].labels if name in places else {},
        )
        for name in sorted(signals)
    )


def shown_check(check: Check, mask: Callable[[str], str]) -> Check:
    # A pattern such as ^acme- matches a name only on its own, not inside a sentence.
    hidden = {name: masked for name in check.services if (masked := mask(name)) != name}

    def shown(text: str) -> str:
        for name in sorted(hidden, key=len, reverse=True):
            text = text.replace(name, hidden[name])
        return one_line(mask(text))

    return replace(
        check,
        text=shown(check.text),
        fix=shown(check.fix),
        details=tuple(map(shown, check.details)),
        services=tuple(one_line(mask(name)) for name in check.services),
    )


def shown_service(service: ListedService, mask: Callable[[str], str]) -> ListedService:
    labels = {realm: one_line(mask(value)) for realm, value in service.labels.items()}
    return replace(service, name=one_line(mask(service.name)) or "unnamed", labels=labels)


def with_fed_services(
    listing: Listing, sources: Sources, mask: Callable[[str], str], timeout: float
) -> Listing:
    """The agent's id stands among their signals."""
    services, problems = {one.name: one for one in listing.services}, []
    plain = {key: place.name for key, place in sources.places().items()}
    known = ServiceNames(services, {}, plain)
    for agent, feeds in masked(sources, mask).feeds.items():
        for feed in feeds:
            ask = partial(feed.services, listing.scope.window)
            try:
                names = with_context(f"list the services of {feed.name}", ask, timeout, mask)
            except OpsagentError as error:
                problems.append(shown_check(Check.of_error(Subject.AGENTS, error), mask))
                continue
            for name in (found for one in names for found in known.resolve(one) or [one]):
                old = services.get(name, ListedService(name, ()))
                services[name] = replace(old, signals=tuple(dict.fromkeys([*old.signals, agent])))
    return replace(
        listing,
        services=tuple(services[name] for name in sorted(services)),
        problems=(*listing.problems, *problems),
        degraded=listing.degraded or bool(problems),
    )


def scope_for(flags: TimeFlags, now: float, zone: ZoneInfo, extent: Span | None = None) -> Scope:
    """An investigation's window. Nothing is compared, so there is no baseline."""
    asked = asked_time("", flags, now, zone)
    window = asked.window if asked else extent or Span(now - HOUR, now)
    if extent and not extent.overlaps(window):
        return _scope(window, zone)
    return _scope(window.within(extent or window), zone)


def _scope(span: Span, zone: ZoneInfo) -> Scope:
    return Scope(start=span.start, end=span.end, timezone=zone.key, baseline_start=span.start)
