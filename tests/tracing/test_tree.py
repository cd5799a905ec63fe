import json
import threading
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.domain.events import (
    Context,
    ModelAsked,
    ModelCalled,
    Planned,
    RunEnded,
    TaskEnded,
    TaskStarted,
)
from opsagent.domain.plan import Plan, Task, TaskRecord, TaskStatus
from opsagent.llm.chat import ChatReply, ToolCall
from opsagent.llm.session import run_tool_call
from opsagent.supervisor.tracker import RunTracker
from opsagent.tracing.spans import REVIEW, SpanNode, SpanTree, content_attributes
from opsagent.util import concurrency
from opsagent.util.concurrency import Deadline

TASK = Task(id="t", agent="log-agent")


@pytest.fixture
def tree():
    return SpanTree()


@pytest.fixture
def tracker(tree):
    tracker = RunTracker("why?", tree)
    tracker(Planned(Plan(), Plan()))
    return tracker


@pytest.fixture
def context(tracker):
    tracker(TaskStarted(TASK))
    with concurrency.use_trace_context(tool_call=0):
        yield Context(TASK.id, Deadline(30), tracker)


def query(context, text):
    with context.querying("source", text):
        pass


def queries_in(node):
    return [child.opening.query for child in node.children]


def test_tool_calls_side_by_side_keep_the_queries_of_their_threads(tree, context):
    both = threading.Barrier(2, timeout=30)

    def call(name):
        def run():
            both.wait()
            concurrency.side_by_side(lambda text: query(context, text), [name] * 3, 3)
            both.wait()

        run_tool_call(ToolCall("id", name, "{}"), run, context)
        query(context, "after")

    concurrency.side_by_side(call, ["a", "b"], 2)

    steps = tree.close(None).children[1].children
    assert {n.opening.tool: queries_in(n) for n in steps[:2]} == {"a": ["a"] * 3, "b": ["b"] * 3}
    assert [n.opening.query for n in steps[2:]] == ["after", "after"]


def test_a_thread_of_a_plugins_own_is_inside_its_tool_call(tree, context):
    def run():
        (thread := threading.Thread(target=query, args=(context, "inside"))).start()
        thread.join()

    run_tool_call(ToolCall("id", "a", "{}"), run, context)

    assert queries_in(tree.close(None).children[1].children[0]) == ["inside"]


def test_a_tool_that_breaks_is_an_error_and_still_raises(tree, context):
    with pytest.raises(ZeroDivisionError):
        run_tool_call(ToolCall("id", "a", "{}"), lambda: 1 / 0, context)

    assert tree.close(None).children[1].children[0].failure.kind == "ZeroDivisionError"


def test_what_comes_after_an_end_changes_nothing(tree, tracker, context):
    with context.querying("source", "stuck"):
        tracker(TaskEnded(TaskRecord.of(TASK, TaskStatus.TIMEOUT, "late")))
    query(context, "after its task")
    tracker(ModelAsked(TASK.id, "log-agent", "m"))
    tracker(RunEnded("healthy", False, 1))
    before = repr(root := tree.close(None))
    tracker(TaskStarted(TASK))
    query(context, "after the run")

    plan, task, detail, report = root.children
    assert (repr(root), detail.opening.query) == (before, "after its task")
    assert (plan.children, report.children, queries_in(task)) == ([], [], ["stuck"])
    assert (task.children[0].end, task.children[0].failure.kind) == (task.end, "timeout")


def test_a_skipped_task_has_a_span(tree, tracker):
    tracker(TaskEnded(TaskRecord.of(TASK, TaskStatus.SKIPPED, "no time")))

    assert tree.close(None).children[1].failure.kind == "skipped"


def test_the_wait_for_a_person_is_not_the_runs_time(tree, monkeypatch):
    clock = type("Clock", (), {"monotonic": count(0, 10).__next__})
    monkeypatch.setattr("opsagent.supervisor.tracker.time", clock)
    tracker = RunTracker("why?", tree)
    with tracker.paused():
        clock.monotonic()

    usage = tracker.end("healthy", degraded=False)

    assert usage.seconds == 40 - 20
    assert tree.close(None).children[1].opening == REVIEW


def test_a_run_that_a_person_ends_has_not_failed(tree, tracker):
    with pytest.raises(KeyboardInterrupt), tracker.paused():
        raise KeyboardInterrupt

    assert tree.close("a failure").failure is None


@settings(max_examples=30)
@given(st.text(max_size=9), st.integers(1, 4000), st.integers(0, 20), st.integers(0, 8))
def test_content_of_any_size_is_bounded_json(text, times, rounds, calls):
    long = text * times
    said = ChatReply(
        long, (ToolCall(long, long[:64], json.dumps({"q": long})),) * calls
    ).as_message()
    turns = [{"role": "system", "content": long}]
    turns += [said, {"role": "tool", "tool_call_id": long, "content": long}] * rounds
    called = ModelCalled("t", turns, said, None, 0, "role", "m", "v", 1, 1)

    for value in content_attributes(SpanNode("", 0, closing=called)).values():
        assert len(value.encode()) <= 16_000
        assert json.loads(value)[0]["role"] in ("system", "assistant")
