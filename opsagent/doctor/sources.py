"""Says of each source whether it works, what it holds, and what it lacks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice

from opsagent.analysis.service_names import ServiceNames
from opsagent.doctor.probe import (
    SIGNAL_ORDER,
    SourceProbe,
    SourceSurvey,
    shown_check,
    shown_service,
)
from opsagent.domain.checks import Check, Listing, Status, Subject
from opsagent.domain.evidence import Gap
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.errors import UsageError
from opsagent.settings.schema import Settings
from opsagent.util.units import MINUTE, counted, duration, listed

ADD_A_FAMILY = "add a family under [catalogue] in config.toml (see opsagent's docs/catalogue.md)"
# Silence counts once it has lasted this long, and for this share of the window.
_STALE_SECONDS, _STALE_SHARE = 10 * MINUTE, 0.1

_BUCKETS = (
    "Publish histogram buckets; in Spring Boot, set "
    "management.metrics.distribution.percentiles-histogram.http.server.requests=true."
)
_SAME_NAMES = (
    "If these are the same services under other names, set service_label under [prometheus] or "
    "[loki] in config.toml to a label whose values match."
)
_SAME_TENANTS = (
    "Tenants are kept apart, so give Prometheus and Loki the same tenants, or one tenant each."
)
_MAX_PAIRS = 3


def found(probe: SourceProbe) -> Iterator[Check]:
    if not probe.has_data:
        return
    answers, names = probe.answers, sorted(probe.answers.signals)
    details = [f"{counted(len(names), 'service')}: {listed(names, 6)}", *_labels(probe)]
    if probe.subject is Subject.METRICS:
        counts = Counter(signal for own in answers.signals.values() for signal in own)
        signals = (f"{signal} ({counts[signal]:,})" for signal in SIGNAL_ORDER if counts[signal])
        details.append(f"Signals: {', '.join(signals)}")
    else:
        details.append(f"{counted(answers.lines, 'line')} counted")
    text = f"{probe.source.name} answered{_for_tenant(probe)} in {duration(probe.seconds)}."
    yield Check(probe.subject, Status.OK, text, details=tuple(details), services=tuple(names))


def problems(probe: SourceProbe, scope: Scope, narrowed: bool) -> Iterator[Check]:
    """`narrowed` says that --namespace or --label may be why there is nothing."""
    subject, answers = probe.subject, probe.answers
    if probe.error:
        whose = f"Tenant {probe.mask(probe.tenant)}: " if probe.tenant else ""
        yield Check(subject, Status.FAULT, whose + probe.error.problem, probe.error.fix)
    elif not probe.has_data:
        text = f"{probe.source.name} has no data{_for_tenant(probe)} in the window."
        yield Check(subject, Status.FAULT, text, _where_data_may_be(probe, narrowed))
    elif answers.newest and _is_stale(answers.newest, scope) and probe.is_server:
        last = scope.clock(answers.newest)
        text = f"{probe.source.name} has nothing{_for_tenant(probe)} after {last}."
        fix = "Check that data still reaches it, and this machine's clock."
        yield Check(subject, Status.WARNING, text, fix)
    if skipped := answers.over_budget:
        yield Check(
            subject,
            Status.WARNING,
            f"The logs of {counted(len(skipped), 'service')} are over the scan budget, and were "
            f"not counted: {listed(skipped)}.",
            "Raise OPSAGENT_LOKI_SCAN_BUDGET, or investigate with --service or a shorter window.",
            services=tuple(skipped),
        )
    yield from (_gap(probe, gap) for gap in probe.gaps)


def unseen_namespaces(survey: SourceSurvey, wanted: Sequence[str]) -> Iterator[Check]:
    if not any(probe.answers.listed for probe in survey.probes):
        return
    seen = ServiceNames(survey.namespaces, {})
    for namespace in (name for name in wanted if name not in survey.namespaces):
        nearest = seen.nearest(namespace, 5)
        yield Check(
            Subject.SERVICES,
            Status.FAULT,
            f"No service in the namespace {namespace} has data in the window.",
            f"The nearest names for --namespace: {', '.join(map(survey.probes[0].mask, nearest))}."
            if nearest
            else "The sources have no namespace label; narrow with --label instead.",
        )


def _for_tenant(probe: SourceProbe) -> str:
    return f" for tenant {probe.mask(probe.tenant)}" if probe.tenant else ""


def _is_stale(newest: float, scope: Scope) -> bool:
    return scope.end - newest > max(_STALE_SECONDS, scope.window.seconds * _STALE_SHARE)


def _labels(probe: SourceProbe) -> Iterator[str]:
    families = defaultdict(list)
    for family, labels in probe.answers.labels.items():
        families[", ".join(labels)].append(family)
    for shared, names in families.items():
        whose = f" (in {listed(names)})" if probe.subject is Subject.METRICS else ""
        yield f"Labels: {shared}{whose}"


def _where_data_may_be(probe: SourceProbe, narrowed: bool) -> str:
    if not probe.is_server:
        return "Give a time that the data covers, or none."
    suspects = ["the tenant's name"] if probe.tenant else []
    suspects += ["the address", *(["--namespace", "--label"] if narrowed else [])]
    fix = f"Check {listed(suspects)}, or look further back with --since 1d."
    if probe.subject is Subject.METRICS:
        fix += f" If it has metrics under names of your own, {ADD_A_FAMILY}."
    return fix


def _gap(probe: SourceProbe, gap: Gap) -> Check:
    if gap.partial:
        fix = (
            "Investigations will be degraded. Check the server and its limits, or shorten --since."
        )
        return Check(probe.subject, Status.FAULT, gap.text, fix)
    unread = probe.sources.metrics and probe.is_server and gap.signal is Signal.OTHER
    fix = f"If any of them matters, {ADD_A_FAMILY}." if unread else ""
    return Check(probe.subject, Status.WARNING, gap.text, fix)


def coverage(survey: SourceSurvey, settings: Settings) -> Iterator[Check]:
    if not survey.services:
        return
    yield _total(survey, settings)
    yield from _missing_signals(survey)
    # Where a source or a tenant gave nothing, that is the fault, and these would only repeat it.
    if all(probe.has_data for probe in survey.probes):
        yield from _in_one_source(survey)
        yield from _missing_calls(survey, settings)


def _total(survey: SourceSurvey, settings: Settings) -> Check:
    parts = [counted(len(survey.services), "service")]
    if both := survey.services_in(Subject.METRICS) & survey.services_in(Subject.LOGS):
        parts.append(f"{len(both):,} with both metrics and logs")
    if survey.calls:
        parts.append(f"{counted(len(survey.calls), 'call edge')} seen")
    if declared := sum(map(len, settings.calls.values())):
        parts.append(f"{counted(declared, 'call edge')} declared")
    return Check(Subject.SERVICES, Status.OK, f"{', '.join(parts)}. `opsagent services` lists all.")


def _missing_signals(survey: SourceSurvey) -> Iterator[Check]:
    measured = survey.services_in(Subject.METRICS)
    timed, judged = (
        {service.name for service in survey.services if signal in service.signals}
        for signal in (Signal.LATENCY, Signal.ERRORS)
    )
    with_percentiles = {name for probe in survey.probes for name in probe.answers.with_percentiles}
    yield from _warning(
        "No latency or error signal",
        measured - timed - judged,
        "If they serve requests, export a histogram of request durations with a status label. "
        f"If they have one, {ADD_A_FAMILY}.",
    )
    yield from _warning(
        "No latency signal",
        judged - timed,
        f"Export a histogram of request durations. If they have one, {ADD_A_FAMILY}.",
    )
    yield from _warning(
        "No error signal",
        timed - judged,
        f"Label their requests with the status. If a label marks failures already, {ADD_A_FAMILY}.",
    )
    yield from _warning(
        "Only mean latency, which hides a slow tail,", timed - with_percentiles, _BUCKETS
    )


def _in_one_source(survey: SourceSurvey) -> Iterator[Check]:
    measured, logging = survey.services_in(Subject.METRICS), survey.services_in(Subject.LOGS)
    if not (measured and logging):
        return
    no_logs, no_metrics = sorted(measured - logging), sorted(logging - measured)
    if not (no_logs and no_metrics):
        yield from _warning("No logs", no_logs, "Send their logs to Loki, if they write any.")
        yield from _warning("No metrics", no_metrics, f"Scrape them, or {ADD_A_FAMILY}.")
        return
    alike = (f"{a} and {b}" for a in no_logs for b in no_metrics if a in b or b in a)
    details = [f"Only metrics: {listed(no_logs)}", f"Only logs: {listed(no_metrics)}"]
    if pairs := list(islice(alike, _MAX_PAIRS)):
        details.append(f"Alike: {'; '.join(pairs)}")
    names = (*no_logs, *no_metrics)
    text = f"{counted(len(names), 'service')} are in only one of the two sources."
    fix = _SAME_TENANTS if _tenants_differ(survey) else _SAME_NAMES
    yield Check(Subject.SERVICES, Status.WARNING, text, fix, tuple(details), names)


def _tenants_differ(survey: SourceSurvey) -> bool:
    """A lone tenant is no part of a service's address, so its name does not matter."""
    metrics, logs = (
        {probe.tenant for probe in survey.probes if probe.subject is subject}
        for subject in (Subject.METRICS, Subject.LOGS)
    )
    return metrics != logs and max(len(metrics), len(logs)) > 1


