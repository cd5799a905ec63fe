"""Samples lines across the baseline and the window, and scales what it finds back up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from opsagent.agents.logs.timeline import Timeline, summed
from opsagent.analysis.logs.events import LogEvent
from opsagent.domain.logs import LineCounts, LineFilter, LineRequest, LogLine
from opsagent.domain.signals import Floats
from opsagent.util.units import Span

# Well under Loki's default limit of 5,000 lines a request, which servers may lower.
_LINES = 1000
# Of the baseline and of the window. Each slice opens every stream, so a costly sample gets few.
_SLICES, _FEW_SLICES = (3, 9), (1, 2)


@dataclass
class Sample:
    """A source gives the earliest lines of a span, so a busy span is asked for in slices."""

    filter: LineFilter
    counts: LineCounts
    timeline: Timeline
    batches: list[list[LogLine]] = field(default_factory=list)
    complete: bool = False  # it holds every line that its filter passes
    costly: bool = False

    @cached_property
    def requests(self) -> list[LineRequest]:
        services = self.filter.services or self.counts.by_service
        own = LineCounts({name: self.counts.by_service.get(name, {}) for name in services})
        lines, times = self.timeline.binned(summed(own)), self.timeline.times
        if lines.sum() < _LINES:
            return [LineRequest(self.timeline.span, self.filter, _LINES)] if lines.any() else []
        busy = times[lines > 0]
        opens = self.timeline.compared.start
        pieces = _FEW_SLICES if self.costly else _SLICES
        cuts = [
            float(piece[0])
            for part, slices in zip((busy[busy < opens], busy[busy >= opens]), pieces, strict=True)
            for piece in np.array_split(part, slices)
            if len(piece)
        ]
        edges = [self.timeline.span.start, *cuts[1:], self.timeline.span.end]
        return [
            LineRequest(Span(*ends), self.filter, _LINES // len(cuts)) for ends in pairwise(edges)
        ]

    @property
    def sliced(self) -> bool:
        return len(self.requests) > 1

    @property
    def lines(self) -> list[LogLine]:
        return [line for batch in self.batches for line in batch]

    def estimate(self, events: Sequence[LogEvent]) -> tuple[Floats, bool]:
        """How many such events each step had, all of one service; and whether that is a guess."""
        service, times = events[0].service, self.timeline.times
        lines = self.timeline.binned(Counter(event.time for event in events))
        counted = self.timeline.binned(self.counts.by_service.get(service, {}))
        guessed = False
        for request, seen in zip(self.requests, self._seen, strict=True):
            if seen.total() >= request.limit:
                inside = (times >= request.span.start) & (times < request.span.end)
                lines[inside] = counted[inside] * lines[inside].sum() / max(1, seen[service])
                guessed = guessed or bool(counted[inside].any())
        return lines, guessed

    @cached_property
    def _seen(self) -> list[Counter[str]]:
        return [Counter(line.service for line in batch) for batch in self.batches]
