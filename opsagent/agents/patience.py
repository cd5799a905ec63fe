"""Calls a plugin's code so that nothing that it does, short of ending the process, ends the run."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from opsagent.domain.events import Context
from opsagent.errors import OpsagentError, SourceError, UsageError
from opsagent.util.concurrency import Deadline, ends_in_time, start
from opsagent.util.units import duration

Result = TypeVar("Result")


class PluginError(OpsagentError):
    """A plugin failed, hung or gave nonsense."""


def call_with_timeout(what: str, work: Callable[[], Result], seconds: float) -> Result:
    """`what` is a verb. A `UsageError` is the user's to mend, and passes."""
    future, deadline = start(work, "plugin"), Deadline(seconds)
    if not ends_in_time(future, deadline):
        raise PluginError(f"It did not {what} within {duration(seconds)}.")
    if (error := future.exception()) is None:
        return future.result()
    if isinstance(error, UsageError | PluginError):
        raise error
    if isinstance(error, SourceError):
        raise PluginError(error.problem, error.fix) from error
    raise PluginError(f"It failed to {what}: {type(error).__name__}: {error}") from error


def with_context(
    what: str, work: Callable[[Context], Result], seconds: float, mask: Callable[[str], str]
) -> Result:
    """For work that asks a source, outside any task."""
    context = Context("plugin", Deadline(seconds), mask=mask)
    try:
        return call_with_timeout(what, partial(work, context), seconds)
    finally:
        context.deadline.cancel()
