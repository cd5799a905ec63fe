"""Reads what explains a pattern: the rest of its stack trace or report, and a reload before it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from opsagent.agents.logs.patterns import PatternCandidate, exact_candidates
from opsagent.agents.logs.sampling import Sample
from opsagent.analysis.logs import mysql
from opsagent.analysis.logs.events import read_events
from opsagent.analysis.logs.templates import mine_templates
from opsagent.analysis.thresholds import ASKED_WITHIN_SECONDS, BLUR_SECONDS
from opsagent.domain.events import Context
from opsagent.domain.evidence import Change, ChangeKind, Evidence
from opsagent.domain.logs import LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.products import Product, product_named, product_that_logged
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.sources.protocols import LogSource
from opsagent.util.units import MINUTE, Span, Unit

# These limits bound the number of queries, however many services there are.
_MAX_WHOLE_EVENTS, _MAX_RELOADING_SERVICES = 3, 2
_MAX_EVENT_LINES, _EVENT_SECONDS = 400, 1.0
_LINES_TO_RECOGNISE = 5
_MAX_MONITORED_SERVERS, _MAX_COMPARED_WAITS, _MAX_REPORT_LINES = 3, 100, 4000


def products_of(services: Sequence[str], lines: Sequence[LogLine]) -> dict[str, Product]:
    """Return the datastores and proxies among the services, by their names or else their lines."""
    texts: dict[str, list[str]] = {service: [] for service in services}
    for line in lines:
        if len(kept := texts.get(line.service, [])) < _LINES_TO_RECOGNISE:
            kept.append(line.text)
    products = {
        service: product_named(service) or next(filter(None, map(product_that_logged, own)), None)
        for service, own in texts.items()
    }
    return {service: product for service, product in products.items() if product}


def with_whole_examples(
    source: LogSource, patterns: list[PatternCandidate], context: Context
) -> list[PatternCandidate]:
    """Read the main examples again with all their lines. A sample of failures lacks the frames."""
    cut = [
        pattern
        for pattern in patterns
        if pattern.sample.filter.kind is not LineKind.ALL
        if (event := pattern.example) and not (event.frame or event.detail)
        if event.exception or (pattern.names_cause and product_that_logged(event.line))
    ][:_MAX_WHOLE_EVENTS]
    requests = [
        LineRequest(
            Span(pattern.example.time - 0.001, pattern.example.time + _EVENT_SECONDS),
            LineFilter(services=(pattern.series.service,)),
            _MAX_EVENT_LINES,
        )
        for pattern in cut
    ]
    whole = {}
    for pattern, lines in zip(cut, source.read(requests, context) if cut else (), strict=True):
        part = pattern.example
        same = (
            e for e in read_events(lines) if (e.line, e.exception) == (part.line, part.exception)
        )
        whole[id(pattern)] = next(same, None)
    return [replace(pattern, whole_example=whole.get(id(pattern))) for pattern in patterns]


def with_lock_waits(
    source: LogSource, patterns: list[PatternCandidate], samples: Sequence[Sample], context: Context
) -> list[PatternCandidate]:
    """Read one whole report of InnoDB's monitor for each server whose lock waits rose.

    If each line is a record of its own, a sample holds only the first lines of a few reports. The
    waits come later, and their blocker shows only in the whole list of transactions.
    """
    monitored = {
        line.service: sample
        for sample in samples
        if sample.filter.kind is LineKind.ALL and not sample.complete
        for line in sample.lines
        if mysql.is_line_of_report(line.text)
    }
    for service, sample in list(monitored.items())[:_MAX_MONITORED_SERVERS]:
        for found in _lock_waits(source, service, sample, context):
            patterns = [found, *(known for known in patterns if not _same_waits(known, found))]
    return patterns


def _lock_waits(
    source: LogSource, service: str, sample: Sample, context: Context
) -> list[PatternCandidate]:
    timeline, everything = sample.timeline, LineFilter(services=(service,))
    waiting = replace(everything, contains=(mysql.LOCK_WAIT,))
    [counts] = source.count(timeline.span, timeline.step, [waiting], context)
    lines = timeline.binned(counts.by_service.get(service, {}))
    query = source.count_query(waiting, timeline.step)
    series = timeline.series(service, Signal.LOG_PATTERN, "log pattern", lines, query)
    rise = max(timeline.shifts(series), key=lambda shift: shift.strength, default=None)
    if not (rise and rise.span):
        return []
    episode = Span(rise.span.start, min(rise.span.end + timeline.step, timeline.span.end))
    [waits] = source.read([LineRequest(episode, waiting, _MAX_COMPARED_WAITS)], context)
    # The longer the wait, the fewer transactions are old enough to be its blocker.
    if not (longest := max(waits, key=lambda line: mysql.seconds_waited(line.text), default=None)):
        return []
    around = Span(longest.time - mysql.MAX_RECORD_SECONDS, longest.time + mysql.MAX_RECORD_SECONDS)
    [report] = source.read([LineRequest(around, everything, _MAX_REPORT_LINES)], context)
    events = read_events(line for line in report if line.stream == longest.stream)
    return [
        candidate
        for template in list(mine_templates([e for e in events if mysql.LOCK_WAIT in e.line]))[:1]
        for candidate in exact_candidates(template, sample, series, waiting)
        if candidate.shift.span and candidate.shift.span.overlaps(episode)
    ]


def _same_waits(known: PatternCandidate, found: PatternCandidate) -> bool:
    same = known.series.service == found.series.service and mysql.LOCK_WAIT in known.example.line
    first, second = known.shift.span, found.shift.span
    return same and bool(first and second and first.overlaps(second))


def reload_facts(
    source: LogSource,
    facts: Sequence[Evidence],
    products: Mapping[str, Product],
    scope: Scope,
    context: Context,
) -> Iterator[Evidence]:
    """Yield a change for each proxy or datastore that logged a reload as its errors began."""
    onsets = {
        fact.service: fact.onset
        for fact in sorted(facts, key=lambda fact: fact.strength)
        if fact.abnormal and fact.onset and fact.pattern
        if fact.service in products and products[fact.service].reloaded
    }
    requests = [
        LineRequest(
            Span(onset - ASKED_WITHIN_SECONDS, onset + BLUR_SECONDS / 3),
            LineFilter(services=(service,), contains=(products[service].reloaded,)),
            _LINES_TO_RECOGNISE,
        )
        for service, onset in list(onsets.items())[-_MAX_RELOADING_SERVICES:]
    ]
    for request, lines in zip(
        requests, source.read(requests, context) if onsets else (), strict=True
    ):
        for line in lines[-1:]:
            [text], when = request.filter.contains, scope.clock(line.time)
            yield Evidence(
                service=line.service,
                signal=Signal.CHANGE,
                measure="reload",
                statement=f'a reload of its configuration at {when}: it logged "{text}"',
                before=None,
                during=None,
                unit=Unit.UNKNOWN,
                abnormal=False,
                onset=line.time,
                query=source.count_query(request.filter, MINUTE),
                change=Change(kind=ChangeKind.CONFIGURATION),
            )
