"""A spinner while servers are asked, where a person is watching."""

from contextlib import AbstractContextManager, nullcontext
from typing import TextIO


def showing_wait(message: str, stream: TextIO) -> AbstractContextManager[object]:
    if not stream.isatty():
        return nullcontext()
    from rich.console import Console
    from rich.text import Text

    return Console(file=stream).status(Text(message, "dim"), spinner="line")
