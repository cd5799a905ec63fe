"""Arranges events, from any thread, as spans. A span ends all that is still open inside it."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from opsagent.domain.events import (
    Begun,
    CallEnded,
    Event,
    Failure,
    ModelAsked,
    Planned,
    QueryBegun,
    QuestionAsked,
    RoleEnded,
    RoleStarted,
    RunEnded,
    RunFailed,
    RunStarted,
    TaskEnded,
    TaskStarted,
    ToolBegun,
    Waited,
)
from opsagent.domain.plan import REPORT_AGENT, TaskRecord, TaskStatus
from opsagent.settings.schema import Settings
from opsagent.tracing.links import SpanLink

# Stretches that no event begins: each lasts from one thing's end to the next one's start.
ROUTER, PLAN, REVIEW = "router", "plan", "review"
_CUT_SHORT = Failure("cancelled", "The work that it was part of ended first.")


@dataclass(slots=True)
class Node:
    opening: Event | str
    start: int  # Unix nanoseconds
    end: int | None = None
    closing: Event | None = None
    failure: Failure | None = None
    children: "list[Node]" = field(default_factory=list)

    def close(self, now: int, closing: Event | None = None, failure: Failure | None = None) -> None:
        if self.end is None:
            self.end, self.closing, self.failure = now, closing, failure
            for child in self.children:
                child.close(now, failure=failure or _CUT_SHORT)


@dataclass(frozen=True, slots=True)
class RunTrace:
    id: str
    root: Node
    link: SpanLink | None
    settings: Settings
    mask: Callable[[str], str]


class SpanTree:
    """A listener for one run, or for one question and the run inside it."""

    def __init__(self) -> None:
        self.id = ""
        # One reading of the wall clock, so that a step in it cannot put a child outside its parent.
        self._epoch = time.time_ns() - time.perf_counter_ns()
        self._lock = threading.Lock()
        self._root: Node | None = None
        self._run: Node | None = None
        self._plan: Node | None = None
        self._report: Node | None = None
        self._tasks_ended = 0
        self._roles: dict[str, Node] = {}
        self._tasks: dict[str, Node] = {}
        self._steps: dict[int, Node] = {}

    def __call__(self, event: Event) -> None:
        with self._lock:
            if not (self._root and self._root.end):
                now = self._now()
                self._follow_question(event, now)
                self._follow_run(event, now)
                self._follow_step(event, now)

    def close(self, failure: Failure | None) -> Node | None:
        """The root, unless nothing was begun. No later event changes it."""
        with self._lock:
            if self._root:
                self._root.close(self._now(), failure=failure)
            return self._root

    def _now(self) -> int:
        return self._epoch + time.perf_counter_ns()

    def _follow_question(self, event: Event, now: int) -> None:
        match event:
            case QuestionAsked(trace_id):
                self.id, self._root = trace_id, Node(event, now)
                self._roles[ROUTER] = _inside(self._root, ROUTER, now)
            case RoleStarted(role):
                self._roles[ROUTER].close(now)
                self._roles[role] = _inside(self._root, event, now)
            case RoleEnded(role) if role in self._roles:
                self._roles[role].close(now, event, event.failure)

    def _follow_run(self, event: Event, now: int) -> None:
        match event:
            case RunStarted(trace_id):
                self._run = _inside(self._roles.get("investigator") or self._root, event, now)
                self.id, self._root = trace_id, self._root or self._run
                self._plan = _inside(self._run, PLAN, now)
            case Planned() if self._plan:
                self._plan.close(now)
            case Waited(seconds, goes_on) if self._run:
                _inside(self._run, REVIEW, now - round(seconds * 1e9)).close(now)
                if not goes_on:  # a person's choice is no failure
                    self._run.close(now)
            case TaskStarted(task):
                self._tasks[task.id] = _inside(self._run, event, now)
            case TaskEnded(record):
                self._end_task(record, now)
            case RunEnded() if self._run:
                if report := self._summing_up():
                    report.close(now)
                self._run.close(now, event)
            case RunFailed(failure) if self._run:
                self._run.close(now, failure=failure)

    def _end_task(self, record: TaskRecord, now: int) -> None:
        started = self._tasks.pop(record.id, None)  # one that is skipped never did
        failure = (
            None if record.status is TaskStatus.OK else Failure(record.status, record.error or "")
        )
        (started or _inside(self._run, TaskStarted(record), now)).close(now, failure=failure)
        self._tasks_ended = now

    def _follow_step(self, event: Event, now: int) -> None:
        if isinstance(event, Begun):
            self._steps[event.step] = _inside(self._parent_of(event), event, now)
        elif isinstance(event, CallEnded) and (node := self._steps.get(event.step)):
            node.close(now, event, event.failure)

    def _parent_of(self, event: Begun) -> Node | None:
        if not event.in_run:
            owner = self._roles.get(event.task_id)
        elif isinstance(event, ModelAsked) and event.role == "summary":
            owner = self._summing_up()
        else:
            owner = self._tasks.get(event.task_id) or self._plan
        if not (owner and isinstance(event, QueryBegun)):
            return owner
        if event.tool_call is not None:
            return self._steps.get(event.tool_call, owner)
        # A thread that a plugin starts for itself inherits nothing. A lone call must be its own.
        calls = [n for n in owner.children if isinstance(n.opening, ToolBegun) and n.end is None]
        return calls[0] if len(calls) == 1 else owner

    def _summing_up(self) -> Node | None:
        """The report's task is not scheduled. It begins as the last of the others ends."""
        if self._tasks_ended and not self._report:
            self._report = _inside(self._run, REPORT_AGENT, self._tasks_ended)
        return self._report


def _inside(parent: Node | None, opening: Event | str, start: int) -> Node:
    """What begins after its parent's end is part of no trace."""
    node = Node(opening, max(start, parent.start) if parent else start)
    if parent and parent.end is None:
        parent.children.append(node)
    return node
