"""`opsagent services`, from opened sources."""

from opsagent.doctor.probe import (
    local_probes,
    scope_for,
    server_probes,
    take_survey,
    with_fed_services,
)
from opsagent.doctor.sources import listing_of
from opsagent.domain.checks import Listing
from opsagent.runs.desk import OpenSources, Runtime
from opsagent.timeparse.parse import TimeFlags


def list_services(desk: Runtime, opened: OpenSources, times: TimeFlags) -> Listing:
    mask, timeout, extent = desk.mask, desk.settings.timeout, opened.sources.extent
    if opened.replayed:
        held = opened.replayed.scope
        extent = held.window if times == TimeFlags() else held.with_baseline
    probes = server_probes(opened.live, mask) if opened.live else local_probes(opened.sources, mask)
    survey = take_survey(probes, scope_for(times, opened.now, opened.zone, extent), timeout)
    listing = listing_of(survey, mask, desk.choices.namespaces, desk.choices.narrowed)
    return with_fed_services(listing, opened.sources, mask, timeout)
