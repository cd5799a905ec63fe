"""Among very many lines, picks the services that are worth more than one count."""

import numpy as np

from opsagent.agents.logs.timeline import Timeline, summed
from opsagent.analysis.change import FULL_BASELINE
from opsagent.domain.logs import LineCounts

_MANY_LINES = 200_000
_STEPS = 5
# Lines a step. Errors are part of the trouble, and a smaller rise in them would count for nothing.
_LEAST_RISE = 1.5


def stirring(everything: LineCounts, trouble: LineCounts, timeline: Timeline) -> list[str] | None:
    """Those whose warnings and errors rose at all, most first. None where all can be afforded."""
    before = timeline.times < timeline.compared.start
    if sum(summed(everything).values()) <= _MANY_LINES or before.sum() < FULL_BASELINE:
        return None
    rises = {}
    for service, steps in trouble.by_service.items():
        lines = timeline.binned(steps)
        highest = np.convolve(lines[~before], np.ones(_STEPS)).max() / _STEPS
        usual = lines[before].mean()
        if highest - usual >= _LEAST_RISE:
            rises[service] = (highest - usual) / np.sqrt(usual + 1)
    return sorted(rises, key=lambda service: (-rises[service], service))
