"""Among very many lines, picks the services that are worth more than one count."""

from opsagent.agents.logs.timeline import Timeline, summed
from opsagent.analysis.counts import Events, stands_out
from opsagent.analysis.thresholds import FULL_BASELINE
from opsagent.domain.logs import LineCounts
from opsagent.domain.signals import Signal

_MANY_LINES = 200_000


def services_with_more_failures(
    everything: LineCounts, failures: LineCounts, timeline: Timeline
) -> list[str] | None:
    """Those whose failing lines rose at all, most first. None where all can be afforded."""
    before = timeline.times < timeline.compared.start
    if sum(summed(everything).values()) <= _MANY_LINES or before.sum() < FULL_BASELINE:
        return None
    rises = {}
    for service, steps in failures.by_service.items():
        series = timeline.series(service, Signal.LOG_ERRORS, "", timeline.binned(steps), "")
        if (events := Events.of(series)) and (rise := stands_out(events, timeline.compared)):
            rises[service] = rise
        elif 2 * sum(steps.values()) > sum(everything.by_service.get(service, {}).values()):
            rises[service] = 0.0  # a word such as errors=0 in most lines would hide a rise
    return sorted(rises, key=lambda service: (-rises[service], service))
