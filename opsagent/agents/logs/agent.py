"""The worker itself."""

from opsagent.agents.base import Agent, Host
from opsagent.agents.logs.reach import narrow_to_budget
from opsagent.agents.logs.survey import LogSweep
from opsagent.agents.prompts import prompt_text
from opsagent.agents.worker import Assignment, Lead, Tool
from opsagent.domain.evidence import Finding, Gap


class LogAgent(Agent):
    id = "log-agent"
    description = "Count each service's error lines, and find log patterns that are new or surging."

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._source = host.logs

    def unavailable(self) -> str | None:
        return None if self._source else "No logs were given (--loki or --from)."

    def sweep(self, assignment: Assignment) -> Finding:
        assert self._source
        skipped = tuple(filter(None, [narrow_to_budget(self._source, assignment)]))
        if survey := LogSweep.open(self._source, assignment.scope, assignment.context):
            return Finding(evidence=(*survey.evidence(), *survey.silences()), gaps=skipped)
        gap = Gap(text=f"{self._source.name} has no log lines in the window.")
        return Finding(has_data=False, gaps=skipped or (gap,))

    def instructions(self) -> str:
        return prompt_text(self.id)

    def tools(self, lead: Lead) -> list[Tool]:
        from opsagent.agents.logs.tools import LogTools

        return LogTools(self._source, lead).all()
