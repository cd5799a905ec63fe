"""trace-agent."""

from opsagent.plugin import Agent, Assignment, Finding


class TraceAgent(Agent):
    id = "trace-agent"
    description = "To be written."

    def unavailable(self) -> str | None:
        return "No traces were given."

    def sweep(self, assignment: Assignment) -> Finding:
        raise NotImplementedError
