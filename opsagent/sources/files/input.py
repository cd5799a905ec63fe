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
from itertools import accumulate, chain, islice
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO, NamedTuple, cast

from opsagent.domain.evidence import Gap
from opsagent.errors import UsageError
from opsagent.util.text import detect_encoding
from opsagent.util.units import counted

MAX_LINE_CHARACTERS = 1_000_000
MAX_NESTING = 100
MAX_BYTES = 10_000_000_000
# Real logs shrink some 5 to 50 times. The ratio is not held against a small file.
MAX_PACKING, ALWAYS_UNPACKED_BYTES = 200, 16_000_000
MAX_SERIES = 100_000
_NOT_A_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^][{}"]++')

_MAX_BYTES_IN_MEMORY = 16_000_000

STDIN = Path("-")
_BLOCK = 1 << 16

# Its group holds the labels that it leaves off the lines.
CHATTER = re.compile(
    r"[\d/]{10} [\d:]{8} (?:https?://\S+/loki/api/|Common labels: (\{.*\})$|Ignoring labels)"
    r"|(?:Ingester|Querier|Cache|Summary|Index)\.[\w.]++ \t"  # --stats
)
_PREAMBLE = re.compile(rf"(?:(?:{CHATTER.pattern}).*+\n)*+", re.MULTILINE)

_MAX_LARGE_CHARACTERS = 32_000_000
_TOKEN = re.compile(r"[^ \t\n]")

# More unreadable lines than this could hide an incident, so they degrade the report.
_HARMLESS_SHARE = 0.05

_DELIMITERS = ",;\t|"


class LimitError(UsageError):
    """Never a reason to skip a line and go on."""


def check_size(name: str, unpacked: int, packed: int) -> None:
    if unpacked > MAX_BYTES:
        raise LimitError(
            f"{name} holds over {MAX_BYTES // 10**9} GB.", "Cut it to the hours that matter."
        )
    if unpacked > max(ALWAYS_UNPACKED_BYTES, MAX_PACKING * packed):
        raise LimitError(
            f"{name} unpacks to over {MAX_PACKING} times its size.",
            "If that is as it should be, unpack it first.",
        )


def check_nesting(json_text: str, name: str, line_number: int) -> None:
    if json_text.count("[") + json_text.count("{") <= MAX_NESTING:
        return
    steps = (1 if bracket in "[{" else -1 for bracket in _NOT_A_BRACKET.sub("", json_text))
    if any(depth > MAX_NESTING for depth in accumulate(steps)):
        raise LimitError(
            f"{name}, line {line_number}: JSON nested over {MAX_NESTING} levels deep.",
            "Remove that record.",
        )


def check_series(count: int, name: str) -> None:
    if count > MAX_SERIES:
        raise LimitError(
            f"{name} brings the files to over {MAX_SERIES:,} series or log streams.",
            "Export fewer services, or sum away labels such as ids.",
        )


class Slot(NamedTuple):
    offset: int
    size: int


class SpillBuffer:
    def __init__(self) -> None:
        self.size = 0
        self._file = tempfile.SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY)  # noqa: SIM115
        self._lock = Lock()  # tasks read side by side
        weakref.finalize(self, _discard, self._file)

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


def _discard(file: "tempfile.SpooledTemporaryFile[bytes]") -> None:
    with suppress(OSError):  # a full disk has been reported already
        file.close()


