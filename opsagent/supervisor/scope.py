"""Works out which services and which window a question is about."""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import wait
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from zoneinfo import ZoneInfo

from opsagent.analysis.service_names import ServiceNames
from opsagent.analysis.thresholds import MISSING_DATA_SHARE, RELATED_SECONDS
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Gap
from opsagent.domain.scope import Scope, is_live
from opsagent.errors import OpsagentError, UsageError
from opsagent.sources.protocols import Sources
from opsagent.sources.recording.location import RecordedRun
from opsagent.supervisor.topic import is_operational
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, asked_time, misspelt_times, read_time, without_times
from opsagent.util.concurrency import start_thread
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, Span, listed

# A long window has coarse steps. A baseline of this share of it still has 12 steps.
_MIN_BASELINE_SHARE = 1 / 8

# A working server lists its services quickly, and a dead one must not use up the tasks' time.
MAX_SCOPING_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Request:
    """What the supervisor is asked. Its text is not masked yet, apart from the alerts."""

    question: str
    now: float
    zone: ZoneInfo
    services: tuple[str, ...] = ()
    time: TimeFlags = field(default_factory=TimeFlags)
    namespaces: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    replayed: RecordedRun | None = None
    # A conversation's defaults, for a question that names no service or no time.
    default_services: tuple[str, ...] = ()
    default_window: str | None = None
    when: AskedTime | None = None  # a time that is already settled, whatever the question says
    alerts: tuple[Alert, ...] = ()
    question_is_generated: bool = False  # it was made from the alerts' names
    service_labels: tuple[str, ...] = ()  # the labels that name a service, from the settings

    def time_flags(self, mask: Callable[[str], str]) -> dict[str, str]:
        return {flag: mask(text) for flag, text in asdict(self.time).items() if text is not None}


@dataclass(frozen=True, slots=True)
class Scoped:
    """A request, with the scope and the service names that were found for it."""

    request: Request
    question: str  # masked
    scope: Scope
    operational: bool  # whether the question is about running services
    gaps: tuple[Gap, ...]
    names: ServiceNames
    unreadable_time: UsageError | None  # raised only if a model takes the question up after all
    found_nothing: bool = False  # every source answered, and none knows a service


def find_scope(
    request: Request, sources: Sources, aliases: Mapping[str, str], context: Context
) -> Scoped:
    """Find the services and the window of a request, from its alerts or else its question."""
    question = context.mask(request.question)
    if replayed := request.replayed:
        recorded_alerts = replayed.alerts if replayed.asks_the_same(question) else ()
        alerts, labels = request.alerts or recorded_alerts, replayed.service_labels
        request = replace(request, alerts=alerts, service_labels=labels)
    if not request.alerts:
        return scope_of_question(request, question, sources, aliases, context)
    from opsagent.supervisor.alerts import scope_of_alerts  # it imports this module

    return scope_of_alerts(request, question, sources, aliases, context)


def scope_of_question(
    request: Request,
    question: str,
    sources: Sources,
    aliases: Mapping[str, str],
    context: Context,
    use_recorded_services: bool = True,
) -> Scoped:
    """Find the scope from the flags and from `question`, which is the request's, masked."""
    replayed = request.replayed
    lookalikes = _services_like_times(request, sources, aliases, context)
    scope, gaps, unreadable = _find_window(request, question, sources.extent, context, lookalikes)
    names, failures = _service_names(request, sources, aliases, scope.with_baseline, context)
    # The sources cache their lists, so no task would report again that one was partial.
    gaps += [gap for gap in context.gaps if gap.partial]
    words = without_times(question, lookalikes)
    same_question = bool(replayed and use_recorded_services and replayed.asks_the_same(question))
    confined = bool(request.services or (replayed and same_question and replayed.scope.confined))
    knows_all = bool(names.known) and not failures
    if request.services:
        wanted = [one_line(context.mask(name)) for name in request.services]
        # A service that a narrowed recording lacks may well have had data.
        strict = knows_all and not (replayed and replayed.narrowed)
        services = _resolve_service_flags(wanted, names, strict)
    else:
        services = names.named_in(words)
        if not (services or names.unknown_in(words)):
            services = [name for given in request.default_services for name in names.resolve(given)]
        gaps += [
            Gap(text=f"No service is called {name}. The nearest: {listed(names.nearest(name))}.")
            for name in (names.unknown_in(words) if knows_all and not confined else [])
        ]
    # If a source did not list its services, any word might name one.
    may_name_one = bool(services or failures)
    operational = confined or same_question or is_operational(request.question, may_name_one)
    if operational and unreadable:
        raise unreadable
    if sources.extent and not sources.extent.overlaps(scope.window):
        covered = scope.describe(sources.extent)
        gaps.append(Gap(text=f"The files cover {covered}. Give a time in that range, or none."))
    if replayed and use_recorded_services and not request.services:
        names_others = names.unknown_in(words) or not set(services) <= {*replayed.scope.services}
        if same_question or not names_others:
            services, confined = list(replayed.scope.services), replayed.scope.confined
    scope = scope.model_copy(update={"services": tuple(services), "confined": confined})
    nothing = not (names.known or failures)
    return Scoped(request, question, scope, operational, tuple(gaps), names, unreadable, nothing)


def _services_like_times(
    request: Request, sources: Sources, aliases: Mapping[str, str], context: Context
) -> list[str]:
    """Return the words that look like misspelt times, but are the names of services."""
    if not (words := misspelt_times(request.question)):
        return []
    span = _scope_for(None, request, sources.extent).with_baseline
    with replace(context, gaps=[]).sooner(0.5) as brief:
        known, from_plugins, _ = _list_services(sources, span, brief)
    names = ServiceNames({name.rpartition("/")[2] for name in known | from_plugins}, aliases)
    return [word for word in words if names.resolve(word)]


