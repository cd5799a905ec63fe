"""How a time that cannot be used is reported."""

from collections.abc import Iterator
from contextlib import contextmanager

from opsagent.errors import UsageError

_MAX_QUOTE_LENGTH = 80


class BadTimeError(Exception):
    """Why a time cannot be used. Whoever holds the user's words adds them, with `refusing`."""


def quote(words: str) -> str:
    shown = "".join(char if char.isprintable() else " " for char in words[:_MAX_QUOTE_LENGTH])
    return f'"{shown}…"' if len(words) > _MAX_QUOTE_LENGTH else f'"{shown}"'


@contextmanager
def refusing(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except BadTimeError as reason:
        raise UsageError(f"Cannot use {what}: {reason}.", fix) from None
