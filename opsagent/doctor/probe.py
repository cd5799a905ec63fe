"""Asks every source what it holds, for `doctor` and `services`, and masks the result."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from opsagent.agents.plugin_guard import call_with_context
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.checks import LOGS, Check, ListedService, ServiceListing, Subject
from opsagent.domain.events import Context
from opsagent.domain.evidence import Call, Gap
from opsagent.domain.logs import LineFilter, LineKind, LineRequest
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.errors import OpsagentError, OutOfTimeError, SourceError
from opsagent.sources.masked import mask_sources
from opsagent.sources.protocols import LogSource, MetricSource, Source, Sources
from opsagent.timeparse.parse import TimeFlags, asked_time
from opsagent.util.concurrency import Deadline, run_with_deadline, side_by_side
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, MINUTE, Span, duration, round_step

if TYPE_CHECKING:
    from opsagent.sources.live import LiveServers

_LOG_STEPS = 60

SIGNAL_ORDER = (*map(str, Signal), LOGS)


@dataclass
class ProbeResult:
    listed: set[str] = field(default_factory=set)  # may include services with no data now
    labels: dict[str, list[str]] = field(default_factory=dict)  # by family
    signals: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    with_percentiles: set[str] = field(default_factory=set)
    over_budget: list[str] = field(default_factory=list)
    unread: Sequence[str] = ()  # the metrics that no signal is read from
    lines: int = 0
    newest: float | None = None


@dataclass
class SourceProbe:
    """One source, or one tenant of it, and what it answered."""

    sources: Sources  # holds either metrics or logs
    mask: Callable[[str], str]
    tenant: str = ""
    labels_used: Callable[[Span, Context], dict[str, list[str]]] | None = None
    unread_metrics: Callable[[Span, Context], list[str]] | None = None
    result: ProbeResult = field(default_factory=ProbeResult)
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
        return bool(self.result.signals)

    def list_services(self, span: Span, seconds: float) -> None:
        def ask(context: Context) -> ProbeResult:
            listed = self.source.services(span, context)
            labels = self.labels_used(span, context) if self.labels_used and listed else {}
            return ProbeResult(listed, labels)

        self._attempt("list its services", ask, seconds)

    def measure(self, span: Span, seconds: float) -> None:
        def ask(context: Context) -> ProbeResult:
            result = ProbeResult(self.result.listed, self.result.labels)
            if self.sources.metrics:
                _read_metrics(self.sources.metrics, span, context, result)
                unread = self.unread_metrics or partial(_unread_columns, self.sources.metrics)
                result.unread = unread(span, context)
            if self.sources.logs and result.listed:
                _count_logs(self.sources.logs, span, context, result)
                if self.is_server:
                    _try_log_queries(self.sources.logs, result.signals, span, context)
            return result

        if not self.error:
            self._attempt(f"read its {self.subject}", ask, seconds)

    def _attempt(self, what: str, ask: Callable[[Context], ProbeResult], seconds: float) -> None:
        """Run `ask` with a timeout. It returns a new result, as it may outlive the timeout."""
        context = Context("doctor", Deadline(seconds), mask=self.mask)
        try:
            self.result = run_with_deadline(context.deadline, lambda: ask(context))
        except OutOfTimeError:
            self.error = SourceError(
                f"{self.source.name} took over {duration(seconds)} to {what}.",
                "Check its health, shorten the window with --since, or raise --timeout.",
            )
        except SourceError as error:
            self.error = error
        self.gaps = list(dict.fromkeys([*self.gaps, *context.gaps]))
        self.seconds += context.deadline.elapsed


@dataclass(frozen=True)
class SourceSurvey:
    scope: Scope
    probes: Sequence[SourceProbe]
    services: tuple[ListedService, ...]
    calls: frozenset[Call]
    namespaces: set[str]  # all that were seen, including those filtered out

    def services_in(self, subject: Subject) -> set[str]:
        probes = (probe for probe in self.probes if probe.subject is subject)
        return {service for probe in probes for service in probe.result.signals}


def scope_for(flags: TimeFlags, now: float, zone: ZoneInfo, extent: Span | None = None) -> Scope:
    """Return the window that an investigation would use, with no baseline."""
    asked = asked_time("", flags, now, zone)
    window = asked.window if asked else extent or Span(now - HOUR, now)
    if extent and not extent.overlaps(window):
        return _scope_of(window, zone)
    return _scope_of(window.within(extent or window), zone)


def server_probes(live: "LiveServers", mask: Callable[[str], str]) -> list[SourceProbe]:
    """Return one probe for each tenant of each server, so that each is judged separately."""
    metrics = [
        SourceProbe(
            Sources(metrics=server, service_map=live.directory),
            mask,
            tenant,
            server.labels_used,
            server.unread_metrics,
        )
        for tenant, server in live.metrics.items()
    ]
    logs = [
        SourceProbe(
            Sources(logs=server, service_map=live.directory), mask, tenant, server.labels_used
        )
        for tenant, server in live.logs.items()
    ]
    return metrics + logs


def local_probes(sources: Sources, mask: Callable[[str], str]) -> list[SourceProbe]:
    shared = Sources(service_map=sources.service_map, calls=sources.calls)
    parts = [replace(shared, metrics=sources.metrics), replace(shared, logs=sources.logs)]
    probes = [SourceProbe(part, mask) for part in parts if part.all]
    for probe in probes[:1]:
        probe.gaps += sources.notes
    return probes


def survey_sources(probes: Sequence[SourceProbe], scope: Scope, timeout: float) -> SourceSurvey:
    """Probe all sources side by side, within one timeout."""
    deadline, span = Deadline(timeout), scope.window
    # Names depend on all the lists, so list first. A source that hangs uses only half the time.
    side_by_side(lambda probe: probe.list_services(span, timeout / 2), probes, len(probes))
    remaining = deadline.remaining
    side_by_side(lambda probe: probe.measure(span, remaining), probes, len(probes))
    sources = probes[0].sources if probes else Sources()  # all share the same calls and names
    namespaces = sources.service_map.namespaces_seen() if sources.service_map else set()
    return SourceSurvey(scope, probes, _listed_services(probes), sources.known_calls(), namespaces)


def with_feed_services(
    listing: ServiceListing, sources: Sources, mask: Callable[[str], str], timeout: float
) -> ServiceListing:
    """Add the services that plugins' feeds know, with the agent's id as one of their signals."""
    services, problems = {service.name: service for service in listing.services}, []
    bare_names = {key: place.name for key, place in sources.places().items()}
    known = ServiceNames(services, {}, bare_names)
    for agent, feeds in mask_sources(sources, mask).feeds.items():
        for feed in feeds:
            ask = partial(feed.services, listing.scope.window)
            try:
                names = call_with_context(f"list the services of {feed.name}", ask, timeout, mask)
            except OpsagentError as error:
                problems.append(mask_check(Check.of_error(Subject.AGENTS, error), mask))
                continue
            for name in (match for fed in names for match in known.resolve(fed) or [fed]):
                old = services.get(name, ListedService(name, ()))
                services[name] = replace(old, signals=tuple(dict.fromkeys([*old.signals, agent])))
    return replace(
        listing,
        services=tuple(services[name] for name in sorted(services)),
        problems=(*listing.problems, *problems),
        degraded=listing.degraded or bool(problems),
    )


def mask_check(check: Check, mask: Callable[[str], str]) -> Check:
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


def mask_service(service: ListedService, mask: Callable[[str], str]) -> ListedService:
    labels = {realm: one_line(mask(value)) for realm, value in service.labels.items()}
    return replace(service, name=one_line(mask(service.name)) or "unnamed", labels=labels)


def _read_metrics(source: MetricSource, span: Span, context: Context, result: ProbeResult) -> None:
    all_series = [series for series in source.overview(span, context) if len(series.times)]
    for series in all_series:
        result.signals[series.service].add(series.signal)
        if series.signal is Signal.LATENCY and series.quantile:
            result.with_percentiles.add(series.service)
    result.newest = max((float(series.times[-1]) for series in all_series), default=None)
    timed = {name for name, signals in result.signals.items() if Signal.LATENCY in signals}
    if result.newest and (only_mean := sorted(timed - result.with_percentiles)):
        # The overview of a large fleet leaves the p99 for later.
        recent = Span(max(span.start, result.newest - 5 * MINUTE), result.newest)
        rest = source.remainder(recent, only_mean, replace(context, gaps=[]))
        result.with_percentiles |= {s.service for s in rest if s.quantile and len(s.times)}


def _unread_columns(source: MetricSource, span: Span, context: Context) -> list[str]:
    remainder = source.remainder(span, (), context)
    return [series.measure for series in remainder if series.signal is Signal.OTHER]


def _count_logs(source: LogSource, span: Span, context: Context, result: ProbeResult) -> None:
    result.over_budget = source.fit_budget(span, (), context)
    step = round_step(span.seconds / _LOG_STEPS)
    steps = Span(span.start // step * step, (span.end // step + 1) * step)
    [counts] = source.count(steps, step, [LineFilter()], context)
    for service in (*counts.by_service, *result.over_budget):
        result.signals[service].add(LOGS)
    result.lines = sum(sum(by_step.values()) for by_step in counts.by_service.values())
    if not result.over_budget:  # otherwise the newest line may be in a skipped service
        result.newest = max(
            (max(by_step) + step for by_step in counts.by_service.values()), default=None
        )


def _try_log_queries(
    source: LogSource, services: Iterable[str], span: Span, context: Context
) -> None:
    """Send every form of query that an investigation does, since a server may refuse only one."""
    from opsagent.sources.loki.api import MAX_LISTED_SERVICES

    last = Span(max(span.start, span.end - MINUTE), span.end).widened_to(MINUTE)
    filters = [LineFilter(kind) for kind in LineKind if kind is not LineKind.ALL]
    # The longest list that a query can have. It lacks one service, or the query would name none.
    named = tuple(sorted(services)[1 : MAX_LISTED_SERVICES + 1])
    filters += [
        LineFilter(LineKind.FAILURE, named, excludes=("a", "b")),
        LineFilter(LineKind.FAILURE, contains=("a", "b"), labels=(("pod", "a"),)),
        LineFilter(contains=("a",)),
    ]
    source.count(last, MINUTE, filters, context)
    source.read([LineRequest(last, line_filter, 1) for line_filter in filters], context)
    source.requests(last, MINUTE, (), context)


def _listed_services(probes: Sequence[SourceProbe]) -> tuple[ListedService, ...]:
    signals: defaultdict[str, set[str]] = defaultdict(set)
    places = probes[0].sources.places() if probes else {}
    for probe in probes:
        # A server's index may list services from outside the window. A file's list is exact.
        listed = set() if probe.is_server else probe.result.listed
        # A recorded list may hold a bare name from before its namespace was added to it.
        for service in {*probe.result.signals, *(listed & places.keys() if places else listed)}:
            signals[service] |= probe.result.signals.get(service, set())
    return tuple(
        ListedService(
            name,
            tuple(signal for signal in SIGNAL_ORDER if signal in signals[name]),
            places[name].labels if name in places else {},
        )
        for name in sorted(signals)
    )


def _scope_of(span: Span, zone: ZoneInfo) -> Scope:
    return Scope(start=span.start, end=span.end, timezone=zone.key, baseline_start=span.start)