class Input:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = "standard input" if path == STDIN else str(path)
        self.short_name = self.name if path == STDIN else path.name
        self.size: int | None = None  # a pipe has none
        self.modified = time.time()
        self.on_read: Callable[[int], None] = lambda position: None
        self._pipe: BinaryIO | None = None
        self._piped = SpillBuffer()
        self._encoding = ""
        try:
            self._look()
        except OSError as error:
            raise unreadable(path, error) from error
        # Neither standard input nor the shell's <(…) has a name that says anything.
        nameless = path == STDIN or str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/"))
        self.stem = "" if nameless else path.name

    def _look(self) -> None:
        if self.path == STDIN:
            if sys.stdin is None or sys.stdin.isatty():
                raise UsageError("Nothing is piped to --from -.", "Pipe logs in, or name a file.")
            self._pipe = sys.stdin.buffer
        elif stat.S_ISREG((status := self.path.stat()).st_mode):
            self.size, self.modified = status.st_size, status.st_mtime
            check_size(self.name, self.size, self.size)
        else:
            self._pipe = self.path.open("rb")

    def blocks(self) -> Iterator[str]:
        """The text in pieces, with every kind of line end as a newline."""
        try:
            with self._open() as raw:
                packed = raw.peek(2)[:2] == b"\x1f\x8b"
                binary = gzip.GzipFile(fileobj=raw) if packed else raw
                decoder, unpacked = None, 0
                while block := binary.read(_BLOCK):
                    decoder = decoder or self._decoder(block)
                    unpacked += len(block)
                    check_size(self.name, unpacked, raw.tell())
                    self.on_read(raw.tell())
                    yield decoder.decode(block)
                if decoder:
                    yield decoder.decode(b"", final=True)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            problem = f"{self.name} is cut off or damaged: {error}."
            raise UsageError(problem, "Export it again.") from error
        except OSError as error:
            raise unreadable(self.path, error) from error

    def lines(self) -> Iterator[str]:
        """Without their ends."""
        return chain.from_iterable(self.line_batches())

    def line_batches(self) -> Iterator[list[str]]:
        rest, passed = "", 0
        for block in self.blocks():
            lines = (rest + block).split("\n")
            if len(lines[0]) > MAX_LINE_CHARACTERS:  # no other can be: a block is shorter
                raise LimitError(
                    f"{self.name}, line {passed + 1}: a line of over "
                    f"{MAX_LINE_CHARACTERS:,} characters.",
                    "Export one record a line.",
                )
            rest = lines.pop()
            passed += len(lines)
            yield lines
        if rest:
            yield [rest]

    def _decoder(self, first_block: bytes) -> io.IncrementalNewlineDecoder:
        self._encoding = self._encoding or detect_encoding(first_block)
        decoder = codecs.getincrementaldecoder(self._encoding)("replace")
        return io.IncrementalNewlineDecoder(decoder, translate=True)

    def _open(self) -> io.BufferedReader:
        if self._pipe:
            return io.BufferedReader(_Replay(self._pipe, self._piped))
        return self.path.open("rb")


class _Replay(io.RawIOBase):
    """Gives what a pipe gave before, then goes on with the pipe."""

    def __init__(self, pipe: BinaryIO, kept: SpillBuffer) -> None:
        self._pipe, self._kept, self._position = pipe, kept, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: object) -> int:
        view = cast(memoryview, buffer)
        if self._position == self._kept.size:
            self._kept.put(self._pipe.read(_BLOCK))
        data = self._kept.get(Slot(self._position, len(view)))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)


def unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path given to --from.")


def preamble_length(text: str) -> int:
    """What comes before the JSON of a metric query."""
    return found.end() if (found := _PREAMBLE.match(text)) else 0


_decode = json.JSONDecoder(strict=False).raw_decode


