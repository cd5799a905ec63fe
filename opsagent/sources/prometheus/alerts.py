"""The alerts that fired in a window, from the series `ALERTS`, in one query of bounded size."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from opsagent.domain.evidence import HEARTBEATS, NO_SEVERITY, Alert
from opsagent.sources.alerts.spells import fired_in, unbroken
from opsagent.sources.alerts.subjects import subjects_of
from opsagent.sources.identity.directory import ServiceDirectory
from opsagent.sources.identity.sightings import NAMESPACE_LABELS
from opsagent.sources.prometheus.api import PrometheusApi, Row
from opsagent.sources.prometheus.promql import Dialect, QueryShape
from opsagent.sources.quoting import alternatives, any_of, quoted
from opsagent.util.units import Span, round_step

# The limit for one name keeps a storm from crowding out all other alerts.
_MAX, _MAX_OF_A_NAME = 200, 50
_POINTS = 480
_MAX_SPELLS = 3  # of an alert that flaps: its first ones and its last
_STANDING = -2
_FIRING = 'alertstate="firing"'


@dataclass(frozen=True)
class AlertFinder:
    api: PrometheusApi
    dialect: Dialect
    directory: ServiceDirectory
    matchers: Sequence[str]
    own_labels: Sequence[str]
    tenant: str

    def fired(self, span: Span, window: Span) -> list[Alert]:
        step, end = round_step(span.seconds / _POINTS), math.floor(span.end)
        grid = Span(end - math.ceil((end - span.start) / step) * step, end)
        rows = self.api.query_range(self._query(grid, window, step), grid, step, halvings=0)
        names = Counter(row.labels.get("alertname") for row in rows if not _is_standing(row))
        if names.total() >= _MAX or max(names.values(), default=0) >= _MAX_OF_A_NAME:
            self.api.context.note_gap(
                f"More alerts may have fired: at most {_MAX} are read, {_MAX_OF_A_NAME} of one "
                "name. Narrow the run with --namespace or --label."
            )
        # Each of a pair of servers has its own copy.
        once = {frozenset(self._labels(row).items()): row for row in rows}.values()
        found = []
        for row in (row for row in once if self._is_wanted(row.labels)):
            spells = [one for one in self._spells(row, step, grid) if fired_in(one, window)]
            found += spells[: _MAX_SPELLS - 1] + spells[_MAX_SPELLS - 1 :][-1:]
        return found

    def _query(self, grid: Span, window: Span, step: int) -> str:
        """At each step: the time of the last sample, or -1 if it fired only between two steps.

        Those that fired all along have limits of their own, and one point each.
        """
        firing, seconds = self._selector(), max(1, math.ceil(window.seconds))
        counts = " or ".join(
            f"count_over_time({self._selector(*place)}[{seconds}s] @ {grid.end:.0f})"
            for place in self._places()
        )
        moments = (grid.start, window.start, grid.end)
        standing = " and ".join(f"{firing} @ {moment:.0f}" for moment in moments)
        # Fixed in time, or each step could choose other series.
        new, old = (
            f"topk({_MAX}, topk by (alertname) ({_MAX_OF_A_NAME}, ({counts}) {how} ({standing})))"
            for how in ("unless", "and")
        )
        seen = f"timestamp({firing}) or -max_over_time({firing}[{step}s])"
        last_step = f"vector(time()) > {grid.end - step:.0f}"
        return f"(({seen}) and {new}) or (({old} * 0 + {_STANDING}) and on () ({last_step}))"

    def _selector(self, *more: str) -> str:
        real = f'alertname!~{quoted(alternatives(HEARTBEATS))},severity!="{NO_SEVERITY}"'
        shape = QueryShape([], [_FIRING, real, *self.matchers, *more], 0, 0)
        return self.dialect.selector("ALERTS{$where}", shape)

    def _places(self) -> list[list[str]]:
        """In one of the run's namespaces, by the first such label that it has; or in none."""
        if not self.directory.namespaces:
            return [[]]
        labels = [one for one in NAMESPACE_LABELS if one in self.dialect.labels]
        absent = [f'{label}=""' for label in labels]
        wanted = (any_of(label, self.directory.namespaces) for label in labels)
        return [*([*absent[:n], matcher] for n, matcher in enumerate(wanted)), absent]

    def _is_wanted(self, labels: Mapping[str, str]) -> bool:
        if not self.directory.namespaces or any(one in labels for one in NAMESPACE_LABELS):
            return True
        covered = {place.name for place in self.directory.places().values()}
        return not covered.isdisjoint(subjects_of(labels, self.own_labels))

    def _labels(self, row: Row) -> dict[str, str]:
        passing = ("__name__", "alertstate", *self.dialect.twins)
        return {name: value for name, value in row.labels.items() if name not in passing}

    def _spells(self, row: Row, step: int, grid: Span) -> Iterator[Alert]:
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


def _is_standing(row: Row) -> bool:
    return _STANDING in row.values[-1:]


def _starts_and_ends(row: Row, step: int, grid: Span) -> Iterator[tuple[float, float | None]]:
    if _is_standing(row):
        yield grid.start, None
        return
    for run in unbroken(row.times, step):
        times, stamps = row.times[run], row.values[run]
        started = float(stamps[0] if stamps[0] > 0 else times[0])
        goes_on = times[-1] > grid.end - step and stamps[-1] > 0
        yield started, None if goes_on else max(started, float(stamps.max()))
