"""Finds the time, the service and the text of each line of a log file."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from opsagent.analysis.logs.layouts import level_named
from opsagent.analysis.logs.levels import Level
from opsagent.sources.files.dates import Dates
from opsagent.sources.files.input import LOGCLI_STDERR, decode_json
from opsagent.sources.files.line_layout import (
    SYSLOG_HEADER,
    LineLayout,
    labels_in_prefix,
    syslog_header,
)
from opsagent.sources.files.log_records import (
    IS_AMOUNT,
    MIN_SPLIT_LINE_CHARACTERS,
    SERVICE_KEYS,
    LogRecordParser,
    NoTimeError,
    with_level,
)
from opsagent.sources.files.log_spool import Entry
from opsagent.sources.files.services import read_labels

_LOGFMT_START = re.compile(r"[\w.@]++=", re.ASCII)
_LOGFMT_PAIR = r'[^ "\n]*+(?: |"(?>(?:[^"\\\n]++|\\.)*)" )'
_LOGFMT_TIME_KEYS = ("time", "timestamp", "@timestamp", "ts", "@t", "t")

_LABELS = re.compile(r'(\{(?>(?:\w++="(?>(?:[^"\\]++|\\.)*)"(?:, )?)*)\})( ++|$)')
_CRI = re.compile(r"std(?:out|err) ([FP])(?: |$)")
_SYSLOG_HEADER = re.compile(SYSLOG_HEADER, re.ASCII)
_SWARM_TASK = re.compile(r"[\w-]++\.\w++\.[a-z\d]{12,}+@\S++ ++\| ?", re.ASCII)
# What Grafana, journalctl, stern and compose print between the lines. Group 1 holds labels.
_REMARK = re.compile(
    r"Common labels: (\{.*\})$|Line limit: |Total bytes processed: |-- [A-Z].* --$"
    r"|[-+] \S++(?: \S++)? › \S++$|Attaching to \S"
)
_NEXT_FILE = re.compile(r"==> (\S++) <==")  # tail and head print this between files
# After a time, these need `LogLineParser`: a split line, logcli's labels and a swarm task.
_SPECIAL_AFTER_STAMP = r"(?:std|\{[\w}]|[\w.-]++@)"
_PLAIN_AFTER_STAMP = f"(?:std(?:out|err) F |(?!{_SPECIAL_AFTER_STAMP}))"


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
    [form(key) for form in (str, str.title, str.upper) for key in _LOGFMT_TIME_KEYS]
)
_SERVICE_FIELD, _NAMESPACE_FIELD = _LogfmtField(SERVICE_KEYS), _LogfmtField(["namespace"])


class LogLineParser:
    """Finds the time and the origin of each line of one file."""

    def __init__(self, layout: LineLayout, dates: Dates, records: LogRecordParser) -> None:
        self.layout = layout
        self.unfinished = False  # the container runtime split the last line; the rest follows
        self.is_logcli = False
        self.prefixed: tuple[int, str] | None = None  # origin and text of a line with no time
        self._dates, self._records = dates, records
        self._default_origin = records.origin_of({})
        self._common_labels: dict[str, str] = {}
        self._label_width = 1 << 20
        self._labelled = lru_cache(maxsize=4096)(self._origin_of_labels)
        self._named = lru_cache(maxsize=4096)(self._origin_of_name)
        self._prefixed = lru_cache(maxsize=4096)(self.origin_of_prefix)

    def read(self, line: str) -> Entry | None:
        """Return the line as an entry, or None if it has no time. May raise ValueError."""
        if not (prefix := self.layout.prefix.match(line)):
            return self._unprefixed(line)
        origin, text = self._prefixed(prefix[0]), line[prefix.end() :]
        if text and (entry := self._unprefixed(text)):
            return entry[0], origin if entry[1] == self._default_origin else entry[1], entry[2]
        self.prefixed = origin, text
        return None

    def consume_remark(self, line: str) -> bool:
        """Return whether the exporting tool wrote this line itself, and note any labels in it."""
        if file := _NEXT_FILE.fullmatch(line):
            self._records.start_file(file[1])
            self._default_origin = self._records.origin_of({})
            return True
        if not (match := LOGCLI_STDERR.match(line) or _REMARK.match(line)):
            return False
        if match[1]:
            self.is_logcli, self._common_labels = True, read_labels(match[1])
            self._default_origin = self._records.origin_of(self._common_labels)
            self._labelled.cache_clear()
        return True

    def origin_of_prefix(self, text: str) -> int:
        return self._records.origin_of(labels_in_prefix(text)) if text else self._default_origin

    def read_header(self, header: str) -> tuple[int, Level] | None:
        """Return the origin and level in syslog's header, or None if it only looks like one."""
        if not (parts := syslog_header(header)):
            return None
        host, program, level = parts
        is_own = program in self.layout.own_programs
        return self._default_origin if is_own else self._named(program, "", host), level

    def origin_of_fields(self, service: str, namespace: str) -> int:
        is_name = service and not IS_AMOUNT.fullmatch(service)
        return self._named(service, namespace, "") if is_name else self._default_origin

    def _unprefixed(self, line: str) -> Entry | None:
        if line[0] == "{":
            return self._json(line)
        if stamp := self.layout.leading.match(line):
            return self._after_stamp(self._dates.read(stamp[2]), line[stamp.end() :], stamp[1])
        if _LOGFMT_START.match(line) and (field := _TIME_FIELD.values_in(line)[0]):
            names = _SERVICE_FIELD.values_in(line) + _NAMESPACE_FIELD.values_in(line)
            return self._dates.read(field), self.origin_of_fields(*names), line
        if later := self.layout.later_stamp(line):
            return self._dates.read(later), self._default_origin, line
        return None

    def _json(self, line: str) -> Entry:
        try:
            record, end = decode_json(line)
        except (ValueError, RecursionError):
            raise ValueError("not valid JSON") from None
        if end < len(line) and line[end:].strip(" \t,"):
            raise ValueError("not valid JSON")
        if self._common_labels and isinstance(labels := record.get("labels", {}), dict):
            record["labels"] = self._common_labels | labels
        try:
            entry = self._records.read(record, line)
        except NoTimeError:
            if not (inner := self._timed_message(record)):
                raise
            entry = inner
        if "log" in record and "stream" in record:  # Docker's json-file driver
            has_ending = str(record["log"]).endswith("\n")
            self.unfinished = len(entry[2]) > MIN_SPLIT_LINE_CHARACTERS and not has_ending
        return entry

    def _timed_message(self, record: dict[str, Any]) -> Entry | None:
        """Read a record that has no time of its own, but wraps a line that has."""
        origin, text = self._records.untimed(record)
        if not (text and (entry := self._unprefixed(text))):
            return None
        return entry[0], entry[1] if origin == self._default_origin else origin, entry[2]

    def _after_stamp(self, time: float, text: str, priority: str | None) -> Entry:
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
        origin = self._default_origin
        header = _SYSLOG_HEADER.match(text) if self.layout.is_syslog else None
        if header and (stated := self.read_header(header[0])):
            origin, text = stated[0], with_level(text[header.end() :], stated[1])
        elif "@" in text and (task := _SWARM_TASK.match(text)):
            origin, text = self._prefixed(task[0]), text[task.end() :]
        return time, origin, _with_priority(text, priority) if priority else text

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
        layout = parser.layout
        header = SYSLOG_HEADER if layout.is_syslog else ""
        # The groups: a source's prefix, syslog's priority, a leading time, syslog's header, a later
        # time (two groups), and the text. A line that is left to the other parser has no time.
        self._stamped_line = re.compile(
            rf"((?>(?:{layout.prefix.pattern})?))(?>(?:(?>{layout.leading.pattern})"
            rf"{_PLAIN_AFTER_STAMP}((?>(?:{header})?))"
            rf"|(?![\w.@]++=|\{{|(?:\S++ ++){{1,4}}?{_SPECIAL_AFTER_STAMP})"
            rf"(?={layout.later.pattern}))?)(.*+)\n",
            re.ASCII,
        )
        self._origin = lru_cache(maxsize=4096)(self._find_origin)

    def read(self, lines: list[str]) -> Sequence[Entry | None]:
        """Return an entry for each line, or None where `LogLineParser` must read the line."""
        text = "\n".join(lines)
        if " <==" in text:
            self._origin.cache_clear()
            return [None] * len(lines)
        try:
            if not lines or self._parser.is_logcli or "Common labels: " in text:
                return [None] * len(lines)
            if lines[0].startswith("{"):
                return self._json(lines)
            if _LOGFMT_START.match(text):
                return self._logfmt(lines, text)
            return self._stamped(text)
        except (ValueError, RecursionError):
            return [None] * len(lines)

    def _stamped(self, text: str) -> list[Entry | None]:
        rows = self._stamped_line.findall(text + "\n")
        prefixes, priorities, leading, headers, later, marked, texts = zip(*rows, strict=True)
        stamps = leading if all(leading) else list(map(max, leading, later, marked))
        if any(priorities):
            texts = tuple(map(_with_priority, texts, priorities))
        return self._timed(stamps, list(map(self._origin, prefixes, headers)), texts)

    def _find_origin(self, prefix: str, header: str) -> int:
        if not header:
            return self._parser.origin_of_prefix(prefix)
        stated = self._parser.read_header(header)
        if prefix or not stated or stated[1] >= Level.WARNING:
            raise ValueError("not a plain header")
        return stated[0]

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
        if all(stamps):
            return list(zip(self._dates.read_all(stamps), origins, texts, strict=True))
        times = iter(self._dates.read_all([stamp for stamp in stamps if stamp]))
        return [
            (next(times), origin, text) if stamp else None
            for stamp, origin, text in zip(stamps, origins, texts, strict=True)
        ]


def _with_priority(text: str, priority: str) -> str:
    """Apply syslog's <PRI>, which is eight times the facility, plus the level."""
    return with_level(text, level_named(str(int(priority) % 8))) if priority else text
