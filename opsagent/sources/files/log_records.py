"""Finds the time, the service and the text of a log record, by the usual names at any depth."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from opsagent.analysis.logs.events import stack_line_kind
from opsagent.analysis.logs.layouts import level_named, level_prefix
from opsagent.analysis.logs.levels import Level, find_marker
from opsagent.domain.evidence import Gap
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.input import AmbiguousError, Input, Rejects, Table, batched, decode_json
from opsagent.sources.files.log_spool import Entry, Origin, Spool
from opsagent.sources.files.services import (
    Owner,
    first_of,
    normalize_name,
    owner_from_labels,
    owner_of_stream,
)
from opsagent.sources.identity import NAMESPACE_LABELS, POD_LABELS, SERVICE_LABELS, service_in_path
from opsagent.util.text import one_line

# Names are compared in lower case, without marks such as `@` and `_`. The best comes first.
_TIME_NAMES = (
    *("time", "timestamp", "ts", "t", "asctime", "datetime", "date", "timemillis", "timeiso8601"),
    *("timelocal", "starttime", "realtimetimestamp", "timeunixnano", "observedtimeunixnano"),
    *("eventtime", "timegenerated", "logtime", "createdat", "created", "instant", "startutc"),
    *("timeutc", "timestamputc", "requesttimestamp", "edgestarttimestamp", "tsns", "epoch", "when"),
    *("timegeneratedutc", "dateandtime", "requesttime", "messagetime", "startedat"),
    # As parts of an object.
    *("tdate", "timedate", "timetimestamp", "timerepr", "timestampseconds", "instantepochsecond"),
)
# These hold a whole line.
_LINE_NAMES = ("line", "log", "textpayload", "raw", "logline", "logmessage", "logentry", "text")
_MESSAGE_NAMES = ("message", "body", "msg", "shortmessage", "event", "m", "mt", "content")
_SHIPPED_MESSAGE_NAMES = ("message", "body", "content")
_LEVEL_NAMES = ("level", "lvl", "loglevel", "levelname", "severity", "severitytext", "l", "s")
# A log shipper fills these with a default, so a level in the line itself overrules them.
_SHIPPER_LEVEL_NAMES = ("status", "priority", "detectedlevel", "severitynumber")
_OUTCOME_NAMES = re.compile(
    r"^err|exception|excinfo|stack|success|statuscode|^(?:path|ur[il]|route)$"
)
# Fewer than a stream's labels: in a record, `component` or `job` is seldom a service.
SERVICE_KEYS = (
    *("service", "service_name", "service.name", "servicename", "svc", "dd.service"),
    *("app", "application"),
)
_SERVICE_LABELS = frozenset(SERVICE_KEYS).union(
    ("app_name", "appname", "application_name", "dd_service", "cloud_rolename", "approlename"),
    ("springappname", "entity_name"),
)
IS_AMOUNT = re.compile(r"[\d.]++[mµun]?s")  # a router's service=12ms is the time that it took
_REPLICA_LABELS = (
    *(*POD_LABELS, "container", "container_name", "instance", "host", "hostname", "host_name"),
    *("filename", "log_stream"),
)
_WRITER_LABELS = frozenset((*NAMESPACE_LABELS, *_REPLICA_LABELS)).union(
    ("k8s_container_name", "log_group", "program", "unit", "systemd_unit", "file_path", "source")
)
# Objects that only hold other fields. What is in a set of labels describes the writer.
_LABEL_SETS = frozenset(
    ("labels", "fields", "kubernetes", "resource", "attrs", "docker", "systemd")
)
_ENVELOPES = _LABEL_SETS | {
    *("source", "attributes", "content", "record", "extra", "data", "jsonpayload", "payload"),
    *("properties", "result", "log", "event", "metadata", "resources", "stream", "body"),
    *("resourcesstring", "resourceattributes"),
}
_LABEL_ALIASES = {
    **dict.fromkeys(("loggroupname", "loggroup"), "log_group"),
    **dict.fromkeys(("logstreamname", "logstream"), "log_stream"),
    **dict.fromkeys(("syslog_identifier", "ident", "appname"), "program"),
    "containername": "container_name",
    "podname": "pod_name",
    "app_kubernetes_io_name": "app",
}
_SHIPPER_FIELD = re.compile(
    r"[_@].*|(?:id|host|agent|ecs|log|stream|tags?|type|source|input|cloud|container|pod|namespace"
    r"|ingestion|event_?id|trace|span|scope|flags|owner|insert|receive|subscription|message_?type)"
    r".*",
    re.IGNORECASE,
)
_STARTS_A_LINE = re.compile(
    r'\{"|\[?\d[\d/.:-]{7}|[\w.]++=|[\[<]?[A-Za-z]{3,11}[\]>:]|[A-Z]{3,8}\b'
)
_OTEL_WARNING, _OTEL_ERROR = 13, 17
_MAX_DEPTH = 5
# Docker cuts lines at 16 KB, and a character takes up to four bytes.
MIN_SPLIT_LINE_CHARACTERS = 4000

_CONTAINER_LABELS = ("container", "container_name")
_ENTRIES_TO_LEARN, _MIN_NAMED_SHARE = 200, 0.6
_JSON_START = re.compile(
    r'(?:\S++ |(?>(?:[^\t\n]*+\t)*))(?=\{")'
)  # a level or columns may come first
_NAMES_IN_TEXT = (
    ("log_stream", r"^([\w-]++/[\w-]++/[\da-f]{32}) "),  # as `aws logs tail` prints a task's
    *(
        ("exported_service", rf'^(?:[\w.@]++=(?>"[^"\n]*+"|\S*+) )*?{key}="?([A-Za-z][^\s"]*+)')
        for key in map(re.escape, SERVICE_KEYS)
    ),
)

_W3C_HEADER = "#Fields: "
_REQUEST_COLUMN = re.compile(r"(?i)(?:^|[-_. (]|[a-z](?=[A-Z]))(?:method|path|ur[il]|request)\b")
_CSV_FIX = "Each row needs a date and time, and a message."

_encode = json.JSONEncoder(ensure_ascii=False).encode


class NoTimeError(ValueError):
    """A record has no field that is named like a time."""


class _RecordFields(NamedTuple):
    """Which keys of a flattened record hold what."""

    times: tuple[str, ...]  # the first that holds a time counts
    message: str | None
    wraps: bool | None  # the message is a whole line; None if only its text can tell
    level: str | None  # of the wrapped line
    service: str | None
    labels: tuple[tuple[str, str], ...]  # a label's name, and its key


class LogRecordParser:
    """Finds the time, the service and the text in the records of one file."""

    def __init__(self, name: str, default: Owner, dates: Dates, spool: Spool) -> None:
        self._name, self._default, self._dates, self._spool = name, default, dates, spool
        self._origin = lru_cache(maxsize=4096)(self._find_origin)
        self._unnamed: dict[int, Mapping[str, str]] = {}  # the labels of origins with no service

    def start_file(self, path: str) -> None:
        """Give the lines that follow, and name no service, to the writer of this file."""
        self._default = Owner(service_in_path(path) or self._default.name, guessed=True)
        self._origin.cache_clear()

    def read(self, record: Mapping[str, Any], raw: str = "") -> Entry:
        """Return the record as an entry, or raise ValueError. `raw` is its line in the file."""
        flat = _flatten(record)
        fields = _record_fields(tuple(flat))
        time, text = self._time(flat, fields.times), flat[fields.message] if fields.message else ""
        if fields.message == "MESSAGE" and isinstance(text, list):
            with suppress(TypeError):  # the journal writes a line with colours as its bytes
                text = bytes(text).decode(errors="replace")
        if fields.wraps and not isinstance(text, str):
            raise ValueError(f'needs text in "{fields.message}"')
        if isinstance(text, str) and _is_whole_line(text, fields):
            text = text.rstrip("\r\n") if fields.message != "line" else text
            text = (
                with_level(text, _level_in(fields.level, flat[fields.level]))
                if fields.level
                else text
            )
        else:
            text = raw or _encode(record)
        return time, self._writer(flat, fields), text

    def untimed(self, record: Mapping[str, Any]) -> tuple[int, str]:
        """Return the origin and the message of a record that has no time."""
        flat = _flatten(record)
        fields = _record_fields(tuple(flat))
        text = flat[fields.message] if fields.message else ""
        return self._writer(flat, fields), text.rstrip("\r\n") if isinstance(text, str) else ""

    def named_by_text(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """Give entries that have no service the one in their text, if most texts name one."""
        start = list(islice(entries, _ENTRIES_TO_LEARN))
        texts = [text[:10_000] for _, origin, text in start if origin in self._unnamed]
        if not (learnt := _learn_name_in_text(texts)):
            return chain(start, entries)
        label, search = learnt[0], learnt[1].search

        @lru_cache(maxsize=4096)
        def renamed(origin: int, name: str) -> int:
            labels = self._unnamed.get(origin)
            return origin if labels is None else self.origin_of({**labels, label: name})

        return (
            (time, renamed(origin, name[1]) if (name := search(text)) else origin, text)
            for time, origin, text in chain(start, entries)
        )

    def _writer(self, flat: Mapping[str, Any], fields: _RecordFields) -> int:
        service = flat[fields.service] if fields.service else ""
        service = service if isinstance(service, str) else ""
        if fields.message == "line" and fields.service and not service.strip():
            raise ValueError(f'needs text in "{fields.service}"')
        values = tuple([v if isinstance(v := flat[key], str) else "" for _, key in fields.labels])
        return self._origin(service, fields.labels, values)

    def read_all(self, numbered: Iterable[tuple[int, Any]], rejects: Rejects) -> Iterator[Entry]:
        """Read records that come with their line numbers, and count those that are unreadable."""
        for batch in batched(numbered):
            with suppress(ValueError):
                yield from self.read_batch([record for _, record in batch])
                continue
            for line_number, record in batch:
                try:
                    if not isinstance(record, dict):
                        raise ValueError(f"{one_line(str(record), 40)!r} is not a record")
                    yield self.read(record)
                except ValueError as error:
                    rejects.add(line_number, error)

    def read_batch(self, records: list[Any], raw: Sequence[str] = ()) -> list[Entry]:
        """Read many records at once. Raise ValueError unless all share one simple layout."""
        if set(map(type, records)) != {dict}:
            raise ValueError("not all are records")
        fields, column = _as_columns(records)
        wrapped = fields.message if fields.wraps is not False else None
        texts = column(wrapped) if wrapped else raw or [*map(_encode, records)]
        services = column(fields.service) if fields.service else [""] * len(records)
        labels = [column(key) for _, key in fields.labels]
        kinds = set(map(type, chain(texts, services, *labels)))
        if not fields.times or kinds != {str}:
            raise ValueError("a field is missing or is not text")
        if fields.service and not all(map(str.strip, set(services))):
            raise ValueError("a service is blank")
        if wrapped:
            if max(map(len, texts)) > MIN_SPLIT_LINE_CHARACTERS:
                raise ValueError("a line may have been cut")
            if not (fields.wraps or all(map(_STARTS_A_LINE.match, texts))):
                raise ValueError("not all messages are lines")
            texts = texts if fields.message == "line" else [text.rstrip("\r\n") for text in texts]
            if fields.level:
                levels = map(_level_in, repeat(fields.level), column(fields.level))
                texts = list(map(with_level, texts, levels))
        times = self._dates_in(fields.times[0]).read_all(column(fields.times[0]))
        keys = list(zip(services, *labels, strict=True))
        origins = {key: self._origin(key[0], fields.labels, key[1:]) for key in dict.fromkeys(keys)}
        return list(zip(times, map(origins.__getitem__, keys), texts, strict=True))

    def origin_of(self, labels: Mapping[str, str]) -> int:
        namespace = first_of(labels, NAMESPACE_LABELS)
        default = self._default._replace(namespace=namespace or self._default.namespace)
        owner = owner_of_stream(labels) or default
        stream = [labels[label] for label in _REPLICA_LABELS if label in labels]
        if owner.guessed:
            stream.append(self._name)
        origin = self._spool.number_of(Origin(owner, " ".join(stream)), self._name)
        # A log group or a file may gather the lines of several services.
        if not (owner_from_labels(labels) or first_of(labels, ("unit", "systemd_unit", "program"))):
            self._unnamed.setdefault(origin, labels)
        return origin

    def _find_origin(
        self, service: str, labels: tuple[tuple[str, str], ...], values: tuple[str, ...]
    ) -> int:
        named = {"exported_service": normalize_name(service.strip('"'))} if service else {}
        given = {name: value for (name, _), value in zip(labels, values, strict=True) if value}
        return self.origin_of(given | named)

    def _dates_in(self, key: str) -> Dates:
        return self._dates.in_utc if _field(key).name.endswith("utc") else self._dates

    def _time(self, flat: Mapping[str, Any], keys: Sequence[str]) -> float:
        errors = []
        for key, value in _time_values(flat, keys):
            try:
                return self._dates_in(key).read(value)
            except AmbiguousError:
                raise
            except ValueError as error:
                errors.append(error)
        raise errors[0] if errors else NoTimeError('no field such as "time", "timestamp" or "ts"')


def with_level(text: str, level: Level) -> str:
    """Prefix a level that was stated beside a line, if it is a warning or worse and is news."""
    if level < Level.WARNING or find_marker(text).level or stack_line_kind(text):
        return text
    # Shippers call all of standard error an error, whatever the lines say.
    return text if level_named(text.partition(" ")[0]) else level_prefix(level) + text


def has_time(keys: Iterable[str]) -> bool:
    return bool(_record_fields(tuple(keys)).times)


def has_message(keys: Iterable[str]) -> bool:
    return _record_fields(tuple(keys)).message is not None


def is_log_record(record: Mapping[str, Any]) -> bool:
    """Return whether a record has a time, and a message or a request."""
    keys = tuple(_flatten(record))
    return has_time(keys) and (has_message(keys) or _is_request(keys))


def is_log_table(table: Table) -> bool:
    # A metric's description is no message, and a sample with a status is no request.
    is_metric = not {"metric", "value"}.isdisjoint(table.names)
    is_row = any(map(re.compile(r'[{"]|\d:\d\d').search, table.header))
    return not (is_metric or is_row) and is_log_record(dict.fromkeys(table.header, ""))


def w3c_table(source: Input, head: Iterable[tuple[int, str]]) -> Table | None:
    """Return the table of a W3C extended log, as IIS and CloudFront write, or None."""
    lines = list(head)
    for number, line in lines:
        if line.startswith(_W3C_HEADER):
            delimiter = "\t" if "\t" in lines[-1][1] else " "
            return Table(source, number, delimiter, line.split()[1:])
    return None


def read_log_table(table: Table, records: LogRecordParser, spool: Spool) -> list[Gap]:
    rejects, before = Rejects(table.source), spool.added
    header, first = table.header, table.header[0]
    rows = (
        (line_number, dict(zip(header, row, strict=False)))
        for line_number, row in table.rows(rejects)
        if (row[0] and first not in row[0]) or not table.is_filler(row)
    )
    spool.extend(records.named_by_text(records.read_all(rows, rejects)))
    return rejects.notes(spool.added - before, _CSV_FIX)


def _flatten(record: Mapping[str, Any], depth: int = 1) -> Mapping[str, Any]:
    """Lift the fields of inner objects, under keys such as `kubernetes.pod.name`."""
    if dict not in map(type, record.values()) or depth == _MAX_DEPTH:
        return record
    flat = {}
    for key, value in record.items():
        if type(value) is dict:
            for inner, item in _flatten(value, depth + 1).items():
                flat[f"{key}.{inner}"] = item
        else:
            flat[key] = value
    return flat


def _as_columns(records: list[Any]) -> tuple[_RecordFields, Callable[[str], Sequence[Any]]]:
    """Return the records' one layout, and a way to get a field of each. May raise ValueError."""
    if columns := _flatten_alike(records):
        return _record_fields(tuple(columns)), columns.__getitem__
    flats = list(map(_flatten, records))
    [fields] = set(map(_record_fields, set(map(tuple, flats))))
    return fields, lambda key: [flat[key] for flat in flats]


