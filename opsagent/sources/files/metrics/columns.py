"""The finished columns of all metric files, loaded one at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from opsagent.sources.files.metrics.derive import derive
from opsagent.sources.files.metrics.meanings import meaning_with
from opsagent.sources.files.metrics.store import SampleStore, SeriesKey
from opsagent.sources.files.owners import Owner
from opsagent.sources.files.shelf import Slot, SpillBuffer
from opsagent.sources.table import Column
from opsagent.util.units import Span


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
