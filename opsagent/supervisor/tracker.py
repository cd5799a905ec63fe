"""Listens to the events of one run, and adds up its time, queries and model calls."""

import secrets
import time
from collections import Counter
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
    ToolCalled,
    Waited,
)
from opsagent.domain.plan import REPORT_AGENT, TaskRecord
from opsagent.domain.report import ModelUse, Summary, Usage
from opsagent.util.concurrency import trace_context


class RunTracker:
    """A listener that keeps each event of a run, and passes it on."""

    def __init__(self, question: str, listener: Listener) -> None:
        self.trace_id = trace_context().question or secrets.token_hex(16)
        self._started = time.monotonic()
        self._listener = listener
        self._events: list[Event] = []
        self._offsets: dict[str, float] = {}  # when each task began, in seconds into the run
        self(RunStarted(self.trace_id, question))

    def __call__(self, event: Event) -> None:
        if isinstance(event, TaskStarted):  # a task that is run again keeps its first offset
            self._offsets.setdefault(event.task.id, self._usage().seconds)
        elif isinstance(event, TaskEnded):
            event = TaskEnded(self._with_offset(event.record))
        self._events.append(event)
        self._listener(replace(event, in_run=True) if isinstance(event, Begun) else event)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the run's clock while it waits for a person."""
        started, goes_on = time.monotonic(), False
        try:
            yield
            goes_on = True
        finally:
            self(Waited(time.monotonic() - started, goes_on))

    def end(self, verdict: str, degraded: bool) -> Usage:
        """Announce the end of the run, and return what it used."""
        usage = self._usage()
        self(RunEnded(verdict, degraded, usage.seconds))
        return usage

    def model_use(self, name: str, summary: Summary) -> ModelUse:
        events = list(self._events)
        answered = any(isinstance(event, ModelCalled) and not event.error for event in events)
        skills = {skill for e in events if isinstance(e, SkillsGiven) for skill in e.skills}
        dropped = Counter(event.kind for event in events if isinstance(event, SentenceDropped))
        replies = (event.output for event in events if isinstance(event, ModelCalled))
        asked = sum(len(r.get("tool_calls") or ()) for r in replies if isinstance(r, dict))
        ran = sum(isinstance(event, ToolCalled) and not event.error for event in events)
        return ModelUse(
            name=name,
            conclusion=summary.models_conclusion,
            second_opinion=summary.second_opinion,
            language=summary.language,
            translations=summary.translations,
            hypotheses=summary.hypotheses,
            dropped_sentences=dropped["sentence"],
            dropped_actions=dropped["action"],
            dropped_hypotheses=dropped["hypothesis"],
            dropped_tool_calls=asked - ran,
            skills=tuple(sorted(skills)) if answered else (),
        )

    def with_offsets(self, tasks: Sequence[TaskRecord]) -> tuple[TaskRecord, ...]:
        """Add when each task began. The report's task begins when the last of the others ends."""
        ends = [self._offsets[task.id] + task.seconds for task in tasks if task.id in self._offsets]
        last_end = round(max(ends, default=0.0), 3)
        return tuple(
            self._with_offset(task, last_end if task.agent == REPORT_AGENT else None)
            for task in tasks
        )

    def _with_offset(self, task: TaskRecord, default: float | None = None) -> TaskRecord:
        return task.model_copy(update={"offset_seconds": self._offsets.get(task.id, default)})

    def _usage(self) -> Usage:
        return usage_of(list(self._events), time.monotonic() - self._started)


def usage_of(events: list[Event], seconds: float) -> Usage:
    """Count the queries, model calls and tokens. Time spent waiting for a person is left out."""
    calls = [event for event in events if isinstance(event, ModelCalled)]
    waited = sum(event.seconds for event in events if isinstance(event, Waited))
    return Usage(
        queries=sum(isinstance(event, Queried) for event in events),
        model_calls=len(calls),
        prompt_tokens=sum(call.prompt_tokens for call in calls),
        completion_tokens=sum(call.completion_tokens for call in calls),
        seconds=round(seconds - waited, 3),
    )
