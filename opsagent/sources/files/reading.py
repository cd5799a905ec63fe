"""Opens an export as text, and reads the values that every format shares."""

import gzip
import io
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from pathlib import Path

from opsagent.domain.errors import UsageError
from opsagent.domain.evidence import Gap
from opsagent.domain.text import one_line
from opsagent.domain.units import counted

MOST_LINE_CHARACTERS = 1_000_000
# More unreadable lines than this could hide an incident, so they degrade the report.
_HARMLESS_SHARE = 0.05
# Anything else is more likely a counter, an offset or a typing error than a time.
_EARLIEST, _LATEST = 1e8, 1e10


def text_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as raw:
            binary = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            utf16 = binary.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
            text = io.TextIOWrapper(binary, "utf-16" if utf16 else "utf-8-sig", errors="replace")
            while line := text.readline(MOST_LINE_CHARACTERS):
                if len(line) == MOST_LINE_CHARACTERS:
                    raise UsageError(
                        f"{path} has a line of over {MOST_LINE_CHARACTERS:,} characters.",
                        "Export one record a line.",
                    )
                yield line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is cut off or damaged: {error}.", "Export it again.") from error
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}.", "Check the path given to --from."
        ) from error


def read_time(value: object, zone: tzinfo) -> float:
    """Unix time, in seconds down to nanoseconds, or an ISO time. Raises ValueError."""
    try:
        instant = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        try:
            moment = datetime.fromisoformat(str(value).strip())
            instant = moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
        except (ValueError, OverflowError):
            instant = math.nan
    else:
        while _LATEST * 10 <= instant < 1e19:
            instant /= 1000
    if not _EARLIEST <= instant < _LATEST:
        raise ValueError(f"{one_line(str(value), 40)!r} is not a Unix or ISO 8601 time")
    return instant


@dataclass
class Rejects:
    """The lines of one file that could not be read."""

    path: Path
    count: int = 0
    first: str = field(default="", init=False)

    def add(self, line_number: int, reason: object) -> None:
        self.count += 1
        self.first = self.first or f"line {line_number}: {reason}"

    def notes(self, read: int, fix: str) -> list[Gap]:
        """Mostly bad lines mean that the file is not what it seems."""
        if not self.count:
            return []
        what = f"{counted(self.count, 'unreadable line')} of {self.count + read:,}"
        if self.count > read:
            raise UsageError(f"{self.path} has {what} ({self.first}).", fix)
        text = f"Skipped {what} in {self.path.name} ({self.first})."
        return [Gap(text=text, partial=self.count > max(1, _HARMLESS_SHARE * read))]
