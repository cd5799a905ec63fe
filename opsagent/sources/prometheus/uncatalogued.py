"""Reads the metrics that no family covers, by the words in their names."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from opsagent.domain.signals import Signal, Subtype
from opsagent.sources.metric_names import Meaning, meaning_of, subtype_of_unknown
from opsagent.sources.prometheus.api import Dialect
from opsagent.sources.prometheus.catalogue import (
    STATUS_LABELS,
    Family,
    FamilyQueries,
    Probe,
    any_slot,
    kits_of,
    rate,
    total,
)
from opsagent.util.units import DAY, HOUR, Unit

_RATE = re.compile(r"i?rate(?:_?(\d+)([smhdw]))?")
_SECONDS = {"s": 1, "m": 60, "h": HOUR, "d": DAY, "w": 7 * DAY}
_SLOWEST_RATE = 600  # an hour's average would only blur what a shorter rule shows
_PLATFORM_RULES = re.compile(r"apiserver|scheduler|kubelet|etcd|coredns|cluster_quantile|node_|slo")
_ANY_SERVICE = Family()

# The monitoring and the control plane are no services.
_MONITORING = (
    *("ALERTS", "aggregator_", "alertmanager_", "alloy_", "apiserver_", "authentication_"),
    *("controller_runtime_", "coredns_", "cortex_", "etcd_", "grafana_", "kubeproxy_", "loki_"),
    *("net_conntrack_", "otelcol_", "prometheus_", "promhttp_", "promtail_", "rest_client_"),
    *("scrape_", "storage_operation_", "target_info", "tempo_", "thanos_", "vm_", "workqueue_"),
)
# Hosts, containers and runtimes have hundreds of metrics, of which the catalogue has what matters.
_PLATFORM = (
    *("container_", "go_", "jvm_", "kube_", "kubelet_", "machine_", "node_", "process_"),
    *("python_", "system_"),
)
# The catalogue knows these better than the words in a name can tell.
_NOT_GENERIC = (
    *_MONITORING,
    *_PLATFORM,
    *("db_client_", "envoy_", "executor_", "grpc_client_", "grpc_server_", "hikaricp_"),
    *("http_client_", "http_server_active_", "http_server_request_", "http_server_requests_"),
    *("istio_", "jdbc_", "kafka_", "logback_", "mysql_", "nginx_ingress_", "pg_", "redis_"),
    *("rpc_client_", "rpc_server_", "tomcat_", "traces_", "traefik_"),
)
_OF_TROUBLE = (Signal.ERRORS, Signal.QUEUE_LAG, Signal.DISK, Signal.CRASH)
_NO_MEASUREMENT = re.compile(
    r"_(bucket|created|info|labels|annotations)$|_seconds_max$|timestamp|uptime|(start|last)_\w*time"
    r"|scrape|exporter|_settings_|_variables_"
)
_PART = re.compile(r"_(bucket|sum|count|max|created)$")
_OUTGOING = re.compile(r"client|outbound|outgoing|upstream")
_LATENCIES = (Signal.LATENCY, Signal.CLIENT_LATENCY)
_ADDITIVE = (Signal.TRAFFIC, Signal.THROUGHPUT, Signal.CRASH)
ENDPOINT_LABELS = ("handler", "route", "path", "uri", "view", "endpoint")


def is_recorded(name: str) -> bool:
    return ":" in name


def recorded_kit(name: str, has_status: bool, dialect: Dialect) -> FamilyQueries | None:
    *levels, metric, operations = name.split(":")
    rated = _RATE.search(operations)
    blur = int(rated[1]) * _SECONDS[rated[2]] if rated and rated[1] else 0
    words = re.sub(r"_(total|bucket)\b|_per(?=_)", "", metric)
    meaning = meaning_of(f"{words}_{_RATE.sub('', operations)}")
    if (
        not meaning
        or blur > _SLOWEST_RATE
        or _PLATFORM_RULES.match(metric)
        or levels == ["cluster"]
    ):
        return None
    selector = f"{name}{{$where}}"
    forms = _forms(selector, metric, operations, replace(meaning, measure=name), bool(rated))
    if has_status and forms and forms[0][0].signal is Signal.TRAFFIC:
        labels = [label for label in STATUS_LABELS if label in dialect.labels]
        failed = total(" or ".join(f'{name}{{$where,{label}=~"5.."}}' for label in labels))
        ratio = f"({failed} or 0 * {total(selector)}) / {total(selector)}"
        forms.append((Meaning(Signal.ERRORS, f"error rate in {name}", Unit.RATIO), ratio))
    # Rules repeat what raw metrics say, so they count only where those are gone.
    slots = {Signal.CPU: "cpu", Signal.MEMORY: "memory"}
    probes = (
        Probe(one, query, slots.get(one.signal, any_slot(one.signal)), blur=blur)
        for one, query in forms
    )
    return FamilyQueries(name, _ANY_SERVICE, tuple(probes), selector) if forms else None


def _forms(
    selector: str, metric: str, operations: str, meaning: Meaning, rated: bool
) -> list[tuple[Meaning, str]]:
    worst = f"{'min' if meaning.good else 'max'} by ($by) ({selector})"
    derived = re.search(r"ratio|mean|avg|quantile|p\d\d", operations)
    if not rated or derived or meaning.unit is Unit.RATIO:
        return [(meaning, total(selector) if meaning.signal is Signal.TRAFFIC else worst)]
    if meaning.signal is Signal.CPU:
        return [(replace(meaning, unit=Unit.CORES), worst)]
    if metric.endswith("_bucket"):
        p99 = replace(meaning, measure=f"p99 of {meaning.measure}", quantile=0.99)
        return [(p99, f"histogram_quantile(0.99, {total(selector, 'le, $by')})")]
    if meaning.signal is Signal.LATENCY:
        traffic = Meaning(Signal.TRAFFIC, meaning.measure, Unit.PER_SECOND)
        return [(traffic, total(selector))] if metric.endswith("_count") else []
    unit = Unit.BYTES_PER_SECOND if meaning.unit is Unit.BYTES else Unit.PER_SECOND
    return [(replace(meaning, unit=unit), total(selector))]


def unclaimed(dialect: Dialect, claimed: Collection[str]) -> set[str]:
    bases = {_PART.sub("", name) for name in claimed}
    return {
        name
        for name in dialect.metrics - {"up"}
        if _PART.sub("", name) not in bases and not name.startswith(_NOT_GENERIC)
    }


def worth_a_look(dialect: Dialect, claimed: Collection[str]) -> list[str]:
    """The metrics that no query reads and that might show trouble, the likeliest first."""
    bases = {_PART.sub("", name) for name in claimed}

    def priority(name: str) -> int:
        subtype, meaning = subtype_of_unknown(name), meaning_of(name)
        telling = bool(meaning and meaning.signal in _OF_TROUBLE)
        if name.startswith(_PLATFORM):
            limit = subtype is Subtype.UNKNOWN_LIMIT and name.startswith(("kube", "container_"))
            return 3 if limit or telling else 0
        return 1 if subtype is Subtype.UNREAD_REQUESTS else 2 if telling else 4

    names = (
        name
        for name in dialect.metrics - {"up"}
        if _PART.sub("", name) not in bases
        if not (name.startswith(_MONITORING) or _NO_MEASUREMENT.search(name))
    )
    return sorted(filter(priority, names), key=lambda name: (priority(name), name))


def generic_kits(
    names: set[str], with_status: set[str], dialect: Dialect
) -> tuple[list[FamilyQueries], set[str]]:
    """The most telling signals first; and the names left unread.

    `with_status` are the metrics that have an HTTP status in a label.
    """
    kits: list[FamilyQueries] = []
    names = set(names)
    counters = sorted(with_status & names, key=lambda name: (name.endswith("_count"), name))
    for counter in counters:
        if counter in names and (family := _request_family(counter, names)):
            kits += kits_of(counter, family, dialect)
            names -= {counter, *(n for n in names if _PART.sub("", n) in family.duration)}
    others: list[FamilyQueries] = []
    unread = set()
    for name in sorted(names):
        if is_recorded(name):
            kit = recorded_kit(name, name in with_status, dialect)
            others += [kit] if kit else []
            unread |= set() if kit else {name}
            continue
        base = _PART.sub("", name)
        distribution = {f"{base}_sum", f"{base}_count"} <= names or f"{base}_bucket" in names
        meaning = meaning_of(base if distribution else name)
        # A total time means nothing without its count.
        lone_total = meaning and name.endswith("_total") and meaning.signal in _LATENCIES
        if not meaning or lone_total or (meaning.good and name.endswith("_total")):
            unread.add(base if distribution else name)
        elif probes := tuple(_probes(name, base if distribution else "", meaning, names)):
            witness = f"{base}_count" if distribution and f"{base}_count" in names else name
            others.append(FamilyQueries(name, _ANY_SERVICE, probes, f"{witness}{{$where}}"))
    others.sort(key=lambda kit: list(Signal).index(kit.probes[0].meaning.signal))
    return kits + others, unread


def _request_family(counter: str, names: set[str]) -> Family | None:
    if _OUTGOING.search(counter) or is_recorded(counter) or re.search("byte|size", counter):
        return None
    timers = [n.removesuffix("_count") for n in sorted(names) if n.endswith("_count")]
    timers = [n for n in timers if (m := meaning_of(n)) and m.signal is Signal.LATENCY]
    timers = [n for n in timers if re.search("_(seconds|milliseconds|ms)(_|$)", n)]
    if counter.removesuffix("_count") in timers:
        return Family(duration=(counter.removesuffix("_count"),), endpoint=ENDPOINT_LABELS)
    if _PART.search(counter) or not re.search("_total(_|$)|_requests$", counter):
        return None
    stem = re.split("_(?:request|response|call|total)", counter)[0]
    timers = [name for name in timers if name.startswith(stem) and "request" in name]
    return Family(requests=(counter,), duration=tuple(timers[:1]), endpoint=ENDPOINT_LABELS)


def _probes(name: str, base: str, meaning: Meaning, names: set[str]) -> Iterator[Probe]:
    if not base:
        yield _counter_probe(name, meaning) if name.endswith("_total") else _gauge(name, meaning)
        return
    if name == f"{base}_bucket":
        query = f"histogram_quantile(0.99, {total(rate(name), 'le, $by')})"
        yield Probe(replace(meaning, measure=f"p99 of {base}", quantile=0.99), query, base)
    elif name == f"{base}_sum" and f"{base}_bucket" not in names:
        query = f"{total(rate(name))} / {total(rate(f'{base}_count'))}"
        yield Probe(replace(meaning, measure=f"mean of {base}"), query, base)
    else:
        return
    if meaning.signal is Signal.LATENCY and f"{base}_count" in names:
        traffic = Meaning(Signal.TRAFFIC, f"rate of {base}", Unit.PER_SECOND)
        yield Probe(traffic, total(rate(f"{base}_count")), any_slot(Signal.TRAFFIC))


def _gauge(name: str, meaning: Meaning) -> Probe:
    worst = "sum" if meaning.signal in _ADDITIVE else "min" if meaning.good else "max"
    # Unlike a bare selector, this does not repeat a last value for five minutes.
    return Probe(meaning, f"{worst} by ($by) (last_over_time({name}{{$where}}[$step]))", name)


def _counter_probe(name: str, meaning: Meaning) -> Probe:
    if meaning.unit is Unit.SECONDS:
        unit = Unit.CORES if meaning.signal is Signal.CPU else Unit.UNKNOWN
    else:
        unit = Unit.BYTES_PER_SECOND if meaning.unit is Unit.BYTES else Unit.PER_SECOND
    slot = any_slot(Signal.TRAFFIC) if meaning.signal is Signal.TRAFFIC else name
    return Probe(replace(meaning, measure=f"rate of {name}", unit=unit), total(rate(name)), slot)
