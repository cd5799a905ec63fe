"""Turns a service's raw series into rates, shares and quantiles, in total and for each part."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from opsagent.domain.signals import BACKGROUND, Floats, Signal, Subtype
from opsagent.sources.files.families import (
    FAILED,
    HTTP_STATUS,
    TOTAL,
    Family,
    Labels,
    Origin,
    with_statuses_joined,
)
from opsagent.sources.files.resampling import (
    Samples,
    averaged,
    looks_like_counter,
    quantile,
    ratio,
    step_of,
)
from opsagent.sources.identity import POD_LABELS
from opsagent.sources.in_memory import Column
from opsagent.sources.matchers import (
    REJECTED,
    SUCCEEDED,
    is_outcome_label,
    is_redirect,
    rejection_pattern,
)
from opsagent.sources.metric_names import Meaning, is_liveness, words_in
from opsagent.util.units import Unit

_TRAFFIC = Meaning(Signal.TRAFFIC, "traffic", Unit.PER_SECOND)
_ERROR_RATE = Meaning(Signal.ERRORS, "error rate", Unit.RATIO)
_REJECTION_RATE = Meaning(Signal.REJECTIONS, "rejection rate", Unit.RATIO)
_UNKNOWN_STATUS = Meaning(Signal.OTHER, "requests", Unit.PER_SECOND, subtype=Subtype.UNKNOWN_STATUS)
_DOWNTIME = Meaning(Signal.CRASH, "downtime", Unit.RATIO, subtype=Subtype.SCRAPES_FAIL)
_FAILED_ROWS = Meaning(Signal.ERRORS, "share of rows with a failed status", Unit.RATIO)
_BAD_STATE = re.compile(f"(?i){FAILED}|down|crit(?:ical)?|unhealthy|degraded|offline|failing|red")
_POOL_USE = Meaning(Signal.CONNECTION_POOL, "pool use", Unit.RATIO)
_POOL_SIZES = {
    "hikaricp_connections_active": "hikaricp_connections_max",
    "hikaricp_active_connections": "hikaricp_max_connections",
}

_COUNTER_SUFFIXES = ("_total", "_count", "_sum", "_bucket")
_COUNTED_SIGNALS = (Signal.TRAFFIC, Signal.ERRORS, Signal.THROUGHPUT)
_LATENCIES = (Signal.LATENCY, Signal.CLIENT_LATENCY)
_RATE_WORDS = frozenset(("rate", "throughput", "traffic"))
_AMOUNT_WORDS = frozenset(("bytes", "size", "seconds", "time", "sum", "bucket"))
_MAX_RATIO = 1.5  # a higher share of successes is a percentage
_SHARE_NAME = re.compile(r"(?i)rate|ratio|percent|pct|%|availab|uptime|sla")

# The label that reports use for a part, if it is not the file's own.
_PART_LABELS = {
    **dict.fromkeys(POD_LABELS, "pod"),
    **dict.fromkeys(("host", "hostname", "replica", "instance_id"), "instance"),
    **dict.fromkeys(("uri", "route", "path", "handler", "http_route", "operation"), "endpoint"),
}
_NO_PARTS = ("le", "quantile", "__name__")

Families = Mapping[str, Family]


def service_columns(loaded: Sequence[Family]) -> Iterator[Column]:
    """Yield the signals of one service, and those of its replicas, endpoints and other parts."""
    families = {family.name: family for family in with_statuses_joined(loaded)}
    for family in families.values():
        family.cumulative = _is_cumulative(family, families)
    has_errors = False
    for family in families.values():
        totals = list(_family_columns(family, families))
        has_errors |= any(c.meaning and c.meaning.signal is Signal.ERRORS for c in totals)
        yield from totals
        if any(map(_has_parts, totals)):
            yield from _part_columns(family, families)
    if not has_errors:
        yield from islice(filter(None, map(_failed_rows_column, families.values())), 1)


def _failed_rows_column(family: Family) -> Column | None:
    """Read a status that stands beside a measurement, as in a probe's `time,latency,status`."""
    names = [n for n in family.label_names if is_outcome_label(n) or n in ("state", "health")]
    if family.origin is Origin.EXPORTER or not names or family.cumulative:
        return None
    replicas: defaultdict[Labels, list[Samples]] = defaultdict(list)
    for labels, (times, _) in family.series.items():
        is_bad = any(name in names and _BAD_STATE.fullmatch(value) for name, value in labels)
        replica = tuple(pair for pair in labels if pair[0] not in names)
        replicas[replica].append((times, np.full(len(times), float(is_bad))))
    # Several statuses at one time split the measurement, and say nothing of how many failed.
    rows = [averaged(*np.hstack(parts)) for parts in replicas.values()]
    failed = family.grid.combine((times, np.floor(flags)) for times, flags in rows)
    total = family.grid.combine((times, np.ones(len(times))) for times, _ in rows)
    # A count such as retries may have rows only for failures.
    is_timed = family.meaning and family.meaning.signal is Signal.LATENCY
    if not ((failed > 0).any() and (is_timed or (failed < total).any())):
        return None
    return family.column(_FAILED_ROWS, ratio(failed, total))


