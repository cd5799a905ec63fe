"""Handles the services whose request metric has no status, although other services' has one."""

from collections.abc import Sequence
from dataclasses import replace

from opsagent.domain.signals import Signal, Subtype
from opsagent.sources.prometheus.discovery import FamilySeries
from opsagent.sources.prometheus.overview import (
    Measured,
    Measurer,
    measure_all,
    with_unclear_statuses,
)
from opsagent.util.units import Span


def with_statuses(
    measurer: Measurer, discoveries: Sequence[FamilySeries], measured: list[Measured], span: Span
) -> list[Measured]:
    """Add the unclear statuses. Where a family has none at all, read them from the next one."""
    results = latest = with_unclear_statuses(measurer, measured, span)
    tried: set[tuple[str, str]] = set()
    while lacking := _lacking(latest):
        tried |= {(job.discovery.queries.presence, series.service) for job, series in results}
        others = [_outcomes_only(discovery, lacking, tried) for discovery in discoveries]
        outcomes = measure_all(measurer, others, span, lambda probe, service: True)
        latest = with_unclear_statuses(measurer, outcomes, span)
        results = results + latest
    return results


def _lacking(measured: Sequence[Measured]) -> set[tuple[str, str]]:
    """Return each service and protocol whose own requests were found to have no status."""
    own = [
        ((series.service, family.protocol), series)
        for job, series in measured
        if job.discovery.queries.requests and not (family := job.discovery.queries.family).seen
    ]
    bare = {key for key, s in own if s.subtype is Subtype.UNKNOWN_STATUS and not s.labels}
    return bare - {key for key, series in own if series.requests is not None}


def _outcomes_only(
    discovery: FamilySeries, lacking: set[tuple[str, str]], tried: set[tuple[str, str]]
) -> FamilySeries:
    queries = discovery.queries
    probes = tuple(
        probe
        for probe in queries.probes
        if queries.requests and not queries.family.seen
        if probe.meaning.signal in (Signal.ERRORS, Signal.REJECTIONS)
    )
    members = [
        member
        for member in discovery.members
        if (member.service, queries.family.protocol) in lacking
        if (queries.presence, member.service) not in tried
    ]
    return replace(discovery, queries=replace(queries, probes=probes), members=members)
