"""log-agent: error counts from the source, and patterns mined from a sample of lines."""

from opsagent.agents.logs.agent import LogAgent

__all__ = ["LogAgent"]
