"""The few read-only calls of Prometheus's HTTP API that are used."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from prometheus_api_client.prometheus_connect import PrometheusConnect

from opsagent.domain.context import Context
from opsagent.domain.series import LARGEST_VALUE, Floats
from opsagent.domain.time import Span
from opsagent.sources.http.server import Server, TaskSession


class Row(NamedTuple):
    labels: dict[str, str]
    times: Floats
    values: Floats


class PrometheusApi:
    def __init__(self, server: Server, context: Context) -> None:
        self._faults = server.faults
        self._client = PrometheusConnect(server.address, session=TaskSession(server, context))

    def label_names(self, span: Span) -> set[str]:
        with self._faults.reading():
            return set(map(str, self._client.get_label_names(_during(span)) or ()))

    def label_values(self, label: str, span: Span, selectors: Sequence[str]) -> set[str]:
        params = {**_during(span), "match[]": list(selectors)}
        with self._faults.reading():
            return set(map(str, self._client.get_label_values(label, params) or ()))

    def query_range(self, promql: str, span: Span, step: int) -> list[Row]:
        """Leaves out NaN and infinite samples, and the series that have no others."""
        start, end = (datetime.fromtimestamp(t, UTC) for t in (span.start, span.end))
        rows = []
        with self._faults.reading():
            for result in self._client.custom_query_range(promql, start, end, str(step)) or ():
                samples = np.array(result.get("values", ()), dtype=float).reshape(-1, 2)
                samples = samples[np.abs(samples[:, 1]) < LARGEST_VALUE]
                if len(samples):
                    labels = {str(key): str(value) for key, value in result["metric"].items()}
                    rows.append(Row(labels, samples[:, 0], samples[:, 1]))
        return rows


def _during(span: Span) -> dict[str, int]:
    # Some servers answer fractional seconds with nothing.
    return {"start": math.floor(span.start), "end": math.ceil(span.end)}
