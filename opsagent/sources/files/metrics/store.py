"""Collects samples by series, and shelves them so that memory does not grow with a file."""

from array import array
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from opsagent.domain.signals import MAX_VALUE, Floats
from opsagent.sources.files.limits import check_series
from opsagent.sources.files.owners import Owner, first_of, owner_in, plain_name
from opsagent.sources.files.shelf import Slot, SpillBuffer
from opsagent.sources.identity.sightings import NAMESPACE_LABELS
from opsagent.sources.identity.spellings import POD_LABELS
from opsagent.util.units import Unit

_MAX_WAITING = 1_000_000
_NOT_A_NAME = ("le", "quantile", "code", "status", "status_code", "method", "uri", "route", "path")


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
