"""Asks the server what its metrics look like: which have a status, and how they count time."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from opsagent.errors import QueryRefusedError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.prometheus import statuses
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.promql import Dialect, QueryShape, underscored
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
# No histogram of milliseconds ends below this bound, and few requests average this many seconds.
_MIN_LAST_BOUND_MS, _MAX_MEAN_SECONDS = 100, 2
_NO_SHAPE = QueryShape([], [], 0, 0)


@dataclass
class Shapes:
    """Looks each thing up once, when it is first needed. A look-up that is refused finds nothing.

    Labels are looked up in the server's index, with one request for all metrics.
    """

    api: PrometheusApi
    span: Span
    dialect: Dialect
    _bounds: dict[str, list[float]] = field(default_factory=dict)

    @cached_property
    def status_labels(self) -> dict[str, list[str]]:
        """For each metric, the labels in which it has a status that is understood."""
        labels = sorted(
            filter(statuses.is_status_label, self.dialect.labels),
            key=lambda label: (label not in statuses.USUAL_LABELS, len(label), label),
        )[:_MAX_STATUS_LABELS]
        matchers = [[statuses.with_known_status(label)] for label in labels]
        found = defaultdict(list)
        answers = side_by_side(self._having, matchers, PARALLEL_QUERIES)
        for label, names in zip(labels, answers, strict=True):
            for name in names:
                found[name].append(label)
        return dict(found)

    @cached_property
    def with_http_status(self) -> set[str]:
        pattern = statuses.HTTP_STATUS.replace("\\d", "[0-9]")
        return self._with_any(statuses.HTTP_STATUS_LABELS, f'=~"(?i){pattern}"')

    @cached_property
    def with_endpoint(self) -> set[str]:
        # On Kubernetes, every series has an `endpoint`: the name of the port that was scraped.
        return self._with_any([label for label in ENDPOINT_LABELS if label != "endpoint"], '!=""')

    @cached_property
    def with_peer(self) -> set[str]:
        return self._with_any(_PEER_LABELS, '!=""')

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

    def _with_any(self, labels: Sequence[str], condition: str) -> set[str]:
        return self._having([label + condition for label in labels if label in self.dialect.labels])

    def _having(self, matchers: Sequence[str]) -> set[str]:
        selectors = [self.dialect.render(f"{{{matcher}}}", _NO_SHAPE) for matcher in matchers]
        with suppress(QueryRefusedError):
            if selectors:
                return set(map(underscored, self.api.metric_names(self.span, selectors)))
        return set()

    def _sampled(self, template: str) -> list[Row]:
        step, end = max(1, int(self.span.seconds // _SAMPLED_STEPS)), self.span.end // 1
        promql = self.dialect.selector(template, _NO_SHAPE)
        with suppress(QueryRefusedError):
            return self.api.query_range(promql, Span(end - _SAMPLED_STEPS * step, end), step)
        return []
