"""Asks exporters which of their collectors failed, and whether a server needs what those read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from opsagent.domain.signals import Signal, Subtype
from opsagent.sources.metric_names import Meaning
from opsagent.sources.prometheus.catalogue import Family, Probe
from opsagent.sources.prometheus.overview import Measured, ProbeJob, merge_jobs
from opsagent.sources.prometheus.promql import Dialect, metrics_in
from opsagent.util.units import Unit


def collector_jobs(measured: Sequence[Measured], dialect: Dialect) -> list[ProbeJob]:
    """Return jobs whose series are named after what a collector reads, with a `fix` label."""
    exported = (job for job, _ in measured if job.discovery.queries.family.collectors)
    # One job for each family, with all its members.
    families = merge_jobs([replace(job, probe=job.discovery.queries.probes[0]) for job in exported])
    return [
        replace(job, probe=probe, labels={"fix": fix})
        for job in families
        for probe, fix in collector_probes(job.discovery.queries.family, dialect)
    ]


def collector_probes(family: Family, dialect: Dialect) -> Iterator[tuple[Probe, str]]:
    """Yield each query that the server has the metrics for, with its rule's fix."""

    def available(queries: Sequence[str]) -> list[str]:
        return [query for query in queries if all(map(dialect.has, metrics_in(query)))]

    # While a server is down its collectors neither work nor fail, and that has its own signal.
    down = available([r.query for r in family.signals.values() if r.subtype is Subtype.SERVER_DOWN])
    while_up = "".join(f" unless ignoring (collector) ({query}) > 0" for query in down)
    for name, rule in family.collectors.items():
        failed = available(rule.failed) if rule.enabled else []
        queries = {f"({query}){while_up}": Subtype.COLLECTOR_FAILS for query in failed}
        queries |= dict.fromkeys(available(rule.needed) if failed else (), Subtype.COLLECTOR_NEEDED)
        for query, subtype in queries.items():
            meaning = Meaning(Signal.OTHER, rule.reads or name, Unit.RATIO, subtype=subtype)
            yield Probe(meaning, query, "", keep=("instance", *rule.keep)), rule.fix
