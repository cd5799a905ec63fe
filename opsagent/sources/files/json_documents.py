"""Reads a JSON document: a saved answer of Prometheus or Loki, or an export of log records."""

from collections.abc import Iterable, Iterator
from typing import Any

from opsagent.domain.evidence import Gap
from opsagent.errors import UsageError
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.input import Input, JsonCursor, Rejects
from opsagent.sources.files.log_formats import LogRecordParser
from opsagent.sources.files.log_spool import Spool
from opsagent.sources.files.metric_tables import panel_title
from opsagent.sources.files.metrics import SampleStore, series_key
from opsagent.util.text import one_line

_RANGE_QUERY_FIX = "Save the answer of query_range."


class AnswerReader:
    """Reads saved answers of Prometheus and Loki, and JSON arrays of series or log records."""

    def __init__(
        self,
        source: Input,
        dates: Dates,
        records: LogRecordParser,
        spool: Spool,
        store: SampleStore,
    ) -> None:
        self._source, self._dates, self._records = source, dates, records
        self._spool, self._store = spool, store
        self._cursor = JsonCursor(source)
        self._rejects, self._count = Rejects(source, "value"), 0
        self._notes: list[Gap] = []

    def read(self) -> list[Gap]:
        while self._cursor.peek():  # answers may have been appended to one another
            self._read_value(depth=0)
        if not (self._count or self._rejects.count):
            self._notes.append(Gap(text=f"The answer in {self._source.short_name} is empty."))
        return self._notes + self._rejects.notes(self._count, _RANGE_QUERY_FIX)

    def _read_value(self, depth: int) -> None:
        if self._cursor.peek() == "[" and depth < 4:
            for _ in self._cursor.items():
                self._read_value(depth + 1)
        elif self._cursor.peek() == "{":
            self._read_object(depth)
        elif (value := self._cursor.value()) is not None:
            self._rejects.add(self._cursor.line, f"{one_line(str(value), 40)!r} is not a series")

    def _read_object(self, depth: int) -> None:
        fields: dict[str, Any] = {}
        is_wrapper = False
        for written in self._cursor.keys():  # noqa: SIM118
            key, opening = written.lower(), self._cursor.peek()
            if depth < 3 and key + opening in ("data{", "result[", "streams["):
                is_wrapper = True
                self._read_value(depth + 1)
            elif key + opening == "values[" and fields.keys() & {"metric", "stream"}:
                is_wrapper = True
                self._read_series(fields, (self._cursor.value() for _ in self._cursor.items()))
            else:
                fields[key] = self._cursor.value()
        if is_wrapper or "resulttype" in fields or (fields.get("status") == "error" and not depth):
            self._check_status(fields)
        elif isinstance(fields.get("values"), list):
            self._read_series(fields, fields["values"])
        elif "metric" in fields:
            self._refuse_series(fields)
        else:
            self._read_record(fields)

    def _check_status(self, fields: dict[str, Any]) -> None:
        if fields.get("status") == "error":
            message = one_line(str(fields.get("error")), 200)
            raise UsageError(f"{self._source.name} holds an error: {message}.", "Query again.")
        if warnings := fields.get("warnings"):
            message = one_line(str(warnings[0] if isinstance(warnings, list) else warnings), 200)
            text = f"The answer in {self._source.short_name} may be partial: {message}"
            self._notes.append(Gap(text=text, partial=True))

    def _refuse_series(self, fields: dict[str, Any]) -> None:
        where = f"{self._source.name}, line {self._cursor.line}"
        if "histograms" in fields:
            raise UsageError(
                f"{where}: native histograms cannot be read.", "Save their histogram_quantile()."
            )
        raise UsageError(f"{where}: a single instant cannot show a change.", _RANGE_QUERY_FIX)

    def _read_record(self, fields: dict[str, Any]) -> None:
        try:
            self._spool.add(*self._records.read(fields))
            self._count += 1
        except ValueError as error:
            self._rejects.add(self._cursor.line, error)

    def _read_series(self, fields: dict[str, Any], values: Iterable[Any]) -> None:
        raw = fields.get("stream", fields.get("metric"))
        labels = {k.lower(): str(v) for k, v in raw.items() if v} if isinstance(raw, dict) else {}
        if "stream" in fields:
            origin = self._records.origin_of(labels)
            self._spool.extend(
                (time, origin, str(text)) for time, text in self._points(values, str)
            )
        else:
            key = series_key(labels, panel_title(self._source))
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
                self._count += 1
                yield pair
