"""The log protocol for lines that no server holds."""

import json
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence

from opsagent.domain.events import Context
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.util.units import Span

Tally = defaultdict[str, Counter[int]]  # lines by service and step


class LocalLogs(ABC):
    """What all logs that no server holds have in common."""

    name: str

    def fit_budget(self, span: Span, wanted: Sequence[str], context: Context) -> list[str]:
        return []  # reading here burdens no server

    def count(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[LineCounts]:
        query = "; ".join(self.count_query(line_filter, step) for line_filter in filters)
        with context.querying(self.name, query) as size:
            tallies = self._tallies(span, step, filters, context)
            size["series"] = sum(map(len, tallies))
        return [LineCounts(dict(tally)) for tally in tallies]

    def read(self, requests: Sequence[LineRequest], context: Context) -> list[list[LogLine]]:
        if not requests:
            return []
        whole = Span(min(r.span.start for r in requests), max(r.span.end for r in requests))
        query = "; ".join(dict.fromkeys(f"read {_described(r.filter)}" for r in requests))
        with context.querying(self.name, query) as size:
            batches = self._earliest(whole, requests, context)
            size["lines"] = sum(map(len, batches))
        return batches

    def count_query(self, line_filter: LineFilter, step: int) -> str:
        return f"{self.name}: count {_described(line_filter)} per {step}s"

    @abstractmethod
    def _tallies(
        self, span: Span, step: int, filters: Sequence[LineFilter], context: Context
    ) -> list[Tally]: ...

    @abstractmethod
    def _earliest(
        self, whole: Span, requests: Sequence[LineRequest], context: Context
    ) -> list[list[LogLine]]: ...


def _described(line_filter: LineFilter) -> str:
    kind = "" if line_filter.kind is LineKind.ALL else f"{line_filter.kind} "
    terms = [("service", name) for name in line_filter.services]
    terms += [("contains", text) for text in line_filter.contains]
    where = "".join(f" {key}={json.dumps(text, ensure_ascii=False)}" for key, text in terms)
    return f"{kind}lines{where}"
