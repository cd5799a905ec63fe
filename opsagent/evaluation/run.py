"""Investigates each case in a pool of processes, and scores the reports.

A process that dies fails only its own case. `ProcessPoolExecutor` would fail every case, and cannot
stop a running one on Ctrl-C.
"""

import math
import os
import pickle
import random
import subprocess
import sys
import time
import unicodedata
from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from opsagent.app.options import RunOptions
from opsagent.app.runtime import Runtime
from opsagent.domain.diagnosis import Kind, Suspect, Verdict
from opsagent.domain.report import Report
from opsagent.domain.scorecard import CaseResult, Scorecard, ScoredSuspect
from opsagent.errors import OpsagentError, UsageError
from opsagent.evaluation.cases import Case, CaseAnswer, CaseQuestion, LabelError, read_label
from opsagent.sources.recording.location import CASE_FILE
from opsagent.supervisor.scope import Request
from opsagent.timeparse.parse import TimeFlags, without_times
from opsagent.util.concurrency import MAX_WAIT_SECONDS, start_thread
from opsagent.util.text import one_line

# How far off a person may be who reads the time from a graph or an alert.
_VAGUE_OFFSET_SECONDS = (-120, -60, 60, 120)

# Each worker holds a whole case in memory.
_MAX_DEFAULT_WORKERS = 8


@dataclass(frozen=True, slots=True)
class CaseJob:
    folder: Path
    question: CaseQuestion
    when: str  # the value of --when: how much the question says about the time
    options: RunOptions


@dataclass(frozen=True, slots=True)
class CaseAttempt:
    """The report on one case, or the error that prevented it."""

    report: Report | None = None
    error: str | None = None
    seconds: float | None = None


def score_cases(
    cases: Sequence[Case],
    runtime: Runtime,
    when: str,
    max_workers: int | None,
    on_result: Callable[[CaseResult], None],
) -> Scorecard:
    """Investigate and score every case. The answers never reach the worker processes."""
    started = time.monotonic()
    jobs: dict[int, CaseJob] = {}
    answers: dict[int, CaseAnswer] = {}
    results: dict[int, CaseResult] = {}
    kinds = {*Kind, *runtime.plugins.kinds()} - {Kind.UNKNOWN}

    def finish(index: int, answer: CaseAnswer | None, attempt: CaseAttempt) -> None:
        results[index] = _score_case(cases[index], answer, attempt, runtime.mask, kinds)
        on_result(results[index])

    for index, case in enumerate(cases):
        try:
            question, answers[index] = read_label(case.path)
        except LabelError as error:
            finish(index, error.answer, CaseAttempt(error=str(error)))
        else:
            jobs[index] = CaseJob(case.path, question, when, runtime.options)
    with closing(_run_in_pool(jobs, max_workers or _default_workers())) as ended:
        for index, attempt in ended:
            finish(index, answers[index], attempt)
    model = runtime.mask(runtime.settings.model) if runtime.settings.model else None
    in_order = [results[index] for index in range(len(cases))]
    return Scorecard(in_order, model, when, time.monotonic() - started)


def _default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_DEFAULT_WORKERS)


