"""Reads a JSON document: a saved answer of Prometheus or Loki, or an export of log records."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

from opsagent.domain.evidence import Gap
from opsagent.errors import UsageError
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.input import Input, JsonCursor, Rejects, batched
from opsagent.sources.files.log_records import LogRecordParser, has_message, is_log_record
from opsagent.sources.files.log_spool import Spool
from opsagent.sources.files.metric_tables import panel_title
from opsagent.sources.files.metrics import SampleStore, series_key
from opsagent.util.text import one_line

_RANGE_QUERY_FIX = "Save the answer of query_range."
_RECORD_FIX = "Each record needs a date and time."

_LIST_OF_OBJECTS = re.compile(r"\[\s*+(?:\[\s*+)?\{")
_EXPORT_PARTS = ("hits{", "data{", "response{")  # objects around an export's list of records
_OTLP_LISTS = ("resourceLogs", "scopeLogs", "logRecords")
_WRAPPING_KEYS = frozenset((*_OTLP_LISTS, "fields"))
_OTLP_START = re.compile(r'\s*+\{\s*+"resourceLogs"')
_LOOK_AHEAD, _RECORDS_TO_DETECT = 200, 5


def holds_log_records(source: Input) -> bool:
    """Return whether a JSON document, which is not one record a line, holds log records."""
    cursor = _cursor_for(source)
    # JSON lines may have a stack trace between them, which only the reader of lines allows.
    is_indented = "\n" in cursor.ahead(3)
    try:
        records = list(islice(_records_in(cursor, {}, alone=is_indented), _RECORDS_TO_DETECT))
    except UsageError:
        return False
    return any(isinstance(record, dict) and is_log_record(record) for _, record in records)


def read_log_records(source: Input, records: LogRecordParser, spool: Spool) -> list[Gap]:
    """Read an array of records, or an export that wraps them in objects."""
    cursor, rejects, before = _cursor_for(source), Rejects(source, "value"), spool.added
    documents = (_records_in(cursor, {}) for _ in iter(cursor.peek, ""))  # there may be several
    spool.extend(records.named_by_text(records.read_all(chain.from_iterable(documents), rejects)))
    return rejects.notes(spool.added - before, _RECORD_FIX)


def _cursor_for(source: Input) -> JsonCursor:
    # The collector writes thousands of records in one batch.
    return JsonCursor(source, large=bool(_OTLP_START.match(next(source.blocks(), ""))))


def _records_in(
    cursor: JsonCursor, shared: dict[str, Any], depth: int = 0, *, alone: bool = True
) -> Iterator[tuple[int, Any]]:
    """Yield the records in the next value, with their line numbers.

    A record gets the `shared` fields of the objects around it, such as the name of its log group.
    With `alone`, an object that wraps no records is taken for one itself.
    """
    if cursor.peek() == "[":
        for line, item in cursor.values():
            if type(item) is dict and _WRAPPING_KEYS.isdisjoint(item):
                yield line, shared | item if shared else item
            else:
                yield from zip(repeat(line), _unpacked(item, shared))
        return
    line, fields, is_wrapper = cursor.line, dict[str, Any](), False
    if cursor.peek() != "{":
        yield line, cursor.value()
        return
    for key in cursor.keys():  # noqa: SIM118 - not a dict
        is_list = _LIST_OF_OBJECTS.match(cursor.ahead(_LOOK_AHEAD))
        is_part = key + cursor.peek() in _EXPORT_PARTS and depth < 2
        if is_wrapper or has_message(fields) or not (is_list or is_part):
            fields[key] = cursor.value()
            continue
        inherited = shared | {name: fields[name] for name in fields if name.startswith("log")}
        inner = _records_in(cursor, inherited, depth + 1)
        first = list(islice(inner, 1))
        if any(isinstance(record, dict) and is_log_record(record) for _, record in first):
            is_wrapper = True
            yield from chain(first, inner)
        else:  # it is only a field of a record, or an export's metadata
            items = [item for _, item in chain(first, inner)]
            fields[key] = items if is_list else next(iter(items), None)
    if alone and not is_wrapper:
        yield line, fields


def _unpacked(item: Any, shared: dict[str, Any]) -> Iterator[Any]:
    """Yield the records in one item of a list: usually itself, but many in an OTLP batch."""
    if isinstance(item, list):
        item = _plain(item)  # a row of fields, as CloudWatch Logs Insights gives it
    if not isinstance(item, dict):
        yield from () if item is None else [item]
    elif inner := next((key for key in _OTLP_LISTS if key in item), None):
        resource = {"resource": _plain(item["resource"])} if "resource" in item else {}
        for child in item[inner] if isinstance(item[inner], list) else ():
            yield from _unpacked(child, shared | resource)
    elif "resource" in shared or isinstance(item.get("fields"), dict):
        yield shared | _plain(item)
    else:
        yield shared | item if shared else item


def _plain(value: Any) -> Any:
    """Undo the wrapping of values: lists of key and value, `{"stringValue": …}` and `[…]`."""
    if isinstance(value, dict):
        if len(value) == 1 and (key := next(iter(value))).endswith(("Value", "values")):
            return _plain(value[key])
        return {key: item if type(item) is str else _plain(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    if all(isinstance(pair, dict) and "value" in pair for pair in value):
        return {str(pair.get("key", pair.get("field"))): _plain(pair["value"]) for pair in value}
    return _plain(value[0]) if len(value) == 1 else value


class AnswerReader:
    """Reads saved answers of Prometheus and Loki, and JSON arrays of series."""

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
                self._read_series(fields, self._cursor.values())
            else:
                fields[key] = self._cursor.value()
        if is_wrapper or "resulttype" in fields or (fields.get("status") == "error" and not depth):
            self._check_status(fields)
        elif isinstance(fields.get("values"), list):
            self._read_series(fields, zip(repeat(self._cursor.line), fields["values"]))
        elif "metric" in fields:
            self._refuse_series(fields)
        else:
            self._rejects.add(self._cursor.line, "not a series")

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

    def _read_series(self, fields: dict[str, Any], values: Iterable[tuple[int, Any]]) -> None:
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

    def _points(self, values: Iterable[tuple[int, Any]], kind: type) -> Iterator[tuple[float, Any]]:
        for batch in batched(values):
            try:
                yield from self._read_points([point for _, point in batch], kind)
            except (ValueError, TypeError, OverflowError):
                yield from self._points_one_by_one(batch, kind)

    def _points_one_by_one(
        self, values: Iterable[tuple[int, Any]], kind: type
    ) -> Iterator[tuple[float, Any]]:
        for line, point in values:
            try:
                yield from self._read_points([point], kind)
            except (ValueError, TypeError, OverflowError) as error:
                self._rejects.add(line, one_line(str(error), 80))

    def _read_points(self, points: list[Any], kind: type) -> list[tuple[float, Any]]:
        if set(map(type, points)) != {list} or min(map(len, points)) < 2:
            raise ValueError("not a time and a value")
        times = self._dates.read_all([point[0] for point in points])
        pairs = list(zip(times, [kind(point[1]) for point in points], strict=True))
        self._count += len(pairs)
        return pairs
