"""The few read-only calls of Prometheus's HTTP API that are used."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple

import numpy as np
from prometheus_api_client.prometheus_connect import PrometheusConnect

from opsagent.domain.events import Context
from opsagent.domain.signals import MAX_VALUE, Floats
from opsagent.errors import QueryRefusedError
from opsagent.http.client import HttpClient, TaskSession
from opsagent.sources.prometheus.promql import underscored
from opsagent.util.units import Span

# Limits that a shorter stretch of time may fit: of Prometheus, Mimir, Thanos and VictoriaMetrics.
_TOO_LARGE = re.compile(
    r"(?i)too many (samples|points)|maximum resolution|time range exceeds|max(imum)?.{0,20}"
    r"(samples|chunks|bytes|points)|exceeded (samples|chunks|bytes) limit|not enough memory"
)
_MAX_HALVINGS = 4


class Row(NamedTuple):
    labels: dict[str, str]
    times: Floats
    values: Floats


class PrometheusApi:
    def __init__(self, server: HttpClient, context: Context) -> None:
        self._server, self.context = server, context

    def _client(self) -> PrometheusConnect:
        session = TaskSession(self._server, self.context)
        return PrometheusConnect(self._server.address, session=session)

    def label_names(self, span: Span) -> set[str]:
        with self._server.faults.reading():
            return set(map(str, self._client().get_label_names(_during(span)) or ()))

    def metric_names(self, span: Span, selectors: Sequence[str] = ()) -> set[str]:
        params = {**_during(span), "match[]": list(selectors)} if selectors else _during(span)
        with self._server.faults.reading():
            return set(map(str, self._client().get_label_values("__name__", params) or ()))

    def query_range(
        self, promql: str, span: Span, step: int, halvings: int = _MAX_HALVINGS
    ) -> list[Row]:
        """Leaves out NaN and infinite samples, and the series that have no others."""
        try:
            return self._query_range(promql, span, step)
        except QueryRefusedError as error:
            if not (halvings and span.seconds >= step and _TOO_LARGE.search(error.said)):
                raise
        middle = span.start + span.seconds // step // 2 * step
        halves = Span(span.start, middle), Span(middle + step, span.end)
        return _joined([r for h in halves for r in self.query_range(promql, h, step, halvings - 1)])

    def _query_range(self, promql: str, span: Span, step: int) -> list[Row]:
        start, end = (datetime.fromtimestamp(t, UTC) for t in (span.start, span.end))
        rows = []
        with self._server.faults.reading():
            for result in self._client().custom_query_range(promql, start, end, str(step)) or ():
                flat = map(float, chain.from_iterable(result.get("values", ())))
                samples = np.fromiter(flat, float).reshape(-1, 2)
                samples = samples[np.abs(samples[:, 1]) < MAX_VALUE]
                if len(samples):
                    labels = {underscored(k): str(v) for k, v in result["metric"].items()}
                    rows.append(Row(labels, samples[:, 0], samples[:, 1]))
        return rows


def _joined(rows: list[Row]) -> list[Row]:
    whole: dict[frozenset[tuple[str, str]], Row] = {}
    for row in rows:
        key = frozenset(row.labels.items())
        if earlier := whole.get(key):
            later = row.times > earlier.times[-1]  # a server may round a range outward
            times = np.concatenate([earlier.times, row.times[later]])
            row = Row(row.labels, times, np.concatenate([earlier.values, row.values[later]]))
        whole[key] = row
    return list(whole.values())


def _during(span: Span) -> dict[str, int]:
    # Some servers answer fractional seconds with nothing.
    return {"start": math.floor(span.start), "end": math.ceil(span.end)}
