"""Joins log lines into events, with their Java, Python, Go or Node stack traces."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter

from opsagent.analysis.logs.entries import parse_entry
from opsagent.analysis.logs.layouts import split_level_prefix
from opsagent.analysis.logs.levels import (
    Level,
    Marker,
    find_marker,
    speaks_of_failure,
)
from opsagent.analysis.logs.locations import application_frame
from opsagent.analysis.logs.mysql import MysqlReader, MysqlRecord
from opsagent.domain.logs import LogLine
from opsagent.util.text import printable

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
_EXCEPTION_FIRST = re.compile(
    r"(?:Caused by: )?(?=[A-Za-z])[\w.$]{1,150}(?:Exception|Error|errors\.\w++): "
)
_THREAD = re.compile(r'Exception in thread "[^"]*+" ')
_DOTTED_NAME = re.compile(r"(?<![\w.$])[A-Za-z][\w$]*+(?>(?:\.[A-Za-z][\w$]*+)*)", re.ASCII)
_EXCEPTION_NAME = re.compile(r"[A-Z]\w{0,80}(?:Exception|Error)(?:\$\w+)?")
_GO_PANIC = "panic"

_MAX_PAUSE_SECONDS = 1.0  # between two lines of one event
# Lines this close were written together. A busy service always has an info line just before a
# crash, so a trace is joined to a line below warning level only within this many seconds.
_SAME_WRITE_SECONDS = 0.05
_MAX_PREFIX_LENGTH = 400
_DETAIL_LINE = re.compile(r"\[\d[\d-]*+\].{0,120}?\b(DETAIL|HINT|STATEMENT|CONTEXT|QUERY):  ")
_TRACE_AFTER_A_PREFIX = re.compile(
    r"(?<= )(?:(?P<python>Traceback \(most recent call last\):$)|goroutine \d+ \["
    r"|\s++at [\w.$<>/]++ ?\("
    r"|(?P<header>(?>(?:[a-z]\w*+\.)+)[A-Z][\w$]*(?:Exception|Error)(?::|$)))"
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
    frame: str = ""  # the deepest stack frame in the application's own code
    detail: str = ""  # a datastore's further lines, such as the statement and its blocker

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
        stream = streams[line.service, line.stream]
        if not stream.mysql.takes(line) and (event := stream.read(line)):
            events.append(event)
    finished = [event.finish() for event in events if not event.absorbed]
    finished += (_event_of(record) for s in streams.values() for record in s.mysql.records)
    return sorted(finished, key=attrgetter("time"))


def _event_of(record: MysqlRecord) -> LogEvent:
    time, service, *_ = record.source
    message, detail = printable(record.message), printable(record.detail)
    return LogEvent(time, service, Level.INFO, message, None, "", record.line, detail=detail)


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
    frame: str = ""
    found_frame: bool = False  # under the latest exception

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
        # Python lists the deepest frame last, and other languages first.
        if kind not in (StackLineKind.FRAME, StackLineKind.INDENTED):
            self.found_frame = False
        elif (self.awaits_exception or not self.found_frame) and (frame := application_frame(line)):
            self.frame, self.found_frame = frame, True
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
    detail: str = ""
    absorbed: bool = False  # it turned out to be a line in the middle of another event

    def finish(self) -> LogEvent:
        line = self.source.text.lstrip("\r\n").partition("\n")[0].removesuffix("\r")
        exception, cause = self.trace.root_cause(self.message)
        level = self.level or (Level.ERROR if exception and self.trace.last else Level.UNKNOWN)
        message = self.message or cause or printable(line)
        return LogEvent(
            self.source.time,
            self.source.service,
            level,
            message,
            exception,
            cause,
            line,
            self.trace.frame,
            self.detail.strip(),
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
    mysql: MysqlReader = field(default_factory=MysqlReader)

    def read(self, line: LogLine) -> _OpenEvent | None:
        """Read one line, and return the event that it starts, if any."""
        text = printable(line.text).lstrip("\n")
        if not text or text.isspace():
            return None
        pause, self.last_time = line.time - self.last_time, line.time
        if pause > _MAX_PAUSE_SECONDS:
            self._reopen(None)

        if (
            self.open
            and ":  " in text
            and (detail := _DETAIL_LINE.search(text, 0, _MAX_PREFIX_LENGTH))
        ):
            self.open.detail += f" {text[detail.start(1) :]}"
            return None
        text = self._without_prefix(text, pause)
        if (unprefixed := split_level_prefix(text)) and _EXCEPTION_FIRST.match(unprefixed[0]):
            text = unprefixed[0]
        marker = find_marker(text)
        kind = None
        # An exception's message may hold a level, as a driver's does: `PSQLException: ERROR: …`.
        if not marker.end or text.startswith("panic: ") or _EXCEPTION_FIRST.match(text):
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
        entry = parse_entry(text, marker)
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
