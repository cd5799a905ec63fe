"""Says of each source whether it works, what it holds, and what it lacks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice

from opsagent.analysis.service_names import ServiceNames
from opsagent.doctor.probe import SIGNAL_ORDER, SourceProbe, SourceSurvey, mask_check, mask_service
from opsagent.domain.checks import Check, ServiceListing, Status, Subject
from opsagent.domain.evidence import Gap
from opsagent.domain.products import PRODUCTS, Role
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.errors import UsageError
from opsagent.settings.schema import Settings
from opsagent.util.units import MINUTE, counted, duration, listed

_ADD_A_FAMILY = (
    "add a family under [catalogue] in config.toml (see opsagent's docs/reference/sources.md)"
)
# A source is stale after this long without data, if that is also this share of the window.
_STALE_SECONDS, _STALE_SHARE = 10 * MINUTE, 0.1

_FIX_BUCKETS = (
    "Publish histogram buckets; in Spring Boot, set "
    "management.metrics.distribution.percentiles-histogram.http.server.requests=true."
)
_FIX_NAMES = (
    "If these are the same services under other names, set service_label under [prometheus] or "
    "[loki] in config.toml to a label whose values match."
)
_FIX_TENANTS = (
    "Tenants are kept apart, so give Prometheus and Loki the same tenants, or one tenant each."
)
_MAX_SIMILAR_PAIRS = 3


def listing_of(
    survey: SourceSurvey, mask: Callable[[str], str], namespaces: Sequence[str], narrowed: bool
) -> ServiceListing:
    """Return the result of `opsagent services`. Raises `UsageError` for an unknown namespace."""
    # If a source failed, the namespace may be in that source.
    if not any(probe.error for probe in survey.probes):
        for missing in check_namespaces(survey, namespaces):
            raise UsageError(missing.text, missing.fix)
    checks = (
        check for probe in survey.probes for check in check_problems(probe, survey.scope, narrowed)
    )
    return ServiceListing(
        survey.scope,
        tuple(mask_service(service, mask) for service in survey.services),
        tuple(mask_check(check, mask) for check in dict.fromkeys(checks)),
        any(probe.error or any(gap.partial for gap in probe.gaps) for probe in survey.probes),
    )


def check_contents(probe: SourceProbe) -> Iterator[Check]:
    """Yield a check that says what the source holds, if it has data."""
    if not probe.has_data:
        return
    result, names = probe.result, sorted(probe.result.signals)
    details = [f"{counted(len(names), 'service')}: {listed(names, 6)}", *_label_details(probe)]
    if probe.subject is Subject.METRICS:
        counts = Counter(signal for signals_of in result.signals.values() for signal in signals_of)
        signals = (f"{signal} ({counts[signal]:,})" for signal in SIGNAL_ORDER if counts[signal])
        details.append(f"Signals: {', '.join(signals)}")
    else:
        details.append(f"{counted(result.lines, 'line')} counted")
    text = f"{probe.source.name} answered{_for_tenant(probe)} in {duration(probe.seconds)}."
    yield Check(probe.subject, Status.OK, text, details=tuple(details), services=tuple(names))


def check_problems(probe: SourceProbe, scope: Scope, narrowed: bool) -> Iterator[Check]:
    """Yield the source's faults. `narrowed` means that --namespace or --label was given."""
    subject, result = probe.subject, probe.result
    if probe.error:
        prefix = f"Tenant {probe.mask(probe.tenant)}: " if probe.tenant else ""
        yield Check(subject, Status.FAULT, prefix + probe.error.problem, probe.error.fix)
    elif not probe.has_data:
        text = f"{probe.source.name} has no data{_for_tenant(probe)} in the window."
        yield Check(subject, Status.FAULT, text, _no_data_fix(probe, narrowed))
    elif result.newest and _is_stale(result.newest, scope) and probe.is_server:
        last = scope.clock(result.newest)
        text = f"{probe.source.name} has nothing{_for_tenant(probe)} after {last}."
        fix = "Check that data still reaches it, and this machine's clock."
        yield Check(subject, Status.WARNING, text, fix)
    if skipped := result.over_budget:
        yield Check(
            subject,
            Status.WARNING,
            f"The logs of {counted(len(skipped), 'service')} are over the scan budget, and were "
            f"not counted: {listed(skipped)}.",
            "Raise OPSAGENT_LOKI_SCAN_BUDGET, or investigate with --service or a shorter window.",
            services=tuple(skipped),
        )
    yield from (_gap_check(probe, gap) for gap in probe.gaps)


def check_namespaces(survey: SourceSurvey, wanted: Sequence[str]) -> Iterator[Check]:
    """Yield a fault for each wanted namespace that has no data."""
    if not any(probe.result.listed for probe in survey.probes):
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


def check_coverage(survey: SourceSurvey, settings: Settings) -> Iterator[Check]:
    """Yield what an investigation could not see, even though every source works."""
    if not survey.services:
        return
    yield _totals(survey, settings)
    yield from _missing_signals(survey)
    # If a source or tenant has no data, these checks would only repeat that fault.
    if all(probe.has_data for probe in survey.probes):
        yield from _in_one_source(survey)
        yield from _missing_calls(survey, settings)


