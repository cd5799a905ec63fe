"""Whether every replica of a service fails its scrape.

`up` has only the target's labels; the census tells whose target that is.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from opsagent.domain.series import Series
from opsagent.domain.signals import Signal
from opsagent.domain.threads import side_by_side
from opsagent.domain.time import Span
from opsagent.domain.units import Unit, counted
from opsagent.sources.http.server import PARALLEL_QUERIES
from opsagent.sources.prometheus.census import Census
from opsagent.sources.prometheus.grid import grid_for
from opsagent.sources.prometheus.measuring import Measurer
from opsagent.sources.quoting import any_of

_MOST_SERVICES = 12


def downtimes(measurer: Measurer, censuses: Sequence[Census], span: Span) -> list[Series]:
    targets, scrapes = _own_targets(measurer, censuses)
    if not (targets and measurer.dialect.has("up")):
        return []
    reach, end = math.ceil(span.seconds), span.end // 1
    promql = f"min by (job, instance) (min_over_time(up[{reach}s])) == 0"
    rows = measurer.api.query_range(promql, Span(end, end), reach)
    failed = {(row.labels.get("job", ""), row.labels.get("instance", "")) for row in rows}
    shares = {name: len(own & failed) / len(own) for name, own in targets.items() if own & failed}
    services = sorted(shares, key=lambda name: (-shares[name], name))
    if unseen := sum(shares[name] == 1 for name in services[_MOST_SERVICES:]):
        text = f"Scrapes also failed for {counted(unseen, 'more service')}, which were not checked."
        measurer.api.context.note_gap(text, partial=True)

    def measure(service: str) -> list[Series]:
        jobs, instances = map(set, zip(*targets[service], strict=True))
        query = f"1 - max(up{{{any_of('job', jobs)},{any_of('instance', instances)}}})"
        grid = grid_for(span, scrapes[service])
        return [
            Series(service, Signal.CRASH, "downtime", Unit.RATIO, row.times, row.values, query)
            for row in measurer.api.query_range(query, grid.span, grid.step)
        ]

    answers = side_by_side(measure, services[:_MOST_SERVICES], PARALLEL_QUERIES)
    return [series for answer in answers for series in answer]


def _own_targets(
    measurer: Measurer, censuses: Sequence[Census]
) -> tuple[dict[str, set[tuple[str, str]]], dict[str, int]]:
    """A target that reports on several services of a family is an exporter, such as a kubelet."""
    targets: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)
    scrapes = {}
    for census in censuses:
        owners = defaultdict(set)
        for member in census.members:
            for target in member.targets:
                owners[target].add(member.sighting)
        for member in census.members if census.kit.family.is_scraped_from_the_service else ():
            own = {target for target in member.targets if len(owners[target]) == 1}
            if own and (service := measurer.directory.key(member.sighting)):
                targets[service] |= own
                scrapes[service] = member.scrape
    return targets, scrapes
