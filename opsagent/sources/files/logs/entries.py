"""Turns the lines of a log file into entries: a line with a time, and those that go with it."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice, pairwise

from opsagent.analysis.logs.levels import is_kind
from opsagent.analysis.logs.traces import Part, part_of_trace
from opsagent.domain.logs import LineKind
from opsagent.sources.files.limits import MOST_NESTING, check_nesting
from opsagent.sources.files.logs.layouts import Layouts
from opsagent.sources.files.logs.spool import Entry
from opsagent.sources.files.rejects import Rejects

FIX = "Each entry needs a date and time: use kubectl logs --timestamps, or logcli without -o raw."
# Past this, the lines that follow make a new entry at the same time.
_MOST_ENTRY_CHARACTERS = 100_000
_OPENINGS = (Part.CRASH, Part.TRACEBACK, Part.HEADER)
_LOOKAHEAD = 200


class Entries:
    def __init__(self, layouts: Layouts, rejects: Rejects) -> None:
        self.lines_read = 0
        self._layouts, self._rejects = layouts, rejects
        self._in_trace = False

    def read(self, lines: Iterable[str]) -> Iterator[Entry]:
        entries = self._joined(lines)
        start = list(islice(entries, _LOOKAHEAD))
        steps = [later[0] - earlier[0] for earlier, later in pairwise(start)]
        if steps and max(steps) <= 0 and min(steps) < 0:
            return _ties_reversed(chain(start, entries))
        return chain(start, entries)

    def _joined(self, lines: Iterable[str]) -> Iterator[Entry]:
        layouts, name = self._layouts, self._rejects.source.name
        last: Entry | None = None
        last_line, blank, number = "", 0, 0
        for number, line in enumerate(lines, 1):
            if not line or line.isspace() or (line[4:5] == "/" and layouts.is_chatter(line)):
                blank += 1
                continue
            if len(line) > 2 * MOST_NESTING and line[0] == "{":
                check_nesting(line, name, number)
            was_cut, layouts.unfinished = layouts.unfinished, False
            try:
                entry = layouts.read(line)
            except ValueError as error:
                entry = None
                if not (last and last_line[0] != "{" and line[0] == "{"):
                    self._rejects.add(number, error)
                    continue
            if entry is None:
                done, last = self._without_time(number, line, last, last_line[:1] == "{")
            elif was_cut and last and len(last[2]) < _MOST_ENTRY_CHARACTERS:
                done, last = None, (last[0], last[1], last[2] + entry[2])
            else:
                done, last, last_line, self._in_trace = last, entry, line, False
            if done:
                yield done
        if last:
            yield last
        self.lines_read = number - blank - self._rejects.count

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
        self._in_trace |= part is not None and part is not Part.INDENTED
        if opens or len(text) > _MOST_ENTRY_CHARACTERS or (prefixed and prefixed[0] != origin):
            return last, (time, prefixed[0] if prefixed else origin, line)
        return None, (time, origin, f"{text}\n{line}")

    def _stands_alone(self, line: str, part: Part | None, before: str) -> bool:
        """A crash is printed without a time, and must not vanish into the calm line before it."""
        if self._layouts.is_logcli or not (part in _OPENINGS or is_kind(line, LineKind.ERROR)):
            return False
        return part is Part.CRASH or not is_kind(before[:1000], LineKind.TROUBLE)


def _ties_reversed(entries: Iterable[Entry]) -> Iterator[Entry]:
    """logcli prints the newest first, to the second, which turns stack traces upside down."""
    for _, tied in groupby(entries, key=lambda entry: entry[0]):
        while batch := list(islice(tied, 2000)):
            yield from reversed(batch)
