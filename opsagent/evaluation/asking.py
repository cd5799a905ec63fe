"""Investigates one case, knowing only its question."""

import math
import random
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from opsagent.app.investigation import prepare
from opsagent.app.runtime import RunOptions, Runtime
from opsagent.domain.diagnosis import Verdict
from opsagent.domain.report import Report
from opsagent.errors import OpsagentError, UsageError
from opsagent.evaluation.labels import CaseQuestion
from opsagent.sources.recording.location import CASE
from opsagent.supervisor.scope import Request
from opsagent.timeparse.parse import TimeFlags, without_times

# How far off someone is who reads the time from a graph or an alert.
_SLIPS = (-120, -60, 60, 120)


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
