"""Calls Prometheus's HTTP API, chooses the step of a query, and combines the rows."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import requests
from prometheus_api_client.prometheus_connect import PrometheusConnect

from opsagent.domain.events import Context
from opsagent.domain.signals import MAX_VALUE, Floats
from opsagent.errors import OutOfTimeError, QueryRefusedError, SourceError
from opsagent.http.client import HttpClient, QueryAdapter, query_api
from opsagent.sources.prometheus.limits import shorter_may_fit
from opsagent.sources.prometheus.promql import underscored
from opsagent.util.units import MINUTE, Span, round_step

_MAX_HALVINGS = 4
_MAX_RESETS, _MAX_RESETS_PER_RISE = 2, 0.25
_OPTIONAL_SHARE_OF_TIME = 0.4
# The adapter supplies the real address. `requests` would normalise that one before it picks an
# adapter by prefix, and so could miss ours.
_PLACEHOLDER_URL = "http://prometheus.invalid"

_DEFAULT_POINTS = 240
_JITTER = 0.95  # a scrape that is a little late must not round the interval up
DEFAULT_SCRAPE_SECONDS = 15
_MAX_SCRAPE_SECONDS = 5 * MINUTE


class Row(NamedTuple):
    labels: dict[str, str]
    times: Floats
    values: Floats


@dataclass(frozen=True, slots=True)
class Grid:
    """The span, step and rate window of a range query."""

    span: Span
    step: int
    window: int

    @property
    def smear(self) -> int:
        """The number of steps that one rate window covers."""
        return math.ceil(self.window / self.step)


class PrometheusApi:
    """The few read-only calls of Prometheus's HTTP API that opsagent uses."""

    def __init__(self, server: HttpClient, context: Context, stops_server: bool = False) -> None:
        self._server, self.context, self.name = server, context, server.name
        self._stops_server = stops_server  # a query also tells the server when to give up

    @contextmanager
    def optional(self) -> Iterator["PrometheusApi"]:
        """Yield an API for a look-up that the run can do without. A failure just ends the block."""
        try:
            with self.context.sooner(_OPTIONAL_SHARE_OF_TIME) as limited:
                yield PrometheusApi(self._server, limited, self._stops_server)
        except (SourceError, OutOfTimeError):
            self.context.deadline.check()

    def _client(self) -> PrometheusConnect:
        session = requests.Session()
        session.trust_env = False  # the adapter applies proxies and credentials itself
        client = PrometheusConnect(_PLACEHOLDER_URL, session=session)
        # This replaces the adapter that the library has just mounted, which ignores deadlines.
        session.mount(_PLACEHOLDER_URL, QueryAdapter(self._server, self.context))
        return client

    def label_names(self, span: Span, selectors: Sequence[str] = ()) -> set[str]:
        params = _time_params(span) | ({"match[]": list(selectors)} if selectors else {})
        with self._server.errors.reading():
            return set(map(str, self._client().get_label_names(params) or ()))

    def alerting_rules(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """Return the alerting rules of these names. Older servers ignore the filters."""
        params = {"type": "alert", "exclude_alerts": "true", "rule_name[]": list(names)}
        _, payload = query_api(self._server, "/api/v1/rules", params, self.context)
        with self._server.errors.reading():
            rules = (rule for group in payload["data"]["groups"] for rule in group["rules"] or ())
            return [r for r in rules if r["name"] in names and r.get("type") != "recording"]

    def metric_names(self, span: Span, selectors: Sequence[str] = ()) -> set[str]:
        return self.label_values("__name__", span, selectors)

    def label_values(self, label: str, span: Span, selectors: Sequence[str]) -> set[str]:
        params = _time_params(span) | ({"match[]": list(selectors)} if selectors else {})
        with self._server.errors.reading():
            return set(map(str, self._client().get_label_values(label, params) or ()))

    def query_range(
        self, promql: str, span: Span, step: int, halvings: int = _MAX_HALVINGS
    ) -> list[Row]:
        """Run a range query, in halves if it is too large. Drop NaN and infinite samples."""
        try:
            return self._query_range(promql, span, step)
        except QueryRefusedError as error:
            if not (halvings and span.seconds >= step and shorter_may_fit(error)):
                raise
        middle = span.start + span.seconds // step // 2 * step
        halves = Span(span.start, middle), Span(middle + step, span.end)
        return _join([r for h in halves for r in self.query_range(promql, h, step, halvings - 1)])

    def _query_range(self, promql: str, span: Span, step: int) -> list[Row]:
        start, end = (datetime.fromtimestamp(t, UTC) for t in (span.start, span.end))
        rows, seconds = [], math.ceil(self.context.deadline.remaining)
        params = {"timeout": f"{max(1, seconds)}s"} if self._stops_server else {}
        with self._server.errors.reading():
            results = self._client().custom_query_range(promql, start, end, str(step), params)
            for result in results or ():
                flat = map(float, chain.from_iterable(result.get("values", ())))
                samples = np.fromiter(flat, float).reshape(-1, 2)
                samples = samples[np.abs(samples[:, 1]) < MAX_VALUE]
                if len(samples):
                    labels = {underscored(k): str(v) for k, v in result["metric"].items()}
                    rows.append(Row(labels, samples[:, 0], samples[:, 1]))
        return rows


def grid_for(span: Span, scrape: float, points: int = _DEFAULT_POINTS) -> Grid:
    """Choose a step and a rate window that suit the span and the scrape interval."""
    step = round_step(max(scrape, span.seconds / points))
    # A rate needs two samples even when one is late, and must leave none between its windows.
    window = math.ceil(max(step + scrape, 2.5 * scrape))
    end = span.end // min(step, MINUTE) * min(step, MINUTE)
    start = end - max(0, (end - span.start) // step) * step
    return Grid(Span(start, end), step, window)


def as_scrape_interval(seconds_between_samples: float) -> int:
    return round_step(min(seconds_between_samples * _JITTER, _MAX_SCRAPE_SECONDS))


def combine_rows(rows: Sequence[Row], additive: bool) -> Row:
    """Merge rows into their sum if `additive`, or else into their maximum at each time."""
    if len(rows) == 1:
        return rows[0]
    times, index = np.unique(np.concatenate([row.times for row in rows]), return_inverse=True)
    values = np.full(len(times), 0.0 if additive else -np.inf)
    (np.add if additive else np.maximum).at(values, index, np.concatenate([r.values for r in rows]))
    return Row({}, times, values)


def may_be_a_gauge(name: str, metrics: Collection[str]) -> bool:
    """Return whether a metric is only named like a counter, as the gauge pg_locks_count is."""
    return name.endswith("_count") and f"{name.removesuffix('_count')}_sum" not in metrics


def fall_like_gauges(rows: Sequence[Row]) -> bool:
    """Return whether the rows fall too often for the resets of a counter."""
    steps = np.concatenate([[], *(np.diff(row.values) for row in rows)])
    return int((steps < 0).sum()) > max(_MAX_RESETS, (steps > 0).sum() * _MAX_RESETS_PER_RISE)


def divide_rows(top: Row | None, bottom: Row, absent: float) -> Row:
    """Divide two rows. `absent` replaces samples that `top` lacks, and NaN drops those times."""
    amounts = np.full(len(bottom.times), absent)
    if top:
        _, here, there = np.intersect1d(bottom.times, top.times, True, return_indices=True)
        amounts[here] = top.values[there]
    known = (bottom.values > 0) & ~np.isnan(amounts)
    return Row({}, bottom.times[known], amounts[known] / bottom.values[known])


def _join(rows: list[Row]) -> list[Row]:
    by_labels: dict[frozenset[tuple[str, str]], Row] = {}
    for row in rows:
        key = frozenset(row.labels.items())
        if earlier := by_labels.get(key):
            later = row.times > earlier.times[-1]  # a server may round a range outward
            times = np.concatenate([earlier.times, row.times[later]])
            row = Row(row.labels, times, np.concatenate([earlier.values, row.values[later]]))
        by_labels[key] = row
    return list(by_labels.values())


def _time_params(span: Span) -> dict[str, int]:
    # Some servers answer fractional seconds with nothing.
    return {"start": math.floor(span.start), "end": math.ceil(span.end)}
