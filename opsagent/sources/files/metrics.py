"""Stores the series that files hold, and the columns that are worked out from them."""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opsagent.domain.signals import MAX_VALUE
from opsagent.sources.files.families import Family, Labels, Origin, meaning_with_unit
from opsagent.sources.files.input import Slot, SpillBuffer, check_series
from opsagent.sources.files.resampling import Samples, averaged
from opsagent.sources.files.services import Owner, first_of, owner_from_labels, without_pod_suffix
from opsagent.sources.files.signal_columns import service_columns
from opsagent.sources.identity import NAMESPACE_LABELS, POD_LABELS
from opsagent.sources.in_memory import Column
from opsagent.util.units import Span, Unit

_MAX_PENDING_SAMPLES = 1_000_000
_MAX_HARMLESS_SPREAD = 0.25  # of the higher value
_NON_SERVICE_LABELS = (
    *("le", "quantile", "code", "status", "status_code"),
    *("method", "uri", "route", "path"),
)


class SeriesKey(NamedTuple):
    owner: Owner  # its name is empty if the file gives none
    metric: str
    unit: Unit | None = None  # set if the values were written with a unit
    labels: Labels = ()
    origin: Origin = Origin.TABLE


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
    origin = Origin.EXPORTER if name else Origin.TITLE
    return SeriesKey(owner, name or title, None, tuple(sorted(labels.items())), origin)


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

    def load(self, *keys: SeriesKey) -> Samples:
        """Return times and values in order. Samples that share a time are averaged."""
        return averaged(*self._raw(keys))

    def has_conflicts(self, key: SeriesKey) -> bool:
        """Return whether samples that share a time differ so much that their mean could mislead."""
        times, values = self._raw([key] if key in self._slots else [])
        order = np.lexsort((values, times))
        times, values = times[order], np.abs(values[order])
        first = np.searchsorted(times, times)
        return bool((np.abs(values - values[first]) > _MAX_HARMLESS_SPREAD * values).any())

    def _raw(self, keys: Sequence[SeriesKey]) -> Samples:
        parts = []
        for key in keys:
            parts += [self._buffer.get(slot) for slot in self._slots[key]]
            parts.append(bytes(self._pending.get(key, b"")))
        flat = np.frombuffer(b"".join(parts))
        return flat[0::2], flat[1::2]


class Columns:
    """The finished columns of all metric files, loaded one at a time."""

    def __init__(self, store: SampleStore, names: Mapping[Owner, str]) -> None:
        self._buffer = SpillBuffer()
        self._index: list[tuple[Column, Span, Slot]] = []
        by_service = defaultdict(list)
        for key in filter(_is_relevant, store.keys):
            by_service[names[key.owner]].append(key)
        for service, keys in sorted(by_service.items()):
            for column in service_columns(list(_families(service, keys, store))):
                if len(column.times):
                    self._add(column)

    def _add(self, column: Column) -> None:
        rows = (column.times, column.values, column.requests)
        slot = self._buffer.put(b"".join(row.tobytes() for row in rows if row is not None))
        span, empty = Span(float(column.times[0]), float(column.times[-1])), np.empty(0)
        requests = None if column.requests is None else empty
        column = column._replace(times=empty, values=empty, requests=requests)
        self._index.append((column, span, slot))

    @property
    def spans(self) -> list[Span]:
        return [span for _, span, _ in self._index]

    def services(self, span: Span) -> set[str]:
        return {column.service for column, extent, _ in self._index if extent.overlaps(span)}

    def within(self, span: Span) -> Iterator[Column]:
        for column, extent, slot in self._index:
            if extent.overlaps(span):
                height = 2 if column.requests is None else 3
                rows = np.frombuffer(self._buffer.get(slot)).reshape(height, -1)
                first = np.searchsorted(rows[0], span.start)
                rows = rows[:, first : np.searchsorted(rows[0], span.end, side="right")].copy()
                if rows.size:
                    requests = None if column.requests is None else rows[2]
                    yield column._replace(times=rows[0], values=rows[1], requests=requests)


def _is_relevant(key: SeriesKey) -> bool:
    """Leave out health checks, which are not user traffic, and JVM memory outside the heap."""
    labels = dict(key.labels or ())
    area = labels.get("area") if "memory" in key.metric.lower() else None
    area = area or labels.get("jvm_memory_type") or "heap"
    return area == "heap" and not labels.get("uri", "").startswith("/actuator")


def _families(service: str, keys: Sequence[SeriesKey], store: SampleStore) -> Iterator[Family]:
    """Load one service's series by metric. Values in different units stay apart."""
    by_metric = defaultdict(list)
    for key in keys:
        by_metric[key.metric].append(key)
    for name, group in sorted(by_metric.items()):
        units: list[Unit | None] = [*dict.fromkeys(key.unit for key in group if key.unit)]
        # A bare value among values with a unit is in the unit that the metric's name gives.
        named = meaning_with_unit(name, None)
        factor = named.factor if named and units else 1.0
        for unit in units or [None]:
            by_labels: defaultdict[Labels, list[Samples]] = defaultdict(list)
            for key in group:
                if units and not key.unit and "unit" in dict(key.labels or ()):
                    continue  # an unknown unit, which a gap names
                if (key.unit or next(iter(units), None)) is unit:
                    times, values = store.load(key)
                    by_labels[key.labels or ()].append(
                        (times, values if key.unit else values * factor)
                    )
            series = {
                labels: averaged(*np.hstack(parts)) if parts[1:] else parts[0]
                for labels, parts in by_labels.items()
            }
            title = f"{name} in {unit}" if units[1:] and unit is not units[0] else name
            yield Family(service, title, unit, group[0].origin, series)
