from types import SimpleNamespace

from opsagent.domain.events import TaskEnded, TaskStarted
from opsagent.domain.plan import REPORT_AGENT, Task, TaskRecord, TaskStatus
from opsagent.supervisor.tracker import RunTracker


def test_a_task_is_dated_from_the_runs_start_without_the_wait_for_a_person(monkeypatch):
    clock, heard = SimpleNamespace(now=100.0), []
    monkeypatch.setattr(
        "opsagent.supervisor.tracker.time", SimpleNamespace(monotonic=lambda: clock.now)
    )
    tracker = RunTracker("q", heard.append)

    def run(name, seconds):
        tracker(TaskStarted(task := Task(id=name, agent="log-agent")))
        clock.now += seconds
        tracker(TaskEnded(record := TaskRecord.of(task, TaskStatus.OK, seconds=seconds)))
        return record

    clock.now += 1
    with tracker.paused():
        clock.now += 60
    first, second = run("first", 2), run("second", 4)
    run("first", 8)  # a second look
    dropped = TaskRecord.of(Task(id="dropped", agent="log-agent"), TaskStatus.SKIPPED)
    closing = TaskRecord.of(Task(id="closing", agent=REPORT_AGENT), TaskStatus.OK, seconds=8)

    tasks = tracker.with_offsets((first, second, dropped, closing))

    assert [task.offset_seconds for task in tasks] == [1, 3, None, 7]
    assert tasks[1] in [event.record for event in heard if isinstance(event, TaskEnded)]
