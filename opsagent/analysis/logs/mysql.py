"""Reads what MySQL and MariaDB log over many lines: slow statements, and InnoDB's lock waits."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from opsagent.analysis.logs.levels import Level, find_marker
from opsagent.domain.logs import LogLine

QUERY_TIME = re.compile(r"# (Query_time: [\d.]++)")
STATEMENT_TIME = re.compile(r"SET (?>(?:(?!timestamp)\w++=\d++,)*)timestamp=(\d{9,10}(?:\.\d++)?);")
SLOW_HEADER = re.compile(r"# (?:Time|User@Host|Thread_id|Query_time|Rows_affected): ")
# The server writes these three lines whenever it opens its slow log.
SLOW_BANNER = re.compile(r"\S++(?<=,) Version: .* started with:$|Tcp port: \d|Time\s++Id Command\s")
_BEFORE_STATEMENT = re.compile(rf"#|use \S+;$|{STATEMENT_TIME.pattern}")

LOCK_WAIT = "TRX HAS BEEN WAITING"
_WAIT = re.compile(rf"-++ ({LOCK_WAIT} (\d{{1,15}}) (SEC|us|ns) FOR THIS LOCK TO BE GRANTED)")
_TRANSACTION = re.compile(r"---TRANSACTION (?:\S++ ACTIVE (?:\(PREPARED\) )?(\d{1,15}) sec)?")
_HEADING = re.compile(r".{0,60}INNODB MONITOR OUTPUT$")
_IN_REPORT = re.compile(rf"{_HEADING.pattern}|{_TRANSACTION.pattern}|{_WAIT.pattern}")
_THREAD = re.compile(r"M\w++ thread id (\d++),")
_ROW_LOCKS = re.compile(r" [1-9]\d*+ row lock\(s\)")
_AFTER_TRANSACTIONS, _AFTER_REPORT = "FILE I/O", "END OF INNODB MONITOR OUTPUT"
_SECONDS_IN = {"SEC": 1, "us": 1e-6, "ns": 1e-9}
_DATED = re.compile(r"\d{4}-\d\d-\d\d[T ]|\d++ \[[A-Z]")  # a file's lines have lost their date

_MIN_WAIT_SECONDS = 1  # Postgres, too, logs no shorter wait
MAX_RECORD_SECONDS = 2.0  # a shipper may send one record in two rounds
_MAX_STATEMENT_LENGTH = 1000


@dataclass(slots=True)
class MysqlRecord:
    """A slow statement or a lock wait."""

    source: LogLine
    line: str  # the one line that every such record has, by which a source can count them
    message: str
    statement: str = ""
    blocker: str = ""

    @property
    def detail(self) -> str:
        """Who held the lock and what was run, in the words of Postgres's log."""
        parts = {"Process holding the lock": self.blocker, "statement": self.statement}
        return " ".join(f"{name}: {text}" for name, text in parts.items() if text)


@dataclass(slots=True)
class _Transaction:
    age: float = 0
    thread: str = ""
    statement: str = ""
    holds_rows: bool = False
    waits: bool = False


@dataclass(slots=True)
class MysqlReader:
    """Reads one stream, whose entries may each hold a line or a whole record."""

    records: list[MysqlRecord] = field(default_factory=list)
    _opened: float = 0.0
    _in_slow_entry: bool = False
    _slow: MysqlRecord | None = None
    _transactions: list[_Transaction] | None = None  # None outside a report of InnoDB's monitor
    _saw_heading: bool = False  # without it, the list of transactions may lack its first ones
    _waits: list[tuple[float, MysqlRecord]] = field(default_factory=list)

    def takes(self, entry: LogLine) -> bool:
        """Read an entry if it is part of such a record, and return whether it was."""
        if entry.time - self._opened > MAX_RECORD_SECONDS:  # its end was cut off
            self._in_slow_entry, self._slow, self._transactions = False, None, None
        first = entry.text.partition("\n")[0].rstrip()
        opens = SLOW_HEADER.match(first) or STATEMENT_TIME.match(first) or _IN_REPORT.match(first)
        goes_on = self._in_slow_entry or self._transactions is not None
        if opens:
            self._opened = entry.time
        if not (opens or SLOW_BANNER.match(first) or (goes_on and not _is_own_entry(first))):
            return False
        for line in _lines_of(entry):
            if self._in_slow_entry or SLOW_HEADER.match(line) or STATEMENT_TIME.match(line):
                self._read_slow_entry(entry, line)
            elif self._transactions is not None or _IN_REPORT.match(line):
                self._read_report(entry, line)
        return True

    def _read_slow_entry(self, entry: LogLine, line: str) -> None:
        self._in_slow_entry = True
        if took := QUERY_TIME.match(line):
            self._slow = MysqlRecord(entry, line, took[1])
            self.records.append(self._slow)
        elif not _BEFORE_STATEMENT.match(line):
            if (slow := self._slow) and len(slow.statement) < _MAX_STATEMENT_LENGTH:
                slow.statement = f"{slow.statement} {line}".lstrip()
                slow.message += f" {line}"
            if line.endswith(";"):
                self._in_slow_entry, self._slow = False, None

    def _read_report(self, entry: LogLine, line: str) -> None:
        if self._transactions is None:
            self._transactions, self._waits = [_Transaction()], []
            self._saw_heading = bool(_HEADING.match(line))
        current = self._transactions[-1]
        if opened := _TRANSACTION.match(line):
            self._transactions.append(_Transaction(float(opened[1] or 0)))
        elif wait := _WAIT.match(line):
            current.waits, seconds = True, seconds_waited(line)
            if seconds >= _MIN_WAIT_SECONDS:
                self.records.append(MysqlRecord(entry, line, wait[1], current.statement))
                self._waits.append((seconds, self.records[-1]))
        elif thread := _THREAD.match(line):
            current.thread = thread[1]
        elif line == _AFTER_TRANSACTIONS:
            self._name_blocker(self._transactions)
        elif line == _AFTER_REPORT:
            self._transactions = None
        elif not current.thread:
            current.holds_rows |= bool(_ROW_LOCKS.search(line))
        elif not current.waits and len(current.statement) < _MAX_STATEMENT_LENGTH:
            current.statement = f"{current.statement} {line}".lstrip()

    def _name_blocker(self, transactions: list[_Transaction]) -> None:
        """InnoDB does not say who blocks whom, so a thread is named only if no other can be it."""
        longest = max((seconds for seconds, _ in self._waits), default=0) // 1
        holders = [t for t in transactions if t.holds_rows and not t.waits and t.age >= longest]
        for _, record in self._waits if len(holders) == 1 and self._saw_heading else ():
            record.blocker = holders[0].thread


def is_line_of_report(text: str) -> bool:
    """Return whether an entry is a single line that only InnoDB's monitor writes."""
    return "\n" not in text.strip() and bool(_IN_REPORT.match(text))


def seconds_waited(line: str) -> float:
    """Return how long a transaction has waited for a row, or 0 if the line does not say."""
    wait = _WAIT.match(line)
    return int(wait[2]) * _SECONDS_IN[wait[3]] if wait else 0


def _is_own_entry(line: str) -> bool:
    """Return whether a line is dated or reports trouble. The monitor's headings are capitals."""
    is_trouble = find_marker(line).level >= Level.WARNING and not line.isupper()
    return is_trouble or bool(_DATED.match(line))


def _lines_of(entry: LogLine) -> Iterator[str]:
    return filter(None, map(str.strip, entry.text.split("\n")))
