"""Turns the labelled series of one service into its signals."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from opsagent.domain.signals import Floats, Signal
from opsagent.sources.files.metrics import arithmetic
from opsagent.sources.files.metrics.arithmetic import combined, ratio
from opsagent.sources.files.metrics.meanings import (
    DOWNTIME,
    ERROR_RATE,
    POOL_SIZES,
    POOL_USE,
    REJECTION_RATE,
    TRAFFIC,
    UNCLEAR,
    as_rate,
    counts_for,
    meaning_with,
)
from opsagent.sources.files.metrics.store import SampleStore, SeriesKey
from opsagent.sources.files.owners import first_of
from opsagent.sources.identity.spellings import POD_LABELS
from opsagent.sources.metric_names import Meaning
from opsagent.sources.statuses import (
    REJECTED,
    SUCCEEDED,
    is_redirect,
    may_hold_an_outcome,
    rejected_in,
)
from opsagent.sources.table import Column
from opsagent.util.units import Unit

_CUMULATIVE = ("_total", "_count", "_sum", "_bucket")
_STATUS_LABELS = (
    *("status", "code", "status_code", "http_status", "http_status_code"),
    *("http_response_status_code", "response_code"),
)
_FAILED = "5(?:\\d\\d|xx)|error|fail(?:ed|ure)"
_COUNTED = (Signal.TRAFFIC, Signal.ERRORS, Signal.THROUGHPUT)
_LATENCIES = (Signal.LATENCY, Signal.CLIENT_LATENCY)


class _SeriesGroup:
    """The series of one metric, on one grid."""

    def __init__(self, service: str, keys: Sequence[SeriesKey], store: SampleStore) -> None:
        self.service, self.keys, self._store = service, keys, store
        self.name = keys[0].metric
        self.meaning = meaning_with(self.name, next((k.unit for k in keys if k.unit), None))
        self.grid = arithmetic.common_grid(store.load(key)[0] for key in keys)
        self.cumulative = False

    def climbs(self) -> bool:
        return arithmetic.climbs(map(self._store.load, self.keys))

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
        rates = (arithmetic.rate(*one) if self.cumulative else one for one in series)
        return combined(rates, self.grid if grid is None else grid, how)

    def column(self, meaning: Meaning | None, values: Floats) -> Column:
        known = np.isfinite(values)
        smear = arithmetic.rate_steps(arithmetic.step_of(self.grid)) if self.cumulative else 1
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
    return family.column(
        replace(meaning, measure=measure, quantile=0.99), arithmetic.quantile(0.99, buckets)
    )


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
