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

_OWN_TERMINAL = Path("CONIN$" if sys.platform == "win32" else "/dev/tty")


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


class Exit(IntEnum):
    OK = 0
    FAIL_ON = 1
    FAULT = 1  # `doctor` always fails on one
    USAGE = 2
    NOTHING_TO_JUDGE = 3
    NOT_WRITTEN = 4
    INTERNAL = 70
    INTERRUPTED = 130


class Stderr:
    """Messages quote what users and servers wrote, so they are masked like everything else."""

    mask: Callable[[str], str] = staticmethod(printable)

    def say(self, message: str) -> None:
        print(self.mask(message), file=sys.stderr, flush=True)


@contextmanager
def exiting_cleanly() -> Iterator[Stderr]:
    stderr = Stderr()
    try:
        yield stderr
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        stderr.say("Interrupted.")
        raise typer.Exit(Exit.INTERRUPTED) from None
    except OpsagentError as error:
        stderr.say(f"Error: {error.problem}\n{error.fix}".rstrip())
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


def someone_is_there() -> bool:
    """Also where standard input is a pipe that carries an alert or a log."""
    if not sys.stderr.isatty():
        return False
    if _typed_input():
        return True
    with suppress(OSError), _OWN_TERMINAL.open():
        return True
    return False


def answer_to(prompt: str) -> str | None:
    """None at the end of the input."""
    print(prompt, end="", file=sys.stderr, flush=True)
    if _typed_input():
        line = sys.stdin.buffer.readline()
    else:
        with _OWN_TERMINAL.open("rb", buffering=0) as terminal:
            line = terminal.readline()
    if not line:
        print(file=sys.stderr)
    return line.decode(errors="replace").strip() if line else None


def agrees(question: str) -> bool:
    return (answer_to(f"{question} [y/N] ") or "").lower() in ("y", "yes")


def _typed_input() -> bool:
    return bool(sys.stdin and not sys.stdin.closed and sys.stdin.isatty())
