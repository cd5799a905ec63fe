"""Whether every replica of a service fails its scrape.

`up` has only the target's labels; the census tells whose target that is.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity.sightings import Labelling, with_workloads
from opsagent.sources.prometheus.census import FamilySeries
from opsagent.sources.prometheus.grid import grid_for
from opsagent.sources.prometheus.measuring import Measurer, matcher_for
from opsagent.sources.prometheus.promql import QueryShape
from opsagent.sources.quoting import any_of
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit, counted

_MAX_SERVICES = 12
_MOSTLY = 0.5
_SLOW_SCRAPE = 60


class Targets(NamedTuple):
    matchers: tuple[str, ...]
    scrape: int
    census: FamilySeries | None = None


def failing_targets(
    measurer: Measurer,
    censuses: Sequence[FamilySeries],
    labelling: Labelling,
    filters: Sequence[str],
    span: Span,
) -> dict[str, Targets]:
    """The services of which some scrape failed, the worst hit first."""
    if not measurer.dialect.has("up"):
        return {}
    reach, end = math.ceil(span.seconds), span.end // 1
    promql = measurer.dialect.selector(
        "min_over_time(up{$where}[$range]) == 0", QueryShape([], [], reach, reach)
    )
    rows = measurer.api.query_range(promql, Span(end, end), reach)
    failed = {(row.labels.get("job", ""), row.labels.get("instance", "")): row for row in rows}
    targets, scrapes = _own_targets(censuses)
    shares = {name: len(own & failed.keys()) / len(own) for name, own in targets.items()}
    found = {}
    for service in sorted(filter(shares.__getitem__, shares), key=lambda one: (-shares[one], one)):
        jobs, instances = map(set, zip(*targets[service], strict=True))
        matchers = any_of("job", jobs), any_of("instance", instances)
        found[service] = Targets(matchers, *scrapes[service])
    # What has been down all along is in no census.
    heard = {target for one in censuses for member in one.members for target in member.targets}
    for labels in (with_workloads(row.labels) for key, row in failed.items() if key not in heard):
        sighting = labelling.sighting(labels)
        if not sighting or (filters and not measurer.directory.knows(sighting)):
            continue
        own = [labelling.naming(labels) or "job", *labelling.address_labels]
        if (name := measurer.directory.key(sighting)) and name not in targets:
            unheard = tuple(matcher_for(one, [labels[one]]) for one in own if one in labels)
            found[name] = Targets(unheard, _SLOW_SCRAPE)
    if len(found) > _MAX_SERVICES:
        text = (
            f"Some scrapes also failed for {counted(len(found) - _MAX_SERVICES, 'more service')}."
        )
        measurer.api.context.note_gap(text, blind=True)
    return dict(list(found.items())[:_MAX_SERVICES])


def downtimes(measurer: Measurer, failing: Mapping[str, Targets], span: Span) -> list[Series]:
    def measure(service: str) -> list[Series]:
        matchers, scrape, census = failing[service]
        grid = grid_for(census.covered(span) if census else span, scrape)
        query = measurer.dialect.selector("1 - max(up{$where})", QueryShape([], matchers, 0, 0))
        return [
            Series(
                service,
                Signal.CRASH,
                "downtime",
                Unit.RATIO,
                times,
                values,
                query,
                above=_MOSTLY,
                subtype=Subtype.SCRAPES_FAIL,
            )
            for _, times, values in measurer.api.query_range(query, grid.span, grid.step)
        ]

    answers = side_by_side(measure, list(failing), PARALLEL_QUERIES)
    return [series for answer in answers for series in answer]


def _own_targets(
    censuses: Sequence[FamilySeries],
) -> tuple[dict[str, set[tuple[str, str]]], dict[str, tuple[int, FamilySeries]]]:
    """A target that reports on several services of a family is an exporter, such as a kubelet."""
    targets: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    scrapes = {}
    for census in censuses:
        owners = defaultdict(set)
        for member in census.members:
            for target in member.targets:
                owners[target].add(member.service)
        for member in census.members if census.kit.family.is_scraped_from_the_service else ():
            own = {target for target in member.targets if len(owners[target]) == 1}
            if own and member.service:
                targets[member.service] |= own
                scrapes[member.service] = member.scrape, census
    return targets, scrapes
