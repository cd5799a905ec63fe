"""What the server tells of itself: lines on standard error, and metrics."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
)

from opsagent.domain.report import Report
from opsagent.errors import OpsagentError
from opsagent.util.text import one_line
from opsagent.util.units import rfc3339

_MAX_LINE_LENGTH = 1000


def described(error: BaseException) -> str:
    if isinstance(error, OpsagentError):
        return str(error)
    return f"A fault in opsagent itself ({type(error).__name__}: {error})."


class ServerLog(logging.Handler):
    """Libraries log through it too, so that their lines are masked and have no traceback."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        super().__init__(logging.WARNING)
        self._mask = mask
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        disable_created_metrics()  # type: ignore[no-untyped-call]

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"opsagent_{name}", text, labels, registry=registry)

        self.requests = counter("http_requests", "Requests answered.", "route", "code")
        self.notifications = counter("notifications", "Webhook bodies read.", "status")
        self.publications = counter("publications", "Tries to publish.", "destination", "status")
        self.abandoned = counter("episodes_abandoned", "Episodes that could not be investigated.")
        self._reports = counter("investigations", "Reports made.", "trigger", "verdict")
        self._seconds = Histogram(
            "opsagent_investigation_duration_seconds",
            "How long an investigation ran.",
            buckets=(0.5, 1, 2.5, 5, 10, 30, 60, 120, 300),
            registry=registry,
        )
        self.callers = Gauge("opsagent_callers", "Questions running or waiting.", registry=registry)
        self.episodes = Gauge(
            "opsagent_episodes_waiting", "Episodes with no report yet.", registry=registry
        )

    def say(self, text: str, error: BaseException | None = None) -> None:
        lines = f"{rfc3339(time.time())} {one_line(self._mask(text), _MAX_LINE_LENGTH)}\n"
        if error and not isinstance(error, OpsagentError) and os.environ.get("OPSAGENT_DEBUG"):
            lines += self._mask("".join(traceback.format_exception(error)))
        with suppress(OSError, ValueError):  # the work goes on when the log's reader has left
            sys.stderr.write(lines)
            sys.stderr.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), record.exc_info[1] if record.exc_info else None)

    def note_report(self, report: Report, trigger: str) -> None:
        self._reports.labels(trigger, report.verdict.value).inc()
        self._seconds.observe(report.usage.seconds)
        found = [report.verdict.value, *(f"{one.who} {one.kind}" for one in report.suspects[:1])]
        found += ["degraded"] * report.degraded
        troubles = [gap.text for gap in report.gaps if gap.degrades or gap.warning]
        self.say(
            f"{report.id or 'Unsaved'} ({trigger}, {report.usage.seconds:.1f} s): "
            f'{", ".join(found)}. "{one_line(report.question, 120)}" {" ".join(troubles[:2])}'
        )
