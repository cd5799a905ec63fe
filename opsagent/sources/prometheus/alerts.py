"""Finds the alerts that fired in a window, from the `ALERTS` series."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opsagent.domain.evidence import HEARTBEATS, NO_SEVERITY, Alert
from opsagent.sources.alerts import contiguous_runs, fired_in, subjects_of
from opsagent.sources.identity import (
    NAMESPACE_LABELS,
    ServiceDirectory,
)
from opsagent.sources.matchers import alternatives, any_of, quoted
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.promql import Dialect, QueryShape
from opsagent.util.units import Span, round_step

# The limit for one name keeps a storm from crowding out all other alerts.
_MAX_ALERTS, _MAX_ALERTS_PER_NAME = 200, 50
_ALERT_POINTS = 480
_MAX_EPISODES = 3  # for an alert that flaps: the first ones and the last
_ALWAYS_FIRING = -2  # the value that marks an alert which fired throughout
_FIRING = 'alertstate="firing"'


@dataclass(frozen=True)
class AlertFinder:
    """Reads the alerts that fired in a window from `ALERTS`, with one query of bounded size."""

    api: PrometheusApi
    dialect: Dialect
    directory: ServiceDirectory
    matchers: Sequence[str]
    service_labels: Sequence[str]
    tenant: str

    def fired(self, span: Span, window: Span) -> list[Alert]:
        step, end = round_step(span.seconds / _ALERT_POINTS), math.floor(span.end)
        grid = Span(end - math.ceil((end - span.start) / step) * step, end)
        rows = self.api.query_range(self._query(grid, window, step), grid, step, halvings=0)
        names = Counter(row.labels.get("alertname") for row in rows if not _fired_throughout(row))
        if names.total() >= _MAX_ALERTS or max(names.values(), default=0) >= _MAX_ALERTS_PER_NAME:
            self.api.context.note_gap(
                f"More alerts may have fired: at most {_MAX_ALERTS} are read, "
                f"{_MAX_ALERTS_PER_NAME} of one name. Narrow the run with --namespace or --label."
            )
        # Each replica of a high-availability pair has its own copy of an alert.
        distinct = {frozenset(self._labels(row).items()): row for row in rows}.values()
        alerts = []
        for row in (row for row in distinct if self._is_wanted(row.labels)):
            episodes = [
                alert for alert in self._episodes(row, step, grid) if fired_in(alert, window)
            ]
            alerts += episodes[: _MAX_EPISODES - 1] + episodes[_MAX_EPISODES - 1 :][-1:]
        return alerts

    def _query(self, grid: Span, window: Span, step: int) -> str:
        """Build a query that gives the last sample's time at each step.

        The value is -1 if the alert fired only between two steps. Alerts that fired throughout
        have separate limits, and only one point each.
        """
        firing, seconds = self._selector(), max(1, math.ceil(window.seconds))
        counts = " or ".join(
            f"count_over_time({self._selector(*place)}[{seconds}s] @ {grid.end:.0f})"
            for place in self._namespace_matchers()
        )
        moments = (grid.start, window.start, grid.end)
        throughout = " and ".join(f"{firing} @ {moment:.0f}" for moment in moments)
        # Pinned with @, because `topk` could otherwise choose different series at each step.
        top = f"topk({_MAX_ALERTS}, topk by (alertname) ({_MAX_ALERTS_PER_NAME}"
        new, old = (f"{top}, ({counts}) {how} ({throughout})))" for how in ("unless", "and"))
        seen = f"timestamp({firing}) or -max_over_time({firing}[{step}s])"
        last_step = f"vector(time()) > {grid.end - step:.0f}"
        return f"(({seen}) and {new}) or (({old} * 0 + {_ALWAYS_FIRING}) and on () ({last_step}))"

    def _selector(self, *more: str) -> str:
        real = f'alertname!~{quoted(alternatives(HEARTBEATS))},severity!="{NO_SEVERITY}"'
        shape = QueryShape([], [_FIRING, real, *self.matchers, *more], 0, 0)
        return self.dialect.selector("ALERTS{$where}", shape)

    def _namespace_matchers(self) -> list[list[str]]:
        """Return the matchers for each way to be in the run's namespaces, or to have none."""
        if not self.directory.namespaces:
            return [[]]
        labels = [label for label in NAMESPACE_LABELS if label in self.dialect.labels]
        absent = [f'{label}=""' for label in labels]
        wanted = (any_of(label, self.directory.namespaces) for label in labels)
        return [*([*absent[:n], matcher] for n, matcher in enumerate(wanted)), absent]

    def _is_wanted(self, labels: Mapping[str, str]) -> bool:
        if not self.directory.namespaces or any(label in labels for label in NAMESPACE_LABELS):
            return True
        covered = {place.name for place in self.directory.places().values()}
        return not covered.isdisjoint(subjects_of(labels, self.service_labels))

    def _labels(self, row: Row) -> dict[str, str]:
        dropped = ("__name__", "alertstate", *self.dialect.ha_labels)
        return {name: value for name, value in row.labels.items() if name not in dropped}

    def _episodes(self, row: Row, step: int, grid: Span) -> Iterator[Alert]:
        labels = self._labels(row)
        matchers = [_FIRING, *(f"{name}={quoted(value)}" for name, value in labels.items())]
        query = self.dialect.selector("ALERTS{$where}", QueryShape([], matchers, 0, 0))
        for started, ended in _starts_and_ends(row, step, grid):
            yield Alert(
                name=labels.get("alertname", ""),
                labels=labels | ({"tenant": self.tenant} if self.tenant else {}),
                started=started,
                ended=ended,
                query=query,
            )


def _fired_throughout(row: Row) -> bool:
    return _ALWAYS_FIRING in row.values[-1:]


def _starts_and_ends(row: Row, step: int, grid: Span) -> Iterator[tuple[float, float | None]]:
    if _fired_throughout(row):
        yield grid.start, None
        return
    for run in contiguous_runs(row.times, step):
        times, stamps = row.times[run], row.values[run]
        started = float(stamps[0] if stamps[0] > 0 else times[0])
        still_firing = times[-1] > grid.end - step and stamps[-1] > 0
        yield started, None if still_firing else max(started, float(stamps.max()))
