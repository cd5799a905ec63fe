"""The limit that a resource ran into, so that the advice can name it."""

from collections.abc import Sequence
from dataclasses import replace

from opsagent.domain.signals import Signal
from opsagent.sources.metric_names import Meaning, subtype_in
from opsagent.sources.prometheus.measuring import ProbeJob
from opsagent.sources.prometheus.probes import Probe
from opsagent.sources.prometheus.promql import Dialect, metrics_in


def limit_jobs(resources: Sequence[ProbeJob], dialect: Dialect) -> list[ProbeJob]:
    """At most one: for the first of the resources whose limit the server has."""
    for job in resources:
        for rule in job.census.kit.family.limits:
            if rule.of is job.probe.meaning.signal and all(
                map(dialect.has, metrics_in(rule.query))
            ):
                subtype = rule.subtype or subtype_in(rule.measure, Signal.OTHER)
                meaning = Meaning(Signal.OTHER, rule.measure, rule.unit, subtype=subtype)
                return [replace(job, probe=Probe(meaning, rule.query, "", keep=rule.keep))]
    return []
