"""The work of `doctor`, `services`, `agents` and `alerts`."""

from collections.abc import Sequence
from difflib import get_close_matches
from zoneinfo import ZoneInfo

from opsagent.analysis.service_names import ServiceNames
from opsagent.app.runtime import OpenSources, Runtime
from opsagent.doctor.checks import listed_agents, run_checkup
from opsagent.doctor.probe import (
    local_probes,
    scope_for,
    server_probes,
    survey_sources,
    with_feed_services,
)
from opsagent.doctor.sources import listing_of
from opsagent.domain.checks import Checkup, ListedAgent, ServiceListing
from opsagent.domain.events import Context
from opsagent.domain.evidence import AlertGroup, FiringAlerts, ListedAlert
from opsagent.domain.scope import Scope
from opsagent.errors import UsageError
from opsagent.sources.alerts import AlertFilter, listed_alert, subjects_of
from opsagent.sources.masked import mask_alert
from opsagent.sources.matchers import read_matcher
from opsagent.timeparse.parse import TimeFlags
from opsagent.util.concurrency import Deadline, run_with_deadline
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, MINUTE, Span

# The demo's fault was last night, so its alerts are listed as they stood this long after it began.
_DEMO_LISTED_AFTER = 10 * MINUTE


def check_setup(runtime: Runtime, opened: OpenSources) -> Checkup:
    """Check the settings, each source, the agents and the model."""
    options, agents = runtime.options, (runtime.plugins, runtime.registry(opened))
    scope, sources = _window(runtime, opened), opened.live or opened.sources
    return run_checkup(
        runtime.settings, runtime.mask, sources, agents, scope, options.namespaces, options.narrowed
    )


def list_services(runtime: Runtime, opened: OpenSources) -> ServiceListing:
    mask, timeout, options = runtime.mask, runtime.settings.timeout, runtime.options
    probes = server_probes(opened.live, mask) if opened.live else local_probes(opened.sources, mask)
    survey = survey_sources(probes, _window(runtime, opened), timeout)
    listing = listing_of(survey, mask, options.namespaces, options.narrowed)
    return with_feed_services(listing, opened.sources, mask, timeout)


def list_agents(runtime: Runtime) -> list[ListedAgent]:
    opened = runtime.open_sources()
    scope = scope_for(TimeFlags(), opened.now, opened.zone)
    return list(listed_agents(runtime.plugins, runtime.registry(opened), scope, runtime.mask))


def _window(runtime: Runtime, opened: OpenSources) -> Scope:
    times, extent = runtime.time_flags, opened.sources.extent
    if opened.replayed:
        recorded = opened.replayed.scope
        extent = recorded.window if times == TimeFlags() else recorded.with_baseline
    return scope_for(times, opened.now, opened.zone, extent)


def firing_alerts(runtime: Runtime, context: Context | None = None) -> FiringAlerts:
    """List the alerts that fire. Raises `SourceError` or `OutOfTimeError` if there is no list."""
    options, (now, zone) = runtime.options, runtime.clock()
    context = context or Context("alerts", Deadline(runtime.settings.timeout), mask=runtime.mask)
    wanted = AlertFilter(options.namespaces, [read_matcher(text) for text in options.labels])
    if options.demo:
        now, alerts = _demo_alerts(runtime, now, zone, wanted, context)
    else:
        alerts = _alertmanager_alerts(runtime, now, wanted, context)
    alerts.sort(key=lambda row: (row.is_muted, -row.alert.started, row.alert.name, row.id))
    return FiringAlerts(alerts, now, zone, options.demo, bool(options.narrowed or options.services))


def alerts_on_services(runtime: Runtime, alerts: Sequence[ListedAlert]) -> list[ListedAlert]:
    """Return the alerts on the services that --service names, or all if it is not given."""
    if not (wanted := runtime.options.services):
        return list(alerts)
    subjects = {row.id: subjects_of(row.alert.labels, runtime.service_labels) for row in alerts}
    names = ServiceNames(set().union(*subjects.values()), runtime.settings.aliases)
    services = {service for name in wanted for service in names.resolve(runtime.mask(name))}
    return [row for row in alerts if not services.isdisjoint(subjects[row.id])]


def pick_alerts(runtime: Runtime, alerts: Sequence[ListedAlert], name_or_id: str) -> AlertGroup:
    """Pick the alert with this id, or all with this name. Muted ones count only if all are."""
    wanted = one_line(runtime.mask(name_or_id), 100)
    matching = [row for row in alerts if wanted.casefold() in (row.id, row.alert.name.casefold())]
    if not matching:
        nearest = ", ".join(get_close_matches(wanted, sorted({row.alert.name for row in alerts})))
        raise UsageError(
            f"No alert with the name or id {wanted!r} fires.",
            f"The nearest: {nearest}." if nearest else "`opsagent alerts` lists those that do.",
        )
    matching = alerts_on_services(runtime, matching) or matching
    unmuted = [row for row in matching if not row.is_muted]
    return AlertGroup(key=wanted, alerts=tuple(row.alert for row in unmuted or matching))


def _alertmanager_alerts(
    runtime: Runtime, now: float, wanted: AlertFilter, context: Context
) -> list[ListedAlert]:
    if not (server := runtime.alertmanager()):
        name = runtime.context_name
        raise UsageError(
            "No Alertmanager is configured.",
            f"Put url under [contexts.{name}.alertmanager] in {runtime.settings.file}."
            if name
            else "Give --alertmanager URL, set OPSAGENT_ALERTMANAGER_URL, or try --demo.",
        )
    return run_with_deadline(
        context.deadline, lambda: server.alerts(now, context, wanted, runtime.service_labels)
    )


def _demo_alerts(
    runtime: Runtime, now: float, zone: ZoneInfo, wanted: AlertFilter, context: Context
) -> tuple[float, list[ListedAlert]]:
    """Return the time at which the demo's alerts are listed, and those that fired then."""
    from opsagent.demo.shop import world_of_last_night

    at = world_of_last_night(now, zone).fault_start + _DEMO_LISTED_AFTER
    source, night = runtime.open_sources().sources.alerts, Span(at - HOUR, min(at + HOUR, now))
    assert source
    return at, [
        listed_alert(
            mask_alert(alert.model_copy(update={"query": None}), runtime.mask), alert.labels, ()
        )
        for alert in source.fired(night, night, context)
        if alert.started <= at < (alert.ended or now) and wanted.admits(alert.labels)
    ]
