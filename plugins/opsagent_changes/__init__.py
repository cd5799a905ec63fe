"""change-agent."""

from opsagent.plugin import Agent, Assignment, Finding


class ChangeAgent(Agent):
    id = "change-agent"
    description = "To be written."

    def unavailable(self) -> str | None:
        return "No changes were given."

    def sweep(self, assignment: Assignment) -> Finding:
        raise NotImplementedError
