"""Reads a file or a pipe as text, CSV rows or JSON values, within limits."""

import codecs
import csv
import gzip
import io
import json
import re
import stat
import sys
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain, islice, repeat
from operator import add
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO, NamedTuple, TypeVar, cast

from opsagent.domain.evidence import Gap
from opsagent.errors import UsageError
from opsagent.util.text import one_line
from opsagent.util.units import counted

STDIN = Path("-")
MAX_NESTING = 100
MAX_HEADER_LINES = 10  # a CSV header must be among this many first lines
_MAX_LINE_CHARACTERS = 1_000_000
_MAX_LARGE_VALUE_CHARACTERS = 32_000_000
_MAX_FILE_BYTES = 10_000_000_000
# Real logs compress 5 to 50 times. A small file may have any ratio.
_MAX_COMPRESSION_RATIO, _RATIO_EXEMPT_BYTES = 200, 16_000_000
_MAX_SERIES = 100_000
_MAX_BYTES_IN_MEMORY = 16_000_000
# More unreadable lines than this could hide an incident, so they degrade the report.
_MAX_HARMLESS_REJECT_SHARE = 0.05
_BLOCK_BYTES = 1 << 16
_MAX_QUOTED_CHARACTERS = 200
_LAST_WORD = re.compile(r"(?<![^\s,;])[^\s,;]*+$")
_BATCH_ITEMS = 200
_DELIMITERS = ",;\t|"

# People save logcli's standard error along with its output. Group 1 holds the common labels.
LOGCLI_STDERR = re.compile(
    r"[\d/]{10} [\d:]{8} (?:https?://\S+/loki/api/|Common labels: (\{.*\})$|Ignoring labels)"
    r"|(?:Ingester|Querier|Cache|Summary|Index)\.[\w.]++ \t"  # --stats
)
_LOGCLI_PREAMBLE = re.compile(rf"(?>(?:(?:{LOGCLI_STDERR.pattern}).*+\n)*)", re.MULTILINE)
_NOT_A_BRACKET = re.compile(r'"(?>(?:[^"\\]++|\\.)*)"?|[^][{}"]++')
_HOLE = re.compile(rb"\A\0{4,}")
_COMMA = re.compile(r"[ \t\n]*+,[ \t\n]*+")
_TOKEN = re.compile(r"[^ \t\n]")
decode_json = json.JSONDecoder(strict=False).raw_decode

_Item = TypeVar("_Item")


class LimitError(UsageError):
    """The input exceeds a limit. This stops the run; the line is never just skipped."""


