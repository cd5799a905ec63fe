"""Writes to standard output, which may be a full disk or a pipe that has closed."""

import os
import sys

from opsagent.domain.errors import OutputError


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
