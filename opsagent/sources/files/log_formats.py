"""Finds the time, the service and the text of a log line in any known format."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from opsagent.analysis.logs.levels import Level, find_marker
from opsagent.sources.files.dates import MONTHS, ZONE_HOURS, Dates
from opsagent.sources.files.input import LOGCLI_STDERR, decode_json
from opsagent.sources.files.log_spool import Entry, Origin, Spool
from opsagent.sources.files.services import (
    Owner,
    first_of,
    normalize_name,
    owner_from_labels,
    read_labels,
    workload_of,
)
from opsagent.sources.identity import NAMESPACE_LABELS, POD_LABELS

_LEVEL_KEYS = ("level", "severity", "priority")
_SYSLOG_PRIORITIES = {**dict.fromkeys("0123", Level.ERROR), "4": Level.WARNING}

TIME_KEYS = (
    *("time", "timestamp", "@timestamp", "ts", "@t", "t", "asctime", "datetime", "date"),
    *("timemillis", "time_iso8601", "time_local", "start_time", "_time", "__realtime_timestamp"),
)
# Fewer than a stream's labels: in a record, `component` or `job` is seldom a service.
_SERVICE_KEYS = ("service", "service_name", "service.name", "servicename", "app", "application")
# Docker cuts lines at 16 KB, and a character takes up to four bytes.
_MIN_SPLIT_LINE_CHARACTERS = 4000
_LABEL_SETS = ("labels", "fields", "kubernetes", "resource", "attrs")
_MESSAGE_KEYS = ("msg", "message", "level", "severity")
_PROGRAM_KEYS = ("container_name", "syslog_identifier")
_REPLICA_LABELS = (*POD_LABELS, "container", "container_name", "instance", "host", "filename")

_LOGFMT_START = re.compile(r"[\w.@]++=", re.ASCII)
_LOGFMT_PAIR = r'[^ "\n]*+(?: |"(?:[^"\\\n]++|\\.)*+" )'

_MONTH = f"(?i:{'|'.join(MONTHS)})[a-z]*+"
_ZONE = rf"(?:Z|[-+]\d\d(?::?\d\d)?| [-+]\d\d:?\d\d| (?:{'|'.join(ZONE_HOURS)})\b)"
_CLOCK = rf"\d\d?:\d\d(?::\d\d(?:[.,]\d++)?)?(?: ?[AP]M\b)?{_ZONE}?"
_STAMP = (
    rf"(?:[A-Z][a-z][a-z] {_MONTH} +\d\d? {_CLOCK} 20\d\d\b"
    rf"|(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?[Tt _]|\d\d?[-/.]\d\d?[-/.]\d{{4}},? "
    rf"|(?:[A-Z][a-z][a-z],? )?\d\d?[-/ ]{_MONTH}[-/ ]\d{{4}}[: ]"
    rf"|(?:[A-Z][a-z][a-z] )?{_MONTH} +\d\d?(?:,? \d{{4}})?,? ){_CLOCK})"
)
# A level that is aligned to the right would look like a stack frame.
_PADDING = r"(?<!Z) {4,}+(?=(?:ERROR|WARN|INFO|DEBUG|FATAL|CRIT))"
_LEADING_STAMP = re.compile(
    rf"((?>{_STAMP})|1\d{{9}}(?:\.\d++|\d{{3}})?)(?:{_PADDING}| |$)", re.ASCII
)
_KLOG = re.compile(r"[IWEF](\d{4} \d\d:\d\d:\d\d(?:\.\d++)?) ", re.ASCII)
# After a colour, a level, a client's address or Redis's role; never in the middle of a sentence.
_EMBEDDED_STAMP = re.compile(
    rf"(?:\x1b\[[\d;]*+m|<\d++>(?:1 )?|\[?[A-Z]{{1,8}}\]?[:,]? *+|\d++:[A-Z] "
    rf"|(?:\S++ ){{1,2}}- \S++ )?\[?((?>{_STAMP}))",
    re.ASCII,
)
_POD_PREFIX = re.compile(
    r"\[pod/([^/\] ]++)/([^\] ]++)\] |([a-z][\w.-]*?)[-_](\d++) ++\| ", re.ASCII
)
_LABELS = re.compile(r'(\{(?:\w++="(?:[^"\\]++|\\.)*+"(?:, )?)*+\})( ++|$)')
_CRI = re.compile(r"std(?:out|err) ([FP])(?: |$)")
_SYSLOG = re.compile(r"([\w.-]++) ([\w./-]++)(?:\[\d++\])?: ")
_SYSTEM_LOGS = ("syslog", "messages", "journal", "daemon")

_ISO_STAMPED_LINE = re.compile(
    r"(?:(\[pod/[^/\] \n]++/[^\] \n]++\] )?+"
    r"(\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d++)?+(?:Z|[-+]\d\d:\d\d)?+) "
    r"(?:std(?:out|err) F |(?!std|\{[\w}]|[-+]\d| {3,}+[A-Z]"
    rf"|(?:[AP]M|{'|'.join(ZONE_HOURS)})\b)))?+(.*+)\n",
    re.ASCII,
)


def _with_level(text: str, stated: object) -> str:
    """Prefix a record's level to its text, if it is a warning or worse and the text has none."""
    level = _level(str(stated)[:20])
    if level < Level.WARNING or find_marker(text).level is not Level.UNKNOWN:
        return text
    return f"{level.name} {text}"


