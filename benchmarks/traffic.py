"""Counts the log lines, and the points per series, in recorded answers."""

import gzip
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from relay import RelayedExchange


class RangeQuery(NamedTuple):
    server: str
    query: str
    start: float
    end: float
    step: str
    # The times of the answer's longest series.
    times: frozenset[float]


class Traffic(NamedTuple):
    queries: int
    lines: int
    ranges: list[RangeQuery]


def summarise(exchanges: Sequence[RelayedExchange]) -> Traffic:
    lines, ranges = 0, []
    for exchange, data in _results(exchanges):
        rows = [row.get("values", ()) for row in data["result"]]
        if data["resultType"] == "streams":
            lines += sum(map(len, rows))
        elif "/query_range" in exchange.request.target:
            ranges.append(_range_query(exchange, max(rows, key=len)))
    return Traffic(len(exchanges), lines, ranges)


def max_points(ranges: Iterable[RangeQuery]) -> int:
    """Return the most points in one series. A query that is split by time counts as one."""
    times: dict[str, set[float]] = defaultdict(set)
    for piece in ranges:
        times[piece.query] |= piece.times
    return max(map(len, times.values()), default=0)


def _results(
    exchanges: Iterable[RelayedExchange],
) -> Iterator[tuple[RelayedExchange, dict[str, Any]]]:
    for exchange in exchanges:
        status, headers, body = exchange.answer
        if status == 200:
            zipped = headers.get("Content-Encoding") == "gzip"
            data = json.loads(gzip.decompress(body) if zipped else body).get("data")
            kind = data.get("resultType") if isinstance(data, dict) else None
            if kind in ("matrix", "streams") and data["result"]:
                yield exchange, data


def _range_query(exchange: RelayedExchange, longest: list[tuple[float, str]]) -> RangeQuery:
    request = exchange.request
    url = urlsplit(request.target)
    params = dict(parse_qsl(url.query) + parse_qsl(request.body.decode()))
    return RangeQuery(
        "Loki" if url.path.startswith("/loki/") else "Prometheus",
        params["query"],
        _seconds(params["start"]),
        _seconds(params["end"]),
        params.get("step", ""),
        frozenset(float(time) for time, _ in longest),
    )


def _seconds(instant: str) -> float:
    """Parse RFC 3339, Unix seconds or Unix nanoseconds."""
    if "T" in instant:
        return datetime.fromisoformat(instant).timestamp()
    return float(instant) / (1e9 if float(instant) > 1e12 else 1)
