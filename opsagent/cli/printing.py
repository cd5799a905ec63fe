"""Writes to the standard streams, which may be a full disk or a pipe that has closed."""

import io
import os
import shutil
import sys
from contextlib import suppress

from opsagent.errors import OutputError


def print_out(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except OSError as error:
        # Python would fail on the same flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # `| head` has seen all that it wants
            raise OutputError(
                f"Cannot write to standard output: {error.strerror}.", "Send it somewhere else."
            ) from error


def screen_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def spare_the_run_from_stderr() -> None:
    """A progress line that nobody reads must not cost the report, or change the exit code."""
    if sys.stderr is None:  # as after `2>&-`
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115, PTH123 - kept for the whole run
    elif isinstance(stream := sys.stderr, io.TextIOWrapper) and not stream.isatty():
        sys.stderr = _BestEffortStream(
            stream.buffer, stream.encoding, stream.errors, line_buffering=True
        )


class _BestEffortStream(io.TextIOWrapper):
    def write(self, text: str) -> int:
        with suppress(OSError):
            super().write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()