def _has_parts(column: Column) -> bool:
    if not column.meaning:
        return not column.unusable
    return column.meaning.signal not in (BACKGROUND - {Signal.TRAFFIC}) | {Signal.OTHER}


def _part_columns(family: Family, families: Families) -> Iterator[Column]:
    """Yield the columns for each value of each label that tells the family's series apart."""
    base = family.name.removesuffix("_sum")
    partner = families.get(_POOL_SIZES.get(base, f"{base}_count"))
    whole = {name: other for name, other in families.items() if other is not partner}
    seen = []
    for label in sorted(family.label_names, key=lambda name: name not in POD_LABELS):
        if label in _NO_PARTS or (label in family.status_labels and _counts_requests(family)):
            continue
        groups = family.group_by([label])
        if len(groups) < 2 or (partition := set(map(tuple, groups.values()))) in seen:
            continue
        seen.append(partition)
        partners = partner.group_by([label]) if partner else {}
        for value, members in groups.items():
            related = whole
            if partner and value in partners:
                related = {**whole, partner.name: partner.only(partners[value])}
            labels = {_PART_LABELS.get(label, label): value or "(none)"}
            for column in filter(_has_parts, _family_columns(family.only(members), related)):
                yield column._replace(labels=labels, part=True)


def _is_cumulative(family: Family, families: Families) -> bool:
    name, signal = family.name, family.meaning and family.meaning.signal
    if family.origin is not Origin.EXPORTER:
        # rate() drops a metric's name, but so does sum(): only the values can tell.
        counts = signal in _COUNTED_SIGNALS and family.origin is Origin.TITLE
        counts |= "le" in family.label_names or bool(family.status_labels)
        counts &= signal in (None, *_COUNTED_SIGNALS) or "le" in family.label_names
        plausible = name.endswith(_COUNTER_SUFFIXES) or (counts and family.has_only_integers)
        is_rate = family.unit in (Unit.PER_SECOND, Unit.RATIO) or "per" in words_in(name)
        return plausible and not is_rate and looks_like_counter(family.series.values())
    if name.endswith("_count") and signal not in (*_LATENCIES, Signal.TRAFFIC):
        # `thread_count` is a gauge.
        return f"{name.removesuffix('_count')}_sum" in families or (
            signal in _COUNTED_SIGNALS and looks_like_counter(family.series.values())
        )
    return name.endswith(_COUNTER_SUFFIXES)


def _counts_requests(family: Family) -> bool:
    """Return whether the series count requests, or give their shares by status."""
    meaning = family.meaning
    if meaning and meaning.signal is not Signal.ERRORS:
        is_timer = meaning.signal is Signal.LATENCY and family.name.endswith("_count")
        return meaning.signal is Signal.TRAFFIC or is_timer
    if meaning and not meaning.good:
        return family.unit is Unit.RATIO and bool(family.with_status(HTTP_STATUS))
    if family.unit not in (None, Unit.PER_SECOND, Unit.COUNT, Unit.RATIO):
        return False
    # With statuses, a name such as "responses" or "count" is enough.
    has_both = family.with_status(SUCCEEDED) and family.with_status(FAILED)
    is_amount = _AMOUNT_WORDS.intersection(words_in(family.name))
    concurrent = has_both and sum(len(t) for t, _ in family.series.values()) > len(family.grid[0])
    return bool(family.with_status(HTTP_STATUS) or concurrent) and not is_amount


def _family_columns(family: Family, families: Families) -> Iterator[Column]:
    name, meaning = family.name, family.meaning
    base, _, part = name.rpartition("_")
    count = families.get(f"{base}_count")
    if is_liveness(name) and not meaning and family.highest <= 1:
        yield family.column(_DOWNTIME, 1 - family.values(operation=np.maximum))
    elif size := families.get(_POOL_SIZES.get(name, "")):
        yield family.column(_POOL_USE, ratio(family.values(), size.values_at(family)))
    elif meaning and "" not in family.group_by(["le"]):
        yield _p99_column(family, meaning)
    elif meaning and part == "sum" and (family.cumulative or count):
        if f"{base}_bucket" not in families:
            yield _mean_column(family, meaning, count)
    elif _counts_requests(family) and not family.status_labels:
        yield family.column(_traffic_meaning(family), family.values())
        yield from _outcome_columns(family)
    elif _counts_requests(family):
        yield from _share_columns(family) if _is_share(family) else _request_columns(family)
    elif not meaning and name not in _POOL_SIZES.values():
        yield family.column(None, family.values())
    elif meaning and (part != "count" or f"{base}_sum" not in families):
        level = _as_rate(meaning, name) if family.cumulative else meaning
        yield _gauge_column(family, level, families)


