"""Reads the metrics that no family covers, by the words in their names."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache

from opsagent.domain.signals import Signal, Subtype
from opsagent.sources.identity import SERVICE_LABELS
from opsagent.sources.metric_names import (
    Meaning,
    meaning_of,
    subtype_of_unknown,
    words_for,
    words_in,
)
from opsagent.sources.prometheus.catalogue import (
    Family,
    FamilyQueries,
    Probe,
    built_in_families,
)
from opsagent.sources.prometheus.promql import Dialect
from opsagent.sources.prometheus.request_metrics import is_about_a_store, is_about_calls_out
from opsagent.sources.prometheus.shapes import Shapes
from opsagent.sources.prometheus.statuses import HTTP_STATUS_LABELS
from opsagent.sources.prometheus.templates import any_slot, rate, total
from opsagent.util.units import DAY, HOUR, Unit

_RATE = re.compile(r"i?rate(?:_?(\d+)([smhdw]))?")
_UNIT_SECONDS = {"s": 1, "m": 60, "h": HOUR, "d": DAY, "w": 7 * DAY}
_MAX_RATE_SECONDS = 600  # an hour's average would only blur what a shorter rule shows
_PLATFORM_RULES = re.compile(r"apiserver|scheduler|kubelet|etcd|coredns|cluster_quantile|node_|slo")
_DEFAULT_FAMILY = Family()

# Consumer lag is reported by an exporter, but belongs to the group.
_GROUP_LABELS = ("consumergroup", "consumer_group", "group_id", "redpanda_group", "group")
_CONSUMER_GROUPS = Family(service=(*_GROUP_LABELS, *SERVICE_LABELS), replica=())
_MIN_CONSUMER_LAG = 100

_TROUBLE_SIGNALS = (Signal.ERRORS, Signal.QUEUE_LAG, Signal.DISK, Signal.CRASH)
_NO_MEASUREMENT = re.compile(
    r"_(bucket|created|info|labels|annotations)$|_seconds_max$|timestamp|uptime|(start|last)_\w*time"
    r"|scrape|exporter|_settings_|_variables_"
)
_PART_SUFFIX = re.compile(r"_(bucket|sum|count|max|created)$")
_LATENCIES = (Signal.LATENCY, Signal.CLIENT_LATENCY)
_ADDITIVE = (Signal.TRAFFIC, Signal.THROUGHPUT, Signal.CRASH)


def unclaimed(dialect: Dialect, claimed: Collection[str]) -> set[str]:
    """Return the metrics that no query reads. A histogram's parts are read together."""
    bases = {_PART_SUFFIX.sub("", name) for name in claimed}
    return {name for name in dialect.metrics - {"up"} if _PART_SUFFIX.sub("", name) not in bases}


def may_count_requests(name: str) -> bool:
    """Return whether a metric can be a service's own, and not some other software's."""
    if _is_recording_rule(name) or _begins_with(name, words_for("monitoring")):
        return False
    if not _begins_with(name, _catalogued_prefixes()):
        return True
    # An application may well call its own requests node_http_requests_total.
    runtime = _begins_with(name, words_for("platform")) and not name.startswith("kube")
    return runtime and not words_for("requests").isdisjoint(words_in(name))


def named_queries(names: Collection[str], shapes: Shapes) -> tuple[list[FamilyQueries], set[str]]:
    """Build queries from metric names, most useful signals first, and list the names left over."""
    dialect = shapes.dialect
    lags = list(_consumer_lags(names, dialect))
    names = {name for name in names if _is_read_by_name(name)} - {queries.name for queries in lags}
    others = lags
    unread = set()
    for name in sorted(names):
        if _is_recording_rule(name):
            queries = _recording_rule_queries(name, name in shapes.with_http_status, dialect)
            others += [queries] if queries else []
            unread |= set() if queries else {name}
            continue
        base = _PART_SUFFIX.sub("", name)
        distribution = {f"{base}_sum", f"{base}_count"} <= names or f"{base}_bucket" in names
        meaning = _own_meaning(base if distribution else name, name, shapes)
        # A total time means nothing without its count.
        lone_total = meaning and name.endswith("_total") and meaning.signal in _LATENCIES
        if not meaning or lone_total or (meaning.good and name.endswith("_total")):
            unread.add(base if distribution else name)
        elif probes := tuple(_probes(name, base if distribution else "", meaning, names)):
            presence = f"{base}_count" if distribution and f"{base}_count" in names else name
            others.append(FamilyQueries(name, _DEFAULT_FAMILY, probes, f"{presence}{{$where}}"))
    others.sort(key=lambda queries: list(Signal).index(queries.probes[0].meaning.signal))
    return others, unread


