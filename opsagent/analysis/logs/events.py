"""Turns log lines into events, each with its message and its stack trace."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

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
    *("event", "body", "Body"),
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
_CONTEXT = rf"""
    (?:
        (?:\[{_TIME}\]|{_TIME})
        # A thread, a logger or ids; but `[checkout] failed` and `[id: 7] lost` are messages.
      | [\[(](?:main|Server|(?=[A-Za-z_-]*+[\d.,=])(?:[\w.,=@\#$/ -]|:(?!\ )){{1,120}}+)[\])]
      | \[?(?i:trace|span|request|correlation)[_.-]?(?i:id)[=:]\ ?[\w-]*+\]?
      | \d++\#\d++:(?:\ \*\d++)?                 # nginx's process and connection
      | <\d++\.\d++\.\d++>                       # Erlang's process
      | [\w./-]++(?<=\.go|\.py|\.rs|\.js):\d++:? # the caller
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
# What stands between the level and the message.
_HEADER_REST = re.compile(
    rf"""
    (?: :[\w.]++:(?!\d) | \[\d++\] | /[\w-]++\] | \ *+[\]>|:] )? [ \t]*+
    (?:{_CONTEXT})*+ (?:{_LOGGER})? (?:{_CONTEXT})*+
    """,
    re.VERBOSE,
)
_FAILED_REQUEST = re.compile(rf"{FAILED_REQUEST}(?: [A-Z][A-Z,]*+\b)?", re.ASCII)  # Envoy's flags
# A query, or the end of a long path, would push the status out of the template.
_REST_OF_TARGET = re.compile(r'^("\w++ [^ ?"]{0,80}+)[^ "]*+')
_SENTENCE = re.compile(r"(?:^| )[A-Za-z][a-z]++ [a-z]++ $")

_PART = re.compile(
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
_CLASS = re.compile(r"[A-Za-z_][\w.$]*+(?=:| \[|\s*+$)", re.ASCII)
_THREAD = re.compile(r'Exception in thread "[^"]*+" ')
_NAME = re.compile(r"(?<![\w.$])[A-Za-z][\w$]*+(?:\.[A-Za-z][\w$]*+)*+", re.ASCII)
_EXCEPTION_NAME = re.compile(r"[A-Z]\w{0,80}(?:Exception|Error)(?:\$\w+)?")
_GO_PANIC = "panic"

# The longest pause, in seconds, between two lines of one event.
_MAX_PAUSE = 1.0
# Lines this close were written in one go. A busy service always has some info line just before
# a crash, so only this much ties a trace to a line that is not itself trouble.
_SAME_WRITE = 0.05
_MAX_PREFIX = 400
_TRACE_AFTER_A_PREFIX = re.compile(
    r"(?<= )(?:(?P<python>Traceback \(most recent call last\):$)|goroutine \d+ \["
    r"|\s++at [\w.$<>/]++ ?\("
    r"|(?P<header>(?:[a-z]\w*+\.)++[A-Z][\w$]*(?:Exception|Error)(?::|$)))"
)
_DIGITS = str.maketrans("123456789", "0" * 9)


class ParsedLine(NamedTuple):
    level: Level
    message: str
    # What may hold a stack trace: the message's further lines, and fields such as `stack_trace`.
    details: str = ""


def read_entry(text: str, marker: Marker) -> ParsedLine:
    """Splits printable text, whose level marker is known, into its message and the rest."""
    first, _, rest = text.partition("\n")
    fields = _fields(first, marker)
    if fields is None:
        return ParsedLine(marker.level, _plain_message(first, marker), rest)
    if not marker.is_field and isinstance(wrapped := fields.get("log"), str):
        wrapped = printable(wrapped)
        return read_entry(wrapped, find_marker(wrapped))

    message, _, more = printable(_first_text(fields, _MESSAGE_KEYS)).strip().partition("\n")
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
        details += map(printable, _traces(fields))
    return ParsedLine(marker.level, message or first.strip(), "\n".join(filter(None, details)))


def _fields(line: str, marker: Marker) -> Mapping[str, object] | None:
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


def _traces(fields: Mapping[str, object]) -> Iterator[str]:
    """The fullest account comes last, as the last exception named counts as the root cause."""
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
    if marker.level and not marker.end and (access := _FAILED_REQUEST.match(line)):
        # The client, the sizes and the user agent vary, and say nothing of the failure.
        return _REST_OF_TARGET.sub(r"\1", access[0][access[0].index('] "') + 2 :])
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


class StackLineKind(Enum):
    CRASH = auto()  # `panic: …`, `Exception in thread …`
    HEADER = auto()  # `java.io.IOException: …`, `ValueError: …`
    CAUSED_BY = auto()
    TRACEBACK = auto()
    CHAIN = auto()  # Python's sentence between two tracebacks
    GOROUTINE = auto()
    FRAME = auto()
    INDENTED = auto()  # source code in a trace, or any other continuation


def part_of_trace(line: str) -> StackLineKind | None:
    match = _PART.match(line)
    return StackLineKind[match.lastgroup] if match and match.lastgroup else None


def named_exception(message: str) -> tuple[str | None, str]:
    """The last exception class in a message, as wrappers come first, and the text from there."""
    if "Exception" in message or "Error" in message:
        for name in reversed(list(_NAME.finditer(message))):
            short = _short(name[0])
            if _EXCEPTION_NAME.fullmatch(short):
                return short, message[name.start() :].removesuffix("] with root cause")
    return None, ""


def _short(name: str) -> str:
    return name.rstrip(".").rpartition(".")[2]


@dataclass(slots=True)
class StackTrace:
    """What the lines of one stack trace have told so far."""

    exception: str | None = None
    cause: str = ""
    last: StackLineKind | None = None
    has_frames: bool = False
    has_goroutines: bool = False
    # A Python traceback is open: its first unindented line names the exception.
    awaits_exception: bool = False

    def part_of(self, line: str) -> StackLineKind | None:
        """As `part_of_trace`, but knows that `socket.timeout: …` can end a traceback."""
        part = part_of_trace(line)
        if part is None and self.awaits_exception and _CLASS.match(line):
            return StackLineKind.HEADER
        return part

    def add(self, part: StackLineKind, line: str) -> None:
        if part is StackLineKind.CRASH and not line.startswith("Exception"):
            self.exception, self.cause = _GO_PANIC, line.strip()
        elif part is StackLineKind.CRASH:
            if thread := _THREAD.match(line):  # Python's has no name on this line
                self._name(line[thread.end() :])
        elif part is StackLineKind.CAUSED_BY:
            self._name(line.removeprefix("Caused by: "))
        elif part is StackLineKind.HEADER:
            self._name(line)
        self.has_frames |= part is StackLineKind.FRAME
        self.has_goroutines |= part is StackLineKind.GOROUTINE
        if part in (StackLineKind.TRACEBACK, StackLineKind.HEADER):
            self.awaits_exception = part is StackLineKind.TRACEBACK
        self.last = part

    def add_text(self, text: str) -> None:
        for line in text.split("\n"):
            if part := self.part_of(line):
                self.add(part, line)

    def root_cause(self, message: str) -> tuple[str | None, str]:
        """The exception's short name and its line, from the trace or else from the message."""
        if self.exception:
            return self.exception, self.cause
        if self.has_goroutines and _GO_PANIC in message:  # one that a server recovered from
            return _GO_PANIC, message
        return named_exception(message)

    def _name(self, line: str) -> None:
        if name := _CLASS.match(line):
            self.exception, self.cause = _short(name[0]), line.strip()


_OPENINGS = (
    StackLineKind.CRASH,
    StackLineKind.HEADER,
    StackLineKind.CAUSED_BY,
    StackLineKind.TRACEBACK,
)


@dataclass(frozen=True, slots=True)
class LogEvent:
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
    """The events in the lines, by time. Lines with equal times are read in the order given."""
    drafts: list[_OpenEvent] = []
    streams: defaultdict[tuple[str, str], _Stream] = defaultdict(_Stream)
    for line in sorted(lines, key=attrgetter("time")):
        if draft := streams[line.service, line.stream].read(line):
            drafts.append(draft)
    return [draft.finish() for draft in drafts if not draft.absorbed]


def _blanked(text: str) -> str:
    return text.translate(_DIGITS)


@dataclass(slots=True)
class _OpenEvent:
    """An event that later lines may still add to."""

    source: LogLine
    level: Level
    message: str  # empty where a trace has no line before it
    trace: StackTrace
    absorbed: bool = False  # it turned out to be a line in the middle of another event

    def finish(self) -> LogEvent:
        line = self.source.text.lstrip("\r\n").partition("\n")[0].removesuffix("\r")
        exception, cause = self.trace.root_cause(self.message)
        level = self.level or (Level.ERROR if exception and self.trace.last else Level.UNKNOWN)
        message = self.message or cause or printable(line)
        return LogEvent(
            self.source.time, self.source.service, level, message, exception, cause, line
        )

    def takes(self, part: StackLineKind, pause: float) -> bool:
        """Whether a line of a trace, after this pause, belongs to this event."""
        trace = self.trace
        if part is StackLineKind.CRASH:
            return False
        if trace.last is None:
            if part is StackLineKind.INDENTED:
                return self.level >= Level.WARNING
            return self.level >= Level.WARNING or part not in _OPENINGS or pause <= _SAME_WRITE
        if part is StackLineKind.HEADER:
            return trace.awaits_exception or trace.exception is None
        if (
            part is StackLineKind.TRACEBACK
            and trace.exception
            and trace.last is not StackLineKind.CHAIN
        ):
            # Where the frames were filtered out, so was the sentence that chains two tracebacks.
            return not trace.has_frames and pause <= _SAME_WRITE
        return True


@dataclass(slots=True)
class _Stream:
    """Reads the lines of one replica, in order."""

    open: _OpenEvent | None = None
    last_time: float = 0.0
    # Bare lines since the open event: the rest of its message, if its trace goes on after them.
    strays: list[_OpenEvent] = field(default_factory=list)
    in_orphan_frames: bool = False
    last_text: str = ""
    prefix: str = ""  # what the logger puts before each line of the open trace, digits blanked

    def read(self, line: LogLine) -> _OpenEvent | None:
        """The event that this line starts, if it starts one."""
        text = printable(line.text).lstrip("\n")
        if not text or text.isspace():
            return None
        pause, self.last_time = line.time - self.last_time, line.time
        if pause > _MAX_PAUSE:
            self._reopen(None)

        text = self._without_prefix(text, pause)
        marker = find_marker(text)
        part = None
        if not marker.end or text.startswith("panic: "):
            first = text.partition("\n")[0]
            part = self.open.trace.part_of(first) if self.open else part_of_trace(first)
        if part is None:
            return self._start(line, text, marker)
        if self.open and self.open.takes(part, pause):
            self._extend(self.open, part, text)
            return None
        if part in _OPENINGS:
            return self._start_with_trace(line, text, part)
        if part is StackLineKind.INDENTED and not self.in_orphan_frames:
            return self._start(line, text, marker)
        self.in_orphan_frames = True
        return None

    def _without_prefix(self, text: str, pause: float) -> str:
        """Some loggers write their time and level before every line of a stack trace."""
        previous, self.last_text = self.last_text, text
        if self.open and self.prefix and _blanked(text[: len(self.prefix)]) == self.prefix:
            rest = text[len(self.prefix) :]
            if self.open.trace.part_of(rest):
                return rest
        self.prefix = ""
        found = _TRACE_AFTER_A_PREFIX.search(text, 1, _MAX_PREFIX) if "\n" not in text else None
        if not found or "{" in (prefix := _blanked(text[: found.start()])) or "0" not in prefix:
            return text
        if not found["python"]:  # this must go on from a line with the same prefix
            same_write = self.open and pause <= _SAME_WRITE and not self.open.trace.last
            if not (same_write and _blanked(previous[: len(prefix)]) == prefix):
                return text
            if found["header"] and named_exception(previous)[0]:
                return text
        self.prefix = prefix
        return text[len(prefix) :]

    def _start(self, line: LogLine, text: str, marker: Marker) -> _OpenEvent:
        entry = read_entry(text, marker)
        draft = _OpenEvent(line, entry.level, entry.message, StackTrace())
        if entry.details:
            draft.trace.add_text(entry.details)
        # A timestamp, an address or JSON opens a record of its own.
        is_bare = not entry.level and not text[0].isdigit() and text[0] not in "{["
        if is_bare and self.open and (self.open.level >= Level.WARNING or self.open.trace.last):
            self.strays.append(draft)
        else:
            self._reopen(draft)
        return draft

    def _start_with_trace(self, line: LogLine, text: str, part: StackLineKind) -> _OpenEvent:
        message = "" if part is StackLineKind.TRACEBACK else text.partition("\n")[0].strip()
        draft = _OpenEvent(line, Level.ERROR, message, StackTrace())
        draft.trace.add_text(text)
        self._reopen(draft)
        return draft

    def _extend(self, draft: _OpenEvent, part: StackLineKind, text: str) -> None:
        draft.trace.add_text(text)
        if part is not StackLineKind.INDENTED:
            for stray in self.strays:
                stray.absorbed = True
            self.strays.clear()

    def _reopen(self, draft: _OpenEvent | None) -> None:
        self.open = draft
        self.strays.clear()
        self.in_orphan_frames = False
