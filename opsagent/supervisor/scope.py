"""Works out which services and which window a question is about."""

import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import wait
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from zoneinfo import ZoneInfo

from opsagent.analysis.service_names import ServiceNames
from opsagent.analysis.thresholds import HOLE_SHARE, RELATED_SECONDS
from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert, Gap
from opsagent.domain.scope import Scope, is_live
from opsagent.errors import OpsagentError, UsageError
from opsagent.sources.protocols import Sources
from opsagent.sources.recording.location import RecordedRun
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, asked_time, without_times
from opsagent.util.concurrency import start
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, Span, listed

_SOMETHING_ELSE = re.compile(
    r"\b(?:poem|haiku|joke|song|story|essay|recipe|cook\w*|bake|pizza|weather|movie|football"
    r"|capital of|translate|homework|horoscope)s?\b|诗|笑话|天气|菜谱|电影|翻译|首都",
    re.IGNORECASE | re.ASCII,
)

# A long window has coarse steps; this share of it still gives the baseline 12 of them.
_MIN_BASELINE_SHARE = 1 / 8

# Listing names is quick on a working server, and a dead one must not use up the tasks' time.
MAX_SCOPING_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Request:
    question: str
    now: float
    zone: ZoneInfo
    services: tuple[str, ...] = ()
    time: TimeFlags = field(default_factory=TimeFlags)
    namespaces: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    replayed: RecordedRun | None = None
    # A conversation's, for a question that names none.
    usual_services: tuple[str, ...] = ()
    usual_window: str | None = None
    when: AskedTime | None = None  # settled by an earlier question, whatever this one's words say
    alerts: tuple[Alert, ...] = ()  # handed in, and masked
    own_words: bool = True  # false where the question was made from the alerts
    service_labels: tuple[str, ...] = ()  # that the settings name

    def time_flags(self, mask: Callable[[str], str]) -> dict[str, str]:
        return {flag: mask(text) for flag, text in asdict(self.time).items() if text is not None}


@dataclass(frozen=True, slots=True)
class Scoped:
    scope: Scope
    operational: bool
    gaps: tuple[Gap, ...]
    names: ServiceNames
    unreadable_time: UsageError | None  # matters only if the question is taken up after all
    found_nothing: bool = False  # every source answered, and none knows a service
    alerts: tuple[Alert, ...] = ()
    service_labels: tuple[str, ...] = ()


_OPERATIONS = re.compile(
    r"""\b(?:
        slow\w* | sluggish | lag\w* | latenc\w+ | delay\w* | p\d{2,3} | perform\w* | hang\w* | hung
      | stuck | stall\w* | frozen? | time[sd]?[ -]?outs? | timing[ ]out | unresponsive | respon\w+
      | errors? | erroring | fail\w* | exceptions? | panic\w* | crash\w* | [45](?:\d\d|xx)s? | bugs?
      | down | outages? | downtime | incidents? | alert\w* | alarms? | paged? | pager\w* | on-?call
      | firing | did[ ]\S+[ ]fire | ^\S+[ ]fired
      | broken? | break\w* | wrong | problems? | issues? | trouble\w* | degrad\w+ | regress\w+
      | flak\w+ | flapping | unstable | dying | died | dead | killed | oom\w* | restart\w* | leak\w*
      | (?:un)?health\w* | status | (?:un)?availab\w+ | (?:un)?reachable | anomal\w+ | weird | odd
      | spik\w+ | surg\w+ | drop\w* | dip | (?:over)?load\w* | traffic | throughput | requests?
      | qps | rps | slo | sla | cpu | memory | heap | gc | disks? | pools? | connect\w+ | queues?
      | backlog | throttl\w+ | saturat\w+ | retr(?:y|ies|ying) | dns | tls | certs? | certificates?
      | network\w* | database | db | cache | kafka | redis | pods? | nodes? | containers?
      | clusters? | \w*services? | servers? | api | endpoints? | backend | frontend | site
      | website | app | system
      | prod | production | staging | deploy\w* | releases? | rollouts? | rollback | smoke | canary
      | logs? | metrics? | investigat\w+ | diagnos\w+ | troubleshoot\w* | debug\w* | triage | rca
      | root[ ]cause | post-?mortem | happen\w* | going[ ]on | changed | working | complain\w*
      | (?:everything|all|we|things|it|anything)[ ](?:\w+[ ])?
        (?:ok|okay|fine|good|right|alright|normal|up|off)
      | ok | okay | check | unusual | abnormal | on[ ]fire | can't | cannot | unable
    )\b
    | 慢|卡|延迟|耗时|超时|错|失败|异常|故障|崩|挂|宕|重启|告警|报警|事故|问题|不可用|健康|正常|状态
    | 流量|请求|负载|内存|磁盘|连接|队列|积压|数据库|缓存|网络|证书|服务|接口|系统|集群|线上|生产
    | 发布|部署|上线|日志|指标|排查|根因|抖动|飙|出了什么|发生了?什么|怎么了|怎么回事""",
    re.VERBOSE | re.IGNORECASE | re.ASCII,
)


def is_operational(question: str, names_a_service: bool) -> bool:
    sounds_like_it = bool(_OPERATIONS.search(question.replace("’", "'")))
    if _SOMETHING_ELSE.search(question):
        return sounds_like_it and names_a_service  # there may well be a weather service
    return sounds_like_it or names_a_service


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


def find_scope(
    request: Request, sources: Sources, aliases: Mapping[str, str], context: Context
) -> Scoped:
    replayed = request.replayed
    alerts, labels = request.alerts, (replayed or request).service_labels
    if replayed and not alerts and replayed.asks_the_same(context.mask(request.question)):
        alerts = replayed.alerts
    if alerts:
        from opsagent.supervisor.alerts import scope_of_alerts

        request = replace(request, alerts=alerts, service_labels=labels)
        scoped = scope_of_alerts(request, sources, aliases, context)
    else:
        scoped = scope_of_question(request, sources, aliases, context)
    return replace(scoped, alerts=alerts, service_labels=labels)
