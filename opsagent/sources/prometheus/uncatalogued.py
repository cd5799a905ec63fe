"""Reads the metrics that no family covers, by the words in their names."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace

from opsagent.domain.signals import Signal, Subtype
from opsagent.sources.metric_names import Meaning, meaning_of, subtype_of_unknown
from opsagent.sources.prometheus.catalogue import (
    STATUS_LABELS,
    Family,
    FamilyQueries,
    Probe,
)
from opsagent.sources.prometheus.promql import Dialect
from opsagent.sources.prometheus.templates import any_slot, family_queries, rate, total
from opsagent.util.units import DAY, HOUR, Unit

_RATE = re.compile(r"i?rate(?:_?(\d+)([smhdw]))?")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": HOUR, "d": DAY, "w": 7 * DAY}
_MAX_RATE_SECONDS = 600  # an hour's average would only blur what a shorter rule shows
_PLATFORM_RULES = re.compile(r"apiserver|scheduler|kubelet|etcd|coredns|cluster_quantile|node_|slo")
_DEFAULT_FAMILY = Family()

# The monitoring stack and the control plane are not services.
_MONITORING_PREFIXES = (
    *("ALERTS", "aggregator_", "alertmanager_", "alloy_", "apiserver_", "authentication_"),
    *("controller_runtime_", "coredns_", "cortex_", "etcd_", "grafana_", "kubeproxy_", "loki_"),
    *("net_conntrack_", "otelcol_", "prometheus_", "promhttp_", "promtail_", "rest_client_"),
    *("scrape_", "storage_operation_", "target_info", "tempo_", "thanos_", "vm_", "workqueue_"),
)
# Hosts, containers and runtimes have hundreds of metrics. The catalogue covers the useful ones.
_PLATFORM_PREFIXES = (
    *("container_", "go_", "jvm_", "kube_", "kubelet_", "machine_", "node_", "process_"),
    *("python_", "system_"),
)
# The catalogue describes these better than their names do.
_EXCLUDED_PREFIXES = (
    *_MONITORING_PREFIXES,
    *_PLATFORM_PREFIXES,
    *("db_client_", "envoy_", "executor_", "grpc_client_", "grpc_server_", "hikaricp_"),
    *("http_client_", "http_server_active_", "http_server_request_", "http_server_requests_"),
    *("istio_", "jdbc_", "kafka_", "logback_", "mysql_", "nginx_ingress_", "pg_", "redis_"),
    *("rpc_client_", "rpc_server_", "tomcat_", "traces_", "traefik_"),
)
_TROUBLE_SIGNALS = (Signal.ERRORS, Signal.QUEUE_LAG, Signal.DISK, Signal.CRASH)
_NO_MEASUREMENT = re.compile(
    r"_(bucket|created|info|labels|annotations)$|_seconds_max$|timestamp|uptime|(start|last)_\w*time"
    r"|scrape|exporter|_settings_|_variables_"
)
_PART_SUFFIX = re.compile(r"_(bucket|sum|count|max|created)$")
_OUTGOING = re.compile(r"client|outbound|outgoing|upstream")
_LATENCIES = (Signal.LATENCY, Signal.CLIENT_LATENCY)
_ADDITIVE = (Signal.TRAFFIC, Signal.THROUGHPUT, Signal.CRASH)
ENDPOINT_LABELS = ("handler", "route", "path", "uri", "view", "endpoint")


def unclaimed(dialect: Dialect, claimed: Collection[str]) -> set[str]:
    """Return the metrics that no family covers and that may be read by their names."""
    bases = {_PART_SUFFIX.sub("", name) for name in claimed}
    return {
        name
        for name in dialect.metrics - {"up"}
        if _PART_SUFFIX.sub("", name) not in bases and not name.startswith(_EXCLUDED_PREFIXES)
    }


def generic_queries(
    names: set[str], with_status: set[str], dialect: Dialect
) -> tuple[list[FamilyQueries], set[str]]:
    """Build queries from metric names, most useful signals first, and list the names left over.

    `with_status` holds the metrics that have an HTTP status in a label.
    """
    query_sets: list[FamilyQueries] = []
    names = set(names)
    counters = sorted(with_status & names, key=lambda name: (name.endswith("_count"), name))
    for counter in counters:
        if counter in names and (family := _request_family(counter, names)):
            query_sets += family_queries(counter, family, dialect)
            names -= {counter, *(n for n in names if _PART_SUFFIX.sub("", n) in family.duration)}
    others: list[FamilyQueries] = []
    unread = set()
    for name in sorted(names):
        if _is_recording_rule(name):
            queries = _recording_rule_queries(name, name in with_status, dialect)
            others += [queries] if queries else []
            unread |= set() if queries else {name}
            continue
        base = _PART_SUFFIX.sub("", name)
        distribution = {f"{base}_sum", f"{base}_count"} <= names or f"{base}_bucket" in names
        meaning = meaning_of(base if distribution else name)
        # A total time means nothing without its count.
        lone_total = meaning and name.endswith("_total") and meaning.signal in _LATENCIES
        if not meaning or lone_total or (meaning.good and name.endswith("_total")):
            unread.add(base if distribution else name)
        elif probes := tuple(_probes(name, base if distribution else "", meaning, names)):
            presence = f"{base}_count" if distribution and f"{base}_count" in names else name
            others.append(FamilyQueries(name, _DEFAULT_FAMILY, probes, f"{presence}{{$where}}"))
    others.sort(key=lambda queries: list(Signal).index(queries.probes[0].meaning.signal))
    return query_sets + others, unread


def unknown_metrics(dialect: Dialect, claimed: Collection[str]) -> list[str]:
    """Return the metrics that no query reads and that might show trouble, likeliest first."""
    bases = {_PART_SUFFIX.sub("", name) for name in claimed}

    def priority(name: str) -> int:
        subtype, meaning = subtype_of_unknown(name), meaning_of(name)
        shows_trouble = bool(meaning and meaning.signal in _TROUBLE_SIGNALS)
        if name.startswith(_PLATFORM_PREFIXES):
            limit = subtype is Subtype.UNKNOWN_LIMIT and name.startswith(("kube", "container_"))
            return 3 if limit or shows_trouble else 0
        return 1 if subtype is Subtype.UNREAD_REQUESTS else 2 if shows_trouble else 4

    names = (
        name
        for name in dialect.metrics - {"up"}
        if _PART_SUFFIX.sub("", name) not in bases
        if not (name.startswith(_MONITORING_PREFIXES) or _NO_MEASUREMENT.search(name))
    )
    return sorted(filter(priority, names), key=lambda name: (priority(name), name))


def _is_recording_rule(name: str) -> bool:
    return ":" in name


def _recording_rule_queries(name: str, has_status: bool, dialect: Dialect) -> FamilyQueries | None:
    """Build the queries for a recording rule named level:metric:operations, if it is of use."""
    *levels, metric, operations = name.split(":")
    rated = _RATE.search(operations)
    blur = int(rated[1]) * _UNIT_SECONDS[rated[2]] if rated and rated[1] else 0
    words = re.sub(r"_(total|bucket)\b|_per(?=_)", "", metric)
    meaning = meaning_of(f"{words}_{_RATE.sub('', operations)}")
    if (
        not meaning
        or blur > _MAX_RATE_SECONDS
        or _PLATFORM_RULES.match(metric)
        or levels == ["cluster"]
    ):
        return None
    selector = f"{name}{{$where}}"
    forms = _recording_rule_forms(
        selector, metric, operations, replace(meaning, measure=name), bool(rated)
    )
    if has_status and forms and forms[0][0].signal is Signal.TRAFFIC:
        labels = [label for label in STATUS_LABELS if label in dialect.labels]
        failed = total(" or ".join(f'{name}{{$where,{label}=~"5.."}}' for label in labels))
        ratio = f"({failed} or 0 * {total(selector)}) / {total(selector)}"
        forms.append((Meaning(Signal.ERRORS, f"error rate in {name}", Unit.RATIO), ratio))
    # Recording rules duplicate raw metrics, so they are used only if those are missing.
    slots = {Signal.CPU: "cpu", Signal.MEMORY: "memory"}
    probes = (
        Probe(form, query, slots.get(form.signal, any_slot(form.signal)), blur=blur)
        for form, query in forms
    )
    return FamilyQueries(name, _DEFAULT_FAMILY, tuple(probes), selector) if forms else None


def _recording_rule_forms(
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


def _request_family(counter: str, names: set[str]) -> Family | None:
    """Make up a family for a counter of incoming requests, with its histogram if it has one."""
    if _OUTGOING.search(counter) or _is_recording_rule(counter) or re.search("byte|size", counter):
        return None
    timers = [n.removesuffix("_count") for n in sorted(names) if n.endswith("_count")]
    timers = [n for n in timers if (m := meaning_of(n)) and m.signal is Signal.LATENCY]
    timers = [n for n in timers if re.search("_(seconds|milliseconds|ms)(_|$)", n)]
    if counter.removesuffix("_count") in timers:
        return Family(duration=(counter.removesuffix("_count"),), endpoint=ENDPOINT_LABELS)
    if _PART_SUFFIX.search(counter) or not re.search("_total(_|$)|_requests$", counter):
        return None
    stem = re.split("_(?:request|response|call|total)", counter)[0]
    timers = [name for name in timers if name.startswith(stem) and "request" in name]
    return Family(requests=(counter,), duration=tuple(timers[:1]), endpoint=ENDPOINT_LABELS)


def _probes(name: str, base: str, meaning: Meaning, names: set[str]) -> Iterator[Probe]:
    if not base:
        yield (
            _counter_probe(name, meaning)
            if name.endswith("_total")
            else _gauge_probe(name, meaning)
        )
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


def _gauge_probe(name: str, meaning: Meaning) -> Probe:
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
