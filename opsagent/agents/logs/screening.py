"""Among very many lines, picks the services that are worth more than one count."""

from collections import Counter
from dataclasses import replace

from opsagent.agents.extras import attempt
from opsagent.agents.logs.timeline import Timeline, summed
from opsagent.analysis.counts import Events, stands_out
from opsagent.analysis.thresholds import FULL_BASELINE
from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest
from opsagent.domain.signals import Signal
from opsagent.sources.protocols import LogSource

_MANY_LINES = 200_000
_CRASH_TEXTS = ("panic: ", "fatal error: ", "OutOfMemory", "Traceback (most")
_MAX_CRASH_LINES = 200
_SHARE_OF_TIME_LEFT = 0.3  # the samples come after it, and matter more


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


def services_that_crash(source: LogSource, timeline: Timeline, context: Context) -> list[str]:
    """Four panics move no count of a noisy service, and a sample of a fleet would miss them."""
    requests = [
        LineRequest(timeline.compared, LineFilter(contains=(text,)), _MAX_CRASH_LINES)
        for text in _CRASH_TEXTS
    ]
    with replace(context, optional=True).sooner(_SHARE_OF_TIME_LEFT) as hurried:
        found = attempt("look for panics", lambda own: source.read(requests, own), hurried) or []
    counts = (Counter(line.service for line in lines).most_common() for lines in found)
    return list(dict.fromkeys(service for own in counts for service, _ in own))
