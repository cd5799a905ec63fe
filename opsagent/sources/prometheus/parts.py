"""Finds the one replica or endpoint that went bad, which its service's total can hide.

A few coarse queries screen every part; only those that stand out are then measured finely.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from opsagent.analysis.changepoint import find_shift
from opsagent.analysis.trend import ReplicaTotals, failing_more, slowing, standing_out
from opsagent.domain.signals import Series, Signal
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.identity.spellings import POD_LABELS
from opsagent.sources.metric_names import Meaning
from opsagent.sources.prometheus.census import FamilyMember, replica_in
from opsagent.sources.prometheus.grid import grid_for
from opsagent.sources.prometheus.measuring import Measurer, ProbeJob
from opsagent.sources.prometheus.probes import Probe, measure_of
from opsagent.sources.quoting import any_of
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, Unit

_COARSE_POINTS = 20
_MAX_PARTS = 4
# Bounds the answer where a label holds raw URLs.
_MAX_SCREENED = 10_000
_Part = tuple[str, str]  # a label and its value


@dataclass(frozen=True, slots=True)
class _OutlierCandidate:
    score: float
    job: ProbeJob
    part: _Part
    signal: Signal
    is_replica: bool


def bad_request_parts(
    measurer: Measurer, traffic_jobs: Sequence[ProbeJob], span: Span, window: Span
) -> list[ProbeJob]:
    """Jobs that measure each such part's latency or errors, and its traffic."""
    screenings = []
    for job in traffic_jobs:
        family, labels = job.census.kit.family, measurer.dialect.labels
        if endpoint := [label for label in family.endpoint if label in labels]:
            screenings.append((job, endpoint, False))
        if replicated := [member for member in job.members if len(member.replicas) > 1]:
            replica = [label for label in family.replica_labels if label in labels]
            screenings.append((replace(job, members=replicated), replica, True))
    screen = partial(_screen, measurer, span, window)
    answers = side_by_side(lambda one: list(screen(*one)), screenings, PARALLEL_QUERIES)
    suspects = sorted((one for answer in answers for one in answer), key=lambda one: -one.score)
    return [job for suspect in suspects[:_MAX_PARTS] for job in _closer_look(suspect)]


def _screen(
    measurer: Measurer, span: Span, window: Span, job: ProbeJob, labels: list[str], is_replica: bool
) -> Iterator[_OutlierCandidate]:
    requests = job.census.kit.requests
    assert requests
    grid = grid_for(span, 2 * max(member.scrape for member in job.members), _COARSE_POINTS)
    times = np.arange(grid.span.start, grid.span.end + 1, grid.step)
    members: dict[int, FamilyMember] = {}
    fetched: dict[str, defaultdict[int, dict[_Part, np.ndarray]]] = {}

    def fetch(query: str) -> None:
        fetched[query] = defaultdict(dict)
        for member, row in measurer.rows(job, f"topk({_MAX_SCREENED}, {query} > 0)", grid, labels):
            members[id(member)] = member
            events = np.zeros(len(times))
            events[np.searchsorted(times, row.times).clip(max=len(times) - 1)] = row.values
            fetched[query][id(member)][replica_in(row.labels, labels)] = events * grid.step

    pairs = {
        Signal.LATENCY: (requests.seconds, requests.timed, slowing),
        Signal.ERRORS: (requests.failures, requests.count, failing_more),
    }
    wanted = {one for top, bottom, _ in pairs.values() if top and bottom for one in (top, bottom)}
    side_by_side(fetch, sorted(wanted), PARALLEL_QUERIES)
    inside, nothing = times > window.start, np.zeros(len(times))
    for signal, (top, bottom, scores_of) in pairs.items():
        for key, counts in fetched[bottom].items() if top and bottom else ():
            amounts = fetched[top or ""][key]
            tallies = {
                part: ReplicaTotals(amounts.get(part, nothing), n) for part, n in counts.items()
            }
            scores = scores_of(tallies, inside, alike=is_replica)
            for part in (part for part in standing_out(scores) if part[1]):
                narrowed = replace(job, members=[members[key]])
                yield _OutlierCandidate(scores[part], narrowed, part, signal, is_replica)


def _closer_look(suspect: _OutlierCandidate) -> Iterator[ProbeJob]:
    kit, (label, value) = suspect.job.census.kit, suspect.part
    assert kit.requests
    if suspect.signal is Signal.LATENCY:
        name, unit = measure_of(kit.family, "latency", "mean"), Unit.SECONDS
        query = kit.requests.mean
    else:
        name, unit = measure_of(kit.family, "error rate"), Unit.RATIO
        query = kit.requests.error_ratio
    assert query
    matcher, labels = any_of(label, [value]), _shown(label, value, suspect.is_replica)
    meaning = Meaning(suspect.signal, f"{name} of {value}", unit)
    if suspect.is_replica:
        # A new pod has no past of its own, so until it starts, its peers stand in for it.
        own = query.replace("{$where", f"{{$where,{matcher}")
        yield replace(suspect.job, probe=Probe(meaning, f"({own}) or ({query})", ""), labels=labels)
    else:
        top = kit.requests.failures if unit is Unit.RATIO else None
        probe = Probe(meaning, query, "", quotient=(top, kit.requests.count) if top else None)
        yield replace(suspect.job, probe=probe, narrowed=(matcher,), labels=labels)
    yield replace(suspect.job, narrowed=(matcher,), labels=labels)


def bad_replicas(measurer: Measurer, job: ProbeJob, span: Span, window: Span) -> list[ProbeJob]:
    """Behind a resource of one service that moved."""
    family, meaning = job.census.kit.family, job.probe.meaning
    labels = [label for label in family.replica_labels if label in measurer.dialect.labels]
    if sum(len(member.replicas) for member in job.members) < 2:
        return []
    scores: dict[_Part, float] = {}
    for _, row in measurer.rows(job, job.probe.query, job.grid(span), labels):
        values = meaning.convert(row.values)
        series = Series("", meaning.signal, "", meaning.unit, row.times, values, "")
        if shift := find_shift(series, window):
            scores[replica_in(row.labels, labels)] = shift.strength * shift.abnormal
    return [
        replace(
            job,
            probe=replace(
                job.probe, meaning=replace(meaning, measure=f"{meaning.measure} of {value}")
            ),
            narrowed=(any_of(label, [value]),),
            labels=_shown(label, value, is_replica=True),
        )
        for label, value in standing_out(scores)
        if value
    ]


def _shown(label: str, value: str, is_replica: bool) -> dict[str, str]:
    return {("pod" if label in POD_LABELS else "instance") if is_replica else "endpoint": value}
