"""Saved answers of Prometheus and Loki, and JSON arrays of series or of log records."""

from collections.abc import Iterable, Iterator
from typing import Any

from opsagent.domain.evidence import Gap
from opsagent.errors import UsageError
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.inputs import Input
from opsagent.sources.files.json_cursor import JsonCursor
from opsagent.sources.files.logs.records import Records
from opsagent.sources.files.logs.spool import Spool
from opsagent.sources.files.metrics.store import SampleStore, series_key
from opsagent.sources.files.metrics.titles import title_of
from opsagent.sources.files.rejects import Rejects
from opsagent.util.text import one_line

_SAVE_A_RANGE = "Save the answer of query_range."


class AnswerReader:
    def __init__(
        self, source: Input, dates: Dates, records: Records, spool: Spool, store: SampleStore
    ) -> None:
        self._source, self._dates, self._records = source, dates, records
        self._spool, self._store = spool, store
        self._cursor = JsonCursor(source)
        self._rejects, self._read = Rejects(source, "value"), 0
        self._notes: list[Gap] = []

    def read(self) -> list[Gap]:
        while self._cursor.peek():  # answers may have been appended to one another
            self._part(depth=0)
        if not (self._read or self._rejects.count):
            self._notes.append(Gap(text=f"The answer in {self._source.short_name} is empty."))
        return self._notes + self._rejects.notes(self._read, _SAVE_A_RANGE)

    def _part(self, depth: int) -> None:
        if self._cursor.peek() == "[" and depth < 4:
            for _ in self._cursor.items():
                self._part(depth + 1)
        elif self._cursor.peek() == "{":
            self._object(depth)
        elif (value := self._cursor.value()) is not None:
            self._rejects.add(self._cursor.line, f"{one_line(str(value), 40)!r} is not a series")

    def _object(self, depth: int) -> None:
        fields: dict[str, Any] = {}
        is_wrapper = False
        for written in self._cursor.keys():  # noqa: SIM118
            key, opening = written.lower(), self._cursor.peek()
            if depth < 3 and key + opening in ("data{", "result[", "streams["):
                is_wrapper = True
                self._part(depth + 1)
            elif key + opening == "values[" and fields.keys() & {"metric", "stream"}:
                is_wrapper = True
                self._series(fields, (self._cursor.value() for _ in self._cursor.items()))
            else:
                fields[key] = self._cursor.value()
        if is_wrapper or "resulttype" in fields or (fields.get("status") == "error" and not depth):
            self._heed(fields)
        elif isinstance(fields.get("values"), list):
            self._series(fields, fields["values"])
        elif "metric" in fields:
            self._unusable(fields)
        else:
            self._record(fields)

    def _heed(self, fields: dict[str, Any]) -> None:
        if fields.get("status") == "error":
            said = one_line(str(fields.get("error")), 200)
            raise UsageError(f"{self._source.name} holds an error: {said}.", "Query again.")
        if warnings := fields.get("warnings"):
            said = one_line(str(warnings[0] if isinstance(warnings, list) else warnings), 200)
            text = f"The answer in {self._source.short_name} may be partial: {said}"
            self._notes.append(Gap(text=text, partial=True))

    def _unusable(self, fields: dict[str, Any]) -> None:
        where = f"{self._source.name}, line {self._cursor.line}"
        if "histograms" in fields:
            raise UsageError(f"{where}: native histograms.", "Save their histogram_quantile().")
        raise UsageError(f"{where}: one instant, which cannot show a change.", _SAVE_A_RANGE)

    def _record(self, fields: dict[str, Any]) -> None:
        try:
            self._spool.add(*self._records.read(fields))
            self._read += 1
        except ValueError as error:
            self._rejects.add(self._cursor.line, error)

    def _series(self, fields: dict[str, Any], values: Iterable[Any]) -> None:
        given = fields.get("stream", fields.get("metric"))
        labels = (
            {k.lower(): str(v) for k, v in given.items() if v} if isinstance(given, dict) else {}
        )
        if "stream" in fields:
            origin = self._records.origin_of(labels)
            self._spool.extend(
                (time, origin, str(text)) for time, text in self._points(values, str)
            )
        else:
            key = series_key(labels, title_of(self._source))
            for time, value in self._points(values, float):
                self._store.add(key, time, value)

    def _points(self, values: Iterable[Any], kind: type) -> Iterator[tuple[float, Any]]:
        for point in values:
            try:
                if not (isinstance(point, list) and len(point) > 1):
                    raise ValueError("not a time and a value")
                pair = self._dates.read(point[0]), kind(point[1])
            except (ValueError, TypeError, OverflowError) as error:
                self._rejects.add(self._cursor.line, one_line(str(error), 80))
            else:
                self._read += 1
                yield pair
