"""Reads recording rules by their customary names: level:metric:operations."""

import re
from dataclasses import replace

from opsagent.domain.signals import Signal
from opsagent.sources.metric_names import Meaning, meaning_of
from opsagent.sources.prometheus.catalogue import STATUS_LABELS, Family
from opsagent.sources.prometheus.probes import FamilyQueries, Probe, any_slot, total
from opsagent.sources.prometheus.promql import Dialect
from opsagent.util.units import DAY, HOUR, Unit

_RATE = re.compile(r"i?rate(?:_?(\d+)([smhdw]))?")
_SECONDS = {"s": 1, "m": 60, "h": HOUR, "d": DAY, "w": 7 * DAY}
_SLOWEST_RATE = 600  # an hour's average would only blur what a shorter rule shows
_PLATFORM_RULES = re.compile(r"apiserver|scheduler|kubelet|etcd|coredns|cluster_quantile|node_|slo")
_ANY_SERVICE = Family()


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
