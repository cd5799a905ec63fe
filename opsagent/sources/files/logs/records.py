"""Finds the time, the service and the text in a structured log record."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from opsagent.sources.files.dates import Dates
from opsagent.sources.files.logs.side_levels import LEVEL_KEYS, with_level
from opsagent.sources.files.logs.spool import Entry, Origin, Spool
from opsagent.sources.files.owners import Owner, first_of, normal, owner_in
from opsagent.sources.identity.sightings import NAMESPACE_LABELS
from opsagent.sources.identity.spellings import POD_LABELS

TIME_KEYS = (
    *("time", "timestamp", "@timestamp", "ts", "@t", "t", "asctime", "datetime", "date"),
    *("timemillis", "time_iso8601", "time_local", "start_time", "_time", "__realtime_timestamp"),
)
# Fewer than a stream's labels: in a record, `component` or `job` is seldom a service.
SERVICE_KEYS = ("service", "service_name", "service.name", "servicename", "app", "application")
# Docker cuts lines at 16 KB, and a character takes up to four bytes.
CUT_LINE_CHARACTERS = 4000
_LABEL_SETS = ("labels", "fields", "kubernetes", "resource", "attrs")
_MESSAGE_KEYS = ("msg", "message", "level", "severity")
_PROGRAM_KEYS = ("container_name", "syslog_identifier")
_REPLICA_LABELS = (*POD_LABELS, "container", "container_name", "instance", "host", "filename")


class _RecordFields(NamedTuple):
    """The keys, as a record spells them."""

    time: str | None
    text: str | None  # where the record only wraps a line
    service: str | None
    context: tuple[str, ...]
    level: str | None  # of the wrapped line


class Records:
    """Of one file."""

    def __init__(self, name: str, default: Owner, dates: Dates, spool: Spool) -> None:
        self._name, self._default, self._dates, self._spool = name, default, dates, spool
        self._origin = lru_cache(maxsize=4096)(self._find_origin)

    def read(self, record: Mapping[str, Any], written: str = "") -> Entry:
        """Raises ValueError."""
        time_key, text_key, service_key, context, level_key = _layout(tuple(record))
        if time_key is None:
            raise ValueError('no field such as "time", "timestamp" or "ts"')
        time = self._dates.read(record[time_key])
        text = record[text_key] if text_key else written or json.dumps(record, ensure_ascii=False)
        service = record[service_key] if service_key else ""
        if text_key == "log" and not isinstance(text, str):  # ECS keeps its level there
            text = written or json.dumps(record, ensure_ascii=False)
        elif not isinstance(text, str):
            raise ValueError(f'needs text in "{text_key}"')
        elif text_key == "log":
            text = text.rstrip("\r\n")
        if level_key:
            text = with_level(text, record[level_key])
        if not isinstance(service, str):
            service = str(service.get("name") or "") if isinstance(service, dict) else ""
        if text_key == "line" and service_key and not service.strip():
            raise ValueError(f'needs text in "{service_key}"')
        labels = _flat(record, context) if context else ()
        return time, self._origin(service, labels), text

    def read_alike(self, records: list[Any], written: list[str]) -> list[Entry]:
        """As `read` for each. Raises ValueError unless all have one simple layout."""
        if set(map(type, records)) != {dict}:
            raise ValueError("not all are records")
        [layout] = set(map(_layout, set(map(tuple, records))))
        time_key, text_key, service_key, context, level_key = layout
        texts = [record[text_key] for record in records] if text_key else written
        services = [record[service_key] if service_key else "" for record in records]
        if time_key is None or {*map(type, texts), *map(type, services)} != {str}:
            raise ValueError("a field is missing or is not text")
        if service_key and not all(map(str.strip, set(services))):
            raise ValueError("a service is blank")
        if text_key == "log":
            if max(map(len, texts)) > CUT_LINE_CHARACTERS:
                raise ValueError("a line may have been cut")
            texts = [text.rstrip("\r\n") for text in texts]
        if level_key:
            texts = list(map(with_level, texts, (record[level_key] for record in records)))
        times = self._dates.read_all([record[time_key] for record in records])
        if context:
            origins = map(self._origin, services, (_flat(record, context) for record in records))
        else:
            known = {service: self._origin(service, ()) for service in dict.fromkeys(services)}
            origins = map(known.__getitem__, services)
        return list(zip(times, origins, texts, strict=True))

    def origin_of(self, labels: Mapping[str, str]) -> int:
        namespace = first_of(labels, NAMESPACE_LABELS)
        default = self._default
        owner = owner_in(labels) or default._replace(namespace=namespace or default.namespace)
        stream = [labels[label] for label in _REPLICA_LABELS if label in labels]
        if owner.guessed:
            stream.append(self._name)
        return self._spool.number_of(Origin(owner, " ".join(stream)), self._name)

    def _find_origin(self, service: str, labels: tuple[tuple[str, str], ...]) -> int:
        named = {"exported_service": normal(service)} if service else {}
        return self.origin_of(dict(labels) | named)


@lru_cache(maxsize=1024)
def _layout(keys: tuple[str, ...]) -> _RecordFields:
    spelled = {key.strip().lower(): key for key in keys}

    def first(choices: tuple[str, ...]) -> str | None:
        return next((spelled[key] for key in choices if key in spelled), None)

    if "__realtime_timestamp" in spelled and "message" in spelled:  # journalctl's
        time, program = spelled["__realtime_timestamp"], first(_PROGRAM_KEYS)
        return _RecordFields(time, spelled["message"], program, (), first(LEVEL_KEYS))
    # Beside a message, `line` is a place in the source code.
    wraps = not first(_MESSAGE_KEYS[:2]) and (first(SERVICE_KEYS) or not first(_MESSAGE_KEYS))
    text = first(("line", "log", "textpayload")) if wraps else None
    context = (*_LABEL_SETS, *NAMESPACE_LABELS, *POD_LABELS)
    found = tuple(spelled[key] for key in context if key in spelled)
    if text is None and first(_LABEL_SETS) is None:
        # An operator logs the pods that it works on; only a named service's are its own.
        found = found if first(SERVICE_KEYS) else ()
    level = first(LEVEL_KEYS[:2]) if text else None
    return _RecordFields(first(TIME_KEYS), text, first(SERVICE_KEYS), found, level)


def _flat(record: Mapping[str, Any], keys: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    labels: list[tuple[str, Any]] = []
    for key in keys:
        value = record[key]
        if isinstance(value, dict):
            labels += value.items()
            if isinstance(inner := value.get("labels"), dict):
                labels += inner.items()
        else:
            labels.append((key, value))
    return tuple([(_label(key), value) for key, value in labels if isinstance(value, str)])


@lru_cache(maxsize=1024)
def _label(key: str) -> str:
    return key.lower().replace(".", "_").replace("/", "_")
