"""Turns raw series from files into rates, shares and quantiles."""

import math
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from opsagent.domain.signals import MAX_VALUE, Floats, Signal, Subtype, median
from opsagent.sources.files.input import Slot, SpillBuffer, check_series
from opsagent.sources.files.services import Owner, first_of, owner_from_labels, without_pod_suffix
from opsagent.sources.identity import NAMESPACE_LABELS, POD_LABELS
from opsagent.sources.in_memory import Column
from opsagent.sources.matchers import (
    REJECTED,
    SUCCEEDED,
    is_outcome_label,
    is_redirect,
    rejection_pattern,
)
from opsagent.sources.metric_names import Meaning, meaning_of
from opsagent.util.units import Span, Unit

# A step shorter than the scrape interval repeats samples, which would give rates of zero.
_RATE_SECONDS = 60

_MAX_PENDING_SAMPLES = 1_000_000
_NON_SERVICE_LABELS = (
    *("le", "quantile", "code", "status", "status_code"),
    *("method", "uri", "route", "path"),
)

_TRAFFIC = Meaning(Signal.TRAFFIC, "traffic", Unit.PER_SECOND)
_ERROR_RATE = Meaning(Signal.ERRORS, "error rate", Unit.RATIO)
_REJECTION_RATE = Meaning(Signal.REJECTIONS, "rejection rate", Unit.RATIO)
_UNKNOWN_STATUS = Meaning(Signal.OTHER, "requests", Unit.PER_SECOND, subtype=Subtype.UNKNOWN_STATUS)
_DOWNTIME = Meaning(Signal.CRASH, "downtime", Unit.RATIO, subtype=Subtype.SCRAPES_FAIL)
_POOL_USE = Meaning(Signal.CONNECTION_POOL, "pool use", Unit.RATIO)
_POOL_SIZES = {
    "hikaricp_connections_active": "hikaricp_connections_max",
    "hikaricp_active_connections": "hikaricp_max_connections",
}
_GENERIC_NAMES = {
    "hikaricp_connections_active": "pool_active",
    "hikaricp_active_connections": "pool_active",
    "hikaricp_connections_pending": "pool_pending_threads",
    "hikaricp_pending_threads": "pool_pending_threads",
    "hikaricp_connections_timeout_total": "pool_timeouts",
    "hikaricp_connection_timeout_total": "pool_timeouts",
    "process_cpu_usage": "cpu_ratio",
}

_COUNTER_SUFFIXES = ("_total", "_count", "_sum", "_bucket")
_STATUS_LABELS = (
    *("status", "code", "status_code", "http_status", "http_status_code"),
    *("http_response_status_code", "response_code"),
)
_FAILED = "5(?:\\d\\d|xx)|error|fail(?:ed|ure)"
_COUNTED_SIGNALS = (Signal.TRAFFIC, Signal.ERRORS, Signal.THROUGHPUT)
_LATENCIES = (Signal.LATENCY, Signal.CLIENT_LATENCY)

Samples = tuple[Floats, Floats]


class SeriesKey(NamedTuple):
    owner: Owner  # its name is empty if the file gives none
    metric: str
    unit: Unit | None = None  # set if the values were written with a unit
    # None for a finished rate or gauge. A series with labels may be a counter, or one of many.
    labels: tuple[tuple[str, str], ...] | None = None
    titled: bool = False  # the metric has no name, so the file's title stands in


def series_key(labels: Mapping[str, str], title: str) -> SeriesKey:
    name = labels.get("__name__", "")
    naming = labels
    if name.startswith(("container_", "kube_")) and first_of(labels, POD_LABELS):
        # Their `service` and `job` are those of the exporter.
        naming = {k: v for k, v in labels.items() if k in (*POD_LABELS, *NAMESPACE_LABELS)}
    if not (owner := owner_from_labels(naming)):
        # As after `sum by (upstream)`: the only label left names the service.
        others = [v for k, v in labels.items() if k not in (*_NON_SERVICE_LABELS, "__name__")]
        owner = Owner(without_pod_suffix(others[0]) if len(others) == 1 else "")
    return SeriesKey(owner, name or title, None, tuple(sorted(labels.items())), titled=not name)


