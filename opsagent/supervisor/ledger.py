"""Listens to one run, passes each event on, and adds the totals to its report."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from opsagent.domain.events import (
    Begun,
    Event,
    Listener,
    ModelCalled,
    Queried,
    RunEnded,
    RunStarted,
    SentenceDropped,
    SkillsGiven,
    TaskEnded,
    TaskStarted,
    Waited,
)
from opsagent.domain.plan import REPORT_AGENT, TaskRecord
from opsagent.domain.report import Report, Usage
from opsagent.util.concurrency import trace_context


class RunTracker:
    def __init__(self, question: str, listener: Listener) -> None:
        self._started = time.monotonic()
        self._trace_id = trace_context().question or secrets.token_hex(16)
        self._listener = listener
        self._events: list[Event] = []
        self._offsets: dict[str, float] = {}
        self(RunStarted(self._trace_id, question))

    def __call__(self, event: Event) -> None:
        if isinstance(event, TaskStarted):  # one that is run again keeps its first record
            self._offsets.setdefault(event.task.id, self._usage().seconds)
        elif isinstance(event, TaskEnded):
            event = TaskEnded(self._with_offset(event.record))
        self._events.append(event)
        self._listener(replace(event, in_run=True) if isinstance(event, Begun) else event)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While a person is waited for, which is not the run's time."""
        started, goes_on = time.monotonic(), False
        try:
            yield
            goes_on = True
        finally:
            self(Waited(time.monotonic() - started, goes_on))

    def close(self, report: Report) -> Report:
        events = list(self._events)
        calls = [event for event in events if isinstance(event, ModelCalled)]
        usage = self._usage()
        skills = {name for e in events if isinstance(e, SkillsGiven) for name in e.skills}
        answered = any(not call.error for call in calls)
        model = report.model and report.model.model_copy(
            update={
                "dropped_sentences": sum(isinstance(event, SentenceDropped) for event in events),
                "skills": tuple(sorted(skills)) if answered else (),
            }
        )
        self(RunEnded(report.verdict, report.degraded, usage.seconds))
        tasks = self._in_time(report.tasks)
        return report.model_copy(
            update={"trace_id": self._trace_id, "usage": usage, "model": model, "tasks": tasks}
        )

    def _usage(self) -> Usage:
        return usage_of(list(self._events), time.monotonic() - self._started)

    def _with_offset(self, record: TaskRecord, otherwise: float | None = None) -> TaskRecord:
        return record.model_copy(update={"offset_seconds": self._offsets.get(record.id, otherwise)})

    def _in_time(self, records: Sequence[TaskRecord]) -> tuple[TaskRecord, ...]:
        """The report's task is not scheduled. It begins as the last of the others ends."""
        ends = [self._offsets[one.id] + one.seconds for one in records if one.id in self._offsets]
        last = round(max(ends, default=0.0), 3)
        return tuple(
            self._with_offset(one, last if one.agent == REPORT_AGENT else None) for one in records
        )


def usage_of(events: list[Event], seconds: float) -> Usage:
    calls = [event for event in events if isinstance(event, ModelCalled)]
    waited = sum(event.seconds for event in events if isinstance(event, Waited))
    return Usage(
        queries=sum(isinstance(event, Queried) for event in events),
        model_calls=len(calls),
        prompt_tokens=sum(call.prompt_tokens for call in calls),
        completion_tokens=sum(call.completion_tokens for call in calls),
        seconds=round(seconds - waited, 3),
    )
