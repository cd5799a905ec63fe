"""metric-agent: what changed in each service's metrics, and what stayed normal."""

from opsagent.agents.metrics.agent import MetricAgent

__all__ = ["MetricAgent"]