class AmbiguousError(ValueError):
    """A value with two readings. Skipping it would lose data, and guessing could mislead."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.fix = fix


class Slot(NamedTuple):
    offset: int
    size: int


class SpillBuffer:
    """Stores bytes in memory while they are few, then in a private temporary file."""

    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = Lock()  # tasks read concurrently
        weakref.finalize(self, _close_quietly, self._file)

    def put(self, data: bytes) -> Slot:
        with self._lock:
            try:
                self._file.seek(self.size)
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise UsageError(
                    f"Cannot keep what was read in a temporary file: {error.strerror}.",
                    "Set TMPDIR to a folder with as much room as the unpacked files take.",
                ) from error
            self.size += len(data)
            return Slot(self.size - len(data), len(data))

    def get(self, slot: Slot) -> bytes:
        with self._lock:
            self._file.seek(slot.offset)
            return self._file.read(slot.size)


class Input:
    """A file, a pipe or standard input, as text that can be read more than once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = "standard input" if path == STDIN else str(path)
        self.short_name = self.name if path == STDIN else path.name
        self.size: int | None = None  # a pipe has none
        self.modified = time.time()
        self.on_read: Callable[[int], None] = lambda position: None
        self._pipe: BinaryIO | None = None
        self._piped = SpillBuffer()
        try:
            self._inspect()
        except OSError as error:
            raise read_error(path, error) from error
        # Neither standard input nor the shell's <(…) has a meaningful name.
        nameless = path == STDIN or str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
        self.stem = "" if nameless else path.name

    def _inspect(self) -> None:
        if self.path == STDIN:
            if sys.stdin is None or sys.stdin.isatty():
                raise UsageError("Nothing is piped to --from -.", "Pipe logs in, or name a file.")
            self._pipe = sys.stdin.buffer
        elif stat.S_ISREG((status := self.path.stat()).st_mode):
            self.size, self.modified = status.st_size, status.st_mtime
            _check_size(self.name, self.size, self.size)
        else:
            self._pipe = self.path.open("rb")

    def blocks(self) -> Iterator[str]:
        """Yield the unpacked text in blocks, with every kind of line ending as a newline."""
        try:
            with self._open() as raw:
                packed = raw.peek(2)[:2] == b"\x1f\x8b"
                binary = gzip.GzipFile(fileobj=raw) if packed else raw
                decoder, unpacked = None, 0
                while block := binary.read(_BLOCK_BYTES):
                    decoder = decoder or _decoder_for(block)
                    unpacked += len(block)
                    _check_size(self.name, unpacked, raw.tell())
                    self.on_read(raw.tell())
                    # Text that was copied from a web page may have no-break spaces.
                    yield decoder.decode(block).replace("\xa0", " ")
                if decoder:
                    yield decoder.decode(b"", final=True)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            problem = f"{self.name} is cut off or damaged: {error}."
            raise UsageError(problem, "Export it again.") from error
        except OSError as error:
            raise read_error(self.path, error) from error

    def lines(self) -> Iterator[str]:
        """Yield the lines without their line endings."""
        return chain.from_iterable(self.line_batches())

    def quote_line(self, number: int) -> str:
        """Return a line for an error message to end with, or "" if it is not text."""
        try:
            line = next(islice(self.lines(), max(0, number - 1), None), "")
        except LimitError:
            return ""
        if len(line) > _MAX_QUOTED_CHARACTERS:
            # Cut between words, since masking would not recognise half of a secret.
            line = _LAST_WORD.sub("", line[:_MAX_QUOTED_CHARACTERS]) + "…"
        return f"\n  {one_line(line)}" if line.strip() and "\0" not in line else ""

    def line_batches(self) -> Iterator[list[str]]:
        rest, lines_read = "", 0
        for block in self.blocks():
            lines = (rest + block).split("\n")
            if len(lines[0]) > _MAX_LINE_CHARACTERS:  # only the first can span blocks
                raise LimitError(
                    f"{self.name}, line {lines_read + 1}: a line of over "
                    f"{_MAX_LINE_CHARACTERS:,} characters.",
                    "Export one record a line.",
                )
            rest = lines.pop()
            lines_read += len(lines)
            yield lines
        if rest:
            yield [rest]

    def _open(self) -> io.BufferedReader:
        if self._pipe:
            return io.BufferedReader(_RewindablePipe(self._pipe, self._piped))
        return self.path.open("rb")


class _RewindablePipe(io.RawIOBase):
    """Replays what was already read from a pipe, then continues with the pipe."""

    def __init__(self, pipe: BinaryIO, buffer: SpillBuffer) -> None:
        self._pipe, self._buffer, self._position = pipe, buffer, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, target: object) -> int:
        view = cast(memoryview, target)
        if self._position == self._buffer.size:
            self._buffer.put(self._pipe.read(_BLOCK_BYTES))
        data = self._buffer.get(Slot(self._position, len(view)))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