def _as_rate(meaning: Meaning, name: str) -> Meaning | None:
    if meaning.good or meaning.signal in _LATENCIES:
        return None  # such a total means nothing without its count
    if meaning.unit is Unit.SECONDS:
        unit = Unit.CORES if meaning.signal is Signal.CPU else Unit.UNKNOWN
    else:
        unit = Unit.BYTES_PER_SECOND if meaning.unit is Unit.BYTES else Unit.PER_SECOND
    return replace(meaning, measure=f"rate of {name}", unit=unit)


def _p99_column(family: Family, meaning: Meaning) -> Column:
    buckets = {}
    for bound, members in family.group_by(["le"]).items():
        try:
            buckets[float(bound.replace(",", "."))] = family.values(members)
        except ValueError:
            return _unusable_column(family)
    if len(buckets) < 2 or math.inf not in buckets:
        return _unusable_column(family)
    measure = "p99 latency" if meaning.signal is Signal.LATENCY else f"p99 of {family.name}"
    return family.column(replace(meaning, measure=measure, quantile=0.99), quantile(0.99, buckets))


def _mean_column(family: Family, meaning: Meaning, count: Family | None) -> Column:
    if not count or count.cumulative != family.cumulative:
        return _unusable_column(family)
    measure = "mean latency" if meaning.signal is Signal.LATENCY else f"mean of {family.name}"
    values = ratio(family.values(), count.values_at(family))
    return family.column(replace(meaning, measure=measure), values)


def _is_share(family: Family) -> bool:
    unit = family.meaning.unit if family.meaning and not family.meaning.good else family.unit
    return unit is Unit.RATIO and bool(family.status_labels)


def _share_columns(family: Family) -> Iterator[Column]:
    """Read series that each give the share of one status. The worst replica counts."""
    factor = family.meaning.factor if family.meaning else 1.0

    def shares(members: list[Labels]) -> list[Floats]:
        replicas = defaultdict(list)
        for labels in members:
            replicas[tuple(p for p in labels if p[0] not in family.status_labels)].append(labels)
        return [factor * family.values(group) for group in replicas.values()]

    rejected = family.with_status(rejection_pattern(family.name))
    if failed := family.with_status(FAILED):
        yield family.column(_ERROR_RATE, np.fmax.reduce(shares(failed)))
    elif family.with_status(SUCCEEDED):
        others = 1 - np.fmin.reduce(shares(list(family.series)))
        yield family.column(_ERROR_RATE, others.clip(0, 1))
    elif not rejected:
        yield _unusable_column(family)
    if rejected:
        yield family.column(_REJECTION_RATE, np.fmax.reduce(shares(rejected)))


def _traffic_meaning(family: Family) -> Meaning:
    meaning = family.meaning
    if family.cumulative or family.unit is Unit.PER_SECOND:
        is_named = meaning and meaning.signal is Signal.TRAFFIC and not family.cumulative
        return meaning if meaning and is_named else _TRAFFIC
    if not meaning or meaning.signal is not Signal.TRAFFIC:
        meaning = Meaning(Signal.TRAFFIC, family.name, Unit.UNKNOWN)
    is_count = family.unit is Unit.COUNT or (family.status_labels and family.has_only_integers)
    if meaning.unit is Unit.UNKNOWN and is_count and _RATE_WORDS.isdisjoint(words_in(family.name)):
        return replace(_TRAFFIC, factor=1 / step_of(family.grid.times))  # each row counts a step
    return meaning


def _request_columns(family: Family) -> Iterator[Column]:
    """Yield the traffic, and the shares that failed or were rejected."""
    traffic, failed = _traffic_meaning(family), family.with_status(FAILED)
    rejected = family.with_status(rejection_pattern(family.name))
    succeeded = family.with_status(SUCCEEDED)
    totals = family.with_status(TOTAL.removeprefix("|") if succeeded else TOTAL)
    if failed and not totals and {*failed, *rejected} == {*family.series}:
        # The query picked out the failures, so their share is not known.
        failures = replace(traffic, signal=Signal.ERRORS, measure="failed requests")
        yield family.column(failures, family.values(failed))
        return
    total = family.values(totals or None)
    if succeeded and failed and not totals:
        total[_lacks_successes(family.values(succeeded), family.values(failed))] = np.nan
    yield family.column(traffic, total)
    requests = total * traffic.factor if traffic.unit is Unit.PER_SECOND else None

    def amount(members: list[Labels]) -> Floats:
        return np.nan_to_num(family.values(members))

    def share(meaning: Meaning, part: Floats) -> Column:
        return family.column(meaning, ratio(part, total).clip(0, 1), requests)

    understood = {*succeeded, *rejected, *failed, *totals, *family.with_status(REJECTED)}
    unclear = [status for status, members in family.by_status.items() if {*members} - understood]
    for status in unclear:
        values = family.values(family.by_status[status]) * traffic.factor
        yield family.column(_UNKNOWN_STATUS, values)._replace(labels={"status": status or "(none)"})
    if totals and not failed:
        if succeeded:  # what the statuses leave of the total has failed
            yield share(_ERROR_RATE, total - amount([*family.series.keys() - {*totals}]))
    elif failed or all(is_redirect({"status": status}) for status in unclear):
        yield share(_ERROR_RATE, amount(failed))
    if rejected:
        yield share(_REJECTION_RATE, amount(rejected))


