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
from opsagent.sources.files.services import Owner, first_of, owner_in, plain_name
from opsagent.sources.identity import NAMESPACE_LABELS, POD_LABELS
from opsagent.sources.in_memory import Column
from opsagent.sources.matchers import (
    REJECTED,
    SUCCEEDED,
    is_redirect,
    may_hold_an_outcome,
    rejected_in,
)
from opsagent.sources.metric_names import Meaning, meaning_of
from opsagent.util.units import Span, Unit

# A step shorter than the scrape interval repeats samples, which would give rates of zero.
_RATE_SECONDS = 60

_MAX_WAITING = 1_000_000
_NOT_A_NAME = ("le", "quantile", "code", "status", "status_code", "method", "uri", "route", "path")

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

_CUMULATIVE = ("_total", "_count", "_sum", "_bucket")
_STATUS_LABELS = (
    *("status", "code", "status_code", "http_status", "http_status_code"),
    *("http_response_status_code", "response_code"),
)
_FAILED = "5(?:\\d\\d|xx)|error|fail(?:ed|ure)"
_COUNTED = (Signal.TRAFFIC, Signal.ERRORS, Signal.THROUGHPUT)
_LATENCIES = (Signal.LATENCY, Signal.CLIENT_LATENCY)

Samples = tuple[Floats, Floats]


def step_of(times: Floats) -> float:
    return median(np.diff(times)) if len(times) > 1 else float(_RATE_SECONDS)


def rate_steps(step: float) -> int:
    return max(1, round(_RATE_SECONDS / step))


def rate(times: Floats, values: Floats) -> Samples:
    """A second. After a reset, all of the new value is growth."""
    growth = np.diff(values)
    total = np.concatenate([[0], np.cumsum(np.where(growth < 0, values[1:], growth))])
    now = np.arange(1, len(times))
    then = np.maximum(now - rate_steps(step_of(times)), 0)
    return times[now], (total[now] - total[then]) / (times[now] - times[then])


def climbs(series: Iterable[Samples]) -> bool:
    """Whether these rise as counters do: often, and with hardly a fall."""
    rises = falls = most = 0
    for _, values in series:
        growth = np.diff(values)
        rises, falls = rises + int((growth > 0).sum()), falls + int((growth < 0).sum())
        most = max(most, len(growth))
    return rises >= max(5, most / 5) and falls <= rises / 10


def common_grid(all_times: Iterable[Floats]) -> Floats:
    """The times themselves after a range query; one for each step where scrapes are staggered."""
    union, steps, longest = np.empty(0), [], 0
    for times in all_times:
        union, longest = np.union1d(union, times), max(longest, len(times))
        if len(times) > 1:
            steps.append(step_of(times))
    if not steps or len(union) < 1.5 * longest:
        return union
    cells = np.floor((union - union[0]) / min(steps) + 1e-6)
    return union[np.flatnonzero(np.append(np.diff(cells) > 0, True))]


def combined(series: Iterable[Samples], grid: Floats, how: np.ufunc = np.add) -> Floats:
    """NaN where no series has a recent sample."""
    result = np.full(len(grid), np.nan)
    for times, values in series:
        if len(times):
            latest = np.searchsorted(times, grid, side="right") - 1
            recent = (latest >= 0) & (grid - times[latest] < 1.5 * step_of(times))
            own = np.where(recent, values[latest], np.nan)
            either = np.isnan(result) | ~recent
            result = np.where(either, np.fmax(result, own), how(result, own))
    return result


def ratio(part: Floats, whole: Floats) -> Floats:
    return part / np.where(whole > 0, whole, np.nan)


def quantile(share: float, buckets: Mapping[float, Floats]) -> Floats:
    """Linear inside a bucket. Past the last finite bound, that bound."""
    bounds = np.array(sorted(buckets))
    counts = np.maximum.accumulate(np.nan_to_num([buckets[bound] for bound in bounds]), axis=0)
    counts = np.vstack([np.zeros(counts.shape[1]), counts])
    edges = np.concatenate([[min(0, bounds[0])], bounds])
    edges[-1] = edges[-2] if np.isinf(edges[-1]) else edges[-1]
    rank, at = share * counts[-1], np.arange(counts.shape[1])
    upper = np.maximum((counts >= rank).argmax(axis=0), 1)
    below, above = counts[upper - 1, at], counts[upper, at]
    lower: Floats = edges[upper - 1]
    width: Floats = edges[upper] - lower
    return lower + width * ratio(rank - below, above - below)