def _run_in_pool(
    jobs: Mapping[int, CaseJob], max_workers: int
) -> Generator[tuple[int, CaseAttempt], None, None]:
    """Yield each job's key and result as it ends. Closing the generator kills every process."""
    waiting = list(jobs.items())[::-1]
    workers: list[_WorkerProcess] = []
    idle: list[_WorkerProcess] = []
    busy: dict[Future[CaseAttempt], tuple[int, _WorkerProcess]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < max_workers:
                if not idle:
                    workers.append(_WorkerProcess())
                worker, (key, job) = idle.pop() if idle else workers[-1], waiting.pop()
                busy[start_thread(partial(worker.attempt, job), "case")] = key, worker
            for future in wait(busy, MAX_WAIT_SECONDS, FIRST_COMPLETED).done:
                (key, worker), result = busy.pop(future), future.result()
                # A task that timed out may still be running in it, and would slow the next case.
                if result.report and not result.report.degraded:
                    idle.append(worker)
                else:
                    worker.end()
                yield key, result
    finally:
        for worker in workers:
            worker.end()


class _WorkerProcess:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            # -P keeps a file in the current folder from shadowing a library.
            [sys.executable, "-P", "-m", "opsagent.evaluation.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C reaches only the command, which then kills the workers
        )

    def attempt(self, job: CaseJob) -> CaseAttempt:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        try:
            pickle.dump(job, requests)
            requests.flush()
            result: CaseAttempt = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.kill()
            code = self._process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            fix = "If memory ran out, lower --jobs."
            return CaseAttempt(error=f"The process that investigated {job.folder} {how}. {fix}")
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()


def attempt_case(job: CaseJob) -> CaseAttempt:
    """Investigate one case, knowing only its question. This runs in a worker process."""
    started = time.monotonic()
    try:
        report = _investigate(job)
    except OpsagentError as error:
        return CaseAttempt(error=str(error))
    except Exception as error:  # noqa: BLE001 - the other cases go on
        fault = f"a fault in opsagent itself ({type(error).__name__}: {error})"
        return CaseAttempt(error=f"{job.folder}: {fault}. Please report it.")
    return CaseAttempt(report, seconds=time.monotonic() - started)


def _investigate(job: CaseJob) -> Report:
    # With a path, the runtime opens no server. A folder named "-" must not mean standard input.
    folder = job.folder.absolute() if str(job.folder) == "-" else job.folder
    runtime = Runtime(replace(job.options, paths=(folder,), tz=job.question.timezone))
    opened = runtime.require_sources()
    request = _build_request(job, runtime.request("what is wrong?", opened))
    report = runtime.supervisor(opened).investigate(request)
    if report.verdict is Verdict.OUT_OF_SCOPE:
        raise UsageError(
            f'{job.folder / CASE_FILE}: "question" is not about operations.',
            'Write one such as "why is checkout slow?".',
        )
    return report


def _build_request(job: CaseJob, default: Request) -> Request:
    """Put the case's question into the default request, with the time that --when allows."""
    question, recorded = job.question, default.replayed
    about_service = question.service and f"what is wrong with {question.service}?"
    text = question.text or about_service or (recorded.question if recorded else default.question)
    times = TimeFlags()
    if job.when == "none":
        if recorded:  # by default, a replay would use the recorded window
            span = recorded.scope.with_baseline
            times = TimeFlags(start=_iso_time(math.ceil(span.start)), end=_iso_time(span.end // 1))
        else:
            text = without_times(text).strip() or default.question
    elif job.when == "vague":
        if at := question.at or (recorded.scope.focus if recorded else None):
            offset = random.Random(job.folder.resolve().name).choice(_VAGUE_OFFSET_SECONDS)
            times = TimeFlags(at=_iso_time(at + offset))
    elif question.at:
        times = TimeFlags(at=_iso_time(question.at))
    return replace(default, question=text, time=times)


def _iso_time(instant: float) -> str:
    return datetime.fromtimestamp(instant, UTC).isoformat(timespec="seconds")


def _score_case(
    case: Case,
    answer: CaseAnswer | None,
    attempt: CaseAttempt,
    mask: Callable[[str], str],
    kinds: Collection[str],
) -> CaseResult:
    """Compare the report with the answer. An unreadable answer counts as a missed fault."""

    def clean(text: str) -> str:
        return one_line(mask(text))

    truth = answer.service if answer else None
    result = CaseResult(
        name=clean(case.name),
        folder=clean(case.folder),
        path=clean(str(case.path)),
        faulty=not answer or truth is not None,
        truth=truth and clean(truth),
        fault=clean(answer.fault) if answer and answer.fault else None,
        error=attempt.error and clean(attempt.error),
        seconds=attempt.seconds,
    )
    if not (answer and (report := attempt.report)):
        return result
    ranked = enumerate(report.suspects, 1)
    rank = next((n for n, suspect in ranked if truth and is_service(suspect, truth)), None)
    # The kind and the onset are scored only if the first suspect is the right service.
    cause = report.suspects[0] if rank == 1 else None
    kind = "-".join((answer.fault or "").lower().replace("_", " ").split())
    gaps = [gap for gap in report.gaps if gap.degrades or gap.broken_plugin or not report.has_data]
    return replace(
        result,
        question=clean(report.question),
        verdict=report.verdict,
        suspects=tuple(
            ScoredSuspect(clean(_display_name(suspect, truth)), suspect.kind, suspect.confidence)
            for suspect in report.suspects
        ),
        rank=rank,
        kind_right=cause.kind == kind if cause and kind in kinds else None,
        onset_error=cause.onset - answer.onset if cause and cause.onset and answer.onset else None,
        degraded=report.degraded,
        warnings=tuple(clean(gap.text) for gap in gaps),
        usage=report.usage,
    )


def is_service(suspect: Suspect, truth: str) -> bool:
    """Return whether the suspect is `truth`. A namespace must match too, if the data has one."""
    *true_prefixes, true_name = _normalise(truth).split("/")
    *prefixes, name = _normalise(suspect.who).split("/")
    if true_name != name:
        return _normalise(truth) == _normalise(suspect.service)
    if not (prefixes or "namespace" in suspect.labels):
        return True
    return {*true_prefixes} <= {*prefixes, *map(_normalise, suspect.labels.values())}


def _normalise(name: str) -> str:
    """Ignore letter case, full-width letters and a closing full stop."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _display_name(suspect: Suspect, truth: str | None) -> str:
    """Add the namespace if the truth has one, or a wrong namespace would look like a hit."""
    namespace = suspect.labels.get("namespace")
    if namespace and "/" in (truth or "") and "/" not in suspect.who:
        return f"{namespace}/{suspect.who}"
    return suspect.who
