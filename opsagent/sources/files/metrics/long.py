"""CSV with one sample a row."""

from functools import lru_cache

from opsagent.domain.evidence import Gap
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.metrics.numbers import Numbers
from opsagent.sources.files.metrics.store import SampleStore, SeriesKey
from opsagent.sources.files.owners import Owner, normal
from opsagent.sources.files.rejects import Rejects
from opsagent.sources.files.rows import Table
from opsagent.util.units import Unit, listed

_COLUMNS = ("time", "service", "metric", "value")
_LONG_CSV_FIX = "Each row needs a date and time, a service, a metric and a number such as 0.25."


def is_long(table: Table) -> bool:
    return set(_COLUMNS) <= set(_names(table))


def read_long(table: Table, dates: Dates, store: SampleStore) -> list[Gap]:
    names = _names(table)
    time, service, metric, value = positions = [names.index(column) for column in _COLUMNS]
    namespace = names.index("namespace") if "namespace" in names else None
    numbers = Numbers(table.delimiter, lambda: table.cells([value]))
    instant, key = lru_cache(maxsize=4096)(dates.read), lru_cache(maxsize=65536)(_key)
    rejects, read = Rejects(table.source), 0
    others = [at for at, name in enumerate(names) if name and at not in (*positions, namespace)]
    firsts: dict[SeriesKey, list[str]] = {}
    varying: set[int] = set()
    for line_number, row in table.rows(rejects, max(*positions, namespace or 0) + 1):
        try:
            moment = instant(row[time].strip())
            number, unit = numbers.read(row[value].strip())
            within = "" if namespace is None else row[namespace]
            store.add(series := key(row[service], within, row[metric], unit), moment, number)
            read += 1
            if others:
                first = firsts.setdefault(series, row)
                varying.update(at for at in others if row[at : at + 1] != first[at : at + 1])
        except ValueError as error:
            if not table.is_filler(row):
                rejects.add(line_number, error)
    notes = rejects.notes(read, _LONG_CSV_FIX)
    if varying:
        columns = listed([table.header[at] for at in sorted(varying)])
        text = (
            f"Did not read {columns} in {table.source.short_name}, so rows that differ only there "
            "were averaged. Put what tells them apart into the service or the metric."
        )
        notes.append(Gap(text=text, blind=True))
    return notes


def _names(table: Table) -> list[str]:
    names = table.names
    return names if "time" in names else [n.replace("timestamp", "time") for n in names]


def _key(service: str, namespace: str, metric: str, unit: Unit | None) -> SeriesKey:
    if not (service.strip() and metric.strip()):
        raise ValueError("the service or the metric is missing")
    return SeriesKey(Owner(normal(service), normal(namespace)), normal(metric), unit)
