"""Counts a sample's events by the class of their exception."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from opsagent.agents.facts import fact, movement
from opsagent.agents.logs.patterns import FROM_A_SAMPLE
from opsagent.agents.logs.sampling import Sample
from opsagent.analysis.logs.events import LogEvent
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.domain.units import counted

_CLASSES_A_SERVICE = 3


def exception_facts(
    sample: Sample,
    events: list[LogEvent],
    query: str,
    scope: Scope,
    errors_of: Mapping[str, Evidence],
) -> Iterator[Evidence]:
    """A class takes its exact onset, and its excuse, from its service's error lines."""
    timeline = sample.timeline
    by_service: defaultdict[str, defaultdict[str, list[LogEvent]]]
    by_service = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event.exception:
            by_service[event.service][event.exception].append(event)
    for service, by_class in by_service.items():
        for name in sorted(by_class, key=lambda n: -len(by_class[n]))[:_CLASSES_A_SERVICE]:
            lines, estimated = sample.estimate(by_class[name])
            series = timeline.series(service, Signal.EXCEPTIONS, name, lines, query)
            if (total := timeline.lines_in_window(series)) and (shift := timeline.shift(series)):
                errors = errors_of.get(service)
                shift = timeline.dated(shift, [errors.onset] if errors and errors.onset else [])
                excused = bool(shift.span and errors and errors.routine)
                statement = f"{name} was logged {counted(total, 'time')} in the window"
                statement += FROM_A_SAMPLE if estimated else ""
                statement += (
                    f", and {movement(series, shift, scope, excused)}" if shift.span else ""
                )
                yield fact(series, shift, scope, routine=excused).model_copy(
                    update={"statement": statement, "estimated": estimated}
                )