class SeriesKey(NamedTuple):
    owner: Owner  # with no name where the file gives none
    metric: str
    unit: Unit | None = None  # where the values were written with one
    # None for a finished rate or gauge. A series with labels may be a counter, or one of many.
    labels: tuple[tuple[str, str], ...] | None = None
    titled: bool = False  # the metric's name is only that of the file


def series_key(labels: Mapping[str, str], title: str) -> SeriesKey:
    name = labels.get("__name__", "")
    naming = labels
    if name.startswith(("container_", "kube_")) and first_of(labels, POD_LABELS):
        # Their `service` and `job` are those of the exporter.
        naming = {k: v for k, v in labels.items() if k in (*POD_LABELS, *NAMESPACE_LABELS)}
    if not (owner := owner_in(naming)):
        # As after `sum by (upstream)`: a lone label is what the query tells apart.
        others = [v for k, v in labels.items() if k not in (*_NOT_A_NAME, "__name__")]
        owner = Owner(plain_name(others[0]) if len(others) == 1 else "")
    return SeriesKey(owner, name or title, None, tuple(sorted(labels.items())), titled=not name)


class SampleStore:
    def __init__(self) -> None:
        self.reading = ""  # the file, for a message
        self.samples = 0
        self._shelf = SpillBuffer()
        self._waiting: dict[SeriesKey, array[float]] = {}
        self._shelved: dict[SeriesKey, list[Slot]] = {}

    @property
    def keys(self) -> list[SeriesKey]:
        return list(self._shelved)

    def add(self, key: SeriesKey, time: float, value: float) -> None:
        if not -MAX_VALUE < value < MAX_VALUE:  # also true for NaN
            return
        if (pairs := self._waiting.get(key)) is None:
            pairs = self._waiting[key] = array("d")
            self._shelved.setdefault(key, [])
            check_series(len(self._shelved), self.reading)
        pairs.append(time)
        pairs.append(value)
        self.samples += 1
        if not self.samples % _MAX_WAITING:
            for waiting, pairs in self._waiting.items():
                self._shelved[waiting].append(self._shelf.put(pairs.tobytes()))
            self._waiting.clear()

    def load(self, *keys: SeriesKey) -> tuple[Floats, Floats]:
        """Sorted by time. Samples that share a time, as those of replicas do, are averaged."""
        parts = []
        for key in keys:
            parts += [self._shelf.get(slot) for slot in self._shelved[key]]
            parts.append(bytes(self._waiting.get(key, b"")))
        flat = np.frombuffer(b"".join(parts))
        times, index = np.unique(flat[0::2], return_inverse=True)
        return times, np.bincount(index, flat[1::2]) / np.bincount(index)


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


class _SeriesGroup:
    """The series of one metric, on one grid."""

    def __init__(self, service: str, keys: Sequence[SeriesKey], store: SampleStore) -> None:
        self.service, self.keys, self._store = service, keys, store
        self.name = keys[0].metric
        self.meaning = meaning_with(self.name, next((k.unit for k in keys if k.unit), None))
        self.grid = common_grid(store.load(key)[0] for key in keys)
        self.cumulative = False

    def climbs(self) -> bool:
        return climbs(map(self._store.load, self.keys))

    def is_whole(self) -> bool:
        return not any((self._store.load(key)[1] % 1).any() for key in self.keys)

    def by(self, labels: Sequence[str]) -> dict[str, list[SeriesKey]]:
        groups = defaultdict(list)
        for key in self.keys:
            groups[first_of(dict(key.labels or ()), labels)].append(key)
        return groups

    def values(
        self, keys: Sequence[SeriesKey], how: np.ufunc = np.add, grid: Floats | None = None
    ) -> Floats:
        series = map(self._store.load, keys)
        rates = (rate(*one) if self.cumulative else one for one in series)
        return combined(rates, self.grid if grid is None else grid, how)

    def column(self, meaning: Meaning | None, values: Floats) -> Column:
        known = np.isfinite(values)
        smear = rate_steps(step_of(self.grid)) if self.cumulative else 1
        return Column(self.service, self.name, self.grid[known], values[known], meaning, smear)


