"""A progress bar while files are read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO


@contextmanager
def showing_reading(stream: TextIO) -> Iterator[Callable[[int, int | None], None]]:
    """Yields a function that takes the bytes read, and their total where it is known."""
    yield lambda done, total: None
