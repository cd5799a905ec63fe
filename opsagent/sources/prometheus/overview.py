"""Gives each service each signal once, from the first family that has it."""

from collections.abc import Sequence
from dataclasses import replace

from opsagent.domain.signals import Series
from opsagent.errors import OutOfTimeError, QueryRefusedError, SourceError
from opsagent.http.client import PARALLEL_QUERIES
from opsagent.sources.prometheus.census import FamilyMember, FamilySeries
from opsagent.sources.prometheus.measuring import Measurer, ProbeJob
from opsagent.sources.prometheus.probes import unclear_probe
from opsagent.sources.statuses import is_redirect
from opsagent.util.concurrency import side_by_side
from opsagent.util.units import Span, listed

Measured = tuple[ProbeJob, Series]  # the job is narrowed to the series' own service


def measure_all(measurer: Measurer, censuses: Sequence[FamilySeries], span: Span) -> list[Measured]:
    """In rounds: a probe waits while an earlier one may yet make it needless."""
    for member in (member for census in censuses for member in census.members):
        member.service = measurer.directory.key(member.sighting) or ""
    waiting = [
        ProbeJob(census, probe, [member for member in census.members if member.service])
        for census in censuses
        for probe in census.kit.probes
    ]
    filled: set[tuple[str, str]] = set()
    found: list[Measured] = []
    while waiting:
        hoped: set[tuple[str, str]] = set()
        ready, later = [], []
        for job in waiting:
            slot, also = job.probe.slot, job.probe.also_fills
            lacking = [m for m in job.members if (m.service, slot) not in filled]
            held = [m for m in lacking if (m.service, slot) in hoped]
            free = [m for m in lacking if (m.service, slot) not in hoped]
            hoped |= {(m.service, one) for m in lacking for one in (slot, also)}
            ready += [replace(job, members=free)] if free else []
            later += [replace(job, members=held)] if held else []
        for job, series in run_jobs(measurer, ready, span):
            filled |= {(series.service, job.probe.slot), (series.service, job.probe.also_fills)}
            found.append((job, series))
        waiting = later
    return found


def with_unclear_statuses(
    measurer: Measurer, measured: list[Measured], span: Span
) -> list[Measured]:
    """Adds the requests whose status is not understood, beside which a zero is no measurement."""
    jobs = [
        replace(job, probe=probe)
        for job, _ in measured
        if (requests := job.census.kit.requests) and job.probe.query == requests.error_ratio
        if (probe := unclear_probe(job.census.kit.family, requests))
    ]
    unclear = [one for one in run_jobs(measurer, merged(jobs), span) if one[1].values.any()]
    doubtful = {
        (id(job.census), series.service)
        for job, series in unclear
        if not is_redirect(series.labels)
    }
    return unclear + [
        (job, series)
        for job, series in measured
        if series.requests is None
        or series.values.any()
        or (id(job.census), series.service) not in doubtful
    ]


def run_jobs(measurer: Measurer, jobs: Sequence[ProbeJob], span: Span) -> list[Measured]:
    def run(job: ProbeJob) -> list[Measured]:
        context, measure = measurer.api.context, job.probe.meaning.measure
        try:
            return measurer.series(job, span)
        except SourceError as error:
            failures.append(error)
            context.note_gap(f"Could not measure {measure}: {error}", partial=True)
        except OutOfTimeError:
            late.append(measure)
        return []

    late: list[str] = []
    failures: list[SourceError] = []
    cohorts = [cohort for job in jobs for cohort in job.cohorts(span)]
    answers = side_by_side(run, cohorts, PARALLEL_QUERIES)
    # A server that answers nothing is down, and that is no gap in an otherwise good result.
    if len(failures) == len(cohorts) > 1 and not isinstance(failures[0], QueryRefusedError):
        raise failures[0]
    if late:
        text = f"Ran out of time to measure {listed(list(dict.fromkeys(late)))}. Raise --timeout."
        measurer.api.context.note_gap(text, partial=True)
    return [measured for answer in answers for measured in answer]


def merged(jobs: Sequence[ProbeJob]) -> list[ProbeJob]:
    """One job for those that differ only in their members."""
    members: dict[object, tuple[ProbeJob, dict[int, FamilyMember]]] = {}
    for job in jobs:
        _, own = members.setdefault((id(job.census), job.probe, job.narrowed), (job, {}))
        own |= {id(member): member for member in job.members}
    return [replace(job, members=list(own.values())) for job, own in members.values()]