def unknown_metrics(dialect: Dialect, claimed: Collection[str]) -> list[str]:
    """Return the metrics that no query reads and that might show trouble, likeliest first."""

    def priority(name: str) -> int:
        subtype, meaning = subtype_of_unknown(name), meaning_of(name)
        shows_trouble = bool(meaning and meaning.signal in _TROUBLE_SIGNALS)
        if _begins_with(name, words_for("platform")):
            limit = subtype is Subtype.UNKNOWN_LIMIT and name.startswith(("kube", "container_"))
            return 3 if limit or shows_trouble else 0
        if subtype is Subtype.UNREAD_REQUESTS or shows_trouble:
            return 1 if subtype is Subtype.UNREAD_REQUESTS else 2
        # One exporter's hundreds of details must not crowd out an application's own metrics.
        return 5 if _begins_with(name, _catalogued_prefixes()) else 4

    names = (
        name
        for name in unclaimed(dialect, claimed)
        if not (_begins_with(name, words_for("monitoring")) or _NO_MEASUREMENT.search(name))
    )
    return sorted(filter(priority, names), key=lambda name: (priority(name), name))


def _begins_with(name: str, prefixes: Collection[str]) -> bool:
    first, *others = name.lower().split("_", 2)
    return first in prefixes or "_".join([first, *others[:1]]) in prefixes


@cache
def _catalogued_prefixes() -> frozenset[str]:
    """Return how the names begin of the software that the catalogue knows better than words do."""
    families = [f for f in built_in_families().values() if f.seen or f.signals or f.product]
    names = (name.lower().split("_") for family in families for name in family.metrics)
    prefixes = {"_".join(words[: 1 + (words[0] in words_for("shared"))]) for words in names}
    # Any application may begin a name with `http` or `latency`.
    return frozenset(prefixes - words_for("requests") - words_for("duration")) | words_for(
        "platform"
    )


def _is_read_by_name(name: str) -> bool:
    foreign = _begins_with(name, words_for("monitoring")) or "scrape" in name
    return not (foreign or _begins_with(name, _catalogued_prefixes()))


def _own_meaning(name: str, stored: str, shapes: Shapes) -> Meaning | None:
    """Return a name's meaning, without taking the calls that a service makes for its requests."""
    meaning = meaning_of(name)
    if not meaning or meaning.signal not in (Signal.TRAFFIC, Signal.LATENCY):
        return meaning
    outgoing = is_about_calls_out(name, stored in shapes.with_peer)
    if meaning.signal is Signal.TRAFFIC:
        return None if outgoing or is_about_a_store(name) else meaning
    return replace(meaning, signal=Signal.CLIENT_LATENCY) if outgoing else meaning


def _consumer_lags(names: Collection[str], dialect: Dialect) -> Iterator[FamilyQueries]:
    """Yield queries for the lag gauges of any exporter whose lag no family reads."""
    read = {"_".join(name.split("_")[:2]) for name in dialect.metrics - {*names} if "lag" in name}
    for name in sorted(name for name in names if "lag" in name and not _is_recording_rule(name)):
        words, meaning = set(words_in(name)), meaning_of(name)
        of_consumers = "lag" in words and words & {"consumer", "consumergroup"}
        if meaning and of_consumers and meaning.unit is Unit.COUNT and not _begins_with(name, read):
            read.add("_".join(name.split("_")[:2]))
            meaning = replace(meaning, subtype=Subtype.CONSUMER_LAG)
            probe = replace(_gauge_probe(name, meaning), slot="lag", above=_MIN_CONSUMER_LAG)
            yield FamilyQueries(name, _CONSUMER_GROUPS, (probe,), f"{name}{{$where}}")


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
        labels = [label for label in HTTP_STATUS_LABELS if label in dialect.labels]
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
    if meaning.signal is Signal.LATENCY and f"{base}_count" in names and not is_about_a_store(base):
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