def _flatten_alike(records: Sequence[Any], depth: int = 1) -> dict[str, Sequence[Any]] | None:
    """Flatten whole columns at once, which is far quicker. Return None if the keys differ."""
    if len(set(map(tuple, records))) > 1:
        return None
    columns: dict[str, Sequence[Any]] = {}
    for key, column in zip(records[0], zip(*map(dict.values, records), strict=True), strict=True):
        if dict not in (kinds := set(map(type, column))) or depth == _MAX_DEPTH:
            columns[key] = column
        elif len(kinds) > 1 or (inner := _flatten_alike(column, depth + 1)) is None:
            return None
        else:
            columns |= {f"{key}.{name}": values for name, values in inner.items()}
    return columns


def _time_values(flat: Mapping[str, Any], keys: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for key in keys:
        if isinstance(value := flat[key], str) and value[2:3] == ":":  # the date is a field too
            yield from ((key, f"{flat[other]} {value}") for other in keys if other != key)
        yield key, value


def _learn_name_in_text(texts: Sequence[str]) -> tuple[str, re.Pattern[str]] | None:
    """Return a label that names the writer of most of these texts, and the pattern for it."""
    enough = max(1, _MIN_NAMED_SHARE * len(texts))
    found = Counter(filter(None, map(_name_in_json, texts)))
    if found.total() >= enough:
        label, pattern = found.most_common(1)[0][0]
        return label, re.compile(pattern)
    for label, pattern in _NAMES_IN_TEXT:
        if sum(bool(re.match(pattern, text)) for text in texts) >= enough:
            return label, re.compile(pattern)
    return None


def _name_in_json(text: str) -> tuple[str, str] | None:
    """Return the label that names a JSON text's writer, and a pattern that saves parsing it."""
    try:
        flat = (
            _flatten(decode_json(text, start.end())[0])
            if (start := _JSON_START.match(text))
            else {}
        )
    except (ValueError, RecursionError):
        return None
    fields = _record_fields(tuple(flat))
    keys = dict(fields.labels) | ({"exported_service": fields.service} if fields.service else {})
    # An operator names a container in some of its records, but an export does in all of them.
    places = {field.label: field.key for field in map(_field, flat)}
    if not places.keys().isdisjoint(_CONTAINER_LABELS):
        keys |= {name: places[name] for name in (*_CONTAINER_LABELS, *POD_LABELS) if name in places}
    labels = {label: flat[key] for label, key in keys.items() if isinstance(flat[key], str)}
    owner = owner_from_labels(labels) and owner_of_stream(labels)
    for label, value in labels.items():
        if owner and (alone := owner_from_labels({label: value})) and alone.name == owner.name:
            path = r'(?:\.|": ?\{(?:[^{}]|\{[^{}]*+\})*?")'.join(
                map(re.escape, keys[label].split("."))
            )
            pattern = rf'"{path}": ?"([^"\\]++)"'
            if (match := re.search(pattern, text)) and match[1] == value:
                return label, pattern
    return None


def _is_whole_line(text: str, fields: _RecordFields) -> bool:
    return bool(_STARTS_A_LINE.match(text)) if fields.wraps is None else fields.wraps


def _level_in(key: str, value: object) -> Level:
    stated = str(value)[:20]
    if stated.isdecimal() and key.lower().endswith("number"):
        return (Level.INFO, Level.WARNING, Level.ERROR)[
            (int(stated) >= _OTEL_WARNING) + (int(stated) >= _OTEL_ERROR)
        ]
    return level_named(stated)


class _Field(NamedTuple):
    key: str
    path: str  # the key in lower case, without the envelopes around it
    name: str  # the path's letters and digits
    label: str  # the path as a label's name
    depth: int
    is_label: bool


@lru_cache(maxsize=4096)
def _field(key: str) -> _Field:
    parts = key.strip().lower().split(".")
    outer = [re.sub(r"[\W_]", "", part) for part in parts[:-1]]
    depth = next((n for n, part in enumerate(outer) if part not in _ENVELOPES), len(outer))
    path = ".".join(parts[depth:])
    label = re.sub(r"\W", "_", path).strip("_")
    label = _LABEL_ALIASES.get(label, "log_group" if key == "@log" else label)
    is_label = not _LABEL_SETS.isdisjoint(outer[:depth])
    return _Field(key, path, re.sub(r"[\W_]", "", path), label, depth, is_label)


@lru_cache(maxsize=1024)
def _record_fields(keys: tuple[str, ...]) -> _RecordFields:
    fields = sorted(map(_field, keys), key=lambda field: field.depth)
    services = [field for field in fields if field.label in _SERVICE_LABELS and not field.is_label]
    if _named(fields, ("dbname", "databasename")):  # a database logs its clients' names
        services = [field for field in services if field.label != "application_name"]
    service = min(services, key=lambda field: "service" not in field.label, default=None)
    message, wraps = _message_field(fields, has_service=bool(service))
    levels = _named(fields, _LEVEL_NAMES) or _named(fields, _SHIPPER_LEVEL_NAMES)
    # An operator logs the pods that it works on, so a record's own fields are seldom labels.
    is_shipped = wraps is not False or bool(_named(fields, ["shortmessage"]))  # GELF's
    trusted = is_shipped or any(field.is_label for field in fields)
    places = (*NAMESPACE_LABELS, *POD_LABELS) if service else ()
    labels = {
        field.label: field.key
        for field in reversed(fields)
        if (field.is_label and field.label in (*SERVICE_LABELS, *_SERVICE_LABELS, "function_name"))
        or field.label in (_WRITER_LABELS if trusted else places)
    }
    return _RecordFields(
        tuple(field.key for field in _named(fields, _TIME_NAMES)),
        message.key if message else None,
        wraps,
        levels[0].key if levels else None,
        service.key if service else None,
        tuple(labels.items()),
    )


def _message_field(fields: list[_Field], has_service: bool) -> tuple[_Field | None, bool | None]:
    """Return the field with the text, and whether the record only wraps it, or None if unsure."""
    lines, messages = _named(fields, _LINE_NAMES), _named(fields, _MESSAGE_NAMES)
    levels = _named(fields, _LEVEL_NAMES)
    # Beside a message, `line` is a place in the source code.
    depths = [field.depth for field in messages if field.name in ("msg", "message")]
    if lines and lines[0].depth < min(depths, default=_MAX_DEPTH):
        is_own = (
            bool(levels) and not (has_service or messages) and lines[0].name in ("line", "text")
        )
        return lines[0], not is_own
    message = messages[0] if messages else None
    if not message or message.name not in _SHIPPED_MESSAGE_NAMES:
        return message, False
    if _named(fields, ["realtimetimestamp"]):  # the journal
        return message, True
    known = {*_TIME_NAMES, *_LEVEL_NAMES, *_SHIPPER_LEVEL_NAMES, message.name}
    others = [
        f for f in fields if not (f.is_label or f.name in known or f.label in _SERVICE_LABELS)
    ]
    states_level = levels and message.name == "message" and levels[0].depth == message.depth
    if states_level or any(_OUTCOME_NAMES.search(field.name) for field in others):
        return message, False
    return message, all(_SHIPPER_FIELD.fullmatch(field.path) for field in others) or None


def _named(fields: Iterable[_Field], names: Sequence[str]) -> list[_Field]:
    """Return the fields with these names: the outermost first, and then in the names' order."""
    found = (field for field in fields if field.name in names and field.key != "@log")
    return sorted(found, key=lambda field: (field.depth, names.index(field.name)))


def _is_request(keys: Sequence[str]) -> bool:
    has_status = any(re.search(r"(?i)status|response.?code", key) for key in keys)
    return has_status and any(map(_REQUEST_COLUMN.search, keys))