class SampleStore:
    """Collects samples by series, and spills them to disk so that memory use stays flat."""

    def __init__(self) -> None:
        self.reading = ""  # the current file's name, for error messages
        self.samples = 0
        self._buffer = SpillBuffer()
        self._pending: dict[SeriesKey, array[float]] = {}
        self._slots: dict[SeriesKey, list[Slot]] = {}

    @property
    def keys(self) -> list[SeriesKey]:
        return list(self._slots)

    def add(self, key: SeriesKey, time: float, value: float) -> None:
        if not -MAX_VALUE < value < MAX_VALUE:  # also true for NaN
            return
        if (pairs := self._pending.get(key)) is None:
            pairs = self._pending[key] = array("d")
            self._slots.setdefault(key, [])
            check_series(len(self._slots), self.reading)
        pairs.append(time)
        pairs.append(value)
        self.samples += 1
        if not self.samples % _MAX_PENDING_SAMPLES:
            for pending_key, pairs in self._pending.items():
                self._slots[pending_key].append(self._buffer.put(pairs.tobytes()))
            self._pending.clear()

    def load(self, *keys: SeriesKey) -> tuple[Floats, Floats]:
        """Return times and values in order. Samples that share a time are averaged."""
        parts = []
        for key in keys:
            parts += [self._buffer.get(slot) for slot in self._slots[key]]
            parts.append(bytes(self._pending.get(key, b"")))
        flat = np.frombuffer(b"".join(parts))
        times, index = np.unique(flat[0::2], return_inverse=True)
        return times, np.bincount(index, flat[1::2]) / np.bincount(index)


class Columns:
    """The finished columns of all metric files, loaded one at a time."""

    def __init__(self, store: SampleStore, names: Mapping[Owner, str]) -> None:
        self._buffer = SpillBuffer()
        self._index: list[tuple[Column, Span, Slot]] = []
        empty = np.empty(0)
        for column in _all_columns(store, names):
            if len(column.times):
                span = Span(float(column.times[0]), float(column.times[-1]))
                slot = self._buffer.put(column.times.tobytes() + column.values.tobytes())
                self._index.append((column._replace(times=empty, values=empty), span, slot))

    @property
    def spans(self) -> list[Span]:
        return [span for _, span, _ in self._index]

    def services(self, span: Span) -> set[str]:
        return {column.service for column, extent, _ in self._index if extent.overlaps(span)}

    def within(self, span: Span) -> Iterator[Column]:
        for column, extent, slot in self._index:
            if extent.overlaps(span):
                times, values = np.frombuffer(self._buffer.get(slot)).reshape(2, -1)
                inside = (times >= span.start) & (times <= span.end)
                if inside.any():
                    yield column._replace(times=times[inside], values=values[inside])


def _all_columns(store: SampleStore, names: Mapping[Owner, str]) -> Iterator[Column]:
    plain: defaultdict[tuple[str, str], list[SeriesKey]] = defaultdict(list)
    labelled: defaultdict[str, list[SeriesKey]] = defaultdict(list)
    for key in store.keys:
        service = names[key.owner]
        (plain[service, key.metric] if key.labels is None else labelled[service]).append(key)
    for (service, metric), keys in sorted(plain.items()):
        unit = next((key.unit for key in keys if key.unit), None)
        yield Column(service, metric, *store.load(*keys), _meaning_with_unit(metric, unit))
    for service, keys in sorted(labelled.items()):
        yield from _signal_columns(service, keys, store)


