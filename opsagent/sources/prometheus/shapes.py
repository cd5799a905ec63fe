"""Asks the server what its metrics look like: which have a status, and how they count time."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.matchers import quoted
from opsagent.sources.prometheus import statuses
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.limits import Answers, in_groups
from opsagent.sources.prometheus.promql import METRIC, Dialect, QueryShape, in_batches, underscored
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span

ENDPOINT_LABELS = (
    *("handler", "route", "http_route", "path", "uri", "url", "view", "grpc_method"),
    *("rpc_method", "operation", "endpoint"),
)
# These name the other end of a call, which only the caller knows.
_PEER_LABELS = (
    *("client_name", "net_peer_name", "peer", "peer_service", "server_address", "upstream"),
    *("dependency", "destination", "destination_service", "remote_service", "target_service"),
)
_MAX_STATUS_LABELS = 20
_SAMPLED_STEPS = 4
_ANY = ".+"
# No histogram of milliseconds ends below this bound, and few requests average this many seconds.
_MIN_LAST_BOUND_MS, _MAX_MEAN_SECONDS = 100, 2
_NO_SHAPE = QueryShape([], [], 0, 0)


@dataclass
class Shapes:
    """Looks each thing up once, when it is first needed. A look-up that fails finds nothing.

    Labels are looked up in the server's index, with one request for all metrics. That takes a
    selector with no metric name, so where it fails, the `candidates` are queried by name instead.
    """

    api: PrometheusApi
    span: Span
    dialect: Dialect
    candidates: Callable[[], Sequence[str]]  # the metrics that may count requests
    use_index: bool = True
    _bounds: dict[str, list[float]] = field(default_factory=dict)

    @cached_property
    def status_labels(self) -> dict[str, list[str]]:
        """For each metric, the labels in which it has a status that is understood."""
        labels = sorted(
            filter(statuses.is_status_label, self.dialect.labels),
            key=lambda label: (label not in statuses.USUAL_LABELS, len(label), label),
        )[:_MAX_STATUS_LABELS]
        patterns = {label: statuses.known_statuses(label) for label in labels}
        answers = side_by_side(lambda x: self._in_index({x: patterns[x]}), labels, PARALLEL_QUERIES)
        if None in answers:
            rows = self._survey(labels, self.candidates()).results
            answers = [_matching(rows, {label: patterns[label]}) for label in labels]
        found = defaultdict(list)
        for label, names in zip(labels, answers, strict=True):
            for name in names or ():
                found[name].append(label)
        return dict(found)

    @cached_property
    def with_http_status(self) -> set[str]:
        return self._with_any(statuses.HTTP_STATUS_LABELS, statuses.HTTP_STATUS)

    @cached_property
    def with_endpoint(self) -> set[str]:
        # On Kubernetes, every series has an `endpoint`: the name of the port that was scraped.
        return self._with_any([label for label in ENDPOINT_LABELS if label != "endpoint"], _ANY)

    @cached_property
    def with_peer(self) -> set[str]:
        return self._with_any(_PEER_LABELS, _ANY)

    def without_labels(self, labels: Sequence[str], metrics: Sequence[str]) -> set[str] | None:
        """Return those of the metrics that have none of the labels, or None if that is unknown."""
        patterns = dict.fromkeys(labels, _ANY)
        if (having := self._in_index(patterns)) is None:
            if (survey := self._survey(labels, metrics)).unread:
                return None
            having = _matching(survey.results, patterns)
        return set(metrics) - having

    def bounds(self, histogram: str) -> list[float]:
        """Return the finite bounds of a histogram's buckets."""
        if histogram not in self._bounds:
            bounds = set()
            if self.dialect.has(f"{histogram}_bucket"):
                for row in self._sampled(f"count by (le) ({histogram}_bucket{{$where}})"):
                    with suppress(ValueError):
                        bounds.add(float(row.labels.get("le", "")))
            self._bounds[histogram] = sorted(bounds - {float("inf")})
        return self._bounds[histogram]

    def counts_milliseconds(self, histogram: str) -> bool:
        """Judge by its values whether a histogram with no unit in its name is in milliseconds."""
        if (bounds := self.bounds(histogram)) and bounds[-1] < _MIN_LAST_BOUND_MS:
            return False
        mean = f"sum({histogram}_sum{{$where}}) / sum({histogram}_count{{$where}})"
        return any(row.values.min() > _MAX_MEAN_SECONDS for row in self._sampled(mean))

    def _with_any(self, labels: Sequence[str], pattern: str) -> set[str]:
        patterns = {label: pattern for label in labels if label in self.dialect.labels}
        if (names := self._in_index(patterns)) is not None:
            return names
        return _matching(self._survey(list(patterns), self.candidates()).results, patterns)

    def _in_index(self, patterns: Mapping[str, str]) -> set[str] | None:
        """Return the metrics in which some label matches its pattern, or None on a failure."""
        if not patterns:
            return set()
        matchers = (
            f'{label}!=""' if pattern == _ANY else f"{label}=~{quoted(f'(?i){pattern}')}"
            for label, pattern in patterns.items()
        )
        selectors = [self.dialect.render(f"{{{matcher}}}", _NO_SHAPE) for matcher in matchers]
        if self.use_index:
            with self.api.optional() as api:
                return set(map(underscored, api.metric_names(self.span, selectors)))
        self.use_index = False
        return None

    def _survey(self, labels: Sequence[str], metrics: Sequence[str]) -> Answers[str, Row]:
        """Fetch a row for each metric and each combination of these labels' values."""
        shape, survey = QueryShape(labels, [], 0, 0), Answers[str, Row](unread=list(metrics))
        with self.api.optional() as api:

            def ask(names: Sequence[str]) -> list[Row]:
                return self._sample(api, self.dialect.of_metrics("count", names, shape))

            batches = in_batches(metrics)
            answers = side_by_side(lambda b: in_groups(b, ask, len(b)), batches, PARALLEL_QUERIES)
            survey.results = [row for answer in answers for row in answer.results]
            survey.unread = [name for answer in answers for name in answer.unread]
        return survey

    def _sampled(self, template: str) -> list[Row]:
        with self.api.optional() as api:
            return self._sample(api, self.dialect.selector(template, _NO_SHAPE))
        return []

    def _sample(self, api: PrometheusApi, promql: str) -> list[Row]:
        step, end = max(1, int(self.span.seconds // _SAMPLED_STEPS)), self.span.end // 1
        return api.query_range(promql, Span(end - _SAMPLED_STEPS * step, end), step)


def _matching(rows: Sequence[Row], patterns: Mapping[str, str]) -> set[str]:
    return {
        row.labels.get(METRIC, "")
        for row in rows
        for label, pattern in patterns.items()
        if re.fullmatch(pattern, row.labels.get(label, ""), re.IGNORECASE)
    }