def _find_window(
    request: Request,
    question: str,
    extent: Span | None,
    context: Context,
    names: Collection[str],
) -> tuple[Scope, list[Gap], UsageError | None]:
    """Return a scope with no services yet, its gaps, and any error in the question's time."""
    asked, unreadable = request.when, None
    gaps: list[Gap] = []
    try:
        if not asked and not _repeats_recorded_time(request, question, context):
            asked, notes = read_time(
                request.question, request.time, request.now, request.zone, names
            )
            gaps += [Gap(text=context.mask(note), warning=True) for note in notes]
        if not asked and request.default_window:
            asked = asked_time(request.default_window, TimeFlags(), request.now, request.zone)
    except UsageError as error:
        if request.time != TimeFlags() or is_operational(request.question, bool(request.services)):
            raise
        unreadable = error  # "what is the weather tomorrow?" is out of scope, not a bad time
    scope = _scope_for(asked, request, extent)
    if not (replayed := request.replayed):
        return scope, [*gaps, *_files_end_early(asked, scope)], unreadable
    if not asked:
        return replayed.scope_in(request.zone.key), gaps, unreadable
    return replayed.cut(scope), [*gaps, *replayed.gaps_in(scope)], unreadable


def _files_end_early(asked: AskedTime | None, scope: Scope) -> Iterator[Gap]:
    """Yield a gap if the files miss much of the end of the range that was asked about."""
    if not asked or asked.focus:
        return
    if asked.window.end - scope.end > max(
        RELATED_SECONDS, MISSING_DATA_SHARE * asked.window.seconds
    ):
        text = f"The files end at {scope.clock(scope.end)}, well before the end of the window."
        yield Gap(text=text, blind=True)


def _repeats_recorded_time(request: Request, question: str, context: Context) -> bool:
    """Whether a replay asks about the recorded time. "Last night" is then the recorded night."""
    if not (replayed := request.replayed):
        return False
    if flags := request.time_flags(context.mask):
        return flags == replayed.time_flags
    return replayed.asks_the_same(question)


def _scope_for(asked: AskedTime | None, request: Request, extent: Span | None) -> Scope:
    window = asked.window if asked else extent or Span(request.now - HOUR, request.now)
    earliest = -float("inf")
    if extent and extent.overlaps(window):
        window = window.within(extent)
        earliest = extent.start
    baseline = max(HOUR, window.seconds * _MIN_BASELINE_SHARE)
    return Scope(
        start=window.start,
        end=window.end,
        timezone=request.zone.key,
        baseline_start=max(earliest, window.start - baseline),
        focus=asked.focus if asked else None,
        live=is_live(window.end, request.now, extent.end if extent else None),
    )


def _service_names(
    request: Request, sources: Sources, aliases: Mapping[str, str], span: Span, context: Context
) -> tuple[ServiceNames, int]:
    """Return the names of all services, and the number of sources that did not list theirs."""
    known, from_plugins, failures = _list_services(sources, span, context)
    if sources.service_map:
        if not (failures or request.replayed):
            _check_namespaces(
                request.namespaces, sources.service_map.namespaces_seen(), bool(known)
            )
        # A server's names are settled only now. Files also hold services outside the window.
        known = known if sources.extent and not request.replayed else set(sources.places())
    plain = {key: place.name for key, place in sources.places().items()}
    other_names = {key: place.other_names for key, place in sources.places().items()}
    names = ServiceNames(known, aliases, plain, other_names)
    only_in_plugins = {name for name in from_plugins if not names.resolve(name)}
    return names.including(only_in_plugins) if only_in_plugins else names, failures


def _list_services(
    sources: Sources, span: Span, context: Context
) -> tuple[set[str], set[str], int]:
    """Return the services of metrics and logs, those of plugins, and how many sources failed.

    A failure is not reported here, as the source's task will meet it too.
    """
    asks = [partial(source.services, span, context) for source in sources.all]
    futures = [start_thread(ask, "services") for ask in asks]
    try:
        answered, _ = wait(futures, context.deadline.remaining)
    finally:
        context.deadline.cancel()
    built_in = futures[: len(futures) - len(sources.plugin_feeds)]
    known, from_plugins = set[str](), set[str]()
    failures = len(futures) + any(gap.partial for gap in context.gaps)
    for future in answered:
        if not isinstance(
            future.exception(), OpsagentError if future in built_in else BaseException
        ):
            (known if future in built_in else from_plugins).update(future.result())
            failures -= 1
    return known, from_plugins, failures


def _check_namespaces(wanted: tuple[str, ...], seen: set[str], has_data: bool) -> None:
    for namespace in (name for name in wanted if has_data and name not in seen):
        nearest = ", ".join(ServiceNames(seen, {}).nearest(namespace, 5))
        raise UsageError(
            f"No service in the namespace {one_line(namespace)!r} has data in that window.",
            f"The nearest names for --namespace: {nearest}."
            if seen
            else "The sources have no namespace label; narrow the run with --label instead.",
        )


def _resolve_service_flags(wanted: list[str], names: ServiceNames, strict: bool) -> list[str]:
    """Resolve each --service. If `strict`, a name that no source knows is an error."""
    services = []
    for name in wanted:
        if not (resolved := names.resolve(name)) and strict:
            raise UsageError(
                f"No service {name!r} has data in that window.",
                f"The nearest names for --service: {', '.join(names.nearest(name))}.",
            )
        services += resolved or [name]
    return list(dict.fromkeys(services))
