"""The work of `doctor`, `services` and `alerts`."""

from collections.abc import Sequence
from difflib import get_close_matches
from zoneinfo import ZoneInfo

from opsagent.analysis.service_names import ServiceNames
from opsagent.app.runtime import OpenSources, Runtime, alertmanager
from opsagent.doctor.checks import examine, unusable_settings
from opsagent.doctor.probe import (
    local_probes,
    scope_for,
    server_probes,
    take_survey,
    with_fed_services,
)
from opsagent.doctor.sources import listing_of
from opsagent.domain.checks import Checkup, Listing
from opsagent.domain.events import Context
from opsagent.domain.evidence import AlertGroup, Firing, ListedAlert
from opsagent.errors import UsageError
from opsagent.sources.alerts import AlertFilter, listed_alert, subjects_of
from opsagent.sources.masked import masked_alert
from opsagent.sources.matchers import read_matcher
from opsagent.timeparse.parse import TimeFlags, read_now
from opsagent.util.concurrency import Deadline, within
from opsagent.util.text import one_line
from opsagent.util.units import HOUR, MINUTE, Span

# The demo's trouble was last night, so that is when its alerts are listed.
_DEMO_LISTED_AFTER = 10 * MINUTE


def check_up(desk: Runtime, times: TimeFlags, zone: ZoneInfo) -> Checkup:
    chosen = desk.choices
    scope = scope_for(times, read_now(chosen.now, zone), zone)
    try:
        opened = desk.open()
    except UsageError as error:  # a catalogue or a certificate is read only now
        return unusable_settings(error, desk.mask)
    assert opened.live
    agents = desk.roster, desk.registry(opened)
    return examine(
        desk.settings, desk.mask, opened.live, agents, scope, chosen.namespaces, chosen.narrowed
    )


def list_services(desk: Runtime, opened: OpenSources, times: TimeFlags) -> Listing:
    mask, timeout, extent = desk.mask, desk.settings.timeout, opened.sources.extent
    if opened.replayed:
        held = opened.replayed.scope
        extent = held.window if times == TimeFlags() else held.with_baseline
    probes = server_probes(opened.live, mask) if opened.live else local_probes(opened.sources, mask)
    survey = take_survey(probes, scope_for(times, opened.now, opened.zone, extent), timeout)
    listing = listing_of(survey, mask, desk.choices.namespaces, desk.choices.narrowed)
    return with_fed_services(listing, opened.sources, mask, timeout)


def firing(desk: Runtime, context: Context | None = None) -> Firing:
    """Raises `SourceError` or `OutOfTimeError` where Alertmanager gives no list."""
    chosen, (now, zone) = desk.choices, desk.clock(None)
    context = context or Context("alerts", Deadline(desk.settings.timeout), mask=desk.mask)
    narrowing = AlertFilter(chosen.namespaces, [read_matcher(text) for text in chosen.labels])
    if chosen.demo:
        now, found = _of_demo(desk, now, zone, narrowing, context)
    else:
        found = _of_alertmanager(desk, now, narrowing, context)
    found.sort(key=lambda one: (one.is_muted, -one.alert.started, one.alert.name, one.id))
    return Firing(found, now, zone, chosen.demo, bool(chosen.narrowed or chosen.services))


def about_services(desk: Runtime, alerts: Sequence[ListedAlert]) -> list[ListedAlert]:
    """Those that --service names, if it is given."""
    if not (wanted := desk.choices.services):
        return list(alerts)
    named = {one.id: subjects_of(one.alert.labels, desk.service_labels) for one in alerts}
    names = ServiceNames({name for own in named.values() for name in own}, desk.settings.aliases)
    meant = {found for name in wanted for found in names.resolve(desk.mask(name))}
    return [one for one in alerts if not meant.isdisjoint(named[one.id])]


def picked(desk: Runtime, alerts: Sequence[ListedAlert], asked: str) -> AlertGroup:
    """One by its id, or all of one name; of these the muted ones only if there is no other."""
    wanted = one_line(desk.mask(asked), 100)
    found = [one for one in alerts if wanted.casefold() in (one.id, one.alert.name.casefold())]
    if not found:
        near = get_close_matches(wanted, sorted({one.alert.name for one in alerts}))
        raise UsageError(
            f"No alert with the name or id {wanted!r} fires.",
            f"The nearest: {', '.join(near)}."
            if near
            else "`opsagent alerts` lists those that do.",
        )
    found = about_services(desk, found) or found
    heard = [one for one in found if not one.is_muted] or found
    return AlertGroup(key=wanted, alerts=tuple(one.alert for one in heard))


def _of_alertmanager(
    desk: Runtime, now: float, narrowing: AlertFilter, asking: Context
) -> list[ListedAlert]:
    if not (server := alertmanager(desk.settings, desk.mask)):
        context = desk.settings.context
        raise UsageError(
            "No Alertmanager is configured.",
            f"Put url under [contexts.{context}.alertmanager] in {desk.settings.file}."
            if context
            else "Give --alertmanager URL, set OPSAGENT_ALERTMANAGER_URL, or try --demo.",
        )
    return within(
        asking.deadline, lambda: server.alerts(now, asking, narrowing, desk.service_labels)
    )


def _of_demo(
    desk: Runtime, now: float, zone: ZoneInfo, narrowing: AlertFilter, context: Context
) -> tuple[float, list[ListedAlert]]:
    from opsagent.demo.shop import world_of_last_night

    at = world_of_last_night(now, zone).fault_start + _DEMO_LISTED_AFTER
    source, night = desk.open().sources.alerts, Span(at - HOUR, min(at + HOUR, now))
    assert source
    return at, [
        listed_alert(
            masked_alert(one.model_copy(update={"query": None}), desk.mask), one.labels, ()
        )
        for one in source.fired(night, night, context)
        if one.started <= at < (one.ended or now) and narrowing.admits(one.labels)
    ]