def derive(service: str, keys: Sequence[SeriesKey], store: SampleStore) -> Iterator[Column]:
    groups = defaultdict(list)
    for key in filter(counts_for, keys):
        groups[key.metric].append(key)
    families = {name: _SeriesGroup(service, own, store) for name, own in sorted(groups.items())}
    for family in families.values():
        family.cumulative = _is_cumulative(family, families)
    for family in families.values():
        yield from _columns(family, families)


def _is_cumulative(family: _SeriesGroup, families: dict[str, _SeriesGroup]) -> bool:
    name, signal = family.name, family.meaning and family.meaning.signal
    if family.keys[0].titled:
        # rate() drops a metric's name, but so does sum(): only the values can tell.
        may_count = signal in _COUNTED or "" not in family.by(["le"])
        return (name.endswith(_CUMULATIVE) or (may_count and family.is_whole())) and family.climbs()
    if name.endswith("_count") and signal not in (*_LATENCIES, Signal.TRAFFIC):
        # `thread_count` is a gauge.
        return f"{name.removesuffix('_count')}_sum" in families or (
            signal in _COUNTED and family.climbs()
        )
    return name.endswith(_CUMULATIVE)


def _columns(family: _SeriesGroup, families: dict[str, _SeriesGroup]) -> Iterator[Column]:
    name, meaning = family.name, family.meaning
    base, _, part = name.rpartition("_")
    if name == "up":
        yield family.column(DOWNTIME, 1 - family.values(family.keys, np.maximum))
    elif size := families.get(POOL_SIZES.get(name, "")):
        most = size.values(size.keys, grid=family.grid)
        yield family.column(POOL_USE, ratio(family.values(family.keys), most))
    elif not meaning:
        if name not in POOL_SIZES.values():
            yield family.column(None, family.values(family.keys))
    elif "" not in family.by(["le"]):
        yield _quantile(family, meaning)
    elif part == "sum" and family.cumulative:
        if f"{base}_bucket" not in families:
            yield _mean(family, meaning, families.get(f"{base}_count"))
    elif meaning.signal is Signal.TRAFFIC or (part == "count" and meaning.signal is Signal.LATENCY):
        yield from _traffic(family, meaning)
    elif part != "count" or f"{base}_sum" not in families:
        yield _level(family, as_rate(meaning, name) if family.cumulative else meaning)


def _quantile(family: _SeriesGroup, meaning: Meaning) -> Column:
    buckets = {}
    for bound, keys in family.by(["le"]).items():
        try:
            buckets[float(bound)] = family.values(keys)
        except ValueError:
            return _unread(family)
    if len(buckets) < 2 or math.inf not in buckets:
        return _unread(family)
    measure = "p99 latency" if meaning.signal is Signal.LATENCY else f"p99 of {family.name}"
    return family.column(replace(meaning, measure=measure, quantile=0.99), quantile(0.99, buckets))


def _mean(family: _SeriesGroup, meaning: Meaning, count: _SeriesGroup | None) -> Column:
    if not count:
        return _unread(family)
    measure = "mean latency" if meaning.signal is Signal.LATENCY else f"mean of {family.name}"
    values = ratio(family.values(family.keys), count.values(count.keys, grid=family.grid))
    return family.column(replace(meaning, measure=measure), values)