@lru_cache(maxsize=64)
def _level(stated: str) -> Level:
    return _SYSLOG_PRIORITIES.get(stated) or find_marker(f"level={stated}").level


class _RecordFields(NamedTuple):
    """The keys of a record's fields, as the record spells them."""

    time: str | None
    text: str | None  # set if the record only wraps a line
    service: str | None
    context: tuple[str, ...]
    level: str | None  # of the wrapped line


class LogRecordParser:
    """Finds the time, the service and the text in the JSON records of one file."""

    def __init__(self, name: str, default: Owner, dates: Dates, spool: Spool) -> None:
        self._name, self._default, self._dates, self._spool = name, default, dates, spool
        self._origin = lru_cache(maxsize=4096)(self._find_origin)

    def read(self, record: Mapping[str, Any], raw: str = "") -> Entry:
        """Return the record as an entry, or raise ValueError. `raw` is its line in the file."""
        time_key, text_key, service_key, context, level_key = _record_fields(tuple(record))
        if time_key is None:
            raise ValueError('no field such as "time", "timestamp" or "ts"')
        time = self._dates.read(record[time_key])
        text = record[text_key] if text_key else raw or json.dumps(record, ensure_ascii=False)
        service = record[service_key] if service_key else ""
        if text_key == "log" and not isinstance(text, str):  # ECS keeps its level there
            text = raw or json.dumps(record, ensure_ascii=False)
        elif not isinstance(text, str):
            raise ValueError(f'needs text in "{text_key}"')
        elif text_key == "log":
            text = text.rstrip("\r\n")
        if level_key:
            text = _with_level(text, record[level_key])
        if not isinstance(service, str):
            service = str(service.get("name") or "") if isinstance(service, dict) else ""
        if text_key == "line" and service_key and not service.strip():
            raise ValueError(f'needs text in "{service_key}"')
        labels = _flat_labels(record, context) if context else ()
        return time, self._origin(service, labels), text

    def read_batch(self, records: list[Any], raw: list[str]) -> list[Entry]:
        """Read many records at once. Raise ValueError unless all share one simple layout."""
        if set(map(type, records)) != {dict}:
            raise ValueError("not all are records")
        [layout] = set(map(_record_fields, set(map(tuple, records))))
        time_key, text_key, service_key, context, level_key = layout
        texts = [record[text_key] for record in records] if text_key else raw
        services = [record[service_key] if service_key else "" for record in records]
        if time_key is None or {*map(type, texts), *map(type, services)} != {str}:
            raise ValueError("a field is missing or is not text")
        if service_key and not all(map(str.strip, set(services))):
            raise ValueError("a service is blank")
        if text_key == "log":
            if max(map(len, texts)) > _MIN_SPLIT_LINE_CHARACTERS:
                raise ValueError("a line may have been cut")
            texts = [text.rstrip("\r\n") for text in texts]
        if level_key:
            texts = list(map(_with_level, texts, (record[level_key] for record in records)))
        times = self._dates.read_all([record[time_key] for record in records])
        if context:
            labels = (_flat_labels(record, context) for record in records)
            origins = map(self._origin, services, labels)
        else:
            known = {service: self._origin(service, ()) for service in dict.fromkeys(services)}
            origins = map(known.__getitem__, services)
        return list(zip(times, origins, texts, strict=True))

    def origin_of(self, labels: Mapping[str, str]) -> int:
        namespace = first_of(labels, NAMESPACE_LABELS)
        default = self._default._replace(namespace=namespace or self._default.namespace)
        owner = owner_from_labels(labels) or default
        stream = [labels[label] for label in _REPLICA_LABELS if label in labels]
        if owner.guessed:
            stream.append(self._name)
        return self._spool.number_of(Origin(owner, " ".join(stream)), self._name)

    def _find_origin(self, service: str, labels: tuple[tuple[str, str], ...]) -> int:
        named = {"exported_service": normalize_name(service)} if service else {}
        return self.origin_of(dict(labels) | named)


