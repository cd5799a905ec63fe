"""The simplest possible log source, as a reference to compare other sources with."""

from collections import Counter, defaultdict

from opsagent.analysis.logs.levels import matches_filter
from opsagent.sources.in_memory import LocalLogs


class ScannedLogs(LocalLogs):
    def __init__(self, name, lines):
        self.name, self._lines = name, sorted(lines, key=lambda line: line.time)

    def services(self, span, context):
        return {line.service for line in self._lines}

    def _passing(self, span, line_filter):
        inside = (line for line in self._lines if span.start <= line.time < span.end)
        return [line for line in inside if matches_filter(line, line_filter)]

    def _tallies(self, span, step, filters, context):
        tallies = [defaultdict(Counter) for _ in filters]
        for line_filter, tally in zip(filters, tallies, strict=True):
            for line in self._passing(span, line_filter):
                tally[line.service][int(line.time // step) * step] += 1
        return tallies

    def _earliest(self, whole, requests, context):
        return [self._passing(one.span, one.filter)[: one.limit] for one in requests]