class _SeriesGroup:
    """The series of one metric, on one grid."""

    def __init__(self, service: str, keys: Sequence[SeriesKey], store: SampleStore) -> None:
        self.service, self.keys, self._store = service, keys, store
        self.name = keys[0].metric
        self.meaning = _meaning_with_unit(self.name, next((k.unit for k in keys if k.unit), None))
        self.grid = _common_grid(store.load(key)[0] for key in keys)
        self.cumulative = False

    def looks_like_counter(self) -> bool:
        return _looks_like_counter(map(self._store.load, self.keys))

    def has_only_integers(self) -> bool:
        return not any((self._store.load(key)[1] % 1).any() for key in self.keys)

    def group_by(self, labels: Sequence[str]) -> dict[str, list[SeriesKey]]:
        groups = defaultdict(list)
        for key in self.keys:
            groups[first_of(dict(key.labels or ()), labels)].append(key)
        return groups

    def values(
        self, keys: Sequence[SeriesKey], operation: np.ufunc = np.add, grid: Floats | None = None
    ) -> Floats:
        series = map(self._store.load, keys)
        rates = (_rate(*samples) if self.cumulative else samples for samples in series)
        return _combine(rates, self.grid if grid is None else grid, operation)

    def column(self, meaning: Meaning | None, values: Floats) -> Column:
        known = np.isfinite(values)
        smear = _rate_steps(_step_of(self.grid)) if self.cumulative else 1
        return Column(self.service, self.name, self.grid[known], values[known], meaning, smear)


def _signal_columns(
    service: str, keys: Sequence[SeriesKey], store: SampleStore
) -> Iterator[Column]:
    """Turn the labelled series of one service into its signals."""
    groups = defaultdict(list)
    for key in filter(_is_relevant, keys):
        groups[key.metric].append(key)
    families = {name: _SeriesGroup(service, group, store) for name, group in sorted(groups.items())}
    for family in families.values():
        family.cumulative = _is_cumulative(family, families)
    for family in families.values():
        yield from _family_columns(family, families)


def _meaning_with_unit(name: str, unit: Unit | None) -> Meaning | None:
    """Return the metric's meaning. A unit beside the values overrides one in the name."""
    meaning = meaning_of(_GENERIC_NAMES.get(name, name))
    return replace(meaning, unit=unit, factor=1.0) if meaning and unit else meaning


def _as_rate(meaning: Meaning, name: str) -> Meaning | None:
    if meaning.good or meaning.signal in (Signal.LATENCY, Signal.CLIENT_LATENCY):
        return None  # such a total means nothing without its count
    if meaning.unit is Unit.SECONDS:
        unit = Unit.CORES if meaning.signal is Signal.CPU else Unit.UNKNOWN
    else:
        unit = Unit.BYTES_PER_SECOND if meaning.unit is Unit.BYTES else Unit.PER_SECOND
    return replace(meaning, measure=f"rate of {name}", unit=unit)


def _is_relevant(key: SeriesKey) -> bool:
    """Leave out health checks, which are not user traffic, and JVM memory outside the heap."""
    labels = dict(key.labels or ())
    area = labels.get("area") or labels.get("jvm_memory_type") or "heap"
    return area == "heap" and not labels.get("uri", "").startswith("/actuator")


def _is_cumulative(family: _SeriesGroup, families: dict[str, _SeriesGroup]) -> bool:
    name, signal = family.name, family.meaning and family.meaning.signal
    if family.keys[0].titled:
        # rate() drops a metric's name, but so does sum(): only the values can tell.
        may_count = signal in _COUNTED_SIGNALS or "" not in family.group_by(["le"])
        plausible = name.endswith(_COUNTER_SUFFIXES) or (may_count and family.has_only_integers())
        return plausible and family.looks_like_counter()
    if name.endswith("_count") and signal not in (*_LATENCIES, Signal.TRAFFIC):
        # `thread_count` is a gauge.
        return f"{name.removesuffix('_count')}_sum" in families or (
            signal in _COUNTED_SIGNALS and family.looks_like_counter()
        )
    return name.endswith(_COUNTER_SUFFIXES)


