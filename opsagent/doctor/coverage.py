"""What an investigation would be unable to see, though every source works."""

from collections.abc import Collection, Iterator
from itertools import islice

from opsagent.analysis.service_names import ServiceNames
from opsagent.doctor.sources import ADD_A_FAMILY
from opsagent.doctor.survey import SourceSurvey
from opsagent.domain.checks import Check, Status, Subject
from opsagent.domain.signals import Signal
from opsagent.settings.schema import Settings
from opsagent.util.units import counted, listed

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
