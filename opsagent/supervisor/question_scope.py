"""Works out, in code, which services and which window a question is about."""

from collections.abc import Iterator, Mapping
from concurrent.futures import wait
from functools import partial

from opsagent.analysis.service_names import ServiceNames
from opsagent.analysis.thresholds import HOLE_SHARE, RELATED_SECONDS
from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.domain.scope import Scope, is_live
from opsagent.errors import OpsagentError, UsageError
from opsagent.sources.protocols import Sources
from opsagent.supervisor.request import Request, Scoped
from opsagent.supervisor.topic import is_operational
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, asked_time, without_times
from opsagent.util.concurrency import start
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, Span, listed

# A long window has coarse steps; this share of it still gives the baseline 12 of them.
_MIN_BASELINE_SHARE = 1 / 8


def scope_of_question(
    request: Request,
    sources: Sources,
    aliases: Mapping[str, str],
    context: Context,
    fresh: bool = False,
) -> Scoped:
    """A `fresh` one takes no services from a recording."""
    replayed = request.replayed
    scope, gaps, unreadable = _when(request, sources.extent, context)
    known, fed, failures = _known_services(sources, scope.with_baseline, context)
    # The sources keep what they were told just now, so a partial answer stays one.
    gaps += [gap for gap in context.gaps if gap.partial]
    if sources.atlas:
        if not (failures or replayed):
            _check_namespaces(request.namespaces, sources.atlas.namespaces_seen(), bool(known))
        # Only now are a server's names settled. Files hold services outside the window too.
        known = known if sources.extent and not replayed else set(sources.places())
    plain = {key: place.name for key, place in sources.places().items()}
    names = ServiceNames(known, aliases, plain)
    if only_fed := {name for name in fed if not names.resolve(name)}:
        known, names = known | only_fed, names.including(only_fed)
    question = context.mask(request.question)
    words = without_times(question)
    same_question = bool(replayed and not fresh and replayed.asks_the_same(question))
    confined = bool(request.services or (replayed and same_question and replayed.scope.confined))
    certain = bool(known) and not failures
    if request.services:
        wanted = [one_line(context.mask(name)) for name in request.services]
        # A service that a narrowed recording lacks may well have had data.
        services = _flagged(wanted, names, certain and not (replayed and replayed.narrowed))
    else:
        services = names.named_in(words)
        if not (services or names.unknown_in(words)):
            services = [found for one in request.usual_services for found in names.resolve(one)]
        gaps += [
            Gap(text=f"No service is called {name}. The nearest: {listed(names.nearest(name))}.")
            for name in (names.unknown_in(words) if certain and not confined else [])
        ]
    # Where a source did not list its services, any word might be one.
    may_name_one = bool(services or failures)
    operational = confined or same_question or is_operational(request.question, may_name_one)
    if operational and unreadable:
        raise unreadable
    if sources.extent and not sources.extent.overlaps(scope.window):
        covered = scope.describe(sources.extent)
        gaps.append(Gap(text=f"The files cover {covered}. Give a time in that range, or none."))
    if replayed and not (request.services or fresh):
        names_others = names.unknown_in(words) or not set(services) <= {*replayed.scope.services}
        if same_question or not names_others:
            services, confined = list(replayed.scope.services), replayed.scope.confined
    chosen = {"services": tuple(services), "confined": confined}
    scope, nothing = scope.model_copy(update=chosen), not (known or failures)
    return Scoped(scope, operational, tuple(gaps), names, unreadable, nothing)


def _when(
    request: Request, extent: Span | None, context: Context
) -> tuple[Scope, list[Gap], UsageError | None]:
    asked, unreadable = request.when, None
    try:
        if not asked and not _repeats_recorded_time(request, context):
            asked = asked_time(request.question, request.time, request.now, request.zone)
        if not asked and request.usual_window:
            asked = asked_time(request.usual_window, TimeFlags(), request.now, request.zone)
    except UsageError as error:
        if request.time != TimeFlags() or is_operational(request.question, bool(request.services)):
            raise
        unreadable = error  # "what is the weather tomorrow?" is out of scope, not a bad time
    scope = _in_time(asked, request, extent)
    if not (replayed := request.replayed):
        return scope, list(_cut_short(asked, scope)), unreadable
    if not asked:
        return replayed.scope_in(request.zone.key), [], unreadable
    return replayed.cut(scope), list(replayed.gaps_in(scope)), unreadable


def _cut_short(asked: AskedTime | None, scope: Scope) -> Iterator[Gap]:
    """Files that end early in the range asked about say little about that range."""
    if not asked or asked.focus:
        return
    if asked.window.end - scope.end > max(RELATED_SECONDS, HOLE_SHARE * asked.window.seconds):
        text = f"The files end at {scope.clock(scope.end)}, well before the end of the window."
        yield Gap(text=text, blind=True)


def _repeats_recorded_time(request: Request, context: Context) -> bool:
    """Then "last night" is the night that was recorded, whatever today's date and zone."""
    if not (replayed := request.replayed):
        return False
    if flags := request.time_flags(context.mask):
        return flags == replayed.time_flags
    return replayed.asks_the_same(context.mask(request.question))


def _in_time(asked: AskedTime | None, request: Request, extent: Span | None) -> Scope:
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


def _known_services(
    sources: Sources, span: Span, context: Context
) -> tuple[set[str], set[str], int]:
    """Those of metrics and logs, those of plugins, and how many sources did not say.

    Their tasks will meet the same fault, and report it.
    """
    asks = [partial(source.services, span, context) for source in sources.all]
    futures = [start(ask, "services") for ask in asks]
    try:
        answered, _ = wait(futures, context.deadline.remaining)
    finally:
        context.deadline.cancel()
    own = futures[: len(futures) - len(sources.of_plugins)]
    known, fed = set[str](), set[str]()
    failures = len(futures) + any(gap.partial for gap in context.gaps)
    for future in answered:
        if not isinstance(future.exception(), OpsagentError if future in own else BaseException):
            (known if future in own else fed).update(future.result())
            failures -= 1
    return known, fed, failures


def _check_namespaces(wanted: tuple[str, ...], seen: set[str], has_data: bool) -> None:
    for namespace in (name for name in wanted if has_data and name not in seen):
        nearest = ", ".join(ServiceNames(seen, {}).nearest(namespace, 5))
        raise UsageError(
            f"No service in the namespace {one_line(namespace)!r} has data in that window.",
            f"The nearest names for --namespace: {nearest}."
            if seen
            else "The sources have no namespace label; narrow the run with --label instead.",
        )


def _flagged(wanted: list[str], names: ServiceNames, certain: bool) -> list[str]:
    services = []
    for name in wanted:
        if not (found := names.resolve(name)) and certain:
            raise UsageError(
                f"No service {name!r} has data in that window.",
                f"The nearest names for --service: {', '.join(names.nearest(name))}.",
            )
        services += found or [name]
    return list(dict.fromkeys(services))