def _family_columns(family: _SeriesGroup, families: dict[str, _SeriesGroup]) -> Iterator[Column]:
    name, meaning = family.name, family.meaning
    base, _, part = name.rpartition("_")
    if name == "up":
        yield family.column(_DOWNTIME, 1 - family.values(family.keys, np.maximum))
    elif size := families.get(_POOL_SIZES.get(name, "")):
        capacity = size.values(size.keys, grid=family.grid)
        yield family.column(_POOL_USE, _ratio(family.values(family.keys), capacity))
    elif not meaning:
        if name not in _POOL_SIZES.values():
            yield family.column(None, family.values(family.keys))
    elif "" not in family.group_by(["le"]):
        yield _p99_column(family, meaning)
    elif part == "sum" and family.cumulative:
        if f"{base}_bucket" not in families:
            yield _mean_column(family, meaning, families.get(f"{base}_count"))
    elif meaning.signal is Signal.TRAFFIC or (part == "count" and meaning.signal is Signal.LATENCY):
        yield from _traffic_columns(family, meaning)
    elif part != "count" or f"{base}_sum" not in families:
        yield _gauge_column(family, _as_rate(meaning, name) if family.cumulative else meaning)


def _p99_column(family: _SeriesGroup, meaning: Meaning) -> Column:
    buckets = {}
    for bound, keys in family.group_by(["le"]).items():
        try:
            buckets[float(bound)] = family.values(keys)
        except ValueError:
            return _unusable_column(family)
    if len(buckets) < 2 or math.inf not in buckets:
        return _unusable_column(family)
    measure = "p99 latency" if meaning.signal is Signal.LATENCY else f"p99 of {family.name}"
    return family.column(replace(meaning, measure=measure, quantile=0.99), _quantile(0.99, buckets))


def _mean_column(family: _SeriesGroup, meaning: Meaning, count: _SeriesGroup | None) -> Column:
    if not count:
        return _unusable_column(family)
    measure = "mean latency" if meaning.signal is Signal.LATENCY else f"mean of {family.name}"
    values = _ratio(family.values(family.keys), count.values(count.keys, grid=family.grid))
    return family.column(replace(meaning, measure=measure), values)


def _traffic_columns(family: _SeriesGroup, meaning: Meaning) -> Iterator[Column]:
    total, by_status = family.values(family.keys), family.group_by(_STATUS_LABELS)
    is_plain = meaning.signal is Signal.TRAFFIC and not family.cumulative
    failed = _with_status(by_status, _FAILED)
    if len(failed) == len(family.keys):  # the query picked out the failures
        yield family.column(Meaning(Signal.ERRORS, "failed requests", Unit.PER_SECOND), total)
        return
    yield family.column(meaning if is_plain else _TRAFFIC, total)
    if "" in by_status:  # some other label may hold the outcome
        labels = {label for key in family.keys for label, _ in key.labels or ()}
        for label in filter(is_outcome_label, sorted(labels)):
            for value, keys in family.group_by([label]).items():
                column = family.column(None, family.values(keys))
                yield column._replace(metric=f"{family.name} with {label}={value}", unusable=True)
        return
    rejected = _with_status(by_status, rejection_pattern(family.name))
    understood = f"{SUCCEEDED}|{REJECTED}|{_FAILED}"
    unclear = [status for status in by_status if not re.fullmatch(understood, status, re.I)]
    for status in unclear:
        column = family.column(_UNKNOWN_STATUS, family.values(by_status[status]))
        yield column._replace(labels={"status": status})
    if failed or all(is_redirect({"status": status}) for status in unclear):
        yield family.column(_ERROR_RATE, _ratio(np.nan_to_num(family.values(failed)), total))
    if rejected:
        yield family.column(_REJECTION_RATE, _ratio(np.nan_to_num(family.values(rejected)), total))


def _with_status(by_status: Mapping[str, list[SeriesKey]], pattern: str) -> list[SeriesKey]:
    matching = (status for status in by_status if re.fullmatch(pattern, status, re.I))
    return [key for status in matching for key in by_status[status]]