class JsonCursor:
    def __init__(self, source: Input, *, large: bool = False) -> None:
        """`large` allows longer values, and leaves their depth to the decoder, which is quicker."""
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
        """The next character that counts; empty at the end."""
        while not (token := _TOKEN.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._refill():
                return ""
        self._at = token.start()
        return token[0]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                self._check(self._text[self._at :], whole=isinstance(error, RecursionError))
                if not self._refill(self._ahead()):
                    raise self._broken() from None
                continue
            # A number at the end of a block may go on in the next.
            if end + 2 < len(self._text) or not isinstance(value, int | float):
                break
            size = end - self._at
            if not self._refill():
                end = self._at + size
                break
        if end - self._at > 2 * MAX_NESTING and not self._large:
            self._check(self._text[self._at : end], whole=True)
        self._at = end
        return value

    def items(self, brackets: str = "[]") -> Iterator[None]:
        """Stops before each item, which the caller must then read."""
        self._take(brackets[0])
        if self.peek() == brackets[1]:
            self._at += 1
            return
        yield
        while self._take("," + brackets[1]) == ",":
            yield

    def keys(self) -> Iterator[str]:
        """Stops before each value, which the caller must then read."""
        for _ in self.items("{}"):
            key = str(self.value())
            self._take(":")
            yield key

    def _take(self, choices: str) -> str:
        if not (token := self.peek()) or token not in choices:
            raise self._broken()
        self._at += 1
        return token

    def _ahead(self) -> int:
        """Doubling keeps a long value from being decoded anew for every block."""
        held = len(self._text) - self._at
        return min(held, _MAX_LARGE_CHARACTERS - held) if self._large else 0

    def _refill(self, least: int = 0) -> bool:
        blocks = []
        for block in self._blocks:
            blocks.append(block)
            if (least := least - len(block)) <= 0:
                break
        if not blocks:
            return False
        block = "".join(blocks)
        self._line = self.line
        self._text, self._at, self._counted_to = self._text[self._at :] + block, 0, 0
        return True

    def _check(self, text: str, *, whole: bool) -> None:
        if whole:
            check_nesting(text, self._name, self.line)
        most = _MAX_LARGE_CHARACTERS if self._large else MAX_LINE_CHARACTERS
        if len(text) > most:
            raise LimitError(
                f"{self._name}, line {self.line}: a JSON value is broken, or has over "
                f"{most:,} characters.",
                "Remove it, or save the answer again.",
            )

    def _broken(self) -> UsageError:
        problem = f"{self._name}, line {self.line}: the JSON is cut off or not valid."
        return UsageError(problem, "Save it again.")


class AmbiguousError(ValueError):
    """A value with two readings. Skipping it would lose data, and guessing could mislead."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.fix = fix


@dataclass
class Rejects:
    source: Input
    noun: str = "line"
    count: int = 0
    first: str = ""

    def add(self, line_number: int, reason: object) -> None:
        if isinstance(reason, AmbiguousError):
            raise UsageError(f"{self.source.name}, line {line_number}: {reason}.", reason.fix)
        self.count += 1
        self.first = self.first or f"line {line_number}: {reason}"

    def notes(self, read: int, fix: str) -> list[Gap]:
        """Mostly bad lines mean that the file is not what it seems."""
        if not self.count:
            return []
        what = f"{counted(self.count, f'unreadable {self.noun}')} of {self.count + read:,}"
        if self.count > read:
            raise UsageError(f"{self.source.name} has {what} ({self.first}).", fix)
        text = f"Skipped {what} in {self.source.short_name} ({self.first})."
        return [Gap(text=text, partial=self.count > max(1, _HARMLESS_SHARE * read))]


@dataclass(frozen=True)
class Table:
    source: Input
    header_line: int
    delimiter: str
    header: list[str]

    @property
    def names(self) -> list[str]:
        return [name.lower() for name in self.header]

    def rows(self, rejects: Rejects, least: int = 0) -> Iterator[tuple[int, list[str]]]:
        """With their line numbers. A row has at least `least` cells, or as many as the header."""
        lines = islice(self.source.lines(), self.header_line, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        width = len(self.header)
        least = least or width
        try:
            for row in reader:
                if len(row) == width or (len(row) >= least and not any(row[width:])):
                    yield self.header_line + reader.line_num, row
                elif any(cell.strip() for cell in row):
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
        """An empty row, or the header again where exports were joined."""
        cells = [cell.strip().lstrip("\ufeff") for cell in row]
        return not any(cells) or cells[: len(self.header)] == self.header


def find_table(
    source: Input, head: Iterable[tuple[int, str]], fits: Callable[[Table], bool]
) -> Table | None:
    """Whatever stands above the header, such as a title or `sep=;`, is passed over."""
    for line_number, line in head:
        for delimiter in (one for one in _DELIMITERS if one in line):
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            header = [cell.strip() for cell in cells]
            while header and not header[-1]:
                header.pop()
            if fits(table := Table(source, line_number, delimiter, header)):
                return table
    return None
