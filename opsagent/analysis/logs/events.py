"""Turns JSON, logfmt or plain lines into events, with their Java, Python, Go or Node traces."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from opsagent.analysis.logs.access import route_of, status_before_request
from opsagent.analysis.logs.layouts import split_level_prefix
from opsagent.analysis.logs.levels import (
    FAILED_REQUEST,
    Level,
    Marker,
    find_marker,
    speaks_of_failure,
)
from opsagent.domain.logs import LogLine
from opsagent.util.text import printable

_MESSAGE_KEYS = (
    *("msg", "message", "Message", "MESSAGE", "@message", "@m", "@mt"),
    *("event", "body", "Body", "short_message"),
)
_ERROR_KEYS = ("error", "err", "error.message", "exception.message")
_TRACE_KEYS = (
    *("stack_trace", "stacktrace", "stackTrace", "stack", "traceback", "exc_info", "@x"),
    *("exception", "Exception", "error.stack_trace", "error.stack", "exception.stacktrace"),
)
_STATUS_KEYS = ("status", "status_code", "statusCode", "http.status_code", "response_code")
_TYPE_KEYS = ("type", "class", "name", "kind")
_FAILURE_KEYS = frozenset(_ERROR_KEYS + _TRACE_KEYS)
_LOGFMT_PAIR = re.compile(r'(?<!\S)([\w.@-]++)=("(?:[^"\\]++|\\.)*+"|\S*+)')
_TIME = r"(?:\d{4}[-/]\d\d[-/]\d\d[T ])?\d\d:\d\d:\d\d(?:[.,]\d++)?(?:Z|[ ]?[-+]\d\d:?\d\d)?"
_LEADING_TIME = re.compile(rf"\[?{_TIME}\]?[ \t]++")
_KLOG_HEADER = re.compile(r"\d{4} [\d:.]++ ++\d++ \S+?\] ")
_SPRING_HEADER = re.compile(r"(?: ++\[[^]]*+\])? *+\d*+ --- (?:\[[^]]*+\] ++)*+\S++ ++: ")
_HEADER_CONTEXT = rf"""
    (?:
        (?:\[{_TIME}\]|{_TIME})
        # A thread, a logger or ids; but `[checkout] failed` and `[id: 7] lost` are messages.
      | [\[(](?:main|Server|(?=[A-Za-z_-]*+[\d.,=])(?:[\w.,=@\#$/ -]|:(?!\ )){{1,120}}+)[\])]
      | \[?(?i:trace|span|request|correlation)[_.-]?(?i:id)[=:]\ ?[\w-]*+\]?
      | \d++\#\d++:(?:\ \*\d++)?                 # nginx's process and connection
      | <\d++\.\d++\.\d++>                       # Erlang's process
      | [\w./-]++(?:(?<=\.go|\.py|\.rs|\.js)|(?<=\.java)):\d++:?  # the caller
      | (?:-{{1,2}}|[|:>])
    )[ \t]++
"""
_LOGGER = r"""
    (?:
        [A-Za-z][\w$]*+\.[\w.$\[\]/]++(?:\#\d++|(?::\w++){0,2}(?=\ ++[-:|]\ ))
      | (?:[a-z]\w*+\.){2,}+[A-Z][\w$]*+(?<!Exception)(?<!Error):?
      | (?:[a-z_]++|(?:[A-Z][a-z]++){2,}+)(?=\ ++-\ )
      | in\ \w++:                                # Flask
      | [\w.-]++(?=\t[^{])                       # zap
    )[ \t]++
"""
# Matches everything between the level and the message.
_HEADER_REST = re.compile(
    rf"""
    (?: :[\w.]++:(?!\d) | \[\d++\] | /[\w-]++\] | \ *+[\]>|:] )? [ \t]*+
    (?:{_HEADER_CONTEXT})*+ (?:{_LOGGER})? (?:{_HEADER_CONTEXT})*+
    """,
    re.VERBOSE,
)
_FAILED_REQUEST = re.compile(rf"{FAILED_REQUEST}(?: [A-Z][A-Z,]*+\b)?", re.ASCII)  # Envoy's flags
# A query, or the end of a long path, would push the status out of the template.
_REST_OF_TARGET = re.compile(r'^("\w++ [^ ?"]{0,80}+)[^ "]*+')
_SENTENCE = re.compile(r"(?:^| )[A-Za-z][a-z]++ [a-z]++ $")

_STACK_LINE = re.compile(
    r"""
      (?P<CRASH> panic:\ | fatal\ error:\ | Exception\ in\ thread )
    | (?P<CAUSED_BY> Caused\ by:\ )
    | (?P<TRACEBACK> Traceback\ \(most )
    | (?P<CHAIN> During\ handling\ of\ the\ above | The\ above\ exception\ was )
    | (?P<GOROUTINE> goroutine\ \d++\ .*:$ )
    | (?P<HEADER>
        (?=[A-Za-z])[\w.$]{0,150}(?:Exception|Error|\.\w{0,20}error|(?:exceptions|errors)\.\w++)
        (?:\$\w++)?
        (?::|\ \[|\s*+$) )
    | (?P<FRAME>
        \s++(?:at\ |File\ "|Suppressed:\ |Caused\ by:\ |/\S++(?:\ \+0x\w++)?$)
      | \s*+\.\.\.\ \d++\ (?:more|common)
      | at\ [\w.$/<>]++\(
      | (?:[\w/-]++\.[\w./*()\[\]-]{1,200}|panic)\((?:0x|\{|\.\.\.|\)$)    # a Go call
      | created\ by\ \S+\.  |  \[signal\ SIG  |  runtime\ stack:$ )
    | (?P<INDENTED> \t | \ \ )
    """,
    re.VERBOSE | re.ASCII,
)
_CLASS_NAME = re.compile(r"[A-Za-z_][\w.$]*+(?=:| \[|\s*+$)", re.ASCII)
_THREAD = re.compile(r'Exception in thread "[^"]*+" ')
_DOTTED_NAME = re.compile(r"(?<![\w.$])[A-Za-z][\w$]*+(?:\.[A-Za-z][\w$]*+)*+", re.ASCII)
_EXCEPTION_NAME = re.compile(r"[A-Z]\w{0,80}(?:Exception|Error)(?:\$\w+)?")
_GO_PANIC = "panic"

_MAX_PAUSE_SECONDS = 1.0  # between two lines of one event
# Lines this close were written together. A busy service always has an info line just before a
# crash, so a trace is joined to a line below warning level only within this many seconds.
_SAME_WRITE_SECONDS = 0.05
_MAX_PREFIX_LENGTH = 400
_TRACE_AFTER_A_PREFIX = re.compile(
    r"(?<= )(?:(?P<python>Traceback \(most recent call last\):$)|goroutine \d+ \["
    r"|\s++at [\w.$<>/]++ ?\("
    r"|(?P<header>(?:[a-z]\w*+\.)++[A-Z][\w$]*(?:Exception|Error)(?::|$)))"
)
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


class StackLineKind(Enum):
    CRASH = auto()  # `panic: …`, `Exception in thread …`
    HEADER = auto()  # `java.io.IOException: …`, `ValueError: …`
    CAUSED_BY = auto()
    TRACEBACK = auto()
    CHAIN = auto()  # Python's sentence between two tracebacks
    GOROUTINE = auto()
    FRAME = auto()
    INDENTED = auto()  # source code in a trace, or any other continuation


_TRACE_OPENINGS = (
    StackLineKind.CRASH,
    StackLineKind.HEADER,
    StackLineKind.CAUSED_BY,
    StackLineKind.TRACEBACK,
)


@dataclass(frozen=True, slots=True)
class LogEvent:
    """One thing that a service logged. With a stack trace, it can cover many lines."""

    time: float
    service: str
    level: Level
    message: str
    exception: str | None  # the root cause's short class name
    cause: str  # that exception's line, or ""
    line: str  # the first line, as it was logged

    @property
    def speaks_of_failure(self) -> bool:
        return speaks_of_failure(f"{self.message} {self.cause}")

    @property
    def is_trouble(self) -> bool:
        return self.level >= Level.WARNING or self.speaks_of_failure


def read_events(lines: Iterable[LogLine]) -> list[LogEvent]:
    """Return the events in the lines, in time order. Lines with equal times keep their order."""
    events: list[_OpenEvent] = []
    streams: defaultdict[tuple[str, str], _Stream] = defaultdict(_Stream)
    for line in sorted(lines, key=attrgetter("time")):
        if event := streams[line.service, line.stream].read(line):
            events.append(event)
    return [event.finish() for event in events if not event.absorbed]


class _ParsedLine(NamedTuple):
    level: Level
    message: str
    # Text that may hold a stack trace: the message's other lines, and fields like `stack_trace`.
    details: str = ""


def _parse_entry(text: str, marker: Marker) -> _ParsedLine:
    """Split a log entry into its level, its message and its details. `text` must be printable."""
    if unprefixed := split_level_prefix(text):
        text, marker = unprefixed
    first, _, rest = text.partition("\n")
    fields = _structured_fields(first, marker)
    if fields is None:
        return _ParsedLine(marker.level, _plain_message(first, marker), rest)
    if not marker.is_field and isinstance(wrapped := fields.get("log"), str):
        wrapped = printable(wrapped)
        return _parse_entry(wrapped, find_marker(wrapped))

    fields = _with_nested_message(fields)
    whole = printable(_first_text(fields, _MESSAGE_KEYS)).strip()
    if whole.startswith('{"') or (_LEADING_TIME.match(whole) and _FAILURE_KEYS.isdisjoint(fields)):
        inner = find_marker(whole)  # the message is a log line itself
        return _parse_entry(whole, inner)._replace(level=inner.level or marker.level)
    message, _, more = (whole or route_of(first)).partition("\n")
    details = [more, rest]
    # Otherwise a failed request would share its template with the successful ones.
    statuses = (str(fields[key]) for key in _STATUS_KEYS if key in fields)
    if message and (failed := [s for s in statuses if len(s) == 3 and "400" <= s <= "599"]):
        message += f" status={failed[0]}"
    if message and str(fields.get("success")).lower() == "false":
        message += " success=false"
    if message and (code := fields.get("grpc.code", "OK")) != "OK":
        message += f" code={printable(str(code))[:30]}"
    if not _FAILURE_KEYS.isdisjoint(fields):
        error = printable(_error_text(fields)).strip().partition("\n")[0]
        if error not in message:
            message = f"{message}: {error}" if message else error
        details += map(printable, _trace_fields(fields))
    return _ParsedLine(marker.level, message or first.strip(), "\n".join(filter(None, details)))


def _structured_fields(line: str, marker: Marker) -> Mapping[str, object] | None:
    """Return the fields of a JSON or logfmt line, or None if the line is plain text."""
    if line.startswith("{"):
        return _json_object(line)
    if marker.level and not marker.is_field:
        return None
    if -1 < (brace := line.find('{"')) < marker.start:  # a runtime's prefix, then JSON
        return _json_object(line[brace:])
    if "msg=" in line or "message=" in line:
        pairs = {key: _unquoted(value) for key, value in _LOGFMT_PAIR.findall(line)}
        # Without a level, only a line that opens with a pair is logfmt and not a sentence.
        if marker.is_field or _LOGFMT_PAIR.match(line):
            return pairs
    return None


def _with_nested_message(fields: Mapping[str, object]) -> Mapping[str, object]:
    """If the message is in an inner object, as in an export's envelope, add that one's fields."""
    objects = [fields]
    for candidate in objects:
        if _first_text(candidate, _MESSAGE_KEYS):
            return fields if candidate is fields else {**fields, **candidate}
        inner = (value for key, value in candidate.items() if key not in _FAILURE_KEYS)
        objects += [value for value in inner if isinstance(value, dict)]
    return fields


def _json_object(text: str) -> Mapping[str, object] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _unquoted(value: str) -> str:
    if not value.startswith('"'):
        return value
    # Only these escapes: decoding `\u` could spell out a secret that masking did not see.
    text = value[1:].removesuffix('"')
    return text.replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\"", '"')


def _first_text(fields: Mapping[str, object], keys: tuple[str, ...]) -> str:
    for key in keys:
        value = fields.get(key)
        if value and isinstance(value, str):
            return value
    return ""


def _error_text(fields: Mapping[str, object]) -> str:
    for key in _ERROR_KEYS:
        value = fields.get(key)
        if isinstance(value, dict):
            value = _first_text(value, _MESSAGE_KEYS)
        if isinstance(value, str) and value not in ("", "<nil>", "null"):
            return "" if value.startswith("Traceback (") else value
    return ""


def _trace_fields(fields: Mapping[str, object]) -> Iterator[str]:
    """Yield the fields that may hold a trace, fullest last, as the last exception is the cause."""
    for key in _ERROR_KEYS + _TRACE_KEYS:
        value = fields.get(key)
        if isinstance(value, str):
            yield value
        elif isinstance(value, list):
            yield "\n".join(part for part in value if isinstance(part, str))
        elif isinstance(value, dict):
            if name := _first_text(value, _TYPE_KEYS):
                yield f"{name}: {_first_text(value, _MESSAGE_KEYS)}"
            yield _first_text(value, _TRACE_KEYS)


def _plain_message(line: str, marker: Marker) -> str:
    """Return a plain line without its header, such as the time, level, thread and logger."""
    if marker.level and not marker.end and (access := _FAILED_REQUEST.match(line)):
        # The client, the sizes and the user agent vary, and say nothing of the failure.
        return _REST_OF_TARGET.sub(r"\1", access[0][access[0].index('] "') + 2 :])
    if not marker.level and (status := status_before_request(line)):
        return f"status={status} {route_of(line)}"
    start = 0
    if line.startswith("panic: ", marker.start):  # the word is the message, and not just a level
        start = marker.start
    elif marker.end and not marker.is_field and not _SENTENCE.search(line, 0, marker.start):
        header = (
            _SPRING_HEADER.match(line, marker.end)
            or _KLOG_HEADER.match(line, marker.end)
            or _HEADER_REST.match(line, marker.end)
        )
        start = header.end() if header else marker.end
    elif time := _LEADING_TIME.match(line):
        start = time.end()
    return line[start:].strip() or line.strip()


def stack_line_kind(line: str) -> StackLineKind | None:
    """Return which kind of stack trace line this is, or None if it is not part of a trace."""
    match = _STACK_LINE.match(line)
    return StackLineKind[match.lastgroup] if match and match.lastgroup else None


def _exception_in(message: str) -> tuple[str | None, str]:
    """Return the last, innermost exception class in a message, and the text from there on."""
    if "Exception" in message or "Error" in message:
        for name in reversed(list(_DOTTED_NAME.finditer(message))):
            short = _short_class_name(name[0])
            if _EXCEPTION_NAME.fullmatch(short):
                return short, message[name.start() :].removesuffix("] with root cause")
    return None, ""


@dataclass(slots=True)
class _StackTrace:
    """The state of a stack trace that is being read line by line."""

    exception: str | None = None
    cause: str = ""
    last: StackLineKind | None = None
    has_frames: bool = False
    has_goroutines: bool = False
    # A Python traceback is open: its first unindented line names the exception.
    awaits_exception: bool = False

    def kind_of(self, line: str) -> StackLineKind | None:
        """Classify a line, allowing for a name like `socket.timeout` at the end of a traceback."""
        kind = stack_line_kind(line)
        if kind is None and self.awaits_exception and _CLASS_NAME.match(line):
            return StackLineKind.HEADER
        return kind

    def add(self, kind: StackLineKind, line: str) -> None:
        if kind is StackLineKind.CRASH and not line.startswith("Exception"):
            self.exception, self.cause = _GO_PANIC, line.strip()
        elif kind is StackLineKind.CRASH:
            if thread := _THREAD.match(line):  # Python names no exception on this line
                self._set_exception(line[thread.end() :])
        elif kind is StackLineKind.CAUSED_BY:
            self._set_exception(line.removeprefix("Caused by: "))
        elif kind is StackLineKind.HEADER:
            self._set_exception(line)
        self.has_frames |= kind is StackLineKind.FRAME
        self.has_goroutines |= kind is StackLineKind.GOROUTINE
        if kind in (StackLineKind.TRACEBACK, StackLineKind.HEADER):
            self.awaits_exception = kind is StackLineKind.TRACEBACK
        self.last = kind

    def add_text(self, text: str) -> None:
        for line in text.split("\n"):
            if kind := self.kind_of(line):
                self.add(kind, line)

    def root_cause(self, message: str) -> tuple[str | None, str]:
        """Return the exception's short name and line, from the trace or else from the message."""
        if self.exception:
            return self.exception, self.cause
        if self.has_goroutines and _GO_PANIC in message:  # a panic that the server recovered from
            return _GO_PANIC, message
        return _exception_in(message)

    def _set_exception(self, line: str) -> None:
        if name := _CLASS_NAME.match(line):
            self.exception, self.cause = _short_class_name(name[0]), line.strip()


@dataclass(slots=True)
class _OpenEvent:
    """An event that later lines may still add to."""

    source: LogLine
    level: Level
    message: str  # empty if the event starts with a traceback
    trace: _StackTrace
    absorbed: bool = False  # it turned out to be a line in the middle of another event

    def finish(self) -> LogEvent:
        line = self.source.text.lstrip("\r\n").partition("\n")[0].removesuffix("\r")
        exception, cause = self.trace.root_cause(self.message)
        level = self.level or (Level.ERROR if exception and self.trace.last else Level.UNKNOWN)
        message = self.message or cause or printable(line)
        return LogEvent(
            self.source.time, self.source.service, level, message, exception, cause, line
        )

    def accepts(self, kind: StackLineKind, pause: float) -> bool:
        """Return whether a stack trace line that comes after `pause` belongs to this event."""
        trace = self.trace
        if kind is StackLineKind.CRASH:
            return False
        if trace.last is None:
            if self.level >= Level.WARNING:
                return True
            if kind in _TRACE_OPENINGS:
                return pause <= _SAME_WRITE_SECONDS
            return kind is not StackLineKind.INDENTED
        if kind is StackLineKind.HEADER:
            return trace.awaits_exception or trace.exception is None
        if (
            kind is StackLineKind.TRACEBACK
            and trace.exception
            and trace.last is not StackLineKind.CHAIN
        ):
            # Where the frames were filtered out, so was the sentence that chains two tracebacks.
            return not trace.has_frames and pause <= _SAME_WRITE_SECONDS
        return True


@dataclass(slots=True)
class _Stream:
    """Reads the lines of one replica, in order."""

    open: _OpenEvent | None = None
    last_time: float = 0.0
    # Bare lines since the open event. If its trace continues after them, they were part of it.
    bare_lines: list[_OpenEvent] = field(default_factory=list)
    in_orphan_frames: bool = False
    last_text: str = ""
    prefix: str = ""  # the logger's prefix on each line of the open trace, with digits zeroed

    def read(self, line: LogLine) -> _OpenEvent | None:
        """Read one line, and return the event that it starts, if any."""
        text = printable(line.text).lstrip("\n")
        if not text or text.isspace():
            return None
        pause, self.last_time = line.time - self.last_time, line.time
        if pause > _MAX_PAUSE_SECONDS:
            self._reopen(None)

        text = self._without_prefix(text, pause)
        marker = find_marker(text)
        kind = None
        if not marker.end or text.startswith("panic: "):
            first = text.partition("\n")[0]
            kind = self.open.trace.kind_of(first) if self.open else stack_line_kind(first)
        if kind is None:
            return self._start(line, text, marker)
        if self.open and self.open.accepts(kind, pause):
            self._extend(self.open, kind, text)
            return None
        if kind in _TRACE_OPENINGS:
            return self._start_with_trace(line, text, kind)
        if kind is StackLineKind.INDENTED and not self.in_orphan_frames:
            return self._start(line, text, marker)
        self.in_orphan_frames = True
        return None

    def _without_prefix(self, text: str, pause: float) -> str:
        """Remove the time and level that some loggers put before every line of a stack trace."""
        previous, self.last_text = self.last_text, text
        if self.open and self.prefix and _zero_digits(text[: len(self.prefix)]) == self.prefix:
            rest = text[len(self.prefix) :]
            if self.open.trace.kind_of(rest):
                return rest
        self.prefix = ""
        match = (
            _TRACE_AFTER_A_PREFIX.search(text, 1, _MAX_PREFIX_LENGTH) if "\n" not in text else None
        )
        if not match or "{" in (prefix := _zero_digits(text[: match.start()])):
            return text
        if "0" not in prefix and not find_marker(prefix).end:  # it has no time and no level
            return text
        if not match["python"]:  # it must continue a line with the same prefix
            same_write = self.open and pause <= _SAME_WRITE_SECONDS and not self.open.trace.last
            if not (same_write and _zero_digits(previous[: len(prefix)]) == prefix):
                return text
            if match["header"] and _exception_in(previous)[0]:
                return text
        self.prefix = prefix
        return text[len(prefix) :]

    def _start(self, line: LogLine, text: str, marker: Marker) -> _OpenEvent:
        entry = _parse_entry(text, marker)
        event = _OpenEvent(line, entry.level, entry.message, _StackTrace())
        if entry.details:
            event.trace.add_text(entry.details)
        # A timestamp, an address or JSON opens a record of its own.
        is_bare = not entry.level and not text[0].isdigit() and text[0] not in "{["
        if is_bare and self.open and (self.open.level >= Level.WARNING or self.open.trace.last):
            self.bare_lines.append(event)
        else:
            self._reopen(event)
        return event

    def _start_with_trace(self, line: LogLine, text: str, kind: StackLineKind) -> _OpenEvent:
        message = "" if kind is StackLineKind.TRACEBACK else text.partition("\n")[0].strip()
        event = _OpenEvent(line, Level.ERROR, message, _StackTrace())
        event.trace.add_text(text)
        self._reopen(event)
        return event

    def _extend(self, event: _OpenEvent, kind: StackLineKind, text: str) -> None:
        event.trace.add_text(text)
        if kind is not StackLineKind.INDENTED:
            for bare_line in self.bare_lines:
                bare_line.absorbed = True
            self.bare_lines.clear()

    def _reopen(self, event: _OpenEvent | None) -> None:
        self.open = event
        self.bare_lines.clear()
        self.in_orphan_frames = False


def _short_class_name(name: str) -> str:
    return name.rstrip(".").rpartition(".")[2]


def _zero_digits(text: str) -> str:
    return text.translate(_DIGITS_TO_ZERO)
