"""Turns log lines into events: one for each thing that happened, with its stack trace."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from opsagent.analysis.logs.failures import speaks_of_failure
from opsagent.analysis.logs.levels import Level, Marker, find_marker
from opsagent.analysis.logs.messages import read_entry
from opsagent.analysis.logs.traces import StackLineKind, StackTrace, named_exception, part_of_trace
from opsagent.domain.logs import LogLine
from opsagent.util.text import printable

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
