"""Investigates each case in a pool of processes, and scores the reports."""

import math
import os
import pickle
import random
import subprocess
import sys
import time
import unicodedata
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from opsagent.app.investigation import prepare
from opsagent.app.runtime import RunOptions, Runtime
from opsagent.domain.diagnosis import Kind, Suspect, Verdict
from opsagent.domain.report import Report
from opsagent.domain.scorecard import CaseResult, Scorecard, ScoredSuspect
from opsagent.errors import OpsagentError, UsageError
from opsagent.evaluation.cases import Case, CaseAnswer, CaseQuestion, LabelError, read_label
from opsagent.sources.recording.location import CASE
from opsagent.supervisor.scope import Request
from opsagent.timeparse.parse import TimeFlags, without_times
from opsagent.util.concurrency import MAX_WAIT_SECONDS, start
from opsagent.util.text import one_line

# How far off someone is who reads the time from a graph or an alert.
_SLIPS = (-120, -60, 60, 120)

# Each holds a whole case in memory.
_MAX_BY_DEFAULT = 8


@dataclass(frozen=True, slots=True)
class CaseJob:
    folder: Path
    question: CaseQuestion
    when: str
    choices: RunOptions


@dataclass(frozen=True, slots=True)
class Attempt:
    report: Report | None = None
    error: str | None = None
    seconds: float | None = None


def attempt(job: CaseJob) -> Attempt:
    started = time.monotonic()
    try:
        report = _investigate(job)
    except OpsagentError as error:
        return Attempt(error=str(error))
    except Exception as error:  # noqa: BLE001 - the other cases go on
        fault = f"a fault in opsagent itself ({type(error).__name__}: {error})"
        return Attempt(error=f"{job.folder}: {fault}. Please report it.")
    return Attempt(report, seconds=time.monotonic() - started)


def _investigate(job: CaseJob) -> Report:
    # With a path, the desk opens no server. A folder named "-" must not pass for standard input.
    folder = job.folder.absolute() if str(job.folder) == "-" else job.folder
    desk = Runtime(replace(job.choices, paths=(folder,), tz=job.question.timezone))
    ready = prepare(desk, "what is wrong?", TimeFlags())
    report = ready.supervisor.investigate(_request(job, ready.request))
    if report.verdict is Verdict.OUT_OF_SCOPE:
        raise UsageError(
            f'{job.folder / CASE}: "question" is not about operations.',
            'Write one such as "why is checkout slow?".',
        )
    return report


