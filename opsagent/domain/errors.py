"""Errors that say whose fault it is. The command line maps them to exit codes."""


class OpsagentError(Exception):
    """Something that the user can act on: what went wrong and where, then the fix."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.problem = problem
        self.fix = fix


class UsageError(OpsagentError):
    """A wrong flag, setting, question or input file."""


class NoSourceError(UsageError):
    """Nothing is configured to read from."""


class SourceError(OpsagentError):
    """A server could not be reached, or its answer was unusable."""


class NoWindowError(OpsagentError):
    """A source failed while it was asked when the window starts, so nothing can be judged."""


class QueryRefusedError(SourceError):
    """A working server turned down one query; others may still succeed."""

    def __init__(self, problem: str, fix: str = "", said: str = "") -> None:
        super().__init__(problem, fix)
        self.said = said  # the server's own words, masked


class OutOfTimeError(OpsagentError):
    """A deadline passed, or the work was cancelled."""


class PlanError(OpsagentError):
    """A plan that no repair can make runnable."""


class ModelError(OpsagentError):
    """A model call failed, or its answer was unusable. Rules stand in."""


class ModelDownError(ModelError):
    """The model will not answer anything else in this run either."""


class ToolRefusedError(OpsagentError):
    """A model's tool call was turned down, in words that it can act on."""


class OutputError(OpsagentError):
    """A report was made but could not be written."""
