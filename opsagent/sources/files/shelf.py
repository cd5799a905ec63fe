"""Keeps what was read: in memory while it is small, then in a private file that has no name."""

import tempfile
import weakref
from contextlib import suppress
from threading import Lock
from typing import NamedTuple

from opsagent.errors import UsageError

_MAX_BYTES_IN_MEMORY = 16_000_000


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
