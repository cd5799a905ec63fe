"""Turns the lines of a log file into entries: a line with a time, and those that go with it."""

from collections.abc import Iterable, Iterator
from itertools import chain, count, groupby, islice, pairwise

from opsagent.analysis.logs.events import StackLineKind, part_of_trace
from opsagent.analysis.logs.levels import is_kind
from opsagent.domain.logs import LineKind
from opsagent.sources.files.limits import MAX_NESTING, check_nesting
from opsagent.sources.files.logs.batches import Batches
from opsagent.sources.files.logs.layouts import Layouts
from opsagent.sources.files.logs.spool import Entry
from opsagent.sources.files.rejects import AmbiguousError, Rejects

FIX = "Each entry needs a date and time: use kubectl logs --timestamps, or logcli without -o raw."
# Past this, the lines that follow make a new entry at the same time.
_MAX_ENTRY_CHARACTERS = 100_000
_OPENINGS = (StackLineKind.CRASH, StackLineKind.TRACEBACK, StackLineKind.HEADER)
_LOOKAHEAD = 200


class Entries:
    def __init__(self, layouts: Layouts, batches: Batches, rejects: Rejects) -> None:
        self.lines_read = 0
        self._layouts, self._batches, self._rejects = layouts, batches, rejects
        self._last: Entry | None = None  # still open to further lines
        self._among_json = self._in_trace = False
        self._blank = 0

    def read(self, batches: Iterable[list[str]]) -> Iterator[Entry]:
        entries = self._joined(batches)
        start = list(islice(entries, _LOOKAHEAD))
        steps = [later[0] - earlier[0] for earlier, later in pairwise(start)]
        if steps and max(steps) <= 0 and min(steps) < 0:
            return _ties_reversed(chain(start, entries))
        return chain(start, entries)

    def _joined(self, batches: Iterable[list[str]]) -> Iterator[Entry]:
        number = 0
        for lines in batches:
            self._check_nesting(lines, number)
            entries = self._batches.read(lines)
            if lines and all(entries) and not self._layouts.unfinished:
                yield from filter(None, [self._last, *entries[:-1]])
                self._open(entries[-1], lines[-1])
            else:
                yield from filter(None, map(self._take, count(number + 1), lines, entries))
            number += len(lines)
        if self._last:
            yield self._last
        self.lines_read = number - self._blank - self._rejects.count

    def _check_nesting(self, lines: list[str], passed: int) -> None:
        if max(map(len, lines), default=0) > 2 * MAX_NESTING:  # or no line can close that many
            for number, line in enumerate(lines, passed + 1):
                if line[:1] == "{" and (line.find("{", 1) > 0 or "[" in line):
                    check_nesting(line, self._rejects.source.name, number)

    def _take(self, number: int, line: str, entry: Entry | None) -> Entry | None:
        """The entry that this line closes, if any."""
        layouts, last = self._layouts, self._last
        if not entry and (not line.strip() or layouts.is_chatter(line)):
            self._blank += 1
            return None
        was_cut, layouts.unfinished = layouts.unfinished, False
        try:
            entry = entry or layouts.read(line)
        except ValueError as error:
            # In a plain log, a brace may just go on with a message.
            if self._among_json or not last or line[0] != "{" or isinstance(error, AmbiguousError):
                self._rejects.add(number, error)
                return None
        if entry is None:
            done, self._last = self._without_time(number, line, last, self._among_json)
            return done
        if was_cut and last and len(last[2]) < _MAX_ENTRY_CHARACTERS:
            self._last = last[0], last[1], last[2] + entry[2]
            return None
        self._open(entry, line)
        return last

    def _open(self, entry: Entry | None, line: str) -> None:
        self._last, self._among_json, self._in_trace = entry, line[0] == "{", False

    def _without_time(
        self, number: int, line: str, last: Entry | None, among_json: bool
    ) -> tuple[Entry | None, Entry | None]:
        """The entry that this line closes, if any, and the one that is then open."""
        prefixed, self._layouts.prefixed = self._layouts.prefixed, None
        line = prefixed[1] if prefixed else line
        part = part_of_trace(line)
        if among_json and line.lstrip()[:1] == "{" and not self._in_trace:
            try:
                return last, self._layouts.read(line.lstrip())
            except ValueError as error:
                self._rejects.add(number, error)
                return None, last
        if last is None or "\0" in line or (among_json and not (part or self._in_trace)):
            self._rejects.add(number, "not valid JSON" if among_json else "no date and time")
            return None, last
        time, origin, text = last
        opens = not self._in_trace and (among_json or self._stands_alone(line, part, text))
        self._in_trace |= part is not None and part is not StackLineKind.INDENTED
        if opens or len(text) > _MAX_ENTRY_CHARACTERS or (prefixed and prefixed[0] != origin):
            return last, (time, prefixed[0] if prefixed else origin, line)
        return None, (time, origin, f"{text}\n{line}")

    def _stands_alone(self, line: str, part: StackLineKind | None, before: str) -> bool:
        """A crash is printed without a time, and must not vanish into the calm line before it."""
        if self._layouts.is_logcli or not (part in _OPENINGS or is_kind(line, LineKind.ERROR)):
            return False
        return part is StackLineKind.CRASH or not is_kind(before[:1000], LineKind.TROUBLE)


def _ties_reversed(entries: Iterable[Entry]) -> Iterator[Entry]:
    """logcli prints the newest first, to the second, which turns stack traces upside down."""
    for _, tied in groupby(entries, key=lambda entry: entry[0]):
        while batch := list(islice(tied, 2000)):
            yield from reversed(batch)
