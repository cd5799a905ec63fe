"""Exit codes, error messages, and reading from and writing to the terminal."""

import io
import os
import shutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path

import typer

from opsagent.errors import NoWindowError, OpsagentError, OutputError
from opsagent.util.text import printable

_CONTROLLING_TERMINAL = Path("CONIN$" if sys.platform == "win32" else "/dev/tty")


def print_out(text: str) -> None:
    """Write to standard output. A closed pipe is no error, but a full disk is."""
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
    """Return the terminal's width, or None if standard output is not a terminal."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def ignore_stderr_failures() -> None:
    """Keep a failure to write progress from losing the report or changing the exit code."""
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


class Exit(IntEnum):
    OK = 0
    FAIL_ON = 1
    FAULT = 1  # `doctor` found a fault
    USAGE = 2
    NOTHING_TO_JUDGE = 3
    NOT_WRITTEN = 4
    INTERNAL = 70
    INTERRUPTED = 130


class Stderr:
    """Writes messages to standard error, masked, as they quote what users and servers wrote."""

    mask: Callable[[str], str] = staticmethod(printable)

    def say(self, message: str) -> None:
        print(self.mask(message), file=sys.stderr, flush=True)

    def say_error(self, error: OpsagentError) -> None:
        self.say(f"Error: {error.problem}\n{error.fix}".rstrip())


@contextmanager
def exiting_cleanly() -> Iterator[Stderr]:
    """Turn any error in the block into a message and an exit code, with no traceback."""
    stderr = Stderr()
    try:
        yield stderr
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        stderr.say("Interrupted.")
        raise typer.Exit(Exit.INTERRUPTED) from None
    except OpsagentError as error:
        stderr.say_error(error)
        codes = {OutputError: Exit.NOT_WRITTEN, NoWindowError: Exit.NOTHING_TO_JUDGE}
        code = next((codes[kind] for kind in codes if isinstance(error, kind)), Exit.USAGE)
        raise typer.Exit(code) from None
    except Exception as error:  # noqa: BLE001 - the last resort
        if os.environ.get("OPSAGENT_DEBUG"):
            stderr.say(traceback.format_exc())
        stderr.say(
            f"Error: a fault in opsagent itself ({type(error).__name__}: {error}).\n"
            "Please report it, with the trace that OPSAGENT_DEBUG=1 prints."
        )
        raise typer.Exit(Exit.INTERNAL) from None


def can_prompt() -> bool:
    """Whether a person can be asked, even if standard input is a pipe with an alert or a log."""
    if not sys.stderr.isatty():
        return False
    if _stdin_is_terminal():
        return True
    with suppress(OSError), _CONTROLLING_TERMINAL.open():
        return True
    return False


def prompt(text: str) -> str | None:
    """Show a prompt and return the line that is typed, or None at the end of the input."""
    print(text, end="", file=sys.stderr, flush=True)
    if _stdin_is_terminal():
        line = sys.stdin.buffer.readline()
    else:
        with _CONTROLLING_TERMINAL.open("rb", buffering=0) as terminal:
            line = terminal.readline()
    if not line:
        print(file=sys.stderr)
    return line.decode(errors="replace").strip() if line else None


def confirm(question: str) -> bool:
    return (prompt(f"{question} [y/N] ") or "").lower() in ("y", "yes")


def _stdin_is_terminal() -> bool:
    return bool(sys.stdin and not sys.stdin.closed and sys.stdin.isatty())