def _missing_calls(survey: SourceSurvey, settings: Settings) -> Iterator[Check]:
    if len(survey.services) > 1 and not (survey.calls or settings.calls):
        yield Check(
            Subject.SERVICES,
            Status.WARNING,
            "No call edges are known, so a cause is harder to tell from the callers that it slows.",
            'List them under [calls] in config.toml, as in checkout = ["cart", "payment"].',
        )
    plain = {key: place.name for key, place in survey.probes[0].sources.places().items()}
    names = ServiceNames([service.name for service in survey.services], settings.aliases, plain)
    declared = {name for caller, callees in settings.calls.items() for name in (caller, *callees)}
    yield from _warning(
        "An entry in [calls], but no data,",
        [name for name in declared if not names.resolve(name)],
        "Spell each name as `opsagent services` does.",
    )


def _warning(lack: str, services: Collection[str], fix: str) -> Iterator[Check]:
    if names := sorted(services):
        text = f"{lack} for {counted(len(names), 'service')}: {listed(names)}."
        yield Check(Subject.SERVICES, Status.WARNING, text, fix, services=tuple(names))


def listing_of(
    survey: SourceSurvey, mask: Callable[[str], str], namespaces: Sequence[str], narrowed: bool
) -> Listing:
    # Where a source failed, the namespace may be in that one.
    if not any(probe.error for probe in survey.probes):
        for unseen in unseen_namespaces(survey, namespaces):
            raise UsageError(unseen.text, unseen.fix)
    checks = (one for probe in survey.probes for one in problems(probe, survey.scope, narrowed))
    return Listing(
        survey.scope,
        tuple(shown_service(service, mask) for service in survey.services),
        tuple(shown_check(check, mask) for check in dict.fromkeys(checks)),
        any(probe.error or any(gap.partial for gap in probe.gaps) for probe in survey.probes),
    )
