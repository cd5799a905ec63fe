"""Steps that improve a sweep, and must not be able to lose it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from opsagent.domain.context import Context
from opsagent.domain.deadline import Deadline
from opsagent.domain.errors import OutOfTimeError, SourceError
from opsagent.domain.threads import within

Result = TypeVar("Result")

_SHARE_OF_TIME_LEFT = 0.7


def attempt(what: str, work: Callable[[Context], Result], context: Context) -> Result | None:
    """None, and a gap that says what could not be done, where it fails or takes too long."""
    own = replace(context, deadline=Deadline(context.deadline.remaining * _SHARE_OF_TIME_LEFT))
    try:
        with context.deadline.aborting(own.deadline.cancel):
            return within(own.deadline, lambda: work(own))
    except SourceError as error:
        why = str(error)
    except OutOfTimeError:
        context.deadline.check()
        why = f"{own.last_source} took too long. Raise --timeout."
    context.note_gap(f"Could not {what}: {why}", partial=True)
    return None