def _gauge_column(family: _SeriesGroup, meaning: Meaning | None) -> Column:
    """Sum counts and rates over the replicas. For anything else, take the worst replica."""
    if not meaning:
        return _unusable_column(family)
    if meaning.unit in (Unit.PER_SECOND, Unit.BYTES_PER_SECOND, Unit.COUNT):
        return family.column(meaning, family.values(family.keys))
    if family.name.startswith("jvm_memory"):  # a heap is the sum of its pools
        replicas = family.group_by([*POD_LABELS, "instance"]).values()
        return family.column(meaning, np.fmax.reduce([family.values(keys) for keys in replicas]))
    worst = np.minimum if meaning.good else np.maximum
    return family.column(meaning, family.values(family.keys, worst))


def _unusable_column(family: _SeriesGroup) -> Column:
    return family.column(None, family.values(family.keys))._replace(unusable=True)


def _step_of(times: Floats) -> float:
    return median(np.diff(times)) if len(times) > 1 else float(_RATE_SECONDS)


def _rate_steps(step: float) -> int:
    return max(1, round(_RATE_SECONDS / step))


def _rate(times: Floats, values: Floats) -> Samples:
    """Return a counter's increase per second. After a reset, the whole new value counts."""
    growth = np.diff(values)
    total = np.concatenate([[0], np.cumsum(np.where(growth < 0, values[1:], growth))])
    now = np.arange(1, len(times))
    then = np.maximum(now - _rate_steps(_step_of(times)), 0)
    return times[now], (total[now] - total[then]) / (times[now] - times[then])


def _looks_like_counter(series: Iterable[Samples]) -> bool:
    """Return whether the series rise often and hardly ever fall."""
    rises = falls = longest = 0
    for _, values in series:
        growth = np.diff(values)
        rises, falls = rises + int((growth > 0).sum()), falls + int((growth < 0).sum())
        longest = max(longest, len(growth))
    return rises >= max(5, longest / 5) and falls <= rises / 10


def _common_grid(all_times: Iterable[Floats]) -> Floats:
    """Return the series' shared times, or one time per step if their scrapes are staggered."""
    union, steps, longest = np.empty(0), [], 0
    for times in all_times:
        union, longest = np.union1d(union, times), max(longest, len(times))
        if len(times) > 1:
            steps.append(_step_of(times))
    if not steps or len(union) < 1.5 * longest:
        return union
    cells = np.floor((union - union[0]) / min(steps) + 1e-6)
    return union[np.flatnonzero(np.append(np.diff(cells) > 0, True))]


def _combine(series: Iterable[Samples], grid: Floats, operation: np.ufunc = np.add) -> Floats:
    """Aggregate the series on the grid. The result is NaN where none has a recent sample."""
    result = np.full(len(grid), np.nan)
    for times, values in series:
        if len(times):
            latest = np.searchsorted(times, grid, side="right") - 1
            recent = (latest >= 0) & (grid - times[latest] < 1.5 * _step_of(times))
            aligned = np.where(recent, values[latest], np.nan)
            either = np.isnan(result) | ~recent
            result = np.where(either, np.fmax(result, aligned), operation(result, aligned))
    return result


def _ratio(part: Floats, total: Floats) -> Floats:
    return part / np.where(total > 0, total, np.nan)


def _quantile(fraction: float, buckets: Mapping[float, Floats]) -> Floats:
    """Interpolate within a bucket as Prometheus does, up to the last finite bound."""
    bounds = np.array(sorted(buckets))
    counts = np.maximum.accumulate(np.nan_to_num([buckets[bound] for bound in bounds]), axis=0)
    counts = np.vstack([np.zeros(counts.shape[1]), counts])
    edges = np.concatenate([[min(0, bounds[0])], bounds])
    edges[-1] = edges[-2] if np.isinf(edges[-1]) else edges[-1]
    rank, at = fraction * counts[-1], np.arange(counts.shape[1])
    upper = np.maximum((counts >= rank).argmax(axis=0), 1)
    below, above = counts[upper - 1, at], counts[upper, at]
    lower: Floats = edges[upper - 1]
    width: Floats = edges[upper] - lower
    return lower + width * _ratio(rank - below, above - below)
