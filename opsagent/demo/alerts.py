"""The shop's alerting rules: thresholds on its metrics, which know nothing of any scenario."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from opsagent.domain.events import Context
from opsagent.domain.evidence import Alert
from opsagent.sources.alerts import fired_in, unbroken
from opsagent.sources.in_memory import Column
from opsagent.util.units import MINUTE, Span


class _AlertRule(NamedTuple):
    name: str
    above: float
    summary: str
    severity: str = "warning"
    wait: float = 2 * MINUTE  # Prometheus's `for`


_RULES = {
    "latency_p99_seconds": _AlertRule("HighLatency", 1, "p99 latency is over 1 s"),
    "error_ratio": _AlertRule("HighErrorRate", 0.05, "over 5% of requests fail", "critical"),
    "pool_usage_ratio": _AlertRule("PoolAlmostFull", 0.9, "over 90% of the connections are in use"),
    "cpu_usage_ratio": _AlertRule("HighCpu", 0.9, "CPU use is over 90%"),
    "memory_usage_ratio": _AlertRule("HighMemory", 0.9, "memory use is over 90% of the limit"),
    "disk_usage_ratio": _AlertRule("DiskAlmostFull", 0.9, "the disk is over 90% full"),
    "kafka_consumergroup_lag": _AlertRule("ConsumerLag", 10_000, "over 10,000 messages wait"),
    "container_restarts": _AlertRule("Restarting", 0, "a container restarted", "critical", 0),
}


@dataclass(frozen=True)
class ShopAlerts:
    columns: Callable[[Span], Iterable[Column]]

    def fired(self, span: Span, window: Span, context: Context) -> list[Alert]:
        return [
            alert
            for column in self.columns(span)
            if column.metric in _RULES and len(column.times) > 1
            for alert in _alerts(column, _RULES[column.metric], span)
            if fired_in(alert, window)
        ]


def _alerts(column: Column, rule: _AlertRule, span: Span) -> Iterator[Alert]:
    step = float((column.times[1:] - column.times[:-1]).min())
    high = column.times[column.values > rule.above]
    for times in (high[run] for run in unbroken(high, step)):
        first, last = float(times[0]), float(times[-1])
        if last - first >= rule.wait:
            yield Alert(
                name=rule.name,
                labels={
                    "alertname": rule.name,
                    "service": column.service,
                    "severity": rule.severity,
                },
                summary=rule.summary,
                started=span.start if first - step < span.start else first + rule.wait,
                ended=last + step if last + step <= span.end else None,
                query=f'demo metrics: service="{column.service}" metric="{column.metric}" '
                f"> {rule.above:g} for {rule.wait:g}s",
            )