class JsonCursor:
    """Walks through a JSON document of any size, holding one value at a time."""

    def __init__(self, source: Input, *, large: bool = False) -> None:
        """With `large`, allow longer values and skip the slow check of their depth."""
        self._large = large
        self._name, self._blocks = source.name, source.blocks()
        self._text = next(self._blocks, "")
        self._at = preamble_length(self._text)
        self._line, self._counted_to = 1, 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at
        return self._line

    def peek(self) -> str:
        """Return the next character that is not whitespace, or "" at the end."""
        while not (token := _TOKEN.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._refill():
                return ""
        self._at = token.start()
        return token[0]

    def ahead(self, characters: int) -> str:
        """Return the text that comes next, without consuming it."""
        self.peek()
        while len(self._text) - self._at < characters and self._refill():
            pass
        return self._text[self._at : self._at + characters]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = decode_json(self._text, self._at)
            except (ValueError, RecursionError) as error:
                self._check_limits(self._text[self._at :], whole=isinstance(error, RecursionError))
                if not self._refill(self._read_ahead_size()):
                    raise self._syntax_error() from None
                continue
            # A number at the end of a block may continue in the next.
            if end + 2 < len(self._text) or not isinstance(value, int | float):
                break
            size = end - self._at
            if not self._refill():
                end = self._at + size
                break
        if end - self._at > 2 * MAX_NESTING and not self._large:
            self._check_limits(self._text[self._at : end], whole=True)
        self._at = end
        return value

    def items(self, brackets: str = "[]") -> Iterator[None]:
        """Yield before each item of an array. The caller must then read the item."""
        self._expect(brackets[0])
        if self.peek() == brackets[1]:
            self._at += 1
            return
        yield
        while self._expect("," + brackets[1]) == ",":
            yield

    def values(self) -> Iterator[tuple[int, Any]]:
        """Yield each item of an array with its line number, twice as fast as `items` would."""
        for _ in self.items():
            self.peek()
            text, at, line = self._text, self._at, self.line
            while True:  # `value` takes the item at the end of the block, and any faulty one
                try:
                    value, end = decode_json(text, at)
                except (ValueError, RecursionError):
                    break
                comma = _COMMA.match(text, end)
                if not comma or (end - at > 2 * MAX_NESTING and may_nest_deeply([text[at:end]])):
                    break
                yield line, value
                line, at = line + text.count("\n", at, comma.end()), comma.end()
            self._at = at
            self.peek()
            yield self.line, self.value()

    def keys(self) -> Iterator[str]:
        """Yield each key of an object. The caller must then read its value."""
        for _ in self.items("{}"):
            key = str(self.value())
            self._expect(":")
            yield key

    def _expect(self, choices: str) -> str:
        if not (token := self.peek()) or token not in choices:
            raise self._syntax_error()
        self._at += 1
        return token

    def _read_ahead_size(self) -> int:
        """Double the buffer, so that a long value is not decoded again for every block."""
        buffered = len(self._text) - self._at
        return min(buffered, _MAX_LARGE_VALUE_CHARACTERS - buffered) if self._large else 0

    def _refill(self, min_characters: int = 0) -> bool:
        blocks = []
        for block in self._blocks:
            blocks.append(block)
            if (min_characters := min_characters - len(block)) <= 0:
                break
        if not blocks:
            return False
        block = "".join(blocks)
        self._line = self.line
        self._text, self._at, self._counted_to = self._text[self._at :] + block, 0, 0
        return True

    def _check_limits(self, text: str, *, whole: bool) -> None:
        if whole:
            check_nesting(text, self._name, self.line)
        limit = _MAX_LARGE_VALUE_CHARACTERS if self._large else _MAX_LINE_CHARACTERS
        if len(text) > limit:
            raise LimitError(
                f"{self._name}, line {self.line}: a JSON value is broken, or has over "
                f"{limit:,} characters.",
                "Remove it, or save the answer again.",
            )

    def _syntax_error(self) -> UsageError:
        problem = f"{self._name}, line {self.line}: the JSON is cut off or not valid."
        return UsageError(problem, "Save it again.")


@dataclass
class Rejects:
    """Counts the unreadable lines of one file."""

    source: Input
    noun: str = "line"
    count: int = 0
    first: str = ""
    first_line: int = 0

    def add(self, line_number: int, reason: object) -> None:
        if isinstance(reason, AmbiguousError):
            problem = f"{self.source.name}, line {line_number}: {reason}."
            raise UsageError(problem + self.source.quote_line(line_number), reason.fix)
        if not self.count:
            self.first, self.first_line = f"line {line_number}: {reason}", line_number
        self.count += 1

    def notes(self, read: int, fix: str) -> list[Gap]:
        """Return a gap for the skipped lines. Raise UsageError if most lines were unreadable."""
        if not self.count:
            return []
        summary = f"{counted(self.count, f'unreadable {self.noun}')} of {self.count + read:,}"
        if self.count > read:
            problem = f"{self.source.name} has {summary} ({self.first})."
            raise UsageError(problem + self.source.quote_line(self.first_line), fix)
        text = f"Skipped {summary} in {self.source.short_name} ({self.first})."
        return [Gap(text=text, partial=self.count > max(1, _MAX_HARMLESS_REJECT_SHARE * read))]


@dataclass(frozen=True)
class Table:
    """A CSV file and its header."""

    source: Input
    header_line: int
    delimiter: str
    header: list[str]

    @property
    def names(self) -> list[str]:
        return [name.lower() for name in self.header]

    def rows(self, rejects: Rejects, min_cells: int = 0) -> Iterator[tuple[int, list[str]]]:
        """Yield numbered rows that have `min_cells` cells, by default as many as the header."""
        # A quoted cell may span lines, and keeps their endings.
        lines = map(add, islice(self.source.lines(), self.header_line, None), repeat("\n"))
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        width = len(self.header)
        min_cells = min_cells or width
        try:
            for row in reader:
                if len(row) == width or (len(row) >= min_cells and not any(row[width:])):
                    yield self.header_line + reader.line_num, row
                elif any(cell.strip() for cell in row) and not row[0].startswith("#"):
                    rejects.add(
                        self.header_line + reader.line_num, f"{len(row)} fields, not {width}"
                    )
        except csv.Error as error:
            raise UsageError(
                f"{self.source.name}, line {self.header_line + reader.line_num}: {error}.",
                "Look for an unclosed quote.",
            ) from error

    def cells(self, positions: Sequence[int]) -> Iterator[str]:
        for _, row in self.rows(Rejects(self.source), max(positions) + 1):
            yield from (row[position].strip() for position in positions)

    def is_filler(self, row: list[str]) -> bool:
        """Return whether the row is empty, or repeats the header as joined exports do."""
        cells = [cell.strip().lstrip("\ufeff") for cell in row]
        return not any(cells) or cells[: len(self.header)] == self.header


def find_table(
    source: Input, head: Iterable[tuple[int, str]], is_header: Callable[[Table], bool]
) -> Table | None:
    """Find the header among the first lines, skipping a title or a `sep=;` above it."""
    for line_number, line in head:
        for delimiter in (mark for mark in _DELIMITERS if mark in line):
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            header = [cell.strip() for cell in cells]
            while header and not header[-1]:
                header.pop()
            if is_header(table := Table(source, line_number, delimiter, header)):
                return table
    return None


def _decoder_for(first_block: bytes) -> io.IncrementalNewlineDecoder:
    # A log that was truncated while it was open starts with a hole, which is not its text.
    encoding = json.detect_encoding(_HOLE.sub(b"", first_block))
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    return io.IncrementalNewlineDecoder(decoder, translate=True)


def _check_size(name: str, unpacked: int, packed: int) -> None:
    if unpacked > _MAX_FILE_BYTES:
        raise LimitError(
            f"{name} holds over {_MAX_FILE_BYTES // 10**9} GB.", "Cut it to the hours that matter."
        )
    if unpacked > max(_RATIO_EXEMPT_BYTES, _MAX_COMPRESSION_RATIO * packed):
        raise LimitError(
            f"{name} unpacks to over {_MAX_COMPRESSION_RATIO} times its size.",
            "If that is expected, unpack it first.",
        )


def may_nest_deeply(texts: Sequence[str]) -> bool:
    most = (max(map(str.count, texts, repeat(bracket)), default=0) for bracket in "[{")
    return sum(most) > MAX_NESTING


def check_nesting(json_text: str, name: str, line_number: int) -> None:
    if not may_nest_deeply([json_text]):
        return
    steps = (1 if bracket in "[{" else -1 for bracket in _NOT_A_BRACKET.sub("", json_text))
    if any(depth > MAX_NESTING for depth in accumulate(steps)):
        raise LimitError(
            f"{name}, line {line_number}: JSON nested over {MAX_NESTING} levels deep.",
            "Remove that record.",
        )


def batched(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, _BATCH_ITEMS)):
        yield batch


def check_series(count: int, name: str) -> None:
    if count > _MAX_SERIES:
        raise LimitError(
            f"{name} brings the files to over {_MAX_SERIES:,} series or log streams.",
            "Export fewer services, or sum away labels such as ids.",
        )


def read_error(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path given to --from.")


def preamble_length(text: str) -> int:
    """Return the length of logcli's messages before the JSON of a metric query."""
    return match.end() if (match := _LOGCLI_PREAMBLE.match(text)) else 0


def _close_quietly(file: "tempfile.SpooledTemporaryFile[bytes]") -> None:
    with suppress(OSError):  # a full disk has been reported already
        file.close()