@lru_cache(maxsize=1024)
def _record_fields(keys: tuple[str, ...]) -> _RecordFields:
    by_lower_case = {key.strip().lower(): key for key in keys}

    def first(choices: tuple[str, ...]) -> str | None:
        return next((by_lower_case[key] for key in choices if key in by_lower_case), None)

    if "__realtime_timestamp" in by_lower_case and "message" in by_lower_case:  # journalctl
        time, program = by_lower_case["__realtime_timestamp"], first(_PROGRAM_KEYS)
        return _RecordFields(time, by_lower_case["message"], program, (), first(_LEVEL_KEYS))
    # Beside a message, `line` is a place in the source code.
    wraps = not first(_MESSAGE_KEYS[:2]) and (first(_SERVICE_KEYS) or not first(_MESSAGE_KEYS))
    text = first(("line", "log", "textpayload")) if wraps else None
    context = (*_LABEL_SETS, *NAMESPACE_LABELS, *POD_LABELS)
    context_keys = tuple(by_lower_case[key] for key in context if key in by_lower_case)
    if text is None and first(_LABEL_SETS) is None:
        # An operator logs the pods that it works on, so trust pod labels only beside a service.
        context_keys = context_keys if first(_SERVICE_KEYS) else ()
    level = first(_LEVEL_KEYS[:2]) if text else None
    return _RecordFields(first(TIME_KEYS), text, first(_SERVICE_KEYS), context_keys, level)


