import subprocess
import sys
import threading
from types import SimpleNamespace

from opsagent.domain.events import TaskEnded, TaskStarted
from opsagent.domain.evidence import Evidence, Finding
from opsagent.domain.plan import Plan, Task
from opsagent.domain.scope import Scope
from opsagent.masking import Masker
from opsagent.supervisor.scheduler import Scheduler

SCOPE = Scope(start=100, end=200, baseline_start=0, timezone="UTC")
FACT = Evidence(
    service="a",
    signal="cpu",
    measure="CPU",
    statement="",
    query="q",
    before=1,
    during=1,
    unit="cores",
    abnormal=False,
)


def run(sweeps, depends_on=None, timeout=30, emit=lambda event: None):
    workers = {name: SimpleNamespace(sweep=sweep) for name, sweep in sweeps.items()}
    tasks = [Task(id=n, agent=n, depends_on=(depends_on or {}).get(n, ())) for n in sweeps]
    outcomes = Scheduler(workers, timeout, emit, Masker()).run(Plan(tasks=tuple(tasks)), SCOPE)
    return {outcome.record.id: outcome for outcome in outcomes}


def statuses(outcomes):
    return {name: outcome.record.status for name, outcome in outcomes.items()}


def succeed(assignment):
    return Finding(evidence=(FACT, FACT))


def test_independent_tasks_run_side_by_side_and_their_evidence_ids_differ():
    meeting = threading.Barrier(2, timeout=20)

    def meet(assignment):
        meeting.wait()
        return succeed(assignment)

    outcomes = run({"a": meet, "b": meet})

    stamps = [(f.id, f.agent) for outcome in outcomes.values() for f in outcome.finding.evidence]
    assert stamps == [("a.1", "a"), ("a.2", "a"), ("b.1", "b"), ("b.2", "b")]


def test_a_task_waits_for_its_dependencies_and_gets_the_findings_that_there_are():
    events, received = [], {}

    def fail(assignment):
        raise KeyError("password=" + "hunter22")

    def follow(assignment):
        received.update(assignment.upstream)
        return Finding()

    sweeps = {"last": follow, "good": succeed, "bad": fail}
    outcomes = run(sweeps, {"last": ("good", "bad")}, emit=events.append)

    assert statuses(outcomes) == {"last": "ok", "good": "ok", "bad": "failed"}
    assert received == {"good": outcomes["good"].finding}
    assert outcomes["bad"].record.error.startswith("KeyError")
    assert "hunter22" not in outcomes["bad"].record.error
    assert list(map(type, events)) == [*[TaskStarted] * 2, *[TaskEnded] * 2, TaskStarted, TaskEnded]


def test_a_worker_that_returns_no_finding_or_exits_has_failed():
    outcomes = run({"none": lambda assignment: None, "exit": lambda assignment: sys.exit(1)})

    assert statuses(outcomes) == {"none": "failed", "exit": "failed"}


def test_a_task_still_runs_after_a_chain_of_hung_ones():
    release = threading.Event()
    sweeps = dict.fromkeys("ab", lambda assignment: release.wait(60)) | {"fine": succeed}

    outcomes = run(sweeps, {"b": ("a",), "fine": ("b",)}, timeout=0.5)
    release.set()

    assert statuses(outcomes) == {"a": "timeout", "b": "timeout", "fine": "ok"}


def test_a_worker_that_hangs_for_ever_does_not_keep_the_process_alive(request):
    script = (
        "import threading; from tests.supervisor.test_scheduler import run;"
        "print(run({'a': lambda _: threading.Event().wait()}, timeout=0.1)['a'].record.status)"
    )
    command, root = [sys.executable, "-c", script], request.config.rootpath

    assert subprocess.check_output(command, cwd=root, text=True, timeout=60) == "timeout\n"