def _for_tenant(probe: SourceProbe) -> str:
    return f" for tenant {probe.mask(probe.tenant)}" if probe.tenant else ""


def _is_stale(newest: float, scope: Scope) -> bool:
    return scope.end - newest > max(_STALE_SECONDS, scope.window.seconds * _STALE_SHARE)


def _label_details(probe: SourceProbe) -> Iterator[str]:
    families = defaultdict(list)
    for family, labels in probe.result.labels.items():
        families[", ".join(labels)].append(family)
    for shared, names in families.items():
        suffix = f" (in {listed(names)})" if probe.subject is Subject.METRICS else ""
        yield f"Labels: {shared}{suffix}"


def _no_data_fix(probe: SourceProbe, narrowed: bool) -> str:
    if not probe.is_server:
        return "Give a time that the data covers, or none."
    to_check = ["the tenant's name"] if probe.tenant else []
    to_check += ["the address", *(["--namespace", "--label"] if narrowed else [])]
    fix = f"Check {listed(to_check)}, or look further back with --since 1d."
    if probe.subject is Subject.METRICS:
        fix += f" If it has metrics under names of your own, {_ADD_A_FAMILY}."
    return fix


def _gap_check(probe: SourceProbe, gap: Gap) -> Check:
    if gap.partial:
        fix = (
            "Investigations will be degraded. Check the server and its limits, or shorten --since."
        )
        return Check(probe.subject, Status.FAULT, gap.text, fix)
    unread = probe.sources.metrics and probe.is_server and gap.signal is Signal.OTHER
    fix = f"--format json lists them all. If one matters, {_ADD_A_FAMILY}." if unread else ""
    return Check(probe.subject, Status.WARNING, gap.text, fix)


def _totals(survey: SourceSurvey, settings: Settings) -> Check:
    parts = [counted(len(survey.services), "service")]
    if both := survey.services_in(Subject.METRICS) & survey.services_in(Subject.LOGS):
        parts.append(f"{len(both):,} with both metrics and logs")
    if survey.calls:
        parts.append(f"{counted(len(survey.calls), 'call edge')} seen")
    if declared := sum(map(len, settings.calls.values())):
        parts.append(f"{counted(declared, 'call edge')} declared")
    return Check(Subject.SERVICES, Status.OK, f"{', '.join(parts)}. `opsagent services` lists all.")


def _missing_signals(survey: SourceSurvey) -> Iterator[Check]:
    # Nobody can add a request histogram to the exporter of a datastore, a host or a probe.
    places = survey.probes[0].sources.places() if survey.probes else {}
    products = {name: PRODUCTS.get(place.product) for name, place in places.items()}
    exported = {name for name, p in products.items() if p and p.role is not Role.PROXY}
    measured = survey.services_in(Subject.METRICS) - exported
    with_latency, with_errors = (
        {service.name for service in survey.services if signal in service.signals} - exported
        for signal in (Signal.LATENCY, Signal.ERRORS)
    )
    with_percentiles = {name for probe in survey.probes for name in probe.result.with_percentiles}
    yield from _warning(
        "No latency or error signal",
        measured - with_latency - with_errors,
        "If they serve requests, export a histogram of request durations with a status label. "
        f"If they have one, {_ADD_A_FAMILY}.",
    )
    yield from _warning(
        "No latency signal",
        with_errors - with_latency,
        f"Export a histogram of request durations. If they have one, {_ADD_A_FAMILY}.",
    )
    yield from _warning(
        "No error signal",
        with_latency - with_errors,
        "Label their requests with the status. "
        f"If a label marks failures already, {_ADD_A_FAMILY}.",
    )
    yield from _warning(
        "Only mean latency, which hides a slow tail,", with_latency - with_percentiles, _FIX_BUCKETS
    )


def _in_one_source(survey: SourceSurvey) -> Iterator[Check]:
    measured, logging = survey.services_in(Subject.METRICS), survey.services_in(Subject.LOGS)
    if not (measured and logging):
        return
    no_logs, no_metrics = sorted(measured - logging), sorted(logging - measured)
    if not (no_logs and no_metrics):
        yield from _warning("No logs", no_logs, "Send their logs to Loki, if they write any.")
        yield from _warning("No metrics", no_metrics, f"Scrape them, or {_ADD_A_FAMILY}.")
        return
    alike = (f"{a} and {b}" for a in no_logs for b in no_metrics if a in b or b in a)
    details = [f"Only metrics: {listed(no_logs)}", f"Only logs: {listed(no_metrics)}"]
    if pairs := list(islice(alike, _MAX_SIMILAR_PAIRS)):
        details.append(f"Alike: {'; '.join(pairs)}")
    names = (*no_logs, *no_metrics)
    text = f"{counted(len(names), 'service')} are in only one of the two sources."
    fix = _FIX_TENANTS if _tenants_differ(survey) else _FIX_NAMES
    yield Check(Subject.SERVICES, Status.WARNING, text, fix, tuple(details), names)


def _tenants_differ(survey: SourceSurvey) -> bool:
    """Tell whether metrics and logs use different tenants. One each counts as the same."""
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
    bare_names = {key: place.name for key, place in survey.probes[0].sources.places().items()}
    names = ServiceNames(
        [service.name for service in survey.services], settings.aliases, bare_names
    )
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
