"""Recognises the lines of Java, Python, Go and Node stack traces, and names their root cause."""

import re
from dataclasses import dataclass
from enum import Enum, auto


class StackLineKind(Enum):
    CRASH = auto()  # `panic: …`, `Exception in thread …`
    HEADER = auto()  # `java.io.IOException: …`, `ValueError: …`
    CAUSED_BY = auto()
    TRACEBACK = auto()
    CHAIN = auto()  # Python's sentence between two tracebacks
    GOROUTINE = auto()
    FRAME = auto()
    INDENTED = auto()  # source code in a trace, or any other continuation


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
