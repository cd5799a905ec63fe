"""Steps that improve a sweep, and must not be able to lose it."""

from collections.abc import Callable
from typing import TypeVar

from opsagent.domain.events import Context
from opsagent.errors import OutOfTimeError, SourceError

Result = TypeVar("Result")

_SHARE_OF_TIME_LEFT = 0.7


def attempt(what: str, work: Callable[[Context], Result], context: Context) -> Result | None:
    """None, and a gap that says what could not be done, where it fails or takes too long."""
    try:
        with context.sooner(_SHARE_OF_TIME_LEFT) as hurried:
            return work(hurried)
    except SourceError as error:
        why = str(error)
    except OutOfTimeError:
        context.deadline.check()
        why = f"{context.last_source} took too long. Raise --timeout."
    context.note_gap(f"Could not {what}: {why}", partial=True)
    return None
