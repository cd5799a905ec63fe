"""Counts by service, in as many parts as Loki's series limit demands."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from opsagent.errors import QueryRefusedError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.loki.api import Counted, LokiApi
from opsagent.sources.loki.shards import shards
from opsagent.sources.loki.streams import Streams, Values
from opsagent.sources.quoting import quoted
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

_TOO_MANY_SERIES = re.compile(r"maximum (?:number )?of series \((\d+)\)")
_MAX_SHARDS = 64
Query = Callable[[Sequence[str]], str]  # of the stream matchers


def count_in_shards(
    api: LokiApi, streams: Streams, groups: frozenset[Values], query: Query, span: Span, step: int
) -> list[Counted]:
    matchers, limit = streams.selecting(groups), api.limits.series
    selectors = [matchers]
    if len(groups) > limit:
        patterns = shards(Counter(group[0] for group in groups), limit)
        selectors = [[*matchers, f"{streams.by[0]}=~{quoted(pattern)}"] for pattern in patterns]
    try:
        answers = side_by_side(
            lambda one: api.counts(query(one), span, step), selectors, PARALLEL_QUERIES
        )
    except QueryRefusedError as error:
        if not (said := _TOO_MANY_SERIES.search(error.said)):
            raise
        if len(groups) <= min(limit, int(said[1])) and groups != streams.groups:
            # Too many to list, so the selector matched others as well.
            return count_in_shards(api, streams, streams.groups, query, span, step)
        lower = int(said[1]) if int(said[1]) < limit else min(limit, len(groups)) // 2
        if not lower or len(groups) / lower > _MAX_SHARDS:
            raise
        api.limits.series = min(api.limits.series, lower)
        return count_in_shards(api, streams, groups, query, span, step)
    return [row for answer in answers for row in answer]
