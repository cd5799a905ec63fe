"""What the model may look up beyond the sweep."""

from pydantic import BaseModel, Field

from opsagent.plugin import (
    Host,
    Lead,
    OfService,
    Span,
    Tool,
    ToolRefusedError,
    ToolResult,
    one_line,
)
from opsagent_changes.facts import change_fact
from opsagent_changes.sweep import find, swept_span

_HOUR = 3600


class Earlier(OfService):
    # A report gives times by the day of the week, so they must stay within one.
    hours: int = Field(default=24, ge=1, le=120)


class OfCommit(BaseModel):
    commit: str = Field(min_length=4)


def tools(host: Host, lead: Lead) -> list[Tool]:
    def earlier_changes(asked: Earlier) -> ToolResult:
        service, end = lead.service(asked.service), swept_span(lead.scope).start
        found = find(host, Span(end - asked.hours * _HOUR, end), lead.names, lead.context)
        own = [one for one in found.changes if service in lead.names.resolve(one.service)]
        return ToolResult([change_fact(one, lead.scope) for one in reversed(own)])

    def commit_files(asked: OfCommit) -> ToolResult:
        found = find(host, swept_span(lead.scope), lead.names, lead.context)
        own = [one for one in found.changes if (one.commit or "").startswith(asked.commit)]
        if not (files := dict.fromkeys(path for one in own for path in one.files)):
            raise ToolRefusedError("No files are known for that commit.", "Use the evidence.")
        return ToolResult(remarks=[f"touched {one_line(path, 200)}" for path in files])

    return [
        Tool(
            "earlier_changes",
            "A service's changes in the hours before those shown, newest first.",
            Earlier,
            earlier_changes,
        ),
        Tool(
            "commit_files",
            "The files that a commit in the evidence touched.",
            OfCommit,
            commit_files,
        ),
    ]
