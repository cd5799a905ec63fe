"""Exit codes, and the one place where errors become them."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum

import typer

from opsagent.errors import NoWindowError, OpsagentError, OutputError
from opsagent.util.text import printable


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
