"""What a saved series means, where the words in its name do not say it all."""

from dataclasses import replace

from opsagent.domain.signals import Signal, Subtype
from opsagent.sources.files.metrics.store import SeriesKey
from opsagent.sources.metric_names import Meaning, meaning_of
from opsagent.util.units import Unit

TRAFFIC = Meaning(Signal.TRAFFIC, "traffic", Unit.PER_SECOND)
ERROR_RATE = Meaning(Signal.ERRORS, "error rate", Unit.RATIO)
REJECTION_RATE = Meaning(Signal.REJECTIONS, "rejection rate", Unit.RATIO)
UNCLEAR = Meaning(Signal.OTHER, "requests", Unit.PER_SECOND, subtype=Subtype.UNKNOWN_STATUS)
DOWNTIME = Meaning(Signal.CRASH, "downtime", Unit.RATIO, subtype=Subtype.SCRAPES_FAIL)
POOL_USE = Meaning(Signal.CONNECTION_POOL, "pool use", Unit.RATIO)
POOL_SIZES = {
    "hikaricp_connections_active": "hikaricp_connections_max",
    "hikaricp_active_connections": "hikaricp_max_connections",
}
_IN_PLAIN_WORDS = {
    "hikaricp_connections_active": "pool_active",
    "hikaricp_active_connections": "pool_active",
    "hikaricp_connections_pending": "pool_pending_threads",
    "hikaricp_pending_threads": "pool_pending_threads",
    "hikaricp_connections_timeout_total": "pool_timeouts",
    "hikaricp_connection_timeout_total": "pool_timeouts",
    "process_cpu_usage": "cpu_ratio",
}


def meaning_with(name: str, unit: Unit | None) -> Meaning | None:
    """A unit written beside the values beats one in the name."""
    meaning = meaning_of(_IN_PLAIN_WORDS.get(name, name))
    return replace(meaning, unit=unit, factor=1.0) if meaning and unit else meaning


def as_rate(meaning: Meaning, name: str) -> Meaning | None:
    if meaning.good or meaning.signal in (Signal.LATENCY, Signal.CLIENT_LATENCY):
        return None  # such a total means nothing without its count
    if meaning.unit is Unit.SECONDS:
        unit = Unit.CORES if meaning.signal is Signal.CPU else Unit.UNKNOWN
    else:
        unit = Unit.BYTES_PER_SECOND if meaning.unit is Unit.BYTES else Unit.PER_SECOND
    return replace(meaning, measure=f"rate of {name}", unit=unit)


def counts_for(key: SeriesKey) -> bool:
    """Health checks are not user traffic, and only the heap of a JVM tells of its pressure."""
    labels = dict(key.labels or ())
    area = labels.get("area") or labels.get("jvm_memory_type") or "heap"
    return area == "heap" and not labels.get("uri", "").startswith("/actuator")