def _lacks_successes(successes: Floats, failures: Floats) -> NDArray[np.bool_]:
    """Tell a hole in the successes from an outage, in which the failures would rise."""
    missing = np.isnan(successes)
    usual = np.nan_to_num(failures[~missing]).mean() if not missing.all() else 0
    return missing & (failures <= 2 * usual)


def _outcome_columns(family: Family) -> Iterator[Column]:
    """Yield a column of unknown meaning for each value of a label that may hold the outcome."""
    for label in filter(is_outcome_label, family.label_names):
        for value, members in family.group_by([label]).items():
            column = family.column(None, family.values(members))
            yield column._replace(metric=f"{family.name} with {label}={value}", unusable=True)


def _gauge_column(family: Family, meaning: Meaning | None, families: Families) -> Column:
    """Sum counts and rates over the replicas. For anything else, take the worst replica."""
    if not meaning:
        return _unusable_column(family)
    # `error_rate` may be a fraction or a percentage, and either is weighted in the same way.
    is_share = meaning.unit is Unit.RATIO or (
        meaning.unit is Unit.UNKNOWN and "rate" in words_in(family.name)
    )
    if meaning.good or (meaning.signal is Signal.ERRORS and is_share):
        return _failure_column(family, meaning, families)
    if meaning.unit in (Unit.PER_SECOND, Unit.BYTES_PER_SECOND, Unit.COUNT):
        return family.column(meaning, family.values())
    if family.name.startswith("jvm_memory"):  # a heap is the sum of its pools
        replicas = family.group_by([*POD_LABELS, "instance"]).values()
        return family.column(meaning, np.fmax.reduce([family.values(heap) for heap in replicas]))
    return family.column(meaning, family.values(operation=np.maximum))


def _failure_column(family: Family, meaning: Meaning, families: Families) -> Column:
    """Return the share that failed: of all requests if the traffic is known, or else the worst."""
    factor, highest = meaning.factor, family.highest * meaning.factor
    if meaning.good:
        # Without a word such as "rate", 40 is more likely a count than a percentage.
        is_count = _MAX_RATIO < highest < 90 and not _SHARE_NAME.search(family.name)
        if meaning.unit is not Unit.RATIO or highest > 100.5 or is_count:
            return _unusable_column(family)
        factor /= 100 if highest > _MAX_RATIO else 1
    shares = {
        labels: (times, (1 - values * factor).clip(0, 1) if meaning.good else values * factor)
        for labels, (times, values) in family.series.items()
    }
    meaning, grid = replace(meaning, good=False, factor=1.0), family.grid
    if not (traffic := _matching_traffic(family, families)):
        return family.column(meaning, grid.combine(shares.values(), np.maximum))
    failures, weights = [], []
    for labels, (times, values) in shares.items():
        weight = np.interp(times, *traffic.series[labels])
        failures.append((times, values * weight))
        weights.append((times, weight))
    total, per_second = grid.combine(weights), _traffic_meaning(traffic)
    worst = grid.combine(shares.values(), np.maximum)  # failed requests may not count as traffic
    values = np.where(total > 0, ratio(grid.combine(failures), total), worst)
    is_known = (meaning.unit, per_second.unit) == (Unit.RATIO, Unit.PER_SECOND) and (
        total > 0
    ).all()
    return family.column(meaning, values, total * per_second.factor if is_known else None)


def _matching_traffic(family: Family, families: Families) -> Family | None:
    """Return the traffic that is split by the same labels as the family, if there is any."""
    for other in families.values() if family.label_names else ():
        is_traffic = other.meaning and other.meaning.signal is Signal.TRAFFIC
        if is_traffic and not other.cumulative and family.series.keys() <= other.series.keys():
            return other
    return None


def _unusable_column(family: Family) -> Column:
    return family.column(None, family.values())._replace(unusable=True)
