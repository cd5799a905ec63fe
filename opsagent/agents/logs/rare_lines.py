"""Finds lines just before the onset that are not logged otherwise, such as a flag or a reload."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opsagent.analysis.logs.events import LogEvent, read_events
from opsagent.analysis.logs.templates import Template, constant_fragments, mine_templates
from opsagent.domain.events import Context
from opsagent.domain.evidence import Evidence, LogPattern
from opsagent.domain.logs import LineFilter, LineRequest, LogLine
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal, Subtype
from opsagent.sources.protocols import LogSource
from opsagent.util.text import excerpt
from opsagent.util.units import HOUR, MINUTE, Span, Unit

# The search goes back this far from the onset, and in a second slice, less far.
_EARLIEST, _NEAR, _LATEST = 10 * MINUTE, 2 * MINUTE, 30
_UNWORDED_SECONDS = 5 * MINUTE  # a line that names no change must be this close
_HISTORY_SECONDS, _MIN_HISTORY_SECONDS = 6 * HOUR, 20 * MINUTE
_OCCASION_SECONDS = MINUTE  # the replicas of a service log one event within this time
_MAX_ROUNDS, _LINES_PER_READ, _MAX_EXCLUDED = 4, 150, 60
_COMMON_LINES = 4
_MAX_CHECKED, _MAX_FOUND = 4, 2
_SIMILAR_WORDS = 0.6
_MAX_QUOTE_LENGTH, _MAX_EXAMPLE_LENGTH = 160, 500

# What is done on purpose, and is not a part of every start-up.
_DELIBERATE = re.compile(r"(?i)\bflags?\b|toggle|migrat|fail(?:ed|ing)?.?over|rotat|开关|迁移|切换")
_CHANGE = re.compile(
    rf"{_DELIBERATE.pattern}|load(?:ed|ing)|reload|config|setting|\b(?:en|dis|de)(?:abl|activat)"
    r"|\bactivat|switch|\bset to|chang|updat|appl(?:ied|ying)|upgrad|deploy|roll(?:ed|ing|out)"
    r"|promot|elect|rebalanc|drain|flush|purg|revok|\(was |paus|maintenance|配置|加载|更新"
)


@dataclass(frozen=True)
class RareLines:
    source: LogSource
    services: tuple[str, ...]  # the likeliest first
    onset: float
    scope: Scope
    context: Context

    def facts(self, known: Sequence[Evidence] = (), *, restarted: bool = False) -> list[Evidence]:
        """Return the likeliest triggers, apart from the lines that `known` facts are about.

        After a release or a restart, only a line that no start-up would log counts.
        """
        lines, uncommon = self._lines_near_onset()
        cited = {fact.pattern.template for fact in known if fact.pattern}
        single = [t for t in _templates(lines) if _occasions(t.events) == 1 and t.text not in cited]
        if not single:
            return []
        halves = [Span(self.onset - HOUR * x, self.onset - _EARLIEST) for x in (1, 0.5)]
        earlier = self._read([LineRequest(span, uncommon, _LINES_PER_READ) for span in halves])
        others = _templates([*lines, *(line for batch in earlier for line in batch)])
        rare = [t for t in single if constant_fragments(t) and not _recurs(t, others)]
        worded = [t for t in rare if (_DELIBERATE if restarted else _CHANGE).search(t.text)]
        # Among many lines that are seen once, one that names no change is not worth quoting.
        if len(rare) <= _MAX_FOUND and not restarted:
            worded += [t for t in rare if t not in worded and self._is_just_before(t.events[0])]
        worded.sort(key=self._order)
        return self._confirmed(worded[:_MAX_CHECKED])[:_MAX_FOUND]

    def _lines_near_onset(self) -> tuple[list[LogLine], LineFilter]:
        """Read the lines before the onset. While there are too many, exclude the common ones."""
        end = min(self.onset + _LATEST, self.scope.end)
        edges = (self.onset - _EARLIEST, self.onset - _NEAR, end)
        spans, wanted = [Span(*edges[:2]), Span(*edges[1:])], LineFilter(services=self.services)
        lines: dict[LogLine, None] = {}
        for _ in range(_MAX_ROUNDS):
            batches = self._read([LineRequest(span, wanted, _LINES_PER_READ) for span in spans])
            read = [line for batch in batches for line in batch]
            lines |= dict.fromkeys(read)
            common = (t for t in _templates(read) if len(t.events) >= _COMMON_LINES)
            texts = [max(each, key=len) for each in map(constant_fragments, common) if each]
            excludes = tuple(dict.fromkeys([*wanted.excludes, *texts]))[:_MAX_EXCLUDED]
            spans = [s for s, b in zip(spans, batches, strict=True) if len(b) == _LINES_PER_READ]
            if excludes == wanted.excludes:
                break
            wanted = replace(wanted, excludes=excludes)
            if not spans:
                break
        return list(lines), wanted

    def _is_just_before(self, event: LogEvent) -> bool:
        # An error at the onset itself is a part of the trouble.
        latest = -MINUTE if event.is_trouble else 0
        return -_UNWORDED_SECONDS <= event.time - self.onset <= latest

    def _order(self, template: Template) -> tuple[bool, bool, bool, float]:
        event, text = template.events[0], template.text
        is_elsewhere = event.service != self.services[0]
        unworded = not _CHANGE.search(text), not _DELIBERATE.search(text)
        return *unworded, is_elsewhere, abs(self.onset - event.time)

    def _confirmed(self, templates: list[Template]) -> list[Evidence]:
        """Have the source search the hours before and the time after for each of these lines."""
        history = Span(self.onset - _HISTORY_SECONDS, self.onset - _EARLIEST)
        requests = []
        for template in templates:
            first, wanted = template.events[0], _filter_of(template)
            before = Span(history.start, first.time - _OCCASION_SECONDS)
            after = Span(min(first.time + _OCCASION_SECONDS, self.scope.end - 1), self.scope.end)
            requests += [
                LineRequest(before, wanted, 1),
                LineRequest(after, wanted, _LINES_PER_READ),
            ]
            requests.append(LineRequest(history, replace(wanted, contains=()), 1))
        batches, facts = iter(self._read(requests)), []
        for template in templates:
            before_it, after_it, oldest = next(batches), next(batches), next(batches)
            is_known = oldest and oldest[0].time <= self.onset - _MIN_HISTORY_SECONDS
            # One later line may be the change being undone.
            if is_known and not before_it and _occasions(after_it) <= 1:
                facts.append(self._fact(template, oldest[0].time))
        return facts

    def _fact(self, template: Template, known_since: float) -> Evidence:
        event = template.events[0]
        message = excerpt(event.message, _MAX_QUOTE_LENGTH)
        when, since = self.scope.clock(event.time), self.scope.clock(known_since)
        return Evidence(
            service=event.service,
            signal=Signal.OTHER,
            subtype=Subtype.RARE_LINE,
            measure="rare line",
            statement=f'"{message}" was logged at {when}, and not before (checked from {since})',
            before=0,
            during=len(template.events),
            unit=Unit.COUNT,
            abnormal=True,
            onset=event.time,
            query=self.source.count_query(_filter_of(template), MINUTE),
            pattern=LogPattern(
                template=template.text,
                level=template.level.name.lower(),
                example=excerpt(event.line, _MAX_EXAMPLE_LENGTH),
                message=message,
                new=True,
                first_seen=event.time,
                peak_per_minute=len(template.events),
            ),
        )

    def _read(self, requests: list[LineRequest]) -> list[list[LogLine]]:
        return self.source.read(requests, self.context) if requests else []


def _templates(lines: Sequence[LogLine]) -> list[Template]:
    return mine_templates(read_events(dict.fromkeys(lines)))


def _filter_of(template: Template) -> LineFilter:
    service = template.events[0].service
    return LineFilter(services=(service,), contains=constant_fragments(template))


def _occasions(events: Sequence[LogEvent | LogLine]) -> int:
    count, began = 0, -float("inf")
    for event in events:
        if event.time - began > _OCCASION_SECONDS:
            count, began = count + 1, event.time
    return count


def _recurs(template: Template, others: Sequence[Template]) -> bool:
    """Return whether lines of this statement, with other values, were logged at other times."""
    event, words = template.events[0], set(template.text.split())
    alike = [
        other_event
        for other in others
        if other.events[0].service == event.service
        for theirs in [set(other.text.split())]
        if event in other.events or len(words & theirs) >= _SIMILAR_WORDS * len(words | theirs)
        for other_event in other.events
    ]
    if _DELIBERATE.search(template.text):  # one flag that is set again and again counts once
        alike = list({each.message: each for each in alike}.values())
    # One other flag that was switched earlier does not make switching flags routine.
    return _occasions(sorted(alike, key=lambda each: each.time)) > 2
