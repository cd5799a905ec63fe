"""Counts a sample's events by the class of their exception."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opsagent.agents.facts import shift_fact
from opsagent.agents.logs.patterns import FROM_A_SAMPLE
from opsagent.agents.logs.sampling import Sample
from opsagent.analysis.logs.events import LogEvent
from opsagent.analysis.thresholds import EXCEPTION_WEIGHT
from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.util.units import Span, counted

_CLASSES_A_SERVICE = 3


def exception_facts(
    sample: Sample,
    events: list[LogEvent],
    query: str,
    scope: Scope,
    errors_of: Mapping[str, Sequence[Evidence]],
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
            if estimated and len(by_class) > 1 and len(by_class[name]) <= len(sample.batches):
                continue  # each slice may end between an exception and its cause
            series = timeline.series(service, Signal.EXCEPTIONS, name, lines, query)
            shifts = timeline.shifts(series, EXCEPTION_WEIGHT)
            if not (shifts and (total := timeline.lines_in_window(series))):
                continue
            errors = errors_of.get(service, ())
            onsets = [one.onset for one in errors if one.onset]
            shift = timeline.dated(shifts[0], onsets)
            if (
                estimated
                and shift.span
                and (earlier := [t for t in onsets if t < shift.span.start])
            ):
                shift = replace(shift, span=Span(max(earlier), shift.span.end))  # it missed them
            text = f"{name} was logged {counted(total, 'time')} in the window"
            text += FROM_A_SAMPLE if estimated else ""
            text += f", from {scope.clock(shift.span.start)}" if shift.span else ""
            update: dict[str, object] = {"statement": text, "estimated": estimated}
            if shift.span and errors and all(one.routine for one in errors):
                update |= {"abnormal": False, "routine": True, "excuse": errors[0].excuse}
            yield shift_fact(series, shift, scope).model_copy(update=update)