def _traffic(family: _SeriesGroup, meaning: Meaning) -> Iterator[Column]:
    whole, by_status = family.values(family.keys), family.by(_STATUS_LABELS)
    is_plain = meaning.signal is Signal.TRAFFIC and not family.cumulative
    failed = [key for status, own in by_status.items() if _is(_FAILED, status) for key in own]
    if len(failed) == len(family.keys):  # the query picked out the failures
        yield family.column(Meaning(Signal.ERRORS, "failed requests", Unit.PER_SECOND), whole)
        return
    yield family.column(meaning if is_plain else TRAFFIC, whole)
    if "" in by_status:  # some other label may tell how they ended
        for label in sorted({k for key in family.keys for k, _ in key.labels or ()}):
            for value, keys in family.by([label]).items() if may_hold_an_outcome(label) else ():
                column = family.column(None, family.values(keys))
                yield column._replace(metric=f"{family.name} with {label}={value}", unusable=True)
        return
    rejected = [
        key for one, own in by_status.items() if _is(rejected_in(family.name), one) for key in own
    ]
    understood = f"{SUCCEEDED}|{REJECTED}|{_FAILED}"
    unclear = {status: own for status, own in by_status.items() if not _is(understood, status)}
    for status, own in unclear.items():
        yield family.column(UNCLEAR, family.values(own))._replace(labels={"status": status})
    if failed or all(is_redirect({"status": status}) for status in unclear):
        yield family.column(ERROR_RATE, ratio(np.nan_to_num(family.values(failed)), whole))
    if rejected:
        yield family.column(REJECTION_RATE, ratio(np.nan_to_num(family.values(rejected)), whole))


def _is(pattern: str, status: str) -> bool:
    return bool(re.fullmatch(pattern, status, re.IGNORECASE))


def _level(family: _SeriesGroup, meaning: Meaning | None) -> Column:
    """What is counted adds up; of anything else, the worst replica counts."""
    if not meaning:
        return _unread(family)
    if meaning.unit in (Unit.PER_SECOND, Unit.BYTES_PER_SECOND, Unit.COUNT):
        return family.column(meaning, family.values(family.keys))
    if family.name.startswith("jvm_memory"):  # a heap is the sum of its pools
        replicas = family.by([*POD_LABELS, "instance"]).values()
        return family.column(meaning, np.fmax.reduce([family.values(own) for own in replicas]))
    worst = np.minimum if meaning.good else np.maximum
    return family.column(meaning, family.values(family.keys, worst))


def _unread(family: _SeriesGroup) -> Column:
    return family.column(None, family.values(family.keys))._replace(unusable=True)


class Columns:
    def __init__(self, store: SampleStore, names: Mapping[Owner, str]) -> None:
        self._shelf = SpillBuffer()
        self._index: list[tuple[Column, Span, Slot]] = []
        nothing = np.empty(0)
        for column in _finished(store, names):
            if len(column.times):
                span = Span(float(column.times[0]), float(column.times[-1]))
                slot = self._shelf.put(column.times.tobytes() + column.values.tobytes())
                self._index.append((column._replace(times=nothing, values=nothing), span, slot))

    @property
    def spans(self) -> list[Span]:
        return [span for _, span, _ in self._index]

    def services(self, span: Span) -> set[str]:
        return {column.service for column, own, _ in self._index if own.overlaps(span)}

    def within(self, span: Span) -> Iterator[Column]:
        for column, own, slot in self._index:
            if own.overlaps(span):
                times, values = np.frombuffer(self._shelf.get(slot)).reshape(2, -1)
                inside = (times >= span.start) & (times <= span.end)
                if inside.any():
                    yield column._replace(times=times[inside], values=values[inside])


def _finished(store: SampleStore, names: Mapping[Owner, str]) -> Iterator[Column]:
    plain: defaultdict[tuple[str, str], list[SeriesKey]] = defaultdict(list)
    labelled: defaultdict[str, list[SeriesKey]] = defaultdict(list)
    for key in store.keys:
        service = names[key.owner]
        (plain[service, key.metric] if key.labels is None else labelled[service]).append(key)
    for (service, metric), keys in sorted(plain.items()):
        unit = next((key.unit for key in keys if key.unit), None)
        yield Column(service, metric, *store.load(*keys), meaning_with(metric, unit))
    for service, keys in sorted(labelled.items()):
        yield from derive(service, keys, store)
