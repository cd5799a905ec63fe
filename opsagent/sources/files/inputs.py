"""A file, a pipe or standard input, as text that can be read more than once."""

import codecs
import gzip
import io
import stat
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO, cast

from opsagent.errors import UsageError
from opsagent.sources.files.limits import MAX_LINE_CHARACTERS, LimitError, check_size
from opsagent.sources.files.shelf import Slot, SpillBuffer

STDIN = Path("-")
_BLOCK = 1 << 16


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
                    decoder = decoder or _decoder(block)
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


def _decoder(start: bytes) -> io.IncrementalNewlineDecoder:
    utf16 = start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = "utf-16" if utf16 else _without_a_mark(start[:32])
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    return io.IncrementalNewlineDecoder(decoder, translate=True)


def _without_a_mark(start: bytes) -> str:
    """In UTF-16, every other byte of a date or a heading is zero."""
    for encoding, zeros, text in (
        ("utf-16-le", start[1::2], start[::2]),
        ("utf-16-be", start[::2], start[1::2]),
    ):
        if zeros and not any(zeros) and all(text):
            return encoding
    return "utf-8-sig"


def unreadable(path: Path, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {path}: {error.strerror}.", "Check the path given to --from.")