def _flat_labels(record: Mapping[str, Any], keys: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    labels: list[tuple[str, Any]] = []
    for key in keys:
        value = record[key]
        if isinstance(value, dict):
            labels += value.items()
            if isinstance(inner := value.get("labels"), dict):
                labels += inner.items()
        else:
            labels.append((key, value))
    return tuple([(_label_name(key), value) for key, value in labels if isinstance(value, str)])


@lru_cache(maxsize=1024)
def _label_name(key: str) -> str:
    return key.lower().replace(".", "_").replace("/", "_")


class _LogfmtField:
    """Finds a field in logfmt lines, but never inside a quoted message."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = [f"{key}=" for key in keys]
        key = f"(?:{'|'.join(map(re.escape, keys))})"
        value = r'"?+((?<=")[^"\n]*+|[^ \t\n]*+)'
        self._pattern = re.compile(
            rf"(?:(?={_LOGFMT_START.pattern})(?:{_LOGFMT_PAIR})*?{key}={value}|).*+\n", re.ASCII
        )

    def values_in(self, text: str) -> list[str]:
        """Return the field's value in each line of the text, or "" where a line has none."""
        if any(key in text for key in self._keys):
            return self._pattern.findall(text + "\n")
        return [""] * (text.count("\n") + 1)


_TIME_FIELD = _LogfmtField(
    [form(key) for form in (str, str.title, str.upper) for key in TIME_KEYS[:6]]
)
_SERVICE_FIELD, _NAMESPACE_FIELD = _LogfmtField(_SERVICE_KEYS), _LogfmtField(["namespace"])


class LogLineParser:
    """Finds the time and the origin of each line of one file, in any known layout."""

    def __init__(self, default: Owner, dates: Dates, records: LogRecordParser) -> None:
        self.unfinished = False  # the container runtime split the last line; the rest follows
        self.is_logcli = False
        self.prefixed: tuple[int, str] | None = None  # origin and text of a line with no time
        self._dates, self._records = dates, records
        self._is_system_log = default.name.lower() in _SYSTEM_LOGS
        self._default_origin = records.origin_of({})
        self._common_labels: dict[str, str] = {}
        self._label_width = 1 << 20
        self._labelled = lru_cache(maxsize=4096)(self._origin_of_labels)
        self._named = lru_cache(maxsize=4096)(self._origin_of_name)
        self._prefixed = lru_cache(maxsize=4096)(self.origin_of_prefix)

    @property
    def can_batch(self) -> bool:
        """Whether a line can be read without regard to earlier lines or the file's name."""
        return not (self.is_logcli or self._is_system_log)

    def read(self, line: str) -> Entry | None:
        """Return the line as an entry, or None if it has no time. May raise ValueError."""
        if line[0] == "{":
            return self._json(line)
        if stamp := _LEADING_STAMP.match(line):
            return self._after_stamp(self._dates.read(stamp[1]), line[stamp.end() :])
        if prefix := _POD_PREFIX.match(line):
            return self._after_prefix(prefix, line[prefix.end() :])
        if _LOGFMT_START.match(line) and (field := _TIME_FIELD.values_in(line)[0]):
            names = _SERVICE_FIELD.values_in(line) + _NAMESPACE_FIELD.values_in(line)
            return self._dates.read(field), self.origin_of_fields(*names), line
        # Text that was copied from a web page may have no-break spaces.
        if stamp := _KLOG.match(line) or _EMBEDDED_STAMP.match(line.replace("\xa0", " ")):
            return self._dates.read(stamp[1]), self._default_origin, line
        return None

    def consume_logcli_stderr(self, line: str) -> bool:
        """Return whether logcli wrote this line itself, and note any common labels in it."""
        if not (match := LOGCLI_STDERR.match(line)):
            return False
        if match[1]:
            self.is_logcli, self._common_labels = True, read_labels(match[1])
            self._default_origin = self._records.origin_of(self._common_labels)
            self._labelled.cache_clear()
        return True

    def _json(self, line: str) -> Entry:
        try:
            record, end = decode_json(line)
        except (ValueError, RecursionError):
            raise ValueError("not valid JSON") from None
        if end < len(line) and line[end:].strip(" \t,"):
            raise ValueError("not valid JSON")
        if self._common_labels and isinstance(labels := record.get("labels", {}), dict):
            record["labels"] = self._common_labels | labels
        entry = self._records.read(record, line)
        if "log" in record and "stream" in record:  # Docker's json-file driver
            has_ending = str(record["log"]).endswith("\n")
            self.unfinished = len(entry[2]) > _MIN_SPLIT_LINE_CHARACTERS and not has_ending
        return entry

    def _after_stamp(self, time: float, text: str) -> Entry:
        if text[:3] == "std" and (cri := _CRI.match(text)):
            self.unfinished = cri[1] == "P"
            return time, self._default_origin, text[cri.end() :]
        if text[:1] == "{" and (labels := _LABELS.match(text)):
            self.is_logcli = True
            # Labels are padded to one width; spaces beyond it indent a stack frame.
            if text[labels.end() : labels.end() + 3] not in ("at ", "Fil", "...", ""):
                self._label_width = min(labels.end(), self._label_width)
            start = labels.end()
            if labels.end(1) < self._label_width < start:
                start = self._label_width
            return time, self._labelled(labels[1]), text[start:]
        if self._is_system_log and (syslog := _SYSLOG.match(text)):
            return time, self._named(syslog[2], "", syslog[1]), text[syslog.end() :]
        return time, self._default_origin, text

    def _after_prefix(self, prefix: re.Match[str], text: str) -> Entry | None:
        origin = self._prefixed(prefix[0])
        if text and not _POD_PREFIX.match(text) and (entry := self.read(text)):
            return entry[0], origin if entry[1] == self._default_origin else entry[1], entry[2]
        self.prefixed = origin, text
        return None

    def origin_of_prefix(self, text: str) -> int:
        if not (prefix := _POD_PREFIX.match(text)):
            return self._default_origin
        pod, container, name, replica = prefix.groups()
        return self._named(workload_of(pod) if pod else name, "", f"{pod} {container} {replica}")

    def origin_of_fields(self, service: str, namespace: str) -> int:
        return self._named(service, namespace, "") if service else self._default_origin

    def _origin_of_labels(self, text: str) -> int:
        return self._records.origin_of(self._common_labels | read_labels(text))

    def _origin_of_name(self, name: str, namespace: str, replica: str) -> int:
        return self._records.origin_of({"service": name, "namespace": namespace, "pod": replica})


class LogBatchParser:
    """Reads the commonest layouts many lines at a time, twice as fast as `LogLineParser`.

    It must agree with `LogLineParser` on every line that it reads, and leaves the others to it.
    """

    def __init__(self, parser: LogLineParser, dates: Dates, records: LogRecordParser) -> None:
        self._parser, self._dates, self._records = parser, dates, records

    def read(self, lines: list[str]) -> Sequence[Entry | None]:
        """Return an entry for each line, or None where `LogLineParser` must read the line."""
        text = "\n".join(lines)
        try:
            if not lines or not self._parser.can_batch or "Common labels: " in text:
                return [None] * len(lines)
            if lines[0].startswith("{"):
                return self._json(lines)
            if _LOGFMT_START.match(text):
                return self._logfmt(lines, text)
            return self._stamped(text)
        except (ValueError, RecursionError):
            return [None] * len(lines)

    def _stamped(self, text: str) -> list[Entry | None]:
        prefixes, stamps, texts = zip(*_ISO_STAMPED_LINE.findall(text + "\n"), strict=True)
        origins = {
            prefix: self._parser.origin_of_prefix(prefix) for prefix in dict.fromkeys(prefixes)
        }
        return self._timed(stamps, [origins[prefix] for prefix in prefixes], texts)

    def _logfmt(self, lines: list[str], text: str) -> list[Entry | None]:
        stamps, services = _TIME_FIELD.values_in(text), _SERVICE_FIELD.values_in(text)
        names = list(zip(services, _NAMESPACE_FIELD.values_in(text), strict=True))
        origins = {pair: self._parser.origin_of_fields(*pair) for pair in dict.fromkeys(names)}
        return self._timed(stamps, [origins[pair] for pair in names], lines)

    def _json(self, lines: list[str]) -> Sequence[Entry | None]:
        # The newline keeps a string that was cut off from running into the next line.
        records = json.loads("[" + ",\n".join(lines) + "]")
        if len(records) != len(lines):
            raise ValueError("not one record a line")
        return self._records.read_batch(records, lines)

    def _timed(
        self, stamps: Sequence[str], origins: Sequence[int], texts: Sequence[str]
    ) -> list[Entry | None]:
        times = iter(self._dates.read_all([stamp for stamp in stamps if stamp]))
        return [
            (next(times), origin, text) if stamp else None
            for stamp, origin, text in zip(stamps, origins, texts, strict=True)
        ]
