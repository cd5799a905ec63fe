"""Counts the requests in log files, in memory that does not grow with their number."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from opsagent.analysis.logs.access import AccessLayout
from opsagent.domain.signals import Series
from opsagent.sources.request_series import QUANTILES, RequestTally
from opsagent.util.units import Span, Unit

# Durations go into buckets that each begin 1% above the last, from a microsecond up.
_BUCKET_WIDTH, _SMALLEST, _BUCKETS = np.log(1.01), 1e-6, 5000
_STATUS_CLASSES = 6


class _Histogram:
    """Counts integer keys, and stores only those that occur."""

    def __init__(self) -> None:
        self.keys, self.counts = np.empty(0, np.int64), np.empty(0, np.int64)
        self._pending: list[NDArray[np.int64]] = []

    def add(self, keys: NDArray[np.int64]) -> None:
        self._pending.append(keys)
        if sum(map(len, self._pending)) > max(100_000, len(self.keys)):
            self.merge()

    def merge(self) -> None:
        keys = np.concatenate([self.keys, *self._pending])
        weights = np.pad(self.counts, (0, len(keys) - len(self.counts)), constant_values=1)
        self.keys, index = np.unique(keys, return_inverse=True)
        self.counts, self._pending = np.bincount(index, weights).astype(np.int64), []


class RequestCounter:
    """Takes rows of a spool, and gives each service's traffic, errors and latency by step."""

    def __init__(
        self, services: Sequence[str], layouts: Sequence[AccessLayout | None], span: Span, step: int
    ) -> None:
        """`services` and `layouts` have an item for each origin."""
        self._start, self._step, self._steps = int(span.start), step, int(span.seconds // step) + 1
        numbers = {name: number for number, name in enumerate(dict.fromkeys(services))}
        self._names, self._service_of = list(numbers), np.array([numbers[n] for n in services])
        timed = [bool(a and a.duration and a.duration.seconds) for a in layouts]
        self._in_seconds = {name for name, known in zip(services, timed, strict=True) if known}
        # Durations in an unknown unit cannot be mixed with those in seconds.
        usable = (
            known or n not in self._in_seconds for n, known in zip(services, timed, strict=True)
        )
        self._usable = np.fromiter(usable, bool)
        self._statuses, self._durations = _Histogram(), _Histogram()

    def add(self, rows: NDArray[Any]) -> None:
        steps = ((rows["time"] - self._start) // self._step).astype(np.int64)
        cells = self._service_of[rows["origin"]] * self._steps + steps
        self._statuses.add(cells * _STATUS_CLASSES + rows["status"])
        timed = np.isfinite(rows["duration"]) & self._usable[rows["origin"]]
        sizes = np.log(np.maximum(rows["duration"][timed].astype(float) / _SMALLEST, 1))
        buckets = np.minimum(np.round(sizes / _BUCKET_WIDTH), _BUCKETS - 1).astype(np.int64)
        self._durations.add(cells[timed] * _BUCKETS + buckets)

    def series(self, source: str) -> Iterator[Series]:
        tallies: defaultdict[str, RequestTally] = defaultdict(RequestTally)
        self._statuses.merge()
        for key, count in zip(
            self._statuses.keys.tolist(), self._statuses.counts.tolist(), strict=True
        ):
            service, time = self._place(key // _STATUS_CLASSES)
            tallies[service].counts[key % _STATUS_CLASSES][time] = count
        for service, tally in tallies.items():
            name = json.dumps(service, ensure_ascii=False)
            tally.query = f"{source}: requests of service={name} per {self._step}s"
            tally.unit = Unit.SECONDS if service in self._in_seconds else Unit.UNKNOWN
            tally.durations = {quantile: (tally.query, {}) for quantile in QUANTILES}
        self._durations.merge()
        for quantile in QUANTILES:
            for cell, value in self._quantiles(quantile):
                service, time = self._place(cell)
                tallies[service].durations[quantile][1][time] = value
        for service in sorted(tallies):
            yield from tallies[service].series(service, self._step)

    def _place(self, cell: int) -> tuple[str, int]:
        service, step = divmod(cell, self._steps)
        return self._names[service], self._start + step * self._step

    def _quantiles(self, quantile: float) -> Iterator[tuple[int, float]]:
        """Yield each cell's quantile, between its two nearest durations as Loki's is."""
        keys, counts = self._durations.keys, self._durations.counts
        if not len(keys):
            return iter(())
        cells, first = np.unique(keys // _BUCKETS, return_index=True)
        ends = np.cumsum(counts)
        rank = ends[first] - counts[first] + quantile * (np.add.reduceat(counts, first) - 1)
        values = _SMALLEST * np.exp(keys % _BUCKETS * _BUCKET_WIDTH) * (keys % _BUCKETS > 0)
        low, high = (
            values[np.searchsorted(ends, r, "right")] for r in (np.floor(rank), np.ceil(rank))
        )
        return zip(cells.tolist(), (low + (high - low) * (rank % 1)).tolist(), strict=True)
