"""Among many services, histograms are read only where a cheaper look gives a reason.

A histogram has ten or more series for each one that a mean needs.
"""

from collections.abc import Sequence
from dataclasses import replace

from opsagent.analysis.trend import stir
from opsagent.domain.signals import Series
from opsagent.sources.prometheus.census import FamilySeries
from opsagent.sources.prometheus.measuring import ProbeJob
from opsagent.sources.prometheus.overview import Measured
from opsagent.sources.prometheus.probes import Probe
from opsagent.util.units import Span

_MANY_SERVICES = 40
_MAX_READ = 12


def with_p99_deferred(census: FamilySeries) -> FamilySeries:
    kit, requests = census.kit, census.kit.requests
    if not (requests and requests.mean and len(census.members) > _MANY_SERVICES):
        return census
    p99 = next((probe for probe in kit.probes if probe.query == requests.p99), None)
    probes = tuple(probe for probe in kit.probes if probe is not p99)
    return replace(census, kit=replace(kit, probes=probes, deferred=p99))


def deferred(measured: Sequence[Measured]) -> list[tuple[ProbeJob, Series, Probe]]:
    """Each mean latency whose p99 was left out, with the probe for that."""
    return [
        (job, series, p99)
        for job, series in measured
        if (p99 := job.census.kit.deferred) and job.probe.slot == p99.slot
    ]


def tail_jobs(
    measured: Sequence[Measured], moved: Sequence[Series], window: Span
) -> list[ProbeJob]:
    """For the services that moved or were asked about, then those whose mean stirred at all."""
    means = deferred(measured)
    order = list(dict.fromkeys(series.service for series in moved))
    stirs = {series.service: stir(series, window) for _, series, _ in means}
    stirring = sorted(filter(stirs.__getitem__, stirs), key=lambda name: -stirs[name])
    wanted = [*[name for name in order if name in stirs][:_MAX_READ], *stirring[:_MAX_READ]]
    return [replace(job, probe=p99) for job, series, p99 in means if series.service in wanted]
