"""Fetches, coarsely, the metrics whose meaning is not known, so that a change in one is seen."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity.sightings import Labelling
from opsagent.sources.identity.spellings import POD_LABELS
from opsagent.sources.metric_names import is_counter, subtype_of_unknown, unit_in
from opsagent.sources.prometheus.api import Row
from opsagent.sources.prometheus.generic import ENDPOINT_LABELS
from opsagent.sources.prometheus.grid import USUAL_SCRAPE, Grid, grid_for
from opsagent.sources.prometheus.measuring import Measurer, grouped, matcher_for
from opsagent.sources.prometheus.promql import WORKLOAD, QueryShape, underscored
from opsagent.sources.prometheus.rows import combined
from opsagent.sources.quoting import any_of
from opsagent.sources.statuses import may_hold_an_outcome
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit

_POINTS, _NAMES_A_QUERY, _MAX_OUTCOME_LABELS = 90, 50, 12
_NOT_OUTCOMES = ("job", "instance", "method", *ENDPOINT_LABELS)
# These describe other things than themselves, and `service` and `job` are the exporter's.
_ABOUT_PODS = ("kube_", "container_")


def unknown_series(
    measurer: Measurer,
    labelling: Labelling,
    names: Collection[str],
    matchers: Sequence[str],
    span: Span,
) -> list[Series]:
    """For each service and outcome: a counter's rate, or the highest value of a gauge."""
    dialect, grid = measurer.dialect, grid_for(span, 2 * USUAL_SCRAPE, _POINTS)
    outcomes = sorted(filter(may_hold_an_outcome, dialect.labels), key=len)[:_MAX_OUTCOME_LABELS]
    naming = [
        one for one in (*labelling.service, *labelling.address_labels) if one in dialect.labels
    ]
    shape = QueryShape(["__name__", *map(grouped, naming), *outcomes], matchers, 0, 0)

    def fetch(batch: list[str]) -> list[Row]:
        # A function would drop the name, so the rates are worked out here.
        promql = dialect.of_metrics("sum" if is_counter(batch[0]) else "max", batch, shape)
        return measurer.api.query_range(promql, grid.span, grid.step)

    parts: defaultdict[tuple[str, str, tuple[tuple[str, str], ...]], list[Row]] = defaultdict(list)
    for rows in side_by_side(fetch, list(_batches(names)), PARALLEL_QUERIES):
        for row in rows:
            labels = {key.removeprefix(WORKLOAD): value for key, value in row.labels.items()}
            name = underscored(labels.pop("__name__", ""))
            if name.startswith(_ABOUT_PODS) and (pods := labels.keys() & set(POD_LABELS)):
                kept = {*pods, *labelling.address_labels, *outcomes}
                labels = {key: value for key, value in labels.items() if key in kept}
            sighting = labelling.sighting(labels)
            if sighting and (service := measurer.directory.key(sighting)):
                outcome = tuple((one, labels[one]) for one in outcomes if one in labels)
                own = _as_rate(row) if is_counter(name) else row
                label = labelling.naming(labels) or ""
                parts[service, name, outcome].append(own._replace(labels={label: labels[label]}))
    found, bare = [], _bare_request_counters(measurer, names, shape, grid)
    for (service, name, outcome), rows in parts.items():
        _, times, values = combined(rows, additive=is_counter(name))
        [(label, value)] = rows[0].labels.items()
        where = [matcher_for(label, [value]), *(any_of(k, [v]) for k, v in outcome), *matchers]
        template = "sum(rate({}[$range]))" if is_counter(name) else "max({})"
        selector = f"{name}{{$where}}"
        query = dialect.render(
            template.format(selector), QueryShape([], where, grid.window, grid.step)
        )
        shown = name + "".join(f" with {key}={value}" for key, value in outcome)
        unit = Unit.PER_SECOND if is_counter(name) else unit_in(name)
        if len(times):
            subtype = Subtype.UNKNOWN_METRIC if name in bare else subtype_of_unknown(name)
            found.append(
                Series(service, Signal.OTHER, shown, unit, times, values, query, subtype=subtype)
            )
    return found


def _bare_request_counters(
    measurer: Measurer, names: Collection[str], shape: QueryShape, grid: Grid
) -> set[str]:
    """With one series for each target and endpoint, no status is left unread in them."""
    totals = [name for name in names if subtype_of_unknown(name) is Subtype.UNREAD_REQUESTS]
    if not (totals := totals[:_NAMES_A_QUERY]):
        return set()
    known = [label for label in _NOT_OUTCOMES if label in measurer.dialect.labels]
    targets = QueryShape(["__name__", *known], shape.matchers, 0, 0)
    promql = measurer.dialect.of_metrics("count", totals, targets)
    rows = measurer.api.query_range(f"max by (__name__) ({promql})", grid.span, grid.step)
    return {underscored(row.labels.get("__name__", "")) for row in rows if row.values.max() == 1}


def _batches(names: Iterable[str]) -> Iterator[list[str]]:
    for counters in (True, False):
        alike = sorted(name for name in names if is_counter(name) is counters)
        yield from (alike[at : at + _NAMES_A_QUERY] for at in range(0, len(alike), _NAMES_A_QUERY))


def _as_rate(row: Row) -> Row:
    """A sum of counters falls where one of them is reset, and that step says nothing."""
    rates = np.diff(row.values) / np.diff(row.times)
    return Row(row.labels, row.times[1:][rates >= 0], rates[rates >= 0])