def _request(job: CaseJob, plain: Request) -> Request:
    asked, recorded = job.question, plain.replayed
    about = asked.service and f"what is wrong with {asked.service}?"
    text = asked.text or about or (recorded.question if recorded else plain.question)
    times = TimeFlags()
    if job.when == "none":
        if recorded:  # left alone, a replay would take the recorded window
            held = recorded.scope.with_baseline
            times = TimeFlags(start=_written(math.ceil(held.start)), end=_written(held.end // 1))
        else:
            text = without_times(text).strip() or plain.question
    elif job.when == "vague":
        if at := asked.at or (recorded.scope.focus if recorded else None):
            slip = random.Random(job.folder.resolve().name).choice(_SLIPS)
            times = TimeFlags(at=_written(at + slip))
    elif asked.at:
        times = TimeFlags(at=_written(asked.at))
    return replace(plain, question=text, time=times)


def _written(instant: float) -> str:
    return datetime.fromtimestamp(instant, UTC).isoformat(timespec="seconds")


def mark(
    case: Case, answer: CaseAnswer | None, tried: Attempt, mask: Callable[[str], str]
) -> CaseResult:
    """A case whose answer cannot be read counts as a fault that was missed."""

    def shown(text: str) -> str:
        return one_line(mask(text))

    truth = answer.service if answer else None
    known = CaseResult(
        name=shown(case.name),
        folder=shown(case.folder),
        path=shown(str(case.path)),
        faulty=not answer or truth is not None,
        truth=truth and shown(truth),
        fault=shown(answer.fault) if answer and answer.fault else None,
        error=tried.error and shown(tried.error),
        seconds=tried.seconds,
    )
    if not (answer and (report := tried.report)):
        return known
    ranked = enumerate(report.suspects, 1)
    rank = next((n for n, suspect in ranked if truth and is_service(suspect, truth)), None)
    # The kind and the onset of the wrong service say nothing.
    cause = report.suspects[0] if rank == 1 else None
    kind = _kind_of(answer.fault)
    troubles = [g for g in report.gaps if g.degrades or g.broken_plugin or not report.has_data]
    return replace(
        known,
        question=shown(report.question),
        verdict=report.verdict,
        suspects=tuple(
            ScoredSuspect(shown(_name(s, truth)), s.kind, s.confidence) for s in report.suspects
        ),
        rank=rank,
        kind_right=cause.kind is kind if cause and kind else None,
        onset_error=cause.onset - answer.onset if cause and cause.onset and answer.onset else None,
        degraded=report.degraded,
        warnings=tuple(shown(gap.text) for gap in troubles),
        usage=report.usage,
    )


def is_service(suspect: Suspect, truth: str) -> bool:
    """A namespace before the name must agree, wherever the data has one."""
    *wanted, name = _folded(truth).split("/")
    *known, own = _folded(suspect.who).split("/")
    if name != own:
        return _folded(truth) == _folded(suspect.service)
    if not (known or "namespace" in suspect.labels):
        return True
    return {*wanted} <= {*known, *map(_folded, suspect.labels.values())}


def _folded(name: str) -> str:
    """Letter case, full-width letters and a closing full stop make no other service."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def _name(suspect: Suspect, truth: str | None) -> str:
    """As fully as the truth is written, or a miss by namespace would look like a hit."""
    namespace = suspect.labels.get("namespace")
    if namespace and "/" in (truth or "") and "/" not in suspect.who:
        return f"{namespace}/{suspect.who}"
    return suspect.who


def _kind_of(fault: str | None) -> Kind | None:
    spelt = "-".join((fault or "").lower().replace("_", " ").split())
    return next((kind for kind in Kind if kind == spelt and kind is not Kind.UNKNOWN), None)


def usual_width() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_BY_DEFAULT)


def attempts(jobs: Mapping[int, CaseJob], width: int) -> Generator[tuple[int, Attempt], None, None]:
    """As they end. Closing the generator ends every process."""
    waiting = list(jobs.items())[::-1]
    workers: list[_WorkerProcess] = []
    idle: list[_WorkerProcess] = []
    busy: dict[Future[Attempt], tuple[int, _WorkerProcess]] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < width:
                if not idle:
                    workers.append(_WorkerProcess())
                worker, (key, job) = idle.pop() if idle else workers[-1], waiting.pop()
                busy[start(partial(worker.attempt, job), "case")] = key, worker
            for future in wait(busy, MAX_WAIT_SECONDS, FIRST_COMPLETED).done:
                (key, worker), result = busy.pop(future), future.result()
                # A task that timed out may still be running there, and would slow the next case.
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
            # -P: a file in the current folder must not pose as a library.
            [sys.executable, "-P", "-m", "opsagent.evaluation.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            start_new_session=True,  # Ctrl-C is for the command, which then ends them all
        )

    def attempt(self, job: CaseJob) -> Attempt:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        try:
            pickle.dump(job, requests)
            requests.flush()
            result: Attempt = pickle.load(replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.kill()
            code = self._process.wait()
            how = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
            fix = "If memory ran out, lower --jobs."
            return Attempt(error=f"The process that investigated {job.folder} {how}. {fix}")
        return result

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()


def score(
    cases: Sequence[Case],
    desk: Runtime,
    when: str,
    width: int | None,
    tell: Callable[[CaseResult], None],
) -> Scorecard:
    """The answers stay in this process, and the investigations run in others."""
    started = time.monotonic()
    jobs: dict[int, CaseJob] = {}
    answers: dict[int, CaseAnswer] = {}
    outcomes: dict[int, CaseResult] = {}

    def finish(index: int, answer: CaseAnswer | None, tried: Attempt) -> None:
        outcomes[index] = mark(cases[index], answer, tried, desk.mask)
        tell(outcomes[index])

    for index, case in enumerate(cases):
        try:
            question, answers[index] = read_label(case.path)
        except LabelError as error:
            finish(index, error.answer, Attempt(error=str(error)))
        else:
            jobs[index] = CaseJob(case.path, question, when, desk.choices)
    with closing(attempts(jobs, width or usual_width())) as ended:
        for index, tried in ended:
            finish(index, answers[index], tried)
    model = desk.mask(desk.settings.model) if desk.settings.model else None
    in_order = [outcomes[index] for index in range(len(cases))]
    return Scorecard(in_order, model, when, time.monotonic() - started)
